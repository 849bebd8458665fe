"""libnd4j's operators against PyTorch's GRU and finite differences."""

import numpy as np
import pytest
import torch
from support import assert_close, gradients, normal, tensors

import recurra as rc
from recurra.ops import nd4j
from recurra.testing import check_gradients

STEPS, BATCH, INPUT, HIDDEN = 6, 3, 4, 5


def draw(dtype=np.float64):
    random = np.random.default_rng(0)
    shapes = [(STEPS, BATCH, INPUT), (BATCH, HIDDEN), (INPUT, 15), (HIDDEN, 15), (15,)]
    return [normal(random, shape, dtype, 0.6) for shape in shapes]


def torch_gru(x, h, wx, wh, b):
    """libnd4j's gru is torch.nn's with no recurrent bias."""
    params = {"weight_ih_l0": wx.T, "weight_hh_l0": wh.T, "bias_ih_l0": b, "bias_hh_l0": 0 * b}
    module = torch.nn.GRU(INPUT, HIDDEN, dtype=torch.float64)
    return torch.func.functional_call(module, params, (x, h[None]))[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gru_and_its_gradients(dtype, each_backend):
    arguments = draw(dtype)
    leaves, seed = tensors(arguments), normal(np.random.default_rng(1), (STEPS, BATCH, 5), dtype)
    expected = torch_gru(*leaves)
    assert_close(nd4j.gru(*arguments), expected)
    assert_close(list(nd4j.gru_bp(*arguments, seed)), gradients(expected, seed, leaves))


def test_gru_bp_is_the_true_gradient():
    check_gradients(nd4j.gru, lambda seed, *given: nd4j.gru_bp(*given, seed), *draw())


@pytest.mark.parametrize("kind", [bool, np.int8, np.uint16, np.int64, np.float16, np.float64])
def test_x_may_be_of_any_numeric_type(kind):
    x, *rest = draw(np.float32)
    x, seed = np.abs(3 * x).astype(kind), np.ones((STEPS, BATCH, HIDDEN))
    leaves = tensors([x, *rest])
    expected, h = torch_gru(*leaves), nd4j.gru(x, *rest)
    assert h.dtype == np.float32
    assert_close(h, expected)
    found = nd4j.gru_bp(x, *rest, seed)
    assert {each.dtype for each in found} == {seed.dtype}
    assert_close(list(found), gradients(expected, seed, leaves), 1e-5)


def test_gru_cell_resets_before_the_product(each_backend):
    random = np.random.default_rng(0)
    shapes = [(BATCH, INPUT), (BATCH, HIDDEN), (9, 10), (9, 5), (10,), (5,)]
    x, h, w_ru, w_c, b_ru, b_c = arguments = [normal(random, shape) for shape in shapes]
    r, u = np.split(1 / (1 + np.exp(-np.hstack([x, h]) @ w_ru - b_ru)), 2, axis=1)
    c = np.tanh(np.hstack([x, r * h]) @ w_c + b_c)
    assert_close(tuple(nd4j.gru_cell(*arguments)), (r, u, c, u * h + (1 - u) * c))


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (0, (6, 3), r"x has shape \(6, 3\), expected \(steps=6, batch=3, input=4\)"),
        (1, (2, 5), r"hI has shape \(2, 5\), expected \(batch=3, hidden=5\), with batch from x"),
        (2, (15, 4), r"Wx has shape \(15, 4\), expected \(input=4, 3\*hidden=15\).*transposed"),
        (4, (1, 15), r"b has shape \(1, 15\), expected \(3\*hidden=15\)"),
        (5, (6, 3, 4), r"dLdh has shape \(6, 3, 4\), expected \(steps=6, batch=3, hidden=5\)"),
    ],
)
def test_shapes_are_exact(index, shape, message):
    arguments = [*draw(), np.zeros((STEPS, BATCH, HIDDEN))]
    nd4j.gru_bp(*arguments)  # A shortcut must refuse the same.
    arguments[index] = np.zeros(shape)
    with pytest.raises(rc.ShapeError, match=message):
        nd4j.gru_bp(*arguments)
