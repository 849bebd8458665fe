"""From a routine's arguments to a job and its arrays, and its results to the caller's types."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recurra import description
from recurra.backends import selection as backends
from recurra.backends.cpu.executable import CpuBackend
from recurra.backends.cpu.target import Target
from recurra.backends.cpu.xla_entries import RowBounds
from recurra.backends.interpreter import Interpreter
from recurra.backends.threads import get_num_threads
from recurra.errors import ArgumentError, ShapeError
from recurra.hosting import is_tracer
from recurra.hosts.jax import devices, looping, releases
from recurra.hosts.jax.jobs import Arrays, Job, Selection, batch_axis
from recurra.hosts.jax.library import HALVES, JaxLibrary
from recurra.network import Network, Setting
from recurra.sequences import RAGGED, TIME_MAJOR, Request, RowPlan, split_request

_job = lru_cache(maxsize=256)(Job)


def target_of(setting: Setting) -> Target | None:
    """None for the interpreter."""
    if isinstance(setting.backend, CpuBackend):
        return setting.backend.target
    if isinstance(setting.backend, Interpreter):
        return None
    raise ArgumentError(
        f"the back end is {backends.chosen.get()!r}, which does not take JAX arrays. "
        "Use 'cpu', which runs lax.scan on other platforms, or 'interpreter'."
    )


def checked(setting: Setting, request: Request, given: Arrays) -> tuple[RowBounds, Selection]:
    total = given[0].shape[0] if setting.axes is RAGGED else None
    plan = RowPlan.of(setting.axes, request, total)
    steps = request.steps if is_tracer(plan.offsets) and request.steps is not None else plan.steps
    rows = RowBounds(plan.axes, plan.reverse, steps, plan.batch, total)
    return rows, Selection(plan.lengths, plan.offsets, plan.mask, plan.resets)


def routine(network: Network, setting: Setting) -> Callable[..., tuple[Any, ...]]:
    text, target = description.write(network, setting), target_of(setting)

    def run(threads: int | None, saved: None, *flat: Any) -> tuple[Any, ...]:
        """JAX says what is to be saved."""
        request, given = split_request(flat)
        rows, selection = checked(setting, request, given)
        job = _job(text, rows, target, threads or get_num_threads())
        return tuple(_run(job, selection, given))

    return run


# An eager call is then one dispatch, and its derivative is traced only once.
@partial(jax.jit, static_argnums=0, inline=True)
def _run(job: Job, selection: Selection, given: Arrays) -> Sequence[Any]:
    library, (lengths, offsets) = JaxLibrary(job.dtype), map(_integers, selection[:2])
    arrays = [lengths, offsets, *(_flags(each, lengths, job.rows) for each in selection[2:])]
    for array, formal in zip(given, job.given, strict=True):
        array = array if array is None else library.convert(array)
        if array is not None and array.ndim < len(formal.shape):
            array = library.broadcast(array, job.rows.shape(formal))
        arrays.append(array)
    axes = [*map(batch_axis, (*job.selection, *job.given))], [*map(batch_axis, job.results)]
    if job.rows.axes is RAGGED:  # Its rows cannot be split by sequence.
        axes = [None] * len(arrays), [None] * len(job.results)
    results = devices.on_each_device(partial(_run_here, job, axes[0]), arrays, *axes)
    return _narrowed(job, results, given)


def _integers(values: Any) -> Any:
    """As the runtime reads them. What a signed type cannot hold turns negative, and is refused."""
    if values is None:
        return None
    return values.astype(np.int64 if values.dtype in (np.int64, np.uint64) else np.int32)


def _flags(values: Any, lengths: Any, rows: RowBounds) -> Any:
    """Numbers become bytes, with 2 for any that is neither 0 nor 1 and lies within its length."""
    if values is None or values.dtype == bool:
        return values
    codes = jnp.where((values == 0) | (values == 1), values, 2).astype(np.uint8)
    if lengths is None:
        return codes
    present = jnp.arange(rows.steps, dtype=lengths.dtype)[:, None] < lengths[None]
    return jnp.where(present if rows.axes is TIME_MAJOR else present.T, codes, 0)


def _run_here(job: Job, axes: Sequence[int | None], arrays: Arrays) -> Sequence[Any]:
    """On one device's sequences."""
    for array, axis in zip(arrays, axes, strict=True):
        if array is not None and axis is not None and array.shape[axis] != job.rows.batch:
            job = job.with_rows(batch=array.shape[axis])
    split = len(Selection._fields)
    operands = Selection(*arrays[:split]), arrays[split:]
    if job.target is None or not releases.is_known():
        return looping.interpret(job, *operands)  # type: ignore[no-any-return]
    if any(map(jax.export.is_symbolic_dim, job.rows.sizes.values())):
        raise ShapeError(
            "the inputs have a symbolic size, but kernels are prepared for known ones. "
            "Export inside recurra.backend('interpreter')."
        )
    # Not before now, since its rules use parts of JAX that another release may lack.
    primitives = import_module("recurra.hosts.jax.primitives")
    return primitives.run(job, *operands)  # type: ignore[no-any-return]


def _narrowed(job: Job, results: Arrays, given: Arrays) -> list[Any]:
    """The first array of floats decides whether the outputs go back to half precision. A state
    keeps its own type, as the carry of a lax.scan must."""

    def narrowed(result: Any, *models: Any) -> Any:
        strong = (x.dtype for x in (*models, *given) if x is not None and not x.weak_type)
        own = next((each for each in strong if jnp.issubdtype(each, jnp.floating)), job.dtype)
        return result.astype(own) if own in HALVES else result

    count = len(job.network.signature.state.widths)
    initial, outputs = given[job.first_weight - 2 * count :], len(results) - count
    return [*map(narrowed, results[:outputs]), *map(narrowed, results[outputs:], initial)]
