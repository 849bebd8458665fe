"""Run a model on flat lists of arrays, and give its results the user's nests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import optree

from recurra.arrays import Array
from recurra.backends import threads
from recurra.backends.interface import Routines
from recurra.hosted_pullback import HostedPullback
from recurra.nests import LEAF, leaves_up_to
from recurra.network import Model, Setting
from recurra.pullback import EVERYTHING, Derivative, Pullback
from recurra.ragged import Ragged
from recurra.sequences import EVERY_ROW, Request
from recurra.sharing import lazy

Results: TypeAlias = tuple[Any, Any]
# A runner, and the arguments of its `run` or `vjp`.
Attempt: TypeAlias = tuple["Runner", Request, Sequence[Any], Sequence[Any], Ragged | None]

_PAIR = optree.treespec_tuple([LEAF, LEAF])


class Runner:
    """`given` is always the leaves of the inputs, static values, state and reset state.

    If the back end `declines`, nothing needs to have been checked, and a call that does not fit
    gives None. So a layer or operator keeps its runners, and tries one before making any checks of
    its own. If the inputs came from a `ragged`, the outputs are Ragged too.
    """

    def __init__(self, model: Model, setting: Setting, frozen: Routines | None = None) -> None:
        self.model, self.setting, self._frozen = model, setting, frozen
        inputs, state, static = model.network.signature
        self._given = optree.treespec_tuple([inputs.tree, static.tree, state.tree, state.tree])
        self._results = optree.treespec_tuple([model.outputs, state.tree])
        self._no_state = state.tree.unflatten([None] * len(state.widths))
        self._first_reset = self._given.num_leaves - len(state.widths)
        self._derivatives: dict[object, Derivative] = {}

    @lazy
    def _routine(self) -> Any:
        return self.model.network.routine(self.setting, self._frozen)

    @lazy
    def plain(self) -> Callable[[Any, Any, Sequence[Any]], Results | None]:
        """`run` for the nests (inputs, state, weights) of a call with no keywords.

        A stream's step takes a few microseconds, so the two usual nests do without optree.
        """
        routine, (inputs, state, static) = self._routine, self.model.network.signature
        # A closure over self would leave the weights to the garbage collector.
        given, results, blank = self._given, self._results, self._no_state

        def lone(x: Any, h: Any, weights: Sequence[Any]) -> Any:
            return routine(threads.chosen, None, *EVERY_ROW, x, h, None, *weights)

        def pair(x: Any, state: Any, weights: Sequence[Any]) -> Any:
            if type(state) is not tuple or len(state) != 2:
                return general(x, state, weights)
            made = routine(threads.chosen, None, *EVERY_ROW, x, *state, None, None, *weights)
            return made and (made[0], made[1:])

        def general(x: Any, state: Any, weights: Sequence[Any]) -> Any:
            leaves = leaves_up_to(given, (x, None, state, blank))
            made = leaves and routine(threads.chosen, None, *EVERY_ROW, *leaves, *weights)
            return made and results.unflatten(made)

        if inputs.tree.is_leaf() and self.model.outputs.is_leaf() and not static.widths:
            return lone if state.tree.is_leaf() else pair if state.tree == _PAIR else general
        return general

    def flatten(self, inputs: Any, static: Any, state: Any, reset: Any) -> list[Any] | None:
        blank = self._no_state
        state, reset = blank if state is None else state, blank if reset is None else reset
        return leaves_up_to(self._given, (inputs, static, state, reset))

    def run(
        self,
        request: Request,
        given: Sequence[Any],
        weights: Sequence[Any],
        ragged: Ragged | None = None,
    ) -> Results | None:
        made = self._routine(threads.chosen, None, *request, *given, *weights)
        return None if made is None else self._nested(made, ragged)

    def _nested(self, made: Sequence[Array], ragged: Ragged | None) -> Any:
        if ragged is None:
            return self._results.unflatten(made)
        count = self.model.outputs.num_leaves
        return self._results.unflatten([*map(ragged.with_values, made[:count]), *made[count:]])

    def derivative(
        self, given: Sequence[Any], wrt: frozenset[str], floats: tuple[bool, ...]
    ) -> Derivative:
        resets = False
        for leaf in given[self._first_reset :]:
            resets |= leaf is not None
        if (found := self._derivatives.get(key := (wrt, floats, resets))) is None:
            found = self._derivatives[key] = Derivative(self.model, self.setting, *key)
        return found

    def vjp(
        self,
        request: Request,
        given: Sequence[Any],
        weights: Sequence[Any],
        ragged: Ragged | None = None,
        *,
        wrt: frozenset[str] = EVERYTHING,
        floats: tuple[bool, ...] = (),
        lasting: bool = True,
    ) -> tuple[Results, Pullback] | None:
        """`floats` says which of the given arrays can have a gradient, or is empty if all can.

        Unless it is to be `lasting`, the pullback reads the caller's arrays, and not copies.
        """
        derivative = self.derivative(given, wrt, floats)
        request = request.copy() if lasting else request
        if self.setting.host:
            results: Any = self.run(request, given, weights, ragged)
            return results, HostedPullback(derivative, request, given, ragged)
        made = derivative.gradient.forward(threads.chosen, None, *request, *given, *weights)
        if made is None:
            return None
        pullback = Pullback(derivative, request, given, weights, made[-1], ragged, lasting)
        return self._nested(made[:-1], ragged), pullback
