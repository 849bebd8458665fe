"""Traced cells joined into a program, with the executables that have been made of it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import compress, count, zip_longest
from typing import Any, NamedTuple

import optree

from recurra.arrays import Array, DType
from recurra.backends.interface import Backend, Executable, Formal, Routine, Routines, Use
from recurra.compiler.autodiff import Differentiated, differentiate
from recurra.compiler.checkpoints import checkpointed
from recurra.compiler.graph import Node
from recurra.compiler.precision import Precision
from recurra.compiler.primitives import Library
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
from recurra.hosting import Host
from recurra.nests import Nest
from recurra.sequences import Axes, Extent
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


class Setting(NamedTuple):
    """All but the sizes and the data of a call."""

    backend: Backend
    dtype: DType
    axes: Axes
    layers: int | None  # The size of a stacked state's first axis.
    casts: bool  # Whether arrays of other float types are cast, or refused.
    host: Host | None = None
    checkpoint: bool = False  # Whether a gradient runs forward again, to save less.


class Wanted(NamedTuple):
    """The gradients to make: of which of the given arrays, and of which operands."""

    arguments: tuple[bool, ...]
    operands: frozenset[int]

    @classmethod
    def of(cls, flags: tuple[bool, ...], first_weight: int) -> Wanted:
        """From a flag for each of the given arrays, and then for each weight."""
        return cls(flags[:first_weight], frozenset(compress(count(), flags[first_weight:])))


class Backward(NamedTuple):
    routine: Routine
    prologue: PrologueGradient


class Pull(NamedTuple):
    """A backward routine for a host, which differentiates the prologue by itself.

    For each of the given arrays and weights, it has whether the routine `reads` it, and the results
    that add up to its gradient: none if that is not wanted, or no cotangent reaches it.
    """

    routine: Routine
    reads: list[bool]
    shares: list[list[int]]


class Gradient:
    """A forward program that saves values, and a backward one for each set of cotangents."""

    def __init__(self, network: Network, setting: Setting, wanted: Wanted) -> None:
        program = self._program = network.program(setting.backend)
        self._sources, self._setting, self._wanted = network.sources, setting, wanted
        self._formals, self._weights = network.formals(setting), network.weight_formals
        inputs, _, static = network.signature
        weights = compress(self._sources, network.prologue.depends_on(wanted.operands))
        # A state's gradient is always found.
        costly = wanted.arguments[: len(inputs.widths) + len(static.widths)]
        self._buffers = {*weights, *compress(program.arguments, costly)}
        self._whole = self._differentiate(())
        self._forward = setting.backend.compile(self._whole.forward, setting.dtype)
        # What a pullback must keep: which of the arguments, of the weights, and of the operands.
        self.saved, read = self._whole.forward.saved, self._whole.backward.read
        self.arguments_read = [each in read for each in program.arguments]
        self.weights_read = [each in read for each in program.weights]
        self.operands_read = self._prologue(self._whole).operands_read
        self._backwards: dict[tuple[bool, ...], Backward] = {}

    @lazy
    def forward(self) -> Routine:
        return self._forward.routine(self._setting.axes, self._formals + self._weights)

    def _differentiate(self, absent: Collection[Buffer]) -> Differentiated:
        programs = differentiate(self._program, self._buffers, absent)
        return checkpointed(programs) if self._setting.checkpoint else programs

    def _prologue(self, programs: Differentiated) -> PrologueGradient:
        sources = [self._sources[each] for each in programs.gradients]
        return PrologueGradient(sources, self._wanted.operands)

    def _compile(self, programs: Differentiated) -> Executable:
        backend, program = self._setting.backend, programs.backward
        return backend.compile(
            simplified(program) if backend.optimises else program, self._setting.dtype
        )

    def backward(self, absent: tuple[bool, ...]) -> Backward:
        """`absent` says which results have no cotangent.

        The routine is given the arguments that are read, the other cotangents and the weights that
        are read. It makes the gradients of the wanted arguments, then those for the prologue.
        """
        if (found := self._backwards.get(absent)) is None:
            programs, given = self._whole, len(self._wanted.arguments)
            if any(absent):
                results = set(compress(self._program.arguments[given:], absent))
                programs = self._differentiate(results)
            prologue, formals = self._prologue(programs), self._formals
            mirrored = [Formal(shape, _MIRRORS[use]) for shape, use in formals]
            used = [*self.arguments_read, *self._wanted.arguments, *(not each for each in absent)]
            formals = [*formals, *mirrored, *(Formal(each, Use.FINAL) for each in prologue.shapes)]
            used += [True] * len(prologue.shapes) + self.weights_read
            pairs = zip(formals + self._weights, used, strict=True)
            chosen = [formal if is_used else None for formal, is_used in pairs]
            routine = self._compile(programs).routine(self._setting.axes, chosen)
            found = self._backwards[absent] = Backward(routine, prologue)
        return found

    def pull(self, absent: tuple[bool, ...]) -> Pull:
        (routine, prologue), given = self.backward(absent), len(self._wanted.arguments)
        reads = [*self.arguments_read[:given], *self.weights_read]
        owners = [*compress(count(), self._wanted.arguments)]
        owners += [given + node.index for node in prologue.weights]
        shares: list[list[int]] = [[] for _ in reads]
        for place, owner in enumerate(owners):
            shares[owner].append(place)
        return Pull(routine, reads, shares)

    def explain(self, extent: Extent) -> str:
        backward = self._compile(self._whole).explain(extent)
        return f"FORWARD\n{self._forward.explain(extent)}\n\nBACKWARD\n{backward}"


# The use of an array's cotangent.
_MIRRORS = {
    Use.INPUT: Use.OUTPUT,
    Use.ROWS: Use.SUM,
    Use.OPTIONAL: Use.SUM,
    Use.OUTPUT: Use.INPUT,
    Use.FINAL: Use.ROWS,
}


class Network:
    """Stacks that read the same inputs, and each give their own outputs.

    Its program's arguments are the inputs, the static values, the state and the reset state, which
    are given, and then the outputs and the final state.
    """

    def __init__(self, stacks: tuple[Stack, ...], signature: Signature) -> None:
        self.stacks, self.signature = stacks, signature
        cells = (each.cell for stack in stacks for layer in stack for each in layer)
        sources = dict.fromkeys(node for cell in cells for node in cell.sources)
        self.sources = {Buffer(math.prod(node.shape)): node for node in sources}
        self.weight_formals = [Formal(node.shape, Use.WEIGHT) for node in sources]
        self.prologue = Prologue(tuple(sources))
        self._traced, outputs = _join(
            stacks, signature, dict(zip(sources, self.sources, strict=True))
        )
        self.output_widths = [each.width for each in outputs]
        self._executables: dict[tuple[Backend, DType], Executable] = {}
        self._routines: dict[Setting, Routine] = {}
        self._gradients: dict[tuple[Setting, Wanted], Gradient] = {}

    @lazy
    def _optimised(self) -> Program:
        return hoist_static(simplified(self._traced))

    def program(self, backend: Backend) -> Program:
        return self._optimised if backend.optimises else self._traced

    def formals(self, setting: Setting) -> list[Formal]:
        """Those of the program's arguments."""
        inputs, state, static = self.signature
        states = ("batch",) if setting.layers is None else (setting.layers, "batch")
        groups = (
            (setting.axes, inputs.widths, Use.INPUT),
            (("batch",), static.widths, Use.ROWS),
            (states, state.widths * 2, Use.OPTIONAL),
            (setting.axes, self.output_widths, Use.OUTPUT),
            (states, state.widths, Use.FINAL),
        )
        return [Formal((*axes, width), use) for axes, widths, use in groups for width in widths]

    def executable(self, backend: Backend, dtype: DType) -> Executable:
        if (found := self._executables.get((backend, dtype))) is None:
            found = backend.compile(self.program(backend), dtype)
            self._executables[backend, dtype] = found
        return found

    def freeze(
        self, backend: Backend, dtype: DType, precision: Precision, weights: Sequence[Array]
    ) -> Routines:
        # What gets rounded together depends on how the products are cut, so all cut them alike.
        program = self.program(backend) if precision is Precision.FULL else self._optimised
        return backend.freeze(program, dtype, precision, weights)

    def routine(self, setting: Setting, frozen: Routines | None) -> Routine:
        if frozen is not None:
            return frozen.routine(setting.axes, self.formals(setting))
        if (found := self._routines.get(setting)) is None and setting.host:
            found = self._routines[setting] = setting.host.routine(self, setting)
        elif found is None:
            executable = self.executable(setting.backend, setting.dtype)
            found = executable.routine(setting.axes, self.formals(setting) + self.weight_formals)
            self._routines[setting] = found
        return found

    def gradient(self, setting: Setting, wanted: Wanted) -> Gradient:
        if (found := self._gradients.get((setting, wanted))) is None:
            found = self._gradients[setting, wanted] = Gradient(self, setting, wanted)
        return found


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

    def weights(self, dtype: DType, host: Host | None = None) -> list[Any]:
        library = host.library(dtype) if host else Library(dtype)
        return self.network.prologue.run(self.operands, library)
