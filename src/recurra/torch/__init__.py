"""Recurra for PyTorch: torch.nn's recurrent layers, and any cell as a layer."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("recurra.torch needs PyTorch: pip install torch")
    raise

from recurra.torch.layers import GRU, LSTM, RNN
from recurra.torch.recurrent import Recurrent
from recurra.torch.swapping import accelerate

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "accelerate"]
