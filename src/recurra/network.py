"""Traced cells, joined into a program, with the executables that have been made of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from recurra import arrays
from recurra.arguments import Arguments
from recurra.arrays import Array, DType
from recurra.backends.interface import Backend, Bound, Executable
from recurra.compiler import graph
from recurra.compiler.autodiff import Differentiated, backpropagate, differentiate
from recurra.compiler.graph import Node
from recurra.compiler.primitives import evaluate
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
from recurra.compiler.trace import Signature, Traced

# Layers, each with one traced cell, or two for both directions.
Stack = tuple[tuple[Traced, ...], ...]


class Wanted(NamedTuple):
    """Which gradients cost work: those of these inputs and static values, and of these operands."""

    inputs: tuple[bool, ...]
    operands: frozenset[int]


class Gradient:
    """A network's forward and backward programs, and the way from their results to its operands."""

    def __init__(
        self, programs: Differentiated, sources: dict[Buffer, Node], wanted: Wanted
    ) -> None:
        self.forward, self.backward = programs.forward, programs.backward
        nodes = [sources[weight] for weight in programs.gradients]
        self.shapes = [node.shape for node in nodes]
        seeds = [(node, graph.leaf("gradient", i, node.shape)) for i, node in enumerate(nodes)]
        cotangents = backpropagate(seeds, lambda node: _is_operand(node, wanted))
        self._results = {
            node.index: value for node, value in cotangents.items() if _is_operand(node, wanted)
        }
        self._order = graph.topological(self._results.values())
        self.operands_read = {node.index for node in self._order if node.kind == "parameter"}

    def of_operands(
        self, operands: Sequence[Any], gradients: Sequence[Array], dtype: DType
    ) -> dict[int, Array]:
        """Each result is an array of its own, which the user may change."""
        values = evaluate(self._order, {"parameter": operands, "gradient": gradients}, dtype)
        results, taken = {}, set()
        for index, node in self._results.items():
            unshared = node.kind == "gradient" and node not in taken
            results[index] = values[node] if unshared else np.array(values[node], order="C")
            taken.add(node)
        return results


def _is_operand(node: Node, wanted: Wanted) -> bool:
    return node.kind == "parameter" and node.index in wanted.operands


class Network:
    """The program's arguments are the inputs, static values, initial states and reset states, as
    `Arguments.arrays` has them, then the outputs and final states."""

    def __init__(self, stack: Stack, signature: Signature) -> None:
        self.signature = signature
        self.inputs = [Buffer(width, per_step=True) for width in signature.inputs.widths]
        self.static = [Buffer(width) for width in signature.static.widths]
        initial, reset, final = (
            [Buffer(width) for width in signature.state.widths] for _ in range(3)
        )
        sources = dict.fromkeys(node for layer in stack for cell in layer for node in cell.sources)
        weights = {node: Buffer(math.prod(node.shape)) for node in sources}
        layers: list[tuple[Scan, ...]] = []
        below = self.inputs
        for depth, cells in enumerate(stack):
            widths = [node.width for node in cells[0].step.outputs]
            home = Home.CALLER if depth == len(stack) - 1 else Home.TEMPORARY
            above = [Buffer(width * len(cells), True, home) for width in widths]
            layers.append(
                tuple(
                    Scan(
                        cell.step,
                        inputs=tuple(map(Port, below + self.static)),
                        outputs=tuple(
                            Port(each, side * width)
                            for each, width in zip(above, widths, strict=True)
                        ),
                        carries=tuple(
                            Carry(*(Port(each, layer=depth * len(cells) + side) for each in ends))
                            for ends in zip(initial, final, reset, strict=True)
                        ),
                        weights=tuple(weights[node] for node in cell.sources),
                        reverse=side == 1,
                    )
                    for side, cell in enumerate(cells)
                )
            )
            below = above
        self.output_tree, self.output_widths = stack[-1][0].outputs, [each.width for each in below]
        arguments = (*self.inputs, *self.static, *initial, *reset, *below, *final)
        self._traced = Program(tuple(layers), arguments, tuple(weights.values()))
        self._sources = {buffer: node for node, buffer in weights.items()}
        self._prologue = graph.topological(sources)
        self._gradients: dict[tuple[bool, Wanted], Gradient] = {}
        self._executables: dict[tuple[object, ...], Executable] = {}

    @cached_property
    def _optimised(self) -> Program:
        return hoist_static(simplified(self._traced))

    def program(self, backend: Backend) -> Program:
        return self._optimised if backend.optimises else self._traced

    def gradient(self, backend: Backend, wanted: Wanted) -> Gradient:
        key = (backend.optimises, wanted)
        if key not in self._gradients:
            live = graph.dependents(self._prologue, lambda node: _is_operand(node, wanted))
            buffers = {buffer for buffer, node in self._sources.items() if node in live}
            buffers.update(compress(self.inputs + self.static, wanted.inputs))
            programs = differentiate(self.program(backend), buffers)
            if backend.optimises:
                programs = programs._replace(backward=simplified(programs.backward))
            self._gradients[key] = Gradient(programs, self._sources, wanted)
        return self._gradients[key]

    def executable(
        self, program: Program, backend: Backend, dtype: DType, rows: int | None
    ) -> Executable:
        variant = backend.variant(rows)
        key = (program, backend, dtype, variant)
        if (executable := self._executables.get(key)) is None:
            executable = self._executables[key] = backend.compile(program, dtype, variant)
        return executable

    def weights(self, operands: Sequence[Array], dtype: DType) -> list[Array]:
        """Do the work on parameters alone."""
        sources = self._sources.values()
        if all(node.kind == "parameter" for node in sources):
            return [operands[node.index] for node in sources]
        values = evaluate(self._prologue, {"parameter": operands}, dtype)
        return [arrays.contiguous(values[node], dtype) for node in sources]

    def run(self, bound: Bound, arguments: Arguments, saved: object = None) -> tuple[Any, Any]:
        """(outputs, final state) in the user's nests."""
        plan, dtype, state = arguments.plan, arguments.dtype, arguments.signature.state
        outputs = [plan.allocate(width, dtype) for width in self.output_widths]
        final = [np.empty((*arguments.state_shape, width), dtype) for width in state.widths]
        bound(plan, [*arguments.arrays, *map(plan.inward, outputs), *final], saved)
        return self.output_tree.unflatten(map(plan.outward, outputs)), state.tree.unflatten(final)


@lru_cache(maxsize=256)
def network_of(stack: Stack, signature: Signature) -> Network:
    """Cells of the same structure share one network, and so its kernels."""
    return Network(stack, signature)
