"""libnd4j's two GRUs."""

from recurra.dialects import tensorflow
from recurra.dialects.variants import Dialect, Variant
from recurra.layouts import WeightLayout, stored_alone

GRU = WeightLayout(
    {
        "Wx": stored_alone("input", "ruc"),
        "Wh": stored_alone("recurrent", "ruc"),
        "b": stored_alone("input bias", "ruc"),
    }
)
GRU_CELL = WeightLayout(
    dict(zip(("Wru", "bru", "Wc", "bc"), tensorflow.GRU.arrays.values(), strict=True))
)


DIALECT = Dialect(
    "libnd4j",
    (
        Variant("gru", GRU, reset_after=True),
        Variant("gru", GRU_CELL),
    ),
    (("Wx", "Wh"), ("Wru", "Wc")),
)
