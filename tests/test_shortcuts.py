"""A layer that has been called before skips Python's checks. Nothing else may differ."""

import gc
import pickle
import sys
import tracemalloc
import weakref

import numpy as np
import optree
import pytest
from support import assert_close, normal, random_like, restrided

import recurra as rc
from recurra import ops
from recurra.arguments import Arguments, Converter

STEPS, BATCH, INPUT, HIDDEN = 5, 3, 2, 6


def make_layer():
    return rc.LSTM(INPUT, HIDDEN, 2, cell_clip=0.7, seed=0)


def draw(random, kind, steps=STEPS, batch=BATCH):
    """The keywords of a call that needs no conversion."""
    lengths = random.integers(0, steps + 1, batch).astype(random.choice(["i4", "i8"]))
    shapes = {"time": (steps, batch), "batch": (batch, steps), "ragged": (int(lengths.sum()),)}
    shape = shapes.get(kind, (batch,))
    x, call = normal(random, (*shape, INPUT), np.float32), {}
    for name in ("state", "reset_state"):
        call[name] = tuple(normal(random, (2, 2, batch, HIDDEN), np.float32))
    call["mask"], call["resets"] = random.random(shape) < 0.8, random.random(shape) < 0.3
    if kind in ("time", "batch"):
        call |= {"lengths": lengths, "reverse": True}
    call = {name: value for name, value in call.items() if random.random() < 0.6}
    if kind == "frame":
        return {"frame": x, **call}
    x = rc.Ragged(x, [0, *lengths.cumsum()]) if kind == "ragged" else x
    return {"inputs": x, "batch_first": kind == "batch", **call}


def run(layer, call):
    return layer.step(**call) if "frame" in call else layer(**call)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except rc.RecurraError as error:
        return error


def assert_same_outcome(found, expected):
    if isinstance(expected, Exception):
        assert (type(found), str(found)) == (type(expected), str(expected))
    else:
        assert_close(found, expected, 1e-4)


