"""Kernels stay inside their arrays, and are right for caches of any size."""

import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import optree
import pytest
from guards import guard_everything
from support import assert_close, assert_same_bits, normal, plain, random_like
from test_cells import draw

import recurra as rc
from recurra.backends.cpu import executable
from recurra.backends.cpu.target import Caches
from recurra.network import network_of


@pytest.fixture(autouse=True)
def _fresh_networks():
    network_of.cache_clear()
    yield
    network_of.cache_clear()


@pytest.mark.parametrize("name", ["layer_norm_lstm", "views_and_ties", "shifts"])
@pytest.mark.parametrize(("steps", "batch"), [(1, 3), (4, 7)])
def test_guard_pages_around_every_array(each_target, name, steps, batch):
    cell, _, *arguments = draw(name, np.float32, steps, batch)
    random = np.random.default_rng(0)
    mask, resets = random.random((2, steps, batch)) < 0.8
    flags = {"lengths": random.integers(1, steps + 1, batch), "mask": mask, "resets": resets}

    def run(options):
        results, pullback = rc.vjp(cell, *arguments, **options)
        return results, pullback(*random_like(np.random.default_rng(0), results))

    expected = [run({}), run(flags)]
    for at_end in (False, True):
        network_of.cache_clear()
        with pytest.MonkeyPatch.context() as patch:
            guard_everything(patch, at_end)
            found = [run({}), run(flags)]
        assert_close(found, expected)
        assert not any(array.flags.owndata for array in optree.tree_leaves(found[0][0]))


def test_caches_so_small_that_all_weights_are_distant(monkeypatch, each_target):
    random = np.random.default_rng(0)
    x, lengths = normal(random, (40, 13, 300)), random.integers(0, 41, 13)

    def run():
        network_of.cache_clear()
        layer = rc.GRU(300, 70, reset_after=False, dtype=np.float64, seed=0)
        results, pullback = layer.vjp(x, lengths=lengths)
        return results, pullback(*results)

    with rc.backend("interpreter"):
        expected = run()
    monkeypatch.setattr(executable, "host_caches", lambda: Caches(16 << 10, 16 << 10))
    assert_close(run(), expected)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_guard_pages_around_a_frozen_stack(monkeypatch, precision, at_end):
    random = np.random.default_rng(0)
    x, lengths = normal(random, (5, 7, 9), np.float32), random.integers(0, 6, 7)

    def run():
        network_of.cache_clear()
        frozen = rc.RNN(9, 9, 2, seed=0).freeze(precision)
        return frozen(x, lengths=lengths), frozen.step(x[0, :1], frozen.initial_state(1))

    expected = run()
    kinds = guard_everything(monkeypatch, at_end)
    assert_same_bits(run(), expected)
    assert kinds == {"argument", "result", "packed", "plan", "scratch"}


def test_saved_values_have_guards_too(monkeypatch):
    kinds = guard_everything(monkeypatch, at_end=True)
    rc.vjp(lambda p, x, h: (None, x * h), None, np.ones((2, 1, 1)), np.ones(1))
    assert "saved" in kinds


STRAY_KERNEL = """
import resource
import numpy as np
import recurra as rc
from guards import guarded

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
x = np.lib.stride_tricks.as_strided(guarded(np.ones((1, 1, 4)), at_end=True), (1, 1, 5))
rc.scan(lambda p, x, h: (x, h), None, x, None)
"""


def test_a_guard_stops_a_kernel_that_reads_one_number_too_many():
    child = subprocess.run([sys.executable, "-c", STRAY_KERNEL], cwd=Path(__file__).parent)
    assert -child.returncode in (signal.SIGSEGV, signal.SIGBUS)


def read_only(array, _):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array, _):
    return np.ndarray(array.shape, array.dtype, bytearray(b"?" + array.tobytes()), offset=1)


def unaligned_rows(array, _):
    """The first is aligned."""
    records = np.zeros(len(array), [("row", array.dtype, array.shape[1:]), ("gap", np.uint8)])
    records["row"] = array
    return records["row"]


def byte_swapped(array, _):
    return array.astype(array.dtype.newbyteorder())


def broadcast_rows(array, _):
    return np.broadcast_to(array[(slice(1),) * (array.ndim - 1)], array.shape)


def broadcast_columns(array, _):
    return np.broadcast_to(array[..., :1], array.shape)


def backward_rows(array, _):
    axes = tuple(range(max(1, array.ndim - 1)))
    return np.flip(np.flip(array, axes).copy(), axes)


def backward(array, _):
    return np.flip(np.flip(array).copy())


def mapped(array, path):
    array.tofile(path)
    return np.memmap(path, array.dtype, "r", shape=array.shape)


def viewed_map(array, path):
    return np.asarray(mapped(array, path))


def conditioned(p, x, h, static):
    h = rc.tanh(x @ p["x"] + p["h"] @ h + p["b"]) * static
    return h, h


