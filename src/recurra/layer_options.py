"""The keywords of the built-in layers, with their defaults."""

from collections.abc import Mapping
from typing import Any

from recurra import cells

SIZES = ("input_size", "hidden_size", "num_layers")
_COMMON = {
    "bidirectional": False,
    "batch_first": False,
    "bias": True,
    "reverse": False,
    "go_backwards": False,
    "masked_outputs": "zero",
    "dtype": "float32",
}
DEFAULTS: dict[str, dict[str, Any]] = {
    cell: _COMMON | own | getattr(cells, cell).__kwdefaults__
    for cell, own in {"rnn": {}, "gru": {}, "lstm": {"proj_size": 0, "peepholes": False}}.items()
}


def unusual(cell: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not sizes, and differ from their default."""
    defaults = DEFAULTS[cell]
    return {name: x for name, x in options.items() if name not in SIZES and x != defaults[name]}
