"""Which back end the calls of this thread or task use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from recurra.backends.cpu.exchange import Exchange
from recurra.backends.cpu.executable import CpuBackend
from recurra.backends.cpu.target import TARGETS, host_targets
from recurra.backends.interface import Backend
from recurra.backends.interpreter import Interpreter
from recurra.errors import ArgumentError

chosen: ContextVar[str] = ContextVar("recurra.backend", default="cpu")
_NUMPY_ALONE = Exchange()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the calls made inside a `with` block on another back end.

    "cpu" is the default: kernels for the widest vectors that this CPU has. "avx512", "avx2", "sse2"
    and "neon" force one instruction set. "interpreter" is plain NumPy, to check the others against.
    "triton" is the GPU's kernels, for PyTorch's tensors, even where cuDNN would be chosen.
    """
    named(name)
    token = chosen.set(name)
    try:
        yield
    finally:
        chosen.reset(token)


@cache
def named(name: str, exchange: Exchange = _NUMPY_ALONE) -> Backend:
    if name == "interpreter":
        return Interpreter()
    if name == "triton":
        return _triton()
    available = {"cpu": host_targets()[0]} | {target.name: target for target in host_targets()}
    if name not in available:
        cause = "which this CPU cannot run" if name in TARGETS else "which is not a back end"
        raise ArgumentError(
            f"name is {name!r}, {cause}. Use {', '.join(available)}, triton or interpreter."
        )
    return CpuBackend(available[name], exchange)


def _triton() -> Backend:
    try:
        from recurra.backends.gpu.executable import GpuBackend
    except ModuleNotFoundError as error:
        raise ArgumentError(
            f"name is 'triton', which needs {error.name}. Install PyTorch's CUDA build for Linux."
        ) from None
    return GpuBackend()


def current() -> Backend:
    return named(chosen.get())
