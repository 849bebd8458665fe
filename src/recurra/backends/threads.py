"""How many threads a call may use."""

import os
from typing import NamedTuple, TypeAlias

from recurra.arrays import whole_number
from recurra.backends import cores
from recurra.errors import ArgumentError

_MOST_THREADS = 1024

chosen: int | None = None
# A forked child would wait for ever on a pool that its parent has used.
is_forked = False


class Pool(NamedTuple):
    """Another library's OpenMP threads, which spin after its own work and would starve new ones."""

    allowed: int  # How many may work.
    size: int = 0  # All are woken, since OpenMP ends the threads that a region leaves out.
    # The addresses of GOMP_parallel, omp_get_thread_num and omp_get_num_threads.
    run: int = 0
    thread_number: int = 0
    thread_count: int = 0


# A routine's first argument. None is one new thread for each core.
Threads: TypeAlias = Pool | int | None


def set_num_threads(count: int | None) -> None:
    """Let each call use up to `count` threads.

    None, the default, is one for each core that the process's affinity mask and CPU quota allow.
    """
    global chosen
    if count is not None and whole_number("count", count, least=1) > _MOST_THREADS:
        raise ArgumentError(f"count is {count}, expected at most {_MOST_THREADS}.")
    chosen = count and int(count)


def get_num_threads() -> int:
    """The most threads that a call will use."""
    if os.name != "posix":
        return 1
    return chosen or min(cores.available(), _MOST_THREADS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(is_forked=True))
