"""Lengths, masks, resets and offsets: which rows a call takes.

A row is one step of one sequence.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from recurra.arrays import Array, integer_vector, plain_data
from recurra.errors import ArgumentError, ShapeError
from recurra.ragged import Ragged, check_offsets

# The leading axes of the user's per-step arrays.
Axes: TypeAlias = tuple[str, ...]
TIME_MAJOR, BATCH_MAJOR, FRAME, RAGGED = (
    ("steps", "batch"),
    ("batch", "steps"),
    ("batch",),
    ("total",),
)


class Request(NamedTuple):
    """The rows of a call, checked or not. A size that is None follows from the call's arrays."""

    reverse: Any = False
    steps: Any = None
    batch: Any = None
    lengths: Any = None
    offsets: Any = None
    mask: Any = None
    resets: Any = None

    def with_sizes(self, steps: int, batch: int) -> Request:
        """As `_replace` would, which is too slow for every call. So too the next."""
        reverse, _, _, lengths, offsets, mask, resets = self
        return Request(reverse, steps, batch, lengths, offsets, mask, resets)

    def with_offsets(self, offsets: Array) -> Request:
        reverse, steps, batch, lengths, _, mask, resets = self
        return Request(reverse, steps, batch, lengths, offsets, mask, resets)

    def copy(self) -> Request:
        if self.lengths is self.offsets is self.mask is self.resets is None:
            return self
        return Request(*[each.copy() if type(each) is np.ndarray else each for each in self])


EVERY_ROW = Request()
# Of steps times sequences, so that no size in bytes overflows.
MOST_ROWS = 1 << 44


class Extent(NamedTuple):
    steps: int
    batch: int
    rows: int  # The steps that are really taken, over all sequences.


class RowPlan:
    """A request that is checked as it is put together. It owns copies of all that it is given."""

    lengths: Array | None = None
    offsets: Array | None = None
    mask: Array | None = None
    resets: Array | None = None
    reverse = False

    def __init__(self, axes: Axes, steps: int, batch: int) -> None:
        if axes is not RAGGED and max(1, steps) * max(1, batch) > MOST_ROWS:
            raise ShapeError(f"{steps} steps of {batch} sequences are over {MOST_ROWS} rows.")
        self.axes, self.steps, self.batch = axes, steps, batch
        self.shape = (steps, batch) if axes is TIME_MAJOR else (batch, steps)[: len(axes)]

    @classmethod
    def of_offsets(cls, offsets: Array, total: int | None) -> RowPlan:
        offsets = offsets.astype(np.int64)
        check_offsets(offsets, total)
        plan = cls(RAGGED, int(np.diff(offsets).max(initial=0)), len(offsets) - 1)
        plan.offsets, plan.shape = offsets, (int(offsets[-1]),)
        return plan

    @classmethod
    def of_checked(cls, axes: Axes, request: Request) -> RowPlan:
        """`request` must give either the offsets or both sizes."""
        if axes is RAGGED:
            plan = cls.of_offsets(request.offsets, None)
        else:
            plan = cls(axes, request.steps, request.batch)
        plan.reverse, plan.lengths = request.reverse, request.lengths
        plan.mask, plan.resets = request.mask, request.resets
        return plan

    @property
    def request(self) -> Request:
        return Request(
            self.reverse, self.steps, self.batch, self.lengths, self.offsets, self.mask, self.resets
        )

    @property
    def extent(self) -> Extent:
        if self.mask is not None:
            return Extent(self.steps, self.batch, int(np.count_nonzero(self.mask)))
        rows = np.prod(self.shape) if self.lengths is None else self.lengths.sum()
        return Extent(self.steps, self.batch, int(rows))

    def describe(self, *more: str) -> str:
        """`shape` with its axes named, for messages."""
        named = [f"{name}={size}" for name, size in zip(self.axes, self.shape, strict=True)]
        return f"({', '.join([*named, *more])})"

    def values(self, name: str, ragged: Ragged) -> Array:
        """The rows of a Ragged, which must have the plan's offsets."""
        if self.offsets is None:
            raise ShapeError(
                f"{name} is Ragged, expected an array of shape {self.describe('...')}."
            )
        if not np.array_equal(ragged.offsets, self.offsets):
            raise ShapeError(f"{name} has other offsets than the inputs.")
        return ragged.values

    def set_lengths(self, lengths: npt.ArrayLike) -> None:
        """Check and adopt the lengths of a dense batch."""
        if self.offsets is not None:
            raise ArgumentError("lengths was given with Ragged inputs, which have their own.")
        checked = integer_vector("lengths", lengths)
        if len(checked) != self.batch:
            raise ShapeError(
                f"lengths has {len(checked)} entries, expected one for each sequence of "
                f"{self.describe()}. Is batch_first set as you mean it?"
            )
        check_lengths("lengths", checked, self.steps)
        self.lengths = checked

    def flags(self, name: str, value: npt.ArrayLike | Ragged) -> Array:
        """Check a mask or resets; the result is false past each length."""
        array = self.values(name, value) if isinstance(value, Ragged) else plain_data(name, value)
        if array.shape != self.shape:
            hint = " Is it transposed?" if array.shape[::-1] == self.shape else ""
            raise ShapeError(f"{name} has shape {array.shape}, expected {self.describe()}.{hint}")
        if self.lengths is not None:
            present = np.arange(self.steps)[:, None] < self.lengths
            array = np.where(present if self.axes is TIME_MAJOR else present.T, array, False)
        return as_flags(name, array)


def check_lengths(name: str, lengths: Array, steps: int) -> None:
    """Refuse an int64 vector with a length outside 0 to `steps`."""
    # Seen as unsigned, a negative length is a huge one.
    unsigned = lengths.view(np.uint64)
    if len(lengths) and unsigned[b := unsigned.argmax()] > steps:
        raise ShapeError(f"{name}[{b}] is {lengths[b]}, expected 0 to steps={steps}.")


def as_flags(name: str, array: Array) -> Array:
    """A boolean copy of an array that holds only zeros and ones."""
    flags = array.astype(bool)
    if array.dtype.kind != "b" and (flags != array).any():
        wrong = array[flags != array][0]
        raise ArgumentError(f"{name} holds {wrong}, expected booleans or only 0 and 1.")
    return flags
