"""Paddle's cells."""

from recurra.dialects.variants import Dialect, Variant
from recurra.layouts import Part, Stored, WeightLayout, stored_alone
from recurra.sizes import HIDDEN

GRU = WeightLayout(
    {
        # Not three column blocks, whatever its shape suggests: two matrices, end to end.
        "weight": Stored((HIDDEN, 3 * HIDDEN), (Part("recurrent", "ur"), Part("recurrent", "c"))),
        "bias": Stored((1, 3 * HIDDEN), (Part("input bias", "urc"),), optional=True),
    },
    projected="urc",
)


def _lstm(*bias: Part) -> WeightLayout:
    width = sum(len(part.gates) for part in bias) * HIDDEN
    arrays = {"weight": stored_alone("recurrent", "gifo"), "bias": Stored((1, width), bias)}
    return WeightLayout(arrays, projected="gifo")


LSTM = _lstm(Part("input bias", "gifo"))
PEEPHOLE_LSTM = _lstm(Part("input bias", "gifo"), Part("peephole", "ifo"))


# Paddle's own default comes first. Users project its inputs with a layer that may have a bias.
_VARIANTS = tuple(
    variant._replace(layout=variant.layout.with_projection(bias))
    for bias in (False, True)
    for variant in (
        Variant("gru", GRU, {"origin_mode": False}, update_keeps=False),
        Variant("gru", GRU, {"origin_mode": True}),
        Variant("lstm", LSTM, {"use_peepholes": False}),
        Variant("lstm", PEEPHOLE_LSTM, {"use_peepholes": True}),
    )
)

DIALECT = Dialect("Paddle", _VARIANTS, (("input_weight", "weight"),))
