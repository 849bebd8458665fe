"""Huge numbers, infinities and NaN act as in NumPy, and stay in their own sequence."""

from itertools import product

import numpy as np
import optree
import pytest
import torch
from support import TOLERANCE, assert_same_bits, normal, random_like

import recurra as rc
from recurra.compiler.primitives import ELEMENTWISE
from recurra.compiler.values import elementwise

DTYPES = [np.float32, np.float64]


def specials(dtype):
    largest = np.finfo(dtype).max
    sizes = np.array([0, 0.5, 1, 3, 1e4, largest**0.75, largest / 2, np.inf], dtype)
    return np.concatenate([sizes, -sizes, [np.nan]], dtype=dtype)


def assert_alike(found, expected, dtype, floor):
    """NaN and each infinity in the same places, and the rest close."""

    def compare(path, wanted, got):
        tolerance = 100 * TOLERANCE[np.dtype(dtype)]
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * floor, err_msg=str(path))

    optree.tree_map_with_path(compare, expected, found)


def every_primitive(p, x, h):
    """Each has inputs of its own, so that its gradients are not added to another's."""
    return {kind: elementwise(kind, *operands) for kind, operands in x.items()}, h


@pytest.fixture
def _no_denormals():
    """NumPy then flushes them as kernels do, which decides whether 1 / huge * inf is NaN."""
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


@pytest.mark.usefixtures("_no_denormals")
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_primitive_and_its_derivative(each_target, dtype):
    grid = np.array([*product(specials(dtype), repeat=3)]).T.reshape(3, 1, -1, 1)
    x = {kind: tuple(grid[: primitive.arity]) for kind, primitive in ELEMENTWISE.items()}
    (outputs, _), pullback = rc.vjp(every_primitive, None, x, None)
    with np.errstate(all="ignore"):
        expected = {kind: ELEMENTWISE[kind].meaning(*x[kind]).astype(dtype) for kind in x}
    assert_alike(outputs, expected, dtype, floor=1e-25)
    with rc.backend("interpreter"):
        _, reference = rc.vjp(every_primitive, None, x, None)
    seeds = dict.fromkeys(x, grid[2])
    assert_alike(pullback(seeds).inputs, reference(seeds).inputs, dtype, floor=1e-25)


def shortcuts(p, x, h):
    """What algebra on finite numbers would simplify."""
    powers = [x**exponent for exponent in (0, 1, 2, 3, 0.5, -1, -2)]
    return [x * 0, 0 / x, x - x, x / x, x == x, (x + 1) - x, rc.where(x, 1, 2), *powers], h


def activations(p, x, h):
    names = "relu leaky_relu elu softplus softsign silu gelu hard_sigmoid hard_tanh log_sigmoid"
    return {name: getattr(rc, name)(x) for name in names.split()}, h


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cell", [shortcuts, activations])
def test_expressions_on_special_values(each_target, cell, dtype):
    x = specials(dtype).reshape(1, -1, 1)
    with np.errstate(all="ignore"):
        expected = optree.tree_map(dtype, cell(None, x, None)[0])
    assert_alike(rc.scan(cell, None, x, None)[0], expected, dtype, floor=1e-25)


def reductions(p, x, h):
    return [rc.sum(x), rc.max(x), rc.softmax(x), rc.layer_norm(x), x @ p], h


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_special_value_at_each_place_of_a_row(each_target, dtype):
    random, width = np.random.default_rng(0), 19
    values = np.array([np.nan, np.inf, -np.inf, 1e15, -1e15], dtype)
    x = np.where(np.eye(width), values[:, None, None], normal(random, (width, width), dtype))
    x = np.concatenate([x, np.broadcast_to(values[:3, None, None], (3, width, width))])
    # An infinity times one of these zeros is NaN.
    weight = normal(random, (width, 5), dtype) * (random.random((width, 5)) < 0.8)
    with np.errstate(all="ignore"):
        expected = reductions(weight, x, None)[0]
    assert_alike(rc.scan(reductions, weight, x, None)[0], expected, dtype, floor=1)


LAYERS = {
    "gru": (rc.GRU, {"reset_after": False}),
    "lstm": (rc.LSTM, {}),
    "relu": (rc.RNN, {"activation": "relu", "bidirectional": True}),
}


@pytest.mark.parametrize(
    ("name", "dtype", "steps", "batch"),
    [("gru", np.float32, 3, 4), ("lstm", np.float32, 4, 11), ("relu", np.float64, 7, 5)],
)
def test_one_sequence_of_a_layer_goes_wrong(each_target, name, dtype, steps, batch):
    random, (kind, options) = np.random.default_rng(0), LAYERS[name]
    layer = kind(3, 5, dtype=dtype, seed=0, **options)
    x, state = normal(random, (steps, batch, 3), dtype), layer.initial_state(batch)
    state = random_like(random, state)
    usual, tree = optree.tree_flatten((x, state, random_like(random, layer.vjp(x, state)[0])))

    def run(leaves):
        x, state, cotangents = tree.unflatten(leaves)
        results, pullback = layer.vjp(x, state)
        gradients = pullback(*cotangents)
        return results, gradients.inputs, gradients.state

    def without(sequence, nest):
        return optree.tree_map(lambda array: np.delete(array, sequence, -2), nest)

    clean = run(usual)
    for index, value in product(range(len(usual)), [np.nan, np.inf, -np.inf, 1e30, -1e30]):
        leaves = [each.copy() for each in usual]
        place = tuple(random.integers(leaves[index].shape))
        leaves[index][place] = value
        found = run(leaves)
        assert_same_bits(without(place[-2], found), without(place[-2], clean))
        with rc.backend("interpreter"), np.errstate(all="ignore"):
            expected = run(leaves)
        sizes = [abs(x[np.isfinite(x)]).max(initial=1) for x in optree.tree_leaves(expected)]
        assert_alike(found, expected, dtype, floor=max(sizes))


def test_infinities_that_cancel_in_the_gradient_of_a_shared_state_give_no_warning():
    _, pullback = rc.vjp(lambda _, x, h: (None, h + x), None, np.ones((1, 2, 1)), np.zeros(1))
    assert np.isnan(pullback(None, np.array([[np.inf], [-np.inf]])).state).all()
