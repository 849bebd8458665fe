"""The instruction sets that kernels are emitted for, as data, and which of them this CPU has."""

import contextlib
import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from recurra.errors import ArgumentError


class Target(NamedTuple):
    name: str
    architecture: str
    cpu: str  # LLVM's name for the baseline that has these instructions.
    features: tuple[str, ...]  # What the host must have.
    vector_bytes: int
    registers: int
    fused_multiply_add: bool = True
    extensions: tuple[str, ...] = ()  # For dot products. A host's target has those that it can run.

    @property
    def has_few_registers(self) -> bool:
        return self.registers <= 16


_LEVEL_3 = ("avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c")
_LEVEL_4 = (*_LEVEL_3, "avx512f", "avx512vl", "avx512dq", "avx512bw", "avx512cd")
_AVX512_DOTS = ("avx512vnni", "avx512bf16")

# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86_64", "x86-64-v4", _LEVEL_4, 64, 32, extensions=_AVX512_DOTS),
        Target("avx2", "x86_64", "x86-64-v3", _LEVEL_3, 32, 16, extensions=("avxvnni",)),
        Target("sse2", "x86_64", "x86-64", (), 16, 16, fused_multiply_add=False),
        Target("neon", "aarch64", "generic", (), 16, 32, extensions=("dotprod", "bf16")),
    )
}


class _ArmFeature(NamedTuple):
    """What each system calls an extension."""

    linux: tuple[int, int]  # AT_HWCAP or AT_HWCAP2, and a bit of it.
    macos: bytes
    windows: int


_ARM_FEATURES = {
    "dotprod": _ArmFeature((16, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "bf16": _ArmFeature((26, 14), b"hw.optional.arm.FEAT_BF16", 68),
}


class Caches(NamedTuple):
    """One core's data caches, in bytes."""

    level1: int
    level2: int


def is_windows() -> bool:
    return "windows" in llvm.get_process_triple()


@cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this CPU can run, best first."""
    architecture = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    candidates = [target for target in TARGETS.values() if target.architecture == architecture]
    if not candidates:
        raise ArgumentError(
            f"there are no kernels for {architecture} CPUs. Use recurra.backend('interpreter')."
        )
    present = llvm.get_host_cpu_features() if architecture == "x86_64" else _arm_features()
    return tuple(
        each._replace(extensions=tuple(filter(present.get, each.extensions)))
        for each in candidates
        if all(map(present.get, each.features))
    )


def _arm_features() -> dict[str, bool]:
    """Asked of the system, since LLVM does not report them on all."""
    ask = {"linux": _linux_has, "darwin": _macos_has, "win32": _windows_has}.get(sys.platform)
    return {name: ask(feature) for name, feature in _ARM_FEATURES.items() if ask}


def _linux_has(feature: _ArmFeature) -> bool:
    """/proc/cpuinfo may be hidden, or describe the CPU beneath an emulator."""
    entry, bit = feature.linux
    read = ctypes.CDLL(None).getauxval
    read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
    return bool(read(entry) >> bit & 1)


def _macos_has(feature: _ArmFeature) -> bool:
    """A name that the system does not know leaves the answer at zero."""
    answer, size = ctypes.c_int32(), ctypes.c_size_t(4)
    ask = ctypes.CDLL(None).sysctlbyname
    ask(feature.macos, ctypes.pointer(answer), ctypes.pointer(size), None, ctypes.c_size_t())
    return bool(answer.value)


def _windows_has(feature: _ArmFeature) -> bool:
    return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(feature.windows))


@cache
def host_caches() -> Caches:
    """The sizes that Linux reports; elsewhere, those of a typical core."""
    sizes = {"1": 32 << 10, "2": 1 << 20}
    with contextlib.suppress(OSError, ValueError):
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            level, kind, size = (
                (folder / x).read_text().strip() for x in ("level", "type", "size")
            )
            if kind != "Instruction":
                sizes[level] = max(int(size.removesuffix("K")) << 10, 16 << 10)
    return Caches(sizes["1"], sizes["2"])
