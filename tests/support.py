"""Comparisons, random arrays, and a plain PyTorch loop that shares nothing with Recurra."""

import os

import numpy as np
import optree
import pytest
import torch

import recurra as rc

TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-10}


def plain(value):
    if isinstance(value, rc.Ragged):
        return value.values
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def assert_close(actual, expected, tolerance=None):
    """Each array must match to a fraction of its largest expected value."""
    leaves, tree = optree.tree_flatten(expected)
    for name, got, wanted in zip(tree.paths(), tree.flatten_up_to(actual), leaves, strict=True):
        got, wanted = plain(got), plain(wanted)
        assert got.shape == wanted.shape, name
        assert np.isfinite(wanted).all(), name
        limit = (tolerance or TOLERANCE[got.dtype]) * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=str(name))


def assert_same_bits(actual, expected):
    leaves, tree = optree.tree_flatten(expected)
    for got, wanted in zip(tree.flatten_up_to(actual), leaves, strict=True):
        np.testing.assert_array_equal(plain(got), plain(wanted), strict=True)
        assert plain(got).tobytes() == plain(wanted).tobytes()


def normal(random, shape, dtype=np.float64, scale=1.0):
    return (scale * random.standard_normal(shape)).astype(dtype)


def random_like(random, nest):
    return optree.tree_map(lambda leaf: normal(random, plain(leaf).shape, plain(leaf).dtype), nest)


def restrided(random, array):
    """The same values, laid out in memory in some other way."""
    match random.integers(6):
        case 0:
            return np.asfortranarray(array)
        case 1:
            return np.flip(np.flip(array).copy())
        case 2:
            return np.flip(np.flip(array, 0).copy(), 0)
        case 3:
            return np.repeat(array, 2, axis=-1)[..., ::2]
        case 4:
            inner = tuple(slice(1, size + 1) for size in array.shape)
            return np.pad(array, 1, constant_values=np.nan if array.dtype.kind == "f" else 0)[inner]
    return array


def tensors(nest):
    """Float64 leaves, so that the reference's own rounding does not count."""
    return optree.tree_map(
        lambda x: torch.tensor(np.array(x, np.float64), requires_grad=True), nest
    )


def gradients(results, cotangents, leaves):
    pairs = zip(optree.tree_leaves(results), optree.tree_leaves(cotangents), strict=True)
    loss = sum((result * torch.tensor(np.array(seed, np.float64))).sum() for result, seed in pairs)
    if torch.is_tensor(loss) and loss.requires_grad:
        loss.backward()
    return optree.tree_map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, leaves)


def loop(cell, params, x, state, *, lengths=None, mask=None, resets=None, **options):
    """What `scan` means, for one sequence and one step at a time."""
    steps, batch = optree.tree_leaves(x)[0].shape[:2]
    reverse, static, fresh = (options.get(name) for name in ("reverse", "static", "reset_state"))
    fresh = optree.tree_map(torch.zeros_like, state) if fresh is None else fresh

    def row(nest, b):
        return optree.tree_map(lambda leaf: leaf if leaf.ndim == 1 else leaf[b], nest)

    def blank(leaf, *leading):
        return torch.zeros(*leading, leaf.shape[-1], dtype=torch.float64)

    extra = [] if static is None else [static]
    sample, _ = cell(params, *optree.tree_map(blank, [x, state, *extra]))
    outputs = optree.tree_map(lambda leaf: blank(leaf, steps, batch), sample)
    final = optree.tree_map(lambda leaf: blank(leaf, batch), state)
    for b in range(batch):
        h, times = row(state, b), range(steps if lengths is None else lengths[b])
        for t in reversed(times) if reverse else times:
            marked = resets is not None and resets[t, b]
            if marked and not reverse:
                h = row(fresh, b)
            if mask is None or mask[t, b]:
                y, h = cell(params, row(row(x, t), b), h, *row(extra, b))
                for whole, part in zip(*map(optree.tree_leaves, (outputs, y)), strict=True):
                    whole[t, b] = part
            if marked and reverse and t > 0:
                h = row(fresh, b)
        for whole, part in zip(*map(optree.tree_leaves, (final, h)), strict=True):
            whole[b] = part
    return outputs, final


def check_against_loop(cell, reference, params, x, state, random=None, **options):
    """Compare `scan`, `vjp` and every gradient with autograd through `loop`."""
    random = random or np.random.default_rng(1)
    given = {"params": params, "inputs": x, "state": state}
    given |= {name: options[name] for name in ("static", "reset_state") if name in options}
    leaves = tensors(given)
    settings = options | {name: leaves[name] for name in options if name in leaves}
    expected = loop(reference, leaves["params"], leaves["inputs"], leaves["state"], **settings)
    results, pullback = rc.vjp(cell, params, x, state, **options)
    assert_close(results, expected)
    assert_close(rc.scan(cell, params, x, state, **options), expected)
    cotangents = random_like(random, results)
    found = pullback(*cotangents)._asdict()
    assert_close({name: found[name] for name in given}, gradients(expected, cotangents, leaves))


def soaked(values):
    """Parameters that only the long trials take."""
    return [pytest.param(each, marks=pytest.mark.soak) for each in values]


def require(wheel):
    if not wheel.exists():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{wheel} is missing. Run `make test`, which downloads it.")
    return wheel
