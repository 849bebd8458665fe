"""Compiled objects on disk. A damaged object can crash or, worse, run, so each has a checksum.

That is also why entries are written in place, with no lock and no draft for a killed process to
leave behind: one that is unfinished fails its checksum, and is written again.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import platformdirs

_log = logging.getLogger("recurra")

# The usual entry has 10 to 50 kB, and that of a very long cell some megabytes.
_MOST_ENTRIES, _MOST_BYTES = 2000, 128 << 20
_SLACK = 0.01
_added = _SLACK  # The share of either bound that this process has written since it last pruned.
_DIGEST_SIZE = hashlib.sha256().digest_size

# Read on import: by the first compilation, an upgrade may have changed the files but not us.
_SOURCES = sorted(Path(__file__).parents[2].rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).digest()


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. `description` must say all that it depends on, besides our own code."""
    key = hashlib.sha256(_SOURCE_DIGEST + description.encode()).digest()
    folder = _private_folder()
    if folder is None or not _SOURCES:
        return build()
    path = folder / f"{key.hex()}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_SIZE] == _checksum(key, entry[_DIGEST_SIZE:]):
            with contextlib.suppress(OSError):
                os.utime(path)  # Pruning takes the least recently used.
            return entry[_DIGEST_SIZE:]
    code = build()
    try:
        with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
            file.write(_checksum(key, code) + code)
    except OSError as error:
        _warn(folder, error.strerror)
    # Pruning a full folder takes a fifth as long as compiling, so it waits for a hundredth more.
    global _added
    _added += max(1 / _MOST_ENTRIES, len(code) / _MOST_BYTES)
    if _added >= _SLACK:
        _added = 0
        _prune(folder)
    return code


def _checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


def _private_folder() -> Path | None:
    """Whoever can write to the folder can run code in this process, so no one else may.

    It is looked at each time, since it may have been deleted or replaced.
    """
    chosen = os.environ.get("RECURRA_CACHE_DIR")
    folder = Path(chosen or platformdirs.user_cache_dir("recurra", appauthor=False)) / "kernels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        _warn(folder, error.strerror)
        return None
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        _warn(folder, "another user can write to it")
        return None
    return folder


@lru_cache(maxsize=16)
def _warn(folder: Path, cause: str | None) -> None:
    """Once for each cause, and not for each kernel."""
    _log.warning("Compiled kernels will not be cached in %s: %s", folder, cause)


def _prune(folder: Path) -> None:
    """Keep the most recently used entries that fit. Another process may be pruning too."""
    entries = []
    with contextlib.suppress(OSError):
        for path in folder.glob("*.kernel"):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if count > _MOST_ENTRIES or total > _MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
