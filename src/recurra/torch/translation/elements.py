"""What each element of a sample tensor is: which column of which value, in which sequence.

An element is one integer, and a tensor's lie in a shadow of its storage. So views, indexing and
in-place updates need no rules: PyTorch's own strides say which elements they mean.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from recurra import language
from recurra.arrays import Array
from recurra.compiler import graph
from recurra.compiler.trace import Trace
from recurra.compiler.values import Row, Weight
from recurra.compiler.views import View

Elements: TypeAlias = Array

UNDEFINED = -1
# Each piece of a row is compiled by itself, so more than this are moved by a product instead.
_MOST_PIECES = 16
_LARGEST_MATRIX = 1 << 22
_MOST_ROWS = 128


class Untranslatable(Exception):
    """Its text follows the user's file and line, and then the name of their operation."""


class Sheet:
    """An element is `column * (batch + 1) + sequence`. The sequence `batch` stands for all."""

    def __init__(self, trace: Trace, batch: int, as_static: Callable[[Weight], Row | None]) -> None:
        """`as_static` gives a weight whose first axis is the batch as a per-sequence input."""
        self.trace, self.batch, self._as_static = trace, batch, as_static
        self._values: list[Row | Weight] = []
        self._starts = [0]
        self._start_of: dict[object, int] = {}
        self._shadows: dict[int, tuple[object, Elements]] = {}

    def knows(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._shadows

    def shadow(self, tensor: Tensor) -> Elements:
        """A writable view of a tensor's elements."""
        storage = tensor.untyped_storage()
        if not self.knows(tensor):  # The storage is held, so that its identity stays its own.
            blank = np.full(storage.nbytes() // tensor.itemsize, UNDEFINED)
            self._shadows[storage_of(tensor)] = (storage, blank)
        whole = self._shadows[storage_of(tensor)][1]
        strides = [stride * whole.itemsize for stride in tensor.stride()]
        return as_strided(whole[tensor.storage_offset() :], tuple(tensor.shape), strides)

    def shared(self, value: Any) -> Elements:
        """The elements of a weight or a number, which are the same in every sequence."""
        weight = self.trace.weight(value)
        return self._elements(self._columns(weight).reshape(weight.shape), self.batch)

    def per_sequence(self, row: Row) -> Elements:
        return self._elements(self._columns(row), np.arange(self.batch)[:, None])

    def _elements(self, columns: Array, sequences: Array | int) -> Elements:
        return np.asarray(columns * (self.batch + 1) + sequences)

    def _columns(self, value: Any) -> Array:
        """Equal values get the same columns."""
        value = value if isinstance(value, Row) else self.trace.weight(value)
        value = value if isinstance(value, Row) else Weight(self.trace, value.node)
        key = (type(value), value.node)
        if key not in self._start_of:
            self._start_of[key] = self._starts[-1]
            self._values.append(value)
            self._starts.append(self._starts[-1] + value.size)
        return np.arange(value.size) + self._start_of[key]

    def _apart(self, elements: Elements) -> tuple[Array, Array]:
        if (elements == UNDEFINED).any():
            raise Untranslatable(
                "on values that a compiled cell does not have: those of an empty tensor, indices, "
                "or a detached tensor whose original has been changed in place."
            )
        return np.divmod(elements, self.batch + 1)

    def is_shared(self, elements: Elements) -> bool:
        return bool((elements % (self.batch + 1) == self.batch).all())

    def _owners(self, sequences: Array, axis: int) -> Array:
        """The one sequence that the elements along an axis belong to."""
        owners = sequences.min(axis, keepdims=True, initial=self.batch)
        if ((sequences != owners) & (sequences != self.batch)).any():
            raise Untranslatable(
                "in a way that mixes the sequences of a batch, which a cell must keep apart."
            )
        return np.asarray(owners.squeeze(axis))

    def _locate(self, column: int) -> tuple[Row | Weight, int]:
        index = bisect_right(self._starts, column) - 1
        return self._values[index], column - self._starts[index]

    def _value(self, columns: Array) -> Any:
        """Some columns, side by side."""
        pieces: list[Any] = []
        for value, first, step, count in self._runs(columns):
            if isinstance(value, Weight) and step:
                pieces.append(Weight(self.trace, value.source, View((count,), (step,), first)))
            else:
                flat = value.ravel() if isinstance(value, Weight) else value
                node = self.trace.row(flat[first : first + (count if step else 1)])
                pieces.append(Row(self.trace, graph.broadcast(node, (count,))))
            if len(pieces) > _MOST_PIECES:
                return self._added(columns[:, None])
        if not pieces:
            return Row(self.trace, graph.constant(0, (0,)))
        return language.concatenate(pieces) if len(pieces) > 1 else pieces[0]

    def _added(self, table: Array) -> Any:
        """The sum of each line's columns, as products with matrices that count them."""
        owners, total = np.searchsorted(self._starts, table, "right") - 1, 0
        for owner in np.unique(owners):
            lines, columns = np.nonzero(owners == owner)[0], table[owners == owner]
            span = np.arange(columns.min(), columns.max() + 1)
            if len(span) * len(table) > _LARGEST_MATRIX:
                raise Untranslatable(
                    "to rearrange a very wide row. Keep each gate's or head's units side by side, "
                    "as chunk and split do."
                )
            counts = np.zeros((len(span), len(table)), self.trace.dtype)
            np.add.at(counts, (columns - span[0], lines), 1)
            total = total + _counted(self._value(span), self.trace.weight(counts))
        return total

    def _runs(self, columns: Array) -> Iterator[tuple[Row | Weight, int, int, int]]:
        """(value, first, step, count). A row can be read only with a step of zero or one."""
        while len(columns):
            value, first = self._locate(int(columns[0]))
            step = int(columns[1] - columns[0]) if len(columns) > 1 else 1
            step = step if step == 0 or (step > 0 and isinstance(value, Weight)) else 1
            offsets = step * np.arange(len(columns))
            follows = (columns == columns[0] + offsets) & (first + offsets < value.size)
            count = len(columns) if follows.all() else int(follows.argmin())
            yield value, first, step, count
            columns = columns[count:]

    def elementwise(self, function: Callable[..., Any], *operands: Elements) -> Elements:
        stacked = np.stack(np.broadcast_arrays(*operands), -1)
        columns, sequences = self._apart(self.settled(stacked))
        owners = self._owners(sequences, -1)
        distinct, places = _distinct(columns.reshape(-1, len(operands)))
        made = self._columns(function(*map(self._value, distinct.T)))
        made = np.broadcast_to(made, len(distinct))
        return self._elements(made[places].reshape(owners.shape), owners)

    def _lines(
        self, elements: Elements, axes: Sequence[int]
    ) -> tuple[Array, Callable[[Array], Elements]]:
        """The distinct runs along some axes, and how columns for each of those become elements."""
        moved = np.moveaxis(elements, axes, range(-len(axes), 0))
        leading = moved.shape[: moved.ndim - len(axes)]
        columns, sequences = self._apart(moved.reshape(int(np.prod(leading)), -1))
        owners, (distinct, places) = self._owners(sequences, 1), _distinct(columns)
        return distinct, lambda made: self._elements(made[places], owners[:, None]).reshape(
            *leading, -1
        )

    def along(
        self, function: Callable[[Any], Any], elements: Elements, axes: Sequence[int]
    ) -> Elements:
        """Apply a function to each run along some axes. Its results lie along the last axis."""
        lines, spread = self._lines(elements, axes)
        if len(lines) > _MOST_ROWS:
            raise Untranslatable(f"on over {_MOST_ROWS} separate parts of each sequence's row.")
        rows = (Row(self.trace, self.trace.row(self._value(each))) for each in lines)
        return spread(np.stack([self._columns(function(row)) for row in rows]))

    def sums(self, elements: Elements, axes: Sequence[int]) -> Elements:
        """As `along` with a sum, in whichever way takes the fewest pieces."""
        lines, spread = self._lines(elements, axes)
        count, size = lines.shape
        if count <= min(size, _MOST_PIECES):
            return self.along(language.sum, elements, axes)
        total = sum(map(self._value, lines.T)) if size <= _MOST_PIECES else self._added(lines)
        return spread(np.broadcast_to(self._columns(total), count)[:, None])

    def view(self, elements: Elements) -> Weight | None:
        """The elements as a view of one weight, if they are that."""
        if not elements.size or (elements == UNDEFINED).any() or not self.is_shared(elements):
            return None
        columns = self._apart(elements)[0]
        value, first = self._locate(corner := int(columns.flat[0]))
        steps = [
            int(columns.take(1, axis).flat[0]) - corner if size > 1 else 1
            for axis, size in enumerate(columns.shape)
        ]
        expected = first + sum(map(np.multiply, np.indices(columns.shape, sparse=True), steps))
        inside = np.min(expected) >= 0 and np.max(expected) < value.size
        if isinstance(value, Row) or not inside or np.any(expected != columns - corner + first):
            return None
        return Weight(self.trace, value.source, View(columns.shape, tuple(steps), first))

    def copied(self, elements: Elements) -> Elements:
        """A copy of a weight's view is a new weight, so that its axes can be merged."""
        weight = self.view(elements)
        if weight is None or 0 in weight.view.strides:
            return self.settled(elements)
        return self.shared(weight)

    def settled(self, elements: Elements) -> Elements:
        """Where a weight differs from one sequence to the next, make it a per-sequence input."""
        if elements.ndim < 2 or len(elements) != self.batch or self.is_shared(elements):
            return elements
        flat = elements.reshape(self.batch, -1).copy()
        columns, sequences = np.divmod(flat, self.batch + 1)
        shared = (sequences == self.batch) & (flat != UNDEFINED)
        if ((sequences != np.arange(self.batch)[:, None]) & (sequences != self.batch)).any():
            return elements
        pending = shared.all(0) & (flat != flat[0]).any(0)
        while pending.any():
            value, first = self._locate(column := int(columns[0, pending.argmax()]))
            offsets = columns - (column - first)
            own = pending & (offsets[0] >= 0) & (offsets[0] < value.size)
            if isinstance(value, Weight) and (row := self._as_static(value)) is not None:
                flat[:, own] = self.per_sequence(row).ravel().take(offsets[:, own], mode="clip")
            pending &= ~own
        return flat.reshape(elements.shape)

    def row(self, elements: Elements) -> Row:
        """What a `[batch, ...]` tensor holds for each sequence."""
        if elements.shape[:1] != (self.batch,):
            raise Untranslatable(
                f"of shape {elements.shape}, which lacks the batch of {self.batch}."
            )
        columns, sequences = self._apart(elements.reshape(self.batch, -1))
        own = (sequences == np.arange(self.batch)[:, None]) | (sequences == self.batch)
        if not own.all() or (columns != columns[0]).any():
            raise Untranslatable("that is not computed in the same way for each sequence.")
        return Row(self.trace, self.trace.row(self._value(columns[0])))


def storage_of(tensor: Tensor) -> int:
    """PyTorch keeps one Python object for each storage."""
    return id(tensor.untyped_storage())


def _distinct(table: Array) -> tuple[Array, Array]:
    """The distinct rows in the order that they first occur, and each row's place among them."""
    table = np.ascontiguousarray(table)
    whole = table.view((np.void, table.strides[0])).ravel() if table.size else np.zeros(len(table))
    _, firsts, places = np.unique(whole, return_index=True, return_inverse=True)
    return table[np.sort(firsts)], firsts.argsort().argsort()[places]


def _counted(x: Any, counts: Weight) -> Any:
    """x @ counts, but a value that is not finite reaches only the sums that count it."""
    rises, falls = ~(x < math.inf), ~(x > -math.inf)
    finite = language.where(rises | falls, 0, x) @ counts
    up, down = (language.where(each @ counts > 0, math.inf, 0) for each in (rises, falls))
    return finite + (up - down)
