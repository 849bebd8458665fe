"""The cells of ONNX's three operators."""

from recurra.dialects.variants import Dialect, Variant
from recurra.layouts import Stored, WeightLayout, both_biases, stored_alone
from recurra.sizes import HIDDEN


def _layout(gates: str, **more: Stored) -> WeightLayout:
    """One direction's weights. ONNX stacks the directions along a first axis."""
    return WeightLayout(
        {
            "W": stored_alone("input", gates, transposed=True),
            "R": stored_alone("recurrent", gates, transposed=True),
            "B": Stored((2 * len(gates) * HIDDEN,), both_biases(gates), optional=True),
            **more,
        }
    )


RNN, GRU = _layout("h"), _layout("urc")
LSTM = _layout("iofg", P=stored_alone("peephole", "iof", optional=True))


DIALECT = Dialect(
    "ONNX",
    (
        Variant("rnn", RNN),
        Variant("gru", GRU, {"linear_before_reset": 0}),
        Variant("gru", GRU, {"linear_before_reset": 1}, reset_after=True),
        Variant("lstm", LSTM, {"input_forget": 0}),
        Variant("lstm", LSTM, {"input_forget": 1}, coupled=True),
    ),
    (("W", "R"),),
    stacks_directions=True,
)
