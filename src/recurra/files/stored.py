"""Recurra's own files: safetensors, with a format version and a layer's options as metadata."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from recurra import activations
from recurra.arrays import Array, real_number, switch
from recurra.conversion import LayerData, layer_data
from recurra.dialects import attributes_among
from recurra.errors import FileError, RecurraError
from recurra.files.contents import CellData, Contents, Found
from recurra.files.nests import Encoder, decode
from recurra.frozen import restore

FORMAT = 1
VERSION_KEY, _LAYER_KEY = "recurra.format", "recurra.layer"
# The options that the tensors themselves show.
_STRUCTURE = ("input_size", "hidden_size", "num_layers", "bidirectional", "bias", "dtype")
_STRUCTURE_OF_LSTM = ("proj_size", "peepholes")
# The others. A file states them all, since one that was lost would quietly take its default.
_COMMON = ("batch_first", "reverse", "go_backwards", "masked_outputs", "gate_clip", "activation")
_OPTIONS = {
    "rnn": _COMMON,
    "gru": (*_COMMON, "gate_activation", "reset_after"),
    "lstm": (
        *_COMMON,
        *("gate_activation", "cell_activation", "coupled", "cell_clip", "projection_clip"),
    ),
}


def of_layer(layer: LayerData) -> bytes:
    """Tensors have torch.nn's names, and so fit its layers as they stand."""
    return _serialised({"cell": layer.cell, "options": layer.options}, layer.params)


def of_cell(params: Any, state: Any, frozen: Mapping[str, Any]) -> bytes:
    encoder = Encoder()
    nests = {"params": params, "state": state, "frozen": frozen}
    encoded = {name: encoder.encode(nest, name) for name, nest in nests.items()}
    return _serialised({"cell": "custom", **encoded}, encoder.tensors)


def _serialised(layer: Mapping[str, Any], tensors: Mapping[str, Array]) -> bytes:
    import safetensors.numpy  # Every layer imports this module, and few are saved.

    metadata = {VERSION_KEY: str(FORMAT), _LAYER_KEY: json.dumps(layer, default=np.generic.item)}
    return safetensors.numpy.save(
        {name: np.require(each, requirements="C") for name, each in tensors.items()}, metadata
    )


def contents(
    file: str, metadata: Mapping[str, str], names: list[str], read: Callable[[str], Array]
) -> Contents:
    if (version := metadata[VERSION_KEY]) != str(FORMAT):
        raise FileError(
            f"{file} has format version {version!r}, and this release reads {FORMAT}. "
            "Upgrade Recurra to open it."
        )

    def found(keywords: Mapping[str, Any]) -> LayerData | CellData:
        tensors = {name: read(name) for name in names}
        with _blaming(file):
            layer = json.loads(metadata[_LAYER_KEY])
            if layer["cell"] == "custom":
                return _cell(file, layer, tensors)
            data = _layer(layer["cell"], layer["options"], tensors)
        return data._replace(options=data.options | dict(keywords))

    return Contents("safetensors", [Found("", "recurra", frozenset(names), found)], names)


@contextmanager
def _blaming(file: str) -> Iterator[None]:
    try:
        yield
    except RecurraError as error:
        raise FileError(f"{file} is inconsistent: {error}") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FileError(f"{file} has damaged metadata: {error!r}") from None


def _layer(cell: str, stated: dict[str, Any], tensors: Mapping[str, Array]) -> LayerData:
    options = {name: tuple(x) if isinstance(x, list) else x for name, x in stated.items()}
    shown = layer_data(tensors, "recurra", cell, **attributes_among(options)).options
    structure = _STRUCTURE + _STRUCTURE_OF_LSTM * (cell == "lstm")
    for name in structure:
        if options[name] != shown[name]:
            raise FileError(f"{name} is {options[name]!r}, but the tensors say {shown[name]!r}.")
    for name in _OPTIONS[cell]:
        _check_option(name, options[name])
    for name in options.keys() - {*structure, *_OPTIONS[cell]}:
        raise FileError(f"{name} is not an option of {cell}.")
    return LayerData(cell, options, tensors)


def _check_option(name: str, value: Any) -> None:
    if value is None and name.endswith(("_clip", "cell_activation")):
        return
    if name.endswith("activation"):
        activations.in_full(name, value)
    elif name.endswith("_clip"):
        real_number(name, value)
    elif name != "masked_outputs":
        switch(name, value)


def _cell(file: str, layer: Mapping[str, Any], tensors: Mapping[str, Array]) -> CellData:
    params, state, frozen = (decode(layer[x], tensors) for x in ("params", "state", "frozen"))
    return CellData(params, state, frozen["batch_first"], _blaming(file)(partial(restore, frozen)))
