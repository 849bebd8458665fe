"""A layer from a model file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recurra import layer_options
from recurra.arrays import float_dtype
from recurra.conversion import LayerData
from recurra.errors import ArgumentError, ChoiceError, FileError
from recurra.files import reading
from recurra.files.contents import CellData, Contents, Found, StrPath
from recurra.frozen import Frozen
from recurra.layers import Layer
from recurra.stacks import GRU, LSTM, RNN, BuiltIn

_CLASSES: dict[str, type[RNN | GRU | LSTM]] = {"rnn": RNN, "gru": GRU, "lstm": LSTM}
_SEPARATORS = "./"


def load(
    path: StrPath, name: str | None = None, *, dialect: str | None = None, **keywords: Any
) -> Any:
    """The recurrent layer of an ONNX, safetensors, npz, PyTorch or Keras file. No code of it runs.

    `name` picks one of several; the end of a name will do. The keywords say what the file does not,
    such as `activation="relu"` or `batch_first=True`; a `ChoiceError` lists those that are needed.
    The layer's `left_behind` names the file's other tensors.

    A saved `Layer` comes back frozen, unless `cell` is its function.
    """
    with reading.opened(path, dialect) as contents:
        return layer_of(contents, chosen(contents, name, Path(path).name), keywords)


def chosen(contents: Contents, name: str | None, file: str) -> Found:
    layers = contents.layers
    if not layers:
        shown = ", ".join(contents.tensors[:6]) + ", ..." * (len(contents.tensors) > 6)
        # Outside their scopes, these look like a dense layer's.
        hint = " For TensorFlow 1's RNN or LSTM, pass dialect='tensorflow'." * ("kernel" in shown)
        raise FileError(f"{file} has no recurrent layer. Its tensors are: {shown or 'none'}.{hint}")
    if name is not None:
        endings = tuple(f"{separator}{name}" for separator in _SEPARATORS)
        exact = [each for each in layers if each.name == name]
        if not (layers := exact or [each for each in layers if each.name.endswith(endings)]):
            names = [each.name for each in contents.layers]
            raise ChoiceError(f"{file} has no layer named {name!r}", "name", names)
    if len(layers) == 1:
        return layers[0]
    cause = f"{file} holds {len(layers)} recurrent layers{f' named {name!r}' * (name is not None)}"
    if len({each.name for each in layers}) == 1:
        raise ChoiceError(cause, "dialect", [each.dialect for each in layers])
    raise ChoiceError(cause, "name", [each.name for each in layers])


def layer_of(
    contents: Contents, found: Found, keywords: Mapping[str, Any]
) -> BuiltIn | Layer | Frozen:
    data = found.read(keywords)
    if isinstance(data, CellData):
        return _custom(data, keywords)
    layer = _built_in(data)
    layer.left_behind = tuple(name for name in contents.tensors if name not in found.tensors)
    return layer


def _built_in(data: LayerData) -> BuiltIn:
    known = layer_options.DEFAULTS[data.cell]
    for name in data.options.keys() - {*layer_options.SIZES, *known}:
        raise ArgumentError(
            f"{name!r} is not a keyword of this {data.cell.upper()}. Those are: {', '.join(known)}."
        )
    dtype = float_dtype("dtype", data.options["dtype"])
    params = {name: np.array(each, dtype) for name, each in data.params.items()}
    return _CLASSES[data.cell](**data.options, params=params)


def _custom(data: CellData, keywords: Mapping[str, Any]) -> Layer | Frozen:
    for name in keywords.keys() - {"cell"}:
        raise ArgumentError(f"{name} was given, but the file has a Layer, which takes only cell.")
    if (cell := keywords.get("cell")) is None:
        return data.frozen()
    return Layer(cell, data.params, data.state, batch_first=data.batch_first)
