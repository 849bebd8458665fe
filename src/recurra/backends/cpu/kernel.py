"""Emit a step's kernel: one function for each phase, which calls one for each stage.

All take (context, first, count, parity): `count` rows of the chunk from `first` on, and which of
the two state blocks is current.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

from recurra.backends.cpu import direct, gradients
from recurra.backends.cpu.blueprint import LINE, Blueprint, Panels
from recurra.backends.cpu.ir import WORD, Code, Index, Integer, Module, Variable
from recurra.backends.cpu.mathematics import LOWERINGS
from recurra.backends.cpu.records import Context
from recurra.backends.cpu.tiles import Tile, heights, multiply
from recurra.backends.cpu.vectors import Mask, Vector
from recurra.compiler import graph
from recurra.compiler.graph import Node
from recurra.compiler.stages import Phase, Place, Stage

PHASES = tuple(phase.name.lower() for phase in Phase)

# A position in a tile: a row, and which of the tile's vectors.
Cell = tuple[Integer, int]
Values = dict[Node, list[Vector]]

_REDUCTIONS = {"sum": (0.0, LOWERINGS["add"]), "max": (-float("inf"), LOWERINGS["maximum"])}


def emit_kernel(module: Module, blueprint: Blueprint) -> None:
    stages = blueprint.schedule.stages
    for number, stage in enumerate(stages):
        with module.function(f"stage{number}", 4) as code:
            _StageEmitter(code, blueprint, stage).emit()
    for phase, name in zip(Phase, PHASES, strict=True):
        with module.function(name, 4) as code:
            context = Context(code.arguments[0])
            for number, stage in enumerate(stages):
                if stage.phase is phase:
                    code.call(f"stage{number}", *code.arguments)
                    _wait_for_team(code, context)
            for left, right, view in blueprint.schedule.outers if phase is Phase.AFTER else ():
                gradients.add_outer(code, blueprint, left, right, view, count=code.arguments[2])
                _wait_for_team(code, context)


def _wait_for_team(code: Code, context: Context) -> None:
    with code.when(context.team > 1):
        code.call(context.wait, context.job)


class _StageEmitter:
    def __init__(self, code: Code, blueprint: Blueprint, stage: Stage) -> None:
        self.code, self.blueprint, self.stage = code, blueprint, stage
        self.context = Context(code.arguments[0])
        self.first, self.count, self.parity = code.arguments[1:]
        self.scratch, self.packed = self.context.scratch, self.context.packed
        self.table = self.context.rows
        self.vectors = -(-stage.width // blueprint.lanes)
        # The block of columns being emitted: its number, and how many vectors it has.
        self.block, self.block_vectors = code.integer(0), 1

    def emit(self) -> None:
        stage = self.stage
        if not stage.sums:
            self.elementwise(stage.stores)
        elif stage in self.blueprint.panels:
            panels = self.blueprint.panels[stage]
            if panels.single_row.vectors == panels.tile.vectors:
                self.sweep(panels, panels.tile)
                return
            for alone in self.code.either(self.count == 1):
                self.sweep(panels, panels.single_row if alone else panels.tile)
        else:
            self.unpacked_sum()

    def address(self, place: Place, row: Index) -> Integer:
        blueprint, column = self.blueprint, place.column * self.blueprint.itemsize
        if place.space == "vector":
            return self.packed + blueprint.vectors[place.index] + column
        if place.space in ("input", "output"):
            port = place.index + (blueprint.inputs if place.space == "output" else 0)
            entry = (self.first + row) * (1 + blueprint.inputs + len(blueprint.step.outputs))
            return self.code.load(self.table + (entry + 1 + port) * WORD) + column
        if place.space == "scratch":
            rows = blueprint.scratch[place.index]
            whole_chunk = blueprint.schedule.scratch[place.index].whole_chunk
            return (
                self.scratch
                + rows.offset
                + (self.first + row if whole_chunk else row) * rows.stride
                + column
            )
        rows = blueprint.states[place.index]
        parity = self.parity if place.space == "state" else 1 - self.parity
        return (
            self.scratch + parity * blueprint.state_size + rows.offset + row * rows.stride + column
        )

    def addresses(self, place: Place, cells: Sequence[Cell]) -> list[Integer]:
        """Where each cell of the current block lies."""
        size = self.blueprint.vector_bytes
        start = self.block * (self.block_vectors * size)
        rows = {id(row): row for row, _ in cells}
        bases = {key: self.address(place, row) + start for key, row in rows.items()}
        return [bases[id(row)] + vector * size for row, vector in cells]

    def share(self, total: Index) -> tuple[Integer, Integer]:
        """This thread's part of a range. A lone thread is spared the division."""
        start, stop = self.code.counter(0), self.code.counter(total)
        member, team = self.context.member, self.context.team
        with self.code.when(team > 1):
            start.value, stop.value = member * total // team, (member + 1) * total // team
        return start.value, stop.value

    def lane_counts(self) -> Iterator[list[int]]:
        """How many lanes of each vector of the block lie inside the row.

        If the last block is only partly inside, the caller's code is emitted once more for it.
        """
        lanes, vectors = self.blueprint.lanes, self.block_vectors
        full_blocks, rest = divmod(self.stage.width, lanes * vectors)
        full, partial = (
            [lanes] * vectors,
            [min(lanes, max(0, rest - i * lanes)) for i in range(vectors)],
        )
        if rest and full_blocks:
            for inside in self.code.either(self.block < full_blocks):
                yield full if inside else partial
        else:
            yield partial if rest else full

    def load(self, nodes: Sequence[Node], cells: Sequence[Cell]) -> Values:
        """Scratch can be read past the end of a row; the caller's arrays cannot."""
        values: Values = {}
        guarded: dict[Node, list[Variable[Vector]]] = {}
        for node in nodes:
            place = self.stage.loads[node]
            if node.kind == "broadcast":
                values[node] = [Vector.broadcast(self.address(place, row)) for row, _ in cells]
            elif place.space == "input":
                guarded[node] = [Variable(Vector.of(self.code, 0)) for _ in cells]
            else:
                values[node] = [*map(Vector.load, self.addresses(place, cells))]
        for counts in self.lane_counts() if guarded else ():
            for node, variables in guarded.items():
                addresses = self.addresses(self.stage.loads[node], cells)
                for (_, vector), address, variable in zip(cells, addresses, variables, strict=True):
                    if counts[vector]:
                        variable.value = Vector.load(address, counts[vector])
        return values | {node: [each.value for each in row] for node, row in guarded.items()}

    def evaluate(self, roots: Sequence[Node], cells: Sequence[Cell], known: Values) -> Values:
        """Compute nodes for several cells side by side, so that their latencies overlap."""
        loads = self.stage.loads
        order = graph.topological(roots, stop={*known, *loads})
        values = known | self.load([node for node in order if node in loads], cells)
        for node in order:
            if node.kind == "constant":
                values[node] = [Vector.of(self.code, node.value)] * len(cells)
            elif node not in values:
                operands = (values[each] for each in node.operands)
                values[node] = list(map(LOWERINGS[node.kind], *operands))
        return values

    def store(
        self,
        stores: Sequence[tuple[Node, Place]],
        cells: Sequence[Cell],
        values: Values,
        counts: list[int],
    ) -> None:
        for node, place in stores:
            states = self.blueprint.step.states
            padded = place.space == "scratch" or (
                place.space == "next" and states[place.index].width == node.width
            )
            for (_, vector), address, value in zip(
                cells, self.addresses(place, cells), values[node], strict=True
            ):
                if counts[vector]:
                    value.store(address, None if padded else counts[vector])

    def elementwise(self, stores: Sequence[tuple[Node, Place]]) -> None:
        """A stage with no product: row by row, a few vectors at a time."""
        code, stage = self.code, self.stage
        most = 4 if len(stage.nodes) < 12 else 2
        self.block_vectors = min(
            range(most, 0, -1), key=lambda n: -(-self.vectors // n) * (n + 0.5)
        )
        roots = [node for node, _ in stores] + [node.operands[0] for node, _ in stage.reductions]
        start, stop = self.share(self.count)
        with code.loop(stop, start=start) as row:
            totals = [
                Variable(Vector.of(code, _REDUCTIONS[node.kind][0])) for node, _ in stage.reductions
            ]
            cells = [(row, vector) for vector in range(self.block_vectors)]
            with code.loop(-(-self.vectors // self.block_vectors)) as self.block:
                values = self.evaluate(roots, cells, {})
                for counts in self.lane_counts():
                    self.store(stores, cells, values, counts)
                    for (node, _), total in zip(stage.reductions, totals, strict=True):
                        neutral, combine = _REDUCTIONS[node.kind]
                        parts = zip(values[node.operands[0]], counts, strict=True)
                        inside = (
                            Mask.first(code, n).choose(part, neutral) for part, n in parts if n
                        )
                        total.value = combine(total.value, reduce(combine, inside))
            for (node, place), total in zip(stage.reductions, totals, strict=True):
                total.value.fold(_REDUCTIONS[node.kind][1]).store(self.address(place, row))

    def unpacked_sum(self) -> None:
        """Start one sum from its addend, then add products that read the caller's weights."""
        ((node, place),) = self.stage.stores
        self.elementwise([(node.operands[0], place)])
        with self.code.loop(self.count) as row:
            for factor, view in zip(node.operands[1:], node.views, strict=True):
                weight = self.code.load(self.context.weights + view.slot * WORD)
                left = self.address(self.stage.factors[factor], row)
                direct.add_product(self.code, self.address(place, row), left, weight, view)

    def sweep(self, panels: Panels, tile: Tile) -> None:
        """Cover the rows and columns with tiles. Rows vary fastest, to reuse each panel."""
        code, blueprint, caches = self.code, self.blueprint, self.blueprint.variant.caches
        self.block_vectors = tile.vectors
        block_size = panels.size * tile.vectors
        start, stop = self.share(-(-self.vectors // tile.vectors))
        # Odd steps start with the panels that the step before left in the cache.
        alternate = (
            self.stage.phase is Phase.STEP and panels.size * panels.count > caches.level1 // 2
        )
        direction = 1 - 2 * self.parity if alternate else code.integer(1)
        distant = tile.rows > 1 and blueprint.weight_bytes(*Phase) > blueprint.cache_share
        with code.loop(stop - start) as i:
            self.block = code.choose(direction > 0, start + i, stop - 1 - i)
            weights = self.packed + panels.offset + self.block * block_size
            ahead = _Prefetcher(weights + direction * block_size, block_size) if distant else None
            row = code.counter(0)
            for height in heights(tile.rows):
                with code.repeat(lambda height=height: row.value + height <= self.count):  # type: ignore[misc]
                    self.tile(panels, weights, row.value, height, ahead)
                    row.value += height

    def tile(
        self,
        panels: Panels,
        weights: Integer,
        top: Integer,
        height: int,
        ahead: "_Prefetcher | None",
    ) -> None:
        code, stage, blueprint = self.code, self.stage, self.blueprint
        rows = [top + i for i in range(height)]
        cells = [(row, vector) for row in rows for vector in range(self.block_vectors)]
        sums = [list(map(Variable, self.addend(node, cells))) for node in stage.sums]
        for factor, terms in panels.segments:
            lefts = [self.address(stage.factors[factor], row) for row in rows]
            columns = [
                (vector, term) for vector in range(self.block_vectors) for term in range(len(terms))
            ]
            stride = len(terms) * blueprint.vector_bytes
            rights = [
                weights + vector * panels.size + term * blueprint.vector_bytes
                for vector, term in columns
            ]
            multiply(
                code,
                [
                    [
                        sums[terms[term][0]][i * self.block_vectors + vector]
                        for vector, term in columns
                    ]
                    for i in range(height)
                ],
                factor.width,
                left=lambda i, k, lefts=lefts: Vector.broadcast(lefts[i] + k * blueprint.itemsize),
                right=lambda i, k, rights=rights, stride=stride: Vector.load(
                    rights[i] + k * stride
                ),
                each_step=ahead.fetch if ahead else lambda: None,
            )
            weights += factor.width * stride
        if ahead:
            ahead.stop_when_done()
        # Finishing a few cells at a time leaves registers for the constants.
        for at in range(0, len(cells), 3):
            some = cells[at : at + 3]
            known = {
                node: [each.value for each in totals[at : at + 3]]
                for node, totals in zip(stage.sums, sums, strict=True)
            }
            values = self.evaluate([node for node, _ in stage.stores], some, known)
            for counts in self.lane_counts():
                self.store(stage.stores, some, values, counts)

    def addend(self, node: Node, cells: list[Cell]) -> list[Vector]:
        addend = node.operands[0]
        # Biases are the same in every row.
        distinct = cells if addend.kind == "affine" else cells[: self.block_vectors]
        return self.evaluate([addend], distinct, {})[addend] * (len(cells) // len(distinct))


class _Prefetcher:
    """Brings the next panels in from beyond the core's caches, a line for each step of a tile."""

    def __init__(self, start: Integer, size: int) -> None:
        self.code, self.end = start.code, start + size
        self.address, self.stride = self.code.counter(start), self.code.counter(LINE)

    def fetch(self) -> None:
        self.code.prefetch(self.address.value, level=2)
        self.address.value += self.stride.value

    def stop_when_done(self) -> None:
        self.stride.value = self.code.choose(self.address.value < self.end, LINE, 0)
