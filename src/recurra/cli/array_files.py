"""Inputs and outputs as npy and npz files. Neither may hold a pickle."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from recurra.arrays import Array
from recurra.cli.output import listed
from recurra.errors import ArgumentError
from recurra.files import npz
from recurra.files.writing import replacing


def read(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Array]:
    """The one array of an npy file is the one that is required."""
    arrays = npz.arrays(path)
    if not isinstance(arrays, dict):
        if len(required) != 1:
            raise ArgumentError(
                f"{path.name} is one array, but the model takes {listed(required) or 'none'}. "
                "Save them by name in an .npz file."
            )
        return {required[0]: arrays}
    known = [*required, *optional]
    if strangers := [name for name in arrays if name not in known]:
        raise ArgumentError(
            f"{path.name} has {listed(strangers)}, but the model takes only {listed(known)}."
        )
    if missing := [name for name in required if name not in arrays]:
        raise ArgumentError(f"{path.name} lacks {listed(missing)}, which the model needs.")
    return arrays


def write_npy(path: Path, array: Array) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.save(file, array, allow_pickle=False)


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """`np.savez` would take an array named "file" for its own argument."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
