"""Kernels compile for an H100 and fit on it. This needs no card."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import gpu_limits
import numpy as np
import pytest
import torch
from gpu_support import DEVICE, each_form, halved, on_device, rows_of  # noqa: F401
from test_cells import CELLS, draw

import recurra as rc
import recurra.torch
from benchmarks.contenders.recurra_torch import NormGRU
from recurra.backends.gpu import launches
from recurra.backends.gpu.kernels import Kernel
from recurra.backends.gpu.mathematics import LOWERINGS
from recurra.compiler.primitives import ELEMENTWISE

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="the card itself loads the kernels")
REGISTERS, SHARED_BYTES, THREADS = 65536, 227 << 10, 1024
# A few words in the first cache cost nothing that can be measured. Spilled weights are kilobytes.
SPILLED_BYTES = 64


@pytest.fixture(scope="module")
def compiler():
    with ProcessPoolExecutor(1, get_context("spawn"), gpu_limits.stop_interpreting) as pool:
        yield pool


@pytest.fixture
def kernels(monkeypatch):
    """Those that calls would launch. Nothing runs."""
    seen = {}
    monkeypatch.setattr(Kernel, "launch", lambda kernel, *_: seen.setdefault(kernel))
    monkeypatch.setattr(launches, "_multiply", lambda *_: None)
    with rc.backend("triton"):
        yield seen


def check_limits(compiler, kernels):
    jobs = {x: compiler.submit(gpu_limits.resources, x.name, x.text, x.warps) for x in kernels}
    assert jobs
    for kernel, job in jobs.items():
        registers, spilled, shared, _ = job.result()
        assert 32 * kernel.warps <= min(THREADS, REGISTERS // registers), kernel.name
        assert spilled <= SPILLED_BYTES, kernel.name
        assert shared <= SHARED_BYTES, kernel.name
    return {kernel: job.result() for kernel, job in jobs.items()}


def train(results):
    sum(each.sum() for each in rows_of(results)).backward()


def test_every_primitive_has_a_lowering():
    assert LOWERINGS.keys() == ELEMENTWISE.keys()


@pytest.mark.parametrize(
    ("name", "each_form"),
    [
        # The two forms share the code of a stage, so the quick run gives them the cells in turn.
        pytest.param(name, form, marks=[pytest.mark.soak] * ((i + j) % 2))
        for i, name in enumerate(CELLS)
        for j, form in enumerate(["stepwise", "resident"])
    ],
    indirect=["each_form"],
)
@pytest.mark.usefixtures("each_form")
def test_cells(name, compiler, kernels):
    cell, _, *arguments = draw(name, np.float32, 2, 2)
    train(rc.scan(cell, *on_device(arguments, True)))
    check_limits(compiler, kernels)


@pytest.mark.parametrize(
    ("kind", "hidden", "dtype"),
    [
        ("LSTM", 128, torch.float32),
        pytest.param("GRU", 150, torch.float32, marks=pytest.mark.soak),
        ("GRU", 20, torch.float64),
        ("LSTM", 650, torch.bfloat16),
        pytest.param("RNN", 9000, torch.float32, marks=pytest.mark.soak),
    ],
)
def test_layers(kind, hidden, dtype, compiler, kernels, request):
    if dtype is torch.bfloat16:
        request.getfixturevalue("halved")
    layer = getattr(recurra.torch, kind)(33, hidden, bidirectional=hidden < 999, device="meta")
    layer = layer.to_empty(device=DEVICE).to(torch.promote_types(dtype, torch.float32))
    layer(layer.bias_ih_l0.new_zeros(2, 2, 33))[0].sum().backward()
    for kernel, (*_, code) in check_limits(compiler, kernels).items():
        # More would mean that Triton moves values between layouts.
        assert kernel.name != "take_steps" or code.count("bar.sync") == 1
    assert any("bfloat16" in each.text for each in kernels) == (dtype is torch.bfloat16)


def test_a_recomputed_value_is_rounded_as_it_first_was(compiler, kernels):
    """Or the gradient of a maximum would find no winner. The interpreter never fuses."""
    x = torch.ones(2, 2, 4, requires_grad=True)
    train(rc.scan(lambda _, x, h: (rc.max(0.3 * h + x), h * x), (), x, x[0]))
    for *_, code in check_limits(compiler, kernels).values():
        assert "fma." not in code
        assert "mul.f32" not in code  # The assembler may fuse one that names no rounding.


def test_a_cell_with_layer_norm(compiler, kernels):
    layer = recurra.torch.Recurrent(NormGRU(64, 128)).to(DEVICE)
    train(layer(torch.zeros(2, 2, 64, device=DEVICE), torch.zeros(128, device=DEVICE)))
    assert [each.name for each in check_limits(compiler, kernels)].count("take_steps") == 2
