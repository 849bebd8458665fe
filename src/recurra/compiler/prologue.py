"""The work on parameters alone, which is done once before a program runs, and its gradient."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from recurra.arrays import Array, DType
from recurra.compiler import graph
from recurra.compiler.autodiff import backpropagate
from recurra.compiler.graph import Node
from recurra.compiler.primitives import Library, evaluate


class Prologue:
    """From a trace's operands to a program's weights. Most weights are operands as they stand."""

    def __init__(self, weights: Sequence[Node]) -> None:
        self._weights = weights
        self._work = graph.topological(
            node for node in weights if node.operands or node.kind == "constant"
        )

    def depends_on(self, operands: Collection[int]) -> list[bool]:
        """For each weight, whether it is made of one of these operands."""
        order = graph.topological(self._weights)
        live = graph.dependents(order, lambda node: _is_among(node, operands))
        return [node in live for node in self._weights]

    def run(self, operands: Sequence[Any], library: Library) -> list[Any]:
        values = evaluate(library, self._work, {"parameter": operands}, {}) if self._work else {}
        return [
            library.contiguous(values[node] if node in values else operands[node.index])
            for node in self._weights
        ]


class PrologueGradient:
    """From the gradients of some weights, which may repeat, to those of the wanted operands."""

    def __init__(self, weights: Sequence[Node], wanted: Collection[int]) -> None:
        self.weights, self.shapes = weights, [node.shape for node in weights]
        seeds = [(node, graph.leaf("gradient", i, node.shape)) for i, node in enumerate(weights)]
        cotangents = backpropagate(seeds, lambda node: _is_among(node, wanted))
        # The operands whose gradient is that of a weight. Users change gradients in place, so two
        # results must never be one array.
        self.direct: dict[int, int] = {}
        self._computed: dict[int, Node] = {}
        for node, cotangent in cotangents.items():
            if node.kind != "parameter":
                continue
            if cotangent.kind == "gradient" and cotangent.index not in self.direct.values():
                self.direct[node.index] = cotangent.index
            else:
                self._computed[node.index] = cotangent
        self._work = graph.topological(self._computed.values())
        self.operands_read = {node.index for node in self._work if node.kind == "parameter"}

    def run(self, operands: Any, gradients: Sequence[Array], dtype: DType) -> dict[int, Array]:
        """The gradients that are not `direct`. `operands` needs only those that are read."""
        values = evaluate(
            Library(dtype), self._work, {"parameter": operands, "gradient": gradients}, {}
        )
        return {i: np.array(values[node], order="C") for i, node in self._computed.items()}


def _is_among(node: Node, operands: Collection[int]) -> bool:
    return node.kind == "parameter" and node.index in operands
