"""A layer fixed for inference: its weights packed once, its kernels compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, Unpack

import numpy as np
import optree

from recurra.arguments import OPTIONAL, Arguments, Options
from recurra.arrays import has_readable_rows
from recurra.backends import selection
from recurra.backends.cpu import threads
from recurra.backends.interface import Backend, Bound, Launch
from recurra.conventions import Conventions, unsupported
from recurra.network import Model, Network
from recurra.sequences import BATCH_MAJOR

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
        copies = {key: np.array(each, self.dtype) for key, each in originals.items()}
        self._models = {
            model.network.signature: model._replace(
                operands=[copies[id(each)] for each in model.operands]
            )
            for model in models
        }
        self._bound: dict[tuple[Network, Backend], Bound] = {}
        self._repeats: dict[object, Repeat] = {}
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
        if key and (repeat := _repeat(model.network, launch, arguments, state is not None)):
            if len(self._repeats) >= _RECENT_SHAPES:
                self._repeats.clear()
            self._repeats[key] = repeat
        return model.network.run(launch, arguments)

    def __repr__(self) -> str:
        return f"Frozen({self._description}, precision={self.dtype})"


_fingerprint = attrgetter("__class__", "shape", "strides", "dtype", "flags.aligned")


def _repeat(
    network: Network, launch: Launch, arguments: Arguments, has_state: bool
) -> Repeat | None:
    """Repeat a checked call for arrays just like its own, or give None for any others.

    The full checks take longer than a small layer's step. There is nothing to repeat if the call's
    arrays had to be converted.
    """
    plan, dtype, (state_tree, widths) = arguments.plan, arguments.dtype, arguments.signature.state
    leaves = [*arguments.inputs.leaves, *(arguments.state.leaves if has_state else ())]
    if not all(type(leaf) is np.ndarray and has_readable_rows(leaf, dtype) for leaf in leaves):
        return None
    expected, others = list(map(_fingerprint, leaves)), arguments.arrays[len(leaves) :]
    shapes = [(*plan.shape, width) for width in network.output_widths]
    count, turned = len(shapes), plan.axes is BATCH_MAJOR
    shapes += [(*arguments.state_shape, width) for width in widths]
    dtypes, empty, flatten = [dtype] * len(shapes), np.empty, state_tree.flatten_up_to
    nest_outputs, nest_state = map(_unflattener, (network.output_tree, state_tree))

    def repeat(inputs: Any, state: Any) -> Results | None:
        try:
            given: list[Any] = [inputs, *flatten(state)] if has_state else [inputs]
            if list(map(_fingerprint, given)) != expected:
                return None
        except (ValueError, AttributeError):
            return None
        results = list(map(empty, shapes, dtypes))
        outputs, final = results[:count], results[count:]
        if turned:
            given[0], results = plan.inward(inputs), [*map(plan.inward, outputs), *final]
        launch(given + others + results)
        return nest_outputs(outputs), nest_state(final)

    return repeat


def _unflattener(tree: optree.PyTreeSpec) -> Callable[[list[Any]], Any]:
    if tree.is_leaf():
        return itemgetter(0)
    return tuple if tree.type is tuple and tree.is_one_level() else tree.unflatten
