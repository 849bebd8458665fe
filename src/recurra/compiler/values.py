"""The stand-ins that a cell computes with while it is traced.

A `Row` is one vector of one step of one sequence. A `Weight` is a parameter, or work on parameters
alone. Both build graph nodes and hold no numbers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from recurra.arrays import FLOAT32, FLOAT64, Shape
from recurra.compiler import graph
from recurra.compiler.graph import Node
from recurra.compiler.primitives import ELEMENTWISE, Library
from recurra.compiler.stand_in import StandIn
from recurra.compiler.views import View
from recurra.errors import ArgumentError, ShapeError, TraceError, blame
from recurra.hosting import host_of, is_weak
from recurra.limits import MOST_OPERATIONS

if TYPE_CHECKING:
    from recurra.compiler.trace import Trace

Axes = int | tuple[int, ...] | None


def _operator(kind: str, swapped: bool = False) -> Callable[[Value, Any], Any]:
    if swapped:
        return lambda self, other: elementwise(kind, other, self)
    return lambda self, other: elementwise(kind, self, other)


def _logical_operator(kind: str) -> Callable[[Value, Any], Any]:
    return lambda self, other: logical(kind, self, other)


class _RowShape(tuple[int]):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and index not in (0, -1):
            raise ShapeError(
                blame(f"reads shape[{index}]. A cell sees one row and no batch: use -1.")
            )
        return super().__getitem__(index)


class Value(StandIn):
    """The operators that rows and weights share."""

    __slots__ = ("shape", "trace")
    shape: Shape
    trace: Trace

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __and__ = __rand__ = _logical_operator("minimum")
    __or__ = __ror__ = _logical_operator("maximum")
    __xor__ = __rxor__ = _logical_operator("not_equal")
    __rpow__ = _operator("power", swapped=True)

    def __pow__(self, exponent: Any) -> Any:
        # The common exponents have forms that are exact, and much cheaper than exp and log.
        if isinstance(exponent, int | float | np.number):
            if exponent in (1, 2, 3, 4):
                return math.prod([self] * int(exponent))
            if exponent == 0.5:
                return elementwise("sqrt", self)
            if exponent in (-0.5, -1, -2):
                return 1 / self**-exponent
        return elementwise("power", self, exponent)

    def __neg__(self) -> Any:
        return elementwise("negative", self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Any:
        return elementwise("absolute", self)

    def __invert__(self) -> Any:
        return elementwise("equal", self, 0)

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.trace.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def reduce(self, kind: str, axis: Axes, keepdims: bool) -> Value:
        raise NotImplementedError

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.reduce("sum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Any:
        total = self.sum(axis, keepdims)
        return total / (self.size // max(1, total.size))

    def max(self, axis: Axes = None, keepdims: bool = False) -> Any:
        if isinstance(axis, Value | float):
            raise TraceError(
                blame("passes a value as the axis of max. For two values use maximum.")
            )
        if self.size == 0:
            raise ShapeError(blame("takes the maximum of a value with no elements."))
        return self.reduce("max", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return -(-self).max(axis, keepdims)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"


class Row(Value):
    """A vector of shape `(width,)`: an input, a state, or anything computed from one."""

    __slots__ = ("node",)

    def __init__(self, trace: Trace, node: Node) -> None:
        self.trace, self.node, self.shape = trace, node, _RowShape(node.shape)

    @property
    def T(self) -> Row:
        return self

    def __getitem__(self, index: Any) -> Row:
        # h[..., a:b] and h[:, a:b] are how the same line reads in batched code.
        if isinstance(index, tuple) and len(index) == 2 and _is_everything(index[0]):
            index = index[1]
        if index is Ellipsis:
            return self
        if not isinstance(index, int | np.integer | slice):
            raise TraceError(blame("indexes a row with something other than an integer or slice."))
        try:
            picked = range(self.shape[0])[index]
        except IndexError:
            raise _past_the_end(self.shape) from None
        picked = picked if isinstance(picked, range) else range(picked, picked + 1)
        if picked.step != 1 and len(picked) > 1:
            raise TraceError(
                blame("slices a row with a step. Slice the weight instead, as in x @ w[:, ::2].")
            )
        return Row(self.trace, graph.take(self.node, picked.start, picked.start + len(picked)))

    def __iter__(self) -> NoReturn:
        raise TraceError(
            blame(
                f"unpacks or loops over one row of width {self.shape[0]}. If it should be a "
                "tuple, such as (h, c), pass one; to cut a row up, use recurra.split."
            )
        )

    def reduce(self, kind: str, axis: Axes, keepdims: bool) -> Row:
        # With or without keepdims the result has width one, which broadcasts as a scalar does.
        if axis not in (None, -1):
            more = " For the larger of two values use maximum." * (kind == "max")
            problem = (
                f"reduces over axis {axis}. A cell sees one row and no batch: use axis=-1.{more}"
            )
            raise TraceError(blame(problem))
        return self.trace.result(graph.reduce(kind, self.node, (1,)))


class Weight(Value):
    """A view of `source`, which is a parameter or is computed from parameters alone."""

    __slots__ = ("source", "view")

    def __init__(self, trace: Trace, source: Node, view: View | None = None) -> None:
        self.trace, self.source, self.view = trace, source, view or View.whole(source.shape)
        self.shape = self.view.shape

    @property
    def node(self) -> Node:
        return graph.window(self.source, self.view)

    @property
    def T(self) -> Weight:
        return Weight(self.trace, self.source, self.view.transpose())

    def transpose(self, *axes: Any) -> Weight:
        order = _integers(axes) or tuple(reversed(range(self.ndim)))
        if sorted(map(self.axis, order)) != list(range(self.ndim)):
            raise ShapeError(blame(f"transposes a weight of shape {self.shape} by {order}."))
        return Weight(self.trace, self.source, self.view.permute(order))

    def swapaxes(self, first: int, second: int) -> Weight:
        order = list(range(self.ndim))
        order[self.axis(first)], order[self.axis(second)] = self.axis(second), self.axis(first)
        return self.transpose(*order)

    def reshape(self, *sizes: Any) -> Weight:
        try:
            shape = np.broadcast_to(0, self.size).reshape(_integers(sizes)).shape
        except ValueError:
            problem = f"reshapes a weight of shape {self.shape} to {_integers(sizes)}."
            raise ShapeError(blame(problem)) from None
        dense = self if self.view.is_contiguous else Weight(self.trace, self.node)
        return Weight(self.trace, dense.source, dense.view.reshape(shape))

    def ravel(self) -> Weight:
        return self.reshape(-1)

    def __getitem__(self, index: Any) -> Weight:
        items = list(index) if isinstance(index, tuple) else [index]
        if not all(x is None or x is ... or isinstance(x, int | np.integer | slice) for x in items):
            raise TraceError(
                blame(
                    "indexes a weight with something other than integers and slices. "
                    "Do look-ups outside the cell, and pass the result as an input."
                )
            )
        if ... in items:
            at, used = items.index(...), sum(x is not None for x in items) - 1
            items[at : at + 1] = [slice(None)] * (self.ndim - used)
        try:
            return Weight(self.trace, self.source, self.view.select(tuple(items)))
        except IndexError:
            raise _past_the_end(self.shape) from None

    def __iter__(self) -> Iterator[Weight]:
        return (self[i] for i in range(len(self)))

    def axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise ShapeError(blame(f"names axis {axis} of a weight of shape {self.shape}."))
        return axis % self.ndim

    def reduce(self, kind: str, axis: Axes, keepdims: bool) -> Weight:
        listed = axis if isinstance(axis, tuple) else range(self.ndim) if axis is None else (axis,)
        axes = set(map(self.axis, listed))
        kept = tuple(1 if i in axes else size for i, size in enumerate(self.shape))
        result = Weight(self.trace, graph.reduce(kind, self.node, kept))
        return result.reshape([n for i, n in enumerate(kept) if keepdims or i not in axes])

    def stretched(self, shape: Shape) -> Node:
        padded = (1,) * (len(shape) - self.ndim) + self.shape
        same_rank = self if padded == self.shape else self.reshape(padded)
        return graph.broadcast(same_rank.node, shape)


def _is_everything(item: object) -> bool:
    return item is ... or (isinstance(item, slice) and item == slice(None))


def _integers(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Both f(1, 2) and f((1, 2)), as NumPy allows."""
    packed = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return tuple(map(operator.index, arguments[0] if packed else arguments))


