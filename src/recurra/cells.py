"""The built-in cells, written in the public cell language.

Parameters have the names and shapes of torch.nn's cells: `weight_ih` is `[gates * hidden, input]`,
`weight_hh` is `[gates * hidden, hidden]`, and `bias_ih` and `bias_hh` are optional. Options are
keywords; fix them with `functools.partial`. An activation is a function or the name of one.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from recurra import language
from recurra.arrays import switch
from recurra.errors import ArgumentError, ShapeError
from recurra.language import split

__all__ = ["gru", "lstm", "rnn"]

Activation: TypeAlias = str | Callable[[Any], Any]
Params: TypeAlias = Mapping[str, Any]


def rnn(p: Params, x: Any, h: Any, *, activation: Activation = "tanh") -> tuple[Any, Any]:
    """Elman's cell."""
    _check_params("rnn", p, 1, h)
    h = _function("activation", activation)(_linear(p, "ih", x) + _linear(p, "hh", h))
    return h, h


def gru(
    p: Params,
    x: Any,
    h: Any,
    *,
    reset_after: bool = True,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
) -> tuple[Any, Any]:
    """The gated recurrent unit, with blocks in the order reset, update, candidate.

    With `reset_after` the reset gate scales the recurrent product, as in PyTorch and Keras 3.
    Without it, the gate scales the state that enters the product, as in the original paper.
    """
    _check_params("gru", p, 3, h)
    gate = _function("gate_activation", gate_activation)
    x_reset, x_update, x_candidate = split(_linear(p, "ih", x), 3)
    h_reset, h_update, h_candidate = split(_linear(p, "hh", h), 3)
    reset, update = gate(x_reset + h_reset), gate(x_update + h_update)
    recalled = (
        reset * h_candidate
        if switch("reset_after", reset_after)
        else split(_linear(p, "hh", reset * h), 3)[2]
    )
    candidate = _function("activation", activation)(x_candidate + recalled)
    h = update * h + (1 - update) * candidate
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
    peepholes = (
        ("peephole_i", "peephole_o") if coupled else ("peephole_i", "peephole_f", "peephole_o")
    )
    h, c = state
    _check_params("lstm", p, 3 if switch("coupled", coupled) else 4, c, "weight_hr", *peepholes)
    if projection_clip is not None and "weight_hr" not in p:
        raise ArgumentError("projection_clip was given, but the LSTM has no projection.")
    sums = _linear(p, "ih", x) + _linear(p, "hh", h)
    blocks = dict(zip("igo" if coupled else "ifgo", split(sums, 4 - coupled), strict=True))

    def gate(name: str, c: Any) -> Any:
        peephole = p.get(f"peephole_{name}")
        total = blocks[name] if peephole is None else blocks[name] + peephole * c
        return _function("gate_activation", gate_activation)(_bound("gate_clip", total, gate_clip))

    i = gate("i", c)
    f = 1 - i if coupled else gate("f", c)
    g = _function("activation", activation)(_bound("gate_clip", blocks["g"], gate_clip))
    c = _bound("cell_clip", f * c + i * g, cell_clip)
    h = gate("o", c) * _function("cell_activation", cell_activation or activation)(c)
    if "weight_hr" in p:
        h = _bound("projection_clip", h @ p["weight_hr"].T, projection_clip)
    return h, (h, c)


def _linear(p: Params, side: str, x: Any) -> Any:
    product, bias = x @ p[f"weight_{side}"].T, p.get(f"bias_{side}")
    return product if bias is None else product + bias


def _bound(name: str, x: Any, limit: float | None) -> Any:
    if limit is not None and not limit >= 0:
        raise ArgumentError(f"{name} is {limit}, expected None or a number of at least 0.")
    return x if limit is None else language.clip(x, -limit, limit)


def _function(name: str, activation: Activation) -> Callable[[Any], Any]:
    if callable(activation):
        return activation
    if activation not in language.ACTIVATIONS:
        choices = ", ".join(language.ACTIVATIONS)
        raise ArgumentError(f"{name} is {activation!r}, expected a function or one of: {choices}.")
    return language.ACTIVATIONS[activation]


def _check_params(cell: str, p: Params, gates: int, state: Any, *more: str) -> None:
    """A misspelt optional name would be left out in silence, and a size of one would broadcast."""
    required, optional = ("weight_ih", "weight_hh"), ("bias_ih", "bias_hh", *more)
    if not isinstance(p, Mapping) or not set(required) <= set(p) <= {*required, *optional}:
        given = f"has {', '.join(map(str, p))}" if isinstance(p, Mapping) else "is not a dict"
        raise ArgumentError(
            f"params {given}, but {cell} needs {' and '.join(required)}, "
            f"and may have {', '.join(optional)}."
        )
    hidden = state.shape[-1]
    for name, value in p.items():
        rows = hidden if name.startswith("peephole") else gates * hidden
        if name != "weight_hr" and value is not None and value.shape[:1] != (rows,):
            raise ShapeError(
                f"params[{name!r}] has shape {value.shape}, but {cell} with {hidden} units needs a "
                f"first axis of {rows}."
            )
