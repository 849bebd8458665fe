"""What a reader finds in a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from recurra.conversion import LayerData
from recurra.frozen import Frozen

StrPath: TypeAlias = str | os.PathLike[str]


class CellData(NamedTuple):
    """A `Layer` without its cell. `frozen` makes a layer of the graph that the cell left."""

    params: Any
    state: Any
    batch_first: bool
    frozen: Callable[[], Frozen]


class Found(NamedTuple):
    """One recurrent layer or stack.

    `read` takes the keywords of `load`. It uses those that say what the weights mean, and lets the
    others replace the layer's options. It raises a `ChoiceError` for one that it needs, and a
    `ConversionError` if no layer of ours computes the same.
    """

    name: str
    dialect: str
    tensors: frozenset[str]
    read: Callable[[Mapping[str, Any]], LayerData | CellData]


class Contents(NamedTuple):
    format: str
    layers: list[Found]
    tensors: list[str]  # The names of all, those of the layers included.
