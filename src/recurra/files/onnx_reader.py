"""The recurrent layers of an ONNX model. Nodes that are stacked as in torch.nn make one layer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from recurra import limits
from recurra.arrays import FLOAT32
from recurra.conversion import LayerData, layer_data
from recurra.errors import ConversionError, FileError, RecurraError
from recurra.files.contents import Contents, Found
from recurra.naming import of_cells
from recurra.onnx_graphs import parts
from recurra.onnx_graphs.graph import Graph, Node
from recurra.onnx_graphs.recurrent import Recurrent, recurrences
from recurra.onnx_graphs.stacking import Stacking


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    graph, readable, layers = Graph(path), [], list[Found]()
    graph.require_external_data()
    for node, reason in recurrences(graph):
        try:
            if reason:
                raise ConversionError(reason)
            readable.append(Recurrent.of(node, graph))
        except RecurraError as error:
            layers.append(_refused(node, str(error)))
    stacking = Stacking(graph)
    for stack in stacking.stacks(readable):
        names = [name for each in stack for name in each.weight_names.values()]
        tensors = frozenset([*names, *(x for node in graph.behind(names) for x in node.reads)])
        layers.append(Found(stack[0].node.name, "onnx", tensors, partial(_layer, stacking, stack)))
    # Integers are sizes and axes.
    stored = ((name, parts.stored(graph, name)) for name in [*graph.initializers, *graph.producers])
    floats = [name for name, each in stored if each and each.data_type not in parts.INTEGERS]
    yield Contents("onnx", layers, floats)


def _refused(node: Node, reason: str) -> Found:
    def read(keywords: Mapping[str, Any]) -> LayerData:
        raise ConversionError(f"the node {node.name!r} cannot be loaded: {reason}")

    return Found(node.name, "onnx", frozenset(), read)


def _require_room(stacking: Stacking, stack: list[Recurrent]) -> None:
    """Weights may be computed, by nodes such as Expand that make any size out of a few bytes."""
    graph = stacking.graph
    stored = sum(each.stat().st_size for each in graph.files)
    for node in graph.behind(name for each in stack for name in each.weight_names.values()):
        for name in stacking.types.keys() & node.outputs:
            sizes = (each.dim_value for each in stacking.types[name].tensor_type.shape.dim)
            limits.require_expansion(name, math.prod(sizes) * FLOAT32.itemsize, stored)


def _layer(stacking: Stacking, stack: list[Recurrent], keywords: Mapping[str, Any]) -> LayerData:
    graph, (node, attributes, _) = stacking.graph, stack[0]
    if len(set(attributes.activations)) > 1:
        raise ConversionError(
            f"the two directions of {node.name!r} have different activations, which no layer has. "
            "recurra.onnx.InferenceSession runs it."
        )
    _require_room(stacking, stack)
    weights = of_cells([each.weights(graph) for each in stack])
    flag = {attributes.kind.flag[0]: int(attributes.flag)} if attributes.kind.flag else {}
    try:
        data = layer_data(weights, "onnx", node.operator.lower(), **flag)
    except RecurraError as error:
        raise FileError(f"{graph.title} is inconsistent at {node.name!r}: {error}") from None
    shown = (data.options["hidden_size"], 1 + data.options["bidirectional"])
    if shown != (stated := (attributes.hidden_size or shown[0], attributes.sides)):
        raise FileError(
            f"{graph.title} is inconsistent at {node.name!r}: its attributes say {stated[0]} units "
            f"in {stated[1]} directions, and its weights {shown[0]} in {shown[1]}."
        )
    options = attributes.options(0)
    if options.get("cell_activation") == options["activation"]:
        options["cell_activation"] = None
    source, flips = stack[0].inputs["X"], attributes.reverse and stacking.is_flipped(stack[-1])
    # Keras's exporter turns the inputs round for a node that runs forwards.
    if attributes.direction == "forward" and (unflipped := stacking.before_flip(stack[0])):
        source, flips = unflipped, True
    options |= {"reverse": attributes.reverse and not flips, "go_backwards": flips}
    options["batch_first"] = attributes.batch_first or stacking.is_turned(source)
    return data._replace(options=data.options | options | dict(keywords))
