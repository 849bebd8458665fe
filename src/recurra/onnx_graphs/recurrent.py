"""An RNN, GRU or LSTM node, with its attributes checked and its weights read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from recurra import onnx_attributes
from recurra.arrays import Array
from recurra.errors import ConversionError
from recurra.onnx_attributes import KINDS, Attributes
from recurra.onnx_graphs import parts
from recurra.onnx_graphs.graph import Graph, Node

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_ATTRIBUTES = (
    *("activation_alpha", "activation_beta", "activations"),
    *("clip", "direction", "hidden_size", "layout"),
)
_LOOP = "it is a general loop. If Keras exported it, load Keras's own file instead."
_OTHERS = {
    "Loop": _LOOP,
    "Scan": "it is a general loop.",
    "com.microsoft.DynamicQuantizeLSTM": "it is quantised.",
    "com.microsoft.AttnLSTM": "it has attention.",
}


def recurrences(graph: Graph) -> Iterator[tuple[Node, str]]:
    """Each node that runs along a sequence, and unless it is a standard one, why it is not."""
    for node in graph.nodes:
        if node.operator in KINDS or node.operator in _OTHERS:
            yield node, _OTHERS.get(node.operator, "")
        for each in node.nested():
            if each.operator in KINDS or each.operator in _OTHERS:
                yield each, f"it is inside {node.title}."


class Recurrent(NamedTuple):
    node: Node
    attributes: Attributes
    inputs: dict[str, str]  # The values that it is given, by the operator's names for them.

    @classmethod
    def of(cls, node: Node, graph: Graph) -> Recurrent:
        """Raises an error that says why, if no frozen layer could compute the node."""
        kind, attributes = KINDS[node.operator], node.attributes
        # Version 1 has this attribute to say whether Y is optional. The node's outputs say so too.
        attributes.pop("output_sequence", None)
        flag = attributes.pop(kind.flag[0], 0) if kind.flag else 0
        for name in attributes.keys() - _ATTRIBUTES:
            raise ConversionError(f"it has an unknown attribute, {name}.")
        inputs = {key: name for key, name in zip(_INPUTS, node.inputs, strict=False) if name}
        known = {"X", "sequence_lens", *kind.states, *kind.layout.arrays}
        fits = len(node.inputs) <= len(known) and len(node.outputs) <= 1 + len(kind.states)
        if not fits or not inputs.keys() >= {"X", "W", "R"}:
            raise ConversionError(f"its inputs or outputs are not those of {node.operator}.")
        found = cls(node, onnx_attributes.read(node.operator, flag, **attributes), inputs)
        for key, name in found.weight_names.items():
            if name not in graph.constant:
                raise ConversionError(f"its weight {key} is not a constant.")
        return found

    @property
    def weight_names(self) -> dict[str, str]:
        return {x: self.inputs[x] for x in self.attributes.kind.layout.arrays if x in self.inputs}

    def weights(self, graph: Graph) -> dict[str, Array]:
        values = parts.constants(graph, self.weight_names.values())
        return {key: values[name] for key, name in self.weight_names.items()}
