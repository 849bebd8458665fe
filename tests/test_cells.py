"""Cells written here, and the options of the built-in ones, against PyTorch loops."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, check_against_loop, normal, soaked

import recurra as rc

# The cell language's names for PyTorch's functions, so that one text serves both sides.
IN_TORCH = "exp expm1 log log1p sqrt erf tanh sigmoid where minimum maximum"
IN_FUNCTIONAL = "relu leaky_relu elu softplus softsign silu gelu"
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in IN_TORCH.split()},
    **{name: getattr(F, name) for name in IN_FUNCTIONAL.split()},
    clip=torch.clamp,
    hard_tanh=F.hardtanh,
    hard_sigmoid=lambda x: F.hardtanh(x / 6 + 0.5, 0, 1),
    log_sigmoid=F.logsigmoid,
    stop_gradient=torch.detach,
    straight_through=lambda value, x: value.detach() + (x - x.detach()),
    softmax=partial(torch.softmax, dim=-1),
    log_softmax=partial(torch.log_softmax, dim=-1),
    sum=lambda x, axis=-1: x.sum(axis, keepdim=True),
    mean=lambda x, axis=-1: x.mean(axis, keepdim=True),
    max=lambda x, axis=-1: x.amax(axis, keepdim=True),
    layer_norm=lambda x, scale=None, bias=None: F.layer_norm(x, x.shape, scale, bias),
    concatenate=lambda parts, axis=-1: torch.cat(parts, axis),
    split=lambda x, n, axis=-1: x.chunk(n, axis) if isinstance(n, int) else x.split(n, axis),
)

I, H = 6, 19  # noqa: E741
CELLS = {}


def example(states=(H,), **shapes):
    return lambda cell: CELLS.setdefault(cell.__name__, (cell, states, shapes))


@example((H, H), wx=(I, 4 * H), wh=(H, 4 * H), gain=(2, 4 * H), b=(4 * H,), g=(H,), s=(H,))
def layer_norm_lstm(m, p, x, state):
    h, c = state
    z = m.layer_norm(x @ p["wx"], p["gain"][0]) + m.layer_norm(h @ p["wh"], p["gain"][1]) + p["b"]
    i, f, g, o = m.split(z, 4)
    c = m.sigmoid(f + 1) * c + m.sigmoid(i) * m.tanh(g)
    h = m.sigmoid(o) * m.tanh(m.layer_norm(c, p["g"], p["s"]))
    return {"h": h, "gates": (i, m.sigmoid(f)), "c": c}, (h, c)


@example(w=(3 * H, I + H), scale=(3 * H,), bias=(3 * H,))
def one_product_gru(m, p, x, h):
    gates = m.layer_norm(m.concatenate([x, h]) @ p["w"].T, p["scale"], p["bias"])
    r, z, n = m.split(gates, 3)
    h = h + m.sigmoid(z - 1) * (m.tanh(m.sigmoid(r) * n) - h)
    return h, h


@example((H, H, H), w=(I + H, 4 * H))
def exponential_gates(m, p, x, state):
    c, n, top = state
    i, f, z, o = m.split(m.concatenate([x, m.tanh(c)]) @ p["w"], 4)
    new_top = m.maximum(m.log_sigmoid(f) + top, i)
    i, f = m.exp(i - new_top), m.exp(m.log_sigmoid(f) + top - new_top)
    c, n = f * c + i * m.tanh(z), f * n + i
    return m.sigmoid(o) * c / (1 + abs(n)), (c, n, new_top)


@example(w=(I, 2 * H), decay=(H,), readout=(H, 4))
def no_recurrent_product(m, p, x, h):
    z, candidate = m.split(x @ p["w"], 2)
    keep = m.sigmoid(z) * m.exp(-m.softplus(p["decay"]))
    h = keep * h + (1 - keep) * candidate
    return (m.softmax(h @ p["readout"]), m.log_softmax(h)), h


@example(w=(I + H, H))
def activations(m, p, x, h):
    z = m.concatenate([x, h]) @ p["w"]
    names = "relu leaky_relu elu softplus softsign silu gelu hard_tanh hard_sigmoid erf expm1"
    return {name: getattr(m, name)(z) for name in names.split()}, m.tanh(z)


@example(w=(I, H), power=(), edge=(H,))
def arithmetic(m, p, x, h):
    z = x @ p["w"] - h / 3
    size = abs(z) + 0.5
    powers = (z**2, z**3, z**5, size**0.5, size**-1, size**1.7, size ** p["power"], 2.0**z)
    chosen = m.where((z > 0) & ~(h >= p["edge"]) | (z < -1), m.sqrt(size), m.log(size))
    bounded = m.clip(z, -0.3, 0.4) + m.minimum(z, h) + m.log1p(size) * (z <= h) + (z != h) * 1.0
    rerouted = z * m.stop_gradient(z) * m.straight_through(m.clip(z, 0, 1), h * z)
    return (powers, chosen, 1 / size, rerouted), m.tanh(-bounded)


@example(w=(I + H, H), v=(H,))
def reductions(m, p, x, h):
    z = m.concatenate([x, h]) @ p["w"]
    joined = m.concatenate([z, x, m.sum(x)])
    scalars = (m.sum(z * z), m.mean(joined), m.max(joined), m.max(z[3:9]), z[4:5] * x[1:2])
    return (scalars, (h @ p["v"]) * x), m.tanh(z - m.max(h)) * m.sigmoid(m.mean(z))


@example(w=(I, H), u=(H - 1, 3))
def shifts(m, p, x, h):
    z = m.tanh(x @ p["w"] + h)
    pairs = z[1:] * z[:-1]
    return (pairs, pairs[2:] - pairs[:-2], h[2:5] @ p["u"][:3]), m.concatenate(
        [h[3:], pairs @ p["u"]]
    )


@example(w=(H, H), wide=(2 * I, 2 * H), deep=(2, H, I), flat=(I * H,))
def views_and_ties(m, p, x, h):
    z = m.tanh(h @ p["w"]) @ p["w"].T + p["w"] @ h + p["w"][:, 2] + p["w"][1]
    z = z + x @ p["wide"][::2, 1::2] + x @ p["wide"][I:, 2 : H + 2] + x @ p["deep"][1].T
    return None, m.tanh(z + x @ p["flat"].reshape(I, H) + x @ p["deep"][0].T.reshape(H, I).T)


@example(v=(H, H), g=(H, 1), a=(I, 2), b=(2, H), first=(H,), second=(H,))
def work_on_parameters(m, p, x, h):
    normalised = p["g"] * p["v"] / m.sqrt(m.sum(p["v"] ** 2))
    joined = m.concatenate([p["a"] @ p["b"], normalised - normalised.T], 0)
    bias = p["first"] + p["second"] + m.max(p["v"], 0)[0] + p["first"] @ p["v"]
    h = m.tanh(m.concatenate([x, h]) @ joined + bias * 0.1)
    return h, h


@example(w=(I + H, 9 * H))
def many_gates(m, p, x, h):
    gates = m.split(m.concatenate([x, h]) @ p["w"], 9)
    h = m.tanh(sum(m.sigmoid(a) * b for a, b in pairwise(gates)))
    return h, h


@example((H, I, 2), unused=(3,), w=(H, 2))
def plumbing(m, p, x, state):
    h, last, other = state
    return (x, last, h @ p["w"], m.tanh(other @ p["w"].T) @ p["w"]), (h, x, other * 0.5)


def draw(name, dtype, steps, batch):
    cell, widths, shapes = CELLS[name]
    random = np.random.default_rng(0)
    params = {key: normal(random, shape, dtype, 0.3) for key, shape in shapes.items()}
    state = tuple(normal(random, (batch, width), dtype) for width in widths)
    x = normal(random, (steps, batch, I), dtype)
    return (
        partial(cell, rc),
        partial(cell, TORCH),
        params,
        x,
        state[0] if len(state) == 1 else state,
    )


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize(
    ("steps", "batch"), [(3, 4), (7, 3), (3, 13)], ids=["tiny", "narrow", "wide"]
)
def test_in_each_form(name, steps, batch):
    check_against_loop(*draw(name, np.float64, steps, batch))


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize(
    "lengths", [[4, 0, 1, 3, 4, 2, 4], *soaked([[2, 0, 3]])], ids=["packed", "tiny"]
)
def test_at_each_vector_width(name, lengths, each_target):
    check_against_loop(*draw(name, np.float32, 4, len(lengths)), lengths=lengths, reverse=True)


@pytest.mark.parametrize("name", CELLS)
def test_in_the_interpreter(name):
    with rc.backend("interpreter"):
        check_against_loop(*draw(name, np.float64, 4, 3))


@pytest.mark.parametrize("name", ["layer_norm_lstm", "one_product_gru", "exponential_gates"])
def test_a_cell_can_be_called_on_plain_arrays(name):
    cell, _, params, x, state = draw(name, np.float64, 1, 3)
    assert_close(cell(params, x[0], state)[1], rc.scan(cell, params, x, state)[1])


def test_custom_cells_run_on_kernels(monkeypatch):
    cell, _, params, x, state = draw("layer_norm_lstm", np.float32, 4, 7)
    monkeypatch.delattr("recurra.backends.interpreter.Interpreted")
    (outputs, _), pullback = rc.vjp(cell, params, x, state)
    assert pullback(outputs).params["wh"].any()
    assert "in tiles of" in rc.explain(cell, params, x, state)


def test_numpy_functions_trace_too():
    def cell(m, p, x, h):
        a, b = m.split(m.concatenate([x, h]) @ p, [H])
        h = m.where(a > 0, m.tanh(a), m.clip(m.exp(b) - 1, -0.5, 2)) / m.sqrt(m.sum(m.square(a)))
        return m.maximum(h, m.zeros_like(h)), h

    random = np.random.default_rng(0)
    p, x, h = normal(random, (I + H, 2 * H)), normal(random, (1, 1, I)), normal(random, H)
    outputs, final = rc.scan(partial(cell, np), p, x, h)
    assert_close((outputs[0, 0], final[0]), cell(np, p, x[0, 0], h))


def test_named_tuples_and_settings_in_params():
    class Weights(NamedTuple):
        matrix: np.ndarray
        gain: float
        parts: int
        activation: str

    def cell(p, x, h):
        h = getattr(rc, p.activation)(sum(rc.split(x @ p.matrix, p.parts)) + p.gain * h)
        return h, h

    x, matrix = np.ones((1, 1, 2)), np.full((2, 6), 0.25)
    (outputs, _), pullback = rc.vjp(cell, Weights(matrix, 0.5, 2, "relu"), x, np.full(3, 4.0))
    assert outputs.tolist() == [[[3, 3, 3]]]
    found = pullback(np.ones_like(outputs)).params
    assert (found.gain, found.parts, found.activation) == (12, None, None)


def torch_gru(p, x, h, reset_after, activation, gate_activation):
    act, gate = getattr(TORCH, activation), getattr(TORCH, gate_activation)
    (wr, wz, wn), (br, bz, bn) = p["weight_hh"].chunk(3), p["bias_hh"].chunk(3)
    xr, xz, xn = (p["weight_ih"] @ x + p["bias_ih"]).chunk(3)
    r, z = gate(xr + wr @ h + br), gate(xz + wz @ h + bz)
    n = act(xn + (r * (wn @ h + bn) if reset_after else wn @ (r * h) + bn))
    h = torch.lerp(n, h, z)
    return h, h


def cell_params(layer):
    return {name.removesuffix("_l0"): 2 * array for name, array in layer.params.items()}


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(
    ("activation", "gate"), [("tanh", "sigmoid"), ("softsign", "hard_sigmoid")]
)
def test_gru_options(reset_after, activation, gate):
    options = {"reset_after": reset_after, "activation": activation, "gate_activation": gate}
    layer, random = rc.GRU(I, H, dtype=np.float64, seed=0, **options), np.random.default_rng(0)
    cell, x, h = partial(rc.cells.gru, **options), normal(random, (5, 3, I)), normal(random, (3, H))
    check_against_loop(cell, partial(torch_gru, **options), cell_params(layer), x, h)
    layer.params = {name: 2 * array for name, array in layer.params.items()}
    assert_close(
        layer(x, h[None])[0], rc.scan(cell, {k[:-3]: v for k, v in layer.params.items()}, x, h)[0]
    )


def torch_lstm(p, x, state, coupled=False, activation="tanh", cell_activation=None, **options):
    def clip(value, name):
        return value.clamp(-options[name], options[name]) if name in options else value

    def gate(value, name, c):
        value = clip(value + p.get(f"peephole_{name}", 0) * c, "gate_clip")
        return getattr(TORCH, options.get("gate_activation", "sigmoid"))(value)

    h, c = state
    z = (p["weight_ih"] @ x + p["weight_hh"] @ h + p["bias_ih"] + p["bias_hh"]).split(H)
    i = gate(z[0], "i", c)
    f = 1 - i if coupled else gate(z[1], "f", c)
    c = clip(f * c + i * getattr(TORCH, activation)(clip(z[-2], "gate_clip")), "cell_clip")
    h = gate(z[-1], "o", c) * getattr(TORCH, cell_activation or activation)(c)
    h = clip(p["weight_hr"] @ h, "projection_clip") if "weight_hr" in p else h
    return h, (h, c)


@pytest.mark.parametrize(
    ("structure", "options"),
    [
        ({"peepholes": True}, {}),
        ({"peepholes": True}, {"coupled": True, "gate_clip": 0.7}),
        ({"proj_size": 5, "peepholes": True}, {"cell_clip": 0.4, "projection_clip": 0.1}),
        ({}, {"activation": "elu", "gate_activation": "hard_sigmoid"}),
        ({}, {"cell_activation": "softsign"}),
    ],
)
def test_lstm_options(structure, options):
    layer = rc.LSTM(I, H, dtype=np.float64, seed=0, **structure, **options)
    random = np.random.default_rng(0)
    x, state = (
        normal(random, (5, 3, I)),
        (normal(random, structure.get("proj_size", H)), normal(random, H)),
    )
    cell, params = partial(rc.cells.lstm, **options), cell_params(layer)
    check_against_loop(cell, partial(torch_lstm, **options), params, x, state)
    layer.params = {f"{name}_l0": array for name, array in params.items()}
    assert_close(layer(x, state)[0], rc.scan(cell, params, x, state)[0])


def test_ties_share_the_gradient_as_in_pytorch(each_backend):
    def cell(m, p, x, h):
        return (m.max(x), m.maximum(x, h), m.minimum(x, h), m.relu(x), abs(x), m.clip(x, 0, 1)), h

    x = np.array([[[1.0, 0.0, 1.0, -1.0]]])
    check_against_loop(partial(cell, rc), partial(cell, TORCH), {}, x, x[0].copy())


def test_ties_across_a_concatenation_and_hard_kinks(each_backend):
    def cell(m, p, x, h):
        return (m.max(m.concatenate([x, h])), m.hard_tanh(x), m.hard_sigmoid(3 * x)), h

    x = np.array([[[1.0, -1.0, 1.0, 1.0]]])
    check_against_loop(partial(cell, rc), partial(cell, TORCH), {}, x, np.ones((1, 1)))


def test_an_array_that_the_cell_changes_between_uses():
    def cell(p, x, h):
        gain = np.ones(2)
        for _ in range(3):
            h = h + gain * x
            gain *= 0.5
        return h, h

    assert rc.scan(cell, None, np.ones((1, 1, 2)), np.zeros(2))[1].tolist() == [[1.75, 1.75]]


def test_results_that_the_loss_ignores_cannot_spoil_its_gradient(each_backend):
    def plain(p, x, h):
        h = rc.tanh(x @ p + h)
        return h, h

    def with_diagnostics(p, x, state):
        h, _ = plain(p, x, state[0])
        norm = rc.sqrt(rc.sum(h * h))  # Its derivative is infinite at zero.
        return {"norm": norm, "h": h}, (h, state[1] + norm)

    random = np.random.default_rng(0)
    p, x, start = normal(random, (3, 4)), normal(random, (5, 2, 3)), np.zeros(4)
    x[0] = 0
    (outputs, final), expected = rc.vjp(plain, p, x, start)
    _, pullback = rc.vjp(with_diagnostics, p, x, (start, np.zeros(1)))
    found = pullback({"h": outputs, "norm": None}, (final, None))
    assert_close(found[:2], expected(outputs, final)[:2])
    assert_close(pullback(None, (final, None)).params, expected(None, final).params)
    assert np.isnan(pullback(None, (None, np.ones((2, 1)))).params).any()


def test_outputs_keep_the_order_of_their_keys():
    for keys in ("az", "za"):
        outputs, _ = rc.scan(
            lambda p, x, h: (dict.fromkeys(p, x), h), keys, np.ones((1, 1, 1)), None
        )
        assert "".join(outputs) == keys


def test_numpy_idioms():
    def cell(p, x, h):
        z = np.hstack([x.dot(p["w"]), p["w"].T.dot(h.T)]).copy().clip(min=-1)
        flag = np.logical_and(z, np.logical_not(z > 0.5)).astype(z.dtype)
        mixed = np.transpose(p["cube"], axes=(0, 2, 1)).sum((0, 1)) + p["w"].flatten()[:4]
        return np.clip(z, a_min=None, a_max=1) * flag + mixed * np.amax(z), h

    random = np.random.default_rng(0)
    p = {"w": normal(random, (3, 2)), "cube": normal(random, (2, 4, 5))}
    x, h = normal(random, (2, 3))
    assert_close(rc.scan(cell, p, x[None, None], h)[0][0, 0], cell(p, x, h)[0])


def test_widths_of_zero(each_backend):
    layer = rc.GRU(0, 3, seed=0)
    wider = rc.GRU(1, 3)
    wider.params |= {name: array for name, array in layer.params.items() if array.size}
    (outputs, _), pullback = layer.vjp(np.zeros((5, 2, 0)))
    assert_close(outputs, wider(np.zeros((5, 2, 1)))[0])
    assert pullback(outputs).inputs.shape == (5, 2, 0)

    (outputs, (h, _)), pullback = rc.LSTM(2, 0, 2).vjp(np.ones((5, 2, 2)))
    assert (outputs.shape, h.shape) == ((5, 2, 0), (2, 2, 0))
    assert pullback(outputs).inputs.tolist() == np.zeros((5, 2, 2)).tolist()