@pytest.mark.parametrize("ragged", [False, True], ids=["padded", "ragged"])
@pytest.mark.parametrize(
    "store",
    [
        *(read_only, unaligned, unaligned_rows, byte_swapped, broadcast_rows, broadcast_columns),
        *(backward_rows, backward, mapped, viewed_map),
    ],
)
def test_arrays_stored_in_any_way(tmp_path, store, ragged):
    """One at a time, since any that needs converting sends them all through Python's checks."""
    random, rows = np.random.default_rng(0), (9,) if ragged else (3, 4)
    shapes = {"x": (*rows, 5), "w_x": (5, 11), "w_h": (11, 11), "b": (11,), "d_y": (*rows, 11)}
    shapes |= dict.fromkeys(["h", "static", "reset_state", "d_h"], (4, 11))
    usual = {name: normal(random, shape, np.float32, 0.5) for name, shape in shapes.items()}
    usual |= {"mask": random.random(rows) < 0.8, "resets": random.random(rows) < 0.3}
    usual["bounds"] = np.array([0, 4, 4, 7, 9] if ragged else [2, 0, 3, 3])
    paths = (tmp_path / str(i) for i in count())

    def run(x, w_x, w_h, b, h, d_y, d_h, bounds, **options):
        x, options = (
            (rc.Ragged(x, bounds), options) if ragged else (x, options | {"lengths": bounds})
        )
        results, pullback = rc.vjp(conditioned, {"x": w_x, "h": w_h, "b": b}, x, h, **options)
        return results, pullback(d_y, d_h)

    cases = []
    for name, array in usual.items():
        if not (ragged and name == "bounds" and store is broadcast_columns):
            stored = store(array, next(paths))
            with rc.backend("interpreter"):
                expected = run(**usual | {name: np.array(stored, array.dtype, order="C")})
            cases.append((usual | {name: stored}, expected))
    for at_end in (None, False, True):
        network_of.cache_clear()
        with pytest.MonkeyPatch.context() as patch:
            if at_end is not None:
                guard_everything(patch, at_end)
            for given, expected in cases:
                assert_close(run(**given), expected)


@pytest.mark.parametrize("store", [unaligned, unaligned_rows, byte_swapped, backward, mapped])
def test_a_layer_that_skips_its_checks_still_sees_how_arrays_are_stored(tmp_path, store):
    random, layer = np.random.default_rng(0), rc.RNN(9, 9, 2, seed=0)
    x, h = normal(random, (5, 7, 9), np.float32), normal(random, (2, 7, 9), np.float32)
    for run, rows in ((layer, x), (layer.freeze(), x), (layer.freeze().step, x[0])):
        expected = run(rows, h)
        assert_same_bits(run(store(rows, tmp_path / f"x{id(run)}"), h), expected)
        assert_same_bits(run(rows, store(h, tmp_path / f"h{id(run)}")), expected)
    expected = layer(x, h)
    for name, array in layer.params.items():
        layer.params[name] = store(array, tmp_path / name)
        assert_same_bits(layer(x, h), expected)


# Pages of zeros take no memory until they are written, so these arrays cost little.
HUGE = 2**31


def running_total(p, x, h):
    return x + h, x + h


@pytest.mark.soak
@pytest.mark.parametrize("layout", ["time", "batch", "ragged"])
def test_rows_that_lie_beyond_two_to_the_31(layout):
    steps, width = HUGE // 2048 + 8, 1024
    shape = {"time": (steps, 2), "batch": (2, steps), "ragged": (2 * steps,)}[layout]

    def by_sequence(array):
        if layout == "time":
            return array.swapaxes(0, 1)
        return array.reshape(2, steps, *array.shape[len(shape) :])

    x, seeds = (np.zeros((*shape, width), np.float32) for _ in range(2))
    mask, live = np.zeros(shape, bool), [0, steps // 2 + 1, steps - 2, steps - 1]
    values = np.random.default_rng(0).integers(-9, 9, (2, len(live), width))
    by_sequence(x)[:, live] = by_sequence(seeds)[:, live] = values
    by_sequence(mask)[:, live] = True
    assert x.size > HUGE
    inputs = rc.Ragged(x, [0, steps, 2 * steps]) if layout == "ragged" else x
    options = {"mask": mask, "batch_first": layout == "batch"}
    (outputs, final), pullback = rc.vjp(
        running_total, None, inputs, np.zeros(width, x.dtype), **options
    )
    np.testing.assert_array_equal(by_sequence(plain(outputs))[:, live], values.cumsum(1))
    np.testing.assert_array_equal(final, values.sum(1))
    later = values[:, ::-1].cumsum(1)[:, ::-1]
    np.testing.assert_array_equal(by_sequence(plain(pullback(seeds).inputs))[:, live], later)


@pytest.mark.soak
def test_more_than_two_to_the_31_rows():
    x = np.zeros((HUGE // 64 + 2, 64, 1), np.float32)
    x[[0, len(x) // 2, -1], :, 0] = values = np.random.default_rng(0).integers(1, 99, (3, 64))
    _, final = rc.scan(lambda p, x, h: (None, x + h), None, x, np.zeros(1, np.float32))
    np.testing.assert_array_equal(final[:, 0], values.sum(0))


@pytest.mark.soak
@pytest.mark.parametrize("steps", [1, 50], ids=["unpacked", "packed"])
@pytest.mark.parametrize(
    "view",
    [lambda p: p[-1, -15:].reshape(3, 5), lambda p: p[:, -5:], lambda p: p[:, -3:].T],
    ids=["offset", "rows", "columns"],
)
def test_weights_that_lie_beyond_two_to_the_31(view, steps):
    random, params = np.random.default_rng(0), np.zeros((3, HUGE // 2 + 64), np.float32)
    params[:, -15:], x = normal(random, (3, 15)), normal(random, (steps, 2, 3), np.float32)
    outputs, _ = rc.scan(lambda p, x, h: (x @ view(p), h), params, x, None)
    assert_close(outputs, x @ view(params))
