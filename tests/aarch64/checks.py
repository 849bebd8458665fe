"""Kernels against the interpreter, with few imports and few kernels, since emulation is slow."""

from unittest.mock import patch

import numpy as np
import optree
from exact import EXACT

import recurra as rc
from recurra.backends import selection
from recurra.backends.cpu import dots, libraries
from recurra.backends.cpu.blueprint import Form
from recurra.backends.cpu.exchange import Exchange
from recurra.backends.cpu.executable import CpuBackend
from recurra.backends.cpu.split import Cost, Split
from recurra.backends.cpu.target import host_targets

TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
BOUND = {"float32": 1e-6, "float64": 1e-14}
# Steps and batch that choose each form.
EXTENTS = {Form.UNPACKED: (3, 5), Form.HOISTED: (21, 3), Form.INLINE: (6, 23)}
SPLITS = [Split(directions=2), Split(shards=3), Split(team=2)]

# These are rounded correctly, so they must equal NumPy's.
PAIRS = [np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum]
PAIRS += [np.less, np.less_equal, np.equal, np.not_equal]
PAIRS += [lambda x, y: -abs(x), lambda x, y: np.where(x, y, 7)]


def compare(found, expected, tolerance):
    for got, wanted in zip(*map(optree.tree_leaves, (found, expected)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        error = np.abs(got - wanted).max()
        assert error <= tolerance * np.abs(wanted).max(), error


def check_layer(layer, forms, random, splits=()):
    dtype = layer.dtype

    def train(x, options):
        results, pullback = layer.vjp(x, **options)
        return results, pullback(*optree.tree_map(np.cos, results))

    for form in forms:
        steps, batch = EXTENTS[form]
        x = random.standard_normal((steps, batch, layer.input_size)).astype(dtype)
        mask, resets = random.random((2, steps, batch)) < [[[0.9]], [[0.2]]]
        options = {"lengths": steps - random.integers(0, 3, batch), "mask": mask, "resets": resets}
        with rc.backend("interpreter"):
            expected = train(x, options)
        rc.set_num_threads(1)
        with patch.object(libraries, "kernel", wraps=libraries.kernel) as loaded:
            compare(train(x, options), expected, TOLERANCE[dtype.name])
        assert {call.args[0].variant.form for call in loaded.call_args_list} == {form}
    # A call's split is remembered for its number of threads, so each takes another.
    for threads, split in enumerate(splits, 3):
        rc.set_num_threads(threads)
        with patch.object(Cost, "split", return_value=split) as forced:
            compare(train(x, options), expected, TOLERANCE[dtype.name])
        assert forced.called


def check_primitives(dtype, count):
    def cell(p, x, h):
        results = [getattr(rc, name)(x[0]) for name in EXACT] + [pair(*x) for pair in PAIRS]
        return [*results, x[0] ** x[1], rc.sum(x[1]), rc.max(x[1])], h

    limits, bound = np.finfo(dtype), BOUND[dtype]
    sizes = np.exp(np.linspace(np.log(limits.tiny) + 1, np.log(limits.max) - 1e-3, count))
    sweeps = [np.linspace(-end, end, count) for end in (1.5, 12, 1.1 * np.log(limits.max))]
    special = [0, -0.0, 1, -1, 2, -3, 0.5, -2.5, np.inf, -np.inf, np.nan]
    x = np.concatenate([np.repeat(special, len(special)), sizes, -sizes, *sweeps, [limits.tiny]])
    x, y = (np.resize(each, (1, -(-len(x) // 3), 3)).astype(dtype) for each in (x, special))
    with np.errstate(all="ignore"):
        wide = x.astype(float)
        expected = [(exact(wide), bound) for exact in EXACT.values()]
        expected += [(pair(x, y), 0) for pair in PAIRS]
        expected += [(wide**y, bound * np.fmax(1, np.fmin(np.abs(y * np.log(abs(wide))), 1000)))]
        expected += [(each(y, -1, keepdims=True), 0) for each in (np.sum, np.max)]
        found = rc.scan(cell, None, (x, y), None)[0]
        for number, (got, (exact, error)) in enumerate(zip(found, expected, strict=True)):
            exact = exact.astype(dtype)
            near = np.abs(got - exact) <= error * np.abs(exact) + 2 * limits.tiny
            near = near & np.isfinite(exact) | (got == exact) | np.isnan(got) & np.isnan(exact)
            assert near.all(), (dtype, number, x[~near], got[~near], exact[~near])
    # A kernel flushes denormals, and then gives the thread its own mode back.
    tiny, four = (np.full((1, x.shape[1], 3), each, dtype) for each in (limits.tiny, 4))
    quotient = rc.scan(cell, None, (tiny, four), None)[0][len(EXACT) + PAIRS.index(np.divide)]
    assert not quotient.any()
    assert (tiny / four).all()


def check_precision(precision, target, random):
    """Each row and column spans the levels of int8 exactly, so no rounding can tip."""
    weight = random.integers(-63, 64, (19, 9)).astype(np.float32)
    x = random.integers(-99, 155, (1, 7, 19)).astype(np.float32)
    weight[0], weight[1], x[..., 0], x[..., 1] = 127, 0, -100, 155
    # Both precisions round this away, and float32 would not.
    blurred = x * np.float32([1, 1, *[1 + 2**-11] * 17])
    layer = rc.Layer(lambda p, x, h: (x @ p, h), weight, np.zeros(1, np.float32))
    with rc.backend("interpreter"):
        expected = layer(x)[0]
    with (
        patch.object(selection, "named", return_value=CpuBackend(target, Exchange())),
        # These weights need no rounding, and ml_dtypes takes ten seconds to import here.
        patch.object(dots, "to_bfloat16", lambda x: (x.view(np.uint32) >> 16).astype(np.uint16)),
    ):
        compare(layer.freeze(precision)(blurred)[0], expected, 0)


def main(extensions, seeds="0"):
    """With no seeds, the least that reaches each part."""
    (target,) = host_targets()
    assert (target.name, ",".join(target.extensions)) == ("neon", extensions), target
    random = np.random.default_rng(0)
    check_layer(rc.GRU(5, 7, bidirectional=True, seed=0), Form, random, SPLITS)
    check_layer(rc.RNN(3, 5, dtype=np.float64, seed=0), [Form.HOISTED], random)
    for dtype in BOUND:
        check_primitives(dtype, 20_000 if int(seeds) else 500)
    for precision in ("bfloat16", "int8"):
        for each in (target, target._replace(extensions=())):
            check_precision(precision, each, random)
    for seed in range(int(seeds)):
        kind, dtype = [rc.RNN, rc.GRU, rc.LSTM][seed % 3], list(BOUND)[seed % 2]
        widths = random.integers(1, 70, 2).tolist()
        layer = kind(*widths, 1 + seed % 5 // 3, bidirectional=True, dtype=dtype, seed=seed)
        check_layer(layer, Form, random, SPLITS)
