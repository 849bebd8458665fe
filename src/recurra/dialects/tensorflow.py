"""TensorFlow 1's cells."""

from recurra.dialects.variants import Dialect, Variant
from recurra.layouts import Part, Stored, WeightLayout, stored_alone
from recurra.sizes import HIDDEN, INPUT, OUTPUT


def _kernel(gates: str) -> Stored:
    """A matrix that multiplies x and h joined."""
    parts = (Part("input", gates), Part("recurrent", gates))
    return Stored((INPUT + OUTPUT, len(gates) * HIDDEN), parts)


RNN = WeightLayout({"kernel": _kernel("h"), "bias": stored_alone("input bias", "h")})
GRU = WeightLayout(
    {
        "gates/kernel": _kernel("ru"),
        "gates/bias": stored_alone("input bias", "ru"),
        "candidate/kernel": _kernel("c"),
        "candidate/bias": stored_alone("input bias", "c"),
    }
)
LSTM = WeightLayout(
    {
        "kernel": _kernel("igfo"),
        "bias": stored_alone("input bias", "igfo"),
        **{f"w_{gate}_diag": stored_alone("peephole", gate, optional=True) for gate in "fio"},
        "projection/kernel": stored_alone("projection", "h", optional=True),
    }
)


DIALECT = Dialect(
    "TensorFlow 1",
    (
        Variant("rnn", RNN),
        Variant("gru", GRU),
        Variant("lstm", LSTM, {"forget_bias": 1.0}),
    ),
    (("gates/kernel",), ("candidate/kernel",)),
    {"batch_first": True},
)
