"""The HDF5 file of a model's weights, alone or in a zip archive with its config."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from recurra import limits
from recurra.arrays import Array
from recurra.errors import FileError, RecurraError
from recurra.files.keras import hdf5

_WEIGHTS = "model.weights.h5"
# h5py turns the library's failures into most of these, and a config may hold any JSON.
_FAILURES = (
    *(OSError, EOFError, RuntimeError, LookupError, ValueError, TypeError),
    *(zipfile.BadZipFile, zlib.error),
)


class Container:
    """Only objects that are in the file itself are ever opened."""

    def __init__(self, path: Path, root: h5py.File, config: Any, version: Any) -> None:
        self.name, self.config, self._size = path.name, config, path.stat().st_size
        self.version = None if version is None else hdf5.text(version)
        members = dict(hdf5.members(root, "", {root}))
        self._objects = {"": root} | {key: x for key, x in members.items() if x is not None}
        self._links = members.keys() - self._objects.keys()
        datasets = [key for key, each in self._objects.items() if isinstance(each, h5py.Dataset)]
        self.tensors = sorted([*datasets, *self._links])

    def _attributes(self, group: str) -> Mapping[str, Any]:
        return self._objects[group].attrs if group in self._objects else {}

    def label(self, group: str) -> str | None:
        """The name of the layer or cell in a group. Only Keras 3 writes it."""
        name = self._attributes(f"{group}/vars").get("name")
        return None if name is None else hdf5.text(name)

    def names(self, group: str, attribute: str) -> list[str]:
        """A list in an attribute. A long one is split over several, which are numbered."""
        attributes = self._attributes(group)
        keys = [key for key in attributes if key.rstrip("0123456789") == attribute]
        keys.sort(key=lambda key: (len(key), key))
        return [hdf5.text(name) for key in keys for name in attributes[key]]

    def read(self, key: str) -> Array:
        dataset = self._objects.get(key)
        elsewhere = f"{self.name} keeps {key} behind a link or in another file, which is not read."
        if any(f"{key}/".startswith(f"{link}/") for link in self._links):
            raise FileError(elsewhere)
        if not isinstance(dataset, h5py.Dataset):
            raise FileError(f"{self.name} is inconsistent: it lists {key}, but does not hold it.")
        with damage_reported(self.name):
            if dataset.is_virtual or dataset.external:
                raise FileError(elsewhere)
            if not dataset.id.get_storage_size():
                raise FileError(f"{self.name} is damaged: {key} has no values.")
            if dataset.dtype.hasobject:
                raise FileError(f"{self.name} is damaged: {key} does not hold numbers.")
            limits.require_expansion(key, dataset.nbytes, self._size)
            array = np.asarray(dataset[()])
        # HDF5 has no bfloat16, so Keras writes two opaque bytes.
        return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array


@contextmanager
def damage_reported(name: str) -> Iterator[None]:
    try:
        yield
    except RecurraError:
        raise
    except _FAILURES as error:
        raise FileError(f"{name} is truncated or damaged: {error}") from None


@contextmanager
def opened(path: Path) -> Iterator[Container]:
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    # An archive's checksums have found any damage before libhdf5 meets it.
    if not is_archive and hdf5.is_fatal(path):
        raise FileError(f"{path.name} is damaged: it makes the HDF5 library crash or hang.")
    with damage_reported(path.name):
        weights, config, version = _unpacked(path) if is_archive else (path, None, None)
        root = h5py.File(weights, "r")
    with root:
        with damage_reported(path.name):
            if "model_config" in root.attrs:
                config = _parsed(path, "model_config", root.attrs["model_config"])
            version = root.attrs.get("keras_version", version)
            container = Container(path, root, config, version)
        yield container


def _unpacked(path: Path) -> tuple[io.BytesIO, Any, Any]:
    """The weights, the config and the version. Reading a member whole checks its checksum."""
    with zipfile.ZipFile(path) as archive:
        names, version = archive.namelist(), None
        if _WEIGHTS not in names:
            raise FileError(f"{path.name} lacks {_WEIGHTS}. It holds: {', '.join(names[:6])}.")
        if "metadata.json" in names:
            metadata = _parsed(path, "metadata.json", archive.read("metadata.json"))
            version = metadata.get("keras_version")
        config = _parsed(path, "config.json", archive.read("config.json"))
        return io.BytesIO(archive.read(_WEIGHTS)), config, version


def _parsed(path: Path, part: str, text: Any) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise FileError(f"{path.name} is damaged: its {part} is not JSON. {error}") from None
    if not isinstance(value, dict):
        raise FileError(f"{path.name} is damaged: its {part} is not a JSON object.")
    return value
