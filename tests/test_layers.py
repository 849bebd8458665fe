"""Layers, frozen layers, stepping and pullbacks: what they promise about time and ownership."""

import copy
import pickle
import sys

import numpy as np
import optree
import pytest
from support import assert_close, assert_same_bits, normal, random_like

import recurra as rc


def elman(p, x, h):
    h = rc.tanh(x @ p["w"] + h @ p["u"])
    return h, h


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def params(random):
    return {"w": normal(random, (3, 5), np.float32), "u": normal(random, (5, 5), np.float32, 0.4)}


@pytest.fixture(params=["stack", "cell"])
def layer(request, params):
    if request.param == "stack":
        return rc.LSTM(3, 5, 2, seed=0)
    return rc.Layer(elman, params, np.full(5, 0.5, np.float32))


@pytest.mark.parametrize("batch", [1, 2, 11])
def test_stepping_gives_the_bits_of_the_whole_run(layer, random, batch):
    frozen, x = layer.freeze(), normal(random, (6, batch, 3), np.float32)
    outputs, final = frozen(x)
    assert_close((outputs, final), layer(x))
    for start in (None, frozen.initial_state(batch)):
        state = start
        for frame, expected in zip(x, outputs, strict=True):
            assert_close(layer.step(frame, state)[0], expected)
            y, state = frozen.step(frame, state)
            assert_same_bits(y, expected)
        assert_same_bits(state, final)


def test_a_row_gives_the_same_bits_in_any_batch(random):
    frozen, x = (
        rc.GRU(33, 50, 2, bidirectional=True).freeze(),
        normal(random, (9, 70, 33), np.float32),
    )
    outputs = frozen(x)[0]
    for rows in (slice(0, 1), slice(5, 8), slice(20, 43)):
        assert_same_bits(frozen(x[:, rows])[0], outputs[:, rows])


def test_steps_with_masks_and_resets(each_backend, layer, random):
    x = normal(random, (7, 4, 3), np.float32)
    mask, resets = random.random((2, 7, 4)) < [[[0.7]], [[0.3]]]
    frozen, state = layer.freeze(), None
    fresh = random_like(random, layer.initial_state(4))
    outputs, final = layer(x, mask=mask, resets=resets, reset_state=fresh)
    for t, frame in enumerate(x):
        y, state = frozen.step(frame, state, mask[t], resets[t], reset_state=fresh)
        assert_close(y, outputs[t])
    assert_close(state, final)


def test_a_repeated_call_still_looks_at_its_arrays(random):
    frozen = rc.LSTM(3, 5, batch_first=True, seed=0).freeze()
    x, state = normal(random, (2, 4, 3), np.float32), random_like(random, frozen.initial_state(2))
    expected = frozen(x, state)

    def after_repeats(*arguments):
        for _ in range(3):
            assert_same_bits(frozen(x, state), expected)
        return frozen(*arguments)

    def unaligned(array):
        return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)

    def spaced(array):
        return np.repeat(array, 2, axis=1)[:, ::2]

    for change in (np.asfortranarray, np.float64, lambda x: x.astype(">f4"), unaligned, spaced):
        assert_same_bits(after_repeats(change(x), state), expected)
        assert_same_bits(after_repeats(x, optree.tree_map(change, state)), expected)
    assert_same_bits(after_repeats(x, list(state)), expected)
    assert_same_bits(after_repeats(x.view(np.int32) * 0, state), frozen(x * 0, state))
    assert not np.array_equal(frozen(x, state, reverse=True)[0], expected[0])
    for wrong in (state[0], (state[0], state[1][:, :1]), (state[0], "c"), state * 2):
        with pytest.raises(rc.RecurraError, match="state"):
            after_repeats(x, wrong)
    with pytest.raises(TypeError, match="'length' is not a keyword"):
        frozen(x, state, length=None)


def test_repeated_steps_leak_nothing(layer):
    frozen, frame, state = layer.freeze(), np.ones((2, 3), np.float32), layer.initial_state(2)

    def blocks_after(steps):
        for _ in range(steps):
            frozen.step(frame, state)
        return sys.getallocatedblocks(), sys.getrefcount(frame), sys.getrefcount(frame.dtype)

    before = blocks_after(10)
    np.testing.assert_allclose(blocks_after(10_000), before, atol=100)


