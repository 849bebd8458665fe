"""Traced cells joined into a program, with the executables that have been made of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from recurra.arguments import Arguments
from recurra.arrays import Array, DType
from recurra.backends.interface import Backend, Executable, Launch
from recurra.compiler.autodiff import differentiate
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

# Layers, each with one traced cell, or two for both directions.
Stack = tuple[tuple[Traced, ...], ...]


class Wanted(NamedTuple):
    """The gradients that cost work: of which inputs and static values, and of which operands."""

    inputs: tuple[bool, ...]
    operands: frozenset[int]


class Gradient(NamedTuple):
    forward: Executable
    backward: Executable
    reads: tuple[bool, ...]  # Which of the forward arguments the backward program needs again.
    prologue: PrologueGradient


class Network:
    """Its program's arguments are `Arguments.arrays`, then the outputs and the final states."""

    def __init__(self, stack: Stack, signature: Signature) -> None:
        self.signature = signature
        sources = dict.fromkeys(node for layer in stack for cell in layer for node in cell.sources)
        self._sources = {Buffer(math.prod(node.shape)): node for node in sources}
        self._prologue = Prologue(tuple(sources))
        self._traced, outputs = _join(
            stack, signature, dict(zip(sources, self._sources, strict=True))
        )
        self.output_tree, self.output_widths = (
            stack[-1][0].outputs,
            [each.width for each in outputs],
        )
        self._executables: dict[tuple[Backend, DType], Executable] = {}
        self._gradients: dict[tuple[Backend, DType, Wanted], Gradient] = {}

    @cached_property
    def _optimised(self) -> Program:
        return hoist_static(simplified(self._traced))

    def executable(self, backend: Backend, dtype: DType) -> Executable:
        if (found := self._executables.get((backend, dtype))) is None:
            program = self._optimised if backend.optimises else self._traced
            found = self._executables[backend, dtype] = backend.compile(program, dtype)
        return found

    def gradient(self, backend: Backend, dtype: DType, wanted: Wanted) -> Gradient:
        if (found := self._gradients.get((backend, dtype, wanted))) is None:
            program = self._optimised if backend.optimises else self._traced
            weights = compress(self._sources, self._prologue.depends_on(wanted.operands))
            inputs = compress(program.arguments, wanted.inputs)
            forward, backward, gradients = differentiate(program, {*weights, *inputs})
            backward = simplified(backward) if backend.optimises else backward
            found = self._gradients[backend, dtype, wanted] = Gradient(
                backend.compile(forward, dtype),
                backend.compile(backward, dtype),
                tuple(buffer in backward.read for buffer in forward.arguments),
                PrologueGradient([self._sources[each] for each in gradients], wanted.operands),
            )
        return found

    def weights(self, operands: Sequence[Array], dtype: DType) -> list[Array]:
        return self._prologue.run(operands, dtype)

    def run(self, launch: Launch, arguments: Arguments) -> tuple[Any, Any]:
        """(outputs, final state) in the user's nests."""
        plan, dtype, state = arguments.plan, arguments.dtype, arguments.signature.state
        outputs = [plan.allocate(width, dtype) for width in self.output_widths]
        final = [np.empty((*arguments.state_shape, width), dtype) for width in state.widths]
        launch([*arguments.arrays, *map(plan.inward, outputs), *final])
        return self.output_tree.unflatten(map(plan.outward, outputs)), state.tree.unflatten(final)


def _join(
    stack: Stack, signature: Signature, weights: dict[Node, Buffer]
) -> tuple[Program, list[Buffer]]:
    """The program and its outputs. The directions of a layer write side by side into one buffer."""
    inputs = [Buffer(width, per_step=True) for width in signature.inputs.widths]
    static = [Buffer(width) for width in signature.static.widths]
    initial, reset, final = (list(map(Buffer, signature.state.widths)) for _ in range(3))
    layers, below = [], inputs
    for depth, cells in enumerate(stack):
        widths = [node.width for node in cells[0].step.outputs]
        home = Home.CALLER if depth == len(stack) - 1 else Home.TEMPORARY
        above = [Buffer(width * len(cells), True, home) for width in widths]
        scans = []
        for side, cell in enumerate(cells):
            outputs = (Port(each, side * width) for each, width in zip(above, widths, strict=True))
            row = depth * len(cells) + side
            carries = (
                Carry(Port(first, 0, row), Port(last, 0, row), Port(again, 0, row))
                for first, last, again in zip(initial, final, reset, strict=True)
            )
            ports = (tuple(map(Port, below + static)), tuple(outputs), tuple(carries))
            slots = tuple(weights[node] for node in cell.sources)
            scans.append(Scan(cell.step, *ports, slots, reverse=side == 1))
        layers.append(tuple(scans))
        below = above
    arguments = (*inputs, *static, *initial, *reset, *below, *final)
    return Program(tuple(layers), arguments, tuple(weights.values())), below


@lru_cache(maxsize=256)
def network_of(stack: Stack, signature: Signature) -> Network:
    """Cells of the same structure share one network, and so its kernels."""
    return Network(stack, signature)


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
