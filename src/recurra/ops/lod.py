"""Paddle's level-of-detail offsets, and the order in which its operators batch their rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from recurra.arrays import Array, integer_vector, plain_data, switch
from recurra.contracts import Spec, integers
from recurra.errors import ArgumentError, DTypeError, ShapeError
from recurra.hosting import host_of, is_tracer, uncompiled
from recurra.pytrees import declare_container, share_containers
from recurra.ragged import check_offsets
from recurra.sharing import lazy

LoD: TypeAlias = npt.ArrayLike | Spec


class Schedule(NamedTuple):
    """The three levels of the LoD of Paddle's batch outputs.

    Step t is the rows `starts[t]` to `starts[t + 1]` of a batch output. Its row i comes from row
    `rows[i]` of the input. Within a step, sequences come in `order`: longest first, ties as given.
    """

    starts: Array
    rows: Array
    order: Array


def one_level(lod: Any) -> Any:
    """The offsets in `[[0, 2, 6]]`, or in `[0, 2, 6]`, as `integers` gives them."""
    if lod is None:
        raise ArgumentError("lod is None, expected offsets. For one sequence: [[0, len(input)]].")
    if type(lod) in (list, tuple) and len(lod) and type(first := lod[0]) is not int:
        if len(lod) == 1 and type(first) is list:
            return integer_vector("lod", first)
        if len(lod) == 1 and host_of(first) and first.ndim == 1:
            return integers("lod", first)
        if len(lod) > 1 and np.ndim(first):
            raise _too_deep(len(lod))
    levels = lod if isinstance(lod, Spec) or host_of(lod) else plain_data("lod", lod)
    if len(levels.shape) == 2:
        if isinstance(count := levels.shape[0], int) and count != 1:
            raise _too_deep(count)
        levels = Spec(levels.shape[1:], levels.dtype) if isinstance(levels, Spec) else levels[0]
    return integers("lod", levels)


def _too_deep(levels: int) -> ShapeError:
    return ShapeError(f"lod has {levels} levels, expected one, such as [[0, 2, 6, 9]].")


@uncompiled
def sequence_to_batch(lod: npt.ArrayLike, is_reverse: bool = False) -> Schedule:
    """How the rows of sequences laid end to end are dealt into steps."""
    if isinstance(offsets := one_level(lod), Spec):
        raise DTypeError("lod is a Spec, but a schedule needs the offsets themselves.")
    if is_tracer(offsets):
        raise DTypeError("lod is traced, but the shape of a schedule depends on its numbers.")
    if host_of(offsets):
        offsets = integer_vector("lod", offsets.tolist())
    check_offsets(offsets, None, "lod")
    lengths = np.diff(offsets)
    order = np.argsort(-lengths, kind="stable")
    # How many sequences are longer than each step.
    sizes = len(lengths) - np.bincount(lengths).cumsum()[:-1]
    starts = np.concatenate([[0], sizes.cumsum()])
    steps = np.repeat(np.arange(len(sizes)), sizes)
    sequences = order[np.arange(len(steps)) - starts[steps]]
    if switch("is_reverse", is_reverse):
        return Schedule(starts, offsets[sequences + 1] - 1 - steps, order)
    return Schedule(starts, offsets[sequences] + steps, order)


def _traced_rows(offsets: Any, total: int, is_reverse: bool) -> Any:
    """A schedule's `rows`, by operations whose shapes do not depend on the offsets."""
    functions = offsets.__array_namespace__()
    rows = functions.arange(total)
    sequences = functions.searchsorted(offsets, rows, side="right") - 1
    starts, stops = offsets[sequences], offsets[sequences + 1]
    steps = stops - 1 - rows if is_reverse else rows - starts
    return functions.lexsort((sequences, starts - stops, steps))


class BatchOutputs:
    """Outputs in the order of the input, which are gathered into batch order when they are read."""

    def __init__(self, outputs: Sequence[Any], lod: Any, is_reverse: bool) -> None:
        self._outputs, self._lod, self._is_reverse = outputs, lod, is_reverse
        self._gathered: dict[int, Array] = {}
        share_containers()

    def flatten(self) -> tuple[tuple[Any, ...], bool]:
        return (self._outputs, self._lod), self._is_reverse

    @classmethod
    def unflatten(cls, is_reverse: bool, parts: tuple[Any, Any]) -> BatchOutputs:
        return cls(*parts, is_reverse)

    @lazy
    def _rows(self) -> Array:
        return sequence_to_batch(self._lod, self._is_reverse).rows

    @uncompiled
    def __getitem__(self, index: int) -> Any:
        if not self._outputs:
            raise ArgumentError("is_test was true, so the batch outputs were not kept.")
        if isinstance(output := self._outputs[index], Spec):
            return output
        if (gathered := self._gathered.get(index)) is None:
            traced = is_tracer(self._lod)
            rows = _traced_rows(self._lod, len(output), self._is_reverse) if traced else self._rows
            gathered = output[rows]
            # A host's is not kept: one that was first read with gradients off would never have any.
            if not host_of(output):
                self._gathered[index] = gathered
        return gathered


declare_container(BatchOutputs, BatchOutputs.flatten, BatchOutputs.unflatten)
