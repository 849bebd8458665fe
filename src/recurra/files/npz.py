"""NumPy's archives of named arrays. An array of objects is a pickle, and is never read."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile, ZipInfo

from numpy.lib import format as npy

from recurra.arrays import Array, DType, Shape
from recurra.errors import FileError
from recurra.files import bare
from recurra.files.contents import Contents

# zipfile raises a RuntimeError for a member that is encrypted, or compressed in an unknown way.
_ZIP_DAMAGE = (BadZipFile, EOFError, OSError, RuntimeError, zlib.error)
_HEADER_DAMAGE = (SyntaxError, TokenError, ValueError)


class _Header(NamedTuple):
    member: ZipInfo
    shape: Shape
    dtype: DType
    data_bytes: int


@contextmanager
def opened(path: Path, dialect: str | None) -> Iterator[Contents]:
    with ZipFile(path) as archive:
        headers = {}
        for member in archive.infolist():
            with _blaming(path, name := member.filename.removesuffix(".npy")):
                headers[name] = _header(archive, member)

        def read(name: str) -> Array:
            member, shape, dtype, present = headers[name]
            if dtype.hasobject:
                raise _pickled(path, name)
            with _blaming(path, name), archive.open(member) as file:
                # NumPy would allocate whatever the header claims.
                if (needed := math.prod(shape) * dtype.itemsize) != present:
                    raise ValueError(f"its shape {shape} takes {needed} bytes, not {present}")
                return npy.read_array(file, allow_pickle=False)

        shapes = {name: header.shape for name, header in headers.items()}
        contents = bare.contents("npz", shapes, read, dialect)
        objects = [name for name, header in headers.items() if header.dtype.hasobject]
        if objects and not contents.layers:
            raise _pickled(path, objects[0])
        yield contents


def _header(archive: ZipFile, member: ZipInfo) -> _Header:
    # The directory has no checksum, and a layer would load without the biases that it has lost.
    if member.comment.startswith(b"PK"):
        raise ValueError("its entry in the directory runs over the next ones")
    with archive.open(member) as file:
        is_first = npy.read_magic(file) == (1, 0)
        # The third version differs from the second only in how it encodes the names of fields.
        reader = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = reader(file)
        return _Header(member, shape, dtype, member.file_size - file.tell())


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
