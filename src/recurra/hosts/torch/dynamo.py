"""Calls that torch.compile's front end must not look into.

Importing this imports Dynamo, so callers do that only once Dynamo is tracing them.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

from recurra.hosts.torch import devices

known: WeakValueDictionary[int, Any] = WeakValueDictionary()


def in_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """One node of Dynamo's graph, which the later stages trace by running it on fake tensors.

    The arguments may hold tensors and plain constants.
    """
    return _call(number_of(function), *arguments)


def number_of(value: object) -> int:
    """A constant by which a node finds an object in `known`. Dynamo guards on the identity."""
    _remember(value)
    return id(value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(value: object) -> None:
    known[id(value)] = value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_kernels(device: torch.device) -> bool:
    """Dynamo cannot read which back end is chosen."""
    return devices.has_kernels(device)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(number: int, *arguments: Any) -> Any:
    return known[number](*arguments)
