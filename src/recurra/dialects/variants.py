"""What a dialect says of itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from recurra.layouts import WeightLayout


class Variant(NamedTuple):
    cell: str
    layout: WeightLayout
    # What the framework must be told to compute it, by the names of its own arguments.
    attributes: Mapping[str, Any] = {}
    reset_after: bool = False
    update_keeps: bool = True
    coupled: bool = False


class Dialect(NamedTuple):
    title: str
    variants: tuple[Variant, ...]  # A conversion takes the first that can compute its function.
    # Each lists arrays that, side by side, only a recurrent layer would have.
    telling: tuple[tuple[str, ...], ...]
    options: Mapping[str, Any] = {}  # How its layers are called, as keywords of ours.
    stacks_directions: bool = False  # Along a first axis; the others add "_reverse" to names.
    numbers_layers: bool = False  # Whether names end in "_l0" even if there is no other layer.
