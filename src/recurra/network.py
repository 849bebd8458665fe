"""Traced cells joined into a program, with the executables that have been made of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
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

# Layers, each with one traced cell, or two for both directions.
Stack = tuple[tuple[Traced, ...], ...]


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
    """Its program's arguments are `Arguments.arrays`, then the outputs and the final states."""

    def __init__(self, stack: Stack, signature: Signature) -> None:
        self.signature = signature
        sources = dict.fromkeys(node for layer in stack for cell in layer for node in cell.sources)
        self._sources = {Buffer(math.prod(node.shape)): node for node in sources}
        self._prologue = Prologue(tuple(sources))
        self._traced, outputs = _join(
            stack, signature, dict(zip(sources, self._sources, strict=True))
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
    outputs: optree.PyTreeSpec  # Cells that share a network may order a dict's keys differently.

    def run(self, launch: Launch, arguments: Arguments) -> tuple[Any, Any]:
        """(outputs, final state) in the user's nests."""
        plan, dtype, state = arguments.plan, arguments.dtype, arguments.signature.state
        outputs = [plan.allocate(width, dtype) for width in self.network.output_widths]
        final = [np.empty((*arguments.state_shape, width), dtype) for width in state.widths]
        launch([*arguments.arrays, *map(plan.inward, outputs), *final])
        return self.outputs.unflatten(map(plan.outward, outputs)), state.tree.unflatten(final)
