"""Train a layer-norm GRU with optax on the adding problem, with new lengths in every batch.

Each step of a sequence has a number and a flag, and the answer is the sum of the two numbers that
are flagged (Hochreiter and Schmidhuber, 1997). Always answering 1 gives an error of 0.167.
"""

import argparse
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
import optax

import recurra as rc

INPUT, HIDDEN, BATCH, SHORTEST, LONGEST = 2, 32, 64, 10, 50


def cell(p, x, h):
    gates = rc.layer_norm(rc.concatenate([x, h]) @ p["weight"], p["scale"], p["bias"])
    r, z, n = rc.split(gates, 3)
    h = h + rc.sigmoid(z - 1) * (rc.tanh(rc.sigmoid(r) * n) - h)
    return None, h


def initial_params(key):
    first, second = jax.random.split(key)
    matrix, gates = jax.nn.initializers.lecun_normal(), 3 * HIDDEN
    own = {"weight": matrix(first, (INPUT + HIDDEN, gates))}
    own |= {"scale": jnp.ones(gates), "bias": jnp.zeros(gates)}
    return {"cell": own, "start": jnp.zeros(HIDDEN), "head": matrix(second, (HIDDEN, 1))}


def draw_batch(random):
    """One flag lies in each half of a sequence."""
    lengths, sequences = random.integers(SHORTEST, LONGEST + 1, BATCH), np.arange(BATCH)
    numbers, flags = random.random((LONGEST, BATCH)), np.zeros((LONGEST, BATCH))
    flags[random.integers(lengths // 2), sequences] = 1
    flags[random.integers(lengths // 2, lengths), sequences] = 1
    return np.float32(np.stack([numbers, flags], -1)), lengths, np.float32(numbers * flags).sum(0)


def loss(params, x, lengths, sums):
    _, final = rc.scan(cell, params["cell"], x, params["start"], lengths=lengths)
    return optax.squared_error((final @ params["head"])[:, 0], sums).mean()


def train(steps, seed=0):
    """Yields the loss of each batch."""
    schedule = optax.cosine_decay_schedule(1e-2, steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))

    @jax.jit  # The lengths are traced, so this is compiled once.
    def update(params, state, *batch):
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        changes, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, changes), state, value

    params, random = initial_params(jax.random.key(seed)), np.random.default_rng(seed)
    state = optimiser.init(params)
    for _ in range(steps):
        params, state, value = update(params, state, *draw_batch(random))
        yield float(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="default: 1000")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    start, recent = perf_counter(), []
    print("step  squared error  seconds")
    for step, value in enumerate(train(steps), 1):
        recent.append(value)
        if step % 100 == 0 or step == steps:
            print(f"{step:4}  {np.mean(recent):13.5f}  {perf_counter() - start:7.1f}")
            recent.clear()


if __name__ == "__main__":
    main()
