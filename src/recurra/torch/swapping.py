"""Put Recurra's layers in the place of torch.nn's."""

import logging
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from recurra.errors import DTypeError
from recurra.torch.kinship import PassesForOriginal, joined
from recurra.torch.layers import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("recurra")


def accelerate(model: Model) -> Model:
    """Make each `nn.RNN`, `nn.GRU` and `nn.LSTM` in a model Recurra's, and return the model.

    Only their class changes, so parameters, hooks and parametrisations stay as they are, and an
    optimiser goes on working. A layer with a `forward` of its own is left alone, and logged.
    """
    if not isinstance(model, nn.Module):
        raise DTypeError(f"model is of type {type(model).__name__}, expected a torch.nn.Module.")
    for name, module in model.named_modules():
        ours = next((each for each in (RNN, GRU, LSTM) if isinstance(module, each._original)), None)
        if ours is None or isinstance(module, PassesForOriginal):
            continue
        if getattr(
            module.forward, "__func__", None
        ) is ours._original.forward and "forward" not in vars(module):
            module.__class__ = _replacement(module, ours)
        else:
            kind = type(module).__name__
            _log.warning(
                "accelerate left %s alone: this %s has its own forward.", name or "the model", kind
            )
    return model


def _replacement(module: nn.Module, ours: type[RNN | GRU | LSTM]) -> type:
    """A subclass keeps its methods, and ours come between those and torch.nn's."""
    own, plain = type(module), parametrize.type_before_parametrizations(module)
    new = ours if plain is ours._original else joined(plain, ours, ours._original)
    # A parametrised module has a class to itself, which holds a property for each such tensor.
    return new if own is plain else type(own.__name__, (new,), dict(vars(own)))
