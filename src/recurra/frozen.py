"""A layer fixed for inference: its weights packed once, its kernels compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from recurra.arguments import Arguments, Options
from recurra.arrays import Shape
from recurra.backends import selection
from recurra.backends.interface import Bound
from recurra.compiler.trace import Signature
from recurra.conventions import Conventions, unsupported
from recurra.network import Network
from recurra.pullback import Model

_RECENT_BATCHES = 1024


class Frozen:
    """Made by a layer's `freeze`, and called like it. Any number of threads may share one."""

    __slots__ = ("_bound", "_conventions", "_description", "_networks", "_quick", "_weights")

    def __init__(self, conventions: Conventions, models: Sequence[Model], description: str) -> None:
        self._conventions, self._description = conventions, description
        self._networks = {model.network.signature: model.network for model in models}
        # Unpacked copies, for the other back ends. Models of one layer hold the same parameters.
        copies: dict[int, Any] = {}
        self._weights = {
            network: network.weights(
                [copies.setdefault(id(each), np.array(each, self.dtype)) for each in operands],
                self.dtype,
            )
            for network, operands, _ in models
        }
        self._bound: dict[tuple[Network, str], Bound] = {}
        self._quick: dict[tuple[str, Shape], _QuickStep] = {}
        self._bind(models[0].network)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The float type that it computes in, and casts its arguments to."""
        return self._conventions.expected.dtype

    def initial_state(self, batch: int) -> Any:
        """A new, writable copy of the state that a call starts from by default."""
        return self._conventions.initial_state(batch)

    def _network(self, signature: Signature) -> Network:
        if (network := self._networks.get(signature)) is None:
            raise unsupported(signature, list(self._networks))
        return network

    def _bind(self, network: Network) -> Bound:
        key = (network, selection.chosen.get())
        if key not in self._bound:
            backend = selection.current()
            executable = network.executable(network.program(backend), backend, self.dtype, None)
            self._bound[key] = executable.own(self._weights[network])
        return self._bound[key]

    def __call__(
        self, inputs: Any, state: Any = None, **options: Unpack[Options]
    ) -> tuple[Any, Any]:
        """(outputs, final state). The keywords are those of `recurra.scan`."""
        arguments = self._conventions.arguments(inputs, state, options, single=False)
        network = self._network(arguments.signature)
        return network.run(self._bind(network), arguments)

    def step(
        self,
        frame: Any,
        state: Any = None,
        mask: Any = None,
        resets: Any = None,
        *,
        reset_state: Any = None,
        static: Any = None,
    ) -> tuple[Any, Any]:
        """Advance by one `[batch, width]` frame. `mask` and `resets` are `[batch]`.

        The state that is passed in is left as it was.
        """
        plain = type(frame) is np.ndarray and mask is resets is reset_state is static is None
        key = (selection.chosen.get(), frame.shape if plain else ())
        if plain and (quick := self._quick.get(key)) and (results := quick(frame, state)):
            return results
        options = Options(mask=mask, resets=resets, reset_state=reset_state, static=static)
        arguments = self._conventions.arguments(frame, state, options, single=True)
        network = self._network(arguments.signature)
        bound = self._bind(network)
        if plain and key not in self._quick:
            if len(self._quick) > _RECENT_BATCHES:
                self._quick.clear()
            self._quick[key] = _quick_step(network, bound, arguments)
        return network.run(bound, arguments)

    def __repr__(self) -> str:
        return f"Frozen({self._description}, precision={self.dtype})"


_QuickStep = Callable[[Any, Any], tuple[Any, Any] | None]


def _quick_step(network: Network, bound: Bound, arguments: Arguments) -> _QuickStep:
    """Repeat a call that passed the checks, for arrays that need no conversion; else give None.

    The general checks take longer than a small layer's step does.
    """
    plan, dtype, (tree, widths) = arguments.plan, arguments.dtype, arguments.signature.state
    state_shapes = [(*arguments.state_shape, width) for width in widths]
    given_shapes = [arguments.inputs.leaves[0].shape, *state_shapes]
    result_shapes = [*((plan.batch, width) for width in network.output_widths), *state_shapes]
    no_resets, outputs = [None] * len(widths), len(network.output_widths)
    flatten, nest_state, nest_outputs = (
        tree.flatten_up_to,
        tree.unflatten,
        network.output_tree.unflatten,
    )
    ndarray, empty = np.ndarray, np.empty

    def step(frame: Any, state: Any) -> tuple[Any, Any] | None:
        try:
            given = [frame, *flatten(state)]
        except ValueError:
            return None
        for array, shape in zip(given, given_shapes):
            if type(array) is not ndarray or array.shape != shape or array.dtype is not dtype:
                return None
            if not (flags := array.flags).c_contiguous or not flags.aligned:
                return None
        results = [empty(shape, dtype) for shape in result_shapes]
        bound(plan, given + no_resets + results, None)
        return nest_outputs(results[:outputs]), nest_state(results[outputs:])

    return step
