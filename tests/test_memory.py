"""Kernels stay inside their arrays, and are right for caches of any size."""

import ctypes
import mmap

import numpy as np
import optree
import pytest
from support import assert_close, normal, random_like
from test_cells import draw

import recurra as rc
from recurra.backends.cpu import cpython, door, executable, memory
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


def guard_everything(monkeypatch, at_end):
    """Routines made from now on get guarded arrays, and make guarded results."""
    made = []

    def allocator(fill):
        @ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_int, ctypes.POINTER(ctypes.c_int64), ctypes.py_object
        )
        def allocate(rank, shape, dtype):
            return guarded(np.full(shape[:rank], fill, dtype), at_end)

        made.append(allocate)
        return ctypes.cast(allocate, ctypes.c_void_p).value

    def guarded_routine(*description):
        run = routine(*description)
        return lambda threads, saved, *arguments, keep=made: run(
            threads, saved, *(guarded(x, at_end) if type(x) is np.ndarray else x for x in arguments)
        )

    def bytes_for(size):
        """All ones in every byte is a NaN, so reading what nothing wrote shows too."""
        return guarded(np.full(size, 255, np.uint8), at_end)

    routine = door.Door.routine
    api = dict(zip(cpython.Api.fields, np.frombuffer(cpython.api(), int), strict=True))
    api |= {"PyArray_Empty": allocator(np.nan), "PyArray_Zeros": allocator(0)}
    monkeypatch.setattr(cpython, "api", lambda: cpython.Api.pack(**api))
    monkeypatch.setattr(door.Door, "routine", guarded_routine)
    monkeypatch.setattr(memory, "lease", bytes_for)
    monkeypatch.setattr(memory, "shortcuts", lambda size: (lambda: bytes_for(size), id))


@pytest.fixture
def _fresh_networks():
    network_of.cache_clear()
    yield
    network_of.cache_clear()


@pytest.mark.usefixtures("_fresh_networks")
@pytest.mark.parametrize("name", ["layer_norm_lstm", "views_and_ties", "shifts"])
@pytest.mark.parametrize(("steps", "batch"), [(1, 3), (4, 7)])
def test_guard_pages_around_every_array(each_target, name, steps, batch):
    cell, _, *arguments = draw(name, np.float32, steps, batch)
    random = np.random.default_rng(0)
    mask, resets = random.random((2, steps, batch)) < 0.8
    flags = {"lengths": random.integers(1, steps + 1, batch), "mask": mask, "resets": resets}

    def run(options):
        results, pullback = rc.vjp(cell, *arguments, **options)
        return results, pullback(*random_like(np.random.default_rng(0), results))

    expected = [run({}), run(flags)]
    for at_end in (False, True):
        network_of.cache_clear()
        with pytest.MonkeyPatch.context() as patch:
            guard_everything(patch, at_end)
            found = [run({}), run(flags)]
        assert_close(found, expected)
        assert not any(array.flags.owndata for array in optree.tree_leaves(found[0][0]))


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
