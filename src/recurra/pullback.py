"""Run a network so that its gradients can be taken later."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from recurra.arguments import Arguments
from recurra.arrays import Array
from recurra.backends.interface import Backend
from recurra.errors import ArgumentError
from recurra.nests import Nest
from recurra.network import Network, Wanted


class Gradients(NamedTuple):
    """Each is nested and shaped like its argument, or None if it was not asked for or not given.

    A leaf that holds integers has no gradient, and is None too.
    """

    params: Any
    inputs: Any
    state: Any
    static: Any
    reset_state: Any


class Operand(NamedTuple):
    """Where a leaf of the params stands among a trace's operands."""

    position: int
    transposed: bool = False


class Model(NamedTuple):
    """A network and the values that it runs with. `params` has an Operand or None for each leaf."""

    network: Network
    operands: Sequence[Array]
    params: Nest


def parse_wrt(wrt: str | Iterable[str] | None) -> frozenset[str]:
    names = Gradients._fields if wrt is None else [wrt] if isinstance(wrt, str) else wrt
    if (
        not isinstance(names, Iterable)
        or not (chosen := frozenset(names))
        or not chosen <= set(Gradients._fields)
    ):
        raise ArgumentError(f"wrt is {wrt!r}, expected one or more of {Gradients._fields}.")
    return chosen


def wanted_by(wrt: frozenset[str], model: Model, arguments: Arguments) -> Wanted:
    nests = (("inputs", arguments.inputs), ("static", arguments.static))
    inputs = (
        name in wrt and leaf.dtype.kind == "f" for name, nest in nests for leaf in nest.leaves
    )
    operands = (each.position for each in model.params.leaves if each and "params" in wrt)
    return Wanted(tuple(inputs), frozenset(operands))


class Pullback:
    """Call it with the cotangents of (outputs, final state) to get `Gradients`.

    It owns a copy of every value that it needs, so it may be called late, and more than once.
    """

    def __init__(
        self, model: Model, arguments: Arguments, backend: Backend, wrt: frozenset[str]
    ) -> None:
        network, dtype, plan = model.network, arguments.dtype, arguments.plan
        self._network, self._arguments, self._params, self._wrt = (
            network,
            arguments,
            model.params,
            wrt,
        )
        self._wanted = wanted_by(wrt, model, arguments)
        gradient = self._gradient = network.gradient(backend, self._wanted)
        forward, backward = (
            network.executable(program, backend, dtype, plan.rows)
            for program in (gradient.forward, gradient.backward)
        )
        weights = network.weights(model.operands, dtype)
        self._saved = forward.new_saved(plan)
        self._results = network.run(forward.borrow(weights), arguments, self._saved)
        self._backward = backward.own(weights)
        self._shapes = [operand.shape for operand in model.operands]
        self._operands = [
            operand.copy() if i in gradient.operands_read else None
            for i, operand in enumerate(model.operands)
        ]
        self._kept = [
            array.copy() if array is not None and buffer in gradient.backward.read else None
            for buffer, array in zip_longest(gradient.forward.arguments, arguments.arrays)
        ]

    @classmethod
    def run(
        cls, model: Model, arguments: Arguments, backend: Backend, wrt: frozenset[str]
    ) -> tuple[tuple[Any, Any], Pullback]:
        pullback = cls(model, arguments, backend, wrt)
        results = pullback._results
        del pullback._results
        return results, pullback

    def __call__(self, d_outputs: Any = None, d_final: Any = None) -> Gradients:
        """None stands for zeros, in place of a whole cotangent or of one of its arrays."""
        arguments, network, wrt = self._arguments, self._network, self._wrt
        plan, dtype, signature = arguments.plan, arguments.dtype, arguments.signature
        widths = network.output_widths
        given = arguments.per_step(
            Nest.like("d_outputs", d_outputs, network.output_tree).of_steps(plan), widths
        )
        seeds = [
            np.zeros(width, dtype) if each is None else each
            for each, width in zip(given, widths, strict=True)
        ]
        final = Nest.like("d_final", d_final, signature.state.tree).of_arrays()
        seeds += arguments.per_sequence(final, signature.state.widths, arguments.state_shape)

        def per_sequence(
            nest: Nest, widths: Sequence[int], leading: tuple[int, ...], asked: bool
        ) -> list[Array | None]:
            return [
                np.zeros((*leading, width), dtype)
                if asked and (leaf is None or leaf.dtype.kind == "f")
                else None
                for leaf, width in zip(nest.leaves, widths, strict=True)
            ]

        inputs = [
            plan.allocate(width, dtype) if wanted else None
            for width, wanted in zip(signature.inputs.widths, self._wanted.inputs, strict=False)
        ]
        has_reset = any(leaf is not None for leaf in arguments.reset.leaves)
        static = per_sequence(
            arguments.static, signature.static.widths, (plan.batch,), "static" in wrt
        )
        state = per_sequence(
            arguments.state, signature.state.widths, arguments.state_shape, "state" in wrt
        )
        reset = per_sequence(
            arguments.reset,
            signature.state.widths,
            arguments.state_shape,
            "reset_state" in wrt and has_reset,
        )
        weights = [np.zeros(shape, dtype) for shape in self._gradient.shapes]
        inward = [None if each is None else plan.inward(each) for each in inputs]
        self._backward(
            plan, [*self._kept, *inward, *static, *state, *reset, *seeds, *weights], self._saved
        )

        outward = [None if each is None else plan.outward(each) for each in inputs]
        return Gradients(
            self._of_params(weights) if "params" in wrt else None,
            signature.inputs.tree.unflatten(outward) if "inputs" in wrt else None,
            _shaped_like(arguments.state, state) if "state" in wrt else None,
            _shaped_like(arguments.static, static) if "static" in wrt else None,
            _shaped_like(arguments.reset, reset) if "reset_state" in wrt and has_reset else None,
        )

    def _of_params(self, weights: list[Array]) -> Any:
        dtype = self._arguments.dtype
        found = self._gradient.of_operands(self._operands, weights, dtype)

        def gradient(position: int, transposed: bool) -> Array:
            array = (
                found[position] if position in found else np.zeros(self._shapes[position], dtype)
            )
            return array.T if transposed else array

        return self._params.tree.unflatten(each and gradient(*each) for each in self._params.leaves)


def _shaped_like(nest: Nest, gradients: list[Array | None]) -> Any:
    """The gradient of a row that was broadcast is the sum over the batch."""
    return nest.tree.unflatten(
        gradient.sum(axis=tuple(range(gradient.ndim - 1)))
        if gradient is not None and leaf is not None and leaf.ndim == 1
        else gradient
        for leaf, gradient in zip(nest.leaves, gradients, strict=True)
    )
