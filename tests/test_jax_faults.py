"""Bad arguments, traced or not, and releases of JAX that cannot call the kernels."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import (
    HIDDEN,
    LENGTHS,
    MASK,
    assert_close,
    gated,
    normal,
    ours,
    problem,
    with_gradients,
)

import recurra as rc
from recurra.backends import selection
from recurra.hosts.jax import kernels

# XLA's refusals reach Python as either, by the path that the call took.
REFUSED = (jax.errors.JaxRuntimeError, ValueError)
OFFSETS = np.array([0, 3, 3, 4, 6])


def dense(**rows):
    return with_gradients(ours)(*problem(), **rows)


def ragged(offsets, other=OFFSETS):
    p, x, h = problem()
    mask = rc.Ragged(np.ones(6, bool), other)
    return ours(p, rc.Ragged(x[:, 0], offsets), h, mask=mask, steps=3)[1]


@pytest.mark.parametrize(
    ("function", "faults", "message"),
    [
        (dense, [{"lengths": LENGTHS + 1}, {"lengths": LENGTHS - 1}], "lengths holds a number"),
        (dense, [{"lengths": np.uint32(LENGTHS) - np.uint32(1)}], "outside 0 to steps=6"),
        (dense, [{"mask": MASK * each} for each in (0.5, 256.0, np.nan)], "mask holds a number"),
        (dense, [{"resets": MASK * -1}], "resets holds a number other than 0 and 1"),
        (
            ragged,
            [
                {"offsets": np.array(x), "other": np.array(x)}
                for x in ([1, 3, 3, 4, 6], [0, 3, 2, 4, 6], [0, 3, 3, 4, 7], [0, 4, 4, 4, 6])
            ]
            + [{"offsets": OFFSETS, "other": np.array([0, 2, 3, 4, 6])}],
            "offsets must rise from 0 to the 6 rows, by at most steps=3",
        ),
    ],
)
def test_wrong_traced_rows(function, faults, message):
    for fault in faults:
        with pytest.raises(REFUSED, match=message):
            jax.block_until_ready(jax.jit(function)(**fault))
    with rc.backend("interpreter"):
        run = jax.jit(partial(function))
        for fault in faults:
            assert all(np.isnan(each).all() for each in jax.tree.leaves(run(**fault)))


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ({"lengths": LENGTHS[:3]}, rc.ShapeError, "lengths has 3 entries"),
        ({"lengths": LENGTHS[None]}, rc.ShapeError, "lengths has shape .*expected a vector"),
        ({"lengths": LENGTHS * 1.0}, rc.DTypeError, "lengths has dtype float32, expected integers"),
        ({"mask": MASK.T}, rc.ShapeError, "mask has shape .*Is it transposed"),
        ({"resets": MASK * 1j}, rc.DTypeError, "resets has dtype complex64"),
        ({"lengths": [1, 2, 3, 4]}, rc.DTypeError, "lengths is a list of tracers"),
        ({"reverse": True}, rc.DTypeError, "reverse is .*expected True or False"),
    ],
)
def test_wrong_shapes_and_types_are_refused_while_tracing(rows, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(ours, *problem(), **rows)


def test_rows_with_numbers_get_the_usual_errors():
    with pytest.raises(rc.ShapeError, match=r"lengths\[0\] is 7, expected 0 to steps=6"):
        jax.jit(partial(ours, lengths=jnp.asarray(LENGTHS + 1)))(*problem())
    with pytest.raises(rc.ArgumentError, match="mask holds 2"):
        ours(*jax.device_put(problem()), mask=jnp.asarray(MASK * 2))


def test_float64_is_never_rounded_in_silence():
    p, x, h = problem(np.float64)
    with pytest.raises(rc.DTypeError, match=r"state is float64 but inputs is float32"):
        ours(p, jnp.asarray(x), h)
    with pytest.raises(rc.DTypeError, match="jax_enable_x64"):
        jax.jit(lambda lengths: ours(p, x, h, lengths=lengths))(LENGTHS)


@pytest.mark.parametrize(
    "function", [jnp.tanh, jax.nn.sigmoid, jax.lax.tanh, lambda h: jnp.concatenate([h])]
)
def test_a_cell_that_calls_jax(function):
    with pytest.raises(rc.TraceError, match=r"test_jax_faults.py:\d+ calls JAX on a traced value"):
        rc.scan(lambda p, x, h: (None, function(h)), *jax.device_put(problem()))


def test_jax_arrays_where_only_numpy_is_taken():
    p, x, h = problem()
    gain = jnp.asarray(normal(HIDDEN))
    with pytest.raises(rc.TraceError, match="Pass the inputs as JAX arrays too"):
        rc.scan(lambda p, x, h: (None, gain * h), p, x, h)
    with pytest.raises(rc.DTypeError, match=r"for JAX arrays recurra\.scan"):
        rc.Layer(gated, p, h)(jnp.asarray(x))


def test_a_random_key_is_no_parameter():
    p, x, h = problem()
    with pytest.raises(rc.DTypeError, match=r"params\['key'\] has dtype key"):
        ours(p | {"key": jax.random.key(0)}, x, h)


def test_a_narrow_float_is_told_which_types_are_taken():
    p, x, h = problem()
    with pytest.raises(rc.DTypeError, match="float8_e4m3fn, expected floats of 16, 32 or 64 bits"):
        ours(p, jax.device_put(x.astype(jnp.float8_e4m3fn)), h)


def test_debug_nans_names_the_scan():
    p, x, h = problem()
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="recurra_scan"):
        ours(p, x * np.nan, jnp.asarray(h))


def test_another_back_end_is_refused(monkeypatch):
    monkeypatch.setattr(selection, "current", object)
    with pytest.raises(rc.ArgumentError, match="does not take JAX arrays"):
        ours(*jax.device_put(problem()))


def test_export_takes_the_interpreter():
    p, x, h = problem()
    batch = jax.export.symbolic_shape("batch")[0]
    free = jax.ShapeDtypeStruct((6, batch, 3), np.float32), jax.ShapeDtypeStruct((batch,), np.int32)

    def exported():
        function = jax.jit(lambda x, lengths: ours(p, x, h[0], lengths=lengths))
        return jax.export.export(function)(*free)

    with pytest.raises(rc.ShapeError, match="symbolic size"):
        exported()
    with rc.backend("interpreter"):
        program = exported()
    assert_close(program.call(x, LENGTHS), ours(p, x, h[0], lengths=LENGTHS))


def digests(text):
    return re.findall(r"entry = (\d+)", text)


def test_the_handler_refuses_what_it_was_not_prepared_for():
    (digest,) = digests(jax.jit(ours).lower(*problem()).as_text())
    call = jax.ffi.ffi_call(kernels.TARGET, jax.ShapeDtypeStruct((3,), np.float32))
    for attributes, message in (
        ({}, "has not prepared"),
        ({"entry": np.int64(digest) ^ 1 << 40}, "has not prepared"),
        ({"entry": np.int64(digest)}, "not those that its kernels were prepared for"),
    ):
        with pytest.raises(REFUSED, match=message):
            call(np.zeros(3, np.float32), **attributes).block_until_ready()


def test_threads_may_call_at_once():
    run, cases = jax.jit(ours), [problem(steps=200, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda given: jax.block_until_ready(run(*given)), cases))
    assert_close(found, [ours(*given) for given in cases])


SCRIPT = """
import numpy as np, recurra as rc, jax, jaxlib
from recurra.backends.cpu import xla
from recurra.backends.cpu import cache
{}
def loss(w, x):
    return rc.scan(lambda w, x, h: (None, w * h + x), w, x, np.ones(1, "f"))[1].sum()
for steps in (2, 3):
    gradient, given = jax.jit(jax.grad(loss)), (np.float32(2), np.zeros((steps, 1, 1), "f"))
    text = gradient.lower(*given).as_text()
    print(gradient(*given), "while" in text)
print(text)
"""


def run_script(change=""):
    command = [sys.executable, "-c", SCRIPT.format(change)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("jaxlib.__version__ = '0.99.0'", "jaxlib is 0.99.0"),
        ("xla.MAJOR, cache._SOURCE_DIGEST = 9, b'another'", "refused Recurra's FFI handler"),
    ],
)
def test_an_unknown_interface_leaves_jax_running_and_says_so_once(change, reason):
    result = run_script(change)
    assert result.stdout.splitlines()[:2] == ["4.0 True", "12.0 True"]
    assert result.stderr.count(reason) == result.stderr.count("under lax.scan") == 1


def test_a_program_is_the_same_in_every_process(capsys):
    other = run_script()
    assert other.stdout.splitlines()[:2] == ["4.0 False", "12.0 False"]
    assert "lax.scan" not in other.stderr
    exec(SCRIPT.format(""), {})
    assert len(digests(other.stdout)) == 2
    assert digests(other.stdout) == digests(capsys.readouterr().out)
