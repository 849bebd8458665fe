"""The gradient checker passes right gradients, and catches slightly wrong ones."""

import numpy as np
import pytest
from support import normal

import recurra as rc
from recurra.testing import check_gradients


def layer(x, w):
    return np.tanh(x @ w)


def layer_gradient(seed, x, w):
    inner = seed * (1 - layer(x, w) ** 2)
    return inner @ w.T, x.T @ inner


def draw(size):
    random = np.random.default_rng(size)
    return normal(random, (5, size)), normal(random, (size, size), scale=size**-0.5)


@pytest.mark.parametrize("size", [1, 6, 200])
@pytest.mark.parametrize("seed", range(3))
def test_a_tenth_of_a_percent_is_caught(size, seed):
    def wrong(*arguments):
        x, w = layer_gradient(*arguments)
        return x, 1.001 * w

    check_gradients(layer, layer_gradient, *draw(size), seed=seed)
    with pytest.raises(AssertionError, match=r"The gradient of arguments\[1\]"):
        check_gradients(layer, wrong, *draw(size), seed=seed)


def test_one_wrong_element_is_named():
    def wrong(*arguments):
        x, w = layer_gradient(*arguments)
        x[3, 2] *= 1.001
        return x, w

    with pytest.raises(AssertionError, match=r"arguments\[0\] at \[3, 2\]"):
        check_gradients(layer, wrong, *draw(6))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_scale_of_the_numbers_does_not_matter(scale):
    x = scale * np.array([0.5, -1.5, 2.0])
    check_gradients(lambda x: x**3, lambda seed, x: 3 * seed * x**2, x)
    with pytest.raises(AssertionError):
        check_gradients(lambda x: x**3, lambda seed, x: 3.003 * seed * x**2, x)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (np.exp, 1e-12),
        (np.exp, 1e-6),
        (lambda x: np.exp(x) - 1, 1e-6),
        (lambda x: np.exp(x).sum() + 1e5, 0.1),
    ],
)
def test_a_step_that_is_lost_in_rounding_grows(function, scale, seed):
    x = normal(np.random.default_rng(seed), 40, scale=scale)
    check_gradients(function, lambda seed, x: (seed * np.exp(x),), x, seed=seed)
    with pytest.raises(AssertionError):
        check_gradients(function, lambda seed, x: 1.001 * seed * np.exp(x), x, seed=seed)


def test_a_gradient_that_is_zero_but_for_rounding():
    x = normal(np.random.default_rng(0), 5)
    check_gradients(lambda shift: rc.softmax(x + shift), lambda seed, shift: None, 0.3)
    with pytest.raises(AssertionError):
        check_gradients(lambda shift: rc.softmax(x + shift), lambda seed, shift: 1e-6, 0.3)


def test_nests_ragged_arrays_and_other_arguments():
    def cell(p, x, h):
        h = rc.tanh(x @ p["w"] + p["leak"] * h)
        return h, h

    def gradient(seeds, params, x, h, reverse):
        return *rc.vjp(cell, params, x, h, reverse=reverse)[1](*seeds)[:3], None

    x, w = (each.astype(np.float32) for each in draw(3))
    with rc.backend("interpreter"):
        check_gradients(
            lambda params, x, h, reverse: rc.scan(cell, params, x, h, reverse=reverse),
            gradient,
            {"w": w, "leak": 0.5},
            rc.Ragged(x, [0, 2, 5]),
            np.ones(3),
            True,
        )


def test_the_caller_s_arrays_are_safe_from_functions_that_write():
    x = np.array([1.0, 2.0])
    check_gradients(lambda x: np.square(x, out=x), lambda seed, x: np.multiply(x, 2 * seed, x), x)
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda seed, x, w: (layer_gradient(seed, x, w)[0], None), "is 0, but finite differences"),
        (lambda seed, x, w: (x * np.nan, w), "is nan"),
        (lambda seed, x, w: (x.T, w), r"has shape \(2, 5\), expected \(5, 2\)"),
        (lambda seed, x, w: x, "expected one for each of 2 arguments"),
    ],
)
def test_malformed_gradients_fail(gradient, message):
    with pytest.raises(AssertionError, match=message):
        check_gradients(layer, gradient, *draw(2))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (np.sin, np.arange(3), "arguments has no floats"),
        (np.argmax, np.ones(3), "function returns no floats"),
        (lambda x: x + 1e10, np.ones(3), "too rough"),
        (np.float32, np.ones(3), "too coarse"),
        (lambda x: x + np.inf, np.ones(3), "not finite"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(function, argument, message):
    with pytest.raises(rc.RecurraError, match=message):
        check_gradients(function, lambda seed, x: None, argument)
