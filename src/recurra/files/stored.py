"""Recurra's own files: safetensors, with a format version and a layer's options as metadata."""

from __future__ import annotations

import json
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import optree

from recurra import activations
from recurra.arrays import Array, real_number, switch
from recurra.conversion import LayerData, layer_data
from recurra.dialects import ATTRIBUTES
from recurra.errors import ConversionError, FileError, RecurraError
from recurra.files.contents import CellData, Contents, Found
from recurra.frozen import restore

FORMAT = 1
VERSION_KEY, _LAYER_KEY = "recurra.format", "recurra.layer"
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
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
    encoder = _Encoder()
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
    attributes = {name: value for name, value in options.items() if name in ATTRIBUTES}
    shown = layer_data(tensors, "recurra", cell, **attributes).options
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
    params, state, frozen = (_decode(layer[x], tensors) for x in ("params", "state", "frozen"))
    return CellData(params, state, frozen["batch_first"], _blaming(file)(partial(restore, frozen)))


class _Encoder:
    """A nest as JSON. Each array in it becomes a tensor, once, named after its first place."""

    def __init__(self) -> None:
        self.tensors: dict[str, Array] = {}
        self._names: dict[int, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value).__name__
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return {"tensor": self._name(value, path)}
        if type(value) in _MAPPINGS.values():
            # A key must come back hashable, which a tensor is not.
            pairs = ((k.item() if isinstance(k, np.generic) else k, v) for k, v in value.items())
            return {kind: [[self.encode(k, path), self.encode(v, f"{path}.{k}")] for k, v in pairs]}
        if type(value) in _SEQUENCES.values():
            return {kind: [self.encode(each, f"{path}.{i}") for i, each in enumerate(value)]}
        if optree.is_namedtuple_instance(value):
            fields = self.encode(dict(value._asdict()), path)
            return {"namedtuple": [type(value).__module__, kind, fields]}
        raise ConversionError(
            f"{path} is of type {kind}, and a file holds no code. It can hold arrays, numbers and "
            "text, in dicts, lists and tuples."
        )

    def _name(self, array: Any, path: str) -> str:
        if id(array) not in self._names:
            while path in self.tensors:
                path += "#"
            self._names[id(array)], self.tensors[path] = path, array
        return self._names[id(array)]


def _decode(value: Any, tensors: Mapping[str, Array]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, items),) = value.items()
    if kind == "tensor":
        return tensors[items]
    if kind == "namedtuple":
        module, name, fields = items[0], items[1], _decode(items[2], tensors)
        return tuple.__new__(_named_tuple(module, name, tuple(fields)), fields.values())
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((_decode(k, tensors), _decode(v, tensors)) for k, v in items)
    return _SEQUENCES[kind](_decode(each, tensors) for each in items)


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """Nests must match by class, so take the user's own if it is there. Nothing is imported."""
    known: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if optree.is_namedtuple_class(known) and optree.namedtuple_fields(known) == fields:
        return known
    return _stand_in(name, fields)


@cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)