def _past_the_end(shape: Shape) -> ShapeError:
    return ShapeError(blame(f"indexes past the end of shape {shape}."))


def _trace_of(values: Sequence[Any]) -> tuple[Trace | None, bool]:
    """The trace that some of the values belong to, and whether one of them is a row."""
    trace, per_row = None, False
    for value in values:
        if isinstance(value, Value):
            trace, per_row = value.trace, per_row or type(value) is Row
    return trace, per_row


def library_of(values: Sequence[Any]) -> Library | None:
    """A host's functions, if one of some untraced values is its array."""
    hosted = [(host, value) for value in values if (host := host_of(value))]
    if not hosted:
        return None
    strong = [pair for pair in hosted if not is_weak(pair[1])] or hosted
    double = FLOAT64 in [host.dtype(value, lambda: "a value") for host, value in strong]
    return hosted[0][0].library(FLOAT64 if double else FLOAT32)  # type: ignore[no-any-return]


def elementwise(kind: str, *values: Any) -> Any:
    """Apply an elementwise primitive with broadcasting. With nothing traced, compute it now."""
    trace, per_row = _trace_of(values)
    if trace is None:
        library = library_of(values)
        if library is None:
            return ELEMENTWISE[kind].meaning(*values)
        return library.elementwise(kind, *map(library.convert, values))
    if per_row:
        nodes = list(map(trace.row, values))
        widths = {node.shape for node in nodes} - {(1,)}
        if len(widths) > 1:
            listed = " and ".join(str(node.width) for node in nodes)
            raise ShapeError(blame(f"applies {kind} to widths {listed}, which must be equal or 1."))
        width = widths.pop() if widths else (1,)
        return trace.result(graph.apply(kind, *[graph.broadcast(node, width) for node in nodes]))
    weights = [trace.weight(value) for value in values]
    shapes = [weight.shape for weight in weights]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ShapeError(blame(f"applies {kind} to weights of shapes {listed}.")) from None
    return Weight(trace, graph.apply(kind, *[weight.stretched(shape) for weight in weights]))


