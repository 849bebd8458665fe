"""Run each kind of call with ever more room, until it fits. Prints what went wrong before."""

import itertools
import resource
from pathlib import Path

import numpy as np

import recurra as rc

LAYER, X = rc.GRU(16, 64, seed=0), np.ones((300, 64, 16), np.float32)


def train():
    (outputs, _), pullback = LAYER.vjp(X)
    return pullback(outputs).inputs


def long_cell(p, x, h):
    for _ in range(150):
        h = rc.tanh(h + x)
    return h, h


def with_room(size, call):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + size, before[1]))
    try:
        return call()
    except MemoryError as error:
        print(error)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


rc.set_num_threads(2)
(outputs, _), pullback = LAYER.vjp(X[:2])
pullback(outputs)
for call in (
    lambda: LAYER(X)[0],
    train,
    lambda: LAYER.freeze()(X)[0],
    lambda: rc.scan(long_cell, None, X[:9], X[0])[0],
):
    attempts = (with_room(int(1.5**power) << 20, call) for power in itertools.count())
    found = next(each for each in attempts if each is not None)
    np.testing.assert_array_equal(found, call())
