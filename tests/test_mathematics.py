"""The kernels' own exp, log and the rest: their error bounds, ranges and special values."""

import numpy as np
import pytest
import torch
from exact import EXACT as IN_NUMPY

import recurra as rc
from recurra.backends.cpu.target import host_targets

BOUND = {np.float32: 1e-6, np.float64: 1e-14}
# Python's erf is too slow for the dense sweep.
EXACT = IN_NUMPY | {"erf": lambda x: torch.erf(torch.from_numpy(x.astype(np.float64))).numpy()}


def compiled(function, *arrays):
    """Rows of 19 have a whole vector and a part of one, on every target."""
    size = len(arrays[0])
    inputs = tuple(np.pad(array, (0, -size % 19)).reshape(1, -1, 19) for array in arrays)
    return rc.scan(lambda p, x, h: (function(*x), h), None, inputs, None)[0].ravel()[:size]


def assert_within(found, exact, dtype, bound):
    with np.errstate(over="ignore"):
        rounded = exact.astype(dtype)
    np.testing.assert_allclose(found, rounded, rtol=bound, atol=2 * np.finfo(dtype).tiny)


@pytest.mark.parametrize("dtype", BOUND)
@pytest.mark.parametrize("name", EXACT)
def test_error_bounds_and_special_values(each_target, name, dtype):
    limits = np.finfo(dtype)
    sizes = np.exp(np.linspace(np.log(limits.tiny) + 1, np.log(limits.max) - 1e-3, 20_001))
    reach = 1.1 * np.log(limits.max)
    sweeps = [np.linspace(-end, end, 30_001) for end in (1.5, 12, reach)]
    x = np.concatenate([sizes, -sizes, *sweeps, [0, 1, -1, np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(np.longdouble))
    assert_within(compiled(getattr(rc, name), x), exact, dtype, BOUND[dtype])


def dense_sweep(dtype):
    """In pieces: every 17th float32, or float64s of every size and more where functions bend."""
    if dtype is np.float32:
        for start in range(0, 2**32, 2**24):
            yield np.arange(start, start + 2**24, 17).astype(np.uint32).view(dtype)
        return
    random, size = np.random.default_rng(0), 500_000
    for _ in range(4):
        yield random.integers(2**64, size=size, dtype=np.uint64).view(dtype)
        yield random.choice([-1, 1], size) * np.exp(random.uniform(-45, 7, size))
        yield from (random.uniform(-end, end, size) for end in (2, 8, 45, 750))
        yield random.choice([-1, 1], size) + random.normal(size=size) * 2.0 ** -random.integers(
            1, 53, size
        )


@pytest.mark.soak
@pytest.mark.parametrize("dtype", BOUND)
@pytest.mark.parametrize("name", EXACT)
def test_error_bounds_over_a_dense_sweep(record_property, name, dtype):
    limits, worst = np.finfo(dtype), 0.0
    wider = np.float64 if dtype is np.float32 else np.longdouble
    for x in dense_sweep(dtype):
        with np.errstate(all="ignore"):
            exact = EXACT[name](np.where(abs(x) < limits.tiny, 0, x).astype(wider))
        is_usual = (abs(exact) > 2 * limits.tiny) & (abs(exact) < limits.max)
        for target in host_targets():
            with rc.backend(target.name):
                found = compiled(getattr(rc, name), x)
            assert_within(found[~is_usual], exact[~is_usual], dtype, BOUND[dtype])
            errors = abs(found[is_usual] / exact[is_usual] - 1)
            assert errors.max(initial=0) < BOUND[dtype], (target.name, x[is_usual][errors.argmax()])
            worst = max(worst, float(errors.max(initial=0)))
            if name in ("sigmoid", "tanh", "erf"):
                assert not (abs(found) > 1).any()
    record_property("worst", worst)


@pytest.mark.parametrize("dtype", BOUND)
def test_the_error_of_a_power_grows_no_faster_than_its_logarithm(each_target, dtype):
    random, reach = np.random.default_rng(0), 0.99 * -np.log(np.finfo(dtype).tiny)
    logarithms = random.uniform(-reach, reach, (2, 50_000)) * random.random((2, 50_000)) ** 3
    base = np.exp(logarithms[0]).astype(dtype)
    exponent = (logarithms[1] / np.maximum(abs(logarithms[0]), 1e-3)).astype(dtype)
    exact = np.power(base.astype(np.longdouble), exponent)
    errors = abs(compiled(np.power, base, exponent) / exact - 1)
    assert (errors / (1 + abs(np.log(exact)))).max() < BOUND[dtype]


@pytest.mark.parametrize("dtype", BOUND)
def test_gates_stay_in_range(each_target, dtype):
    x = np.concatenate([np.linspace(-45, 45, 400_001), [-np.inf, -1e30, 1e30, np.inf]]).astype(
        dtype
    )
    sigmoid, tanh = compiled(rc.sigmoid, x), compiled(rc.tanh, x)
    assert (sigmoid.min(), sigmoid.max(), tanh.min(), tanh.max()) == (0, 1, -1, 1)
    assert (sigmoid[-4:].tolist(), tanh[-4:].tolist()) == ([0, 0, 1, 1], [-1, -1, 1, 1])


@pytest.mark.parametrize("dtype", BOUND)
@pytest.mark.parametrize("function", [np.power, np.maximum, np.minimum, np.divide, np.not_equal])
def test_pairs_of_special_values(each_target, function, dtype):
    values = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, 1e30, -1e30, np.inf, -np.inf, np.nan]
    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.longdouble), y.astype(np.longdouble))
    assert_within(compiled(function, x, y), exact, dtype, 100 * BOUND[dtype])


def test_nan_passes_through_and_stays_in_its_sequence(each_target):
    layer = rc.RNN(3, 20, activation="relu", seed=0)
    x = np.ones((4, 9, 3), np.float32)
    clean = layer(x)[0]
    x[1, 4, 0] = np.nan
    outputs = layer(x)[0]
    assert np.isnan(outputs[1:, 4]).all()
    np.testing.assert_array_equal(np.delete(outputs, 4, axis=1), np.delete(clean, 4, axis=1))
    top = rc.scan(lambda p, x, h: (rc.max(x), h), None, x, None)[0]
    assert np.isnan(top[1, 4, 0])


def test_denormals_are_flushed_inside_a_kernel_only():
    tiny = np.array([np.finfo(np.float32).tiny], np.float32)
    assert compiled(lambda x: x / 4, tiny) == 0
    assert tiny / 4 > 0
