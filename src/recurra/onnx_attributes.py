"""The attributes of ONNX's RNN, GRU and LSTM, to and from the options of `recurra.equations`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recurra import activations, equations, layouts
from recurra.activations import Spelled
from recurra.arrays import real_number, switch, whole_number
from recurra.dialects import onnx
from recurra.errors import ArgumentError, ConversionError, DTypeError

Name: TypeAlias = str | bytes

# Our name for each activation, then ONNX Runtime's defaults for its alpha and beta, if it has any.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "Relu": ("relu", ()),
    "Tanh": ("tanh", ()),
    "Sigmoid": ("sigmoid", ()),
    "Affine": ("affine", (0.0, 0.0)),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "ThresholdedRelu": ("thresholded_relu", (0.0,)),
    "ScaledTanh": ("scaled_tanh", (0.0, 0.0)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "Elu": ("elu", (1.0,)),
    "Softsign": ("softsign", ()),
    "Softplus": ("softplus", ()),
}
_IN_LOWER_CASE = {name.lower(): each for name, each in _ACTIVATIONS.items()}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


class Kind(NamedTuple):
    layout: layouts.WeightLayout
    equations: Callable[..., equations.Values]
    activations: tuple[tuple[str, str], ...]  # Each option of the equations, with its default.
    flag: tuple[str, str] | None = None  # The attribute that it alone has, and that as an option.
    states: tuple[str, ...] = ("initial_h",)


_GATED = (("gate_activation", "sigmoid"), ("activation", "tanh"))
KINDS = {
    "RNN": Kind(onnx.RNN, equations.rnn, (("activation", "tanh"),)),
    "GRU": Kind(onnx.GRU, equations.gru, _GATED, ("linear_before_reset", "reset_after")),
    "LSTM": Kind(
        onnx.LSTM,
        equations.lstm,
        (*_GATED, ("cell_activation", "tanh")),
        ("input_forget", "coupled"),
        ("initial_h", "initial_c"),
    ),
}


class Attributes(NamedTuple):
    """Those of any of the three operators, checked and in one spelling."""

    operator: str
    activations: tuple[tuple[Spelled, ...], ...]  # For each direction.
    clip: float | None
    reverse: bool
    hidden_size: int | None
    batch_first: bool
    flag: bool

    @property
    def kind(self) -> Kind:
        return KINDS[self.operator]

    @property
    def sides(self) -> int:
        return len(self.activations)

    @property
    def direction(self) -> str:
        return "bidirectional" if self.sides == 2 else "reverse" if self.reverse else "forward"

    def options(self, side: int) -> dict[str, Any]:
        """The keywords of one direction's equations, which a built-in layer takes too."""
        names = (option for option, _ in self.kind.activations)
        options = {"gate_clip": self.clip, **dict(zip(names, self.activations[side], strict=True))}
        return options | ({self.kind.flag[1]: self.flag} if self.kind.flag else {})


def read(
    operator: str,
    flag: int = 0,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[Name] | None = None,
    clip: float | None = None,
    direction: Name = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> Attributes:
    kind = KINDS[operator]
    if (way := _name("direction", direction)) not in _DIRECTIONS:
        raise ArgumentError(f"direction is {direction!r}, expected one of {list(_DIRECTIONS)}.")
    names = _list("activations", activations, _name)
    limit = None if clip is None else real_number("clip", clip)
    if operator == "RNN":
        # The specification's default has two entries for any direction, so exporters write two.
        names = names[: _DIRECTIONS[way]] if len(names) == 2 else names
        limit = None if limit is not None and limit < 0 else limit
    elif limit is not None and limit <= 0:
        raise ArgumentError(f"clip is {limit}, expected a number above 0.")
    defaults = [name for _, name in kind.activations] * _DIRECTIONS[way]
    if len(names := names or defaults) != len(defaults):
        raise ArgumentError(
            f"activations is {names}, expected {len(defaults)} names for direction "
            f"{way!r}, such as {defaults}."
        )
    alphas = _list("activation_alpha", activation_alpha, real_number)
    spelled = _spelled(names, alphas, _list("activation_beta", activation_beta, real_number))
    count = len(kind.activations)
    return Attributes(
        operator,
        tuple(tuple(spelled[first : first + count]) for first in range(0, len(spelled), count)),
        limit,
        way == "reverse",
        None if hidden_size is None else whole_number("hidden_size", hidden_size),
        switch("layout", layout),
        kind.flag is not None and _flag(kind.flag[0], flag),
    )


def activation_attributes(operator: str, options: Mapping[str, Any], sides: int) -> dict[str, Any]:
    """The attributes that say what a built-in layer's activations are."""
    theirs = {ours: name for name, (ours, _) in _ACTIVATIONS.items()}
    lists: dict[str, list[Any]] = {"activations": [], "activation_alpha": [], "activation_beta": []}
    for option, _ in KINDS[operator].activations:
        given = options[option] or options["activation"]
        name, *numbers = activations.in_full(option, "affine" if given == "identity" else given)
        if name not in theirs:
            raise ConversionError(f"{option} is {given!r}, which ONNX's {operator} lacks.")
        for values, value in zip(lists.values(), (theirs[name], *numbers), strict=False):
            values.append(value)
    return {name: values * sides for name, values in lists.items() if values}


def _spelled(names: list[str], alphas: list[float], betas: list[float]) -> list[Spelled]:
    """Each activation takes the next alpha and the next beta, but only if it uses one."""
    queues, found = (iter(alphas), iter(betas)), list[Spelled]()
    for name in names:
        if name not in _IN_LOWER_CASE:
            raise ArgumentError(
                f"activations has {name!r}, expected any of {list(_IN_LOWER_CASE)}."
            )
        ours, defaults = _IN_LOWER_CASE[name]
        numbers = [next(queue, each) for queue, each in zip(queues, defaults, strict=False)]
        found.append((ours, *numbers) if numbers else ours)
    return found


def _list(name: str, values: Iterable[Any] | None, read: Callable[[str, Any], Any]) -> list[Any]:
    if values is None:
        return []
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise DTypeError(f"{name} is {values!r}, expected a list.")
    return [read(f"{name}[{i}]", value) for i, value in enumerate(values)]


def _name(name: str, value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str):
        raise DTypeError(f"{name} is {value!r}, expected a name.")
    return text.lower()


def _flag(name: str, value: object) -> bool:
    """Any integer but zero is true."""
    return bool(value) if isinstance(value, int | np.integer) else switch(name, value)
