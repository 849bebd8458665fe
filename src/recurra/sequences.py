"""Lengths, masks, resets and offsets: which rows a call takes.

A row is one step of one sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from recurra.arrays import (
    Array,
    any_array,
    copy_of,
    integer_vector,
    integers_or_tracer,
    plain_data,
    switch,
)
from recurra.errors import ArgumentError, ShapeError
from recurra.hosting import host_of, is_tracer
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
    """The rows of a call, checked or not. A size that is None follows from the call's arrays.

    Ragged rows lie sequence by sequence, from their `offsets`, or else step by step, as in a
    PackedSequence: step t has the first `step_sizes[t]` of the sequences in `order`.
    """

    reverse: Any = False
    steps: Any = None
    batch: Any = None
    lengths: Any = None
    offsets: Any = None
    mask: Any = None
    resets: Any = None
    step_sizes: Any = None
    order: Any = None

    def with_sizes(self, steps: int, batch: int) -> Request:
        """As `_replace` would, which is too slow for every call. So too the next."""
        return tuple.__new__(Request, (self[0], steps, batch, *self[FIRST_ARRAY:]))

    def with_offsets(self, offsets: Array) -> Request:
        return tuple.__new__(Request, (*self[:4], offsets, *self[5:]))

    def copy(self) -> Request:
        if self.lengths is self.offsets is self.mask is self.resets is self.step_sizes is None:
            return self
        return Request(*[copy_of(each) if hasattr(each, "shape") else each for each in self])


EVERY_ROW = Request()
REQUEST_SIZE, FIRST_ARRAY = len(Request._fields), Request._fields.index("lengths")
_request_of = attrgetter(*Request._fields)
# Of steps times sequences, so that no size in bytes overflows.
MOST_ROWS = 1 << 44


def split_request(flat: Sequence[Any]) -> tuple[Request, Sequence[Any]]:
    """A request from the first of some arguments, and the rest."""
    return Request._make(flat[:REQUEST_SIZE]), flat[REQUEST_SIZE:]


class Extent(NamedTuple):
    steps: int
    batch: int
    rows: int  # The steps that are really taken, over all sequences.


class RowPlan:
    """A request that is checked as it is put together. It owns copies of all that it is given.

    Of JAX's tracers only the shapes and types can be checked. The host checks their numbers.
    """

    lengths: Array | None = None
    offsets: Array | None = None
    mask: Array | None = None
    resets: Array | None = None
    step_sizes: Array | None = None
    order: Array | None = None
    reverse = False

    def __init__(self, axes: Axes, steps: int, batch: int) -> None:
        # A compiler's symbolic sizes must not be compared, which would limit them.
        if (
            axes is not RAGGED
            and type(steps) is type(batch) is int
            and max(1, steps) * max(1, batch) > MOST_ROWS
        ):
            raise ShapeError(f"{steps} steps of {batch} sequences are over {MOST_ROWS} rows.")
        self.axes, self.steps, self.batch = axes, steps, batch
        self.shape = (steps, batch) if axes is TIME_MAJOR else (batch, steps)[: len(axes)]

    @classmethod
    def of_offsets(cls, offsets: Array, total: int | None) -> RowPlan:
        """Traced offsets need the `total`, which is then also the bound on the steps."""
        if type(offsets) is not np.ndarray and is_tracer(offsets):
            assert total is not None
            if not len(integers_or_tracer("offsets", offsets)):
                check_offsets(offsets, total)
            steps = total
        else:
            offsets = integer_vector("offsets", offsets)
            check_offsets(offsets, total)
            steps, total = int(np.diff(offsets).max(initial=0)), int(offsets[-1])
        plan = cls(RAGGED, steps, len(offsets) - 1)
        plan.offsets, plan.shape = offsets, (total,)
        return plan

    @classmethod
    def of_step_sizes(cls, sizes: Array, order: Array | None, total: int | None) -> RowPlan:
        sizes = integer_vector("batch_sizes", sizes)
        if not len(sizes) or sizes[-1] < 1 or (sizes[1:] > sizes[:-1]).any():
            raise ShapeError(f"batch_sizes is {sizes}, expected positive numbers that never rise.")
        if total not in (None, rows := sum(sizes.tolist())):
            raise ShapeError(f"batch_sizes adds up to {rows}, but the data has {total} rows.")
        plan = cls(RAGGED, len(sizes), int(sizes[0]))
        plan.step_sizes, plan.shape = sizes, (rows,)
        if order is not None:
            plan.order = integer_vector("sorted_indices", order)
            if not np.array_equal(np.sort(plan.order), np.arange(plan.batch)):
                raise ShapeError(
                    f"sorted_indices is {plan.order}, expected each of 0 to {plan.batch - 1} once."
                )
        return plan

    @classmethod
    def of(cls, axes: Axes, request: Request, total: int | None = None) -> RowPlan:
        """Unless its rows are ragged, `request` must give both sizes."""
        if request.step_sizes is not None:
            plan = cls.of_step_sizes(request.step_sizes, request.order, total)
        elif axes is RAGGED:
            plan = cls.of_offsets(request.offsets, total)
        else:
            plan = cls(axes, request.steps, request.batch)
        plan.restrict(request.reverse, request.lengths, request.mask, request.resets)
        return plan

    def restrict(self, reverse: object, lengths: Any, mask: Any, resets: Any) -> None:
        self.reverse = switch("reverse", reverse)
        if lengths is not None:
            self._set_lengths(lengths)
        if mask is not None:
            self.mask = self._flags("mask", mask)
        if resets is not None:
            self.resets = self._flags("resets", resets)

    def defer(self, reverse: object, lengths: Any, mask: Any, resets: Any) -> None:
        """As `restrict`, but a host will check these, since its own may have no numbers yet."""

        def own(name: str, value: Any, read: Callable[[str, Any], Array]) -> Any:
            value = self._plain(name, value)
            return value if value is None or host_of(value) else read(name, value).copy()

        self.reverse, self.lengths = (
            switch("reverse", reverse),
            own("lengths", lengths, integer_vector),
        )
        self.mask, self.resets = own("mask", mask, plain_data), own("resets", resets, plain_data)

    def _plain(self, name: str, flags: Any) -> Any:
        return self.values(name, flags) if isinstance(flags, Ragged) else flags

    @property
    def request(self) -> Request:
        return Request(*_request_of(self))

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

    def values(self, name: str, ragged: Ragged) -> Any:
        """The rows of a Ragged, which must have the plan's offsets."""
        if self.offsets is None:
            raise ShapeError(
                f"{name} is Ragged, expected an array of shape {self.describe('...')}."
            )
        own, other = self.offsets, ragged.offsets
        tracer = next(filter(is_tracer, (own, other)), None)
        if own.shape != other.shape or (tracer is None and not np.array_equal(own, other)):
            raise ShapeError(f"{name} has other offsets than the inputs.")
        if own is not other and (host := host_of(tracer)):
            self.offsets = host.where((own != other).any(), -1, tracer)  # Refused when it runs.
        return ragged.values

    def _set_lengths(self, lengths: npt.ArrayLike) -> None:
        """Check and adopt the lengths of a dense batch."""
        if self.axes is RAGGED:
            raise ArgumentError("lengths was given with ragged inputs, which have their own.")
        checked = integers_or_tracer("lengths", lengths)
        if checked.shape[0] != self.batch:
            raise ShapeError(
                f"lengths has {len(checked)} entries, expected one for each sequence of "
                f"{self.describe()}. Is batch_first set as you mean it?"
            )
        if not is_tracer(checked):
            check_lengths("lengths", checked, self.steps)
        self.lengths = checked

    def _flags(self, name: str, value: npt.ArrayLike | Ragged) -> Array:
        """Check a mask or resets; the result is false past each length."""
        given = self._plain(name, value)
        array: Array = any_array(name, given)[0] if is_tracer(given) else plain_data(name, given)
        if array.shape != self.shape:
            hint = " Is it transposed?" if array.shape[::-1] == self.shape else ""
            raise ShapeError(f"{name} has shape {array.shape}, expected {self.describe()}.{hint}")
        if is_tracer(array) or is_tracer(self.lengths):
            return array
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
