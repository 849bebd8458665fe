"""Emit stages for one row. A value is a few tiles, which stay in registers where they can.

The code around defines `cell` and `live`, and in a step `parity`, `is_reset` and `is_last`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.backends.gpu.blueprint import Blueprint, Height, Matrix, Product
from recurra.backends.gpu.mathematics import LOWERINGS, REDUCTIONS
from recurra.backends.gpu.rows import Cursor
from recurra.backends.gpu.source import Source
from recurra.backends.gpu.tiling import power_of_two
from recurra.compiler import graph
from recurra.compiler.graph import Node
from recurra.compiler.stages import Place, Stage

WIDEST_TILE = 4096
_MOST_TILES_IN_REGISTERS = 8


class Tile(NamedTuple):
    """Some columns of a value. A value of width one is uniform: the same in every lane."""

    start: int
    width: int
    lanes: int
    is_uniform: bool = False


class Register(NamedTuple):
    """The columns that a tile holds."""

    place: Place
    width: int
    lanes: int
    is_uniform: bool

    @classmethod
    def of(cls, place: Place, tile: Tile) -> Register:
        return cls(place._replace(column=place.column + tile.start), *tile[1:])


class Address(NamedTuple):
    """Of a row's first column. A `row` that is None is the same in every step."""

    base: str
    row: str | None = None
    stride: int = 0

    def at(self, row: str | None = None) -> str:
        return (
            f"{self.base} + ({row or self.row}).to(tl.int64) * {self.stride}"
            if self.row
            else self.base
        )


