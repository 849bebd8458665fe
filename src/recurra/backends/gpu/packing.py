"""Kernels that gather the views of weights into the matrices of products, and scatter gradients.

No host reliably says when a weight has changed, so they are packed on every call.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from recurra.backends.gpu.blueprint import Block, Blueprint, Matrix, Product
from recurra.backends.gpu.kernels import Kernel, kernel_of
from recurra.backends.gpu.source import Source
from recurra.compiler.views import View

_SIDE, _WARPS = 32, 8


class Copy(NamedTuple):
    kernel: Kernel
    programs: int


class _Part(NamedTuple):
    """A block of a matrix, and the argument that holds its view. With none, it is zeros."""

    matrix: Matrix
    block: Block
    array: str | None


def emit_packing(blueprint: Blueprint, products: Sequence[Product]) -> Copy:
    # By how many neighbouring rows of a column lie together, and whether they are bfloat16.
    kinds: dict[tuple[int, bool], list[_Part]] = defaultdict(list)
    for product in products:
        weights, tiling = product.weights, None if product.result else blueprint.tiling
        parts = kinds[tiling.run if tiling else 1, weights.halved]
        parts += (_Part(weights, each, f"weight{each.view.slot}") for each in product.blocks)
        used = max(each.row + each.view.shape[0] for each in product.blocks)
        if used < product.depth:
            zeros = View((product.depth - used, weights.width), (0, 0))
            parts.append(_Part(weights, Block(zeros, used, 0), None))
    copier = _Copier("pack_weights", blueprint)
    for in_matrix, in_view in copier.squares(kinds):
        value = f"tl.load({in_view}, inside & (array != 0), 0)"
        copier.source.line(f"tl.store({in_matrix}, {value}, inside)")
    return copier.finish()


def emit_unpacking(blueprint: Blueprint, adds: bool) -> Copy:
    """It `adds` to gradients that start at zero, where blocks overlap or leave gaps."""
    parts = [
        _Part(outer.result, each, f"gradient{each.view.slot}")
        for outer in blueprint.outers
        for each in outer.blocks
    ]
    copier, write = _Copier("unpack_gradients", blueprint), "tl.atomic_add" if adds else "tl.store"
    for in_matrix, in_view in copier.squares({(1, False): parts}):
        copier.source.line(f"{write}({in_view}, tl.load({in_matrix}, inside), inside)")
    return copier.finish()


class _Copier:
    """Each program takes a square of one part. A copy of the code for each would compile slowly."""

    def __init__(self, name: str, blueprint: Blueprint) -> None:
        self.source, self._real = Source(name, blueprint.parameters), blueprint.real
        self._number, self._programs = self.source.constant("tl.program_id(0).to(tl.int64)"), 0

    def squares(
        self, kinds: Mapping[tuple[int, bool], Sequence[_Part]]
    ) -> Iterator[tuple[str, str]]:
        """For each kind, the pointers into the matrix and the view, with `inside` defined."""
        source, number = self.source, self._number
        for (run, halved), parts in kinds.items():
            first, fields = self._programs, list(map(self._fields, parts))
            with source.block(f"if ({number} >= {first}) & ({number} < {self._programs})"):
                for name, value in fields[0].items():
                    source.line(f"{name} = {number} * 0 + {value}")
                for earlier, own in pairwise(fields):
                    reached = source.let(f"{number} >= {own['first']}")
                    for name in (name for name in own if own[name] != earlier[name]):
                        source.line(f"{name} = tl.where({reached}, {own[name]}, {name})")
                index = f"tl.arange(0, {_SIDE})"
                source.line(f"row = ({number} - first) // across * {_SIDE} + {index}[:, None]")
                source.line(f"column = ({number} - first) % across * {_SIDE} + {index}[None, :]")
                source.line("inside = (row < rows) & (column < columns)")
                matrix = f"matrix.to(tl.pointer_type({'tl.bfloat16' if halved else self._real}))"
                array = f"array.to(tl.pointer_type({self._real}))"
                runs = f"(side * height + top + row) // {run} * stride + left + column"
                yield (
                    f"{matrix} + ({runs}) * {run} + (top + row) % {run}",
                    f"{array} + start + row * down + column * along",
                )

    def _fields(self, part: _Part) -> dict[str, object]:
        matrix, (view, top, left), array = part
        (rows, columns), (down, along), first = view.shape, view.strides, self._programs
        across = -(-columns // _SIDE)
        self._programs += -(-rows // _SIDE) * across
        return {
            "first": first,
            "across": across,
            "rows": rows,
            "columns": columns,
            "matrix": self.source.argument(matrix.name),
            "height": matrix.height,
            "stride": matrix.stride,
            "top": top,
            "left": left,
            "array": self.source.argument(array) if array else 0,
            "start": view.offset,
            "down": down,
            "along": along,
        }

    def finish(self) -> Copy:
        return Copy(kernel_of(self.source, _WARPS), self._programs)
