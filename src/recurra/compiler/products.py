"""Gather sums of products into affine nodes, each of which is one accumulator in a tile.

An affine node's operands are an addend, then the left operand for each of its views. The addend is
a sum of vector weights, or an earlier affine node: the part that does not depend on the state, or
the first terms of a very deep sum.
"""

from collections import Counter

from recurra.compiler import graph
from recurra.compiler.graph import Node, Step
from recurra.compiler.views import View

Term = tuple[Node, View]


def gather_products(step: Step, most_depth: int, unhoisted_depth: int, bias_last: bool) -> Step:
    order = graph.topological(step.roots)
    uses = Counter([*step.roots, *(operand for node in order for operand in node.operands)])
    stateful = graph.dependents(order, lambda node: node.kind == "state")
    # A sum or product that only one addition uses dissolves into that addition.
    dissolved = {
        operand
        for node in order
        for operand in node.operands
        if node.kind == "add" and operand.kind in ("add", "product") and uses[operand] == 1
    }
    new: dict[Node, Node] = {}
    summands: dict[Node, list[Node]] = {}
    for node in order:
        if node.kind == "add":
            parts = [part for each in node.operands for part in summands.pop(each, [each])]
        else:
            parts = [node]
        products = [
            part for part in parts if part.kind == "product" and (part is node or part in dissolved)
        ]
        if products and node in dissolved:
            summands[node] = parts
        elif products:
            terms = {True: list[Term](), False: list[Term]()}
            for each in products:
                terms[each in stateful].append((new[each.operands[0]], each.views[0]))
            if terms[True] and sum(left.width for left, _ in terms[False]) <= unhoisted_depth:
                terms = {False: [], True: terms[False] + terms[True]}
            biases = [part for part in parts if part.kind == "vector" and not bias_last]
            result = graph.total(biases, node.shape)
            result = _affine(_affine(result, terms[False], most_depth), terms[True], most_depth)
            rest = [new[part] for part in parts if part not in products and part not in biases]
            new[node] = graph.total([result, *rest], node.shape)
        else:
            new[node] = node.with_operands(tuple(new[each] for each in node.operands))
    return step.map(new.__getitem__)


def _affine(addend: Node, terms: list[Term], most_depth: int) -> Node:
    """Add the terms to the addend, in blocks of about equal depth."""
    blocks: list[list[Term]] = []
    depth = most_depth
    for left, view in terms:
        count = -(-left.width // most_depth)
        for i in range(count):
            start, stop = i * left.width // count, (i + 1) * left.width // count
            if depth + stop - start > most_depth:
                blocks.append([])
                depth = 0
            blocks[-1].append((graph.take(left, start, stop), view.rows(start, stop)))
            depth += stop - start
    for block in blocks:
        lefts, views = zip(*block, strict=True)
        addend = graph.make("affine", (addend, *lefts), addend.shape, views=views)
    return addend
