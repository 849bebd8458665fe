"""Push slices down into the weights and pull concatenations up out of the graph.

    split(concatenate([x, h]) @ W, 2)[1]    becomes    x @ W[:n, m:] + h @ W[n:, m:]

Afterwards a concatenation stands only at an output or a state, and each gate is an elementwise
function of products with weight views. Where two users want overlapping parts of one value, it is
computed once and the slices stay, to be read from memory.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter

from recurra.compiler import graph
from recurra.compiler.graph import Node, Outer, Step
from recurra.compiler.primitives import ELEMENTWISE
from recurra.errors import TraceError
from recurra.limits import MOST_PARTS

Span = tuple[int, int]

# A concatenation is asked about once for each of its parts.
_pieces = lru_cache(maxsize=1)(graph.pieces)


@lru_cache(maxsize=64)
def simplify(step: Step) -> Step:
    order = graph.topological(step.roots)
    seams = _find_seams(order)

    def spans(node: Node, start: int, stop: int) -> list[Span]:
        inner = seams[node][bisect_right(seams[node], start) : bisect_left(seams[node], stop)]
        return list(pairwise([start, *inner, stop])) if start < stop else []

    wanted: dict[Node, set[Span]] = defaultdict(set)
    for root in step.roots:
        wanted[root].update(spans(root, 0, root.width))
    for node in reversed(order):
        for (start, stop), _ in _merge(wanted[node]):
            for operand, *span in _needs(node, start, stop):
                wanted[operand].update(spans(operand, *span))

    built: dict[tuple[Node, Span], Node] = {}

    def parts(node: Node, start: int, stop: int) -> list[tuple[Span, Node]]:
        return [(span, built[node, span]) for span in spans(node, start, stop)]

    for node in order:
        for (start, stop), members in _merge(wanted[node]):
            operands = [part for need in _needs(node, start, stop) for part in parts(*need)]
            whole = _rebuild(node, start, stop, operands)
            for low, high in members:
                built[node, (low, high)] = graph.take(whole, low - start, high - start)

    def joined(node: Node) -> Node:
        return graph.concatenate([part for _, part in parts(node, 0, node.width)] or [node])

    outers = (
        Outer(left_part, right_part, view.rows(*rows).columns(*columns))
        for left, right, view in step.outers
        for rows, left_part in parts(left, 0, left.width)
        for columns, right_part in parts(right, 0, right.width)
    )
    return Step(tuple(map(joined, step.outputs)), tuple(map(joined, step.states)), tuple(outers))


def _find_seams(order: list[Node]) -> dict[Node, list[int]]:
    """The columns at which each value changes from one part of a concatenation to the next."""
    seams: dict[Node, list[int]] = {}
    parts = 0
    for node in order:
        if node.kind == "concatenate":
            found = {at + seam for at, part in graph.pieces(node) for seam in (0, *seams[part])}
        elif node.kind == "slice":
            found = {seam - node.index for seam in seams[node.operands[0]]}
        elif node.kind in ELEMENTWISE:
            found = {seam for operand in node.operands for seam in seams[operand]}
        else:
            found = set()
        seams[node] = sorted(seam for seam in found if 0 < seam < node.width)
        parts += len(seams[node])
        if parts > MOST_PARTS:
            raise TraceError(
                f"the cell has over {MOST_PARTS:,} operations once each is done for every part of "
                "the concatenations that it takes. Keep units together, and slice less."
            )
    return seams


def _merge(spans: set[Span]) -> list[tuple[Span, list[Span]]]:
    """Join the spans that overlap, and list each result's members. Those that touch stay apart."""
    merged: list[tuple[Span, list[Span]]] = []
    for start, stop in sorted(spans):
        (low, high), members = (
            merged.pop() if merged and start < merged[-1][0][1] else ((start, stop), [])
        )
        members.append((start, stop))
        merged.append(((low, max(high, stop)), members))
    return merged


def _needs(node: Node, start: int, stop: int) -> list[tuple[Node, int, int]]:
    """The columns of its operands that some columns of a node need. They cross no seam of it."""
    if node.kind in ELEMENTWISE:
        return [(operand, start, stop) for operand in node.operands]
    if node.kind == "slice":
        return [(node.operands[0], node.index + start, node.index + stop)]
    if node.kind == "concatenate":
        pieces = _pieces(node)
        at, part = pieces[bisect_right(pieces, start, key=itemgetter(0)) - 1]
        return [(part, start - at, stop - at)]
    return [(operand, 0, operand.width) for operand in node.operands]


def _rebuild(node: Node, start: int, stop: int, operands: list[tuple[Span, Node]]) -> Node:
    """Some columns of a node, from the parts that `_needs` asked for."""
    shape, parts = (stop - start,), [part for _, part in operands]
    match node.kind:
        case "input" | "state":
            return graph.take(node, start, stop)
        case "constant":
            return graph.constant(node.value, shape)
        case "vector":
            return graph.vector(node.views[0].columns(start, stop))
        case "product":
            view = node.views[0].columns(start, stop)
            return graph.total((graph.product(x, view.rows(*rows)) for rows, x in operands), shape)
        case "slice" | "concatenate":
            return parts[0]
        case "broadcast":
            return graph.broadcast(parts[0], shape)
        case "sum":
            return graph.total((graph.reduce("sum", part, shape) for part in parts), shape)
        case "max":
            # It stays one node, so that ties between parts share the gradient evenly.
            return graph.make("max", tuple(parts), shape)
        case _:
            return graph.apply(node.kind, *parts)
