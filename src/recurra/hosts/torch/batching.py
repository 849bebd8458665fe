"""Two ways to serve vmap. `flat` is a request, then tensors; `axes` says where each is mapped."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from recurra.errors import ArgumentError
from recurra.hosts.torch.jobs import Job
from recurra.sequences import RAGGED, REQUEST_SIZE, Request, split_request

Mapped: TypeAlias = tuple[tuple[Any, ...], tuple[int | None, ...]]


def _shapes(job: Job) -> list[Any]:
    """With the sizes named; None for what is no array."""
    rows = Request(None, lengths=("batch",), mask=job.axes, resets=job.axes)
    return [*rows, *(formal.shape for formal in job.given)]


def can_fold(job: Job, flat: Sequence[Any], axes: Sequence[int | None]) -> bool:
    """An array of the wrong shape cannot be, so that its error tells of one sample."""
    if job.axes is RAGGED or any(
        axis is not None for axis in axes[REQUEST_SIZE + job.first_weight :]
    ):
        return False
    request = split_request(flat)[0]
    sizes = {"steps": request.steps, "batch": request.batch}
    return all(
        [size for i, size in enumerate(value.shape) if i != axis]
        == [sizes.get(x, x) for x in shape]
        for value, axis, shape in zip(flat, axes, _shapes(job), strict=True)
        if value is not None and shape is not None
    )


def folded(
    function: Callable[..., Any], job: Job, count: int, flat: Sequence[Any], axes: Sequence[Any]
) -> Mapped:
    """One call, with the samples as more sequences."""
    request = split_request(flat)[0]

    def fold(value: Any, axis: int | None, shape: Any) -> Any:
        if value is None or "batch" not in (shape or ()):
            return value
        at = shape.index("batch")
        stacked = value.expand(count, *value.shape) if axis is None else value.movedim(axis, 0)
        return stacked.movedim(0, at).flatten(at, at + 1)

    joined = list(map(fold, flat, axes, _shapes(job)))
    joined[Request._fields.index("batch")] = count * request.batch
    places = tuple(formal.shape.index("batch") for formal in job.results)
    pairs = zip(function(*joined), places, strict=True)
    return tuple(result.unflatten(at, (count, request.batch)) for result, at in pairs), places


def looped(
    function: Callable[..., Any], count: int, flat: Sequence[Any], axes: Sequence[Any]
) -> Mapped:
    """A call for each sample, as weights or weight gradients of its own need."""
    if count == 0:
        raise ArgumentError("vmap has no samples, so there is no call to make.")
    pairs = zip(flat, axes, strict=True)
    samples = [[value] * count if axis is None else value.unbind(axis) for value, axis in pairs]
    columns = zip(*map(function, *samples), strict=True)
    results = tuple(None if column[0] is None else torch.stack(column) for column in columns)
    return results, tuple(None if each is None else 0 for each in results)
