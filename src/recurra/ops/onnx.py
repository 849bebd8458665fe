"""ONNX's RNN, GRU and LSTM, as ONNX Runtime computes them and, where it cannot, as specified.

`RNN`, `GRU` and `LSTM` are the same operators as classes for `onnx.reference.ReferenceEvaluator`.
Only they need the onnx package.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from recurra import equations, language, layouts
from recurra.arrays import real_number, switch, whole_number
from recurra.errors import ArgumentError, DTypeError
from recurra.hosting import host_of
from recurra.ops.calls import Call, Recurrence, weight_shapes
from recurra.ops.contracts import Contract, Spec, integers
from recurra.ops.operators import Either, Operator, Pending, Tensor, remembered
from recurra.sequences import BATCH_MAJOR, TIME_MAJOR
from recurra.sizes import BATCH, HIDDEN, INPUT, STEPS, Size, Sizes

__all__ = ["LSTMResult", "Result", "gru", "lstm", "rnn"]

Name: TypeAlias = str | bytes
Lengths: TypeAlias = npt.ArrayLike | Spec
Outputs = TypeVar("Outputs")


class Result(NamedTuple):
    Y: Any
    Y_h: Any


class LSTMResult(NamedTuple):
    Y: Any
    Y_h: Any
    Y_c: Any


# Each function, then ONNX Runtime's defaults for as many of alpha and beta as it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (language.relu, ()),
    "tanh": (language.tanh, ()),
    "sigmoid": (language.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (0.0, 0.0)),
    "leakyrelu": (language.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: language.where(x <= alpha, 0, x), (0.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * language.tanh(beta * x), (0.0, 0.0)),
    "hardsigmoid": (language.hard_sigmoid, (0.2, 0.5)),
    "elu": (language.elu, (1.0,)),
    "softsign": (language.softsign, ()),
    "softplus": (language.softplus, ()),
}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_SIDES = Size.named("directions")
_NO_STEPS = np.zeros(1, np.int64)  # As lengths, for a batch of any size.


class _Kind(NamedTuple):
    layout: layouts.WeightLayout
    equations: Callable[..., equations.Values]
    activations: tuple[tuple[str, str], ...]  # Each option of the equations, with its default.
    states: tuple[str, ...] = ("initial_h",)


_GATED = (("gate_activation", "sigmoid"), ("activation", "tanh"))
_RNN = _Kind(layouts.ONNX_RNN, equations.rnn, (("activation", "tanh"),))
_GRU = _Kind(layouts.ONNX_GRU, equations.gru, _GATED)
_LSTM = _Kind(
    layouts.ONNX_LSTM,
    equations.lstm,
    (*_GATED, ("cell_activation", "tanh")),
    ("initial_h", "initial_c"),
)


class _Attributes(NamedTuple):
    """Those of all three operators, in one spelling."""

    alphas: tuple[float, ...]
    betas: tuple[float, ...]
    activations: tuple[str, ...] | None
    clip: float | None
    direction: str
    hidden_size: int | None
    batch_first: bool


@Operator
def rnn(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Lengths | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[Name] | None = None,
    clip: float | None = None,
    direction: Name = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> Pending[Result]:
    """`(Y, Y_h)` of ONNX's RNN. A negative clip is none, as in ONNX Runtime."""
    attributes = _attributes(
        activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    )
    if attributes.clip is not None and attributes.clip < 0:
        attributes = attributes._replace(clip=None)
    # The specification's default has two entries for any direction, so exporters write two.
    if attributes.activations and len(attributes.activations) == 2:
        used = attributes.activations[: _DIRECTIONS[attributes.direction]]
        attributes = attributes._replace(activations=used)
    values = {"R": R, "W": W, "X": X, "B": B, "initial_h": initial_h}
    return _pending(_recurrence(_RNN, attributes), attributes, values, sequence_lens, Result)


