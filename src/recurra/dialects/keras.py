"""Keras's cells, and the names of its activations."""

from recurra.activations import Spelled
from recurra.dialects.variants import Dialect, Variant
from recurra.layouts import Stored, WeightLayout, both_biases, stored_alone
from recurra.sizes import HIDDEN


def _layout(gates: str, bias: Stored | None = None) -> WeightLayout:
    return WeightLayout(
        {
            "kernel": stored_alone("input", gates),
            "recurrent_kernel": stored_alone("recurrent", gates),
            "bias": bias or stored_alone("input bias", gates, optional=True),
        }
    )


RNN, GRU_BEFORE, LSTM = _layout("h"), _layout("urc"), _layout("ifgo")
GRU_AFTER = _layout("urc", Stored((2, 3 * HIDDEN), both_biases("urc"), optional=True))


DIALECT = Dialect(
    "Keras",
    (
        Variant("rnn", RNN),
        Variant("gru", GRU_AFTER, {"reset_after": True}, reset_after=True),
        Variant("gru", GRU_BEFORE, {"reset_after": False}),
        Variant("lstm", LSTM),
    ),
    (("recurrent_kernel",),),
    {"batch_first": True, "masked_outputs": "repeat"},
)
ARRAYS = tuple(RNN.arrays)  # In the order that Keras keeps them.
# Keras's and TensorFlow's names, in our terms.
_ALIKE = "tanh sigmoid relu elu softplus softsign silu gelu hard_tanh log_sigmoid"
ACTIVATIONS: dict[str, Spelled] = {
    **{name: name for name in _ALIKE.split()},
    "linear": "identity",
    "swish": "silu",
    "leaky_relu": ("leaky_relu", 0.2),
}
# By Keras's major version. It keeps the name, whichever format it writes.
HARD_SIGMOIDS: dict[str, Spelled] = {
    "2": ("hard_sigmoid", 0.2, 0.5),
    "3": ("hard_sigmoid", 1 / 6, 0.5),
}
