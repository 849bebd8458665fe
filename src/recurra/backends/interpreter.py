"""Run a program as it was traced, step by step, with NumPy: what kernels must match."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from recurra.arrays import Array, DType
from recurra.backends.interface import Formal, Routine
from recurra.compiler import graph
from recurra.compiler.primitives import evaluate
from recurra.compiler.program import Buffer, Home, Port, Program, Scan
from recurra.sequences import BATCH_MAJOR, FRAME, Axes, Extent, Request, RowPlan


class Interpreter:
    optimises = declines = False

    def compile(self, program: Program, dtype: DType) -> Interpreted:
        return Interpreted(program, dtype)


@dataclass(frozen=True)
class Interpreted:
    program: Program
    dtype: DType
    frozen: Sequence[Array] = ()

    def routine(self, axes: Axes, formals: Sequence[Formal | None]) -> Routine:
        return partial(self._run, axes, formals)

    def freeze(self, weights: Sequence[Array]) -> Interpreted:
        return replace(self, frozen=weights)

    def explain(self, extent: Extent) -> str:
        scans = (f"scan {number}:\n{scan.step}" for number, scan in enumerate(self.program.scans))
        heading = f"back end: interpreter, {self.dtype}, {extent.steps} steps of NumPy calls"
        return "\n".join([heading, *scans])

    def _run(
        self, axes: Axes, formals: Sequence[Formal | None], threads: object, saved: Any, *rest: Any
    ) -> tuple[Any, ...]:
        program, count = self.program, len(Request._fields)
        plan, given = RowPlan.of_checked(axes, Request(*rest[:count])), iter(rest[count:])
        sizes: dict[Any, int] = {"batch": plan.batch, **dict(zip(axes, plan.shape, strict=True))}
        made: list[Any] = []

        def array(formal: Formal | None) -> Any:
            if formal is None or not formal.use.is_made:
                return formal and next(given)
            made.append(np.zeros([sizes.get(size, size) for size in formal.shape], self.dtype))
            return made[-1]

        def zeros(buffer: Buffer) -> Array:
            leading = plan.shape if buffer.per_step else (plan.batch,)
            return np.zeros((*leading, buffer.width), self.dtype)

        buffers = program.arguments + program.weights
        arrays = dict(zip(buffers, (*map(array, formals), *self.frozen), strict=True))
        if program.saves:
            made.append(saved := list(map(zeros, program.saved)))
        arrays |= zip(program.saved, saved or (), strict=True)
        for scan in program.scans:
            for buffer, *_ in scan.written:
                if buffer.home is Home.TEMPORARY and buffer not in arrays:
                    arrays[buffer] = zeros(buffer)
            with np.errstate(all="ignore"):
                _Walk(scan, plan, arrays, self.dtype).run()
        return tuple(made)


@dataclass
class _Walk:
    scan: Scan
    plan: RowPlan
    arrays: dict[Buffer, Array | None]
    dtype: DType

    def at(self, t: int, sequences: Array) -> tuple[int | Array, ...]:
        """The index of step t of some sequences in a per-step array."""
        if self.plan.offsets is not None:
            return (self.plan.offsets[sequences] + t,)
        if self.plan.axes is BATCH_MAJOR:
            return (sequences, t)
        return (sequences,) if self.plan.axes is FRAME else (t, sequences)

    def present(self, t: int) -> Array:
        """The sequences that have a step t."""
        plan = self.plan
        lengths = plan.lengths if plan.offsets is None else np.diff(plan.offsets)
        return np.arange(plan.batch) if lengths is None else np.flatnonzero(lengths > t)

    def marked(self, flags: Array | None, t: int) -> Array:
        present = self.present(t)
        return present if flags is None else present[flags[self.at(t, present)]]

    def index(
        self, port: Port, array: Array, t: int, sequences: Array, width: int
    ) -> tuple[Any, ...]:
        columns = slice(port.column, port.column + width)
        if port.buffer.per_step:
            return (*self.at(t, sequences), columns)
        return (*[port.layer] * (array.ndim - 2), sequences, columns)

    def read(self, port: Port | None, t: int, sequences: Array, width: int) -> Array:
        array = self.arrays[port.buffer] if port else None
        if port is None or array is None:
            return np.zeros((len(sequences), width), self.dtype)
        if array.ndim == 1:
            return np.tile(array[port.column : port.column + width], (len(sequences), 1))
        return np.asarray(array[self.index(port, array, t, sequences, width)])

    def write(self, port: Port | None, t: int, sequences: Array, value: Array) -> None:
        if port and (array := self.arrays[port.buffer]) is not None:
            array[self.index(port, array, t, sequences, value.shape[-1])] = value

    def run(self) -> None:
        scan, plan = self.scan, self.plan
        everyone = np.arange(plan.batch)
        self.order = graph.topological(scan.step.roots)
        self.states = [
            self.read(carry.initial, 0, everyone, node.width)
            for carry, node in zip(scan.carries, scan.step.states, strict=True)
        ]
        if scan.once:
            taken = [self.marked(plan.mask, t) for t in range(plan.steps)]
            self.step(0, np.unique(np.concatenate([everyone[:0], *taken])))
            return
        reverse = scan.reverse != plan.reverse
        meets_first_reset = reverse == scan.adjoint
        for t in reversed(range(plan.steps)) if reverse else range(plan.steps):
            live = self.marked(plan.mask, t)
            if reverse:
                self.step(t, live)
            if plan.resets is not None and (t > 0 or meets_first_reset):
                self.reset(self.marked(plan.resets, t))
            if not reverse:
                self.step(t, live)
        for carry, state in zip(scan.carries, self.states, strict=True):
            self.write(carry.final, 0, everyone, state)

    def reset(self, sequences: Array) -> None:
        for carry, state in zip(self.scan.carries, self.states, strict=True):
            if not carry.persistent:
                spilled = self.read(carry.spill, 0, sequences, state.shape[-1])
                self.write(carry.spill, 0, sequences, spilled + state[sequences])
                state[sequences] = self.read(carry.reset, 0, sequences, state.shape[-1])

    def step(self, t: int, live: Array) -> None:
        scan, step = self.scan, self.scan.step
        # An input's port may run on past the columns that its leaf reads.
        widths = {node.index: node.width for node in self.order if node.kind == "input"}
        inputs = [self.read(port, t, live, widths.get(i, 0)) for i, port in enumerate(scan.inputs)]
        leaves = {"input": inputs, "state": [state[live] for state in self.states]}
        weights: list[Any] = [self.arrays[each] for each in scan.weights]
        values = evaluate(self.order, leaves, self.dtype, weights)
        for port, node in zip(scan.outputs, step.outputs, strict=True):
            self.write(port, t, live, values[node])
        for state, node in zip(self.states, step.states, strict=True):
            state[live] = values[node]
        for left, right, view in step.outers:
            x, y = (
                np.broadcast_to(values[node], (len(live), node.width)) for node in (left, right)
            )
            view.read(self.array(scan.gradients[view.slot]))[...] += x.T @ y

    def array(self, buffer: Buffer | None) -> Array:
        array = buffer and self.arrays[buffer]
        assert isinstance(array, np.ndarray)
        return array