@Operator
def gru(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Lengths | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[Name] | None = None,
    clip: float | None = None,
    direction: Name = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Pending[Result]:
    """`(Y, Y_h)` of ONNX's GRU."""
    attributes = _attributes(
        activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    )
    recurrence = _recurrence(
        _GRU, attributes, reset_after=_flag("linear_before_reset", linear_before_reset)
    )
    values = {"R": R, "W": W, "X": X, "B": B, "initial_h": initial_h}
    return _pending(recurrence, attributes, values, sequence_lens, Result)


@Operator
def lstm(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Lengths | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    P: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[Name] | None = None,
    clip: float | None = None,
    direction: Name = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> Pending[LSTMResult]:
    """`(Y, Y_h, Y_c)` of ONNX's LSTM."""
    attributes = _attributes(
        activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    )
    recurrence = _recurrence(_LSTM, attributes, coupled=_flag("input_forget", input_forget))
    values = {"R": R, "W": W, "X": X, "B": B, "P": P}
    values |= {"initial_h": initial_h, "initial_c": initial_c}
    return _pending(recurrence, attributes, values, sequence_lens, LSTMResult)


@remembered
def _attributes(
    alphas: Sequence[float] | None,
    betas: Sequence[float] | None,
    activations: Sequence[Name] | None,
    clip: float | None,
    direction: Name,
    hidden_size: int | None,
    layout: int,
) -> _Attributes:
    if (way := _name("direction", direction)) not in _DIRECTIONS:
        raise ArgumentError(f"direction is {direction!r}, expected one of {list(_DIRECTIONS)}.")
    return _Attributes(
        _list("activation_alpha", alphas, real_number),
        _list("activation_beta", betas, real_number),
        _list("activations", activations, _name) or None,
        None if clip is None else real_number("clip", clip),
        way,
        None if hidden_size is None else whole_number("hidden_size", hidden_size),
        switch("layout", layout),
    )


def _list(name: str, values: Iterable[Any] | None, read: Callable[[str, Any], Any]) -> Any:
    if values is None:
        return ()
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise DTypeError(f"{name} is {values!r}, expected a list.")
    return tuple([read(f"{name}[{i}]", value) for i, value in enumerate(values)])


def _name(name: str, value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str):
        raise DTypeError(f"{name} is {value!r}, expected a name.")
    return text.lower()


def _flag(name: str, value: object) -> bool:
    """Any integer but zero is true."""
    return bool(value) if isinstance(value, int | np.integer) else switch(name, value)


def _functions(kind: _Kind, attributes: _Attributes) -> list[Callable[[Any], Any]]:
    """Each activation takes the next alpha and the next beta, but only if it uses one."""
    defaults = [name for _, name in kind.activations] * _DIRECTIONS[attributes.direction]
    names = attributes.activations or defaults
    if len(names) != len(defaults):
        raise ArgumentError(
            f"activations is {list(names)}, expected {len(defaults)} names for direction "
            f"{attributes.direction!r}, such as {defaults}."
        )
    queues = (iter(attributes.alphas), iter(attributes.betas))

    def bind(name: str) -> Callable[[Any], Any]:
        if name not in _ACTIVATIONS:
            raise ArgumentError(f"activations has {name!r}, expected any of {list(_ACTIVATIONS)}.")
        function, defaults = _ACTIVATIONS[name]
        numbers = [next(queue, each) for queue, each in zip(queues, defaults, strict=False)]
        return lambda x: function(x, *numbers)

    return list(map(bind, names))


def _state_shape(attributes: _Attributes) -> Sizes:
    return (BATCH, _SIDES, HIDDEN) if attributes.batch_first else (_SIDES, BATCH, HIDDEN)


@lru_cache(maxsize=256)
def _recurrence(kind: _Kind, attributes: _Attributes, **options: bool) -> Recurrence:
    if kind is not _RNN and attributes.clip is not None and attributes.clip <= 0:
        raise ArgumentError(f"clip is {attributes.clip}, expected a number above 0.")
    sides, functions = _DIRECTIONS[attributes.direction], iter(_functions(kind, attributes))
    steps = [
        partial(
            kind.equations,
            gate_clip=attributes.clip,
            **{option: next(functions) for option, _ in kind.activations},
            **options,
        )
        for _ in range(sides)
    ]
    shapes = {
        "X": (BATCH, STEPS, INPUT) if attributes.batch_first else (STEPS, BATCH, INPUT),
        "sequence_lens": (BATCH,),
        **dict.fromkeys(kind.states, _state_shape(attributes)),
        **{name: (_SIDES, *shape) for name, shape in weight_shapes(kind.layout).items()},
    }
    known = {"directions": (sides, f"direction={attributes.direction!r}")}
    if attributes.hidden_size is not None:
        known["hidden"] = (attributes.hidden_size, "hidden_size")
    contract = Contract(shapes, optional=shapes.keys() - {"X", "W", "R"}, known=known)
    axes = BATCH_MAJOR if attributes.batch_first else TIME_MAJOR
    return Recurrence(
        contract,
        kind.layout,
        tuple(steps),
        "X",
        kind.states,
        axes,
        rows="sequence_lens",
        stacked=True,
    )


def _pending(
    recurrence: Recurrence,
    attributes: _Attributes,
    values: dict[str, Any],
    sequence_lens: Lengths | None,
    make: Callable[..., Outputs],
) -> Pending[Outputs]:
    lengths = None if sequence_lens is None else integers("sequence_lens", sequence_lens)
    values["sequence_lens"], batch_first = lengths, attributes.batch_first
    call = Call(recurrence, values, reverse=attributes.direction == "reverse")

    def infer() -> Outputs:
        leading = (BATCH, STEPS, _SIDES) if batch_first else (STEPS, _SIDES, BATCH)
        final = [call.checked.spec(*_state_shape(attributes))] * len(recurrence.states)
        return make(call.checked.spec(*leading, HIDDEN), *final)

    def run() -> Outputs:
        outputs, final = call.run()
        sides, _, hidden = final[0].shape
        functions: Any = np if type(outputs) is np.ndarray else host_of(outputs)
        # An empty sequence ends in zeros, whatever its initial state.
        taken = _NO_STEPS if 0 in outputs.shape else lengths
        if taken is not None and (
            type(taken) is not np.ndarray or np.count_nonzero(taken) < len(taken)
        ):
            empty = (taken == 0)[:, None]
            final = [functions.where(empty, 0, each) for each in final]
        outputs = outputs.reshape(*outputs.shape[:2], sides, hidden)
        if batch_first:
            return make(outputs, *[functions.ascontiguousarray(x.swapaxes(0, 1)) for x in final])
        return make(outputs.swapaxes(1, 2), *final)

    return Either(infer=infer, run=run)


def __getattr__(name: str) -> Any:
    if name not in ("RNN", "GRU", "LSTM"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("recurra.ops.onnx_nodes"), name)
