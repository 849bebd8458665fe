"""Time small calls, vmap and first calls of `recurra.scan` against a hand-written lax.scan."""

import argparse
import os
import tempfile
from functools import partial
from time import perf_counter

from benchmarks.measure import best_times, confine
from benchmarks.report import duration, machine, markdown
from benchmarks.workloads import Workload, make_data

SMALL = [(1, 1, 16), (10, 1, 32), (20, 8, 32)]  # Steps, batch and width.
MAPPED, SAMPLES = (50, 1, 64), 16


def cases():
    """(name, function of a scan, arguments). Imports wait until the process has been confined."""
    import jax

    def given(steps, batch, width):
        data = make_data(Workload("", "gru", steps, batch, width, width))
        weights = {name.removesuffix("_l0"): each.T for name, each in data.weights.items()}
        return jax.device_put((weights, data.x, data.state[0][0]))

    def gradient(scan):
        return jax.grad(lambda *arguments: scan(*arguments).sum())

    def stacked(nest):
        return jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * SAMPLES), nest)

    for sizes in SMALL:
        name, arguments = "{} steps of {} x {}".format(*sizes), given(*sizes)
        yield f"{name}, jit", jax.jit, arguments
        yield f"{name}, jit(grad)", lambda scan: jax.jit(gradient(scan)), arguments
    yield f"{name}, eager", lambda scan: scan, arguments
    yield f"{name}, eager grad", gradient, arguments
    p, x, h = given(*MAPPED)
    for name, axes, arguments in (
        ("inputs", (None, 0, None), (p, stacked(x), h)),
        ("params", (0, None, None), (stacked(p), x, h)),
    ):
        mapped = partial(jax.vmap, in_axes=axes)
        for order, outer, inner in (
            ("grad(vmap)", gradient, mapped),
            ("vmap(grad)", mapped, gradient),
        ):
            yield f"{order} over {name}", lambda x, f=outer, g=inner: jax.jit(f(g(x))), arguments


def scans():
    """lax.scan is jitted even in the eager rows, since it would otherwise compile on each call."""
    import jax

    import recurra as rc
    from benchmarks.contenders import jax as peer

    def cell(p, x, h):
        return rc.cells.gru({name: each.T for name, each in p.items()}, x, h)

    def theirs(unroll, p, x, h):
        return peer.scan(peer.gru, p, x, (h,), None, None, False, unroll, False)[1]

    rc.set_num_threads(1)
    found = {unroll: jax.jit(partial(theirs, unroll)) for unroll in (1, 4)}
    return {"ours": lambda p, x, h: rc.scan(cell, p, x, h)[0], **found}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.jax_overheads", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    confine(1)
    import jax
    import numpy as np

    def finished(function, arguments):
        return jax.block_until_ready(function(*arguments))

    contenders, rows = scans(), []
    for name, transform, arguments in cases():
        runs, first, results = {}, {}, {}
        for key, scan in contenders.items():
            runs[key], start = partial(finished, transform(scan), arguments), perf_counter()
            results[key], first[key] = runs[key](), perf_counter() - start
        jax.tree.map(
            partial(np.testing.assert_allclose, atol=2e-3, rtol=1e-3), results["ours"], results[1]
        )
        times = best_times(runs, rounds)
        ours, theirs = times["ours"], min(times[1], times[4])
        rows.append([name, duration(ours), duration(theirs), f"{theirs / ours:.2f}x"])
        rows[-1] += [duration(first["ours"]), duration(first[1])]
    titles = ["GRU", "Recurra", "lax.scan", "Ratio", "First call, Recurra", "First call, lax.scan"]
    print(markdown(dict(zip(titles, map(list, zip(*rows, strict=True)), strict=True)), {"GRU"}))
    print(f"\n{machine(1)}, jax {jax.__version__}. Best of {rounds} alternating rounds.")
    print("vmap is over {} samples, each {} steps of {} x {}.".format(SAMPLES, *MAPPED))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RECURRA_CACHE_DIR"] = folder  # So that first calls compile their kernels.
        main()
