"""Memory in which a kernel's stray read or write ends the process, or leaves a NaN."""

import ctypes
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

from recurra.arrays import round_up
from recurra.backends.cpu import cpython, memory, routines
from recurra.backends.cpu.blueprint import LINE
from recurra.backends.cpu.ir import WORD

_PAGE = mmap.PAGESIZE
_LIBRARY = ctypes.CDLL(None)


def _protect(address, size, access):
    assert _LIBRARY.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access) == 0


def guarded_bytes(size, at_end):
    """They touch an unreadable page. Every bit is set, which any float reads as NaN."""
    room = round_up(size, _PAGE)
    block = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), np.uint8)
    block[_PAGE:-_PAGE] = 255
    for offset in (0, room + _PAGE):
        _protect(block.ctypes.data + offset, _PAGE, 0)
    return block[_PAGE + (room - size) * at_end :][:size]


def guarded(array, at_end):
    """A copy with the same strides and alignment, on pages that cannot be written."""
    if array.size == 0:
        return array
    low, high = byte_bounds(array)
    skew = low % array.itemsize
    before, after = (0, -skew % array.itemsize) if at_end else (skew, 0)
    block = guarded_bytes(before + high - low + after, at_end)
    first = before + array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, block, first, array.strides)
    copy[...] = array
    copy.flags.writeable = False
    _protect(block.ctypes.data // _PAGE * _PAGE, round_up(len(block), _PAGE), mmap.PROT_READ)
    return copy


def guard_everything(monkeypatch, at_end):
    """Routines made from now on have guards on all that they are given, make or borrow.

    Returns the set of the kinds of memory that have had one, which grows as they run.
    """
    callbacks, plans, kinds = [], {}, set()

    def bytes_for(kind, size, alignment=LINE):
        kinds.add(kind)
        return guarded_bytes(round_up(size, alignment), at_end)

    def native(function, *types):
        callbacks.append(ctypes.PYFUNCTYPE(*types)(function))
        return ctypes.cast(callbacks[-1], ctypes.c_void_p).value

    def allocator(fill):
        def allocate(rank, shape, dtype):
            size = int(np.prod(shape[:rank])) * dtype.itemsize
            block = bytes_for("result", size, 1)
            block[:] = fill
            return block.view(dtype).reshape(shape[:rank])

        sizes = ctypes.POINTER(ctypes.c_int64)
        return native(allocate, ctypes.py_object, ctypes.c_int, sizes, ctypes.py_object)

    def allocate_plan(size):
        block = bytes_for("plan", size, WORD)
        plans[block.ctypes.data] = block
        return block.ctypes.data

    def free_plan(address):
        if address:
            del plans[address]

    def guarded_routine(self, axes, formals, saves, launches, exchange):
        exchange = exchange._replace(lease=lambda size: bytes_for("saved", size))
        run = routine(self, axes, formals, saves, launches, exchange)

        def call(threads, saved, *arguments, keep=callbacks):
            kinds.add("argument")
            given = (guarded(x, at_end) if type(x) is np.ndarray else x for x in arguments)
            return run(threads, saved, *given)

        return call

    routine = routines.Door.routine
    api = dict(zip(cpython.Api.fields, np.frombuffer(cpython.api(), int), strict=True))
    api["PyArray_Empty"], api["PyArray_Zeros"] = allocator(255), allocator(0)
    api["PyMem_Malloc"] = native(allocate_plan, ctypes.c_void_p, ctypes.c_size_t)
    api["PyMem_Free"] = native(free_plan, None, ctypes.c_void_p)
    monkeypatch.setattr(cpython, "api", lambda: cpython.Api.pack(**api))
    monkeypatch.setattr(routines.Door, "routine", guarded_routine)
    monkeypatch.setattr(memory, "lease", lambda size: bytes_for("packed", size))
    monkeypatch.setattr(memory, "shortcuts", lambda size: (lambda: bytes_for("scratch", size), id))
    return kinds
