"""The equations of the RNN, the GRU and the LSTM, for weights in any layout.

Every built-in cell and every dialect's operator is one of these three with some options. Each
returns its values by name: the gates of `recurra.layouts`, and the new state.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from recurra import language
from recurra.activations import Activation, function
from recurra.arrays import switch
from recurra.errors import ArgumentError
from recurra.layouts import Weights

Values: TypeAlias = dict[str, Any]


def rnn(
    weights: Weights,
    x: Any,
    h: Any,
    *,
    activation: Activation = "tanh",
    gate_clip: float | None = None,
) -> Values:
    total = (weights.linear("input", x) + weights.linear("recurrent", h)).split()["h"]
    return {"h": _bounded("activation", activation, gate_clip)(total)}


def gru(
    weights: Weights,
    x: Any,
    h: Any,
    *,
    reset_after: bool,
    update_keeps: bool = True,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    gate_clip: float | None = None,
) -> Values:
    """If `update_keeps`, u is the old state's share of the new one; otherwise the candidate's."""
    gate = _bounded("gate_activation", gate_activation, gate_clip)
    given, recalled = weights.linear("input", x).split(), weights.linear("recurrent", h).split()
    r, u = gate(given["r"] + recalled["r"]), gate(given["u"] + recalled["u"])
    if switch("reset_after", reset_after):
        reset = r * recalled["c"]
    else:
        reset = weights.linear("recurrent", r * h).split()["c"]
    c = _bounded("activation", activation, gate_clip)(given["c"] + reset)
    return {
        "r": r,
        "u": u,
        "c": c,
        "h": u * h + (1 - u) * c if update_keeps else u * c + (1 - u) * h,
    }


def lstm(
    weights: Weights,
    x: Any,
    h: Any,
    c: Any,
    *,
    coupled: bool = False,
    forget_bias: float = 0,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    cell_activation: Activation = "tanh",
    gate_clip: float | None = None,
    cell_clip: float | None = None,
    projection_clip: float | None = None,
) -> Values:
    """Peepholes and a projection apply if the weights have them."""
    sums = (weights.linear("input", x) + weights.linear("recurrent", h)).split()
    peepholes, projection = weights["peephole"].split(), weights["projection"].split()
    if forget_bias:
        sums["f"] = sums["f"] + forget_bias

    def gate(name: str, c: Any) -> Any:
        total = sums[name] + peepholes[name] * c if name in peepholes else sums[name]
        return _bounded("gate_activation", gate_activation, gate_clip)(total)

    i = gate("i", c)
    f = 1 - i if coupled else gate("f", c)
    g = _bounded("activation", activation, gate_clip)(sums["g"])
    c = _bound("cell_clip", f * c + i * g, cell_clip)
    o, activated = gate("o", c), function("cell_activation", cell_activation)(c)
    h = o * activated
    if projection:
        h = _bound("projection_clip", h @ projection["h"], projection_clip)
    return {"i": i, "f": f, "g": g, "o": o, "c": c, "activated c": activated, "h": h}


def _bounded(name: str, activation: Activation, limit: float | None) -> Callable[[Any], Any]:
    return lambda x: function(name, activation)(_bound("gate_clip", x, limit))


def _bound(name: str, x: Any, limit: float | None) -> Any:
    if limit is not None and not (hasattr(limit, "__float__") and limit >= 0):
        raise ArgumentError(f"{name} is {limit!r}, expected None or a number of at least 0.")
    return x if limit is None else language.clip(x, -float(limit), limit)
