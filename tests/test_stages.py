"""Cells whose work is cut into stages in unusual ways."""

from functools import partial

import numpy as np
import pytest
from support import check_against_loop, normal
from test_cells import TORCH

import recurra as rc


def check(cell, steps, batch):
    random = np.random.default_rng(0)
    params = {"w": normal(random, (2, 3, 3)), "b": normal(random, (2, 3))}
    x, state = normal(random, (steps, batch, 3)), normal(random, (batch, 3))
    check_against_loop(partial(cell, rc), partial(cell, TORCH), params, x, state)


@pytest.mark.parametrize(("steps", "batch"), [(2, 2), (5, 9)])
def test_two_sums_with_the_same_biases(steps, batch):
    def cell(m, p, x, h):
        first, second = (v @ w + p["b"][0] + p["b"][1] for v, w in zip((x, h), p["w"], strict=True))
        return m.tanh(first), m.tanh(second) * (p["b"][0] + p["b"][1])

    check(cell, steps, batch)


def test_a_long_cell_is_cut_into_short_stages():
    def cell(m, p, x, h):
        for _ in range(130):
            h, x = h * 0.99 + x, -x * 0.9
        return x, m.tanh(h @ p["w"][0])

    check(cell, 2, 2)
    arguments = {"w": np.ones((2, 3, 3))}, np.ones((2, 2, 3)), np.ones(3)
    assert rc.explain(partial(cell, rc), *arguments).count("stage of width 3") > 4


def test_a_cell_that_falls_into_too_many_parts():
    def cell(_, x, h):
        h = rc.concatenate([h[i] * x[0] for i in range(400)])
        for _ in range(300):
            h = rc.tanh(h)
        return h, h

    with pytest.raises(rc.TraceError, match="over 100,000 operations"):
        rc.scan(cell, (), np.ones((1, 1, 1)), np.ones(400))
