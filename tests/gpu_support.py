"""Run Triton's kernels, on a card or else in Triton's interpreter, beside our own interpreter."""

from functools import partial

import numpy as np
import optree
import pytest
import torch
from support import assert_close, random_like

import recurra as rc

pytest.importorskip("triton")

from recurra.backends.gpu import executable, launches, replay

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_card = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no GPU")
DIFFERENTIATED = ("params", "inputs", "state", "static", "reset_state")


@pytest.fixture(params=["resident", "stepwise"])
def each_form(request, monkeypatch):
    """With no card, a graph is a function that makes its launches again."""
    monkeypatch.setattr(executable, "is_resident", lambda *_: request.param == "resident")
    if DEVICE.type == "cpu":
        monkeypatch.setattr(replay, "can_record", lambda _: True)
        monkeypatch.setattr(replay, "record", lambda works: [partial(each, 0) for each in works])
    return request.param


@pytest.fixture
def halved(monkeypatch):
    """As under autocast on a card. The CPU has no product from bfloat16 to float32."""

    def multiply(left, right, result):
        assert left.dtype is right.dtype is torch.bfloat16
        torch.bmm(left.float(), right.float(), out=result)

    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: True)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(launches, "_multiply", multiply)


def on_device(nest, requires_grad=False):
    def move(leaf):
        if isinstance(leaf, rc.Ragged):
            return leaf.with_values(move(leaf.values))
        if not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        return torch.tensor(leaf, device=DEVICE, requires_grad=requires_grad)

    return optree.tree_map(move, nest)


def rows_of(nest):
    return [x.values if isinstance(x, rc.Ragged) else x for x in optree.tree_leaves(nest)]


def on_host(nest):
    return optree.tree_map(lambda leaf: leaf.detach().cpu(), nest)


def check_on_triton(cell, params, inputs, state, tolerance=None, infers=True, **options):
    """Values and every gradient, against the interpreter in NumPy."""
    given = {"params": params, "inputs": inputs, "state": state} | options
    with rc.backend("interpreter"):
        expected, pullback = rc.vjp(cell, **given)
    cotangents = [random_like(np.random.default_rng(1), each) for each in expected]
    if isinstance(inputs, rc.Ragged):
        cotangents[0] = optree.tree_map(inputs.with_values, cotangents[0])
    names = [name for name in DIFFERENTIATED if name in given]
    wanted = rows_of([getattr(pullback(*cotangents), name) for name in names])

    moved = {name: on_device(value, name in names) for name, value in given.items()}
    with rc.backend("triton"):
        results = rows_of(rc.scan(cell, **moved))
        if infers:
            with torch.no_grad():
                assert_close(on_host(rows_of(rc.scan(cell, **moved))), rows_of(expected), tolerance)
    assert_close(on_host(results), rows_of(expected), tolerance)
    leaves, seeds = rows_of([moved[name] for name in names]), rows_of(on_device(cotangents))
    found = torch.autograd.grad(results, leaves, seeds, materialize_grads=True)
    for got, leaf in zip(on_host(found), wanted, strict=True):
        # A gradient can be zero but for rounding, hence the floor.
        limit = (tolerance or np.finfo(leaf.dtype).eps * 200) * (np.abs(leaf).max(initial=0) + 1e-2)
        np.testing.assert_allclose(got, leaf, rtol=0, atol=limit, equal_nan=False)
