"""Take the gradients of a run that saved what they need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import optree

from recurra.arguments import Converter
from recurra.arrays import Array
from recurra.backends import threads
from recurra.errors import ArgumentError
from recurra.nests import NOTHING, Nest
from recurra.network import Model, Setting, Wanted
from recurra.ragged import Ragged
from recurra.sequences import FRAME, Request, RowPlan


class Gradients(NamedTuple):
    """Each is nested and shaped like its argument, or None if it was not asked for.

    An array of integers has no gradient, and is None too. So is a `static` or `reset_state` that
    was not given.
    """

    params: Any
    inputs: Any
    state: Any
    static: Any
    reset_state: Any


EVERYTHING = frozenset(Gradients._fields)


def parse_wrt(
    wrt: str | Iterable[str] | None, fields: tuple[str, ...] = Gradients._fields
) -> frozenset[str]:
    if wrt is None:
        return frozenset(fields)
    names = frozenset([wrt] if isinstance(wrt, str) or not isinstance(wrt, Iterable) else wrt)
    if not names or not names.issubset(fields):
        raise ArgumentError(f"wrt is {wrt!r}, expected one or more of {fields}.")
    return names


class Derivative:
    """All that pullbacks of one kind share: which gradients they make, and how those are nested."""

    def __init__(
        self,
        model: Model,
        setting: Setting,
        wrt: frozenset[str],
        floats: tuple[bool, ...],
        resets: bool,
    ) -> None:
        self.model, self.setting, self.of_params = model, setting, "params" in wrt
        inputs, state, static = model.network.signature
        fields = {"inputs": inputs, "static": static, "state": state, "reset_state": state}
        wrt = wrt if resets else wrt - {"reset_state"}
        asked = [name in wrt for name, layout in fields.items() for _ in layout.widths]
        made = tuple([ask and (not floats or floats[i]) for i, ask in enumerate(asked)])
        operands = [each.position for each in model.params.leaves if each and self.of_params]
        self.gradient = model.network.gradient(setting, Wanted(made, frozenset(operands)))
        # Which of the given arrays each made gradient belongs to, and each leaf of `tree`.
        self.made, self.asked = (list(compress(count(), each)) for each in (made, asked))
        self.tree = optree.treespec_tuple(
            [layout.tree if name in wrt else NOTHING for name, layout in fields.items()]
        )
        self.results = optree.treespec_tuple([model.outputs, state.tree])
        self.nothing = self.results.unflatten([None] * self.results.num_leaves)


class Pullback:
    """Call it with the cotangents of (outputs, final state) to get `Gradients`.

    It owns a copy of every value that it needs, so it may be called late, and more than once.
    """

    def __init__(
        self,
        derivative: Derivative,
        request: Request,
        given: Sequence[Array | None],
        weights: Sequence[Array],
        saved: object,
        ragged: Ragged | None,
        lasting: bool,
    ) -> None:
        self._derivative, self._saved, self._ragged = derivative, saved, ragged
        gradient, operands = derivative.gradient, derivative.model.operands
        self._request = _with_sizes(request, derivative.setting.axes, given)
        self._rows = [i for i, array in enumerate(given) if array is not None and array.ndim == 1]
        self._kept: list[Any] = list(compress(given, gradient.arguments_read))
        self._weights, self._operands = list(weights), {}
        for index in gradient.operands_read:
            self._operands[index] = operands[index].copy()
        if lasting:
            self._kept = [each.copy() for each in self._kept]
            for index in gradient.weights_read:
                self._weights[index] = weights[index].copy()

    def __call__(self, d_outputs: Any = None, d_final: Any = None) -> Gradients:
        """None, for a whole cotangent or one of its arrays, means that the loss does not use it."""
        found = None
        if self._derivative.setting.backend.declines:
            seeds = self._unchecked(d_outputs, d_final)
            found = None if seeds is None else self.of_leaves(seeds)
        found = found or self.of_leaves(self._checked(d_outputs, d_final))
        assert found is not None
        return found

    def of_leaves(self, seeds: Sequence[Any]) -> Gradients | None:
        """From the leaves of both cotangents. None if the back end declines them."""
        derivative = self._derivative
        routine, prologue = derivative.gradient.backward(tuple([each is None for each in seeds]))
        present = [each for each in seeds if each is not None]
        made = routine(
            threads.chosen, self._saved, *self._request, *self._kept, *present, *self._weights
        )
        if made is None:
            return None
        found: dict[int, Any] = dict(zip(derivative.made, made, strict=False))
        weights = made[len(found) :]
        # The gradient of a row that was broadcast is the sum over the batch.
        for index in found.keys() & self._rows if self._rows else ():
            found[index] = found[index].sum(axis=tuple(range(found[index].ndim - 1)))
        if self._ragged is not None:
            for index in found.keys() & range(
                len(derivative.model.network.signature.inputs.widths)
            ):
                found[index] = self._ragged.with_values(found[index])
        nests: Any = derivative.tree.unflatten(map(found.get, derivative.asked))
        inputs, static, state, reset = nests
        params = None
        if derivative.of_params:
            params = self._of_params(
                prologue.run(self._operands, weights, derivative.setting.dtype)
            )
        return Gradients(params, inputs, state, static, reset)

    def _unchecked(self, d_outputs: Any, d_final: Any) -> list[Any] | None:
        derivative, ragged = self._derivative, self._ragged
        if ragged is not None and type(d_outputs) is Ragged and d_outputs.offsets is ragged.offsets:
            d_outputs = d_outputs.values
        no_outputs, no_final = derivative.nothing
        both: Any = (
            no_outputs if d_outputs is None else d_outputs,
            no_final if d_final is None else d_final,
        )
        try:
            return derivative.results.flatten_up_to(both)
        except ValueError:
            return None

    def _checked(self, d_outputs: Any, d_final: Any) -> list[Array | None]:
        model, setting = self._derivative.model, self._derivative.setting
        state, plan = model.network.signature.state, RowPlan.of_checked(setting.axes, self._request)
        if model.outputs.is_leaf() and type(d_outputs) is tuple:
            raise ArgumentError(
                "d_outputs is a tuple. Pass two arguments: pullback(d_outputs, d_final)."
            )
        if model.outputs.is_leaf() and type(d_outputs) is list and plan.offsets is not None:
            d_outputs = Ragged.from_list(d_outputs)
        converter = Converter(plan, setting)
        outputs = Nest.like("d_outputs", d_outputs, model.outputs)
        return [
            *converter.per_step(outputs, model.network.output_widths),
            *converter.states(Nest.like("d_final", d_final, state.tree), state.widths),
        ]

    def _of_params(self, found: dict[int, Array]) -> Any:
        (_, operands, params, _), dtype = self._derivative.model, self._derivative.setting.dtype

        def gradient(position: int, transposed: bool) -> Array:
            array = (
                found[position] if position in found else np.zeros_like(operands[position], dtype)
            )
            return array.T if transposed else array

        return params.tree.unflatten([each and gradient(*each) for each in params.leaves])


def _with_sizes(request: Request, axes: tuple[str, ...], given: Sequence[Any]) -> Request:
    """Cotangents must have the sizes of the forward run, which its inputs gave if nothing else."""
    reverse, steps, batch, *arrays = request
    if batch is not None or request.offsets is not None:
        return request
    shape = given[0].shape
    steps = 1 if axes is FRAME else shape[axes.index("steps")]
    return Request(reverse, steps, shape[axes.index("batch")], *arrays)
