"""Kernels against the interpreter, on cells drawn at random."""

import numpy as np
import optree
import pytest
from support import assert_close, assert_same_bits, normal, random_like

import recurra as rc
from recurra.backends.cpu.target import host_targets

UNARY = [rc.tanh, rc.sigmoid, rc.relu, rc.softsign, rc.erf, rc.softmax, rc.softplus, abs]
BINARY = [
    np.add,
    np.add,
    np.subtract,
    np.multiply,
    rc.maximum,
    lambda x, y: rc.where(x > 0.1, x, y),
]


def random_cell(seed):
    """A cell that makes the same choices each time that it is traced, from one flat parameter."""

    def cell(p, x, state, static):
        random, pool = np.random.default_rng(seed), [*x, *state, static]

        def pick(options):
            return options[random.integers(len(options))]

        def weight(*shape):
            start = random.integers(len(p) - np.prod(shape))
            return p[start : start + np.prod(shape)].reshape(shape)

        def multiply(value, width):
            return value @ (
                weight(len(value), width) if pick([0, 1]) else weight(width, len(value)).T
            )

        def fit(value, width):
            if len(value) > width and pick([0, 1]):
                start = random.integers(len(value) - width + 1)
                return value[start : start + width]
            return value if len(value) == width else multiply(value, width)

        for _ in range(random.integers(4, 16)):
            a, b = pick(pool[-4:]), pick(pool)
            match random.integers(8):
                case 0:
                    pool.append(pick(UNARY)(a))
                case 1 | 2:
                    pool.append(pick(BINARY)(a, fit(b, pick([len(a), len(a), 1]))))
                case 3:
                    width = random.integers(1, 40)
                    pool.append(multiply(a, width) + multiply(b, width) + weight(width))
                case 4:
                    pool.append(rc.concatenate([a, b])[:60])
                case 5:
                    pool.append(a[random.integers(len(a)) :][: random.integers(1, 30)])
                case 6:
                    pool.append(pick([rc.sum, rc.mean, rc.max])(a * weight(len(a))))
                case 7:
                    pool.extend(rc.split(multiply(a, 3 * len(state[0])), 3))
        states = tuple(rc.tanh(fit(pick(pool[-5:]), len(each))) for each in state)
        return (pool[-1], pick([*pool, *states])), states

    return cell


def check_random_cell(seed):
    random = np.random.default_rng([seed, 1])
    steps, batch = random.integers(1, 10), random.choice([1, 3, 5, 7, 15])

    def rows(*leading):
        return normal(random, (*leading, random.integers(1, 36)))

    arguments = (
        normal(random, 8000, scale=0.3),
        (rows(steps, batch), rows(steps, batch)),
        (rows(batch), rows()),
    )
    options = {
        "static": rows(batch),
        "mask": random.random((steps, batch)) < 0.9 if seed % 2 else None,
        "resets": random.random((steps, batch)) < 0.2 if seed % 3 else None,
        "reverse": seed % 5 == 0,
    }
    with rc.backend("interpreter"):
        expected, pullback = rc.vjp(random_cell(seed), *arguments, **options)
    cotangents = random_like(random, expected)
    with rc.backend(random.choice([target.name for target in host_targets()])):
        results, compiled = rc.vjp(random_cell(seed), *arguments, **options)
        assert_close(rc.scan(random_cell(seed), *arguments, **options), expected)
    assert_close(results, expected)
    found, wanted = (optree.tree_leaves(each(*cotangents)) for each in (compiled, pullback))
    for got, leaf in zip(found, wanted, strict=True):
        # A gradient can be zero but for rounding, hence the floor.
        np.testing.assert_allclose(got, leaf, rtol=0, atol=1e-10 * np.abs(leaf).max() + 1e-13)


@pytest.mark.parametrize("seed", range(15))
def test_a_frozen_cell_gives_the_same_bits_in_any_batch(seed):
    random = np.random.default_rng([seed, 2])
    params, state = normal(random, 8000, np.float32, 0.3), (np.ones(9, np.float32),) * 2
    layer = rc.Layer(random_cell(seed), params, state)
    x, static = tuple(normal(random, (2, 3, 12, 20))), np.ones(5)
    layer.explain(x, static=static)
    frozen = layer.freeze()
    outputs, _ = frozen(x, static=static)
    alone, _ = frozen(tuple(each[:, :1] for each in x), static=static)
    assert_same_bits(alone, tuple(each[:, :1] for each in outputs))


@pytest.mark.parametrize("seed", range(60))
def test_kernels_match_the_interpreter(seed):
    check_random_cell(seed)
