"""What PyTorch is doing around a call. Most of this it tells only through private names."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

_NOTHING = nullcontext()
_ORDINARY = frozenset([torch.Tensor, torch.nn.Parameter, type(None), bool, int])

# Whether torch.func's grad, vmap or one of their kin is at work.
transforms = torch._C._are_functorch_transforms_active
autocasts = torch._C._is_any_autocast_enabled
is_batched_by_autograd = _functorch.is_legacy_batchedtensor


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_recorded() -> bool:
    """Whether a graph is being made that will hold operators, and none of their derivatives."""
    return torch.compiler.is_exporting() or torch._C._is_tracing()


def is_unobserved(values: Iterable[object]) -> bool:
    """Whether kernels may be called directly, with no tracer or subclass missing the call."""
    return _ORDINARY.issuperset(map(type, values)) and not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    )


def is_inside_function() -> bool:
    """Whether this is the forward of an autograd.Function, if gradients were enabled outside it."""
    return not torch._C._is_fwd_grad_enabled()


def has_numbers(tensor: torch.Tensor) -> bool:
    return is_unobserved([tensor]) and not transforms() and not tensor.is_meta


def version(tensor: torch.Tensor) -> int:
    """It rises when the tensor is changed in place, if that is counted."""
    return 0 if tensor.is_inference() else int(tensor._version)


def hint(size: Any) -> int:
    """A size, or the example's if it is symbolic, which leaves it free."""
    return size if type(size) is int else int(getattr(getattr(size, "node", None), "hint", size))


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast() if autocasts() else _NOTHING


def without_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """Checkpointing expects the same tensors to be saved in each of its runs."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return _NOTHING
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
