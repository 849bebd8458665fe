"""Cut a graph at its recurrent nodes, into as few visits to ONNX Runtime as can be."""

from collections.abc import Callable, Container, Iterator, Sequence

from recurra.onnx_graphs.graph import Graph, Node


def partition(
    graph: Graph, recurrent: Container[Node], is_glue: Callable[[Node], bool]
) -> Iterator[Node | list[Node]]:
    """In the order to run them: nodes that we run ourselves, and lists for ONNX Runtime.

    Glue is ours where that spares a visit, and where it follows a recurrent node, since it most
    often only undoes ONNX's layout.
    """
    known = graph.constant | {each.name for each in graph.inputs}
    pending = [node for node in graph.nodes if not known.issuperset(filter(None, node.outputs))]
    ours: set[str] = set()
    while pending:
        reachable = _reachable(pending, known, lambda node: node in recurrent or is_glue(node))
        for node in reachable:
            if node in recurrent or len(reachable) == len(pending) or ours.intersection(node.reads):
                ours.update(filter(None, node.outputs))
        for node in graph.behind(ours, known):
            known.update(node.outputs)
            yield node
        pending = [node for node in pending if not known.issuperset(filter(None, node.outputs))]
        if theirs := _reachable(pending, known, lambda node: node not in recurrent):
            known.update(name for node in theirs for name in node.outputs)
            yield theirs
        pending = [node for node in pending if not known.issuperset(filter(None, node.outputs))]


def _reachable(
    nodes: Sequence[Node], known: set[str], allowed: Callable[[Node], bool]
) -> list[Node]:
    found, known = [], known.copy()
    for node in nodes:
        if known.issuperset(node.reads) and allowed(node):
            found.append(node)
            known.update(node.outputs)
    return found
