"""Two ways to serve vmap, each with one call: samples as more sequences, or one after another."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax.numpy as jnp

from recurra.arrays import Shape
from recurra.backends.interface import Formal
from recurra.hosts.jax import devices
from recurra.hosts.jax.jobs import Arrays, Job, batch_axis
from recurra.sequences import BATCH_MAJOR, RAGGED, TIME_MAJOR

Function: TypeAlias = Callable[[Job, Arrays], list[Any]]


def mapped(
    function: Function,
    job: Job,
    arrays: Arrays,
    axes: Sequence[int | None],
    formals: Sequence[Formal] | None,
    result_count: int,
) -> Sequence[Any]:
    """The results, mapped along their first axis. Without `formals` the samples stay apart."""

    def local(arrays: list[Any]) -> list[Any]:
        pairs = list(zip(arrays, axes, strict=True))
        count = next(x.shape[axis] for x, axis in pairs if axis is not None)
        stacked = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        if formals is None or not _can_fold(job, formals, axes):
            return function(replace(job, depth=job.depth + 1), stacked)
        return _folded(function, job, count, stacked, formals)

    return devices.on_each_device(local, arrays, axes, [0] * result_count)


def _can_fold(job: Job, formals: Sequence[Formal], axes: Sequence[int | None]) -> bool:
    pairs = zip(formals, axes, strict=True)
    shares_weights = all(axis is None or batch_axis(x) is not None for x, axis in pairs)
    return shares_weights and job.rows.axes is not RAGGED


def _folded(
    function: Function, job: Job, count: int, stacked: Arrays, formals: Sequence[Formal]
) -> list[Any]:
    batch = job.rows.batch
    # Samples of one sequence each already lie as a batch-major batch does, and need no copy.
    turns = batch == 1 and job.rows.axes is TIME_MAJOR
    whole = job.with_rows(batch=count * batch, axes=BATCH_MAJOR if turns else job.rows.axes)

    def fold(array: Any, formal: Formal) -> Any:
        if (axis := batch_axis(formal)) is None:
            return array[0]
        array, at = jnp.broadcast_to(array, (count, *array.shape[1:])), job.depth + axis
        if turns and "steps" in formal.shape:
            array, at = array.swapaxes(at, at + 1), at - 1
        array = jnp.moveaxis(array, 0, at)
        return array.reshape(*array.shape[:at], count * batch, *array.shape[at + 2 :])

    def unfold(array: Any, formal: Formal) -> Any:
        at = job.depth + formal.shape.index("batch")
        array = array.reshape(*array.shape[:at], count, batch, *array.shape[at + 1 :])
        array = jnp.moveaxis(array, at, 0)
        return array.swapaxes(at + 1, at + 2) if turns and "steps" in formal.shape else array

    return list(map(unfold, function(whole, list(map(fold, stacked, formals))), whole.results))


def summed_to(array: Any, shape: Shape) -> Any:
    """The cotangent of what samples share is the sum of theirs."""
    shared = tuple([axis for axis, size in enumerate(shape) if size != array.shape[axis]])
    return array.sum(shared, keepdims=True) if shared else array
