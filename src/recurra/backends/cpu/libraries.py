"""Get machine code: from this process, from the disk cache, or by compiling it."""

import contextlib
from collections.abc import Callable
from functools import cache, lru_cache

from llvmlite.binding import ffi

from recurra.arrays import FLOAT32, DType
from recurra.backends.cpu import cpython, loader, memory
from recurra.backends.cpu.blueprint import Blueprint, Variant
from recurra.backends.cpu.cache import cached
from recurra.backends.cpu.ir import Module
from recurra.backends.cpu.kernel import emit_kernel
from recurra.backends.cpu.routines import Door
from recurra.backends.cpu.runtime import emit_runtime
from recurra.backends.cpu.target import Target, host_targets
from recurra.backends.cpu.xla_door import emit_xla_door
from recurra.compiler.graph import Step
from recurra.sharing import fork_safe_lock, innermost_locks

# A kernel that some layer or pullback still uses outlives its place among these.
_RECENT_KERNELS = 256
# LLVM ends the process when it runs out of memory, so we ask for this much first. It was seen to
# take from 5 to 290 bytes for each character of a module, the most for a cell of many states.
_LEAST_ROOM, _MOST_ROOM, _ROOM_PER_CHARACTER = 16 << 20, 512 << 20, 300

# LLVM compiles one module at a time in any case. Threads that wait here find theirs on the disk.
_compiling = fork_safe_lock()
# llvmlite holds this in each call, such as the one that frees a kernel when it is collected.
with contextlib.suppress(AttributeError):
    innermost_locks.append(ffi.lib._lock._lock)


@lru_cache(maxsize=_RECENT_KERNELS)
def blueprint(step: Step, inputs: int, variant: Variant) -> Blueprint:
    return Blueprint(step, inputs, variant)


@lru_cache(maxsize=_RECENT_KERNELS)
def kernel(design: Blueprint) -> loader.Library:
    description = f"kernel {design.variant} with {design.inputs} inputs\n{design.step}"
    target, dtype = design.variant.target, design.variant.dtype
    return _library(description, target, dtype, lambda module: emit_kernel(module, design))


@cache
def runtime(target: Target, dtype: DType) -> Door:
    description = f"runtime {cpython.LAYOUT}"
    return Door(_library(description, target, dtype, emit_runtime), dtype)


def xla_door() -> loader.Library:
    """It does no arithmetic, so one serves every target and float type. Each has its own table."""
    return _library("door for XLA", host_targets()[-1], FLOAT32, emit_xla_door)


def _library(
    description: str, target: Target, dtype: DType, emit: Callable[[Module], None]
) -> loader.Library:
    def build() -> bytes:
        module = Module(target, dtype)
        emit(module)
        text = str(module)
        room = min(_LEAST_ROOM + _ROOM_PER_CHARACTER * len(text), _MOST_ROOM)
        memory.require_room(room, "compiling a kernel")
        return loader.compile_object(text, target)

    compiler = f"LLVM {loader.VERSION} {loader.triple(target)} {target} {dtype}"
    with _compiling:
        code = cached(f"{compiler} {description}", build)
    memory.require_room(_LEAST_ROOM, "loading a kernel")
    return loader.Library(code, target)
