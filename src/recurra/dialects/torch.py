"""PyTorch's cells, and Recurra's own, which have the same names and a few more forms."""

from recurra import layouts
from recurra.dialects.variants import Dialect, Variant

DIALECT = Dialect(
    "PyTorch",
    (
        Variant("rnn", layouts.TORCH_RNN),
        Variant("gru", layouts.TORCH_GRU, reset_after=True),
        Variant("lstm", layouts.TORCH_LSTM.without("peephole")),
    ),
    (("weight_ih",), ("weight_hh",)),
    numbers_layers=True,
)
RECURRA = Dialect(
    "Recurra",
    (
        Variant("rnn", layouts.TORCH_RNN),
        Variant("gru", layouts.TORCH_GRU, {"reset_after": True}, reset_after=True),
        Variant("gru", layouts.TORCH_GRU, {"reset_after": False}),
        Variant("lstm", layouts.TORCH_LSTM, {"coupled": False}),
        Variant("lstm", layouts.TORCH_COUPLED_LSTM, {"coupled": True}, coupled=True),
    ),
    (("weight_ih",), ("weight_hh",)),
    numbers_layers=True,
)