def logical(kind: str, x: Any, y: Any) -> Any:
    """Combine truth values, each true wherever it is not zero."""
    truths = (each if _is_comparison(each) else each != 0 for each in (x, y))
    return elementwise(kind, *truths)


def _is_comparison(value: object) -> bool:
    return type(value) is Row and value.node.kind in ("less", "less_equal", "equal", "not_equal")


def matmul(left: Any, right: Any) -> Any:
    trace, _ = _trace_of((left, right))
    if trace is None:
        return left @ right
    left, right = (x if isinstance(x, Row) else trace.weight(x) for x in (left, right))
    if left.ndim not in (1, 2) or right.ndim not in (1, 2) or left.shape[-1] != right.shape[0]:
        turned = left.shape[-1:] == right.shape[1:] or left.shape[:1] == right.shape[:1]
        hint = "Does the weight need .T?" if turned else "The inner sizes must be equal."
        if {left.ndim, right.ndim} - {1, 2}:
            hint = "Each side must have one or two axes."
        raise ShapeError(blame(f"multiplies shape {left.shape} by shape {right.shape}. {hint}"))
    if left.ndim == right.ndim == 1:
        return (left * right).sum()
    if isinstance(right, Row):
        left, right = right, left.T
    if isinstance(left, Row):
        return trace.result(graph.product(trace.row(left), trace.kernel_view(right)))
    x, y = left[None] if left.ndim == 1 else left, right[:, None] if right.ndim == 1 else right
    result = Weight(trace, graph.make("matmul", (x.node, y.node), (x.shape[0], y.shape[1])))
    return result.reshape(left.shape[:-1] + right.shape[1:])


def concatenate(values: Sequence[Any], axis: int) -> Any:
    trace, per_row = _trace_of(values)
    if trace is None:
        library = library_of(values)
        if library is None:
            return np.concatenate(values, axis)
        return library.concatenate([*map(library.convert, values)], axis)
    if per_row:
        require_row_axis(axis)
        joined = graph.concatenate([trace.row(value) for value in values])
        if len(joined.operands) > MOST_OPERATIONS:
            raise ArgumentError(
                blame(f"joins over {MOST_OPERATIONS:,} parts, too many to compile.")
            )
        return trace.result(joined)
    weights = [trace.weight(value).swapaxes(axis, -1) for value in values]
    if len({weight.shape[:-1] for weight in weights}) > 1:
        listed = " and ".join(str(np.shape(value)) for value in values)
        raise ShapeError(blame(f"joins weights of shapes {listed} along axis {axis}."))
    return Weight(trace, graph.concatenate([weight.node for weight in weights])).swapaxes(axis, -1)


def require_row_axis(axis: int) -> None:
    if axis not in (0, -1):
        raise ShapeError(blame(f"names axis {axis}. A cell sees one row and no batch: use -1."))
