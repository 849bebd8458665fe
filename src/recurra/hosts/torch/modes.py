"""What PyTorch is doing around a call. Most of this it tells only through private names."""

from collections.abc import Iterable

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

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
