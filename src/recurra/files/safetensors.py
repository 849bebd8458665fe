"""safetensors files: Recurra's own, and anyone's named weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes  # noqa: F401 - It gives NumPy the name "bfloat16".
from safetensors import SafetensorError, safe_open

from recurra.arrays import Array
from recurra.errors import ArgumentError, FileError
from recurra.files import bare, stored
from recurra.files.contents import Contents


@contextmanager
def opened(path: Path, dialect: str | None) -> Iterator[Contents]:
    try:
        file = safe_open(path, "numpy")
    except SafetensorError as error:
        raise FileError(f"{path.name} is truncated or damaged: {error}") from None

    def read(name: str) -> Array:
        if (dtype := file.get_slice(name).get_dtype()).startswith(("F4", "F6_", "F8")):
            raise FileError(f"{name} is quantised to {dtype}. Save it in 16 bits or more.")
        return file.get_tensor(name)  # type: ignore[no-any-return]

    with file:
        names, metadata = list(file.keys()), file.metadata() or {}
        if stored.VERSION_KEY not in metadata:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
            yield bare.contents("safetensors", shapes, read, dialect)
        elif dialect in (None, "recurra"):
            yield stored.contents(path.name, metadata, names, read)
        else:
            raise ArgumentError(f"dialect is {dialect!r}, but Recurra wrote {path.name}.")
