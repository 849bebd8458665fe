"""Write a layer in the format that its path names, so that a failure leaves the old file whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recurra.conversion import LayerData
from recurra.errors import ArgumentError, ConversionError, needs_extra
from recurra.files import stored
from recurra.files.contents import StrPath


def save_layer(layer: LayerData, path: StrPath, state: bool, lengths: bool) -> None:
    if suffix_among("path", path, ".safetensors", ".onnx") == ".onnx":
        with needs_extra("onnx", "Writing an ONNX model"):
            from recurra.files import onnx_writer
        data = onnx_writer.serialised(layer, state, lengths)
    elif state or lengths:
        raise ArgumentError(
            "state and lengths add inputs to an ONNX model. A layer from safetensors takes both."
        )
    else:
        data = stored.of_layer(layer)
    with replacing(path) as draft:
        draft.write_bytes(data)


def save_cell(params: Any, state: Any, frozen: Mapping[str, Any], path: StrPath) -> None:
    if suffix_among("path", path, ".safetensors", ".onnx") == ".onnx":
        raise ConversionError("ONNX has no node for a cell of your own. Save it as .safetensors.")
    data = stored.of_cell(params, state, frozen)
    with replacing(path) as draft:
        draft.write_bytes(data)


def suffix_among(argument: str, path: StrPath, *suffixes: str) -> str:
    if (suffix := Path(path).suffix.lower()) not in suffixes:
        raise ArgumentError(
            f"{argument} is {os.fspath(path)!r}, expected it to end in {' or '.join(suffixes)}."
        )
    return suffix


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """A path to write to. What is there takes the place of `path` only once it is complete."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{os.fspath(path)} cannot be written: its folder does not exist.")
    with tempfile.TemporaryDirectory(prefix=".recurra-", dir=target.parent) as folder:
        yield (draft := Path(folder, target.name))
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
