"""Tell a file's format from its first bytes, and hand it to that format's reader."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from recurra import dialects, limits
from recurra.errors import ArgumentError, DTypeError, FileError, needs_extra
from recurra.files.contents import Contents, StrPath


class Format(NamedTuple):
    title: str
    suffixes: tuple[str, ...]
    # Its module has `opened(path)`, which gives a context with the file's contents. Where the
    # names alone tell what the weights are, that takes `dialect` too.
    module: str
    extra: str = ""
    has_bare_weights: bool = False


SAFETENSORS = Format("a safetensors file", (".safetensors",), "safetensors", "", True)
NPZ = Format("an npz archive", (".npz",), "npz", "", True)
TORCH = Format("a PyTorch checkpoint", (".pt", ".pth", ".ckpt", ".bin"), "torch", "torch", True)
ONNX = Format("an ONNX model", (".onnx",), "onnx_reader", "onnx")
KERAS = Format("a Keras archive", (".keras",), "keras", "keras")
# Keras 2 wrote HDF5 under any name.
HDF5 = Format("an HDF5 file", (".h5", ".hdf5", ".keras"), "keras", "keras")
_FORMATS = (SAFETENSORS, NPZ, TORCH, ONNX, KERAS, HDF5)
# Too many tools use these for one to expect a format of them.
_VAGUE = (".ckpt", ".bin")
_SHARD = re.compile(r"\d{5}-of-(\d{5})\.")

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with: git lfs pull",
    b"<": "an HTML or XML page. Did a download fail?",
    b"\x93NUMPY": "a single NumPy array, which has no names",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
}


@contextmanager
def opened(path: StrPath, dialect: str | None = None) -> Iterator[Contents]:
    """Weights are read only when a layer is, which must be inside the `with` block."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"path is of type {type(path).__name__}, expected the path of a file.")
    path = Path(path)
    if (shard := _SHARD.search(path.name)) and int(shard[1]) > 1:
        raise FileError(
            f"{path.name} is one shard of {int(shard[1])}, and might hold only a part of a stack. "
            "Save the layer's weights to one file."
        )
    found = format_of(path)
    if dialect is not None:
        dialects.named("dialect", dialect)
        if not found.has_bare_weights:
            raise ArgumentError(f"dialect is for bare weights, but {path.name} is {found.title}.")
    with needs_extra(found.extra, f"Reading {found.title}"):
        reader = import_module(f"recurra.files.{found.module}")
    context: AbstractContextManager[Contents] = reader.opened(
        path, *[dialect] * found.has_bare_weights
    )
    with context as contents:
        yield contents


def format_of(path: Path) -> Format:
    with path.open("rb") as file:
        start = file.read(32)
    suffix = path.suffix.lower()
    expected = [each for each in _FORMATS if suffix in each.suffixes and suffix not in _VAGUE]
    if (found := _recognised(path, start)) is None:
        causes = (cause for mark, cause in _LOOKALIKES.items() if start.startswith(mark))
        kinds = expected[0].title if expected else "ONNX, safetensors, npz, PyTorch's or Keras's"
        cause = next(causes, f"not {kinds}, by its first bytes" if start else "empty")
        raise FileError(f"{path.name} is {cause}{'.' * (not cause.endswith('?'))}")
    if expected and found not in expected:
        raise FileError(
            f"{path.name} is named like {expected[0].title}, but it is {found.title}. "
            f"Rename it to end in {found.suffixes[0]}."
        )
    return found


def _recognised(path: Path, start: bytes) -> Format | None:
    if start.startswith(b"\x89HDF\r\n\x1a\n"):
        return HDF5
    # The length of its header comes first, and may start like any of the others.
    if start[5:9] == b"\0\0\0{":
        return SAFETENSORS
    if start.startswith(b"PK"):
        return _archive(path)
    # A pickle, as PyTorch wrote before 1.6; and the field of a model that has its IR version.
    return {b"\x80": TORCH, b"\x08": ONNX}.get(start[:1])


def _archive(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            names, unpacked = archive.namelist(), sum(x.file_size for x in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise FileError(
            f"{path.name} is truncated or damaged: it starts as a zip archive, but the "
            "directory at its end cannot be read."
        ) from None
    limits.require_expansion(f"unpacking {path.name}", unpacked, path.stat().st_size)
    if any(name.rpartition("/")[2] == "data.pkl" for name in names):
        return TORCH
    if "config.json" in names:
        return KERAS
    if all(name.endswith(".npy") for name in names):
        return NPZ
    raise FileError(f"{path.name} is a zip archive, but not of NumPy's, PyTorch's or Keras's.")
