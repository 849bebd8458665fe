"""Check a tensor against what kernels expect, and make it readable to them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from recurra.backends.interface import Use
from recurra.errors import ArgumentError, DTypeError, ShapeError
from recurra.hosts.torch import modes

Tensors: TypeAlias = Sequence[Tensor | None]


def device_of(tensors: Tensors) -> torch.device:
    return next((each.device for each in tensors if each is not None), torch.device("cpu"))


def check_tensor(
    name: str,
    tensor: object,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device | None,
) -> None:
    """No device stands for the CPU."""
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        kind = getattr(tensor, "layout", type(tensor).__name__)
        raise DTypeError(f"{name} is of type {kind}, expected a dense tensor.")
    if tensor.shape != shape:
        raise ShapeError(f"{name} has shape {tuple(tensor.shape)}, expected {shape}.")
    if tensor.dtype != dtype:
        raise DTypeError(
            f"{name} is {tensor.dtype}, expected {dtype}. Convert it with .to({dtype})."
        )
    if tensor.device != (device := device or torch.device("cpu")):
        raise ArgumentError(f"{name} is on {tensor.device}, expected {device}. Move it with .to.")


def to_numpy(tensor: Tensor) -> Any:
    """Unlike `Tensor.numpy`, this leaves the tensor free to be resized."""
    if modes.transforms():  # Then even a copy is wrapped, and has no memory to read.
        try:
            return np.array(tensor.tolist()).reshape(tensor.shape)
        except RuntimeError:
            raise ArgumentError(
                "lengths, mask or resets is mapped by vmap, which the interpreter cannot take. "
                "Loop over the samples for second derivatives, forward mode or other devices."
            ) from None
    tensor = tensor.detach().to_dense().cpu().resolve_neg()
    return np.from_dlpack(tensor.float() if tensor.dtype is torch.bfloat16 else tensor)


def readable(tensor: Tensor, use: Use) -> Tensor:
    """With contiguous rows, or a weight as a whole. What was broadcast stays so."""
    tensor = tensor.detach().as_subclass(Tensor).resolve_neg()
    if tensor._is_zerotensor() or tensor.data_ptr() % tensor.itemsize:
        return tensor.clone(memory_format=torch.contiguous_format)
    if use is Use.WEIGHT:
        return tensor.contiguous()
    if tensor.stride(-1) == 1:
        return tensor
    distinct = tensor[tuple([slice(None if stride else 1) for stride in tensor.stride()[:-1]])]
    return distinct.contiguous().expand(tensor.shape)
