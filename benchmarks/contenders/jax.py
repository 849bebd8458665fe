"""A jitted `jax.lax.scan` with the input product hoisted, padded and masked on ragged rows."""

import os
from functools import partial

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

# XLA compiles a small loop to one function and dispatches a larger one operation by operation.
# Raising its limit to 1 MB a step made a 32-unit LSTM at batch 1 run 2.6x as fast (JAX 0.10).
SMALL_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"
os.environ["XLA_FLAGS"] = f"{SMALL_LOOPS} {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # Saves a hand-over between threads.


def rnn(p, hoisted, h):
    return (jnp.tanh(hoisted + h @ p["weight_hh"]),)


def gru(p, hoisted, h):
    xr, xz, xn = jnp.split(hoisted, 3, -1)
    hr, hz, hn = jnp.split(h @ p["weight_hh"] + p["bias_hh"], 3, -1)
    n = jnp.tanh(xn + sigmoid(xr + hr) * hn)
    return (n + sigmoid(xz + hz) * (h - n),)


def lstm(p, hoisted, h, c):
    i, f, g, o = jnp.split(hoisted + h @ p["weight_hh"], 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def norm_gru(p, hoisted, h):
    gates = jax.nn.standardize(hoisted + h @ p["weight"][-h.shape[-1] :], epsilon=1e-5)
    r, z, n = jnp.split(gates * p["scale"] + p["bias"], 3, -1)
    return (h + sigmoid(z - 1) * (jnp.tanh(sigmoid(r) * n) - h),)


CELLS = {"rnn": rnn, "gru": gru, "lstm": lstm, "reset-lstm": lstm, "norm-gru": norm_gru}


def scan(cell, p, x, state, lengths, resets, reverse, unroll, recompute):
    mask = None if lengths is None else jnp.arange(len(x))[:, None] < lengths
    if cell is norm_gru:
        hoisted = x @ p["weight"][: x.shape[-1]]
    else:
        bias = p["bias_ih"] if cell is gru else p["bias_ih"] + p["bias_hh"]
        hoisted = x @ p["weight_ih"] + bias

    def step(state, inputs):
        hoisted, live, reset = inputs
        if reset is not None:
            state = tuple(jnp.where(reset[:, None], 0, part) for part in state)
        new = cell(p, hoisted, *state)
        if live is None:
            return new, new[0]
        carried = jax.tree.map(lambda new, old: jnp.where(live[:, None], new, old), new, state)
        return carried, jnp.where(live[:, None], new[0], 0)

    step = jax.checkpoint(step, prevent_cse=False) if recompute else step
    return jax.lax.scan(step, state, (hoisted, mask, resets), reverse=reverse, unroll=unroll)


def settings(row, data, threads):
    """XLA takes its thread count from the environment and cores that `measure.confine` sets."""

    def using(**options):
        return setting(row, data, partial(scan, CELLS[row.cell], **options))

    yield using(unroll=1, recompute=False)
    if row.steps > 1:
        yield using(unroll=4, recompute=False)
    if row.training:
        yield using(unroll=1, recompute=True)


def setting(row, data, scan):
    """A stack of some `scan`, under jit."""

    def forward(weights, x, state, lengths, resets):
        finals = []
        for layer in range(row.layers):
            halves = []
            for direction, suffix in enumerate(row.suffixes(layer)):
                p = {name.removesuffix(suffix): value for name, value in weights.items()}
                start = tuple(part[len(finals)] for part in state)
                final, y = scan(p, x, start, lengths, resets, direction)
                finals.append(final)
                halves.append(y)
            x = jnp.concatenate(halves, -1)
        return x, [jnp.stack(parts) for parts in zip(*finals, strict=True)]

    def train(cotangent, weights, *inputs):
        outputs, pullback = jax.vjp(lambda p: forward(p, *inputs)[0], weights)
        return outputs, pullback(cotangent)[0]

    def read(result):
        outputs, rest = result
        return outputs, jax.tree.map(jnp.transpose, rest) if row.training else rest

    # Weights are stored [in, out], as JAX's own libraries store them.
    weights = {name: value.T.copy() for name, value in data.weights.items()}
    arguments = (weights, data.x, data.state, data.lengths, data.resets)
    arguments = jax.device_put((data.cotangent, *arguments) if row.training else arguments)
    jitted = jax.jit(train if row.training else forward)

    def run():
        result = jitted(*arguments)
        result[0].block_until_ready()  # One program computes them all.
        return result

    return run, read
