"""What can be tried of macOS and Windows, and of ARM CPUs, on any machine."""

import ctypes
import signal
import struct
import subprocess
import sys
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import recurra as rc
from recurra.backends.cpu import libraries, loader, target
from recurra.backends.cpu.blueprint import Blueprint, Form, Variant
from recurra.backends.cpu.ir import Module
from recurra.backends.cpu.kernel import emit_kernel
from recurra.backends.cpu.runtime import emit_runtime
from recurra.backends.cpu.target import TARGETS, Caches, host_targets
from recurra.backends.cpu.xla_door import emit_xla_door

FLOAT32 = np.dtype(np.float32)
# What LLVM calls each system, and a target to try there.
SYSTEMS = [
    ("x86_64-pc-windows-msvc", "avx512"),
    ("x86_64-pc-windows-msvc", "sse2"),
    ("aarch64-pc-windows-msvc", "neon"),
    ("x86_64-apple-darwin23.0.0", "avx2"),
    ("arm64-apple-darwin23.0.0", "neon"),
    ("aarch64-unknown-linux-gnu", "neon"),
]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it stands in for other systems")


def undefined_symbols(code):
    """Of 64-bit ELF or Mach-O."""

    def read(form, offset):
        return struct.unpack_from(f"<{form}", code, offset)

    if code.startswith(b"\x7fELF"):
        first, count = read("Q12xH", 40)
        sections = [read("4xI16xQQI", first + 64 * i) for i in range(count)]
        ((_, start, size, link),) = (each for each in sections if each[0] == 2)
        names = sections[link][1]
        symbols = [read("I2xH", place) for place in range(start + 24, start + size, 24)]
    else:
        assert code.startswith(b"\xcf\xfa\xed\xfe")
        command = 32
        while read("I", command) != (2,):
            command += read("4xI", command)[0]
        start, count, names = read("8xIII", command)
        symbols = [read("IxB", start + 16 * i) for i in range(count)]
    return [code[names + at :].partition(b"\0")[0] for at, section in symbols if not section]


@cache
def step_with_every_function():
    def cell(p, x, h):
        h = rc.softmax(rc.log1p(x @ p) ** rc.erf(h @ p.T) + rc.expm1(rc.sqrt(rc.tanh(h))))
        return rc.where(h > 0.5, h, rc.sigmoid(x)), h

    with patch.object(libraries, "blueprint", wraps=libraries.blueprint) as asked:
        rc.explain(cell, *(np.ones(shape, FLOAT32) for shape in ((19, 19), (1, 1, 19), 19)))
    return asked.call_args.args[:2]


def emit_every_function(module):
    variant = Variant(module.target, Caches(32 << 10, 1 << 20), FLOAT32, Form.UNPACKED)
    emit_kernel(module, Blueprint(*step_with_every_function(), variant))


def emit_large_frame(module):
    with module.function("large", 1) as code:
        code.call(code.arguments[0], code.stack(1 << 20))


def compiled(emit, chosen):
    emit(module := Module(chosen, FLOAT32))
    return loader.compile_object(str(module), chosen)


@pytest.mark.parametrize(("system", "name"), SYSTEMS)
def test_objects_need_no_library_and_load(monkeypatch, system, name):
    """The loader has no room to link `memset` or a stack probe, and aborts on what it dislikes."""
    monkeypatch.setattr(loader.llvm, "get_process_triple", lambda: system)
    for emit, function in [
        (emit_runtime, "enter"),
        (emit_xla_door, "handle"),
        (emit_every_function, "stage0"),
        (emit_large_frame, "large"),
    ]:
        code = compiled(emit, TARGETS[name])
        assert undefined_symbols(code) == []
        assert loader.Library(code, TARGETS[name]).address(function)


@pytest.mark.parametrize(("system", "name"), SYSTEMS)
def test_a_library_call_would_be_seen(monkeypatch, system, name):
    def emit(module):
        with module.function("clear", 2) as code:
            start, size = code.pointer(code.arguments[0]), code.arguments[1]
            code.intrinsic("void", "memset", ("ptr", start), ("i8", 1), ("i64", size), ("i1", 0))

    monkeypatch.setattr(loader.llvm, "get_process_triple", lambda: system)
    assert undefined_symbols(compiled(emit, TARGETS[name])) in ([b"memset"], [b"_memset"])


