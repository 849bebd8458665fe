"""Paddle's gru, gru_unit and lstm, and their gradients. Their inputs are already projected."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from recurra import activations, equations, language, layouts
from recurra.arrays import switch
from recurra.contracts import Contract
from recurra.dialects import paddle
from recurra.equations import Values
from recurra.errors import ArgumentError
from recurra.language import concatenate
from recurra.ops.calls import Call, Recurrence, hidden_only, weight_shapes
from recurra.ops.lod import BatchOutputs, LoD, Schedule, one_level, sequence_to_batch
from recurra.ops.operators import Either, Operator, Pending, Tensor, remembered
from recurra.pytrees import declare_container
from recurra.sequences import FRAME, RAGGED, Axes
from recurra.sizes import BATCH, HIDDEN, Size

__all__ = [
    "GRUGradients",
    "GRUResult",
    "GRUUnitGradients",
    "GRUUnitResult",
    "LSTMGradients",
    "LSTMResult",
    "Schedule",
    "gru",
    "gru_grad",
    "gru_unit",
    "gru_unit_grad",
    "lstm",
    "lstm_grad",
    "sequence_to_batch",
]

Activation: TypeAlias = str | int
Outputs: TypeAlias = Callable[[Values, Any], Any]
Result = TypeVar("Result")

_ROWS = Size.named("rows")
# In the order of Paddle's integers.
_ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")


@dataclass(eq=False)
class GRUResult:
    """`hidden` is in the order of the input, and the rest in that of `sequence_to_batch`."""

    hidden: Any
    _batched: BatchOutputs = field(repr=False)

    @property
    def batch_gate(self) -> Any:
        return self._batched[0]

    @property
    def batch_reset_hidden_prev(self) -> Any:
        return self._batched[1]

    @property
    def batch_hidden(self) -> Any:
        return self._batched[2]


@dataclass(eq=False)
class LSTMResult:
    """`hidden` and `cell` are in the order of the input, and the rest in batch order."""

    hidden: Any
    cell: Any
    _batched: BatchOutputs = field(repr=False)

    @property
    def batch_gate(self) -> Any:
        return self._batched[0]

    def __iter__(self) -> Iterator[Any]:
        """It unpacks as the result of Paddle's dynamic_lstm does."""
        return iter((self.hidden, self.cell))

    @property
    def batch_cell_pre_act(self) -> Any:
        """The cell state after its activation, whatever Paddle's name says."""
        return self._batched[1]


declare_container(
    GRUResult, lambda x: ((x.hidden, x._batched), None), lambda _, parts: GRUResult(*parts)
)
declare_container(
    LSTMResult, lambda x: ((*x, x._batched), None), lambda _, parts: LSTMResult(*parts)
)


class GRUUnitResult(NamedTuple):
    gate: Any
    reset_hidden_prev: Any
    hidden: Any


