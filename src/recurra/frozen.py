"""A layer fixed for inference: its weights packed once, its kernels compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, Unpack, cast

import numpy as np

from recurra.arguments import OPTIONAL, Arguments, Options
from recurra.arrays import has_readable_rows
from recurra.backends import selection, threads
from recurra.backends.interface import Backend, Bound, Launch
from recurra.conventions import Conventions, unsupported
from recurra.nests import Nest
from recurra.network import Model, Network

_RECENT_SHAPES = 1024

Results = tuple[Any, Any]
Repeat = Callable[[Any, Any], Results | None]


class Frozen:
    """Made by a layer's `freeze`, and called like it. Any number of threads may share one."""

    __slots__ = ("_bound", "_conventions", "_description", "_models", "_repeats")

    def __init__(self, conventions: Conventions, models: Sequence[Model], description: str) -> None:
        self._conventions, self._description = conventions, description
        # Unpacked copies stay, for the other back ends. The models share their parameters.
        originals = {id(each): each for model in models for each in model.operands}
        copies = {key: np.array(each, self.dtype, order="C") for key, each in originals.items()}
        self._models = {
            model.network.signature: model._replace(
                operands=[copies[id(each)] for each in model.operands]
            )
            for model in models
        }
        self._bound: dict[tuple[Network, Backend], Bound] = {}
        self._repeats: dict[object, Repeat | None] = {}
        self._bind(self._models[models[0].network.signature])

    @property
    def dtype(self) -> np.dtype[Any]:
        """The float type that it computes in, and casts its arguments to."""
        return self._conventions.expected.dtype

    def initial_state(self, batch: int) -> Any:
        """A new, writable copy of the state that a call starts from by default."""
        return self._conventions.initial_state(batch)

    def __call__(self, inputs: Any, state: Any = None, **options: Unpack[Options]) -> Results:
        """(outputs, final state). The keywords are those of `recurra.scan`."""
        key = None
        unset = [name for name, value in options.items() if value is None]
        if type(inputs) is np.ndarray and len(unset) == len(options) and OPTIONAL.issuperset(unset):
            key = (inputs.shape, state is None, selection.chosen.get(), threads.chosen, False)
            if (repeat := self._repeats.get(key)) and (results := repeat(inputs, state)):
                return results
        return self._run(self._conventions.arguments(inputs, state, options, False), state, key)

    def step(
        self,
        frame: Any,
        state: Any = None,
        mask: Any = None,
        resets: Any = None,
        *,
        reset_state: Any = None,
        static: Any = None,
    ) -> Results:
        """Advance by one `[batch, width]` frame. `mask` and `resets` are `[batch]`.

        The state that is passed in is left as it was.
        """
        key = None
        if type(frame) is np.ndarray and mask is resets is reset_state is static is None:
            key = (frame.shape, state is None, selection.chosen.get(), threads.chosen, True)
            if (repeat := self._repeats.get(key)) and (results := repeat(frame, state)):
                return results
        options = Options(mask=mask, resets=resets, reset_state=reset_state, static=static)
        return self._run(self._conventions.arguments(frame, state, options, True), state, key)

    def _bind(self, model: Model) -> Bound:
        network, backend = model.network, selection.current()
        if (bound := self._bound.get((network, backend))) is None:
            weights = network.weights(model.operands, self.dtype)
            bound = self._bound[network, backend] = network.executable(backend, self.dtype).freeze(
                weights
            )
        return bound

    def _run(self, arguments: Arguments, state: Any, key: object) -> Results:
        if (model := self._models.get(arguments.signature)) is None:
            raise unsupported(arguments.signature, list(self._models))
        launch = self._bind(model)(arguments.plan)
        results = model.run(launch, arguments)
        if key:
            if len(self._repeats) >= _RECENT_SHAPES:
                self._repeats.clear()
            # Making a repeater costs more than a call's checks, so wait until a shape comes twice.
            again = key in self._repeats
            self._repeats[key] = (
                _repeat(launch, arguments, state is not None, results) if again else None
            )
        return results

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a frozen layer holds machine code. Pickle the layer, and freeze the copy.")

    def __repr__(self) -> str:
        return f"Frozen({self._description}, precision={self.dtype})"


def _repeat(
    launch: Launch, arguments: Arguments, has_state: bool, results: Results
) -> Repeat | None:
    """A function that makes this call again for arrays just like its own, and else gives None.

    There is none if the call's arrays had to be converted.
    """
    given = [*arguments.inputs.leaves, *(arguments.state.leaves if has_state else ())]
    dtype = arguments.dtype
    if not all(
        type(x) is np.ndarray and x.dtype is dtype and has_readable_rows(x, dtype) for x in given
    ):
        return None
    nest = Nest.of("results", results)
    made, tree = nest.leaves, nest.tree
    run = launch.repeater(given, arguments.arrays[len(given) :], made)
    if run is None:
        return None
    state_tree = arguments.signature.state.tree

    def flat_tuple(inputs: Any, state: Any) -> Any:
        arrays = run(inputs, *state) if type(state) is tuple else None
        return arrays and (arrays[0], arrays[1:])

    def nested(inputs: Any, state: Any) -> Any:
        try:
            arrays = run(inputs, *(state_tree.flatten_up_to(state) if has_state else ()))
        except ValueError:
            return None
        return arrays and tree.unflatten(arrays)

    # The two usual nests need none of optree's quarter of a microsecond.
    if has_state and tree.child(0).is_leaf():
        if state_tree.is_leaf():
            return cast(Repeat, run)
        if state_tree.type is tuple and state_tree.is_one_level():
            return flat_tuple
    return nested
