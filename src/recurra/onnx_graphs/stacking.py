"""What the glue around recurrent nodes amounts to, found by passing numbered elements along."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from onnx import TypeProto

from recurra.arrays import FLOAT32, Array
from recurra.onnx_attributes import KINDS
from recurra.onnx_graphs import glue, parts
from recurra.onnx_graphs.graph import Graph, Node
from recurra.onnx_graphs.recurrent import Recurrent

# Steps and batch, where the model leaves them open.
_TRIALS = ((5, 3), (7, 11))
# Of elements. float32 can number twice as many.
_MOST_NUMBERED = 1 << 23
_LONG = (1 << 31) - 1


class Stacking:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.types = parts.inferred_types(graph, {})
        self._is_glue = cache(partial(glue.is_glue, graph=graph, types=self.types))

    def stacks(self, nodes: Sequence[Recurrent]) -> list[list[Recurrent]]:
        stacks: list[list[Recurrent]] = []
        tops: dict[str, list[Recurrent]] = {}  # By the Y of their last node.
        ends = self.graph.constant | {name for each in nodes for name in each.node.outputs[:1]}
        for each in nodes:
            between = self.graph.behind([each.inputs["X"]], ends)
            sources = dict.fromkeys(y for node in between for y in node.reads if y in tops)
            if below := next((y for y in sources if self._follows(tops[y][-1], each)), None):
                stack = tops.pop(below)
            else:
                stacks.append(stack := [])
            stack.append(each)
            tops |= dict.fromkeys(each.node.outputs[:1], stack)
        return stacks

    def _follows(self, lower: Recurrent, upper: Recurrent) -> bool:
        alike = (
            lower.attributes == upper.attributes
            and lower.weight_names.keys() == upper.weight_names.keys()
            and lower.inputs.get("sequence_lens") == upper.inputs.get("sequence_lens")
        )
        # A decoder may start where its encoder ends, which no layer of a stack does.
        states = [upper.inputs.get(name, "") for name in upper.attributes.kind.states]
        if not alike or any(node.operator in KINDS for node in self._numbers_behind(states)):
            return False
        return self._is_outputs(upper.inputs["X"], lower, flipped=False, turned=False)

    def _numbers_behind(self, names: Sequence[str]) -> list[Node]:
        """The nodes whose numbers, and not only whose shapes, some values depend on."""
        shapes = {node.outputs[0] for node in self.graph.nodes if node.operator == "Shape"}
        return self.graph.behind(names, shapes | self.graph.constant)

    def is_turned(self, name: str) -> bool:
        """Whether a value was batch first just before."""
        node = self.graph.producers.get(name)
        return bool(node and node.attributes.get("perm") == [1, 0, 2])

    def before_flip(self, recurrent: Recurrent) -> str | None:
        """The value whose steps, last first, are a node's inputs."""
        graph, node = self.graph, self.graph.producers.get(recurrent.inputs["X"])
        if not node or node.operator != "ReverseSequence" or recurrent.attributes.batch_first:
            return None
        # Lengths that no input gives can only be the whole length.
        read = {
            *node.inputs[1:],
            *(x for y in self._numbers_behind(node.inputs[1:]) for x in y.reads),
        }
        is_whole = node.inputs[1] not in graph.constant and read.isdisjoint(
            x.name for x in graph.inputs
        )
        return node.inputs[0] if is_whole and not node.attributes.get("time_axis") else None

    def is_flipped(self, recurrent: Recurrent) -> bool:
        """Whether the model gives its outputs last step first."""
        names = self.graph.outputs
        return any(self._is_outputs(x, recurrent, True, y) for x in names for y in (False, True))

    def _is_outputs(self, name: str, recurrent: Recurrent, flipped: bool, turned: bool) -> bool:
        """Whether a value is a node's Y with the directions side by side, as a layer gives it."""
        y, attributes = next(iter(recurrent.node.outputs), ""), recurrent.attributes
        nodes = self.graph.behind([name], {y} | self.graph.constant)
        if not y or not nodes or not attributes.hidden_size or not all(map(self._is_glue, nodes)):
            return False
        # An exporter may have written the sizes that it saw into a Reshape.
        known = self.types.get(recurrent.inputs["X"], TypeProto()).tensor_type.shape.dim[:2]
        for trial in _TRIALS:
            leading = [each.dim_value or size for each, size in zip(known, trial, strict=False)]
            shape = (*(leading or trial), attributes.sides, attributes.hidden_size)
            if len(shape) != 4 or not 0 < math.prod(shape) <= _MOST_NUMBERED:
                return False
            numbered = np.arange(math.prod(shape), dtype=FLOAT32).reshape(shape)
            expected = numbered.reshape(*shape[:2], -1)
            expected = np.flip(expected, int(attributes.batch_first)) if flipped else expected
            given = numbered if attributes.batch_first else numbered.swapaxes(1, 2)
            found = self._passed(nodes, {y: given}).get(name, np.empty(0))
            if not np.array_equal(found, expected.swapaxes(0, 1) if turned else expected):
                return False
        return True

    def _passed(self, nodes: Sequence[Node], values: dict[str, Array]) -> dict[str, Array]:
        """All the values; none if those given are not enough, or if longer ones might be cut."""
        try:
            values = glue.chained(nodes, self.graph)(values)
        except (LookupError, ValueError):
            return {}
        for cut, inputs in (glue.bound(x, self.graph) for x in nodes if x.operator == "Slice"):
            given = [values[name] for name in inputs]
            if given[0].dtype.kind == "f" and _has_hidden_end(cut, given):
                return {}
        return values


def _has_hidden_end(cut: glue.Function, given: list[Array]) -> bool:
    """Whether a slice leaves an axis whole only because that is short."""
    x, *bounds = given
    for axis, size in enumerate(cut(*given).shape):
        stretched = np.broadcast_to(x.flat[0], (*x.shape[:axis], _LONG, *x.shape[axis + 1 :]))
        if size == x.shape[axis] > 1 and cut(stretched, *bounds).shape[axis] != _LONG:
            return True
    return False
