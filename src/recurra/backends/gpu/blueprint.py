"""What the kernels of some scans share: the stages, the products between them, and the matrices.

The gates that multiply the same values make one product. Those values lie side by side in its
operand, where the stages that compute them put them, and its weights are packed to match.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from recurra.arrays import DType, round_up
from recurra.backends.gpu.rows import DeviceRows
from recurra.backends.gpu.source import Parameters
from recurra.backends.gpu.tiling import Tiling
from recurra.compiler.graph import Node
from recurra.compiler.program import Port, Scan
from recurra.compiler.stages import Limits, Phase, Place, Schedule, Stage, schedule
from recurra.compiler.views import View

_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize, 0, 0, library_sums=True)
# cuBLAS has its fastest kernels only for rows that start on 16 bytes, in bfloat16 too.
ALIGNMENT = 8
# Weight gradients make one product if it finds no more numbers than this in vain.
_MOST_IN_VAIN = 1 << 16
CARRY_PORTS = ("initial", "final", "reset", "spill")


class Height(Enum):
    CELLS = auto()
    SEQUENCES = auto()  # Twice: a step reads one half while it writes the next step's.


@dataclass(eq=False)
class Matrix:
    """Memory of a call's own, with a block for each side. One `in_step` may be part of a graph."""

    name: str
    height: Height | int
    width: int
    halved: bool = False
    in_step: bool = False

    @property
    def stride(self) -> int:
        return round_up(self.width, ALIGNMENT)


class Span(NamedTuple):
    place: Place
    width: int


class Block(NamedTuple):
    """Where a view of a weight, or its gradient, lies in a matrix."""

    view: View
    row: int
    column: int


@dataclass(eq=False)
class Product:
    """`columns` says where each sum starts. With no `result`, a resident kernel takes them."""

    operand: Matrix | Place  # A place is an input that cuBLAS reads where it lies.
    depth: int
    weights: Matrix
    columns: dict[Node, int]
    result: Matrix | None
    blocks: list[Block] = field(default_factory=list)


class Outer(NamedTuple):
    """Weight gradients: `left` transposed times `right`."""

    left: Matrix
    right: Matrix
    result: Matrix
    blocks: list[Block]


# A product, or the stages of one kernel.
Action: TypeAlias = Product | list[Stage]


def stages_of(scan: Scan) -> Schedule:
    return schedule(scan.step, _LIMITS)


