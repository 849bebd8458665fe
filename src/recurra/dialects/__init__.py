"""The cells that each framework has: a layout for each, and what its weights then mean."""

from collections.abc import Mapping
from typing import Any

from recurra.dialects import keras, nd4j, onnx, paddle, tensorflow, torch
from recurra.dialects.variants import Dialect
from recurra.errors import ArgumentError

# Names that fit two of them equally are taken to be the first one's.
DIALECTS = {
    "torch": torch.DIALECT,
    "keras": keras.DIALECT,
    "onnx": onnx.DIALECT,
    "paddle": paddle.DIALECT,
    "tensorflow": tensorflow.DIALECT,
    "nd4j": nd4j.DIALECT,
    "recurra": torch.RECURRA,
}
# What nearly every model leaves as it is. Other attributes are asked for, if shapes do not tell.
ASSUMED = {"input_forget": 0, "coupled": False}
ATTRIBUTES = {name for x in DIALECTS.values() for each in x.variants for name in each.attributes}


def attributes_among(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in ATTRIBUTES}


def named(argument: str, name: object) -> Dialect:
    if not isinstance(name, str) or name not in DIALECTS:
        raise ArgumentError(f"{argument} is {name!r}, expected one of: {', '.join(DIALECTS)}.")
    return DIALECTS[name]