class Body:
    axis = 0  # That of a tile's lanes.

    def __init__(self, source: Source, blueprint: Blueprint) -> None:
        self.source, self.blueprint, self.real = source, blueprint, blueprint.real
        self.ports = blueprint.ports(blueprint.scan)
        self.registers: dict[Register, str] = {}
        # What has been stored since the last barrier, and so may not have reached other threads.
        self.unsettled: set[object] = set()
        self._written: set[tuple[str, int]] = set()
        self.cell_stores: list[tuple[str, str]] = []

    def lanes(self, width: int) -> int:
        return min(power_of_two(width), WIDEST_TILE)

    def index(self, lanes: int) -> str:
        return self.source.constant(f"tl.arange(0, {lanes})")

    def tiles(self, width: int) -> list[Tile]:
        lanes = self.lanes(width)
        return [
            Tile(at, min(lanes, width - at), lanes, width == 1) for at in range(0, width, lanes)
        ]

    def within(self, tile: Tile, start: int = 0, stop: int | None = None) -> str:
        index, stop = self.index(tile.lanes), tile.width if stop is None else stop
        if (start, stop) == (0, tile.lanes):
            return "None"
        return self.source.constant(f"({index} >= {start}) & ({index} < {stop})")

    def port(self, name: str) -> Address:
        port, pointer = self.ports[name], self.source.pointer(name, self.real)
        assert port is not None
        if port.buffer.per_step:
            return Address(pointer, "cell", port.buffer.width)
        return Address(
            self.source.constant(f"{pointer} + sequence.to(tl.int64) * {port.buffer.width}")
        )

    def matrix(self, matrix: Matrix, is_next: bool = False) -> Address:
        source, stride = self.source, matrix.stride
        pointer = source.pointer(matrix.name, "tl.bfloat16" if matrix.halved else self.real)
        if matrix.height is Height.CELLS:
            cells = source.argument("batch" if self.blueprint.scan.once else "cells")
            return Address(
                source.constant(f"{pointer} + side * {cells} * {stride}"), "cell", stride
            )
        first = source.constant(f"{pointer} + (side * tl.num_programs(0) + slot) * {stride}")
        half = source.constant("tl.num_programs(0) * tl.num_programs(2)")
        return Address(first, f"{'(1 - parity)' if is_next else 'parity'} * {half}", stride)

    def offsets(self, column: int, tile: Tile, stride: int = 1) -> str:
        spacing = 0 if tile.is_uniform else stride
        return f"{column + tile.start * stride} + {self.index(tile.lanes)} * {spacing}"

    def load(self, address: Address, offsets: str, tile: Tile, is_given: bool) -> str:
        """What `is_given` was written before this kernel began."""
        return self.source.let(f"tl.load({address.at()} + {offsets}, {self.mask(tile)})")

    def mask(self, tile: Tile, condition: str | None = None) -> str:
        inside = "None" if tile.is_uniform else self.within(tile)
        return _both(inside, condition)

    def settle(self, what: object) -> None:
        if what in self.unsettled:
            self.source.line("tl.debug_barrier()")
            self.unsettled.clear()

    def read(self, place: Place, tile: Tile) -> str:
        if (register := Register.of(place, tile)) in self.registers:
            return self.registers[register]
        column, stride, is_given = place.column, 1, True
        if place.space == "vector":
            view = self.blueprint.schedule.vectors[place.number]
            address = Address(self.source.pointer(f"weight{view.slot}", self.real))
            column, stride = view.offset + column * view.strides[1], view.strides[1]
        elif place.space == "input":
            address = self.port(f"input{place.number}")
        else:
            matrix, first = self.blueprint.home(*place[:2])
            self.settle(place[:2])
            address, column = self.matrix(matrix), first + column
            is_given = matrix.height is Height.CELLS and place[:2] not in self._written
        return self.load(address, self.offsets(column, tile, stride), tile, is_given)

    def store(self, address: Address, column: int, tile: Tile, value: str, mask: str) -> None:
        """Cells that are not taken get zeros, so that products over all cells may read them."""
        pointer = f"{address.at()} + {self.offsets(column, tile._replace(is_uniform=False))}"
        if address.row == "cell" or self.blueprint.scan.once:
            self.cell_stores.append((pointer, mask))
            value = f"tl.where(live, {value}, 0)"
        self.source.line(f"tl.store({pointer}, {value}, {mask})")

    def write(self, place: Place, tile: Tile, value: str) -> None:
        """To each place that something will read it from. A state is for the next step."""
        if place.space == "output":
            address = self.port(f"output{place.number}")
            self.store(address, place.column, tile, value, self.within(tile))
            return
        is_next, first = place.space == "state", place.column + tile.start
        targets: list[tuple[object, Matrix, int, str]] = []
        if home := self.blueprint.homes.get(place[:2]):
            targets.append((place[:2], *home, self.within(tile)))
        for matrix, spans in self.blueprint.operands.items():
            for column, (wanted, width) in spans.items():
                start = max(0, wanted.column - first)
                stop = min(tile.width, wanted.column + width - first)
                if wanted[:2] == place[:2] and start < stop:
                    mask = self.within(tile, start, stop)
                    targets.append((matrix, matrix, column - wanted.column, mask))
        for what, matrix, column, mask in targets:
            self.store(self.matrix(matrix, is_next), column + place.column, tile, value, mask)
            if not is_next:
                self.unsettled.add(what)
        self._written.add(place[:2])
        self.keep(Register.of(place, tile), value)

    def keep(self, register: Register, value: str) -> None:
        place = register.place
        if place.space != "state" and place.column < _MOST_TILES_IN_REGISTERS * register.lanes:
            self.registers[register] = value

    def sums(self, product: Product, tiles: Sequence[Tile]) -> Iterator[tuple[Node, Tile, str]]:
        assert product.result is not None
        address = self.matrix(product.result)
        for node, column in product.columns.items():
            for tile in tiles:
                yield node, tile, self.load(address, self.offsets(column, tile), tile, False)

    def stage(self, stage: Stage) -> None:
        source, tiles = self.source, self.tiles(stage.width)
        products = self.blueprint.products[stage]
        sums = {(node, tile): x for each in products for node, tile, x in self.sums(each, tiles)}
        roots = [*(node for node, _ in stage.stores), *(x.operands[0] for x, _ in stage.reductions)]
        order = _order(stage, roots)
        partial: dict[Node, str] = {}
        for tile in tiles:
            values: dict[Node, str] = {}
            for node in order:
                if node in stage.sums:
                    addend = (
                        "" if node.operands[0].is_constant(0) else f" + {values[node.operands[0]]}"
                    )
                    values[node] = source.let(sums[node, tile] + addend)
                elif node.kind == "constant":
                    values[node] = source.constant(
                        f"tl.full([], float('{node.value!r}'), {self.real})"
                    )
                elif node in stage.loads:
                    read = self.tiles(1)[0] if node.kind == "broadcast" else tile
                    values[node] = self.read(stage.loads[node], read)
                else:
                    values[node] = self.apply(node.kind, *map(values.__getitem__, node.operands))
            for node, place in stage.stores:
                if place.space == "next":
                    self.advance(place._replace(space="state"), tile, values[node])
                else:
                    self.write(place, tile, values[node])
            for node, _ in stage.reductions:
                join, neutral, _ = REDUCTIONS[node.kind]
                inside = source.constant(f"{self.index(tile.lanes)} < {tile.width}")
                part = source.let(f"tl.where({inside}, {values[node.operands[0]]}, {neutral})")
                partial[node] = self.apply(join, partial[node], part) if node in partial else part
        for node, place in stage.reductions:
            whole = source.let(REDUCTIONS[node.kind][2].format(partial[node], self.axis))
            self.write(place, self.tiles(1)[0], whole)

    def apply(self, kind: str, *operands: str) -> str:
        return self.source.let(LOWERINGS[kind].format(*operands, real=self.real))

    def state_tiles(self) -> Iterator[tuple[Place, Tile]]:
        """As the stages store them."""
        for number, node in enumerate(self.blueprint.scan.step.states):
            for column, part in graph.pieces(node):
                yield from ((Place("state", number, column), x) for x in self.tiles(part.width))

    def begin(self, cursor: Cursor) -> None:
        """Load the initial states, and zero the columns that align an operand."""
        self.source.line(f"is_reset = {cursor.is_reset_first(self.blueprint.scan.adjoint)}")
        self.source.line("is_last = exists & (length == 0)")
        self.source.line("parity = length * 0 + 1")
        for place, tile in self.state_tiles():
            self.hand_on(place, tile, self._load_carry("initial", place, tile, "exists"))
        for matrix, spans in self.blueprint.operands.items():
            used = sum(span.width for span in spans.values())
            for is_next in (False, True) if matrix.in_step else ():
                for tile in self.tiles(matrix.width - used) if used < matrix.width else ():
                    self.store(self.matrix(matrix, is_next), used, tile, "0", self.within(tile))

    def advance(self, place: Place, tile: Tile, value: str) -> None:
        kept = self.read(place, tile)
        self.hand_on(place, tile, self.source.let(f"tl.where(live, {value}, {kept})"))

    def hand_on(self, place: Place, tile: Tile, state: str) -> None:
        """Take a state over the boundary between two steps."""
        source, carry = self.source, self.blueprint.scan.carries[place.number]
        with source.block("if is_reset | is_last"):
            if carry.spill:
                total = f"{self._load_carry('spill', place, tile, 'is_reset')} + {state}"
                self._store_carry("spill", place, tile, total, "is_reset")
            fresh = (
                state if carry.persistent else self._load_carry("reset", place, tile, "is_reset")
            )
            source.line(f"{state} = tl.where(is_reset, {fresh}, {state})")
            if carry.final:
                self._store_carry("final", place, tile, state, "is_last")
        self.write(place, tile, state)

    def _load_carry(self, role: str, place: Place, tile: Tile, condition: str) -> str:
        name, source = f"{role}{place.number}", self.source
        if self.ports[name] is None:
            return source.let(f"({self.index(tile.lanes)} * 0).to({self.real})")
        mask = self.mask(tile, f"({source.argument(name)} != 0) & {condition}")
        pointer = f"{self.port(name).at()} + {self.offsets(place.column, tile)}"
        return source.let(f"tl.load({pointer}, {mask}, 0)")

    def _store_carry(self, role: str, place: Place, tile: Tile, value: str, condition: str) -> None:
        name = f"{role}{place.number}"
        mask = _both(self.within(tile), f"({self.source.argument(name)} != 0) & {condition}")
        self.store(self.port(name), place.column, tile, value, mask)


def _both(mask: str, condition: str | None) -> str:
    return mask if condition is None else condition if mask == "None" else f"{mask} & {condition}"


def _order(stage: Stage, roots: list[Node]) -> list[Node]:
    """The nodes that some roots need, operands first. Of a sum, that is only its addend."""
    stops = {*stage.loads, *stage.sums}
    addends = [node.operands[0] for node in stage.sums]
    return graph.topological([*addends, *roots], stops)
