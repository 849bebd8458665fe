"""Lengths, masks, resets and offsets, checked and turned into one row plan.

A row is one step of one sequence. The plan owns copies of all that it was given, so nothing that
the caller does later can send a kernel out of bounds.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from recurra.arrays import Array, DType, integer_vector, plain_data
from recurra.errors import ArgumentError, ShapeError
from recurra.ragged import Ragged, check_offsets

TIME_MAJOR, BATCH_MAJOR, FRAME, RAGGED = (
    ("steps", "batch"),
    ("batch", "steps"),
    ("batch",),
    ("total",),
)


class RowPlan:
    """Which rows exist, and where they lie.

    `axes` and `shape` are the leading axes of the user's per-step arrays. Inside Recurra they are
    the same, except that steps always come before the batch. `mask` and `resets` are laid out that
    way too, with a width of one.
    """

    lengths: Array | None = None
    offsets: Array | None = None
    mask: Array | None = None
    resets: Array | None = None
    reverse = False
    _ragged: Ragged | None = None
    _slots: Array | None = None

    def __init__(self, axes: tuple[str, ...], steps: int, batch: int) -> None:
        self.axes, self.steps, self.batch = axes, steps, batch
        self.rows = steps * batch  # The steps that are really taken, over all sequences.
        self.shape = (steps, batch) if axes is TIME_MAJOR else (batch, steps)[: len(axes)]

    @classmethod
    def of_ragged(cls, ragged: Ragged) -> RowPlan:
        offsets, total = ragged.offsets.copy(), len(ragged.values)
        check_offsets(offsets, total)
        lengths = offsets[1:] - offsets[:-1]
        plan = cls(RAGGED, int(lengths.max(initial=0)), len(lengths))
        plan.offsets, plan.lengths, plan.rows, plan.shape = offsets, lengths, total, (total,)
        plan._ragged = ragged
        return plan

    def describe(self, *more: str) -> str:
        """`shape` with its axes named, for messages."""
        named = [f"{name}={size}" for name, size in zip(self.axes, self.shape, strict=True)]
        return f"({', '.join([*named, *more])})"

    def inward(self, array: Array) -> Array:
        """A view of the user's per-step array in the inner layout."""
        return array.swapaxes(0, 1) if self.axes is BATCH_MAJOR else array

    def outward(self, array: Array) -> Array | Ragged:
        """A per-step result, made by `allocate`, as the kind of array that the user gave."""
        return array if self._ragged is None else self._ragged.with_values(array)

    def allocate(self, width: int, dtype: DType) -> Array:
        """A per-step array in the user's layout, zero wherever no kernel will write."""
        padded = self.mask is not None or (self.lengths is not None and self.offsets is None)
        return (np.zeros if padded else np.empty)((*self.shape, width), dtype)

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
        self.lengths, self.rows = checked, int(np.add.reduce(checked))

    def set_mask(self, mask: npt.ArrayLike | Ragged) -> None:
        self.mask = self.flags("mask", mask)
        self.rows = int(np.count_nonzero(self.mask))

    def flags(self, name: str, value: npt.ArrayLike | Ragged) -> Array:
        """Check a mask or resets; the result is false past each length."""
        array = self.values(name, value) if isinstance(value, Ragged) else plain_data(name, value)
        if array.shape != self.shape:
            hint = " Is it transposed?" if array.shape[::-1] == self.shape else ""
            raise ShapeError(f"{name} has shape {array.shape}, expected {self.describe()}.{hint}")
        array = self.inward(array)
        if self.lengths is not None and self.offsets is None:
            array = np.where(np.arange(self.steps)[:, None] < self.lengths, array, False)
        return as_flags(name, array)[..., None]

    def counts(self) -> Array:
        """How many steps each sequence really takes: its length less the masked steps."""
        if self.mask is None:
            return np.full(self.batch, self.steps) if self.lengths is None else self.lengths
        if self.offsets is None:
            return np.asarray(np.add.reduce(self.mask.reshape(self.steps, self.batch), 0, np.int64))
        return np.diff(np.concatenate([[0], np.cumsum(self.mask)])[self.offsets])

    def slots(self) -> Array | None:
        """A row for each sequence, those with the most steps first; None if all are alike.

        The columns are its index, its count, its length, its start along the axis of the user's
        arrays that tells sequences apart, and the sum of the counts before it.
        """
        if self._slots is None and not (self.lengths is self.mask is None):
            sequences, counts = np.arange(self.batch), self.counts()
            lengths = np.full(self.batch, self.steps) if self.lengths is None else self.lengths
            starts = sequences if self.offsets is None else self.offsets[:-1]
            columns = (sequences, counts, lengths, starts, counts.cumsum() - counts)
            order = (-counts).argsort(kind="stable")
            self._slots = np.array(columns, np.int64).T.take(order, axis=0)
        return self._slots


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
