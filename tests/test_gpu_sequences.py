"""Lengths, masks, resets, layouts and layers in Triton."""

import copy

import numpy as np
import pytest
import torch
from gpu_checker import checked  # noqa: F401
from gpu_support import DEVICE, check_on_triton, each_form, halved, on_device  # noqa: F401
from support import assert_close, normal
from torch.nn.utils.rnn import pack_padded_sequence

import recurra as rc
import recurra.torch

pytestmark = pytest.mark.usefixtures("each_form")
STEPS, BATCH, INPUT, HIDDEN = 5, 4, 3, 6
LENGTHS = np.array([3, 5, 0, 1])


def cell(p, x, h, static):
    h = rc.tanh(x @ p["x"] + h @ p["h"] + static @ p["static"]) * rc.sigmoid(static[:1] + h)
    return (h, h @ p["out"] + 1), h


def arguments(*leading, hidden=HIDDEN):
    random = np.random.default_rng(0)
    shapes = {
        "x": (INPUT, hidden),
        "h": (hidden, hidden),
        "static": (2, hidden),
        "out": (hidden, 2),
    }
    params = {
        name: normal(random, shape, np.float32, hidden**-0.5) for name, shape in shapes.items()
    }
    x, state, static, fresh = (
        normal(random, shape, np.float32)
        for shape in ((*leading, INPUT), (BATCH, hidden), (BATCH, 2), (hidden,))
    )
    flags = {"mask": random.random(leading) < 0.7, "resets": random.random(leading) < 0.4}
    return params, x, state, {"static": static, "reset_state": fresh} | flags


@pytest.mark.parametrize(("reverse", "batch_first"), [(False, True), (True, False)])
def test_what_is_left_out_never_matters(reverse, batch_first):
    params, x, state, options = arguments(STEPS, BATCH)
    options["resets"][0] = True
    options["mask"][:, 3] = False
    x[~options["mask"] | (np.arange(STEPS)[:, None] >= LENGTHS)] = np.nan
    options["static"][2:] = np.nan
    if batch_first:
        x = x.swapaxes(0, 1)
        options |= {name: options[name].T for name in ("mask", "resets")}
    check_on_triton(
        cell, params, x, state, lengths=LENGTHS, reverse=reverse, batch_first=batch_first, **options
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_ragged_rows(reverse):
    params, x, state, options = arguments(LENGTHS.sum())
    ragged = rc.Ragged(x, np.cumsum([0, *LENGTHS]))
    check_on_triton(cell, params, ragged, state, infers=False, reverse=reverse, **options)


def test_a_width_of_several_tiles():
    params, x, state, options = arguments(2, 1, hidden=137)
    check_on_triton(cell, params, x, state[:1], infers=False, static=options["static"][:1])


@pytest.mark.usefixtures("halved")
def test_products_in_bfloat16():
    params, x, state, options = arguments(2, BATCH)
    check_on_triton(cell, params, x, state, tolerance=0.05, infers=False, **options)


def test_no_steps():
    params, x, state, options = arguments(0, BATCH)
    check_on_triton(cell, params, x, state, **options)


def test_no_sequences():
    params, x, state, options = arguments(STEPS, 0)
    check_on_triton(cell, params, x, state[:0], static=options["static"][:0])


def test_generation():
    params, _, state, _ = arguments(1)

    def oscillator(p, _, h):
        return h, rc.tanh(h @ p)

    check_on_triton(oscillator, params["h"], None, state, steps=3)


@pytest.mark.parametrize(
    ("kind", "options", "packed"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}, True),
        ("LSTM", {"proj_size": 4, "bias": False}, False),
        ("GRU", {"bidirectional": True, "batch_first": True}, False),
        ("RNN", {"num_layers": 2, "nonlinearity": "relu"}, True),
    ],
)
def test_layers_match_torch(kind, options, packed):
    torch.manual_seed(0)
    reference = getattr(torch.nn, kind)(INPUT, HIDDEN, **options, dtype=torch.float64)
    ours = recurra.torch.accelerate(copy.deepcopy(reference)).to(DEVICE, torch.float32)
    x = torch.randn(3, 2, INPUT, dtype=torch.float64)

    def run(layer, x):
        x = x.clone().requires_grad_()
        given = pack_padded_sequence(x, [2, 3], enforce_sorted=False) if packed else x
        outputs, final = layer(given)
        results = [outputs.data if packed else outputs, *(final if kind == "LSTM" else [final])]
        loss = sum(each.sin().sum() for each in results)
        found = torch.autograd.grad(loss, [x, *layer.parameters()])
        return [each.detach().cpu() for each in (*results, *found)]

    with rc.backend("triton"):
        assert_close(run(ours, x.to(DEVICE, torch.float32)), run(reference, x))