class GRUGradients(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    h0: Any


class GRUUnitGradients(NamedTuple):
    input: Any
    hidden_prev: Any
    weight: Any
    bias: Any


class LSTMGradients(NamedTuple):
    input: Any
    weight: Any
    bias: Any
    h0: Any
    c0: Any


@Operator
def gru(
    input: Tensor,
    lod: LoD,
    weight: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
    is_test: bool = False,
) -> Pending[GRUResult]:
    """A GRU over sequences laid end to end, with blocks in the order update, reset, candidate.

    `input` is `[rows, 3*hidden]` and `lod` its offsets. `weight` is `[hidden, 3*hidden]`, but holds
    a `[hidden, 2*hidden]` matrix and then a `[hidden, hidden]` one. `bias` is `[1, 3*hidden]` and
    `h0` is `[batch, hidden]`. With `is_test`, only `hidden` is computed.
    """
    outputs = _gru_hidden if switch("is_test", is_test) else _gru_outputs
    recurrence = _gru(RAGGED, outputs, activation, gate_activation, origin_mode)
    values = {"lod": one_level(lod), "weight": weight, "input": input, "bias": bias, "h0": h0}
    return _results(recurrence, values, is_reverse, GRUResult, 1, () if is_test else (3, 1, 1))


@Operator
def gru_grad(
    input: Tensor,
    lod: LoD,
    weight: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    hidden_grad: Tensor,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Pending[GRUGradients]:
    """The gradients of `gru`'s arguments from that of `hidden`; None for any that was left out."""
    recurrence = _gru(RAGGED, hidden_only, activation, gate_activation, origin_mode)
    values = {"lod": one_level(lod), "weight": weight, "input": input, "bias": bias, "h0": h0}
    call = Call(recurrence, values | {"hidden_grad": hidden_grad}, switch("is_reverse", is_reverse))
    return call.gradients("hidden_grad", GRUGradients, *GRUGradients._fields)


@Operator
def gru_unit(
    input: Tensor,
    hidden_prev: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    origin_mode: bool = False,
) -> Pending[GRUUnitResult]:
    """One step of `gru` for `[batch, 3*hidden]` inputs, with a sigmoid that is not clamped."""
    recurrence = _gru(FRAME, _gru_gates, activation, gate_activation, origin_mode)
    values = {"hidden_prev": hidden_prev, "input": input, "weight": weight, "bias": bias}
    call = Call(recurrence, values)

    def run() -> GRUUnitResult:
        gates, state = call.run()
        return GRUUnitResult(*gates, *state)

    def infer() -> GRUUnitResult:
        return GRUUnitResult(*(call.checked.spec(BATCH, blocks * HIDDEN) for blocks in (3, 1, 1)))

    return Either(infer=infer, run=run)


@Operator
def gru_unit_grad(
    input: Tensor,
    hidden_prev: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    hidden_grad: Tensor,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    origin_mode: bool = False,
) -> Pending[GRUUnitGradients]:
    """The gradients of `gru_unit`'s arguments from that of `hidden`."""
    recurrence = _gru(FRAME, hidden_only, activation, gate_activation, origin_mode)
    values = {"hidden_prev": hidden_prev, "input": input, "weight": weight, "bias": bias}
    call = Call(recurrence, values | {"hidden_grad": hidden_grad})
    return call.gradients("hidden_grad", GRUUnitGradients, *GRUUnitGradients._fields)


@Operator
def lstm(
    input: Tensor,
    lod: LoD,
    weight: Tensor,
    bias: Tensor,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: Activation = "sigmoid",
    cell_activation: Activation = "tanh",
    candidate_activation: Activation = "tanh",
    is_test: bool = False,
) -> Pending[LSTMResult]:
    """An LSTM over sequences laid end to end, with blocks candidate, input, forget, output.

    `input` is `[rows, 4*hidden]` and `weight` is `[hidden, 4*hidden]`. `bias` is `[1, 7*hidden]`,
    ending in the input, forget and output peepholes, or `[1, 4*hidden]` without `use_peepholes`.
    With `is_test`, only `hidden` and `cell` are computed.
    """
    recurrence = _lstm(
        _lstm_states if switch("is_test", is_test) else _lstm_outputs,
        use_peepholes,
        gate_activation,
        cell_activation,
        candidate_activation,
    )
    values = _lstm_values(input, lod, weight, bias, h0, c0)
    return _results(recurrence, values, is_reverse, LSTMResult, 2, () if is_test else (4, 1))


@Operator
def lstm_grad(
    input: Tensor,
    lod: LoD,
    weight: Tensor,
    bias: Tensor,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    hidden_grad: Tensor,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: Activation = "sigmoid",
    cell_activation: Activation = "tanh",
    candidate_activation: Activation = "tanh",
) -> Pending[LSTMGradients]:
    """The gradients of `lstm`'s arguments from that of `hidden`; None for any that was left out."""
    recurrence = _lstm(
        hidden_only,
        use_peepholes,
        gate_activation,
        cell_activation,
        candidate_activation,
    )
    values = _lstm_values(input, lod, weight, bias, h0, c0) | {"hidden_grad": hidden_grad}
    call = Call(recurrence, values, switch("is_reverse", is_reverse))
    return call.gradients("hidden_grad", LSTMGradients, *LSTMGradients._fields)


def _activation(name: str, value: object, axes: Axes) -> activations.Activation:
    """The sequence operators clamp the sigmoid's argument."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= value < 4:
        value = _ACTIVATIONS[value]
    if isinstance(value, str) and (value or "identity") in _ACTIVATIONS:
        return _clamped_sigmoid if value == "sigmoid" and axes is RAGGED else value or "identity"
    choices = ", ".join(f"{each!r} ({number})" for number, each in enumerate(_ACTIVATIONS))
    raise ArgumentError(f"{name} is {value!r}, expected one of {choices}.")


def _lstm_values(input: Any, lod: LoD, weight: Any, bias: Any, h0: Any, c0: Any) -> dict[str, Any]:
    if h0 is not None and c0 is None:
        raise ArgumentError("h0 was given without c0, which Paddle's lstm refuses. Pass zeros.")
    return {
        "lod": one_level(lod),
        "weight": weight,
        "input": input,
        "bias": bias,
        "h0": h0,
        "c0": c0,
    }


def _clamped_sigmoid(x: Any) -> Any:
    """The derivative takes no notice of the clamp."""
    return language.sigmoid(language.straight_through(language.clip(x, -40, 13), x))


def _gru_gates(values: Values, previous: Any) -> tuple[Any, Any]:
    return concatenate([values[gate] for gate in "urc"]), values["r"] * previous


def _gru_hidden(values: Values, previous: Any) -> tuple[Any, ...]:
    return (values["h"],)


def _gru_outputs(values: Values, previous: Any) -> tuple[Any, ...]:
    """h comes twice, since the caller may change `hidden` before reading `batch_hidden`."""
    return values["h"], *_gru_gates(values, previous), values["h"]


def _lstm_states(values: Values, previous: Any) -> tuple[Any, ...]:
    return values["h"], values["c"]


def _lstm_outputs(values: Values, previous: Any) -> tuple[Any, ...]:
    gates = concatenate([values[gate] for gate in "gifo"])
    return values["h"], values["c"], gates, values["activated c"]


def _contract(layout: layouts.WeightLayout, rows: Size, *states: str, **hints: str) -> Contract:
    shapes = {
        "input": (rows, len(layout.projected) * HIDDEN),
        "hidden_grad": (rows, HIDDEN),
        "lod": (BATCH + 1,),
        **dict.fromkeys(states, (BATCH, HIDDEN)),
        **weight_shapes(layout),
    }
    return Contract(shapes, optional={*layout.arrays, "h0", "c0"} - {*layout.names()}, hints=hints)


@remembered
def _gru(
    axes: Axes, outputs: Outputs, candidate: object, gate: object, origin_mode: object
) -> Recurrence:
    step = partial(
        equations.gru,
        reset_after=False,
        update_keeps=switch("origin_mode", origin_mode),
        activation=_activation("activation", candidate, axes),
        gate_activation=_activation("gate_activation", gate, axes),
    )
    layout, ragged = paddle.GRU, axes is RAGGED
    rows, state = (_ROWS, "h0") if ragged else (BATCH, "hidden_prev")
    contract, offsets = _contract(layout, rows, state), "lod" if ragged else None
    return Recurrence(contract, layout, (step,), "input", (state,), axes, outputs, offsets)


@remembered
def _lstm(
    outputs: Outputs, use_peepholes: object, gate: object, cell: object, candidate: object
) -> Recurrence:
    step = partial(
        equations.lstm,
        gate_activation=_activation("gate_activation", gate, RAGGED),
        cell_activation=_activation("cell_activation", cell, RAGGED),
        activation=_activation("candidate_activation", candidate, RAGGED),
    )
    peepholes, states = switch("use_peepholes", use_peepholes), ("h0", "c0")
    layout = paddle.PEEPHOLE_LSTM if peepholes else paddle.LSTM
    contract = _contract(layout, _ROWS, *states, bias=f"Note that use_peepholes is {peepholes}.")
    return Recurrence(contract, layout, (step,), "input", states, RAGGED, outputs, rows="lod")


def _results(
    recurrence: Recurrence,
    values: dict[str, Any],
    is_reverse: bool,
    make: Callable[..., Result],
    public: int,
    kept: tuple[int, ...],
) -> Pending[Result]:
    """The first `public` outputs are one block wide. `kept` has the blocks of each of the rest."""
    call = Call(recurrence, values, switch("is_reverse", is_reverse))

    def of(outputs: Any) -> Result:
        return make(*outputs[:public], BatchOutputs(outputs[public:], values["lod"], is_reverse))

    return Either(
        infer=lambda: of([call.checked.spec(_ROWS, n * HIDDEN) for n in (1,) * public + kept]),
        run=lambda: of(call.run()[0]),
    )