def test_params_are_live_and_frozen_copies_are_not(layer, random):
    x = normal(random, (5, 2, 3), np.float32)
    frozen, before = layer.freeze(), layer(x)
    for array in layer.params.values():
        array *= 0
    assert not layer(x)[0].any()
    assert_close(frozen(x), before)
    with rc.backend("interpreter"):
        assert_close(frozen(x), before)
    layer.params = random_like(random, layer.params)
    assert_close(layer(x), layer.freeze()(x))


def test_captured_values_are_never_stale():
    rate, offset = 0.5, np.zeros(1)

    def cell(_, x, h):
        return h * rate + offset, h

    layer, x = rc.Layer(cell, None, np.ones(1)), np.zeros((1, 1, 1))
    frozen = layer.freeze()
    rate, offset[0] = 0.25, 3
    assert layer(x)[0].item() == rc.scan(cell, None, x, np.ones(1))[0].item() == 3.25
    assert frozen(x)[0].item() == 0.5


def test_a_custom_activation_is_never_stale():
    gain, x = 1.0, np.ones((2, 1, 3))
    layer = rc.RNN(3, 4, activation=lambda z: gain * z, seed=0)
    first = layer(x)[0][0]
    gain = 2.0
    assert_close((layer(x)[0][0], layer.freeze()(x)[0][0]), (2 * first, 2 * first))


def test_freezing_to_float64_keeps_constants_exact(random):
    narrow, wide = (rc.GRU(3, 4, gate_activation="hard_sigmoid", dtype=each) for each in "fd")
    wide.params, x = narrow.params, normal(random, (9, 2, 3))
    assert_same_bits(narrow.freeze("float64")(x), wide(x))


def test_freezing_after_the_params_changed_shape(params):
    layer = rc.Layer(elman, params, np.zeros(5, np.float32))
    layer(np.ones((2, 1, 3)))
    params["w"], x = np.ones((7, 5), np.float32), np.ones((2, 1, 7))
    assert_close(layer.freeze()(x), layer(x))


def test_a_frozen_layer_is_its_own_copy(layer):
    frozen = layer.freeze()
    assert copy.deepcopy(frozen) is copy.copy(frozen) is frozen


def test_freezing_a_cell_with_nested_inputs(params):
    def cell(p, x, h, static):
        return elman(p, x["a"] * x["b"] + static, h)

    layer = rc.Layer(cell, params, np.zeros(5, np.float32))
    with pytest.raises(rc.ArgumentError, match="Call the layer once first"):
        layer.freeze()
    x, static = dict.fromkeys("ab", np.ones((4, 2, 3))), np.ones(3)
    outputs = layer(x, static=static)[0]
    assert_close(layer.freeze().step({k: v[0] for k, v in x.items()}, static=static)[0], outputs[0])


def test_linear_gru_linear_is_one_cell(random):
    gru = rc.GRU(4, 6, seed=0)
    params = {"in": normal(random, (3, 4), np.float32), "out": normal(random, (6, 2), np.float32)}
    params["gru"] = {name.removesuffix("_l0"): array for name, array in gru.params.items()}

    def cell(p, x, h):
        y, h = rc.cells.gru(p["gru"], rc.relu(x @ p["in"]), h)
        return y @ p["out"], h

    x = normal(random, (5, 3, 3), np.float32)
    outputs, _ = rc.Layer(cell, params, np.zeros(6, np.float32)).freeze()(x)
    assert_close(outputs, gru(np.maximum(x @ params["in"], 0))[0] @ params["out"])


def test_layers_cast_to_their_own_dtype(layer, random):
    x = random.integers(-3, 3, (4, 2, 3))
    assert_same_bits(layer(x), layer(x.astype(np.float32)))
    assert_same_bits(layer(x.astype(np.float64)), layer(x.astype(np.float16)))
    wide = layer.freeze(precision="float64")(x)[0]
    assert wide.dtype == np.float64
    assert_close(layer(x)[0], wide)


def test_a_list_is_a_ragged_batch(random):
    layer = rc.GRU(3, 4, 2, bidirectional=True, seed=0)
    sequences = [normal(random, (n, 3), np.float32) for n in (3, 6, 1)]
    (outputs, _), pullback = layer.vjp(sequences)
    assert_close(list(outputs), [layer(each[:, None])[0][:, 0] for each in sequences])
    assert pullback(list(outputs)).inputs.lengths.tolist() == [3, 6, 1]


def test_reverse_turns_a_whole_stack_round(random):
    layer, x = rc.GRU(3, 4, 2, bidirectional=True, seed=0), normal(random, (6, 2, 3), np.float32)
    outputs, final = layer(x[::-1])
    assert_same_bits(layer(x, reverse=True), (outputs[::-1], final))


