"""Run a network so that its gradients can be taken later, and take them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np

from recurra.arguments import Arguments
from recurra.arrays import Array, Shape
from recurra.backends.interface import Backend
from recurra.errors import ArgumentError
from recurra.nests import Nest
from recurra.network import Gradient, Model, Wanted
from recurra.ragged import Ragged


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


def parse_wrt(
    wrt: str | Iterable[str] | None, fields: tuple[str, ...] = Gradients._fields
) -> frozenset[str]:
    if wrt is None:
        return frozenset(fields)
    names = frozenset([wrt] if isinstance(wrt, str) or not isinstance(wrt, Iterable) else wrt)
    if not names or not names.issubset(fields):
        raise ArgumentError(f"wrt is {wrt!r}, expected one or more of {fields}.")
    return names


def wanted_by(wrt: frozenset[str], model: Model, arguments: Arguments) -> Wanted:
    inputs = [
        name in wrt and _holds_floats(leaf)
        for name, nest in (("inputs", arguments.inputs), ("static", arguments.static))
        for leaf in nest.leaves
    ]
    operands = [each.position for each in model.params.leaves if each] if "params" in wrt else ()
    return Wanted(tuple(inputs), frozenset(operands))


def _holds_floats(leaf: Array | Ragged) -> bool:
    return (leaf.values if isinstance(leaf, Ragged) else leaf).dtype.kind == "f"


def run_saving(
    model: Model, arguments: Arguments, backend: Backend, wrt: frozenset[str]
) -> tuple[tuple[Any, Any], Pullback]:
    network, dtype, plan = model.network, arguments.dtype, arguments.plan
    gradient = network.gradient(backend, dtype, wanted_by(wrt, model, arguments))
    weights, saved = network.weights(model.operands, dtype), gradient.forward.new_saved(plan)
    results = model.run(gradient.forward.launch(weights, plan, saved), arguments)
    return results, Pullback(model, arguments, wrt, gradient, weights, saved)


class Pullback:
    """Call it with the cotangents of (outputs, final state) to get `Gradients`.

    It owns a copy of every value that it needs, so it may be called late, and more than once.
    """

    def __init__(
        self,
        model: Model,
        arguments: Arguments,
        wrt: frozenset[str],
        gradient: Gradient,
        weights: Sequence[Array],
        saved: object,
    ) -> None:
        self._model, self._arguments, self._wrt = model, arguments, wrt
        self._gradient, self._saved = gradient, saved
        self._operands = {i: model.operands[i].copy() for i in gradient.operands_read}
        self._weights = list(weights)
        for index in compress(count(), gradient.weights_read):
            self._weights[index] = weights[index].copy()
        self._kept: list[Array | None] = [None] * len(gradient.arguments_read)
        for index, array in compress(enumerate(arguments.arrays), gradient.arguments_read):
            self._kept[index] = None if array is None else array.copy()

    def __call__(self, d_outputs: Any = None, d_final: Any = None) -> Gradients:
        """None, for a whole cotangent or one of its arrays, means that the loss does not use it."""
        arguments, wrt = self._arguments, self._wrt
        plan, dtype, signature = arguments.plan, arguments.dtype, arguments.signature
        seeds = self._seeds(d_outputs, d_final)
        backward, prologue = self._gradient.backward(tuple([each is None for each in seeds]))
        if all(leaf is None for leaf in arguments.reset.leaves):
            wrt -= {"reset_state"}
        inputs = [
            plan.allocate(width, dtype) if "inputs" in wrt and _holds_floats(leaf) else None
            for leaf, width in zip(arguments.inputs.leaves, signature.inputs.widths, strict=True)
        ]
        static = self._zeros(arguments.static, wrt, signature.static.widths, (plan.batch,))
        state = self._zeros(arguments.state, wrt, signature.state.widths, arguments.state_shape)
        reset = self._zeros(arguments.reset, wrt, signature.state.widths, arguments.state_shape)
        weights = [np.zeros(shape, dtype) for shape in prologue.shapes]
        inward = [each if each is None else plan.inward(each) for each in inputs]
        launch = backward.launch(self._weights, plan, self._saved)
        launch([*self._kept, *inward, *static, *state, *reset, *seeds, *weights])

        outward = (each if each is None else plan.outward(each) for each in inputs)
        return Gradients(
            self._of_params(prologue.run(self._operands, weights, dtype))
            if "params" in wrt
            else None,
            signature.inputs.tree.unflatten(outward) if "inputs" in wrt else None,
            _shaped_like(arguments.state, state) if "state" in wrt else None,
            _shaped_like(arguments.static, static) if "static" in wrt else None,
            _shaped_like(arguments.reset, reset) if "reset_state" in wrt else None,
        )

    def _seeds(self, d_outputs: Any, d_final: Any) -> list[Array | None]:
        arguments, model, state = self._arguments, self._model, self._arguments.signature.state
        if model.outputs.is_leaf() and type(d_outputs) is tuple:
            raise ArgumentError(
                "d_outputs is a tuple. Pass two arguments: pullback(d_outputs, d_final)."
            )
        if (
            model.outputs.is_leaf()
            and type(d_outputs) is list
            and arguments.plan.offsets is not None
        ):
            d_outputs = Ragged.from_list(d_outputs)
        outputs = Nest.like("d_outputs", d_outputs, model.outputs)
        final = Nest.like("d_final", d_final, state.tree)
        return [
            *arguments.per_step(outputs, model.network.output_widths),
            *arguments.per_sequence(final, state.widths, arguments.state_shape),
        ]

    def _zeros(
        self, nest: Nest, wrt: frozenset[str], widths: Sequence[int], leading: Shape
    ) -> list[Array | None]:
        """Room for the gradient of a per-sequence argument."""
        if nest.name not in wrt:
            return [None] * len(widths)
        dtype = self._arguments.dtype
        return [
            np.zeros((*leading, width), dtype) if leaf is None or _holds_floats(leaf) else None
            for leaf, width in zip(nest.leaves, widths, strict=True)
        ]

    def _of_params(self, found: dict[int, Array]) -> Any:
        operands, params, dtype = self._model.operands, self._model.params, self._arguments.dtype

        def gradient(position: int, transposed: bool) -> Array:
            array = (
                found[position] if position in found else np.zeros_like(operands[position], dtype)
            )
            return array.T if transposed else array

        return params.tree.unflatten([each and gradient(*each) for each in params.leaves])


def _shaped_like(nest: Nest, gradients: list[Array | None]) -> Any:
    """The gradient of a row that was broadcast is the sum over the batch."""
    return nest.tree.unflatten(
        gradient.sum(axis=tuple(range(gradient.ndim - 1)))
        if gradient is not None and leaf is not None and leaf.ndim == 1
        else gradient
        for leaf, gradient in zip(nest.leaves, gradients, strict=True)
    )
