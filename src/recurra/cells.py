"""The built-in cells, written in the public cell language.

Parameters have the names and shapes of torch.nn's cells: `weight_ih` is `[gates * hidden, input]`,
`weight_hh` is `[gates * hidden, hidden]`, and `bias_ih` and `bias_hh` are optional. Options are
keywords; fix them with `functools.partial`. An activation is a function, the name of one, or a
tuple of a name and its numbers.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from recurra import equations, layouts
from recurra.activations import Activation
from recurra.arrays import switch
from recurra.errors import ArgumentError, ShapeError
from recurra.layouts import WeightLayout, Weights
from recurra.sizes import evaluate

__all__ = ["gru", "lstm", "rnn"]

Params: TypeAlias = Mapping[str, Any]


def rnn(
    p: Params, x: Any, h: Any, *, gate_clip: float | None = None, activation: Activation = "tanh"
) -> tuple[Any, Any]:
    """Elman's cell. `gate_clip` bounds the argument of each activation, here and in the others."""
    weights = _weights("rnn", layouts.TORCH_RNN, p, h)
    h = equations.rnn(weights, x, h, activation=activation, gate_clip=gate_clip)["h"]
    return h, h


def gru(
    p: Params,
    x: Any,
    h: Any,
    *,
    reset_after: bool = True,
    gate_clip: float | None = None,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
) -> tuple[Any, Any]:
    """The gated recurrent unit, with blocks in the order reset, update, candidate.

    With `reset_after` the reset gate scales the recurrent product, as in PyTorch and Keras 3.
    Without it, the gate scales the state that enters the product, as in the original paper.
    """
    h = equations.gru(
        _weights("gru", layouts.TORCH_GRU, p, h),
        x,
        h,
        reset_after=reset_after,
        activation=activation,
        gate_activation=gate_activation,
        gate_clip=gate_clip,
    )["h"]
    return h, h


def lstm(
    p: Params,
    x: Any,
    state: tuple[Any, Any],
    *,
    coupled: bool = False,
    gate_clip: float | None = None,
    cell_clip: float | None = None,
    projection_clip: float | None = None,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    cell_activation: Activation | None = None,
) -> tuple[Any, tuple[Any, Any]]:
    """Long short-term memory, with state `(h, c)` and blocks input, forget, candidate, output.

    If `p` has `peephole_i`, `peephole_f` or `peephole_o`, that gate also sees the cell state. If it
    has `weight_hr`, h is projected. A `coupled` cell forgets 1 - i and has no forget block. The
    clips bound each gate's argument, the cell state and the projection. `cell_activation` is
    applied to the cell state, and defaults to the candidate's `activation`.
    """
    h, c = state
    layout = layouts.TORCH_COUPLED_LSTM if switch("coupled", coupled) else layouts.TORCH_LSTM
    weights = _weights("lstm", layout, p, c)
    if projection_clip is not None and "weight_hr" not in p:
        raise ArgumentError("projection_clip was given, but the LSTM has no projection.")
    values = equations.lstm(
        weights,
        x,
        h,
        c,
        coupled=coupled,
        activation=activation,
        gate_activation=gate_activation,
        cell_activation=cell_activation or activation,
        gate_clip=gate_clip,
        cell_clip=cell_clip,
        projection_clip=projection_clip,
    )
    return values["h"], (values["h"], values["c"])


def _weights(cell: str, layout: WeightLayout, p: Params, state: Any) -> Weights:
    """A misspelt optional name would be left out in silence, and a size of one would broadcast."""
    required = layout.names()
    if not isinstance(p, Mapping) or not set(required) <= set(p) <= set(layout.arrays):
        given = f"has {', '.join(map(str, p))}" if isinstance(p, Mapping) else "is not a dict"
        optional = ", ".join(name for name in layout.arrays if name not in required)
        raise ArgumentError(
            f"params {given}, but {cell} needs {' and '.join(required)}, and may have {optional}."
        )
    sizes = {"hidden": state.shape[-1]}
    for name, value in p.items():
        if name == "weight_hr" or value is None:
            continue
        if value.shape[:1] != (rows := evaluate(layout.arrays[name].shape[:1], sizes)):
            raise ShapeError(
                f"params[{name!r}] has shape {value.shape}, but {cell} with {sizes['hidden']} "
                f"units needs a first axis of {rows[0]}."
            )
    return Weights(layout, p, sizes)
