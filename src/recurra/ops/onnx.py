"""ONNX's RNN, GRU and LSTM, as ONNX Runtime computes them and, where it cannot, as specified.

`RNN`, `GRU` and `LSTM` are the same operators as classes for `onnx.reference.ReferenceEvaluator`.
Only they need the onnx package.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from recurra import onnx_attributes
from recurra.contracts import Contract, Spec, integers
from recurra.hosting import host_of
from recurra.onnx_attributes import Attributes, Name
from recurra.ops.calls import Call, Recurrence, weight_shapes
from recurra.ops.operators import Either, Operator, Pending, Tensor, remembered
from recurra.sequences import BATCH_MAJOR, TIME_MAJOR
from recurra.sizes import BATCH, HIDDEN, INPUT, STEPS, Size, Sizes

__all__ = ["LSTMResult", "Result", "gru", "lstm", "rnn"]

Lengths: TypeAlias = npt.ArrayLike | Spec
Outputs = TypeVar("Outputs")


class Result(NamedTuple):
    Y: Any
    Y_h: Any


class LSTMResult(NamedTuple):
    Y: Any
    Y_h: Any
    Y_c: Any


_SIDES = Size.named("directions")
_NO_STEPS = np.zeros(1, np.int64)  # As lengths, for a batch of any size.
_attributes = remembered(onnx_attributes.read)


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
    shared = (activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    attributes = _attributes("RNN", 0, *shared)
    values = {"R": R, "W": W, "X": X, "B": B, "initial_h": initial_h}
    return _pending(attributes, values, sequence_lens, Result)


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
    shared = (activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    attributes = _attributes("GRU", linear_before_reset, *shared)
    values = {"R": R, "W": W, "X": X, "B": B, "initial_h": initial_h}
    return _pending(attributes, values, sequence_lens, Result)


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
    shared = (activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout)
    attributes = _attributes("LSTM", input_forget, *shared)
    values = {"R": R, "W": W, "X": X, "B": B, "P": P}
    values |= {"initial_h": initial_h, "initial_c": initial_c}
    return _pending(attributes, values, sequence_lens, LSTMResult)


def _state_shape(attributes: Attributes) -> Sizes:
    return (BATCH, _SIDES, HIDDEN) if attributes.batch_first else (_SIDES, BATCH, HIDDEN)


@lru_cache(maxsize=256)
def recurrence_of(attributes: Attributes) -> Recurrence:
    kind, sides = attributes.kind, attributes.sides
    steps = [partial(kind.equations, **attributes.options(side)) for side in range(sides)]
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
    attributes: Attributes,
    values: dict[str, Any],
    sequence_lens: Lengths | None,
    make: Callable[..., Outputs],
) -> Pending[Outputs]:
    lengths = None if sequence_lens is None else integers("sequence_lens", sequence_lens)
    values["sequence_lens"], batch_first = lengths, attributes.batch_first
    recurrence = recurrence_of(attributes)
    call = Call(recurrence, values, reverse=attributes.reverse)

    def infer() -> Outputs:
        leading = (BATCH, STEPS, _SIDES) if batch_first else (STEPS, _SIDES, BATCH)
        final = [call.checked.spec(*_state_shape(attributes))] * len(recurrence.states)
        return make(call.checked.spec(*leading, HIDDEN), *final)

    def run() -> Outputs:
        outputs, final = call.run()
        return make(*arranged(outputs, final, lengths, outputs.shape[batch_first], batch_first))

    return Either(infer=infer, run=run)


def arranged(outputs: Any, final: Any, lengths: Any, steps: int, batch_first: bool) -> list[Any]:
    """A layer's results as ONNX's. Y is a view of the outputs, or None if they are."""
    first = final[0]
    functions: Any = np if type(first) is np.ndarray else host_of(first)
    # An empty sequence ends in zeros, whatever its initial state.
    taken = _NO_STEPS if steps == 0 else lengths
    if taken is not None and (
        type(taken) is not np.ndarray or np.count_nonzero(taken) < len(taken)
    ):
        empty = (taken == 0)[:, None]
        final = [functions.where(empty, 0, each) for each in final]
    if outputs is not None:
        sides, _, hidden = first.shape
        outputs = outputs.reshape(*outputs.shape[:2], sides, hidden)
    if batch_first:
        return [outputs, *[functions.ascontiguousarray(x.swapaxes(0, 1)) for x in final]]
    return [outputs if outputs is None else outputs.swapaxes(1, 2), *final]


def __getattr__(name: str) -> Any:
    if name not in ("RNN", "GRU", "LSTM"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("recurra.ops.onnx_nodes"), name)