class Blueprint:
    """For scans that differ only in their direction and addresses, and so run side by side.

    With a `tiling`, one kernel takes all the steps. `halved` products take bfloat16.
    """

    def __init__(
        self, scans: Sequence[Scan], dtype: DType, halved: bool, tiling: Tiling | None
    ) -> None:
        self.scans, self.scan, self.tiling, self._halved = scans, scans[0], tiling, halved
        self.real = f"tl.{dtype.name}"
        self.schedule = stages_of(self.scan)
        self.matrices: list[Matrix] = []
        # The column of an operand at which each value is wanted.
        self.operands: dict[Matrix, dict[int, Span]] = {}
        self._operand_of: dict[tuple[bool, tuple[Span, ...]], Matrix] = {}
        self.products = {stage: list(self._products(stage)) for stage in self.schedule.stages}
        self.outers = list(self._outers())
        self._kept = {height: self._matrix(height, 0) for height in Height}
        self._kept[Height.SEQUENCES].in_step = True
        # The states and scratch values that some kernel reads from memory.
        self.homes: dict[tuple[str, int], tuple[Matrix, int]] = {}
        self.actions = {phase: list[Action]() for phase in Phase}
        for stage in self.schedule.stages:
            self._add(stage)

    @property
    def parameters(self) -> Parameters:
        shared = [*DeviceRows._fields, "table", *(each.name for each in self.matrices)]
        return Parameters(shared, ["reverse", *self.ports(self.scan)], len(self.scans))

    @property
    def multiplied(self) -> set[tuple[str, int]]:
        """The states and scratch values that go into some operand."""
        return {span.place[:2] for spans in self.operands.values() for span in spans.values()}

    @staticmethod
    def ports(scan: Scan) -> dict[str, Port | None]:
        """By the names of their addresses."""
        groups: dict[str, Iterable[Port | None]] = {"input": scan.inputs, "output": scan.outputs}
        groups |= {name: [getattr(each, name) for each in scan.carries] for name in CARRY_PORTS}
        groups["weight"] = map(Port, scan.weights)
        groups["gradient"] = [Port(each) if each else None for each in scan.gradients]
        return {f"{name}{i}": x for name, ports in groups.items() for i, x in enumerate(ports)}

    def home(self, space: str, number: int) -> tuple[Matrix, int]:
        """Once this has been asked, the stages that are emitted later store the value there."""
        if (space, number) not in self.homes:
            if space == "state":
                width, by_cell = self.scan.step.states[number].width, False
            else:
                scratch = self.schedule.scratch[number]
                width, by_cell = scratch.width, scratch.whole_chunk
            matrix = self._kept[Height.CELLS if by_cell else Height.SEQUENCES]
            self.homes[space, number] = matrix, matrix.stride
            matrix.width = matrix.stride + width
        return self.homes[space, number]

    def _matrix(self, height: Height | int, width: int, *flags: bool) -> Matrix:
        self.matrices.append(Matrix(f"matrix{len(self.matrices)}", height, width, *flags))
        return self.matrices[-1]

    def _operand(self, spans: Sequence[Span], in_step: bool) -> Matrix:
        if (key := (in_step, tuple(spans))) not in self._operand_of:
            *columns, width = accumulate((each.width for each in spans), initial=0)
            tiling = self.tiling if in_step else None
            if in_step:  # The columns that this adds are zero.
                width = round_up(width, max(ALIGNMENT, tiling.run) if tiling else ALIGNMENT)
            height = Height.SEQUENCES if in_step else Height.CELLS
            matrix = self._matrix(height, width, self._halved and not tiling, in_step)
            self._operand_of[key] = matrix
            self.operands[matrix] = dict(zip(columns, spans, strict=True))
        return self._operand_of[key]

    def _in_place(self, factors: Sequence[Node]) -> Place | None:
        whole = factors[0].operands[0] if factors[0].kind == "slice" else factors[0]
        if len(factors) > 1 or whole.kind != "input" or self._halved:
            return None
        port, *others = {scan.inputs[whole.index] for scan in self.scans}
        if others or port.buffer.per_step == self.scan.once:
            return None
        return Place("input", whole.index, 0 if whole is factors[0] else factors[0].index)

    def _products(self, stage: Stage) -> Iterator[Product]:
        in_step = stage.phase is Phase.STEP
        tiling = self.tiling if in_step else None

        def terms(node: Node) -> list[tuple[Node, View]]:
            pairs = zip(node.operands[1:], node.views, strict=True)
            return sorted(pairs, key=lambda pair: stage.factors[pair[0]])

        groups = defaultdict(list)
        for node in stage.sums:
            groups[tuple(factor for factor, _ in terms(node))].append(node)
        for factors, sums in groups.items():
            spans = [Span(stage.factors[each], each.width) for each in factors]
            operand = self._in_place(factors) or self._operand(spans, in_step)
            depth = operand.width if isinstance(operand, Matrix) else spans[0].width
            columns = {node: i * stage.width for i, node in enumerate(sums)}
            width = len(sums) * stage.width
            width = round_up(width, ALIGNMENT) if in_step else width
            weights = self._matrix(depth, width, self._halved and not tiling, in_step)
            height = Height.SEQUENCES if in_step else Height.CELLS
            result = None if tiling else self._matrix(height, width, False, in_step)
            product = Product(operand, depth, weights, columns, result)
            for node, column in columns.items():
                rows = accumulate((each.width for each in factors), initial=0)
                product.blocks += (
                    Block(view, row, column)
                    for (_, view), row in zip(terms(node), rows, strict=False)
                )
            yield product

    def _outers(self) -> Iterator[Outer]:
        by_left: dict[Span, list[_Pair]] = defaultdict(list)
        for first, second, view in self.schedule.outers:
            pair = _Pair(Span(first, view.shape[0]), Span(second, view.shape[1]), view)
            by_left[pair.left].append(pair)
        groups: list[list[_Pair]] = []
        for pairs in by_left.values():
            group = next((x for x in groups if _in_vain(x + pairs) <= _MOST_IN_VAIN), None)
            if group is None:
                groups.append(pairs)
            else:
                group += pairs
        for group in groups:
            left, right = (self._operand(spans, False) for spans in _sides(group))
            rows, columns = ({x: at for at, x in self.operands[m].items()} for m in (left, right))
            blocks = [Block(x.view, rows[x.left], columns[x.right]) for x in group]
            yield Outer(left, right, self._matrix(left.width, right.width), blocks)

    def _add(self, stage: Stage) -> None:
        """Stages share a kernel until a product needs what one of them stores."""
        actions = self.actions[stage.phase]
        for product in self.products[stage]:
            if product.result:
                last = actions[-1] if actions and isinstance(actions[-1], list) else None
                spans = self.operands.get(product.operand, {}).values()  # type: ignore[arg-type]
                waits = last is None or any(x.place[:2] in _written(last) for x in spans)
                actions.insert(len(actions) - (not waits), product)
        stores = [each for each in stage.stores if self._is_needed(stage, *each)]
        if stores or stage.reductions:
            if not actions or isinstance(actions[-1], Product):
                actions.append([])
            self.products[pruned := replace(stage, stores=stores)] = self.products[stage]
            actions[-1].append(pruned)  # type: ignore[union-attr]

    def _is_needed(self, stage: Stage, node: Node, place: Place) -> bool:
        """A value that nothing reads is not stored, and a bare sum is read where cuBLAS left it."""
        if place.space != "scratch" or place[:2] in self.multiplied:
            return True
        for product in self.products[stage] if stage.phase is not Phase.STEP else ():
            if product.result and node in product.columns and node.operands[0].is_constant(0):
                self.homes[place[:2]] = product.result, product.columns[node]
                return False
        return any(x[:2] == place[:2] for s in self.schedule.stages for x in s.loads.values())


class _Pair(NamedTuple):
    left: Span
    right: Span
    view: View


def _sides(pairs: Sequence[_Pair]) -> tuple[list[Span], list[Span]]:
    return sorted({each.left for each in pairs}), sorted({each.right for each in pairs})


def _in_vain(pairs: Sequence[_Pair]) -> int:
    rows, columns = (sum(span.width for span in spans) for spans in _sides(pairs))
    return rows * columns - sum(x.width * y.width for x, y in {each[:2] for each in pairs})


def _written(stages: Iterable[Stage]) -> set[tuple[str, int]]:
    return {place[:2] for each in stages for _, place in (*each.stores, *each.reductions)}
