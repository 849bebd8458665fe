"""A recurrent node on frozen kernels."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from recurra.arrays import FLOAT32, FLOAT64, integer_vector, readable_rows
from recurra.backends import selection, threads
from recurra.backends.interface import Routine
from recurra.contracts import Spec, type_name
from recurra.errors import ConversionError
from recurra.network import Setting
from recurra.onnx_graphs.graph import Graph
from recurra.onnx_graphs.recurrent import Recurrent
from recurra.ops.calls import Call, template_of
from recurra.ops.onnx import arranged, recurrence_of
from recurra.sequences import FIRST_ARRAY, Request


class Kernel:
    """It keeps the weights, packs them for each back end that it meets, and compiles at once."""

    def __init__(
        self, recurrent: Recurrent, graph: Graph, used: Container[str], threads: int | None
    ) -> None:
        self.node, self.attributes, inputs = recurrent
        self._threads, weights = threads, recurrent.weights(graph)
        if (dtype := weights["W"].dtype) not in (FLOAT32, FLOAT64):
            raise ConversionError(f"it computes in {type_name(dtype)}.")
        recurrence = self._recurrence = recurrence_of(self.attributes)
        self._specs = {name: Spec(each.shape, each.dtype) for name, each in weights.items()}
        sizes = recurrence.contract.check(self._specs).solution.sizes
        self.outputs = [name if name in used else "" for name in self.node.outputs]
        if not any(self.outputs[:1]):
            recurrence = replace(recurrence, outputs=_no_outputs)
        shapes = tuple((name, each.shape) for name, each in weights.items())
        template, _ = template_of(recurrence, shapes, sizes["input"], sizes["hidden"], dtype)
        model = template.fill(weights)
        self._network, self._weights, self.dtype = model.network, model.weights(dtype), dtype
        self.multiply_adds = weights["W"].size + weights["R"].size  # For each row.
        self._keys = ("X", "sequence_lens", *recurrence.states)
        self.inputs = tuple(inputs.get(key, "") for key in self._keys)
        request = Request(self.attributes.reverse)
        self._before, self._after = request[:FIRST_ARRAY], request[FIRST_ARRAY + 1 :]
        self._no_reset = (None,) * len(recurrence.states)
        self._routines: dict[str, Routine] = {}
        self._routine()

    def _routine(self) -> Routine:
        """One that declines what has not been checked."""
        name, network = selection.chosen.get(), self._network
        if (found := self._routines.get(name)) is None:
            backend, axes = selection.current(), self._recurrence.axes
            frozen = network.executable(backend, self.dtype).freeze(self._weights)
            setting = Setting(backend, self.dtype, axes, self.attributes.sides, casts=False)
            found = network.routine(setting, frozen)
            if backend.declines:
                self._routines[name] = found
        return found

    def __call__(self, x: Any, lengths: Any, *states: Any) -> list[Any]:
        """The results, in the node's order. Y may be a view."""
        batch_first, count = self.attributes.batch_first, self._threads or threads.chosen
        routine, made = self._routines.get(selection.chosen.get()), None
        if routine and not batch_first:
            made = routine(
                count, None, *self._before, lengths, *self._after, x, *states, *self._no_reset
            )
        if made is None:
            x, lengths, *given = self._checked(x, lengths, *states)
            steps, batch = self.extent(x)
            request = Request(self.attributes.reverse, steps, batch, lengths)
            made = self._routine()(count, None, *request, x, *given, *self._no_reset)
            assert made is not None
        y, final = (made[0], made[1:]) if len(made) > len(states) else (None, made)
        return arranged(y, final, lengths, x.shape[batch_first], batch_first)

    def _checked(self, x: Any, lengths: Any, *states: Any) -> list[Any]:
        lengths = lengths if lengths is None else integer_vector("sequence_lens", lengths)
        values = dict(zip(self._keys, (x, lengths, *states), strict=True))
        checked = Call(self._recurrence, self._specs | values).checked
        x, *given = (checked.array(key) for key in ("X", *self._recurrence.states))
        if self.attributes.batch_first:
            given = [each if each is None else each.swapaxes(0, 1) for each in given]
        given = [each if each is None else readable_rows(each, self.dtype) for each in given]
        return [readable_rows(x, self.dtype), lengths, *given]

    def extent(self, x: Any) -> tuple[int, int]:
        """Steps and batch."""
        shape = np.shape(x)
        return shape[self.attributes.batch_first], shape[not self.attributes.batch_first]


def _no_outputs(values: object, previous: object) -> None:
    """The kernel then stores none."""
