"""Ctrl-C ends a long call, however its threads share the work, and leaves the library usable."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from guards import guarded_bytes
from support import assert_same_bits

import recurra as rc
from recurra.backends.cpu import groups
from recurra.backends.cpu.split import Cost, Split

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs an interval timer")
WIDTH = 256
WEIGHT = np.eye(WIDTH, dtype=np.float32)
# Days of work in no memory, so a call that misses the signal cannot pass by ending.
ENDLESS = 10**11


@pytest.fixture
def alarm():
    """Calls a handler every twentieth of a second, as Ctrl-C would once."""

    def start(handler):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)

    before = signal.getsignal(signal.SIGALRM)
    yield start
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def interrupt_in(function):
    """A handler that waits until the call has reached the kernels."""

    def handler(_, frame):
        if frame.f_code.co_name == function:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    return handler


def cell(w, _, h):
    return None, rc.tanh(h @ w + 1)


def use(monkeypatch, split):
    monkeypatch.setattr(Cost, "split", lambda *_: split)
    rc.set_num_threads(split.threads)


@pytest.mark.parametrize("split", [Split(), Split(shards=3), Split(team=2)], ids=str)
def test_an_endless_call(split, alarm, monkeypatch):
    state = np.zeros((5, WIDTH), np.float32)
    use(monkeypatch, split)
    expected = rc.scan(cell, WEIGHT, None, state, steps=50)
    alarm(interrupt_in("run"))
    with pytest.raises(KeyboardInterrupt):
        rc.scan(cell, WEIGHT, None, state, steps=ENDLESS)
    assert_same_bits(rc.scan(cell, WEIGHT, None, state, steps=50), expected)
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_a_call_on_pytorchs_threads(alarm, monkeypatch):
    weight, state = torch.tensor(WEIGHT), torch.zeros(5, WIDTH)
    use(monkeypatch, Split(team=2))
    torch.set_num_threads(2)
    try:
        expected = rc.scan(cell, weight, None, state, steps=50)
        alarm(interrupt_in("_attempt"))
        with pytest.raises(KeyboardInterrupt):
            rc.scan(cell, weight, None, state, steps=ENDLESS)
        assert_same_bits(rc.scan(cell, weight, None, state, steps=50), expected)
    finally:
        torch.set_num_threads(1)


def test_when_the_calling_thread_has_nothing_to_do(alarm, monkeypatch):
    """The first of two shards gets none of one sequence."""
    use(monkeypatch, Split(shards=2))
    alarm(interrupt_in("run"))
    with pytest.raises(KeyboardInterrupt):
        rc.scan(cell, WEIGHT, None, np.zeros(WIDTH, np.float32), steps=ENDLESS)


@pytest.mark.parametrize("split", [Split(layers=2), Split(team=2)], ids=str)
def test_a_pullback_can_be_called_again(split, alarm, monkeypatch):
    use(monkeypatch, split)
    layer = rc.GRU(1, WIDTH, num_layers=2, seed=0)
    x = np.ones((900, 8, 1), np.float32)
    (_, final), pullback = layer.vjp(x, checkpoint=True, wrt="params")
    expected = pullback(None, final)
    alarm(interrupt_in("_run"))
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        while True:
            pullback(None, final)
    assert_same_bits(pullback(None, final).params, expected.params)


def test_a_handler_that_returns_runs_as_python_does_and_changes_nothing(alarm):
    state, seen = np.zeros((5, WIDTH), np.float32), []
    expected = rc.scan(cell, WEIGHT, None, state, steps=50)

    def handler(_, frame):
        if frame.f_code.co_name == "run" and len(seen) < 3:
            seen.append(np.float32(1e-30) * np.float32(1e-10) > 0)
            rc.scan(cell, -WEIGHT, None, state, steps=50)

    alarm(handler)
    assert_same_bits(rc.scan(cell, WEIGHT, None, state, steps=60_000), expected)
    assert len(seen) > 1
    assert all(seen)


def test_another_threads_call_goes_on(alarm):
    state, results = np.zeros((5, WIDTH), np.float32), []
    expected = rc.scan(cell, WEIGHT, None, state, steps=50)
    other = threading.Thread(
        target=lambda: results.append(rc.scan(cell, WEIGHT, None, state, steps=60_000))
    )
    other.start()
    alarm(interrupt_in("run"))
    with pytest.raises(KeyboardInterrupt):
        rc.scan(cell, WEIGHT, None, state, steps=ENDLESS)
    other.join()
    assert_same_bits(results, [expected])


def test_a_thread_that_was_held_up_stays_inside_the_input(tmp_path):
    """It needs a runtime of its own, and so a process and a cache."""
    settings = os.environ | {"RECURRA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__], env=settings, check=True, timeout=120)


def hold_up_one_of_a_team():
    open_cursor, sleep = groups._open_cursor, ctypes.CDLL(None).usleep

    def late(code, walk, cursor, j, low):
        with code.when((walk.member == 1) & (walk.window == 1) & (j == 0)):
            code.call("should_stop", walk.job)
            code.call(walk.member * ctypes.cast(sleep, ctypes.c_void_p).value, 700_000)
        open_cursor(code, walk, cursor, j, low)

    groups._open_cursor = late
    use(pytest.MonkeyPatch(), Split(team=2))
    layer, size = rc.GRU(512, 128, num_layers=2), 2049 * 2 * 512 * 4
    x = guarded_bytes(size, at_end=True).view(np.float32).reshape(2049, 2, 512)
    x[...] = 0
    layer(x[:50])
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        layer(x)


if __name__ == "__main__":
    hold_up_one_of_a_team()
