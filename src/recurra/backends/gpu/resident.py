"""The kernel that takes all the steps of a sequence, with the weights on one multiprocessor.

A step is a chain of dependent instructions, so its time is latency. Each sequence has a program
of its own, and no two programs wait for each other.

Every tile has the shape [split, lanes, 1], and weights [split, lanes, 4]. Triton then
gives all of them one layout, in which a thread has one column. Any other shape makes it move values
through shared memory, at two barriers each.
"""

import itertools
from collections.abc import Iterator, Sequence

from recurra.backends.gpu.blueprint import Blueprint, Matrix, Product
from recurra.backends.gpu.body import Address, Body, Tile
from recurra.backends.gpu.kernels import Kernel, kernel_of
from recurra.backends.gpu.rows import Cursor
from recurra.backends.gpu.source import Source
from recurra.backends.gpu.tiling import WARP, Tiling
from recurra.compiler.graph import Node
from recurra.compiler.stages import Place, Stage

KNOBS = {"fetch": 1, "hint": ""}


def emit_resident(blueprint: Blueprint, tiling: Tiling, stages: Sequence[Stage]) -> Kernel:
    source, adjoint = Source("take_steps", blueprint.parameters), blueprint.scan.adjoint
    cursor = Cursor(source)
    body = _ResidentBody(source, blueprint, tiling, stages)
    source.line("step = length * 0")
    source.line(f"cell = {cursor.cell('step')}")
    source.line(f"following = {cursor.cell('step + 1')}")
    source.line(f"is_reset = {cursor.is_reset_first(adjoint)}")
    source.line("is_last = length == 0")
    source.line("parity = step + 1")
    body.begin()
    body.before = source.section()
    body.take_states()

    def flags(step: str, cell: str, following: str) -> list[str]:
        return [
            source.let(cursor.flag_of_life(step, cell)),
            source.let(cursor.flag_of_reset(step, cell, following, adjoint)),
        ]

    source.line(f"later = {cursor.cell('step + 2')}")
    live, reset = flags("step", "cell", "following")
    with source.block("while step < length"):
        source.line("parity = step & 1")
        body.open_step()
        source.line(f"live = {live} != 0")
        source.line(f"is_reset = {reset} != 0")
        source.line("is_last = step == length - 1")
        for stage in stages:
            body.stage(stage)
        body.close_step()
        source.line("step += 1")
        source.line("cell = following")
        source.line("following = later")
        source.line(f"later = {cursor.cell('step + 2')}")
        for name, value in zip((live, reset), flags("step", "cell", "following"), strict=True):
            source.line(f"{name} = {value}")
    with source.block("while step < extent"):
        source.line(f"cell = {cursor.cell('step')}")
        for pointer, mask in body.cell_stores:
            source.line(f"tl.store({pointer}, 0, {mask})")
        source.line("step += 1")
    return kernel_of(source, tiling.threads // WARP)


class _ResidentBody(Body):
    axis = 1

    def __init__(
        self, source: Source, blueprint: Blueprint, tiling: Tiling, stages: Sequence[Stage]
    ) -> None:
        super().__init__(source, blueprint)
        self._tiling = tiling
        # Lines that run once before the steps, and those that fetch the next step's cells.
        self.before = self._ahead = source.section()
        self._carried: list[tuple[str, str]] = []
        self._states: dict[tuple[Place, Tile], str] = {}
        weights = sum(
            len(self.tiles(stage.width)) * len(product.columns) * product.depth // tiling.split
            for stage in stages
            for product in blueprint.products[stage]
        )
        # Weights in registers are spread evenly among the others, whose loads they then hide.
        self._share, self._credit = min(1, tiling.resident / max(1, weights)), 0.0

    def lanes(self, width: int) -> int:
        return self._tiling.lanes

    def _along(self, axis: int, size: int) -> str:
        places = ", ".join(":" if each == axis else "None" for each in range(3))
        return self.source.constant(f"tl.arange(0, {size})[{places}]")

    def index(self, lanes: int) -> str:
        # If Triton saw that columns are neighbours, it would deal them out to threads first.
        column = f"{self._along(1, lanes)} * tl.num_programs(1)"
        return self.source.constant(f"{column} + {self._along(0, self._tiling.split)} * 0")

    def write(self, place: Place, tile: Tile, value: str) -> None:
        super().write(place, tile, value)
        if place.space == "state":
            self._states[
                place._replace(column=place.column + tile.start), tile._replace(start=0)
            ] = value

    def take_states(self) -> None:
        self.registers |= {key: self.source.let(value) for key, value in self._states.items()}

    def open_step(self) -> None:
        """States that pass through memory were stored by other threads, in the last step."""
        spans = (x for each in self.blueprint.operands.values() for x in each.values())
        stored = [*self.blueprint.homes, *(span.place for span in spans)]
        if any(each[0] == "state" for each in stored):
            self.source.line("tl.debug_barrier()")
        self._ahead = self.source.section()

    def close_step(self) -> None:
        for key, value in self._states.items():
            self.source.line(f"{self.registers[key]} = {value}")
        for name, value in self._carried:
            self.source.line(f"{name} = {value}")

    def stage(self, stage: Stage) -> None:
        self._after = []
        super().stage(stage)
        for line in self._after:
            self.source.line(line)

    def load(self, address: Address, offsets: str, tile: Tile, is_given: bool) -> str:
        """A cell is fetched a step early, since that takes about as long as a step."""
        source = self.source
        if not is_given:
            return super().load(address, offsets, tile, is_given)

        def fetch(cell, ahead):
            mask = self.mask(tile, f"(step + {ahead} < length)")
            return f"tl.load({address.at(address.row and cell)} + {offsets}, {mask}{KNOBS['hint']})"

        with source.at(self.before):
            name = source.let(fetch("cell", 0))
            if address.row and KNOBS["fetch"] == 2:
                second = source.let(fetch("following", 1))
        if not address.row:
            return name
        now = source.let(name)
        if KNOBS["fetch"] == 0:
            with source.at(self._ahead):
                self._carried.append((name, source.let(fetch("following", 1))))
        elif KNOBS["fetch"] == 1:
            self._after.append(f"{name} = {fetch('following', 1)}")
        else:
            self._after += [f"{name} = {second}", f"{second} = {fetch('later', 2)}"]
        return now

    def sums(self, product: Product, tiles: Sequence[Tile]) -> Iterator[tuple[Node, Tile, str]]:
        source, tiling, operand = self.source, self._tiling, product.operand
        assert isinstance(operand, Matrix)
        self.settle(operand)
        terms = (
            f"({self._along(0, tiling.split)} * {tiling.vector} + {self._along(2, tiling.vector)})"
        )
        row = source.let(f"tl.multiple_of({self.matrix(operand).at()}, 16) + {terms}")
        weights, columns = product.weights, self._along(1, tiling.lanes)
        first = (
            f"{source.pointer(weights.name, self.real)} + side * {product.depth * weights.stride}"
        )
        spacing = 0 if tiles[0].is_uniform else tiling.run
        first = source.constant(f"tl.multiple_of({first}, 16) + ({columns} * {spacing} + {terms})")
        partial: dict[tuple[Node, Tile], str] = {}
        for term in range(0, product.depth, tiling.run):
            factors = source.let(f"tl.load({row} + {term})")
            for (node, column), tile in itertools.product(product.columns.items(), tiles):
                offset = term * weights.stride + (column + tile.start) * tiling.run
                mask = (
                    "None"
                    if tile.width in (tile.lanes, not spacing)
                    else f"{columns} < {tile.width}"
                )
                part = f"{self._weights(f'{first} + {offset}, {mask}')} * {factors}"
                partial[node, tile] = source.let(
                    f"{partial[node, tile]} + {part}" if term else part
                )
        for (node, tile), total in partial.items():
            yield node, tile, f"tl.sum(tl.sum({total}, 2, keep_dims=True), 0, keep_dims=True)"

    def _weights(self, load: str) -> str:
        self._credit += self._share
        if self._credit < 1:
            return self.source.let(f"tl.load({load}, eviction_policy='evict_last')")
        self._credit -= 1
        with self.source.at(self.before):
            return self.source.let(f"tl.load({load})")