def test_seeds_and_copies(layer, random):
    assert_same_bits(rc.GRU(3, 4, seed=7).params, rc.GRU(3, 4, seed=7).params)
    assert not np.array_equal(*(rc.GRU(3, 4).params["bias_hh_l0"] for _ in range(2)))
    x = normal(random, (3, 2, 3), np.float32)
    expected = layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_bits(twin(x), expected)
        next(iter(twin.params.values()))[...] = 0
        assert_same_bits(layer(x), expected)


def test_repr():
    layer = rc.LSTM(3, 5, 2, bias=False, proj_size=2, cell_clip=0, activation="relu")
    assert repr(layer) == (
        "LSTM(3, 5, num_layers=2, bias=False, proj_size=2, cell_clip=0, "
        "activation='relu', dtype=float32)"
    )


@pytest.mark.parametrize("steps", [1, 9])
def test_pullbacks_own_their_values(each_backend, random, params, steps):
    def cell(p, x, h, static):
        return elman({"w": p["w"] ** 2, "u": p["u"]}, x * static, h)

    x, h, static = (normal(random, shape, np.float32) for shape in ((steps, 2, 3), (2, 5), (2, 3)))
    lengths, mask = np.array([steps, 1]), np.ones((steps, 2), bool)

    def run():
        return rc.vjp(cell, params, x, h, static=static, lengths=lengths, mask=mask)

    (outputs, final), pullback = run()
    seed = outputs.copy()
    expected = pullback(seed)
    for array in (*params.values(), x, h, static, outputs, final, lengths, mask):
        array[...] = 1
    _, other = run()
    other(seed)
    assert_same_bits(pullback(seed), expected)


def test_arguments_are_never_written(layer, random):
    x = normal(random, (5, 3, 3), np.float32)
    state, flags = random_like(random, layer.initial_state(3)), random.random((5, 3)) < 0.5
    seeds = random_like(random, layer(x, state))
    given = (layer.params, x, state, flags, seeds)
    before = copy.deepcopy(given)
    for array in optree.tree_leaves(given):
        array.flags.writeable = False
    layer.vjp(x, state, mask=flags, resets=flags, reset_state=state)[1](*seeds)
    layer.freeze().step(x[0], state)
    assert_same_bits(given, before)


def test_wrt_and_missing_cotangents(layer, random):
    x = normal(random, (5, 3, 3), np.float32)
    results, pullback = layer.vjp(x)
    d_outputs, d_final = random_like(random, results)
    everything = pullback(d_outputs, d_final)
    halves = optree.tree_map(np.add, pullback(d_outputs), pullback(None, d_final))
    assert_close(halves, everything)
    for wrt in ("params", "inputs", ("state", "inputs")):
        found = layer.vjp(x, wrt=wrt)[1](d_outputs, d_final)
        for name, value in found._asdict().items():
            if name in wrt:
                assert_close(value, getattr(everything, name))
            else:
                assert value is None


def test_gradients_do_not_share_memory():
    params = {"a": np.ones(2), "b": np.ones(2)}
    (y, _), pullback = rc.vjp(
        lambda p, x, h: (x + (p["a"] + p["b"]), h), params, np.ones((1, 1, 2)), None
    )
    found = pullback(y).params
    found["a"] *= 0
    assert found["b"].tolist() == [3, 3]


def test_explain(random):
    x = normal(random, (50, 2, 30), np.float32)
    lstm, early_reset = rc.LSTM(30, 64).explain(x), rc.GRU(30, 64, reset_after=False).explain(x)
    assert lstm.startswith("back end: cpu")
    assert "threads: 1 of" in lstm
    assert lstm.partition("in each step")[2].count("products (") == 1
    assert early_reset.partition("in each step")[2].count("products (") == 2
    assert "kept for the gradient: 384 numbers" in rc.LSTM(30, 64).explain(x, wrt="params")
    with rc.backend("interpreter"):
        assert rc.RNN(30, 2).explain(x).startswith("back end: interpreter")


def test_static_work_is_done_once(params):
    def cell(p, x, h, static):
        h = rc.tanh(x + h + static @ p["w"])
        return h, h

    x, static = np.ones((9, 2, 5), np.float32), np.ones((2, 3), np.float32)
    once, _, rest = rc.explain(cell, params, x, x[0], static=static).partition("scan 1")
    assert "once for each sequence" in once
    assert "products (" in once
    assert "products (" not in rest
