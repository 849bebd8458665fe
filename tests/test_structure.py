"""Rules that the package keeps about itself."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import recurra as rc
from recurra.backends.cpu import loader
from recurra.backends.cpu.blueprint import Blueprint, Form, Variant
from recurra.backends.cpu.ir import Module
from recurra.backends.cpu.kernel import emit_kernel
from recurra.backends.cpu.mathematics import LOWERINGS
from recurra.backends.cpu.runtime import emit_runtime
from recurra.backends.cpu.target import TARGETS, Caches
from recurra.compiler.autodiff import differentiate
from recurra.compiler.primitives import ELEMENTWISE
from recurra.compiler.program import simplified

PACKAGE = Path(rc.__file__).parent
# Each may import those before it.
ROOMS = [
    "errors",
    "limits",
    "hosting",
    "pytrees",
    "arrays",
    "ragged",
    "sequences",
    "nests",
    "sharing",
    "compiler",
    "language",
    "numpy_functions",
    "activations",
    "sizes",
    "contracts",
    "layouts",
    "equations",
    "cells",
    "layer_options",
    "dialects",
    "onnx_attributes",
    "naming",
    "gates",
    "recognition",
    "conversion",
    "onnx_graphs",
    "backends",
    "network",
    "description",
    "hosts",
    "arguments",
    "pullback",
    "hosted_pullback",
    "runner",
    "templates",
    "designs",
    "engine",
    "conventions",
    "keras_outputs",
    "calling",
    "portable",
    "frozen",
    "files",
    "layers",
    "stacks",
    "loading",
    "testing",
    "ops",
    "onnx",
    "torch",
    "cli",
    "__main__",
]


def imported_rooms(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".")[1] for each in node.names if "recurra." in each.name)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("recurra"):
            yield from (f"{node.module}.{each.name}".split(".")[1] for each in node.names)


def test_imports_run_downwards():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        room = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert set(imported_rooms(path)) <= set(ROOMS[: ROOMS.index(room) + 1]), path


def test_the_built_in_cells_use_only_the_public_language():
    rooms = {"activations", "cells", "equations", "layouts", "sizes"}
    imported = {each for room in rooms for each in imported_rooms(PACKAGE / f"{room}.py")}
    assert imported - rooms == {"language", "arrays", "errors"}


def test_importing_brings_in_no_framework():
    code = "import sys, recurra; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {
        "torch",
        "jax",
        "onnx",
        "onnxruntime",
        "scipy",
        "h5py",
        "safetensors",
        "click",
    } & set(modules)


def test_every_primitive_has_a_lowering():
    assert LOWERINGS.keys() == ELEMENTWISE.keys()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_same_emitter_gives_neon(dtype):
    network = rc.LSTM(5, 7, activation="gelu")._traced.model.network
    program = network._optimised
    backward = simplified(differentiate(program, {*program.weights}).backward)
    target, dtype = TARGETS["neon"], np.dtype(dtype)
    modules = [Module(target, dtype) for _ in range(3)]
    emit_runtime(modules[0])
    for module, scan in zip(modules[1:], (*program.scans, *backward.scans), strict=True):
        variant = Variant(target, Caches(64 << 10, 1 << 20), dtype, Form.HOISTED)
        emit_kernel(module, Blueprint(scan.step, len(scan.inputs), variant))
    for module in modules:
        code = loader.compile_object(str(module), target)
        assert code[:4] != b"\x7fELF" or int.from_bytes(code[18:20], "little") == 183  # AArch64
        assert len(code) > 1000
