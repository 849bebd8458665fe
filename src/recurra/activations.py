"""Activations as data: a name, or a tuple of a name and its numbers. A file can hold those."""

import inspect
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from recurra import language
from recurra.arrays import real_number
from recurra.errors import ArgumentError

Spelled: TypeAlias = str | tuple[str, *tuple[float, ...]]
Activation: TypeAlias = Spelled | Callable[[Any], Any]


def _affine(x: Any, slope: float = 1.0, offset: float = 0.0) -> Any:
    return slope * x + offset


def _scaled_tanh(x: Any, height: float = 1.0, slope: float = 1.0) -> Any:
    return height * language.tanh(slope * x)


def _thresholded_relu(x: Any, threshold: float = 1.0) -> Any:
    return language.where(x <= threshold, 0, x)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__.removeprefix("_"): each
    for each in (
        *(language.identity, language.sigmoid, language.tanh, language.relu, language.leaky_relu),
        *(language.elu, language.softplus, language.softsign, language.silu, language.gelu),
        *(language.hard_sigmoid, language.hard_tanh, language.log_sigmoid),
        *(_affine, _scaled_tanh, _thresholded_relu),
    )
}
_NAMES = {np.tanh: "tanh"} | {each: name for name, each in _FUNCTIONS.items()}
# The numbers that each takes after x, with their defaults.
_DEFAULTS = {
    name: {p.name: p.default for p in list(inspect.signature(each).parameters.values())[1:]}
    for name, each in _FUNCTIONS.items()
}


def function(argument: str, activation: Activation) -> Callable[[Any], Any]:
    if callable(activation):
        return activation
    # `scan` comes here for each gate on every call, and a bare name has no numbers to check.
    if isinstance(activation, str) and activation in _FUNCTIONS:
        return _FUNCTIONS[activation]
    name, *numbers = in_full(argument, activation)
    return partial(_FUNCTIONS[name], **dict(zip(_DEFAULTS[name], numbers, strict=True)))


def in_full(argument: str, activation: Spelled) -> tuple[Any, ...]:
    """The name, then every number that it takes."""
    name, *numbers = activation if isinstance(activation, tuple) and activation else [activation]
    if not isinstance(name, str) or name not in _FUNCTIONS:
        choices = ", ".join(_FUNCTIONS)
        raise ArgumentError(
            f"{argument} is {activation!r}, expected a function or one of: {choices}."
        )
    if len(numbers) > len(defaults := _DEFAULTS[name]):
        takes = " and ".join(defaults) or "no numbers"
        raise ArgumentError(f"{argument} is {activation!r}, but {name} takes {takes}.")
    given = [real_number(f"a number of {argument}", each) for each in numbers]
    return (name, *given, *list(defaults.values())[len(given) :])


def spelled(activation: Activation) -> Spelled | None:
    """None for a function that is the user's own."""
    if not callable(activation):
        return activation
    bare = activation.func if type(activation) is partial and not activation.args else activation
    name = next((name for each, name in _NAMES.items() if each is bare), None)
    if name is None or bare is activation:
        return name
    numbers = [*(_DEFAULTS[name] | getattr(activation, "keywords", {})).values()]
    if not all(isinstance(each, Real) for each in numbers):
        return None  # An array may be written to.
    spelling: Spelled = (name, *map(float, numbers))
    return spelling


def may_change(option: object) -> bool:
    """Whether an option is a user's own function, which may capture values that change."""
    return callable(option) and not isinstance(option, np.ufunc) and spelled(option) is None
