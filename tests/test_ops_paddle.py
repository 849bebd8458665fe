"""Paddle's operators against its equations in PyTorch, one row at a time."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_bits, gradients, normal, restrided, tensors

import recurra as rc
from recurra.ops import paddle
from recurra.testing import check_gradients

LOD, FRAME = [[0, 2, 6, 9]], 5
FUNCTIONS = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
}


def draw(random, lod, blocks, bias_blocks, states, frame=FRAME, dtype=np.float64):
    shapes = {
        "input": (lod[0][-1], blocks * frame),
        "weight": (frame, blocks * frame),
        "bias": (1, bias_blocks * frame),
        **dict.fromkeys(states, (len(lod[0]) - 1, frame)),
    }
    return {name: normal(random, shape, dtype, 0.5) for name, shape in shapes.items()}


def walk(lod, is_reverse):
    """Each sequence's rows, in the order in which they are run."""
    spans = [list(range(start, stop)) for start, stop in itertools.pairwise(lod[0])]
    return [rows[::-1] if is_reverse else rows for rows in spans]


def batch_order(lod, is_reverse):
    longest_first = sorted(walk(lod, is_reverse), key=lambda rows: -len(rows))
    steps = itertools.zip_longest(*longest_first)
    return [row for step in steps for row in step if row is not None]


def gru_step(x, h, weight, activation="tanh", gate_activation="sigmoid", origin_mode=False):
    size = h.shape[-1]
    gates, candidate = weight.flatten().split(2 * size * size)
    sums = x[..., : 2 * size] + h @ gates.reshape(size, -1)
    u, r = FUNCTIONS[gate_activation](sums).chunk(2, -1)
    c = FUNCTIONS[activation](x[..., 2 * size :] + (r * h) @ candidate.reshape(size, size))
    new = u * h + (1 - u) * c if origin_mode else u * c + (1 - u) * h
    return torch.cat([u, r, c], -1), r * h, new


def stacked(rows):
    """Tuples by row number, as a tuple of arrays."""
    return [torch.stack(each) for each in zip(*(rows[row] for row in sorted(rows)), strict=True)]


def gru(input, lod, weight, bias=0, h0=None, is_reverse=False, **attributes):
    results = {}
    for b, rows in enumerate(walk(lod, is_reverse)):
        h = torch.zeros(len(weight), dtype=torch.float64) if h0 is None else h0[b]
        for row in rows:
            *_, h = results[row] = gru_step((input + bias)[row], h, weight, **attributes)
    return stacked(results)


def lstm(input, lod, weight, bias, h0=None, c0=None, is_reverse=False, **attributes):
    size, results = len(weight), {}
    gate, candidate, on_cell = (
        FUNCTIONS[attributes.get(f"{name}_activation", "sigmoid" if name == "gate" else "tanh")]
        for name in ("gate", "candidate", "cell")
    )
    peep = bias[0, 4 * size :].chunk(3) if attributes.get("use_peepholes", True) else (0, 0, 0)
    for b, rows in enumerate(walk(lod, is_reverse)):
        h, c = (torch.zeros(size, dtype=torch.float64) if x is None else x[b] for x in (h0, c0))
        for row in rows:
            g, i, f, o = (input[row] + bias[0, : 4 * size] + h @ weight).chunk(4)
            g, i, f = candidate(g), gate(i + peep[0] * c), gate(f + peep[1] * c)
            c = f * c + i * g
            o = gate(o + peep[2] * c)
            h = o * on_cell(c)
            results[row] = h, c, torch.cat([g, i, f, o]), on_cell(c)
    return stacked(results)


def check_gradient(operator, hidden, leaves, arguments, **rest):
    seed = normal(np.random.default_rng(1), hidden.shape, arguments["input"].dtype)
    found = operator(**arguments, **rest, hidden_grad=seed)._asdict()
    assert {name for name, each in found.items() if each is not None} == arguments.keys()
    assert_close({name: found[name] for name in arguments}, gradients(hidden, seed, leaves))


def check_gru(arguments, lod, **attributes):
    leaves, order = tensors(arguments), batch_order(lod, attributes.get("is_reverse"))
    gate, reset, hidden = gru(lod=lod, **leaves, **attributes)
    found = paddle.gru(lod=lod, **arguments, **attributes)
    assert_close(
        [found.hidden, found.batch_gate, found.batch_reset_hidden_prev, found.batch_hidden],
        [hidden, gate[order], reset[order], hidden[order]],
    )
    check_gradient(paddle.gru_grad, hidden, leaves, arguments, lod=lod, **attributes)


