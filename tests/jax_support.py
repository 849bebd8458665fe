"""A hand-written lax.scan that shares nothing with Recurra, and small cells in both languages."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurra as rc

# Modules are collected before any test starts JAX. Compiling is most of these tests, and the flags
# cut that. XLA aborts on a flag that it does not know, so they are for one release.
if jax.__version__.startswith("0.10."):
    QUICKLY = (
        "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0 "
        "--xla_cpu_parallel_codegen_split_count=1 --xla_llvm_disable_expensive_passes=true"
    )
    os.environ["XLA_FLAGS"] = f"{QUICKLY} {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)

STEPS, BATCH, INPUT, HIDDEN = 6, 4, 3, 5
LENGTHS = np.array([6, 0, 3, 5])
MASK = np.random.default_rng(1).random((STEPS, BATCH)) < 0.7
RESETS = np.random.default_rng(2).random((STEPS, BATCH)) < 0.3
RESETS[0, 0] = RESETS[4, 2] = True  # Before a first step, and past a length.


def normal(*shape, seed=0, dtype=np.float32):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) / 2).astype(dtype)


def problem(dtype=np.float32, steps=STEPS, batch=BATCH, seed=0):
    """The params, inputs and state of `gated`."""
    shapes = {"w": (INPUT, 2 * HIDDEN), "u": (HIDDEN, 2 * HIDDEN), "b": (2 * HIDDEN,)}
    params = {name: normal(*shape, seed=seed, dtype=dtype) for name, shape in shapes.items()}
    x, h = normal(steps, batch, INPUT, seed=seed), normal(batch, HIDDEN, seed=seed)
    return params, x.astype(dtype), h.astype(dtype)


def gated(p, x, h):
    z, n = rc.split(x @ p["w"] + h @ p["u"] + p["b"], 2)
    h = h + rc.sigmoid(z) * (rc.tanh(n) - h)
    return h, h


def gated_in_jax(p, x, h):
    z, n = jnp.split(x @ p["w"] + h @ p["u"] + p["b"][None], 2, -1)
    h = h + jax.nn.sigmoid(z) * (jnp.tanh(n) - h)
    return h, h


def ours(p, x, h, **options):
    return rc.scan(gated, p, x, h, **options)


def theirs(p, x, h, cell=gated_in_jax, lengths=None, mask=None, resets=None, **options):
    """What `scan` means, for a state and an output of one array."""
    reverse, fresh = options.get("reverse", False), options.get("reset_state", 0)
    times = jnp.arange(len(x))
    present = times[:, None] < (jnp.full(x.shape[1], len(x)) if lengths is None else lengths)[None]
    live = present if mask is None else present & (mask != 0)
    starts = jnp.zeros_like(present) if resets is None else present & (resets != 0)

    def step(h, given):
        t, x, live, starts = given
        h = h if reverse else jnp.where(starts[:, None], fresh, h)
        y, new = cell(p, x, h)
        h = jnp.where(live[:, None], new, h)
        h = jnp.where(starts[:, None] & (t > 0), fresh, h) if reverse else h
        return h, jnp.where(live[:, None], y, 0)

    h = jnp.broadcast_to(h, (x.shape[1], h.shape[-1]))
    return jax.lax.scan(step, h, (times, x, live, starts), reverse=reverse)[::-1]


def loss_of(function):
    def loss(*arguments, **options):
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(function(*arguments, **options)))

    return loss


def with_gradients(function, count=3):
    """Its results, and the gradients of that loss in its first arguments."""

    def run(*given, **options):
        results, pullback = jax.vjp(
            lambda *x: function(*x, *given[count:], **options), *given[:count]
        )
        return results, pullback(jax.tree.map(jnp.cos, results))

    return run


def assert_close(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for got, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert isinstance(got, jax.Array)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, float), np.asarray(wanted, float)
        assert np.isfinite(wanted).all()
        limit = tolerance * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit)


def kernel_calls(function, *arguments, platform="cpu"):
    """How many its program has. None may be a callback."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    assert "callback" not in text
    return text.count("custom_call @recurra")


both_ways = pytest.mark.parametrize("backend", ["cpu", "interpreter"])
