"""How many cores this process can keep busy: those of its affinity mask, within its CPU quota."""

import contextlib
import os
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

_PROCESS = Path("/proc/self")
# A container can be resized, but reading its quota takes as long as a call that starts threads.
_QUOTA_SECONDS = 5
# By the type of file system, which is the version: the files with the time allowed and its period.
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def available() -> int:
    has_mask = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
    return min(cores, _quota(time.monotonic() // _QUOTA_SECONDS) or cores)


@lru_cache(maxsize=1)
def _quota(_moment: float) -> int | None:
    """The least of any control group around the process, rounded up to whole cores."""
    quotas = []
    with contextlib.suppress(OSError, ValueError):
        for folder, files in _groups():
            # A group with no quota says "max" or -1, or has no such file.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in files)
                allowed, period = map(int, text.split())
                if allowed > 0 and period > 0:
                    quotas.append(-(-allowed // period))
    return min(quotas, default=None)


def _groups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folder of the process's own group, and of each around it that is in sight."""
    own = {}
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines("mountinfo"):
        mount, _, system = line.partition(" - ")
        if (kind := system.partition(" ")[0]) in own:
            # A container's mount starts at its own group, and not at the root.
            root, place = mount.split()[3:5]
            for group in (own[kind], *own[kind].parents):
                if group.is_relative_to(root):
                    yield place / group.relative_to(root), _QUOTA_FILES[kind]


def _lines(name: str) -> list[str]:
    return os.fsdecode((_PROCESS / name).read_bytes()).splitlines()
