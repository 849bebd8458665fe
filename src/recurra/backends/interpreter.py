"""Run a program as it was traced, step by step, with an array library: what kernels must match.

Apart from weight gradients nothing is changed in place, so a host can differentiate a run.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from recurra.arrays import Array, DType, Shape
from recurra.backends.interface import Formal, Routine
from recurra.compiler import graph
from recurra.compiler.precision import Precision, RoundingLibrary
from recurra.compiler.primitives import Library, evaluate
from recurra.compiler.program import Buffer, Port, Program, Scan
from recurra.sequences import BATCH_MAJOR, FRAME, Axes, Extent, RowPlan, split_request


class Interpreter:
    optimises = declines = False

    def compile(self, program: Program, dtype: DType) -> Interpreted:
        return Interpreted(program, Library(dtype))

    def freeze(
        self, program: Program, dtype: DType, precision: Precision, weights: Sequence[Array]
    ) -> Interpreted:
        library = Library(dtype) if precision is Precision.FULL else RoundingLibrary(precision)
        return Interpreted(program, library, weights)


@dataclass(frozen=True)
class Interpreted:
    program: Program
    library: Library
    frozen: Sequence[Array] = ()

    def routine(self, axes: Axes, formals: Sequence[Formal | None]) -> Routine:
        return partial(self._run, axes, formals)

    def explain(self, extent: Extent) -> str:
        scans = (f"scan {number}:\n{scan.step}" for number, scan in enumerate(self.program.scans))
        heading = (
            f"back end: interpreter, {self.library.dtype}, {extent.steps} steps of array calls"
        )
        return "\n".join([heading, *scans])

    def _run(
        self, axes: Axes, formals: Sequence[Formal | None], threads: object, saved: Any, *rest: Any
    ) -> tuple[Any, ...]:
        request, arrays = split_request(rest)
        return self.run(_LiveRows(RowPlan.of(axes, request), self.library), formals, arrays, saved)

    def run(
        self, rows: Rows, formals: Sequence[Formal | None], arrays: Sequence[Any], saved: Any = None
    ) -> tuple[Any, ...]:
        program, memory, given = self.program, Memory(self.library, rows), iter(arrays)
        memory.arrays |= zip(program.weights, self.frozen, strict=False)
        memory.written |= zip(program.saved, saved or (), strict=False)
        gradients = {each for scan in program.scans for each in scan.gradients}
        pairs = list(zip(program.arguments + program.weights, formals, strict=False))
        for buffer, formal in pairs:
            if formal and buffer in gradients:
                memory.arrays[buffer] = np.zeros(formal.shape, self.library.dtype)
            elif formal and not formal.use.is_made:
                memory.arrays[buffer] = next(given)
        with self.library.as_kernels():
            for scan in program.scans:
                rows.walk(scan, memory).run()
        made = [memory.result(*pair) for pair in pairs if pair[1] and pair[1].use.is_made]
        if program.saves:
            made.append([memory.written[each] for each in program.saved])
        return tuple(made)


class Rows(Protocol):
    """How the rows of a call are held while it runs, and how a scan goes along them."""

    batch: int
    shape: Shape  # The leading axes of a value that has a row for each step.

    def gather(self, array: Any) -> Any:
        """Such a value, from one of the caller's arrays."""

    def scatter(self, value: Any) -> Any:
        """The other way, with zeros at the steps that are not taken."""

    def walk(self, scan: Scan, memory: Memory) -> Walk: ...


