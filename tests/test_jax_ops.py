"""The operators on JAX's arrays, against the same calls on NumPy's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import assert_close, loss_of
from test_ops_tensors import GRU, LOD, PADDLE_GRU, case, every_case, normal

import recurra as rc
from recurra.ops import onnx, paddle
from recurra.ops import tensorflow as tf


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64():
        yield


@every_case
def test_values_and_gradients(name):
    function, rows, arrays = case(name)
    expected = function(rows, *arrays)

    def traced(rows, arrays):
        gradients = jax.grad(lambda arrays: loss_of(function)(rows, *arrays))(arrays)
        return function(rows, *arrays), gradients

    def loss_along(distance):
        moved = [x + distance * np.cos(7 * x) for x in arrays]
        return sum(np.sin(each).sum() for each in function(rows, *moved))

    found, gradients = jax.jit(traced)(rows, arrays)
    assert_close(found, expected, 1e-12)
    slope = sum(np.vdot(d, np.cos(7 * x)) for d, x in zip(gradients, arrays, strict=True))
    assert slope == pytest.approx((loss_along(1e-6) - loss_along(-1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("name", ["paddle.gru", "onnx.rnn", "nd4j.gru_bp", "tf.step"])
def test_eager_calls(name):
    function, rows, arrays = case(name)
    for sign in (1, -1):  # The second call takes the shortcut that the first has left.
        given = [sign * each for each in arrays]
        assert_close(function(*jax.device_put([rows, *given])), function(rows, *given), 1e-12)


@pytest.mark.parametrize("name", ["paddle.lstm", "onnx.lstm", "nd4j.gru_cell"])
def test_vmap_and_lax_scan(name):
    function, rows, (x, *rest) = case(name)
    expected = [function(rows, each, *rest) for each in (x, -x)]
    expected = jax.tree.map(lambda *parts: np.stack(parts), *expected)
    for backend in ("cpu", "interpreter"):
        with rc.backend(backend):
            mapped = jax.jit(jax.vmap(lambda rows, x: function(rows, x, *rest)))
            assert_close(mapped(np.stack([rows, rows]), np.stack([x, -x])), expected, 1e-12)


def test_paddles_results_leave_a_jit():
    x, *rest = normal(*PADDLE_GRU)
    found, expected = jax.jit(paddle.gru)(x, LOD, *rest), paddle.gru(x, LOD, *rest)
    assert_close([found.hidden, found.batch_gate], [expected.hidden, expected.batch_gate], 1e-12)
    with pytest.raises(rc.DTypeError, match="lod is traced"):
        jax.jit(paddle.sequence_to_batch)(LOD)


def test_half_precision():
    given = [x.astype(jnp.bfloat16) for x in normal((4, 3, 3), (1, 2, 3), (1, 2, 2))]
    assert_close(jax.jit(onnx.rnn)(*given), onnx.rnn(*given), 1e-2)


def test_variables_that_are_made_while_tracing_outlive_the_trace():
    (x,), variables = normal((3, 4, 3)), {}
    run = partial(tf.dynamic_rnn, GRU, dtype=np.float64, variables=variables, seed=0)
    found = jax.jit(run)(x)
    variables.update({name: np.asarray(each) for name, each in variables.items()})
    assert_close(found, run(x), 1e-12)
