"""Walk an HDF5 file, first of all in a process of its own.

The format has no checksums, and one flipped bit can make libhdf5 crash or loop for ever. This file
is also that process's script, so it imports nothing of Recurra's.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py

# Processor time for one object, which takes a millisecond; and time on the clock for the whole.
_OBJECT_SECONDS, _FILE_SECONDS = 1, 120


def members(group: h5py.Group, prefix: str, seen: set[h5py.Group]) -> Iterator[tuple[str, Any]]:
    """By their paths, with None for a link. h5py's own walk turns damage into a SystemError."""
    for name in group:
        key = prefix + text(name).replace("\\", "/")  # Keras 2 joined names as Windows does.
        is_here = isinstance(group.get(name, getlink=True), h5py.HardLink)
        yield key, (member := group[name] if is_here else None)
        if isinstance(member, h5py.Group) and member not in seen:
            seen.add(member)
            yield from members(member, f"{key}/", seen)


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def is_fatal(path: Path) -> bool:
    """Whether reading its structure ends or hangs a process. Mere errors come up again here."""
    status = path.stat()
    return _is_fatal(path.resolve(), status.st_size, status.st_ctime_ns, status.st_mtime_ns)


@lru_cache(maxsize=16)
def _is_fatal(path: Path, *_version: int) -> bool:
    # The executable of a bundled application is the application itself.
    if getattr(sys, "frozen", False) or not sys.executable:
        return False
    command = [sys.executable, "-P", __file__, str(path)]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        trial = subprocess.run(
            command,
            input=b"",
            capture_output=True,
            timeout=_FILE_SECONDS,
            env=os.environ | settings,
        )
    except subprocess.TimeoutExpired:
        return True
    except OSError:
        return False
    # A signal is negative, and an exception of Windows's is large.
    return not 0 <= trial.returncode <= 255


def _read_structure(path: str) -> None:
    _allow_time()
    with h5py.File(path, "r") as root:
        _read_object(root)
        for _, member in members(root, "", {root}):
            _read_object(member)


def _read_object(member: Any) -> None:
    _allow_time()
    with contextlib.suppress(Exception):
        if isinstance(member, h5py.Dataset):
            member.id.get_storage_size()
        for name in member.attrs:
            with contextlib.suppress(Exception):
                member.attrs[name]


def _allow_time() -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_VIRTUAL, _OBJECT_SECONDS)


if __name__ == "__main__":
    _read_structure(sys.argv[1])
