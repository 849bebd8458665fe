"""Triton's kernels among PyTorch's other features, their mathematics, and what they refuse."""

import numpy as np
import pytest
import torch
from exact import EXACT
from gpu_checker import checked  # noqa: F401
from gpu_support import DEVICE, on_device, on_host
from support import assert_close, normal
from torch.nn.utils.rnn import PackedSequence

import recurra as rc
import recurra.torch
from recurra.backends.gpu import kernels

VALUES = np.array([0, -0.0, 1e-30, 1e-5, 0.3, 0.59, 0.61, 1, 7.5, 20, 80, 1e30, np.inf, np.nan])


@pytest.fixture(autouse=True)
def _triton():
    with rc.backend("triton"):
        yield


def cell(w, x, h):
    h = rc.tanh(x + h @ w)
    return h, h


def loop(w, x, h):
    return torch.stack([h := torch.tanh(frame + h @ w) for frame in x])


def scan(w, x, h, **options):
    return rc.scan(cell, w, x, h, **options)[0]


@pytest.fixture
def arguments():
    random = np.random.default_rng(0)
    return on_device([normal(random, shape) for shape in ((4, 4), (3, 2, 4), (2, 4))], True)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_mathematics(dtype, bound):
    x = np.concatenate([VALUES, -VALUES, np.linspace(-30, 30, 4001), np.linspace(-1, 1, 4001)])
    x = x.astype(dtype)[None, None]

    def functions(_, x, h):
        extremes = rc.max(x), rc.maximum(x, 0.5), rc.minimum(x, 0.5), abs(x) ** 1.7
        return ({name: getattr(rc, name)(x) for name in EXACT}, extremes), h

    (found, extremes), _ = on_host(rc.scan(functions, (), on_device(x), on_device(x[0, 0, :1])))
    wide, tiny = x.astype(float), np.finfo(dtype).tiny
    with np.errstate(all="ignore"):
        for name, function in EXACT.items():
            expected = function(wide).astype(dtype)
            np.testing.assert_allclose(found[name], expected, bound, tiny, err_msg=name)
        power = (abs(wide) ** float(dtype(1.7))).astype(dtype)
    for got, wanted in zip(
        extremes, (np.nan, np.maximum(x, 0.5), np.minimum(x, 0.5), power), strict=True
    ):
        np.testing.assert_allclose(got, wanted, bound, tiny)
    assert not (found["sigmoid"] > 1).any()
    assert not (found["tanh"].abs() > 1).any()


def test_a_gradient_may_be_taken_twice_and_outside_the_block(arguments):
    loss = scan(*arguments).sum()
    expected = on_host(torch.autograd.grad(loop(*arguments).sum(), arguments))
    for name in ("triton", "cpu"):
        with rc.backend(name):
            assert_close(on_host(torch.autograd.grad(loss, arguments, retain_graph=True)), expected)


def test_second_derivatives(arguments):
    def curvature(function):
        (slope,) = torch.autograd.grad(function(*arguments).sum(), arguments[0], create_graph=True)
        return on_host(torch.autograd.grad(slope.square().sum(), arguments))

    assert_close(curvature(scan), curvature(loop))


def test_gradients_for_each_sample(arguments):
    w, x, h = arguments

    def each(function):
        gradient = torch.func.grad(lambda w, x: function(w, x, h).sum())
        return on_host(torch.vmap(gradient, (None, 0))(w, torch.stack([x, -x])))

    assert_close(each(scan), each(loop))


def test_a_compiled_model_holds_one_operator():
    torch.manual_seed(0)
    layer = recurra.torch.Recurrent(torch.nn.GRUCell(3, 4)).to(DEVICE)
    x, lengths = torch.randn(3, 2, 3, device=DEVICE), torch.tensor([3, 1])

    def gradients(function):
        loss = function(x, lengths=lengths)[0].sin().sum()
        return on_host(torch.autograd.grad(loss, [*layer.parameters()]))

    found = gradients(torch.compile(layer, fullgraph=True, backend="aot_eager"))
    with rc.backend("interpreter"):
        assert_close(found, gradients(layer))


def test_explain(arguments):
    text = rc.explain(cell, *arguments, wrt="params")
    assert "back end: triton" in text
    assert "one launch for all steps" in text
    assert "weight gradients, by cuBLAS: [4, 4]" in text
    wide = [torch.zeros(shape, device=DEVICE) for shape in ((999, 999), (3, 2, 999), (999,))]
    assert "replayed as a CUDA graph" in rc.explain(cell, *wide)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [1, 4]}, r"lengths\[1\] is 4, expected 0 to steps=3"),
        ({"lengths": [1.0, 2.0]}, "lengths"),
        ({"lengths": [True, True]}, "lengths"),
        ({"lengths": [1]}, "lengths has 1 entries"),
        ({"mask": np.ones((2, 3), bool)}, "mask has shape .* transposed"),
        ({"resets": np.full((3, 2), 0.5)}, "resets holds 0.5"),
    ],
)
def test_bad_rows(arguments, options, message):
    options = {name: torch.tensor(value, device=DEVICE) for name, value in options.items()}
    with pytest.raises(rc.RecurraError, match=message):
        scan(*arguments, **options)


def test_bad_layers():
    layer, x = recurra.torch.GRU(3, 4).to(DEVICE), torch.zeros(4, 3, device=DEVICE)
    order = torch.tensor([1, 1], device=DEVICE)
    with pytest.raises(rc.ShapeError, match="sorted_indices"):
        layer(PackedSequence(x, torch.tensor([2, 2]), order, order))
    with pytest.raises(rc.ShapeError, match="batch_sizes adds up to 5"):
        layer(PackedSequence(x, torch.tensor([3, 2])))
    with pytest.raises(rc.DTypeError, match=r"input is torch\.float64"):
        layer(x.double())
    layer.weight_hh_l0.data = layer.weight_hh_l0.data[:6]
    with pytest.raises(rc.ShapeError, match="weight_hh_l0 has shape"):
        layer(x)


def test_what_has_no_kernels(arguments):
    with pytest.raises(rc.ArgumentError, match="checkpoint is True"):
        scan(*arguments, checkpoint=True)
    with pytest.raises(rc.ArgumentError, match="takes only PyTorch's tensors"):
        scan(*(each.numpy() for each in on_host(arguments)))
    with pytest.raises(rc.ArgumentError, match="the tensors are on meta"):
        scan(*(each.to("meta") for each in arguments))
    with pytest.raises(rc.ArgumentError, match="frozen layers run on the CPU"):
        rc.GRU(2, 3).freeze()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the checker is part of Triton's interpreter")
@pytest.mark.parametrize(
    ("width", "old", "new", "message"),
    [
        (11, "tl.debug_barrier()", "pass", "two threads of a program race"),
        (12, "exists, slot)", "exists, slot * 0)", "two programs race"),
        (13, "+ 0 +", "+ 9999999 +", "outside the call's arrays"),
    ],
)
def test_the_checker_can_fail(width, old, new, message, monkeypatch):
    def broken(name, text, warps):
        return kernels.Kernel(name, text.replace(old, new), warps)

    monkeypatch.setattr(kernels, "_shared", broken)
    with pytest.raises(Exception, match=message):
        scan(*on_device([np.ones((width, width)), np.ones((2, 2, width)), np.ones(width)]))
