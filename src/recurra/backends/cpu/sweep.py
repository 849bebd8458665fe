"""A stage with products: cover its rows and columns with register tiles, and finish them there."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from recurra.backends.cpu.blocks import Block, Site, Spot
from recurra.backends.cpu.blueprint import LINE, Panels, Segment
from recurra.backends.cpu.ir import Flag, Integer, Variable
from recurra.backends.cpu.prefetch import NextPanel, NextRows, Prefetcher
from recurra.backends.cpu.tiles import Accumulator, multiply
from recurra.backends.cpu.vectors import Vector
from recurra.compiler.graph import Node

# Finishing more spots than this at once leaves no registers for the constants.
_FINISHED_TOGETHER = 4
# A lone row outruns the hardware's prefetcher on distant weights and wide panels.
_LONE_ROW_LEAD = 16 * LINE


def emit_products(site: Site, panels: Panels) -> None:
    if panels.abreast == 1:
        _sweep(site, panels, 1, panels.tile.rows)
        return
    for alone in site.code.either(site.count == 1):
        _sweep(site, panels, *((panels.abreast, 1) if alone else (1, panels.tile.rows)))


def _sweep(site: Site, panels: Panels, abreast: int, tallest: int) -> None:
    """Take `abreast` panels at a time through all the rows, so that each is fetched once."""
    code, blueprint, vectors = site.code, site.blueprint, panels.tile.vectors * abreast
    start, stop = site.share(-(-site.vectors // vectors))
    # Odd steps start with the panels that the step before left in the cache.
    direction = 1 - 2 * site.parity
    with code.loop(stop - start) as i:
        number = code.choose(direction > 0, start + i, stop - 1 - i)
        weights = site.packed + panels.offset + number * (panels.size * abreast)
        ahead: list[Prefetcher] = [NextRows(site.context)]
        if blueprint.is_distant:
            ahead.append(NextPanel(weights + direction * panels.size, panels.size))
        row = code.counter(0)
        for height in range(tallest, 0, -1):
            with code.repeat(partial(_fits, row, height, site.count)):
                block = Block(site, row.value, number, vectors)
                _tile(block, height, panels, weights, ahead if height > 1 else [])
                row.value += height


def _fits(row: Variable[Integer], height: int, count: Integer) -> Flag:
    """Whether to take this many rows next. Two middling tiles beat a tall one and a stub."""
    left = count - row.value
    return (left == height) | (left >= 2 * height - 1)


def _tile(
    block: Block, height: int, panels: Panels, weights: Integer, ahead: list[Prefetcher]
) -> None:
    stage, spots = block.site.stage, block.spots(height)
    sums = {node: list(map(Variable, _addend(block, node, spots))) for node in stage.sums}
    with ExitStack() as stack:
        fetches = [stack.enter_context(each.during_tile()) for each in ahead]
        for segment in panels.segments:
            accumulators = [sums[stage.sums[index]] for index, _ in segment.terms]
            _add_segment(block, height, panels, segment, weights, accumulators, fetches)
            weights += segment.factor.width * panels.stride(segment)
    parts = -(-len(spots) // _FINISHED_TOGETHER)
    for part in range(parts):
        some = slice(part * len(spots) // parts, (part + 1) * len(spots) // parts)
        known = {node: [each.value for each in totals[some]] for node, totals in sums.items()}
        values = block.evaluate([node for node, _ in stage.stores], spots[some], known)
        for counts in block.lane_counts():
            block.store(stage.stores, spots[some], values, counts)


def _addend(block: Block, node: Node, spots: list[Spot]) -> list[Vector]:
    addend = node.operands[0]
    # Biases are the same in every row.
    distinct = spots if addend.kind == "affine" else block.spots(1)
    return block.evaluate([addend], distinct, {})[addend] * (len(spots) // len(distinct))


def _add_segment(
    block: Block,
    height: int,
    panels: Panels,
    segment: Segment,
    weights: Integer,
    accumulators: list[list[Accumulator]],
    fetches: list[Callable[[], None]],
) -> None:
    """Multiply one left operand into the accumulators of its terms, which go by spot."""
    site, stride = block.site, panels.stride(segment)
    lefts = [site.address(site.stage.factors[segment.factor], block.top + i) for i in range(height)]
    columns = [
        (vector, term) for vector in range(block.vectors) for term in range(len(accumulators))
    ]

    outruns = site.blueprint.is_distant or (stride > 4 * LINE and panels.abreast == 1)
    leads = height == 1 and outruns

    def right(column: int, k: Integer) -> Vector:
        panel, offset = divmod(column * site.blueprint.vector_bytes, stride)
        address = weights + panel * panels.size + offset + k * stride
        if leads and offset % LINE == 0:
            site.code.prefetch(address + _LONE_ROW_LEAD)
        return Vector.load(address)

    multiply(
        site.code,
        [
            [accumulators[term][row * block.vectors + vector] for vector, term in columns]
            for row in range(height)
        ],
        segment.factor.width,
        lambda row, k: Vector.broadcast(lefts[row] + k * site.blueprint.itemsize),
        right,
        fetches,
    )
