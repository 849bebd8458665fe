"""Whether cutting a model pays for a call of some size. It uses no clock, so it never wavers."""

from collections.abc import Iterable
from typing import NamedTuple

from recurra.onnx.kernels import Kernel

# In microseconds.
_PART, _WAKING, _STEP = 7.0, 40.0, 0.5
_NODE, _TIME_STEP, _ROW, _MULTIPLY_ADD = 2.0, 0.1, 0.02, 1e-6


class Extent(NamedTuple):
    kernel: Kernel
    steps: int
    batch: int


def pays(parts: int, threads: int, extents: Iterable[Extent]) -> bool:
    cost = (parts - 1) * _PART + parts * _WAKING * (threads > 1)
    gain = 0.0
    for kernel, steps, batch in extents:
        if not steps * batch:
            return True  # ONNX Runtime would abort the process.
        sides = kernel.attributes.sides
        rows = steps * batch * (sides * _ROW + kernel.multiply_adds * _MULTIPLY_ADD)
        gain += _NODE + steps * sides * _TIME_STEP + rows
    return gain >= cost
