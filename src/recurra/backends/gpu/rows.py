"""A call's row plan on the device, and how a kernel finds the rows of its sequence in it.

Each per-step array is a matrix with a row, here a cell, for every step of every sequence, padding
included. So a product takes it whole. Each program of a kernel serves one sequence.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.backends.gpu.replay import is_capturing
from recurra.backends.gpu.source import Source
from recurra.errors import ArgumentError, ShapeError
from recurra.sequences import BATCH_MAJOR, RAGGED, Axes, Request, RowPlan

MOST_CELLS = 2_000_000_000
_FLAGS = ("mask", "resets")


class DeviceRows(NamedTuple):
    """The first arguments of every kernel. An array is its address, or zero."""

    steps: int
    batch: int
    cells: int
    padded: int  # The cells of each sequence of a dense batch.
    outer: int  # The cells from one step to the next,
    inner: int  # and from one sequence to the next.
    lengths: int = 0
    offsets: int = 0
    starts: int = 0  # The first cell of each step of a PackedSequence.
    order: int = 0
    mask: int = 0
    resets: int = 0


def plan_rows(
    axes: Axes, request: Request, total: int | None, device: torch.device, checks: bool
) -> tuple[DeviceRows, dict[str, Tensor]]:
    """The rows, and the arrays that must live until the kernels have been launched.

    Reading an array off the device waits for all earlier work. So that is left out for a call that
    `checks` nothing since its forward call did, and in a CUDA graph. Kernels stay in bounds anyway.
    """
    captured = is_capturing(device)
    arrays = {name: x for name, x in request._asdict().items() if isinstance(x, Tensor)}
    if captured and (axes is RAGGED or any(each.device != device for each in arrays.values())):
        raise ArgumentError(
            "a CUDA graph cannot capture ragged rows, or lengths, mask or resets on the CPU. "
            f"Pad the batch, and move those to {device}."
        )
    reads = checks and not captured
    numbers = {name: _numbers(name, array, reads) for name, array in arrays.items()}
    plan = RowPlan.of(axes, request._replace(**numbers), total)
    steps, batch = plan.steps, plan.batch
    if max(steps, batch, math.prod(plan.shape)) > MOST_CELLS:
        raise ShapeError(f"the rows are {plan.describe()}, but a GPU takes at most {MOST_CELLS}.")
    if plan.offsets is not None:
        arrays["lengths"] = torch.from_numpy(np.diff(plan.offsets))
    elif plan.step_sizes is not None:
        sizes = plan.step_sizes
        tables = np.searchsorted(-sizes, -np.arange(batch)), np.cumsum(sizes) - sizes
        both = torch.from_numpy(np.concatenate(tables)).to(device, non_blocking=True)
        arrays["lengths"], arrays["starts"] = both[:batch], both[batch:]
        del arrays["step_sizes"]
    kept = {name: _on_device(name, array, device) for name, array in arrays.items()}
    addresses = {name: array.data_ptr() for name, array in kept.items()}
    if axes is RAGGED:
        return DeviceRows(steps, batch, plan.shape[0], 0, 1, 1, **addresses), kept
    outer, inner = (1, steps) if axes is BATCH_MAJOR else (batch, 1)
    return DeviceRows(steps, batch, steps * batch, steps, outer, inner, **addresses), kept


def _numbers(name: str, array: Tensor, reads: bool) -> Any:
    """Where its own are not read, some that pass, so that its shape is still checked."""
    if name in ("offsets", "step_sizes") or (
        reads and not (name in _FLAGS and array.dtype is torch.bool)
    ):
        array = array.detach()
        return (array.float() if array.dtype is torch.bfloat16 else array).cpu().numpy()
    if name == "order":
        return np.arange(array.numel()).reshape(array.shape)
    return np.zeros(array.shape, bool if name in _FLAGS else np.int64)


def _on_device(name: str, array: Tensor, device: torch.device) -> Tensor:
    dtype = torch.bool if name in _FLAGS else torch.int64
    # A copy from pinned memory would read it later, when the caller may have refilled it.
    is_staged = array.is_cpu and not array.is_pinned()
    return array.to(device, dtype, non_blocking=is_staged).contiguous()


class Cursor:
    """Defines `sequence`, its `length` and its `extent`: the cells that it has, padding included.

    A sequence takes its steps in turn from whichever end it starts at, and then meets its padding.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        steps, batch, padded, inner = map(self._number, ("steps", "batch", "padded", "inner"))
        self._reverse = source.constant(f"{source.argument('reverse')} != 0")
        with source.at(source.top):
            source.line("slot = tl.program_id(0)")
            source.line(f"exists = slot < {batch}")
            sequence = self._look_up("order", "slot", "exists", "slot")
            source.line(f"sequence = tl.maximum(tl.minimum({sequence}, {batch} - 1), 0)")
            length = self._look_up("lengths", "slot", "exists", steps)
            source.line(f"length = tl.maximum(tl.minimum({length}, {steps}), 0) * exists")
            source.line(f"extent = tl.maximum(length, {padded}) * exists")
            source.line(f"origin = {self._look_up('offsets', 'slot', 'exists', f'slot * {inner}')}")

    def _number(self, name: str) -> str:
        """Rows are counted in 32 bits, to save registers. Offsets within an array have 64."""
        return self._source.constant(f"{self._source.argument(name)}.to(tl.int32)")

    def _look_up(
        self, name: str, index: str, wanted: str, default: str, element: str = "tl.int64"
    ) -> str:
        table, is_given = self._source.pointer(name, element), self._is_given(name)
        return f"tl.load({table} + {index}, {is_given} & {wanted}, {default}).to(tl.int32)"

    def _is_given(self, name: str) -> str:
        return self._source.constant(f"{self._source.argument(name)} != 0")

    def cell(self, step: str) -> str:
        source = self._source
        inside = source.let(f"{step} < length")
        time = source.let(f"tl.where({self._reverse} & {inside}, length - 1 - ({step}), {step})")
        place = self._look_up("starts", time, inside, f"{time} * {self._number('outer')}")
        return f"origin + {place}"

    def _flag(self, name: str, cell: str, wanted: str, default: str) -> str:
        return self._look_up(name, cell, wanted, default, "tl.uint8")

    def flag_of_life(self, step: str, cell: str) -> str:
        """For a step within the length. Flags are numbers, so that nothing waits for them yet."""
        return self._flag("mask", cell, f"({step} < length)", "1")

    def is_live(self, step: str, cell: str) -> str:
        return f"({step} < length) & ({self.flag_of_life(step, cell)} != 0)"

    def is_reset_first(self, adjoint: bool) -> str:
        """resets[0] lies before step zero, where only a scan that goes forward starts."""
        if adjoint:
            return "length < 0"
        wanted = f"(length > 0) & ~{self._reverse}"
        return f"{self._flag('resets', self.cell('length * 0'), wanted, '0')} != 0"

    def flag_of_reset(self, step: str, cell: str, following: str, adjoint: bool) -> str:
        """Between a step and the next. The adjoint of a forward scan ends at resets[0]."""
        end = self._source.constant(f"length - 1 + {self._reverse}.to(tl.int32) * {int(adjoint)}")
        flagged = f"tl.where({self._reverse}, {cell}, {following})"
        return self._flag("resets", flagged, f"({step} < {end})", "0")
