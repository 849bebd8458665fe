"""Cut a simplified step into stages, each one pass over some rows at one width.

A scan runs a chunk of steps at a time. Stages that do not depend on the state run before the
steps, over all the chunk's rows at once, and products that the state does not depend on run after
them. Within a phase, a new stage starts only where something needs a whole vector: a product, a row
sum or maximum, or a slice of a computed value.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial, reduce
from typing import NamedTuple

from recurra.compiler import graph
from recurra.compiler.graph import Node, Step
from recurra.compiler.primitives import ELEMENTWISE
from recurra.compiler.products import gather_products
from recurra.compiler.views import View

REDUCTIONS = ("sum", "max")
# Copying so few numbers is cheaper than looking up where they lie in each tile.
_SHORT_ROW = 8
# LLVM's time grows with the square of a function's length: 18 s for 4,000 nodes in one stage.
_MOST_NODES = 250


class Phase(IntEnum):
    BEFORE = 0
    STEP = 1
    AFTER = 2


class Place(NamedTuple):
    """Memory that holds a value, from `column` on.

    `space` is "input", "output", "state", "next" (the state after this step), "scratch", or
    "vector" (a weight; `number` counts the schedule's `vectors`).
    """

    space: str
    number: int
    column: int = 0


@dataclass(eq=False)
class Stage:
    """Take the `sums` (affine nodes), compute `nodes` in order, and write the `stores`.

    `loads` are the values read from memory; that of a broadcast node is one number. `factors` says
    where the left operands of the sums lie. Each of `reductions` is a row sum or maximum to store.
    """

    phase: Phase
    width: int
    sums: list[Node] = field(default_factory=list)
    factors: dict[Node, Place] = field(default_factory=dict)
    loads: dict[Node, Place] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    stores: list[tuple[Node, Place]] = field(default_factory=list)
    reductions: list[tuple[Node, Place]] = field(default_factory=list)


@dataclass
class Scratch:
    """A value between stages. One that only a single step uses needs no row for the others."""

    width: int
    whole_chunk: bool


@dataclass
class Schedule:
    stages: list[Stage]
    scratch: list[Scratch]
    vectors: list[View]
    outers: list[tuple[Place, Place, View]]

    @property
    def only_for_state(self) -> list[Stage]:
        """The stages that nothing needs but the next state."""
        needed, idle = {place[:2] for outer in self.outers for place in outer[:2]}, []
        for stage in reversed(self.stages):
            written = (place for _, place in (*stage.stores, *stage.reductions))
            if any(place.space == "output" or place[:2] in needed for place in written):
                needed.update(x[:2] for x in (*stage.loads.values(), *stage.factors.values()))
            elif stage.phase is Phase.STEP:
                idle.append(stage)
        return idle


class Limits(NamedTuple):
    """What a back end's tile can take."""

    sums: int  # The most sums in one stage.
    fused_nodes: int  # The most elementwise nodes that may follow them in that stage.
    depth: int  # The most terms in one sum.
    unhoisted_depth: int  # Input products this shallow stay inside the step.
    uncopied_width: int  # An input that is multiplied into so few columns is read where it lies.
    library_sums: bool = False  # Whether sums come whole from a library: no bias can start them.


class _Time(NamedTuple):
    phase: Phase
    rank: int = 0

    @property
    def later(self) -> _Time:
        return _Time(self.phase, self.rank + 1)


def schedule(step: Step, limits: Limits) -> Schedule:
    step = gather_products(
        _split_maxima(step), limits.depth, limits.unhoisted_depth, limits.library_sums
    )
    return _Scheduler(step, limits).run()


def _split_maxima(step: Step) -> Step:
    """A maximum over several values becomes one over each, since a stage has one width."""
    new: dict[Node, Node] = {}
    for node in graph.topological(step.roots):
        operands = tuple(new[each] for each in node.operands)
        if node.kind == "max":
            maxima = (graph.reduce("max", each, node.shape) for each in operands)
            new[node] = reduce(partial(graph.apply, "maximum"), maxima)
        else:
            new[node] = node.with_operands(operands)
    return step.map(new.__getitem__)


class _Scheduler:
    def __init__(self, step: Step, limits: Limits) -> None:
        self.step, self.limits = step, limits
        self.order = graph.topological(step.roots)
        self.feeds_state = set(graph.topological(step.states))
        self.columns = Counter[Node]()
        for node in self.order:
            for factor in node.operands[1:] if node.kind == "affine" else ():
                self.columns[factor] += node.width
        self.time: dict[Node, _Time] = {}
        self.work = Counter[tuple[_Time, int]]()
        for node in self.order:
            time = self.earliest(node)
            if node.kind in ELEMENTWISE:
                while self.work[time, node.width] >= _MOST_NODES:
                    time = time.later
                self.work[time, node.width] += 1
            self.time[node] = time
        self.stages: dict[tuple[_Time, int, int], Stage] = {}
        self.roots: dict[Stage, list[Node]] = defaultdict(list)
        self.required: dict[Node, Stage] = {}
        self.home: dict[Node, Stage] = {}
        # The nodes that a stage loads, and does not compute from their operands.
        self.settled = {node for node in self.order if node.kind not in (*ELEMENTWISE, "constant")}
        self.places: dict[Node, Place] = {}
        self.scratch: list[Scratch] = []
        self.vectors: dict[View, int] = {}

    def earliest(self, node: Node) -> _Time:
        """The first stage that can compute a node, or load it if it is in memory anyway."""
        if node.kind == "state":
            return _Time(Phase.STEP)
        if node.kind in ("slice", "broadcast"):
            return self.readable(node.operands[0])
        if node.kind in REDUCTIONS:
            return self.time[node.operands[0]].later
        if node.kind != "affine":
            return max((self.time[each] for each in node.operands), default=_Time(Phase.BEFORE))
        addend, *factors = node.operands
        time = max(
            self.time[each].later if self.needs_copy(each) else self.time[each] for each in factors
        )
        time = max(time, self.time[addend].later) if addend.kind == "affine" else time
        depth = sum(factor.width for factor in factors)
        if node in self.feeds_state and depth <= self.limits.unhoisted_depth:
            return max(time, _Time(Phase.STEP))
        idle = time.phase is Phase.STEP and node not in self.feeds_state
        return _Time(Phase.AFTER) if idle else time

    def needs_copy(self, factor: Node) -> bool:
        """Rows that tiles read again and again should lie close, as the caller's may not."""
        if factor.kind == "input" and factor.width > _SHORT_ROW:
            return self.columns[factor] > self.limits.uncopied_width
        while factor.kind == "slice":
            if not _in_memory(factor.operands[0]):
                return False
            factor = factor.operands[0]
        return factor.kind not in ("state", *REDUCTIONS)

    def readable(self, node: Node) -> _Time:
        return self.time[node] if _in_memory(node) else self.time[node].later

    def stage(self, time: _Time, width: int, part: int = 0) -> Stage:
        return self.stages.setdefault((time, part, width), Stage(time.phase, width))

    def require(self, node: Node, phase: Phase = Phase.BEFORE) -> None:
        """Have a node at hand as early as it can be, from some phase on."""
        stage = self.stage(max(self.time[node], _Time(phase)), node.width)
        self.roots[stage].append(node)
        self.required.setdefault(node, stage)

    def run(self) -> Schedule:
        for node in self.order:
            moves = node.kind in ("slice", "broadcast")
            if node.kind in REDUCTIONS or (moves and not _in_memory(node.operands[0])):
                self.require(node.operands[0])
            elif node.kind == "affine":
                for factor in filter(self.needs_copy, node.operands[1:]):
                    self.require(factor)
            # A node is otherwise computed by the first stage that uses it, however long that is.
            if node.kind in ELEMENTWISE and self.work[self.time[node], node.width] == _MOST_NODES:
                self.require(node)
        for left, right, _ in self.step.outers:
            for node in (left, right):
                # Inputs are copied after the steps, which have brought them into the cache.
                idle = self.time[node].phase is Phase.BEFORE
                self.require(node, Phase.AFTER if idle else Phase.STEP)
        self.add_results("output", self.step.outputs, _Time(Phase.BEFORE))
        self.add_results("next", self.step.states, _Time(Phase.STEP))
        self.add_reductions()
        self.add_sums()
        for key in sorted(self.stages):
            self.fill(self.stages[key])
        outers = [
            (self.copy(left, Phase.AFTER), self.copy(right, Phase.AFTER), view)
            for left, right, view in self.step.outers
        ]
        stages = [self.stages[key] for key in sorted(self.stages)]
        busy = [stage for stage in stages if stage.stores or stage.reductions]
        return Schedule(busy, self.scratch, list(self.vectors), outers)

    def add_results(self, space: str, nodes: tuple[Node, ...], first: _Time) -> None:
        for index, node in enumerate(nodes):
            for column, part in graph.pieces(node):
                stage = self.stage(max(self.time[part], first), part.width)
                self.roots[stage].append(part)
                stage.stores.append((part, Place(space, index, column)))

    def add_reductions(self) -> None:
        for node in self.order:
            if node.kind in REDUCTIONS:
                (operand,) = node.operands
                self.home[node] = self.stage(self.time[operand], operand.width)
                self.home[node].reductions.append((node, self.allocate(node)))

    def add_sums(self) -> None:
        """Put sums in the stage that uses them, or if that is too much, in stages just before."""
        groups: dict[tuple[_Time, int], list[Node]] = defaultdict(list)
        for node in self.order:
            if node.kind == "affine":
                groups[self.time[node], node.width].append(node)
        for (time, width), sums in groups.items():
            fused = self.limits.library_sums or (
                len(sums) <= self.limits.sums
                and self.work[time, width] <= self.limits.fused_nodes
                and not self.stage(time, width).reductions
            )
            parts = -(-len(sums) // self.limits.sums)
            for i, node in enumerate(sums):
                stage = self.stage(time, width, 0 if fused else i * parts // len(sums) - parts)
                stage.sums.append(node)
                self.home[node] = stage

    def fill(self, stage: Stage) -> None:
        """Give a stage all that its roots need and that no earlier stage has computed."""
        for node in stage.sums:
            for factor in node.operands[1:]:
                find = self.copy if self.needs_copy(factor) else self.find
                stage.factors[factor] = find(factor, stage.phase)
        addends = [node.operands[0] for node in stage.sums]
        for node in graph.topological([*addends, *self.roots[stage]], self.settled):
            if node in stage.sums:
                continue
            if node.kind == "broadcast":
                stage.loads[node] = self.find(node.operands[0], stage.phase)
            elif node in self.settled:
                stage.loads[node] = self.find(node, stage.phase)
            else:
                stage.nodes.append(node)
        self.home |= {node: stage for node in stage.nodes if node.kind in ELEMENTWISE}
        self.settled.update(node for node in stage.nodes if node.kind in ELEMENTWISE)

    def find(self, node: Node, reader: Phase) -> Place:
        """Where a stage of some phase can read a node."""
        if node.kind == "slice":
            place = self.find(node.operands[0], reader)
            return place._replace(column=place.column + node.index)
        if node.kind == "vector":
            return Place("vector", self.vectors.setdefault(node.views[0], len(self.vectors)))
        if node.kind == "input" or (node.kind == "state" and reader is Phase.STEP):
            return Place(node.kind, node.index)
        return self.copy(node, reader)

    def copy(self, node: Node, reader: Phase) -> Place:
        """A node's place in scratch. The first request makes its stage store it there."""
        if node not in self.places:
            if node not in self.home:
                # Nothing computes it: it is a constant, or lies where this reader cannot use it.
                stage = self.required.get(node) or self.stage(self.time[node], node.width)
                if node.kind == "state":
                    stage.loads[node] = Place("state", node.index)
                self.home[node] = stage
            self.home[node].stores.append((node, self.allocate(node)))
        place = self.places[node]
        self.scratch[place.number].whole_chunk |= reader is not Phase.STEP
        return place

    def allocate(self, node: Node) -> Place:
        self.places[node] = Place("scratch", len(self.scratch))
        self.scratch.append(Scratch(node.width, self.home[node].phase is not Phase.STEP))
        return self.places[node]


def _in_memory(node: Node) -> bool:
    return node.kind in ("input", "state", "vector", "slice", *REDUCTIONS)
