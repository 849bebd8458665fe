"""Networks as differentiable functions of PyTorch tensors."""

import torch

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"Recurra needs PyTorch 2.11 or later, but this is {torch.__version__}.")
