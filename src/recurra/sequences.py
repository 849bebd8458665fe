"""Lengths, masks, resets and offsets, checked and turned into one row plan.

A row is one step of one sequence. The plan owns copies of all that it was given, so nothing that
the caller does later can send a kernel out of bounds.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from recurra.arrays import Array, DType, Shape, integer_vector, plain_data
from recurra.errors import ArgumentError, ShapeError
from recurra.ragged import Ragged


@dataclass(slots=True)
class RowPlan:
    """Which rows exist, and where they lie.

    Inside Recurra a per-step array is `[steps, batch, width]`, or `[total, width]` if the plan has
    offsets, or `[batch, width]` for a single step. `mask` and `resets` are laid out the same way, with a width of one.
    """

    steps: int
    batch: int
    reverse: bool = False
    batch_first: bool = False
    single: bool = False  # Whether the user's arrays hold one step, and so have no axis for steps.
    lengths: Array | None = None
    offsets: Array | None = None
    mask: Array | None = None
    resets: Array | None = None

    @property
    def rows(self) -> int:
        """The sum of the lengths."""
        return self.steps * self.batch if self.lengths is None else int(self.lengths.sum())

    @property
    def shape(self) -> Shape:
        """The leading axes of a per-step array, as the user sees it."""
        return tuple(self._axes().values())

    def _axes(self) -> dict[str, int]:
        if self.offsets is not None:
            return {"total": int(self.offsets[-1])}
        if self.single:
            return {"batch": self.batch}
        if self.batch_first:
            return {"batch": self.batch, "steps": self.steps}
        return {"steps": self.steps, "batch": self.batch}

    def describe(self, *more: str) -> str:
        """`shape` with its axes named, for messages."""
        named = [f"{name}={size}" for name, size in self._axes().items()]
        return f"({', '.join([*named, *more])})"

    def inward(self, array: Array) -> Array:
        """A view of the user's per-step array in the inner layout."""
        turned = self.batch_first and self.offsets is None and not self.single
        return array.swapaxes(0, 1) if turned else array

    def outward(self, array: Array) -> Array | Ragged:
        """A per-step result, made by `allocate`, as the kind of array that the user gave."""
        return array if self.offsets is None else Ragged(array, self.offsets)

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
        wrong = checked.view(np.uint64) > self.steps
        if wrong.any():
            b = int(wrong.argmax())
            raise ShapeError(f"lengths[{b}] is {checked[b]}, expected 0 to steps={self.steps}.")
        self.lengths = checked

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
            return self.mask.reshape(self.steps, self.batch).sum(axis=0, dtype=np.int64)
        return np.diff(np.concatenate([[0], np.cumsum(self.mask)])[self.offsets])


def as_flags(name: str, array: Array) -> Array:
    """A boolean copy of an array that holds only zeros and ones."""
    flags = array != 0
    if array.dtype.kind != "b" and (flags != array).any():
        wrong = array[flags != array][0]
        raise ArgumentError(f"{name} holds {wrong}, expected booleans or only 0 and 1.")
    return np.asarray(flags)
