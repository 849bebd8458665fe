"""Bounds on what Recurra takes. Past them a mistake would cost minutes, or all the memory.

docs/limits.md lists them, with those on rows (`sequences`, `gpu/rows`) and on threads.
"""

from recurra.errors import ArgumentError, FileError, ShapeError

MOST_OPERATIONS = 5000
MOST_PARTS = 100_000  # Operations, with one for each part of a concatenation.
MOST_WIDTH = 1 << 22
MOST_LAYERS = 256
MOST_LEAVES = 5000
MOST_DEPTH = 100
# Trained weights hardly compress, and even a sparse model keeps more than a hundredth of them.
MOST_EXPANSION, FREE_BYTES = 100, 1 << 30


def require_width(name: str, width: int) -> None:
    if width > MOST_WIDTH:
        raise ShapeError(f"{name} has width {width:,}, expected at most {MOST_WIDTH:,}.")


def require_layers(count: int) -> None:
    if count > MOST_LAYERS:
        raise ArgumentError(f"num_layers is {count:,}, expected at most {MOST_LAYERS}.")


def require_expansion(name: str, declared: int, stored: int) -> None:
    """Before making room for the bytes that a file of `stored` bytes declares."""
    if declared > max(FREE_BYTES, MOST_EXPANSION * stored):
        raise FileError(
            f"{name} would take {declared:,} bytes, over {MOST_EXPANSION} times the file's "
            f"{stored:,}. If it is not damaged, save it dense and uncompressed."
        )
