"""Kernels stay inside their arrays, and are right for caches of any size."""

import ctypes
import mmap

import numpy as np
import optree
import pytest
from support import assert_close, normal, random_like
from test_cells import draw

import recurra as rc
from recurra.backends.cpu import executable, memory
from recurra.backends.cpu.target import Caches
from recurra.network import network_of


def guarded(array, at_end):
    """A copy that touches an unreadable page, so that one byte too far ends the process."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, room + mmap.PAGESIZE):
        page = ctypes.c_void_p(block.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (room - array.nbytes) * at_end
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("name", ["layer_norm_lstm", "views_and_ties", "shifts"])
@pytest.mark.parametrize(("steps", "batch"), [(1, 3), (4, 7)])
def test_guard_pages_around_every_array(monkeypatch, each_target, name, steps, batch):
    cell, _, *arguments = draw(name, np.float32, steps, batch)
    expected, pullback = rc.vjp(cell, *arguments)
    cotangents = random_like(np.random.default_rng(0), expected)
    wanted, call = pullback(*cotangents), executable._Launch.__call__

    def guarded_call(launch, arrays):
        copies = optree.tree_map(lambda each: guarded(each, at_end), arrays)
        launch._weights = [guarded(each, at_end) for each in launch._weights]
        call(launch, copies)
        optree.tree_map(np.copyto, arrays, copies)

    monkeypatch.setattr(executable._Launch, "__call__", guarded_call)
    # All ones in every byte is a NaN, so reading scratch that nothing wrote shows too.
    monkeypatch.setattr(
        memory, "borrow", lambda size: guarded(np.full(size, 255, np.uint8), at_end)
    )
    monkeypatch.setattr(memory, "give_back", lambda block: None)
    for at_end in (False, True):  # noqa: B007
        results, pullback = rc.vjp(cell, *arguments)
        assert_close((results, pullback(*cotangents)), (expected, wanted))


def test_caches_so_small_that_all_weights_are_distant(monkeypatch, each_target):
    random = np.random.default_rng(0)
    x, lengths = normal(random, (40, 13, 300)), random.integers(0, 41, 13)

    def run():
        network_of.cache_clear()
        layer = rc.GRU(300, 70, reset_after=False, dtype=np.float64, seed=0)
        results, pullback = layer.vjp(x, lengths=lengths)
        return results, pullback(*results)

    with rc.backend("interpreter"):
        expected = run()
    monkeypatch.setattr(executable, "host_caches", lambda: Caches(16 << 10, 16 << 10))
    assert_close(run(), expected)
