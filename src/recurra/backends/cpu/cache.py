"""Compiled objects on disk. A damaged object can crash or, worse, run, so each has a checksum."""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

_log = logging.getLogger("recurra")

# At 10 to 50 kB for each, this is under 100 MB.
_MOST_ENTRIES = 2000
_DIGEST_SIZE = hashlib.sha256().digest_size

# Read on import: by the first compilation, an upgrade may have changed the files but not us.
_SOURCES = sorted(Path(__file__).parents[2].rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).digest()


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. `description` must say all that it depends on, besides our own code."""
    key = hashlib.sha256(_SOURCE_DIGEST + description.encode()).digest()
    folder = _private_folder(os.environ.get("RECURRA_CACHE_DIR"))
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
        _write(path, _checksum(key, code) + code)
        _prune(folder)
    except OSError as error:
        _log.warning("Could not cache a compiled kernel in %s: %s", folder, error)
    return code


def _checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


@cache
def _private_folder(chosen: str | None) -> Path | None:
    """Whoever can write to the folder can run code in this process, so no one else may."""
    folder = Path(chosen or platformdirs.user_cache_dir("recurra", appauthor=False)) / "kernels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            raise PermissionError("another user can write to it")
    except OSError as error:
        _log.warning("Compiled kernels will not be cached in %s: %s", folder, error)
        return None
    return folder


def _write(path: Path, entry: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        staged.write_bytes(entry)
        staged.replace(path)


def _prune(folder: Path) -> None:
    entries = list(folder.glob("*.kernel"))
    if len(entries) > _MOST_ENTRIES:
        # Another process may be pruning too.
        with contextlib.suppress(FileNotFoundError):
            entries.sort(key=lambda path: path.stat().st_mtime)
            for path in entries[: len(entries) // 4]:
                path.unlink()
