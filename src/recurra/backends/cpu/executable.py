"""A program compiled for the CPU. Running it is one native call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from recurra.arrays import Array, DType
from recurra.backends.cpu import explain, libraries, memory, runtime
from recurra.backends.cpu.blueprint import Blueprint, Variant
from recurra.backends.cpu.descriptor import Descriptor
from recurra.backends.cpu.records import Call, Slot
from recurra.backends.cpu.target import Target, host_caches
from recurra.backends.cpu.threads import Cost, Split, get_num_threads
from recurra.backends.interface import Bound
from recurra.compiler.program import Program, Scan
from recurra.sequences import RowPlan

# Packing costs about as much as multiplying this many rows by unpacked weights.
_MOST_UNPACKED_ROWS = 4
_RECENT_LAUNCHES = 64

# ctypes releases the GIL around a call of this type.
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.py_object)


@dataclass(frozen=True)
class CpuBackend:
    target: Target
    optimises = True

    def variant(self, rows: int | None) -> bool:
        """Whether to pack the weights."""
        return rows is None or rows > _MOST_UNPACKED_ROWS

    def compile(self, program: Program, dtype: DType, variant: bool) -> CpuExecutable:
        return CpuExecutable(program, Variant(self.target, host_caches(), dtype, variant))

    def explain(self, program: Program, dtype: DType, variant: bool, plan: RowPlan) -> str:
        chosen = Variant(self.target, host_caches(), dtype, variant)
        blueprints = _blueprints(program, chosen)
        split = _cost(program, blueprints).split(
            plan.rows, plan.steps, plan.batch, get_num_threads()
        )
        return explain.describe(program, blueprints, chosen, split)


def _blueprints(program: Program, variant: Variant) -> dict[Scan, Blueprint]:
    return {
        scan: libraries.blueprint(scan.step, len(scan.inputs), variant) for scan in program.scans
    }


def _cost(program: Program, blueprints: dict[Scan, Blueprint]) -> Cost:
    return Cost.of([[blueprints[scan] for scan in layer] for layer in program.layers])


class CpuExecutable:
    def __init__(self, program: Program, variant: Variant) -> None:
        blueprints = _blueprints(program, variant)
        self._is_packed, self._argument_count = variant.packed, len(program.arguments)
        self._cost = _cost(program, blueprints)
        self._kernels = {each: libraries.kernel(each) for each in blueprints.values()}
        self._descriptor = Descriptor(
            program,
            blueprints,
            variant.dtype.itemsize,
            lambda blueprint, name: self._kernels[blueprint].address(name),
        )
        self._entry = _Entry(
            libraries.runtime(variant.target, variant.dtype).address(runtime.ENTRY)
        )
        self._small_launches: dict[tuple[int, ...], tuple[bytes, int]] = {}

    def new_saved(self, plan: RowPlan) -> memory.Lease:
        return memory.Lease(self._descriptor.saved.size(plan.rows, plan.batch))

    def borrow(self, weights: Sequence[Array]) -> Bound:
        return partial(self._run, None, weights)

    def own(self, weights: Sequence[Array]) -> Bound:
        if not self._is_packed:
            return self.borrow([weight.copy() for weight in weights])
        # A call with no sequences only packs.
        packed = memory.Lease(self._descriptor.packed_size)
        self._run(packed, weights, RowPlan(0, 0), [None] * self._argument_count, None)
        return partial(self._run, packed, ())

    def _run(
        self,
        packed: memory.Lease | None,
        weights: Sequence[Array],
        plan: RowPlan,
        arguments: Sequence[Array | None],
        saved: memory.Lease | None,
    ) -> None:
        uneven = plan.lengths is not None or plan.mask is not None
        key = (plan.steps, plan.batch, plan.reverse, not weights, packed is None)
        launch = None if uneven else self._small_launches.get(key)
        if launch is None:
            launch = self._launch(plan, pack=bool(weights), own_packed=packed is not None)
            if not uneven and self._cost.is_small(plan.rows, plan.steps):
                if len(self._small_launches) > _RECENT_LAUNCHES:
                    self._small_launches.clear()
                self._small_launches[key] = launch
        call, size = launch
        workspace = memory.borrow(size)
        # In the order of records.Fixed. The tuple keeps every array alive during the call.
        self._entry(
            call,
            (
                workspace,
                packed and packed.block,
                saved and saved.block,
                _slots(plan) if uneven else None,
                plan.mask,
                plan.resets,
                *arguments,
                *weights,
            ),
        )
        memory.give_back(workspace)

    def _launch(self, plan: RowPlan, pack: bool, own_packed: bool) -> tuple[bytes, int]:
        """The call's record, and the size of its workspace."""
        descriptor, rows, split = self._descriptor, plan.rows, Split()
        if not self._cost.is_small(rows, plan.steps):
            split = self._cost.split(rows, plan.steps, plan.batch, get_num_threads())
        threads = descriptor.temporary.size(rows, plan.batch)
        private = threads + split.threads * descriptor.thread_size
        packed = private + (split.shards - 1) * descriptor.private_size
        call = Call.pack(
            program=descriptor.address,
            steps=plan.steps,
            batch=plan.batch,
            rows=rows,
            reverse=plan.reverse,
            **split._asdict(),
            pack_weights=pack,
            threads=threads,
            private=private,
            packed=packed,
        )
        return call, packed + (0 if own_packed else descriptor.packed_size)


def _slots(plan: RowPlan) -> Array:
    """A `Slot` record for each sequence, those with the most steps first."""
    sequences, counts = np.arange(plan.batch), plan.counts()
    lengths = np.full(plan.batch, plan.steps) if plan.lengths is None else plan.lengths
    table = np.empty((plan.batch, len(Slot.fields)), np.int64)
    columns = {
        "sequence": sequences,
        "count": counts,
        "length": lengths,
        "start": sequences if plan.offsets is None else plan.offsets[:-1],
        "first": lengths.cumsum() - lengths,
    }
    for index, name in enumerate(Slot.fields):
        table[:, index] = columns[name]
    return table.take((-counts).argsort(kind="stable"), axis=0)
