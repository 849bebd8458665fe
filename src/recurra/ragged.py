"""Sequences of different lengths, laid end to end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, overload

import numpy as np
import numpy.typing as npt

from recurra.arrays import Array, any_array, integers_or_tracer, plain_data
from recurra.errors import DTypeError, ShapeError
from recurra.hosting import host_of, is_tracer, shared_host
from recurra.pytrees import declare_container, share_containers


class Ragged:
    """Sequence `b` is `values[offsets[b]:offsets[b + 1]]`, as in Paddle's LoD and Arrow's lists.

    `values` is a `[total, width]` array or tensor, and is not copied.
    `offsets` rises from 0 to `total`. To JAX it is a pytree of the two, so both may be traced.
    """

    __slots__ = ("_offsets", "_values")

    def __init__(self, values: Any, offsets: npt.ArrayLike) -> None:
        self._values = any_array("values", values)[0]
        self._offsets: Array = integers_or_tracer("offsets", offsets)
        if self._values.ndim == 0:
            raise ShapeError("values is a scalar, expected shape (total, width).")
        if not is_tracer(offsets):
            self._offsets.flags.writeable = False
            check_offsets(self._offsets, len(self._values))
        share_containers()

    @classmethod
    def from_list(cls, sequences: Iterable[npt.ArrayLike]) -> Ragged:
        """Copy `[length, width]` arrays end to end. An empty sequence may be given as `[]`."""
        arrays: list[Any] = [
            each if host_of(each) else plain_data(f"sequence {b}", each)
            for b, each in enumerate(sequences)
        ]
        if not arrays:
            raise ShapeError(
                "there are no sequences, so their width is unknown. "
                "Use Ragged(numpy.empty((0, width)), [0]) for an empty batch."
            )
        shaped = {b: array for b, array in enumerate(arrays) if array.shape != (0,)}
        shaped = shaped or {0: arrays[0]}
        first, model = next(iter(shaped.items()))
        for b, array in shaped.items():
            if array.ndim == 0:
                raise ShapeError(f"sequence {b} is a scalar, expected shape (length, width).")
            if array.shape[1:] != model.shape[1:]:
                raise ShapeError(
                    f"sequence {b} has shape {tuple(array.shape)} but sequence {first} has "
                    f"{tuple(model.shape)}. Only the first axis, the length, may differ."
                )
        offsets = np.cumsum([0, *map(len, arrays)])
        host = shared_host(arrays, "sequence {}".format)
        return cls((host or np).concatenate(list(shaped.values())), offsets)

    def with_values(self, values: Any) -> Ragged:
        """The same sequences with other rows, of any width."""
        ragged = _unchecked(None, (any_array("values", values)[0], self._offsets))
        if values.shape[:1] != (total := self._values.shape[0],):
            raise ShapeError(f"values has shape {values.shape}, expected {total} rows.")
        return ragged

    @property
    def values(self) -> Any:
        """Every step of every sequence, `[total, width]`."""
        return self._values

    @property
    def offsets(self) -> Array:
        """Where each sequence starts, then the total; read-only."""
        return self._offsets

    @property
    def lengths(self) -> Array:
        """The number of steps in each sequence."""
        return self._offsets[1:] - self._offsets[:-1]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return (self[b] for b in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer) -> Array: ...
    @overload
    def __getitem__(self, index: slice | list[int] | Array) -> Ragged: ...
    def __getitem__(self, index: int | np.integer | slice | list[int] | Array) -> Array | Ragged:
        """One sequence as a view, or a copy of those that a slice, list or array picks."""
        if isinstance(index, tuple):
            raise IndexError(
                "a Ragged has one axis to index, its sequences. For the rows use .values."
            )
        if is_tracer(self._offsets):
            raise DTypeError(
                "this Ragged's offsets are traced, so its sequences have no fixed shapes. "
                "Compute on its .values, or close over the offsets."
            )
        known = np.asarray(self._offsets)
        starts, stops = known[:-1][index], known[1:][index]
        if np.ndim(starts) == 0:
            return self._values[int(starts) : int(stops)]  # type: ignore[no-any-return]
        lengths = stops - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        rows = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        return Ragged(self._values[rows], offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        """By way of the constructor, so that JAX knows the class in the process that reads it."""
        return Ragged, (self._values, self._offsets)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise DTypeError("a Ragged is not an array. Compute on its .values, and use .with_values.")

    def __repr__(self) -> str:
        # JAX may have put anything in the place of either, such as a shape or a gradient.
        has_numbers = hasattr(self._offsets, "__array__") and not is_tracer(self._offsets)
        is_whole = has_numbers and self._offsets.ndim == 1 and self._offsets.dtype.kind in "iu"
        if not (is_whole and hasattr(self._values, "shape")):
            return f"Ragged({self._values!r}, {self._offsets!r})"
        lengths = np.array2string(np.diff(np.asarray(self._offsets)), separator=", ", threshold=16)
        return f"Ragged(lengths={lengths}, values={self._values.dtype}{list(self._values.shape)})"


def _unchecked(_: None, parts: Iterable[Any]) -> Ragged:
    """JAX also rebuilds pytrees of things that are not arrays."""
    ragged = object.__new__(Ragged)
    ragged._values, ragged._offsets = parts
    return ragged


declare_container(Ragged, lambda ragged: ((ragged.values, ragged.offsets), None), _unchecked)


def check_offsets(
    offsets: Array, total: int | None, name: str = "offsets", rows: str = "values"
) -> None:
    """Refuse offsets that do not rise from 0, to `total` if that is known."""
    if not len(offsets) or offsets[0] != 0:
        start = f"starts at {offsets[0]}" if len(offsets) else "is empty"
        raise ShapeError(
            f"{name} {start}, expected 0 first. From lengths: numpy.cumsum([0, *lengths])."
        )
    if np.count_nonzero(falls := offsets[1:] < offsets[:-1]):
        b = int(falls.argmax())
        raise ShapeError(
            f"{name} falls from {offsets[b]} to {offsets[b + 1]} at index {b + 1}, "
            "which gives a sequence a negative length."
        )
    if total is not None and offsets[-1] != total:
        raise ShapeError(f"{name} ends at {offsets[-1]}, but {rows} has {total} rows.")