def spoil(random, array):
    """Some of these are errors, and some only need converting."""
    ways = [
        lambda: restrided(random, array),
        lambda: array.T,
        lambda: array[1:],
        lambda: array[..., 1:],
        lambda: array[None],
        lambda: array[(0,) * (array.ndim - 1)],
        lambda: array.astype(random.choice(["f2", "f8", "i1", "i2", "i4", "u4", "u8", "c8", "O"])),
        lambda: array.astype(array.dtype.newbyteorder()),
        lambda: np.frombuffer(b"0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape),
        lambda: np.broadcast_to(array[..., :1], array.shape),
        lambda: array + array.dtype.type(3),
        lambda: array * -1,
        lambda: array.view(np.recarray),
        lambda: np.ma.array(array),
        lambda: pickle.loads(pickle.dumps(array)),
        lambda: (array,),
        lambda: array.tolist(),
        lambda: None,
    ]
    return ways[random.integers(len(ways))]()


def spoil_one(random, nest):
    leaves, tree = optree.tree_flatten(nest)
    index = random.choice([i for i, leaf in enumerate(leaves) if type(leaf) is not bool])
    if isinstance(leaves[index], np.ndarray) and leaves[index].size:
        leaves[index] = spoil(random, leaves[index])
    return tree.unflatten(leaves)


KINDS = ["time", "batch", "ragged", "frame"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("frozen", [False, True])
def test_later_calls_of_any_size_skip_the_checks(monkeypatch, kind, frozen):
    random, layer = np.random.default_rng(0), make_layer()
    # Enough steps for several passes of the sort, and enough sequences for several groups.
    sizes = [(1, 1), (0, 2), (3, 0), (300, 4), (18, 150), *random.integers(1, 9, (20, 2))]
    calls = [draw(random, kind, *size) for size in sizes]
    with rc.backend("interpreter"):
        expected = [run(layer, call) for call in calls]
    layer = layer.freeze() if frozen else layer
    run(layer, calls[0])
    monkeypatch.delattr(Arguments, "_plan")
    assert_close([run(layer, call) for call in calls], expected)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_so_do_later_gradients(monkeypatch, kind):
    random, layer = np.random.default_rng(0), make_layer()
    calls = [draw(random, kind, *size) for size in [(2, 2), (40, 9), (6, 1)]]

    def everything(call):
        results, pullback = layer.vjp(**call)
        return results, pullback(*results)

    with rc.backend("interpreter"):
        expected = list(map(everything, calls))
    everything(calls[0])
    monkeypatch.delattr(Converter, "per_step")
    assert_close(list(map(everything, calls)), expected)


def test_so_do_the_operators(monkeypatch):
    def calls(steps):
        x, h, w = (np.ones(shape, np.float32) for shape in [(steps, 2, 6), (2, 2), (2, 6)])
        lengths, tf = np.array([steps, 1]), ops.tensorflow
        ops.paddle.gru(x[:, 0], [[0, 1, steps]], w, h0=h)
        ops.paddle.gru_unit_grad(x[0], h, w, hidden_grad=h)
        ops.nd4j.gru_bp(x[..., :2], h, w, w, w[0], x[..., :2])
        weights = np.ones((2, 2, 2), np.float32)
        ops.onnx.rnn(x[..., :2], weights, weights, None, lengths, direction="bidirectional", clip=3)
        options = {"dtype": np.float32, "time_major": True, "variables": variables}
        results, pullback = tf.vjp(tf.bidirectional_dynamic_rnn, cell, cell, x, lengths, **options)
        return pullback(*results)

    cell, variables = ops.tensorflow.LSTMCell(3), {}
    calls(2)
    monkeypatch.delattr(Converter, "per_step")
    assert calls(7).inputs.shape == (7, 2, 6)


@pytest.mark.parametrize("kind", KINDS)
def test_spoilt_arguments_fare_as_they_would_with_the_checks(kind):
    random, layer = np.random.default_rng(1), make_layer()
    params, errors = layer.params, 0
    run(layer, draw(random, kind))
    for _ in range(400):
        layer.params, call = spoil_one(random, (params, draw(random, kind)))
        with rc.backend("interpreter"):
            expected = outcome(run, layer, call)
        assert_same_outcome(outcome(run, layer, call), expected)
        errors += isinstance(expected, Exception)
    assert 100 < errors < 300


@pytest.mark.parametrize("kind", KINDS[:3])
def test_so_do_spoilt_cotangents(kind):
    random, layer = np.random.default_rng(2), make_layer()
    call = draw(random, kind) | {"reset_state": None}
    with rc.backend("interpreter"):
        results, reference = layer.vjp(**call)
    pullback = [layer.vjp(**call)[1] for _ in range(2)][1]
    for _ in range(100):
        seeds = spoil_one(random, random_like(random, results))
        assert_same_outcome(outcome(pullback, *seeds), outcome(reference, *seeds))


def test_cotangents_cannot_agree_on_other_sizes():
    layer, x = rc.RNN(2, 3), np.ones((4, 2, 2), np.float32)
    pullback = [layer.vjp(x, wrt="state")[1] for _ in range(2)][1]
    for shape in ((9, 2, 3), (4, 5, 3)):
        with pytest.raises(rc.ShapeError, match="d_outputs has shape"):
            pullback(np.ones(shape, np.float32))


def test_offsets_are_checked_on_every_call():
    layer, ragged = rc.RNN(2, 3), rc.Ragged(np.ones((5, 2), np.float32), [0, 2, 5])
    layer(ragged)
    ragged.offsets.flags.writeable = True
    for wrong in ([1, 2, 5], [0, 6, 5], [0, -1, 5], [0, 2, 4], [0, 2, 6]):
        ragged.offsets[:] = wrong
        with pytest.raises(rc.ShapeError, match="offsets"):
            layer(ragged)


def test_absurd_sizes_are_refused():
    layer = rc.RNN(2, 3)
    layer(np.ones((1, 1, 2), np.float32))
    with pytest.raises(rc.ShapeError, match="rows"):
        layer(np.broadcast_to(np.ones(2, np.float32), (1 << 40, 1 << 10, 2)))
    with pytest.raises(rc.ShapeError, match="rows"):
        layer(np.empty((0, 1 << 59, 2), np.float32), mask=np.empty((0, 1 << 59), bool))
    with pytest.raises(MemoryError):
        layer(np.broadcast_to(np.ones(2, np.float32), (1 << 34, 1 << 10, 2)))


def test_nothing_leaks():
    random, layer = np.random.default_rng(0), make_layer()
    call = draw(random, "time", 300, 2) | {"lengths": np.array([300, 280]), "reset_state": None}
    watched = [call["inputs"], call["lengths"], layer.dtype, *layer.params.values()]

    def held_after(count):
        for _ in range(count):
            results, pullback = layer.vjp(**call)
            pullback(*results)
            outcome(run, layer, call | {"lengths": np.array([2, 301])})
        del results, pullback
        gc.collect()
        return tracemalloc.get_traced_memory()[0], list(map(sys.getrefcount, watched))

    held_after(2)
    tracemalloc.start()
    try:
        before, after = held_after(50), held_after(400)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 4000
    assert after[1] == before[1]


@pytest.mark.parametrize("wrt", ["inputs", "state"])
def test_a_ragged_pullback_that_is_given_no_rows(wrt):
    layer, x = rc.GRU(3, 5), rc.Ragged(np.ones((5, 3), np.float32), [0, 2, 5])
    with rc.backend("interpreter"):
        (_, final), reference = layer.vjp(x, wrt=wrt)
    assert_close(layer.vjp(x, wrt=wrt)[1](None, final), reference(None, final))


def test_generation_always_needs_its_steps():
    layer = rc.Layer(lambda p, x, h: (h, 2 * h), None, np.ones(3, np.float32))
    layer(None, steps=1)
    frozen = layer.freeze()
    frozen(None, steps=2)
    with pytest.raises(rc.ArgumentError, match="steps= must say"):
        frozen(None, mask=np.ones((4, 2), bool))


def test_a_frozen_layer_is_freed_without_the_collector():
    frozen, frame = make_layer().freeze(), np.ones((1, INPUT), np.float32)
    for _ in range(3):
        frozen.step(frame, frozen.initial_state(1))
    (runner,) = map(weakref.ref, frozen._runners.values())
    gc.disable()
    try:
        del frozen
        assert runner() is None
    finally:
        gc.enable()
