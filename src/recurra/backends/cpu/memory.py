"""Recycled memory for scratch, packed weights and saved values.

The first touch of a fresh page can cost more than the arithmetic done on it, so blocks are kept
for the next call. They lie on huge pages where the system gives those, which also spreads them
evenly over the second cache.
"""

import contextlib
import ctypes
import mmap
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from recurra.arrays import Array, round_up
from recurra.backends.cpu.blueprint import LINE

HUGE_PAGE = 2 << 20
# Less than this is not worth a huge page of its own, and malloc recycles it well enough.
SMALL = 256 << 10
# The most memory in large blocks that is held between calls.
_MOST_KEPT = 256 << 20
_BYTE = np.dtype(np.uint8)

# Appending and popping are atomic, so threads need no lock. The latest block is at the right.
_pages: deque[Array] = deque(maxlen=16)  # Blocks of one huge page, which most calls need.
_large: deque[Array] = deque(maxlen=16)


def _aligned(size: int, alignment: int) -> Array:
    block = np.empty(size + alignment, np.uint8)  # From 4 MiB on, NumPy asks for huge pages.
    start = -ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % alignment
    return block[start : start + size]


def borrow(size: int) -> Array:
    """At least `size` aligned bytes, holding anything, to be handed to `give_back`."""
    try:
        if size <= HUGE_PAGE:
            return _pages.pop()
        for _ in range(len(_large)):
            block = _large.pop()
            if size <= len(block) <= 2 * size:
                return block
            _large.appendleft(block)
    except IndexError:
        pass
    # Sizes rise in steps of at most a quarter, so that batches of varying length share blocks.
    step = max(HUGE_PAGE, 1 << size.bit_length() >> 3)
    with contextlib.suppress(MemoryError, ValueError):  # The second, for a size beyond 63 bits.
        return _aligned(round_up(max(1, size), step), HUGE_PAGE)
    _forget()
    with contextlib.suppress(MemoryError, ValueError):
        return _aligned(round_up(max(1, size), HUGE_PAGE), HUGE_PAGE)
    raise MemoryError(
        f"there is no room for {size >> 20:,} MiB of scratch, packed weights or saved values. Use "
        "a smaller batch or fewer steps, or for a gradient, checkpoint=True."
    )


def require_room(size: int, purpose: str) -> None:
    """Raise a MemoryError unless the system would grant `size` more bytes. None is touched."""
    for _ in range(2):
        with contextlib.suppress(OSError):
            return mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
        _forget()
    raise MemoryError(f"there is no room for the {size >> 20:,} MiB that {purpose} may take.")


def _forget() -> None:
    _pages.clear()
    _large.clear()


def give_back(block: Array) -> None:
    if (size := len(block)) == HUGE_PAGE:
        _pages.append(block)
    elif HUGE_PAGE < size <= _MOST_KEPT:
        _large.append(block)
        with contextlib.suppress(IndexError):
            while sum(map(len, _large.copy())) > _MOST_KEPT:
                _large.popleft()


def shortcuts(size: int) -> tuple[Callable[[], Array], Callable[[Array], None]]:
    """`borrow` and `give_back` for one size, in less time. The first may raise an IndexError."""
    return (_pages.pop, _pages.append) if size <= HUGE_PAGE else (partial(borrow, size), give_back)


class Lease(np.ndarray[tuple[int], np.dtype[np.uint8]]):
    """A view of a block, which goes back when the view dies."""

    block: Array

    # The default argument outlives the module's names when the interpreter shuts down.
    def __del__(self, give_back: Callable[[Array], None] = give_back) -> None:
        if hasattr(self, "block"):
            give_back(self.block)


def lease(size: int) -> Array:
    """`size` bytes from the first whole line on, holding anything, while the result lives."""
    if size < SMALL:
        return np.empty(size + LINE, _BYTE)
    block = borrow(size)
    view = block[:size].view(Lease)
    view.block = block
    return view