class _LiveRows:
    """For each step, the sequences that take it and those that are reset before it.

    A value has only the live rows, step by step.
    """

    def __init__(self, plan: RowPlan, library: Library) -> None:
        self.plan, self._library, everyone = plan, library, np.arange(plan.batch)
        order = everyone if plan.order is None else plan.order
        lengths = plan.lengths if plan.offsets is None else np.diff(plan.offsets)
        self.live: list[Array] = []
        self.reset: list[Array] = []
        places, start = [(everyone[:0],) * len(plan.axes)], 0
        for t in range(plan.steps):
            place: tuple[Array, ...]
            if plan.step_sizes is not None:
                present = order[: plan.step_sizes[t]]
                place, start = (start + everyone[: len(present)],), start + len(present)
            else:
                present = everyone if lengths is None else np.flatnonzero(lengths > t)
                place = self._place(np.full_like(present, t), present)
            taken = slice(None) if plan.mask is None else plan.mask[place]
            self.live.append(present[taken])
            self.reset.append(present[:0] if plan.resets is None else present[plan.resets[place]])
            places.append(tuple(axis[taken] for axis in place))
        # Where the live rows lie in the caller's per-step arrays, step by step.
        self.index = tuple(map(np.concatenate, zip(*places, strict=True)))
        self.batch = plan.batch
        self.shape: Shape = self.index[0].shape

    def gather(self, array: Any) -> Any:
        return array[self.index]

    def scatter(self, value: Any) -> Any:
        blank = self._library.full((*self.plan.shape, value.shape[-1]), 0)
        return self._library.replaced(blank, self.index, value)

    def walk(self, scan: Scan, memory: Memory) -> Walk:
        return _LiveWalk(scan, self, memory)

    def _place(self, t: Array, sequences: Array) -> tuple[Array, ...]:
        if self.plan.offsets is not None:
            return (self.plan.offsets[sequences] + t,)
        if self.plan.axes is BATCH_MAJOR:
            return (sequences, t)
        return (sequences,) if self.plan.axes is FRAME else (t, sequences)


class Memory:
    """The value of each buffer."""

    def __init__(self, library: Library, rows: Rows) -> None:
        self.library, self._rows = library, rows
        self.arrays: dict[Buffer, Any] = {}
        self.written: dict[Buffer, dict[Port, Any]] = defaultdict(dict)

    def zeros(self, per_step: bool, width: int) -> Any:
        leading = self._rows.shape if per_step else (self._rows.batch,)
        return self.library.full((*leading, width), 0)

    def read(self, port: Port | None, width: int) -> Any:
        if port is None:
            return self.zeros(False, width)
        buffer, column, layer = port
        if (array := self.arrays.get(buffer)) is None:
            array = self._joined(buffer, layer)
        elif buffer.per_step:
            array = self._rows.gather(array)
        elif array.ndim == 1:
            array = self.library.broadcast(array, (self._rows.batch, buffer.width))
        elif array.ndim == 3:
            array = array[layer]
        return array[..., column : column + width]

    def write(self, port: Port | None, value: Any) -> None:
        if port is not None:
            self.written[port.buffer][port] = value

    def _joined(self, buffer: Buffer, layer: int) -> Any:
        """What scans wrote side by side; zeros if none did."""
        written = self.written[buffer]
        ports = sorted((port for port in written if port.layer == layer), key=lambda x: x.column)
        parts = [written[port] for port in ports] or [self.zeros(buffer.per_step, buffer.width)]
        return self.library.concatenate(parts, -1)

    def result(self, buffer: Buffer, formal: Any) -> Any:
        if buffer in self.arrays:
            return self.arrays[buffer]
        if buffer.per_step:
            return self._rows.scatter(self._joined(buffer, 0))
        if len(formal.shape) == 2:
            return self._joined(buffer, 0)
        layers = [self._joined(buffer, layer)[None] for layer in range(formal.shape[0])]
        return self.library.concatenate(layers, 0)


