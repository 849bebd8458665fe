"""What kernels share with PyTorch: its tensors' memory, and its threads."""

import contextlib
import ctypes
import os
from functools import cache

import torch

from recurra.backends import threads
from recurra.backends.cpu import memory
from recurra.backends.cpu.exchange import Exchange
from recurra.backends.threads import Pool


def lease(size: int) -> torch.Tensor:
    """Both kinds start on a whole line, and so does any copy that a saved-tensor hook makes."""
    if size < memory.SMALL:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(memory.lease(size))


EXCHANGE = Exchange((torch.Tensor, torch.nn.Parameter), lease)


def _find_openmp() -> list[int]:
    """The functions of the runtime that PyTorch is linked with, if it has GNU's interface."""
    with contextlib.suppress(AttributeError, OSError):
        library = ctypes.CDLL(torch._C.__file__)
        names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
        return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]
    return []


_openmp = (
    _find_openmp() if "OpenMP" in torch.__config__.parallel_info().rpartition("backend")[2] else []
)


@cache
def _pool(size: int, bound: int | None, is_forked: bool) -> Pool:
    allowed = min(size, bound or size) if os.name == "posix" else 1
    return Pool(allowed, size, *_openmp) if _openmp and not is_forked else Pool(allowed)


def pool() -> Pool:
    return _pool(torch.get_num_threads(), threads.chosen, threads.is_forked)
