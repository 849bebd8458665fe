"""Keras's two ways to arrange a layer's outputs: last step first, and repeated under a mask."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from recurra.arrays import Array, numeric_array
from recurra.conventions import Conventions
from recurra.errors import ShapeError
from recurra.pullback import Gradients, Pullback
from recurra.ragged import Ragged
from recurra.sequences import BATCH_MAJOR, TIME_MAJOR, RowPlan


class Rearrangement(NamedTuple):
    """Each row of a call's outputs as a row that the kernels wrote."""

    sources: Array  # Shaped as the rows are; each counts rows in the order of memory.

    @classmethod
    def of(cls, plan: RowPlan, conventions: Conventions) -> Rearrangement:
        rows = np.arange(np.prod(plan.shape, dtype=int)).reshape(plan.shape)
        taken = np.ones(plan.shape, bool) if plan.mask is None else plan.mask
        if plan.lengths is not None:
            present = np.arange(plan.steps) < plan.lengths[:, None]
            taken = taken & (present if plan.axes is BATCH_MAJOR else present.T)
        turned = plan.axes is TIME_MAJOR
        # From here on, sequences lie end to end.
        rows, taken = ((each.T if turned else each).ravel() for each in (rows, taken))
        offsets = np.arange(plan.batch + 1) * plan.steps if plan.offsets is None else plan.offsets
        starts, stops = (np.repeat(x, np.diff(offsets)) for x in (offsets[:-1], offsets[1:]))
        places = np.arange(len(rows))
        mirrored = starts + stops - 1 - places
        in_turn = mirrored if plan.reverse else places
        shown = places
        if conventions.repeats:
            # Before a sequence's first step that is taken, a row keeps its own zeros.
            latest = np.maximum.accumulate(np.where(taken[in_turn], places, -1))
            shown = in_turn[np.where(latest >= starts, latest, places)][in_turn]
        sources = rows[shown[mirrored] if conventions.flips else shown]
        return cls(sources.reshape(plan.shape[::-1]).T if turned else sources.reshape(plan.shape))

    def apply(self, outputs: Any) -> Any:
        if type(outputs) is Ragged:
            return outputs.with_values(self.apply(outputs.values))
        return outputs.reshape(self.sources.size, outputs.shape[-1]).take(self.sources, axis=0)

    def pull(self, cotangent: Any) -> Any:
        """That of the rows that the kernels wrote."""
        cotangent = Ragged.from_list(cotangent) if type(cotangent) is list else cotangent
        if type(cotangent) is Ragged:
            return cotangent.with_values(self.pull(cotangent.values))
        given = numeric_array("d_outputs", cotangent)
        if given.shape[:-1] != self.sources.shape:
            expected = ", ".join(map(str, self.sources.shape))
            raise ShapeError(f"d_outputs has shape {given.shape}, expected ({expected}, width).")
        total = np.zeros((self.sources.size, given.shape[-1]), np.result_type(given, np.float32))
        np.add.at(total, self.sources, given)
        return total.reshape(given.shape)


class RearrangedPullback(Pullback):
    def __init__(self, pullback: Pullback, rearrangement: Rearrangement) -> None:
        vars(self).update(vars(pullback))
        self._rearrangement = rearrangement

    def __call__(self, d_outputs: Any = None, d_final: Any = None) -> Gradients:
        pulled = d_outputs if d_outputs is None else self._rearrangement.pull(d_outputs)
        return super().__call__(pulled, d_final)
