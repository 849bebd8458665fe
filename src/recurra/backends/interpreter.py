"""Run a program as it was traced, step by step, with NumPy: what kernels must match."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from recurra.arrays import Array, DType
from recurra.backends.interface import Bound, Launch
from recurra.compiler import graph
from recurra.compiler.primitives import evaluate
from recurra.compiler.program import Buffer, Home, Port, Program, Scan
from recurra.sequences import FRAME, RowPlan


class Interpreter:
    optimises = False

    def compile(self, program: Program, dtype: DType) -> Interpreted:
        return Interpreted(program, dtype)


Saved = list[Array]


@dataclass(frozen=True)
class Interpreted:
    program: Program
    dtype: DType

    def new_saved(self, plan: RowPlan) -> Saved:
        return [_allocate(buffer, plan, self.dtype) for buffer in self.program.saved]

    def launch(self, weights: Sequence[Array], plan: RowPlan, saved: Saved | None) -> Launch:
        return _Launch(self, weights, plan, saved)

    def freeze(self, weights: Sequence[Array]) -> Bound:
        return partial(self.launch, weights, saved=None)

    def explain(self, plan: RowPlan) -> str:
        scans = (f"scan {number}:\n{scan.step}" for number, scan in enumerate(self.program.scans))
        heading = f"back end: interpreter, {self.dtype}, {plan.steps} steps of NumPy calls"
        return "\n".join([heading, *scans])


@dataclass(frozen=True)
class _Launch:
    executable: Interpreted
    weights: Sequence[Array]
    plan: RowPlan
    saved: Saved | None

    def __call__(self, arguments: Sequence[Array | None]) -> None:
        program, dtype = self.executable.program, self.executable.dtype
        buffers = program.arguments + program.weights
        arrays = dict(zip(buffers, (*arguments, *self.weights), strict=True))
        arrays |= zip(program.saved, self.saved or (), strict=True)
        for scan in program.scans:
            for buffer, *_ in scan.written:
                if buffer.home is Home.TEMPORARY and buffer not in arrays:
                    arrays[buffer] = _allocate(buffer, self.plan, dtype)
            with np.errstate(all="ignore"):
                _Walk(scan, self.plan, arrays, dtype).run()

    def repeater(self, *_: object) -> None:
        """Checks cost nothing beside interpreting."""


def _allocate(buffer: Buffer, plan: RowPlan, dtype: DType) -> Array:
    if buffer.per_step:
        return plan.inward(plan.allocate(buffer.width, dtype))
    return np.zeros((plan.batch, buffer.width), dtype)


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
        return (sequences,) if self.plan.axes is FRAME else (t, sequences)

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
        lengths = np.full(plan.batch, plan.steps) if plan.lengths is None else plan.lengths
        self.order = graph.topological(scan.step.roots)
        self.states = [
            self.read(carry.initial, 0, everyone, node.width)
            for carry, node in zip(scan.carries, scan.step.states, strict=True)
        ]
        if scan.once:
            self.step(0, everyone[plan.counts() > 0])
            return
        reverse = scan.reverse != plan.reverse
        meets_first_reset = reverse == scan.adjoint
        for t in reversed(range(plan.steps)) if reverse else range(plan.steps):
            present = everyone[lengths > t]
            live = present if plan.mask is None else present[plan.mask[self.at(t, present)][:, 0]]
            if reverse:
                self.step(t, live)
            if plan.resets is not None and (t > 0 or meets_first_reset):
                self.reset(present[plan.resets[self.at(t, present)][:, 0]])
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
        values = evaluate(
            self.order, leaves, self.dtype, [self.array(each) for each in scan.weights]
        )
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
