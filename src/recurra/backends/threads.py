"""How many threads a call may use."""

import os

from recurra.arrays import whole_number
from recurra.errors import ArgumentError

_MOST_THREADS = 1024

chosen: int | None = None


def set_num_threads(count: int | None) -> None:
    """Let each call use up to `count` threads. None, the default, is one for each core."""
    global chosen
    if count is not None and whole_number("count", count, least=1) > _MOST_THREADS:
        raise ArgumentError(f"count is {count}, expected at most {_MOST_THREADS}.")
    chosen = count and int(count)


def get_num_threads() -> int:
    """The most threads that a call will use."""
    if os.name != "posix":
        return 1
    if chosen is not None:
        return chosen
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