def check_lstm(arguments, lod, **attributes):
    leaves, order = tensors(arguments), batch_order(lod, attributes.get("is_reverse"))
    hidden, cell, gate, activated = lstm(lod=lod, **leaves, **attributes)
    found = paddle.lstm(lod=lod, **arguments, **attributes)
    assert_close(
        [found.hidden, found.cell, found.batch_gate, found.batch_cell_pre_act],
        [hidden, cell, gate[order], activated[order]],
    )
    check_gradient(paddle.lstm_grad, hidden, leaves, arguments, lod=lod, **attributes)


SCENARIOS = {"initial": (["h0"], False), "no initial": ([], False), "reverse": (["h0"], True)}


@pytest.mark.parametrize(("states", "is_reverse"), SCENARIOS.values(), ids=SCENARIOS)
def test_gru_outputs_and_gradients(states, is_reverse, each_backend):
    check_gru(draw(np.random.default_rng(0), LOD, 3, 3, states), LOD, is_reverse=is_reverse)


@pytest.mark.parametrize(("states", "is_reverse"), SCENARIOS.values(), ids=SCENARIOS)
def test_gru_gradients_match_finite_differences(states, is_reverse):
    fixed = {"lod": LOD, "is_reverse": is_reverse}
    check_gradients(
        lambda given: paddle.gru(**given, **fixed).hidden,
        lambda seed, given: paddle.gru_grad(**given, **fixed, hidden_grad=seed)._asdict(),
        draw(np.random.default_rng(0), LOD, 3, 3, states),
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(seed):
    """Odd widths and strides, empty sequences, and enough ties to need a stable sort."""
    random = np.random.default_rng(seed)
    lod = [[0, *random.integers(0, 5, 21).cumsum()]]
    frame, dtype = int(random.integers(1, 40)), (np.float32, np.float64)[seed % 2]
    names = ["sigmoid", "tanh", "relu", "identity"]
    common = {"is_reverse": seed % 3 == 0, "gate_activation": names[seed // 4]}

    def arguments(*blocks):
        drawn = draw(random, lod, *blocks, frame, dtype)
        drawn["weight"] /= frame**0.5
        return {name: restrided(random, array) for name, array in drawn.items()}

    check_gru(
        arguments(3, 3, ["h0"]), lod, activation=names[seed % 4], origin_mode=seed < 3, **common
    )
    check_lstm(
        arguments(4, 4 + 3 * (seed < 4), ["h0", "c0"][seed % 3 :]),
        lod,
        use_peepholes=seed < 4,
        cell_activation=names[(seed + 1) % 4],
        candidate_activation=names[(seed + 2) % 4],
        **common,
    )


@pytest.mark.parametrize(("number", "name"), list(enumerate(FUNCTIONS)))
def test_gru_unit_takes_an_activation_by_name_or_number(number, name):
    arguments = draw(np.random.default_rng(0), [range(5)], 3, 3, ["hidden_prev"])
    leaves = tensors(arguments)
    x, weight, bias, h = (leaves[each] for each in arguments)
    expected = gru_step(x + bias, h, weight, activation=name, origin_mode=number % 2)
    found = paddle.gru_unit(**arguments, activation=number, origin_mode=number % 2)
    assert_close(tuple(found), expected)
    assert_same_bits(paddle.gru_unit(**arguments, activation=name, origin_mode=number % 2), found)
    options = {"activation": number, "origin_mode": number % 2}
    check_gradient(paddle.gru_unit_grad, expected[2], leaves, arguments, **options)


def test_only_the_sequence_operators_clamp_the_sigmoid(each_backend):
    x, weight, h = np.array([[50.0, -90, 1]]), np.zeros((1, 3)), np.array([[0.25]])
    top, bottom = 1 / (1 + np.exp(-13)), 1 / (1 + np.exp(40))
    gates = paddle.gru(x, [[0, 1]], weight, h0=h).batch_gate
    np.testing.assert_allclose(gates[0, :2], [top, bottom], rtol=1e-13)
    np.testing.assert_allclose(paddle.gru_unit(x, h, weight).gate[0, :2], [1, np.exp(-90)], 1e-13)
    # As in Paddle, the derivative comes from the gate's value, so the clamp does not zero it.
    found = paddle.gru_grad(x, [[0, 1]], weight, h0=h, hidden_grad=np.ones((1, 1)))
    np.testing.assert_allclose(found.input[0, 0], top * (1 - top) * (np.tanh(1) - 0.25), 1e-8)
    gates = paddle.lstm(np.full((1, 4), 50.0), [[0, 1]], np.zeros((1, 4)), np.zeros((1, 7)))
    np.testing.assert_allclose(gates.batch_gate, [[1, top, top, top]], rtol=1e-13)


@pytest.mark.parametrize(
    ("is_reverse", "rows"),
    [(False, [2, 6, 0, 3, 7, 1, 4, 8, 5]), (True, [5, 8, 1, 4, 7, 0, 3, 6, 2])],
)
def test_the_schedule(is_reverse, rows):
    schedule = paddle.sequence_to_batch(LOD, is_reverse)
    assert [each.tolist() for each in schedule] == [[0, 3, 6, 8, 9], rows, [1, 2, 0]]


@pytest.mark.parametrize("lod", [[[0]], [[0, 0, 0]]])
def test_a_batch_with_no_rows(lod):
    arguments = draw(np.random.default_rng(0), lod, 4, 7, ["h0", "c0"])
    assert paddle.lstm(lod=lod, **arguments).batch_gate.shape == (0, 4 * FRAME)
    found = paddle.lstm_grad(lod=lod, **arguments, hidden_grad=np.zeros((0, FRAME)))
    assert_same_bits(found._asdict(), {name: np.zeros_like(x) for name, x in arguments.items()})


def test_batch_outputs_ignore_later_changes():
    arguments, lod = draw(np.random.default_rng(0), LOD, 3, 3, ["h0"]), np.array(LOD)
    early, late = paddle.gru(lod=lod, **arguments), paddle.gru(lod=lod, **arguments)
    expected = [early.batch_hidden, early.batch_gate, early.batch_reset_hidden_prev]
    for array in (late.hidden, lod, *arguments.values()):
        array[...] = 0
    assert_same_bits([late.batch_hidden, late.batch_gate, late.batch_reset_hidden_prev], expected)


def test_is_test_leaves_out_the_batch_outputs():
    arguments = draw(np.random.default_rng(0), LOD, 4, 7, [])
    whole, lean = (paddle.lstm(lod=LOD, **arguments, is_test=each) for each in (False, True))
    assert_close(list(lean), [whole.hidden, whole.cell])
    with pytest.raises(rc.ArgumentError, match="is_test"):
        _ = lean.batch_gate


ERRORS = [
    ({"lod": [[0, 2, 6, 8]]}, "lod ends at 8, but input has 9 rows"),
    ({"lod": [[2, 4, 3]]}, "lod starts at 2, expected 0 first. From lengths"),
    ({"lod": [[0, 6, 2, 9]]}, "lod falls from 6 to 2"),
    ({"lod": [[0, 1, 3], [0, 2, 6, 9]]}, "lod has 2 levels"),
    ({"lod": [[0.0, 9.0]]}, "lod has dtype float64"),
    ({"h0": np.zeros((4, 5))}, r"h0 has shape \(4, 5\), expected \(batch=3, hidden=5\)"),
    ({"input": np.zeros((9, 5))}, r"input has shape \(9, 5\), expected \(rows=9, 3\*hidden=15\)"),
    ({"bias": np.zeros(15)}, r"bias has shape \(15,\), expected \(1, 3\*hidden=15\)"),
    ({"weight": np.zeros((15, 5))}, r"weight has shape \(15, 5\).*transposed"),
    ({"h0": np.zeros(5)}, r"h0 has shape \(5,\), expected \(batch=3, hidden=5\)"),
    ({"bias": [[0.0] * 15]}, "bias is of type list"),
    ({"activation": ["tanh"]}, r"activation is \['tanh'\]"),
    ({"weight": None}, "weight is None"),
    ({"h0": np.zeros((3, 5), np.float32)}, "h0 is float32 but weight is float64"),
    ({"activation": "gelu"}, "activation is 'gelu', expected one of"),
    ({"gate_activation": 4}, "gate_activation is 4"),
    ({"is_reverse": "false"}, "is_reverse is 'false'"),
]


@pytest.mark.parametrize(("changes", "message"), ERRORS)
def test_errors(changes, message):
    arguments = draw(np.random.default_rng(0), LOD, 3, 3, ["h0"]) | {"lod": LOD}
    paddle.gru(**arguments)  # A shortcut must refuse the same.
    arguments |= changes
    for call in (paddle.gru, paddle.gru.infer):
        with pytest.raises(rc.RecurraError, match=message):
            call(**arguments)


def test_lstm_refuses_h0_without_c0_and_a_bias_without_peepholes():
    with pytest.raises(rc.ArgumentError, match="h0 was given without c0"):
        paddle.lstm(lod=LOD, **draw(np.random.default_rng(0), LOD, 4, 7, ["h0"]))
    with pytest.raises(rc.ShapeError, match=r"expected \(1, 7\*hidden=35\).*use_peepholes"):
        paddle.lstm(lod=LOD, **draw(np.random.default_rng(0), LOD, 4, 4, []))
