"""Traced cells joined into a program, with the executables that have been made of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress, count, zip_longest
from typing import Any, NamedTuple

import numpy as np
import optree

from recurra.arguments import Arguments
from recurra.arrays import Array, DType
from recurra.backends.interface import Backend, Executable, Launch
from recurra.compiler.autodiff import Differentiated, differentiate
from recurra.compiler.graph import Node
from recurra.compiler.program import (
    Buffer,
    Carry,
    Home,
    Port,
    Program,
    Scan,
    hoist_static,
    simplified,
)
from recurra.compiler.prologue import Prologue, PrologueGradient
from recurra.compiler.trace import Signature, Traced
from recurra.nests import Nest
from recurra.sharing import lazy


class StatePlace(NamedTuple):
    """Where a cell's state lies: in which leaf of the network's, at which layer, from where on."""

    leaf: int
    layer: int = 0
    column: int = 0


class Placed(NamedTuple):
    cell: Traced
    states: tuple[StatePlace, ...]
    reverse: bool = False


# Layers. The cells of one write side by side, and the next layer reads what they wrote.
Stack = tuple[tuple[Placed, ...], ...]


def stacked(layers: Sequence[Sequence[Traced]]) -> Stack:
    """Layers of one cell, or two for both directions, with states stacked as in torch.nn."""
    rows = count()

    def place(cell: Traced, side: int, row: int) -> Placed:
        states = [StatePlace(leaf, row) for leaf in range(len(cell.step.states))]
        return Placed(cell, tuple(states), reverse=side == 1)

    return tuple(
        tuple([place(cell, side, next(rows)) for side, cell in enumerate(cells)])
        for cells in layers
    )


class Wanted(NamedTuple):
    """The gradients that cost work: of which inputs and static values, and of which operands."""

    inputs: tuple[bool, ...]
    operands: frozenset[int]


class Backward(NamedTuple):
    executable: Executable
    prologue: PrologueGradient


class Gradient:
    """A forward program that saves values, and a backward one for each set of cotangents."""

    def __init__(
        self,
        program: Program,
        sources: dict[Buffer, Node],
        prologue: Prologue,
        backend: Backend,
        dtype: DType,
        wanted: Wanted,
    ) -> None:
        self._program, self._sources, self._backend = program, sources, backend
        self._dtype, self._operands = dtype, wanted.operands
        weights = compress(sources, prologue.depends_on(wanted.operands))
        self._buffers = {*weights, *compress(program.arguments, wanted.inputs)}
        self._whole = differentiate(program, self._buffers)
        self.forward = backend.compile(self._whole.forward, dtype)
        # What a pullback must keep: which of the arguments, of the weights, and of the operands.
        self.arguments_read = [each in self._whole.backward.read for each in program.arguments]
        self.weights_read = [each in self._whole.backward.read for each in program.weights]
        self.operands_read = self._prologue(self._whole).operands_read
        self._backwards: dict[tuple[bool, ...], Backward] = {}

    def _prologue(self, programs: Differentiated) -> PrologueGradient:
        return PrologueGradient(
            [self._sources[each] for each in programs.gradients], self._operands
        )

    def backward(self, absent: tuple[bool, ...]) -> Backward:
        """`absent` says which results, the last of the arguments, have no cotangent."""
        if (found := self._backwards.get(absent)) is None:
            programs, arguments = self._whole, self._program.arguments
            if any(absent):
                results = arguments[len(arguments) - len(absent) :]
                programs = differentiate(
                    self._program, self._buffers, set(compress(results, absent))
                )
            program = (
                simplified(programs.backward) if self._backend.optimises else programs.backward
            )
            executable = self._backend.compile(program, self._dtype)
            found = self._backwards[absent] = Backward(executable, self._prologue(programs))
        return found


class Network:
    """Stacks that read the same inputs, and each give their own outputs.

    Its program's arguments are `Arguments.arrays`, then the outputs and the final states.
    """

    def __init__(self, stacks: tuple[Stack, ...], signature: Signature) -> None:
        self.signature = signature
        cells = (each.cell for stack in stacks for layer in stack for each in layer)
        sources = dict.fromkeys(node for cell in cells for node in cell.sources)
        self._sources = {Buffer(math.prod(node.shape)): node for node in sources}
        self._prologue = Prologue(tuple(sources))
        self._traced, outputs = _join(
            stacks, signature, dict(zip(sources, self._sources, strict=True))
        )
        self.output_widths = [each.width for each in outputs]
        self._executables: dict[tuple[Backend, DType], Executable] = {}
        self._gradients: dict[tuple[Backend, DType, Wanted], Gradient] = {}

    @lazy
    def _optimised(self) -> Program:
        return hoist_static(simplified(self._traced))

    def _program(self, backend: Backend) -> Program:
        return self._optimised if backend.optimises else self._traced

    def executable(self, backend: Backend, dtype: DType) -> Executable:
        if (found := self._executables.get((backend, dtype))) is None:
            found = self._executables[backend, dtype] = backend.compile(
                self._program(backend), dtype
            )
        return found

    def gradient(self, backend: Backend, dtype: DType, wanted: Wanted) -> Gradient:
        key = (backend, dtype, wanted)
        if (found := self._gradients.get(key)) is None:
            found = self._gradients[key] = Gradient(
                self._program(backend), self._sources, self._prologue, *key
            )
        return found

    def weights(self, operands: Sequence[Array], dtype: DType) -> list[Array]:
        return self._prologue.run(operands, dtype)


def _join(
    stacks: tuple[Stack, ...], signature: Signature, weights: dict[Node, Buffer]
) -> tuple[Program, list[Buffer]]:
    """The program and its outputs."""
    inputs = [Buffer(width, per_step=True) for width in signature.inputs.widths]
    static = [Buffer(width) for width in signature.static.widths]
    initial, reset, final = (list(map(Buffer, signature.state.widths)) for _ in range(3))

    def carry(leaf: int, layer: int, column: int) -> Carry:
        first, last, again = (Port(each[leaf], column, layer) for each in (initial, final, reset))
        return Carry(first, last, again)

    def scan(placed: Placed, below: list[Buffer], above: list[Buffer], side: int) -> Scan:
        cell, states, reverse = placed
        pairs = zip(above, cell.step.outputs, strict=True)
        return Scan(
            cell.step,
            tuple(map(Port, below + static)),
            tuple(Port(buffer, side * node.width) for buffer, node in pairs),
            tuple(carry(*place) for place in states),
            tuple(weights[node] for node in cell.sources),
            reverse=reverse,
        )

    layers, tops = [], [inputs] * len(stacks)
    for depth, level in enumerate(zip_longest(*stacks, fillvalue=())):
        scans: list[Scan] = []
        for index, cells in compress(enumerate(level), level):
            home = Home.CALLER if depth == len(stacks[index]) - 1 else Home.TEMPORARY
            widths = (node.width * len(cells) for node in cells[0].cell.step.outputs)
            below, tops[index] = tops[index], [Buffer(width, True, home) for width in widths]
            scans += (scan(cell, below, tops[index], side) for side, cell in enumerate(cells))
        layers.append(tuple(scans))
    outputs = [buffer for top in tops for buffer in top]
    arguments = (*inputs, *static, *initial, *reset, *outputs, *final)
    return Program(tuple(layers), arguments, tuple(weights.values())), outputs


@lru_cache(maxsize=256)
def network_of(stacks: tuple[Stack, ...], signature: Signature) -> Network:
    """Cells of the same structure share one network, and so its kernels."""
    return Network(stacks, signature)


class Operand(NamedTuple):
    """Where a leaf of the params stands among a trace's operands."""

    position: int
    transposed: bool = False


class Model(NamedTuple):
    """A network and the values that it runs with.

    `params` has an Operand for each leaf that has a gradient, and None for each other.
    """

    network: Network
    operands: Sequence[Array]
    params: Nest
    outputs: optree.PyTreeSpec  # Cells that share a network may order a dict's keys differently.

    def run(self, launch: Launch, arguments: Arguments) -> tuple[Any, Any]:
        """(outputs, final state) in the user's nests."""
        plan, dtype, state = arguments.plan, arguments.dtype, arguments.signature.state
        outputs = [plan.allocate(width, dtype) for width in self.network.output_widths]
        final = [np.empty((*arguments.state_shape, width), dtype) for width in state.widths]
        launch([*arguments.arrays, *map(plan.inward, outputs), *final])
        return self.outputs.unflatten(map(plan.outward, outputs)), state.tree.unflatten(final)
