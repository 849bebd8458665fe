"""The one intermediate representation: a small immutable graph.

A step's graph describes one row, so each of its nodes is a vector of shape `(width,)`. Work on
parameters alone uses the same nodes, with any shape. Nodes are interned: equal expressions are the
same object, which shares their work and makes a graph a cheap dictionary key.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from recurra.arrays import Shape
from recurra.compiler.views import View
from recurra.sharing import fork_safe_lock


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    """One value. `index` numbers a leaf or starts a slice; `value` is a constant's."""

    kind: str
    operands: tuple[Node, ...]
    shape: Shape
    index: int
    value: float
    views: tuple[View, ...]

    @property
    def width(self) -> int:
        return self.shape[-1]

    def is_constant(self, value: float) -> bool:
        return self.kind == "constant" and self.value == value

    def with_operands(self, operands: tuple[Node, ...]) -> Node:
        if operands == self.operands:
            return self
        return make(self.kind, operands, self.shape, self.index, self.value, self.views)

    def __add__(self, other: Node | float) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("subtract", other, self)

    def __mul__(self, other: Node | float) -> Node:
        return apply("multiply", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply("divide", self, other)

    def __neg__(self) -> Node:
        return apply("negative", self)


class Outer(NamedTuple):
    """A weight's gradient: the sum over all rows of `left` transposed times `right`."""

    left: Node
    right: Node
    view: View


class Step(NamedTuple):
    """What happens to one row. `states[i]` is the next value of the leaf `state i`."""

    outputs: tuple[Node, ...]
    states: tuple[Node, ...]
    outers: tuple[Outer, ...] = ()

    @property
    def roots(self) -> tuple[Node, ...]:
        factors = (node for outer in self.outers for node in (outer.left, outer.right))
        return (*self.outputs, *self.states, *factors)

    def map(self, change: Callable[[Node], Node]) -> Step:
        return Step(
            tuple(map(change, self.outputs)),
            tuple(map(change, self.states)),
            tuple(Outer(change(left), change(right), view) for left, right, view in self.outers),
        )

    def substitute(self, replacements: Mapping[Node, Node]) -> Step:
        """Replace nodes, all at once: a replacement is not searched again."""
        new = dict(replacements)
        for node in topological(self.roots, stop=replacements):
            if node not in new:
                new[node] = node.with_operands(tuple(new[each] for each in node.operands))
        return self.map(new.__getitem__)

    def __str__(self) -> str:
        """The whole structure as text; two steps are equal exactly when their texts are."""
        names: dict[Node, str] = {}
        lines = []
        for node in topological(self.roots):
            names[node] = f"v{len(names)}"
            details = [names[each] for each in node.operands] + [*map(_format_view, node.views)]
            if node.kind == "constant":
                details.append(repr(node.value))
            elif node.kind == "slice" or not details:
                details.append(str(node.index))
            lines.append(f"{names[node]}[{node.width}] = {node.kind}({', '.join(details)})")
        lines += [f"output {i} = {names[node]}" for i, node in enumerate(self.outputs)]
        lines += [f"state {i} = {names[node]}" for i, node in enumerate(self.states)]
        lines += [
            f"gradient of {_format_view(view)} += outer({names[left]}, {names[right]})"
            for left, right, view in self.outers
        ]
        return "\n".join(lines)


def _format_view(view: View) -> str:
    return f"weight {view.slot} at {view.offset} {list(view.shape)} by {list(view.strides)}"


_nodes: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()
_nodes_lock = fork_safe_lock()


def make(
    kind: str,
    operands: tuple[Node, ...],
    shape: Shape,
    index: int = 0,
    value: float = 0.0,
    views: tuple[View, ...] = (),
) -> Node:
    """The one node with these fields. A value with no elements is always a constant."""
    if 0 in shape and kind != "constant":
        return constant(0, shape)
    key = (kind, operands, shape, index, value, views)
    node = _nodes.get(key)
    if node is None:
        with _nodes_lock:
            node = _nodes.setdefault(key, Node(*key))
    return node


def leaf(kind: str, index: int, shape: Shape) -> Node:
    return make(kind, (), shape, index)


def constant(value: float, shape: Shape) -> Node:
    return make("constant", (), shape, value=float(value))


def apply(kind: str, *operands: Node | float) -> Node:
    """An elementwise operation on operands of one shape."""
    for each in operands:
        if isinstance(each, Node):
            shape = each.shape
    nodes = tuple([each if isinstance(each, Node) else constant(each, shape) for each in operands])
    if kind in ("add", "multiply"):
        neutral = 0 if kind == "add" else 1
        if nodes[0].is_constant(neutral):
            return nodes[1]
        if nodes[1].is_constant(neutral):
            return nodes[0]
    return make(kind, nodes, shape)


def total(nodes: Iterable[Node], shape: Shape) -> Node:
    return sum(nodes, constant(0, shape))


def vector(view: View) -> Node:
    """A `[1, width]` weight, the same in every row."""
    return make("vector", (), view.shape[1:], views=(view,))


def product(left: Node, view: View) -> Node:
    if left.width == 0:
        return constant(0, view.shape[1:])
    return make("product", (left,), view.shape[1:], views=(view,))


def window(node: Node, view: View) -> Node:
    """A view of a parameter or of work on parameters."""
    if view == View.whole(node.shape):
        return node
    return make("view", (node,), view.shape, views=(view,))


def take(node: Node, start: int, stop: int) -> Node:
    """A slice along the last axis."""
    if (start, stop) == (0, node.width):
        return node
    if node.kind == "slice":
        return take(node.operands[0], node.index + start, node.index + stop)
    return make("slice", (node,), (*node.shape[:-1], stop - start), start)


def concatenate(nodes: Sequence[Node]) -> Node:
    """Nodes joined along the last axis."""
    parts = tuple(part for node in nodes for _, part in pieces(node))
    if len(parts) == 1:
        return parts[0]
    return make("concatenate", parts, (*nodes[0].shape[:-1], sum(part.width for part in parts)))


def overlay(parts: Sequence[tuple[int, Node]], shape: Shape) -> Node:
    """Zeros, plus each part from its first column on."""
    cuts = sorted({0, shape[-1], *(at + end for at, part in parts for end in (0, part.width))})
    covering: list[list[Node]] = [[] for _ in cuts[1:]]
    for at, part in parts:
        for i in range(bisect_left(cuts, at), bisect_left(cuts, at + part.width)):
            covering[i].append(take(part, cuts[i] - at, cuts[i + 1] - at))
    spans = zip(covering, pairwise(cuts), strict=True)
    return concatenate([total(each, (*shape[:-1], stop - start)) for each, (start, stop) in spans])


def pieces(node: Node) -> list[tuple[int, Node]]:
    """The non-empty parts of a concatenation, or the node itself, each with its first column."""
    found, start = [], 0
    for part in node.operands if node.kind == "concatenate" else (node,):
        if part.width:
            found.append((start, part))
        start += part.width
    return found


def broadcast(node: Node, shape: Shape) -> Node:
    """Stretch axes of size one; the rank stays."""
    if node.shape == shape:
        return node
    if node.kind == "constant":
        return constant(node.value, shape)
    return make("broadcast", (node,), shape)


def reduce(kind: str, node: Node, shape: Shape) -> Node:
    """The sum or maximum over the axes where `shape` has size one; the rank stays."""
    if node.shape == shape:
        return node
    return constant(0, shape) if 0 in node.shape else make(kind, (node,), shape)


def topological(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Every node that the roots need, operands first. Nodes in `stop` are listed, not entered."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(tuple(roots))]
    while pending:
        node, entered = pending.pop()
        if entered or node in stop:
            done[node] = None
        elif node not in done:
            pending.append((node, True))
            pending.extend((each, False) for each in reversed(node.operands))
    return list(done)


def dependents(order: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """The sources, and all that is computed from one, among topologically ordered nodes."""
    found: set[Node] = set()
    for node in order:
        if is_source(node) or not found.isdisjoint(node.operands):
            found.add(node)
    return found


def bundle(nodes: Sequence[Node], index: int) -> tuple[Node, dict[Node, Node]]:
    """Join nodes into one output, and say what each becomes where that is input `index`."""
    joined = concatenate(nodes)
    whole, start, replacements = leaf("input", index, joined.shape), 0, {}
    for node in nodes:
        replacements[node] = take(whole, start, start + node.width)
        start += node.width
    return joined, replacements
