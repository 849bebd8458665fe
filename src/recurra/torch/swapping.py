"""Put Recurra's layers in the place of torch.nn's."""

import logging
from functools import cache
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from recurra.errors import DTypeError
from recurra.torch.layers import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[Any, type] = {nn.RNN: RNN, nn.GRU: GRU, nn.LSTM: LSTM}
# torch.nn's forward, and what it calls that ours does not.
_SKIPPED = ("forward", "permute_hidden", "check_forward_args", "check_input")
_log = logging.getLogger("recurra")


def accelerate(model: Model) -> Model:
    """Make each `nn.RNN`, `nn.GRU` and `nn.LSTM` in a model Recurra's, and return the model.

    Only their class changes, so parameters, hooks and parametrisations stay as they are, and an
    optimiser goes on working. A layer with a `forward` of its own is left alone, and logged.
    """
    if not isinstance(model, nn.Module):
        raise DTypeError(f"model is of type {type(model).__name__}, expected a torch.nn.Module.")
    for name, module in model.named_modules():
        original = next((each for each in _OURS if isinstance(module, each)), None)
        if original is None or isinstance(module, _OURS[original]):
            continue
        own = [
            method
            for method in _SKIPPED
            if method in vars(module)
            or getattr(type(module), method) is not getattr(original, method)
        ]
        if own:
            place, kind = name or "the model", type(module).__name__
            _log.warning("accelerate left %s alone: this %s has its own %s.", place, kind, own[0])
        else:
            module.__class__ = _replacement(module, original)
    return model


def _replacement(module: nn.Module, original: type) -> type:
    own, plain = type(module), parametrize.type_before_parametrizations(module)
    new = _OURS[original] if plain is original else _derived(plain, original)
    # A parametrised module has a class to itself, which holds a property for each such tensor.
    return new if own is plain else type(own.__name__, (new,), dict(vars(own)))


@cache
def _derived(subclass: Any, original: Any) -> type:
    """The user's subclass keeps its methods, and ours come between those and torch.nn's."""

    def reduce(self: Any, _: object) -> tuple[Any, ...]:
        return blank, (subclass, original), self.__getstate__()

    attributes = {"__module__": subclass.__module__, "__reduce_ex__": reduce}
    return type(subclass.__name__, (subclass, _OURS[original]), attributes)


def blank(subclass: Any, original: Any) -> object:
    """Pickles name this function, since they could not find a derived class by its name."""
    return object.__new__(_derived(subclass, original))
