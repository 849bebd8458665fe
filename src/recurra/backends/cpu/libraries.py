"""Get machine code: from this process, from the disk cache, or by compiling it."""

from collections.abc import Callable
from functools import cache, lru_cache

from recurra.arrays import FLOAT32, DType
from recurra.backends.cpu import cpython, door, loader
from recurra.backends.cpu.blueprint import Blueprint, Variant
from recurra.backends.cpu.cache import cached
from recurra.backends.cpu.ir import Module
from recurra.backends.cpu.kernel import emit_kernel
from recurra.backends.cpu.runtime import emit_runtime
from recurra.backends.cpu.target import Target, host_targets
from recurra.backends.cpu.xla_door import emit_xla_door
from recurra.compiler.graph import Step

# A kernel that some layer or pullback still uses outlives its place among these.
_RECENT_KERNELS = 256


@lru_cache(maxsize=_RECENT_KERNELS)
def blueprint(step: Step, inputs: int, variant: Variant) -> Blueprint:
    return Blueprint(step, inputs, variant)


@lru_cache(maxsize=_RECENT_KERNELS)
def kernel(design: Blueprint) -> loader.Library:
    description = f"kernel {design.variant} with {design.inputs} inputs\n{design.step}"
    target, dtype = design.variant.target, design.variant.dtype
    return _library(description, target, dtype, lambda module: emit_kernel(module, design))


@cache
def runtime(target: Target, dtype: DType) -> door.Door:
    description = f"runtime {target} {dtype} {cpython.LAYOUT}"
    return door.Door(_library(description, target, dtype, emit_runtime), dtype)


def xla_door() -> loader.Library:
    """It does no arithmetic, so one serves every target and float type. Each has its own table."""
    return _library("door for XLA", host_targets()[-1], FLOAT32, emit_xla_door)


def _library(
    description: str, target: Target, dtype: DType, emit: Callable[[Module], None]
) -> loader.Library:
    def build() -> bytes:
        module = Module(target, dtype)
        emit(module)
        return loader.compile_object(str(module), target)

    code = cached(f"LLVM {loader.VERSION} {loader.triple(target)} {description}", build)
    return loader.Library(code, target)
