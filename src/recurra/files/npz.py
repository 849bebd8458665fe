"""NumPy's files of arrays. An array of objects is a pickle, and is never read."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple
from zipfile import BadZipFile, ZipFile

from numpy.lib import format as npy

from recurra.arrays import Array, DType, Shape
from recurra.errors import FileError
from recurra.files import bare
from recurra.files.contents import Contents

# zipfile raises a RuntimeError for a member that is encrypted, or compressed in an unknown way.
_ZIP_DAMAGE = (BadZipFile, EOFError, OSError, RuntimeError, zlib.error)
_HEADER_DAMAGE = (SyntaxError, TokenError, ValueError)


class _Stored(NamedTuple):
    """One array, of which only the header has been read."""

    path: Path
    name: str
    open: Callable[[], IO[bytes]]
    shape: Shape
    dtype: DType
    data_bytes: int

    @classmethod
    def of(cls, path: Path, name: str, open: Callable[[], IO[bytes]], size: int) -> "_Stored":
        with _blaming(path, name), open() as file:
            is_first = npy.read_magic(file) == (1, 0)
            # The third version differs from the second only in how it encodes the names of fields.
            reader = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = reader(file)
            return cls(path, name, open, shape, dtype, size - file.tell())

    def read(self) -> Array:
        path, name, _, shape, dtype, present = self
        if dtype.hasobject:
            raise _pickled(path, name)
        with _blaming(path, name), self.open() as file:
            # NumPy would allocate whatever the header claims.
            if (needed := math.prod(shape) * dtype.itemsize) != present:
                raise ValueError(f"its shape {shape} takes {needed} bytes, not {present}")
            return npy.read_array(file, allow_pickle=False)


@contextmanager
def opened(path: Path, dialect: str | None) -> Iterator[Contents]:
    with _members(path) as members:
        shapes = {name: each.shape for name, each in members.items()}
        contents = bare.contents("npz", shapes, lambda name: members[name].read(), dialect)
        objects = [name for name, each in members.items() if each.dtype.hasobject]
        if objects and not contents.layers:
            raise _pickled(path, objects[0])
        yield contents


def arrays(path: Path) -> Array | dict[str, Array]:
    """The array of an npy file, or all those of an npz archive."""
    with path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    if start == npy.MAGIC_PREFIX:
        return _Stored.of(path, "the array", lambda: path.open("rb"), path.stat().st_size).read()
    if not start.startswith(b"PK"):
        raise FileError(f"{path.name} is not an npy or npz file, by its first bytes.")
    with _members(path) as members:
        return {name: each.read() for name, each in members.items()}


@contextmanager
def _members(path: Path) -> Iterator[dict[str, _Stored]]:
    with _blaming(path, "its directory"):
        archive = ZipFile(path)
    with archive:
        if not all(name.endswith(".npy") for name in archive.namelist()):
            raise FileError(f"{path.name} is a zip archive, but not of NumPy's.")
        members = {}
        for each in archive.infolist():
            with _blaming(path, name := each.filename.removesuffix(".npy")):
                # The directory has no checksum, and a layer would load without its lost biases.
                if each.comment.startswith(b"PK"):
                    raise ValueError("its entry in the directory runs over the next ones")
            members[name] = _Stored.of(path, name, partial(archive.open, each), each.file_size)
        yield members


def _pickled(path: Path, name: str) -> FileError:
    return FileError(
        f"{name} in {path.name} is a pickled object, such as a dict, and reading one could run "
        "code. Save each array under its own name: np.savez(path, **weights)."
    )


@contextmanager
def _blaming(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except _ZIP_DAMAGE + _HEADER_DAMAGE as error:
        cause = str(error) or "it ends too soon"
        raise FileError(f"{path.name} is truncated or damaged, at {name}: {cause}") from None
