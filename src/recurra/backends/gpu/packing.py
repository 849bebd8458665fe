"""Kernels that gather the views of weights into the matrices of products, and scatter gradients.

No host reliably says when a weight has changed, so they are packed on every call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from recurra.backends.gpu.blueprint import Block, Blueprint, Matrix, Product
from recurra.backends.gpu.kernels import Kernel, kernel_of
from recurra.backends.gpu.source import Source

_SIDE, _WARPS = 32, 4


class Copy(NamedTuple):
    kernel: Kernel
    programs: int


class _Copier:
    """Each program takes a square of one block."""

    def __init__(self, name: str, blueprint: Blueprint) -> None:
        self.source, self._real, self._programs = (
            Source(name, blueprint.parameters),
            blueprint.real,
            0,
        )

    @contextmanager
    def square(self, rows: int, columns: int) -> Iterator[None]:
        """Defines `row`, `column` and `inside`."""
        source, first, across = self.source, self._programs, -(-columns // _SIDE)
        self._programs += -(-rows // _SIDE) * across
        number = source.constant("tl.program_id(0).to(tl.int64)")
        with source.block(f"if ({number} >= {first}) & ({number} < {self._programs})"):
            down, along = (f"({number} - {first}) {x} {across} * {_SIDE}" for x in ("//", "%"))
            source.line(f"row = {down} + tl.arange(0, {_SIDE})[:, None]")
            source.line(f"column = {along} + tl.arange(0, {_SIDE})[None, :]")
            source.line(f"inside = (row < {rows}) & (column < {columns})")
            yield

    def in_view(self, name: str, block: Block) -> str:
        view = block.view
        pointer = self.source.pointer(f"{name}{view.slot}", self._real)
        return f"{pointer} + {view.offset} + row * {view.strides[0]} + column * {view.strides[1]}"

    def in_matrix(self, matrix: Matrix, row: int, column: int, run: int = 1) -> str:
        """Each column has `run` neighbouring rows together."""
        pointer = self.source.pointer(matrix.name, "tl.bfloat16" if matrix.halved else self._real)
        runs = f"(side * {matrix.height} + {row} + row) // {run} * {run * matrix.stride}"
        return f"{pointer} + {runs} + ({column} + column) * {run} + ({row} + row) % {run}"

    def finish(self) -> Copy:
        return Copy(kernel_of(self.source, _WARPS), self._programs)


def emit_packing(blueprint: Blueprint, products: list[Product]) -> Copy:
    copier = _Copier("pack_weights", blueprint)
    for product in products:
        weights = product.weights
        run = blueprint.tiling.run if blueprint.tiling and not product.result else 1
        for block in product.blocks:
            with copier.square(*block.view.shape):
                value = f"tl.load({copier.in_view('weight', block)}, inside)"
                place = copier.in_matrix(weights, block.row, block.column, run)
                copier.source.line(f"tl.store({place}, {value}, inside)")
        used = max(block.row + block.view.shape[0] for block in product.blocks)
        if used < product.depth:
            with copier.square(product.depth - used, weights.width):
                copier.source.line(
                    f"tl.store({copier.in_matrix(weights, used, 0, run)}, 0, inside)"
                )
    return copier.finish()


def emit_unpacking(blueprint: Blueprint, adds: bool) -> Copy:
    """It `adds` to gradients that start at zero, where blocks overlap or leave gaps."""
    copier = _Copier("unpack_gradients", blueprint)
    for outer in blueprint.outers:
        for block in outer.blocks:
            with copier.square(*block.view.shape):
                value = (
                    f"tl.load({copier.in_matrix(outer.result, block.row, block.column)}, inside)"
                )
                write = "tl.atomic_add" if adds else "tl.store"
                copier.source.line(f"{write}({copier.in_view('gradient', block)}, {value}, inside)")
    return copier.finish()
