"""The built-in layers against torch.nn, on random sizes and strides, at each vector width."""

import numpy as np
import optree
import pytest
import torch
from support import assert_close, gradients, normal, random_like, restrided, soaked, tensors

import recurra as rc

WIDTHS = [1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 48, 65, 100]


def draw_layer(random, kind, dtype):
    inputs, hidden = map(int, random.choice(WIDTHS, 2))
    options = {
        "num_layers": int(random.integers(1, 4)),
        "bidirectional": bool(random.integers(2)),
        "bias": bool(random.integers(4)),
    }
    if kind == "LSTM" and hidden > 1 and random.integers(2):
        options["proj_size"] = int(random.integers(1, hidden))
    ours, theirs = dict(options), dict(options)
    if kind == "RNN":
        ours["activation"] = theirs["nonlinearity"] = str(random.choice(["tanh", "relu"]))
    layer = getattr(rc, kind)(inputs, hidden, **ours, dtype=dtype, seed=random)
    reference = getattr(torch.nn, kind)(inputs, hidden, **theirs, dtype=torch.float64)
    reference.load_state_dict({name: torch.tensor(array) for name, array in layer.params.items()})
    return layer, reference


def run_torch(reference, x, state, lengths):
    """torch.nn refuses empty sequences, so each of the others runs alone."""
    width = (reference.proj_size or reference.hidden_size) * (1 + reference.bidirectional)
    outputs = torch.zeros(*x.shape[:2], width, dtype=x.dtype)
    final = optree.tree_map(torch.clone, state)
    for b, length in enumerate(lengths):
        if length:
            start = optree.tree_map(lambda part, b=b: part[:, b], state)
            outputs[:length, b], end = reference(x[:length, b], start)
            for whole, part in zip(*map(optree.tree_leaves, (final, end)), strict=True):
                whole[:, b] = part
    return outputs, final


def check(random, layer, reference, steps, batch, ragged):
    lengths = random.integers(0, steps + 1, batch) if ragged else np.full(batch, steps)
    x = normal(random, (steps, batch, layer.input_size), layer.dtype)
    state = random_like(random, layer.initial_state(batch))
    leaves = tensors((x, state))
    expected = run_torch(reference, *leaves, lengths)

    def shuffled(nest):
        return optree.tree_map(lambda leaf: restrided(random, leaf), nest)

    layer.params = shuffled(layer.params)
    options = {"lengths": lengths if ragged else None}
    results, pullback = layer.vjp(*shuffled((x, state)), **options)
    assert_close(results, expected)
    assert_close(layer.freeze()(*shuffled((x, state)), **options), expected)
    cotangents = random_like(random, results)
    found = pullback(*shuffled(cotangents))
    reference.zero_grad()
    wanted = gradients(expected, cotangents, (dict(reference.named_parameters()), *leaves))
    assert_close((found.params, found.inputs, found.state), wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("seed", [0, *soaked(range(1, 10))])
def test_random_layers(each_target, kind, dtype, seed):
    random = np.random.default_rng([seed, np.dtype(dtype).itemsize, *(each_target + kind).encode()])
    layer, reference = draw_layer(random, kind, dtype)
    for steps, batch in [(0, 3), (3, 0), (1, 1), (2, 2), (9, 1), (5, 23)]:
        check(random, layer, reference, steps, batch, ragged=False)
    for _ in range(4):
        check(random, layer, reference, *random.integers(1, 14, 2), ragged=True)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_the_interpreter(kind):
    random = np.random.default_rng(list(kind.encode()))
    with rc.backend("interpreter"):
        for _ in range(4):
            check(random, *draw_layer(random, kind, np.float64), 6, 5, ragged=True)


@pytest.mark.parametrize(
    ("kind", "inputs", "hidden", "steps", "batch"),
    [
        ("GRU", 5, 12, 7, 150),  # Several groups of sequences.
        ("LSTM", 3, 9, 450, 2),  # Several chunks of steps.
        ("LSTM", 70, 300, 5, 11),  # Weights beyond the second cache.
        ("RNN", 2500, 1100, 3, 7),  # Sums so deep that they are taken in blocks.
    ],
)
def test_large_shapes(kind, inputs, hidden, steps, batch):
    random = np.random.default_rng(0)
    layer = getattr(rc, kind)(inputs, hidden, seed=0)
    reference = getattr(torch.nn, kind)(inputs, hidden, dtype=torch.float64)
    reference.load_state_dict({name: torch.tensor(array) for name, array in layer.params.items()})
    for ragged in (False, True):
        check(random, layer, reference, steps, batch, ragged)


def test_the_comparison_can_fail():
    expected = np.linspace(-1, 1, 9, dtype=np.float32)
    with pytest.raises(AssertionError):
        assert_close(expected + np.float32(2e-5), expected)
