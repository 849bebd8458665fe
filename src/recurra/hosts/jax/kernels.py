"""A job as calls of the CPU's kernels, through XLA's foreign function interface."""

# mypy: allow-untyped-calls

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cache, partial, reduce
from itertools import compress
from operator import add
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from recurra.arrays import DType
from recurra.backends.cpu import xla_entries
from recurra.backends.cpu.arenas import Arena
from recurra.backends.cpu.exchange import Exchange
from recurra.backends.cpu.executable import CpuBackend, CpuExecutable
from recurra.backends.cpu.target import Target
from recurra.backends.interface import Formal, Routine
from recurra.compiler.program import Program
from recurra.hosts.jax import releases
from recurra.hosts.jax.jobs import Arrays, Flags, Job, Selection
from recurra.network import Gradient, Setting, Wanted
from recurra.sequences import Axes, Extent

TARGET = "recurra_run"


@cache
def are_registered() -> bool:
    """A handler that is refused while the back end starts stops it from starting. One that is
    refused afterwards is only an error, so the back end is started first."""
    handler = ctypes.cast(xla_entries.handler(), ctypes.CFUNCTYPE(None))
    try:
        jax.local_devices(backend="cpu")
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    except RuntimeError as error:
        releases.give_up(f"jax {jax.__version__} refused Recurra's FFI handler: {error}")
        return False
    return True


class _Foreign(NamedTuple):
    """The CPU back end, with routines that take JAX's arrays and leave a call in its program."""

    target: Target
    optimises: bool = True
    declines: bool = False

    def compile(self, program: Program, dtype: DType) -> _Executable:
        return _Executable(CpuBackend(self.target, Exchange()).compile(program, dtype))

    def freeze(self, *_: Any) -> NoReturn:
        raise TypeError("XLA owns the weights, so none can be frozen.")


class _Executable(NamedTuple):
    native: CpuExecutable

    def routine(self, axes: Axes, formals: Sequence[Formal | None]) -> Routine:
        return partial(_call, self.native, formals)

    def explain(self, extent: Extent) -> str:
        return self.native.explain(extent)


def _call(
    native: CpuExecutable,
    formals: Sequence[Formal | None],
    job: Job,
    derivative: tuple[Flags, ...],
    samples: tuple[int, ...],
    operands: Arrays,
) -> tuple[Any, ...]:
    """`derivative` tells the program from the job's others. `operands` are as in `prepare`."""
    described, buffers = [], []
    for each in operands:
        shared = each is not None and math.prod(each.shape[: job.depth]) == 1
        described.append(None if each is None else xla_entries.Operand(each.dtype, shared))
        if each is not None:
            whole = (*samples, *each.shape[job.depth :])
            buffers.append(each if shared else jnp.broadcast_to(each, whole))
    name, count = f"{job.text} {derivative}", math.prod(samples)
    entry = xla_entries.prepare(name, native, formals, job.rows, job.threads, count, described)
    made = [job.rows.shape(each) for each in formals if each and each.use.is_made]
    types = [jax.ShapeDtypeStruct((*samples, *shape), job.dtype) for shape in made]
    if native.program.saves:
        types.append(jax.ShapeDtypeStruct((*samples, saved_size(job, *derivative)), np.uint8))
    types.append(jax.ShapeDtypeStruct((entry.workspace,), np.uint8))
    return tuple(jax.ffi.ffi_call(TARGET, types)(*buffers, entry=np.int64(entry.digest))[:-1])


def _setting(job: Job) -> Setting:
    assert job.target is not None
    return job.setting._replace(backend=_Foreign(job.target))


def _gradient(job: Job, wanted: Flags) -> Gradient:
    return job.network.gradient(_setting(job), Wanted.of(wanted, job.first_weight))


def saved_size(job: Job, wanted: Flags) -> int:
    """In bytes, however many rows are taken. Nothing is compiled."""
    arena = Arena(_gradient(job, wanted).saved, job.dtype.itemsize)
    return xla_entries.saved_bytes(arena.saved_size(job.rows.cells, job.rows.batch))


def forward(job: Job, wanted: Flags, selection: Selection, arrays: Arrays) -> Sequence[Any]:
    """The results. Unless `wanted` is empty, the values saved for those gradients follow."""
    routine = _gradient(job, wanted).forward if wanted else job.network.routine(_setting(job), None)
    operands = [*selection, None, *arrays]
    return routine(job, (wanted,), job.samples(operands), operands) or ()


def backward(
    job: Job, wanted: Flags, selection: Selection, arrays: Arrays, saved: Any, seeds: Arrays
) -> list[Any]:
    """The gradient of each of the wanted arrays."""
    absent, split = tuple([seed is None for seed in seeds]), job.first_weight
    routine, reads, shares = _gradient(job, wanted).pull(absent)
    operands = [*selection, saved, *compress(arrays[:split], reads)]
    operands += [seed for seed in seeds if seed is not None]
    operands += compress(arrays[split:], reads[split:])
    samples = job.samples([*selection, *arrays, saved, *seeds])
    made = routine(job, (wanted, absent), samples, operands) or ()
    return [
        reduce(add, [made[place] for place in places])
        if places
        else jnp.zeros((*samples, *job.rows.shape(formal)), job.dtype)
        for places, formal in compress(zip(shares, job.given, strict=True), wanted)
    ]