@on_linux
@pytest.mark.skipif(host_targets()[0].architecture != "x86_64", reason="ARM has one convention")
def test_windows_gets_its_calling_convention(monkeypatch):
    """Its first four arguments are the fourth, third, fifth and sixth of Linux."""

    def emit(module):
        with module.function("digits", 4) as code:
            code.leave(sum(each * 10**i for i, each in enumerate(code.arguments)))

    monkeypatch.setattr(loader.llvm, "get_process_triple", lambda: "x86_64-pc-windows-msvc")
    library = loader.Library(compiled(emit, TARGETS["sse2"]), TARGETS["sse2"])
    digits = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(library.address("digits"))
    assert digits(1, 2, 3, 4, 5, 6) == 6534


OVERFLOW = """
import ctypes, resource
import numpy as np
from recurra.backends.cpu import ir, loader, target

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
chosen, victim = target.host_targets()[0], np.zeros(1 << 20)
module = ir.Module(chosen, victim.dtype)
with module.function("overflow", 1) as code:
    code.publish(code.stack(code.stack(8) - code.arguments[0]), 1)
library = loader.Library(loader.compile_object(str(module), chosen), chosen)
ctypes.CFUNCTYPE(None, ctypes.c_int64)(library.address("overflow"))(victim[1 << 19 :].ctypes.data)
"""


@on_linux
def test_a_frame_cannot_step_over_the_end_of_the_stack():
    """This one reaches as far as an array, which it would otherwise write to."""
    assert subprocess.run([sys.executable, "-c", OVERFLOW]).returncode == -signal.SIGSEGV


def arm_system(has_dots, has_bfloat16):
    """The three systems' functions, with the numbers and names from their headers."""

    def getauxval(entry):
        others = (1 << 64) - 1 - {16: 1 << 20, 26: 1 << 14}[entry]
        return others | {16: has_dots << 20, 26: has_bfloat16 << 14}[entry]

    def sysctlbyname(name, answer, size, new, new_size):
        assert (size[0], new, new_size.value) == (ctypes.sizeof(answer.contents), None, 0)
        known = {
            b"hw.optional.arm.FEAT_DotProd": has_dots,
            b"hw.optional.arm.FEAT_BF16": has_bfloat16,
        }
        answer[0] = known[name]

    present = {43: has_dots, 68: has_bfloat16}.get
    return SimpleNamespace(
        getauxval=getauxval, sysctlbyname=sysctlbyname, IsProcessorFeaturePresent=present
    )


@pytest.mark.parametrize("extensions", [(), ("dotprod",), ("bf16",), ("dotprod", "bf16")], ids=str)
@pytest.mark.parametrize(
    ("platform", "triple"),
    [
        ("linux", "aarch64-unknown-linux-gnu"),
        ("darwin", "arm64-apple-darwin23.0.0"),
        ("win32", "aarch64-pc-windows-msvc"),
        ("freebsd14", "aarch64-unknown-freebsd14.0"),
    ],
)
def test_arm_extensions_are_asked_of_the_system(platform, triple, extensions):
    system = arm_system("dotprod" in extensions, "bf16" in extensions)
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(target.llvm, "get_process_triple", lambda: triple)
        changes.setattr(sys, "platform", platform)
        changes.setattr(ctypes, "CDLL", lambda name: system)
        found = host_targets.__wrapped__()
    expected = () if platform == "freebsd14" else extensions
    assert found == (TARGETS["neon"]._replace(extensions=expected),)


@pytest.mark.parametrize("triple", ["i686-pc-windows-msvc", "riscv64-unknown-linux-gnu"])
def test_other_cpus_are_told_of_the_interpreter(monkeypatch, triple):
    monkeypatch.setattr(target.llvm, "get_process_triple", lambda: triple)
    with pytest.raises(rc.ArgumentError, match=r"no kernels for .* CPUs.*interpreter"):
        host_targets.__wrapped__()
