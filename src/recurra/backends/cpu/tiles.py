"""The one generator of register tiles, and the cost model that shapes them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from recurra.backends.cpu.ir import Code, Index, Integer, Variable
from recurra.backends.cpu.target import Target
from recurra.backends.cpu.vectors import Vector

Accumulator = Variable[Vector]

# Two multiply-adds start in each cycle and take four, so eight sums keep a core busy.
BUSY_SUMS = 8


class Tile(NamedTuple):
    """Some rows, by some vectors of each of a stage's sums."""

    rows: int
    vectors: int


def multiply(
    code: Code,
    sums: Sequence[Sequence[Accumulator]],
    depth: Index,
    left: Callable[[int, Integer], Vector],
    right: Callable[[int, Integer], Vector],
    besides: Iterable[Callable[[], None]] = (),
) -> None:
    """For each k below `depth`: sums[row][column] += left(row, k) * right(column, k).

    Each of `besides` emits something more to do for each k.
    """
    turned = len(sums) < len(sums[0])
    if turned:
        # The shorter side is held in registers, and the longer streams past it.
        sums, left, right = list(zip(*sums, strict=True)), right, left
    with code.loop(depth) as k:
        for emit in besides:
            emit()
        held = [right(column, k) for column in range(len(sums[0]))]
        for row, accumulators in enumerate(sums):
            value = left(row, k)
            for total, factor in zip(accumulators, held, strict=True):
                total.value = value.multiply_add(factor, total.value)


def most_rows(target: Target, columns: int, limit: int) -> int:
    """The tallest tile whose sums and operands fit in the registers."""
    spare = 1 if target.fused_multiply_add else 2
    fitting = (
        n for n in range(1, limit + 1) if n * columns + min(n, columns) + spare <= target.registers
    )
    return max(fitting, default=1)


def choose_tile(
    target: Target, segments: Sequence[tuple[int, int]], sums: int, vectors: int, row_limit: int
) -> Tile:
    """The tile that takes the fewest cycles for each row.

    Each of `segments` is the depth of a left operand and the number of sums that it goes into.
    """

    def cycles(tile: Tile) -> float:
        total = 0.0
        for depth, count in segments:
            columns = count * tile.vectors
            # Multiply-adds, loads and latency each set a floor. Weights come from beyond the first
            # cache, which costs a little even below those floors, as does the loop.
            floor = max(tile.rows * columns, tile.rows + columns, BUSY_SUMS) / 2
            total += depth * (floor + (tile.rows + columns) / 16 + 0.25)
        return total * -(-vectors // tile.vectors) / tile.rows

    widest = max(1, min(vectors, (BUSY_SUMS if row_limit == 1 else 5) // sums))
    tiles = (Tile(most_rows(target, sums * n, row_limit), n) for n in range(1, widest + 1))
    return min(tiles, key=cycles)
