"""Recycled memory for scratch and saved values.

The first touch of a fresh page can cost more than the arithmetic done on it, so blocks are kept
for the next call. Large ones come from NumPy, which asks for huge pages.
"""

import contextlib
from collections import deque
from collections.abc import Callable

import numpy as np

from recurra.arrays import Array

_ALIGNMENT = 4096
_SMALLEST = 1 << 20
# The most memory that is held for reuse between calls.
_MOST_KEPT = 256 << 20

# Appending and popping are atomic, so threads need no lock. The latest block is at the right.
_kept: deque[Array] = deque(maxlen=16)


def allocate(size: int) -> Array:
    """Aligned bytes that belong to the caller."""
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def borrow(size: int) -> Array:
    """At least `size` aligned bytes, holding anything, to be handed to `give_back`."""
    # Sizes rise in steps of a quarter, so that batches of varying length share their blocks.
    size = max(size, _SMALLEST)
    try:
        for _ in range(len(_kept)):
            block = _kept.pop()
            if size <= len(block) <= 2 * size:
                return block
            _kept.appendleft(block)
    except IndexError:
        pass  # Another thread took the last one.
    step = 1 << (size.bit_length() - 3)
    return allocate(-(-size // step) * step)


def give_back(block: Array) -> None:
    if len(block) > _MOST_KEPT:
        return
    _kept.append(block)
    if len(block) > _SMALLEST:
        with contextlib.suppress(IndexError):
            while sum(map(len, _kept.copy())) > _MOST_KEPT:
                _kept.popleft()


class Lease:
    """A borrowed block that goes back when its owner dies."""

    __slots__ = ("block",)

    def __init__(self, size: int) -> None:
        self.block = borrow(size)

    def __del__(self, give_back: Callable[[Array], None] = give_back) -> None:
        if hasattr(self, "block"):
            give_back(self.block)
