"""The interpreter's array functions in PyTorch: for any device and any kind of derivative."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.arrays import FLOAT32, FLOAT64, Array, DType, Shape
from recurra.compiler.primitives import Library
from recurra.compiler.views import View
from recurra.hosts.torch import modes

TORCH_TYPES = {FLOAT32: torch.float32, FLOAT64: torch.float64}
HALVES = (torch.float16, torch.bfloat16)


def widened(tensor: Any) -> Any:
    """Kernels compute half precision in float32."""
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor


def _straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    finite = torch.where(surrogate.isfinite(), surrogate, 0)
    return value.detach() + (finite - finite.detach())


# The other primitives have PyTorch's names.
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "power": torch.pow,
    "equal": torch.eq,
    "where": lambda test, x, y: torch.where(test != 0, x, y),
    "straight_through": _straight_through,
}


class TorchLibrary(Library):
    def __init__(self, dtype: DType, device: torch.device) -> None:
        super().__init__(dtype)
        self._type, self._device = TORCH_TYPES[dtype], device

    def as_kernels(self) -> AbstractContextManager[Any]:
        return modes.without_autocast()

    def elementwise(self, kind: str, *operands: Tensor) -> Tensor:
        return (_RENAMED.get(kind) or getattr(torch, kind))(*operands).to(self._type)

    def convert(self, array: Tensor | Array) -> Tensor:
        if isinstance(array, Tensor):
            return array if array.dtype is self._type else array.to(self._type)
        if not np.ndim(array):
            return self.full((), float(array))
        return torch.from_numpy(np.array(array, self.dtype)).to(self._device)

    def contiguous(self, array: Tensor | Array) -> Tensor:
        return self.convert(array).contiguous()

    def full(self, shape: Shape, value: float) -> Tensor:
        return torch.full(shape, value, dtype=self._type, device=self._device)

    def broadcast(self, array: Tensor, shape: Shape) -> Tensor:
        return array.expand(shape)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def split(self, array: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return array.split_with_sizes(sizes)

    def largest(self, array: Tensor, axes: tuple[int, ...]) -> Tensor:
        return array.amax(axes, keepdim=True)

    def read(self, view: View, array: Tensor) -> Tensor:
        if 0 in view.shape:
            return self.full(view.shape, 0)
        # PyTorch has no negative strides.
        flipped = [axis for axis, stride in enumerate(view.strides) if stride < 0]
        first = view.offset + sum((view.shape[i] - 1) * view.strides[i] for i in flipped)
        window = (
            array.contiguous().view(-1)[first:].as_strided(view.shape, [*map(abs, view.strides)])
        )
        return window.flip(flipped) if flipped else window

    def replaced(self, array: Tensor, index: tuple[Array, ...], values: Any) -> Tensor:
        places = tuple(torch.as_tensor(each, device=self._device) for each in index)
        return array.index_put(places, self.convert(values))
