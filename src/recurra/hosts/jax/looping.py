"""The interpreter under lax.scan, for any platform and any derivative.

Shapes cannot depend on traced lengths, so every step has a row for each sequence, live or not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from recurra.arrays import DType, Shape
from recurra.backends.interpreter import Interpreted, Memory, Walk
from recurra.compiler.primitives import evaluate
from recurra.compiler.program import Scan
from recurra.hosts.jax import devices
from recurra.hosts.jax.jobs import Arrays, Job, Selection
from recurra.hosts.jax.library import JaxLibrary
from recurra.sequences import BATCH_MAJOR, FRAME


@partial(jax.jit, static_argnums=0)
def interpret(job: Job, selection: Selection, arrays: Arrays) -> list[Any]:
    """The job's results. Nothing can be raised here, so wrong rows make them all NaN."""
    if job.depth:
        return _each_sample(job, (selection, arrays))
    rows, factor = _PaddedRows(job, selection), _one_or_nan(job, selection)

    def spoilt(values: Arrays) -> list[Any]:
        return [x if x is None or factor is None else x * factor for x in values]

    program = Interpreted(job.network.program(job.setting.backend), JaxLibrary(job.dtype))
    # On the way in too, so that no gradient looks right either.
    return spoilt(program.run(rows, job.formals, spoilt(arrays)))


def _each_sample(job: Job, operands: Any) -> list[Any]:
    function = partial(interpret, replace(job, depth=job.depth - 1))
    axes = jax.tree.map(lambda x: None if len(x) == 1 else 0, operands)
    given = jax.tree.map(lambda x: x[0] if len(x) == 1 else x, operands)
    count = job.samples(jax.tree.leaves(operands))[0]
    return list(jax.vmap(function, axes, axis_size=count)(*given))


def _one_or_nan(job: Job, selection: Selection) -> Any:
    """None if nothing can be wrong."""
    lengths, offsets, *flags = selection
    faults = [(each > 1).any() for each in flags if each is not None and each.dtype != bool]
    if offsets is not None:
        lengths = jnp.diff(offsets)
        faults += [offsets[0] != 0, offsets[-1] != job.rows.total, (offsets < 0).any()]
    if lengths is not None:
        faults.append(((lengths < 0) | (lengths > job.rows.steps)).any())
    return jnp.where(jnp.stack(faults).any(), jnp.nan, 1).astype(job.dtype) if faults else None


class _PaddedRows:
    """A value is `[steps, batch, width]`."""

    def __init__(self, job: Job, selection: Selection) -> None:
        self.job, self.batch = job, job.rows.batch
        self.shape: Shape = (job.rows.steps, self.batch)
        lengths, self._offsets, mask, resets = selection
        lengths = lengths if self._offsets is None else jnp.diff(self._offsets)
        self._steps = None if lengths is None else jnp.arange(self.shape[0], dtype=lengths.dtype)
        present = None if self._steps is None else self._steps[:, None] < lengths[None]

        def where_present(flags: Any) -> Any:
            flags = self.gather(flags).astype(bool)
            return flags if present is None else flags & present

        # Each is None where it would be true everywhere, or for the resets false.
        self.live = present if mask is None else where_present(mask)
        self.resets = None if resets is None else where_present(resets)

    def gather(self, array: Any) -> Any:
        if self._steps is not None and self._offsets is not None:
            return array.at[self._steps[:, None] + self._offsets[None, :-1]].get(mode="clip")
        if self.job.rows.axes is FRAME:
            return array[None]
        return array.swapaxes(0, 1) if self.job.rows.axes is BATCH_MAJOR else array

    def scatter(self, value: Any) -> Any:
        if (total := self.job.rows.total) is None:
            return value[0] if self.job.rows.axes is FRAME else self.gather(value)
        if 0 in self.shape:
            return jnp.zeros((total, value.shape[-1]), value.dtype)
        rows = jnp.arange(total, dtype=self._offsets.dtype)
        sequences = jnp.searchsorted(self._offsets, rows, side="right") - 1
        return value[rows - self._offsets[sequences], sequences]

    def walk(self, scan: Scan, memory: Memory) -> Walk:
        return _PaddedWalk(scan, self, memory)


class _StepLibrary(JaxLibrary):
    """A dead row may hold anything, and zero times NaN is NaN. So such a row is selected away
    wherever it meets a weight, whose gradient is a sum over all the rows."""

    def __init__(self, dtype: DType, live: Any) -> None:
        super().__init__(dtype)
        self._live = live

    def select(self, value: Any, otherwise: Any = 0) -> Any:
        if self._live is None:
            return value
        with self.as_kernels():
            return jnp.where(self._live[:, None], value, otherwise)

    def weight(self, matrix: Any) -> Any:
        """One with a single row may be used as a vector, so each row of the step gets its own."""
        return self.select(matrix)[None] if self._live is not None and len(matrix) == 1 else matrix

    def product(self, rows: Any, weight: Any) -> Any:
        rows = self.select(rows)
        return self.select(rows * weight[0] if weight.ndim == 3 else rows @ weight)


class _PaddedWalk(Walk):
    def __init__(self, scan: Scan, rows: _PaddedRows, memory: Memory) -> None:
        super().__init__(scan, memory)
        self.rows, self.reverse = rows, scan.reverse != rows.job.rows.reverse

    def advance(self) -> list[Any]:
        rows, pairs = self.rows, zip(self.scan.inputs, self.inputs, strict=True)
        per_step = [value if port.buffer.per_step else None for port, value in pairs]
        resets = rows.resets
        if self.reverse and resets is not None:  # That before the first step is never met.
            resets = resets.at[:1].set(False)
        step = jax.checkpoint(self.step) if rows.job.setting.checkpoint else self.step
        read = [*self.inputs, *self.fresh, *self.weights.values(), rows.live, resets]
        states = devices.varying_alike([*self.states, *read])[: len(self.states)]
        self.states, outputs = lax.scan(
            step, states, (per_step, rows.live, resets), rows.shape[0], reverse=self.reverse
        )
        return outputs

    def reset(self, states: list[Any], flags: Any) -> list[Any]:
        pairs = zip(self.fresh, states, strict=True)
        return states if flags is None else [jnp.where(flags[:, None], *pair) for pair in pairs]

    def step(self, states: list[Any], given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        (per_step, live, resets), step = given, self.scan.step
        library = _StepLibrary(self.library.dtype, live)
        states = states if self.reverse else self.reset(states, resets)
        inputs = [whole if x is None else x for x, whole in zip(per_step, self.inputs, strict=True)]
        leaves = {"input": [*map(library.select, inputs)], "state": [*map(library.select, states)]}
        weights = {view: library.weight(matrix) for view, matrix in self.weights.items()}
        values = evaluate(library, self.order, leaves, weights)

        def rows(node: Any, otherwise: Any = 0) -> Any:
            whole = library.broadcast(values[node], (self.rows.batch, node.width))
            return library.select(whole, otherwise)

        after = list(map(rows, step.states, states))
        after = self.reset(after, resets) if self.reverse else after
        return devices.varying_alike([*after, *states])[: len(after)], [*map(rows, step.outputs)]
