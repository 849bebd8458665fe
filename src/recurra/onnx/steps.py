"""The steps of a plan that are not kernels: glue, and parts for ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from recurra.errors import ConversionError
from recurra.onnx_graphs import glue, parts
from recurra.onnx_graphs.graph import Graph, Node
from recurra.sharing import Recent

# The call's run options stand among the values under this name, which no model can use.
OPTIONS = "\0options"
_RECENT_SHAPES, _MOST_BYTES_KEPT = 256, 1 << 14
_IN_NUMPY = range(TensorProto.FLOAT, TensorProto.UINT64 + 1)
_shape_of = attrgetter("shape")


class Step(NamedTuple):
    """`function` takes some values, of which "" is None."""

    function: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] | str  # Several, if it gives a sequence of them.
    node: Node | None = None  # None for a part.


def of_glue(graph: Graph, node: Node) -> Step:
    outputs = node.outputs if len(node.outputs) > 1 else node.outputs[0]
    return Step(*glue.bound(node, graph), outputs, node)


def of_sizes(graph: Graph, nodes: Sequence[Node], outputs: Sequence[str]) -> Step:
    """Glue that reads nothing but shapes. A zero state takes ten nodes, and seldom changes."""
    own = {name for node in nodes for name in node.outputs}
    sources = [x.inputs[0] for x in nodes if x.operator == "Shape" and x.inputs[0] not in own]
    chain, known = glue.chained(nodes, graph), Recent[object, list[Any]](_RECENT_SHAPES)

    def function(*arrays: Any) -> list[Any]:
        if (found := known.get(key := (*map(_shape_of, arrays),))) is None:
            found = [*map(chain(dict(zip(sources, arrays, strict=True))).get, outputs)]
            if sum(each.nbytes for each in found) <= _MOST_BYTES_KEPT:
                known.keep(key, found)
        return found

    return Step(function, tuple(sources), tuple(outputs), nodes[-1])


def of_part(
    graph: Graph, nodes: list[Node], outputs: list[str], types: dict[str, TypeProto], options: Any
) -> Step:
    """It adds to `types` those that only ONNX Runtime knows, from its own operators."""
    own = graph.constant | {name for node in nodes for name in node.outputs}
    inputs = list(dict.fromkeys(name for node in nodes for name in node.reads if name not in own))
    for name in inputs:
        if types.get(name, TypeProto()).tensor_type.elem_type not in _IN_NUMPY:
            raise ConversionError(f"{name!r} would pass between parts, in no type of NumPy's.")
    declared = [ValueInfoProto(name=name, type=types[name]) for name in inputs]
    try:
        session = parts.session_of(graph, nodes, declared, outputs, options)
    except parts.RUNTIME_ERRORS as error:
        raise ConversionError(f"ONNX Runtime refused a part of the model: {error}") from None
    for each in session.get_outputs():
        if each.name not in types and each.type.startswith("tensor("):
            number = TensorProto.DataType.Value(each.type[len("tensor(") : -1].upper())
            types[each.name] = helper.make_tensor_type_proto(number, each.shape or None)
    run = parts.bare_run(session)

    def function(options: Any, *values: Any) -> Any:
        return run(outputs, dict(zip(inputs, values)), options)  # noqa: B905 - It would be slower.

    return Step(function, (OPTIONS, *inputs), tuple(outputs))
