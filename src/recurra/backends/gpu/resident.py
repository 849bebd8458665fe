"""The kernel that takes all the steps of a sequence, with the weights on one multiprocessor.

A step is a chain of dependent instructions, so its time is latency. Each sequence has a program
of its own, and no two programs wait for each other.

Every tile has the shape [split, lanes, 1], and weights [split, lanes, 4]. Triton then
gives all of them one layout, in which a thread has one column. Any other shape makes it move values
through shared memory, at two barriers each.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from recurra.backends.gpu.blueprint import Blueprint, Matrix, Product
from recurra.backends.gpu.body import Address, Body, Register, Tile
from recurra.backends.gpu.kernels import Kernel, kernel_of
from recurra.backends.gpu.rows import Cursor
from recurra.backends.gpu.source import Source
from recurra.backends.gpu.tiling import WARP, Tiling
from recurra.compiler.graph import Node
from recurra.compiler.stages import Stage


def emit_resident(blueprint: Blueprint, tiling: Tiling, stages: Sequence[Stage]) -> Kernel:
    """What a step reads from cells is fetched during the step before, to hide the wait."""
    source, adjoint = Source("take_steps", blueprint.parameters), blueprint.scan.adjoint
    cursor = Cursor(source)
    body = _ResidentBody(source, blueprint, tiling, stages)

    def look_ahead() -> None:
        source.line(f"later = {cursor.cell('step + 2')}")
        source.line(f"life = {cursor.flag_of_life('step', 'cell')}")
        source.line(f"reset = {cursor.flag_of_reset('step', 'cell', 'following', adjoint)}")

    source.line("step = length * 0")
    source.line(f"cell = {cursor.cell('step')}")
    source.line(f"following = {cursor.cell('step + 1')}")
    body.begin(cursor)
    look_ahead()
    with body.each_step():
        source.line("parity = step & 1")
        source.line("live = life != 0")
        source.line("is_reset = reset != 0")
        source.line("is_last = step == length - 1")
        for stage in stages:
            body.stage(stage)
        source.line("step += 1")
        source.line("cell = following")
        source.line("following = later")
        look_ahead()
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
        self._tiling, self._before_steps = tiling, source.top
        self._fetches: list[str] = []
        self._next_states: dict[Register, str] = {}
        weights = sum(
            len(self.tiles(stage.width)) * len(product.columns) * product.depth // tiling.split
            for stage in stages
            for product in blueprint.products[stage]
        )
        # Weights in registers are spread evenly among the others, so as to hide their loads.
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

    def keep(self, register: Register, value: str) -> None:
        (self._next_states if register.place.space == "state" else self.registers)[register] = value

    @contextmanager
    def each_step(self) -> Iterator[None]:
        source, blueprint = self.source, self.blueprint
        self._before_steps = source.section()
        self.registers |= {key: source.let(value) for key, value in self._next_states.items()}
        with source.block("while step < length"):
            # States that pass through memory were stored by other threads, in the last step.
            if any(space == "state" for space, _ in (*blueprint.homes, *blueprint.multiplied)):
                source.line("tl.debug_barrier()")
            yield
            for key, value in self._next_states.items():
                source.line(f"{self.registers[key]} = {value}")

    def stage(self, stage: Stage) -> None:
        super().stage(stage)
        # Only now are their registers free. An earlier load would need a move, which waits for it.
        while self._fetches:
            self.source.line(self._fetches.pop(0))

    def load(self, address: Address, offsets: str, tile: Tile, is_given: bool) -> str:
        if not is_given:
            return super().load(address, offsets, tile, is_given)

        def fetch(cell: str, ahead: int) -> str:
            mask = self.mask(tile, f"(step + {ahead} < length)")
            return f"tl.load({address.at(cell)} + {offsets}, {mask})"

        with self.source.at(self._before_steps):
            name = self.source.let(fetch("cell", 0))
        if address.row is None:
            return name
        self._fetches.append(f"{name} = {fetch('following', 1)}")
        return self.source.let(name)

    def sums(self, product: Product, tiles: Sequence[Tile]) -> Iterator[tuple[Node, Tile, str]]:
        source, operand, weights = self.source, product.operand, product.weights
        (lanes, split, _, vector), run = self._tiling, self._tiling.run
        assert isinstance(operand, Matrix)
        self.settle(operand)
        terms = f"({self._along(0, split)} * {vector} + {self._along(2, vector)})"
        row = source.let(f"tl.multiple_of({self.matrix(operand).at()}, 16) + {terms}")
        columns = f"{self._along(1, lanes)} * {int(not tiles[0].is_uniform)}"
        first = source.pointer(weights.name, self.real)
        first = f"tl.multiple_of({first} + side * {product.depth * weights.stride}, 16)"
        first = source.constant(f"{first} + ({columns} * {run} + {terms})")
        totals: dict[tuple[Node, Tile], str] = {}
        for term in range(0, product.depth, run):
            factors = source.let(f"tl.load({row} + {term})")
            for (node, column), tile in itertools.product(product.columns.items(), tiles):
                pointer = f"{first} + {term * weights.stride + (column + tile.start) * run}"
                mask = f"{columns} < {tile.width}" if tile.width < lanes else "None"
                part, earlier = self._weights(pointer, mask), totals.get((node, tile))
                total = f"tl.fma({part}, {factors}, {earlier})" if term else f"{part} * {factors}"
                totals[node, tile] = source.let(total)
        for (node, tile), total in totals.items():
            yield node, tile, f"tl.sum(tl.sum({total}, 2, keep_dims=True), 0, keep_dims=True)"

    def _weights(self, pointer: str, mask: str) -> str:
        self._credit += self._share
        if self._credit < 1:
            return self.source.let(f"tl.load({pointer}, {mask}, eviction_policy='evict_last')")
        self._credit -= 1
        with self.source.at(self._before_steps):
            return self.source.let(f"tl.load({pointer}, {mask})")