class Walk(ABC):
    """One scan, with all that it reads."""

    def __init__(self, scan: Scan, memory: Memory) -> None:
        self.scan, self.memory, self.library = scan, memory, memory.library
        self.order = graph.topological(scan.step.roots)
        self.weights = {
            view: self.library.read(view, memory.arrays[scan.weights[view.slot]])
            for node in self.order
            for view in node.views
        }
        # An input's port may run on past the columns that its leaf reads.
        widths = {node.index: node.width for node in self.order if node.kind == "input"}
        self.inputs = [memory.read(port, widths.get(i, 0)) for i, port in enumerate(scan.inputs)]
        pairs = list(zip(scan.carries, scan.step.states, strict=True))
        self.states = [memory.read(carry.initial, node.width) for carry, node in pairs]
        self.fresh = [memory.read(carry.reset, node.width) for carry, node in pairs]
        self.spilled = [memory.zeros(False, node.width) for _, node in pairs]

    @abstractmethod
    def advance(self) -> list[Any]:
        """Take the states to their end, and return the outputs."""

    def run(self) -> None:
        scan, memory, outputs = self.scan, self.memory, self.advance()
        for port, value in zip(scan.outputs, outputs, strict=True):
            memory.write(port, value)
        for carry, state, spilled in zip(scan.carries, self.states, self.spilled, strict=True):
            memory.write(carry.final, state)
            memory.write(carry.spill, spilled)


class _LiveWalk(Walk):
    def __init__(self, scan: Scan, rows: _LiveRows, memory: Memory) -> None:
        super().__init__(scan, memory)
        self.rows = rows

    def advance(self) -> list[Any]:
        return self.run_once() if self.scan.once else self.run_steps()

    def run_once(self) -> list[Any]:
        taken = np.unique(np.concatenate([np.arange(0), *self.rows.live]))
        values = self.step(taken, [each[taken] for each in self.inputs])
        return [self.put(self.memory.zeros(False, x.shape[-1]), taken, x) for x in values]

    def run_steps(self) -> list[Any]:
        scan, rows, library = self.scan, self.rows, self.library
        sizes = [len(each) for each in rows.live]
        # One split, since a host would differentiate each slice into an array of the whole size.
        inputs: list[Any] = [
            library.split(value, sizes) if port.buffer.per_step and sizes else value
            for port, value in zip(scan.inputs, self.inputs, strict=True)
        ]
        outputs: dict[int, list[Any]] = {}
        reverse = scan.reverse != rows.plan.reverse
        meets_first_reset = reverse == scan.adjoint
        for t in reversed(range(len(sizes))) if reverse else range(len(sizes)):
            resets = rows.reset[t] if t > 0 or meets_first_reset else ()
            if len(resets) and not reverse:
                self.reset(rows.reset[t])
            if sizes[t]:
                pairs = zip(scan.inputs, inputs, strict=True)
                given = [x[t] if p.buffer.per_step else x[rows.live[t]] for p, x in pairs]
                outputs[t] = self.step(rows.live[t], given)
            if len(resets) and reverse:
                self.reset(rows.reset[t])
        return [
            library.concatenate(
                [library.full((0, node.width), 0), *(outputs[t][i] for t in sorted(outputs))], 0
            )
            for i, node in enumerate(scan.step.outputs)
        ]

    def put(self, array: Any, sequences: Array, values: Any) -> Any:
        return self.library.replaced(array, (sequences,), values)

    def reset(self, sequences: Array) -> None:
        for i, carry in enumerate(self.scan.carries):
            if carry.spill:
                total = self.spilled[i][sequences] + self.states[i][sequences]
                self.spilled[i] = self.put(self.spilled[i], sequences, total)
            if not carry.persistent:
                fresh = self.fresh[i][sequences]
                self.states[i] = self.put(self.states[i], sequences, fresh)

    def step(self, live: Array, inputs: list[Any]) -> list[Any]:
        """Advance some sequences, and return their outputs."""
        scan, step = self.scan, self.scan.step
        leaves = {"input": inputs, "state": [state[live] for state in self.states]}
        values = evaluate(self.library, self.order, leaves, self.weights)

        def rows(node: graph.Node) -> Any:
            return self.library.broadcast(values[node], (len(live), node.width))

        pairs = zip(self.states, step.states, strict=True)
        self.states = [self.put(state, live, rows(node)) for state, node in pairs]
        for left, right, view in step.outers:
            gradient = self.memory.arrays[scan.gradients[view.slot]]  # type: ignore[index]
            view.read(gradient)[...] += rows(left).T @ rows(right)
        return list(map(rows, step.outputs))
