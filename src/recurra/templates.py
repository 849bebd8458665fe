"""Cells that are traced once, for parameters of which only the names and shapes are known."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import optree

from recurra.arrays import Array, DType, Shape
from recurra.compiler.trace import Signature, Trace
from recurra.compiler.values import Weight
from recurra.nests import Nest
from recurra.network import Model, Operand, Stack, network_of


class Template(NamedTuple):
    """A model that lacks its parameters. The gradient of its params is a dict by name."""

    model: Model
    positions: dict[str, int]

    def fill(self, params: Mapping[str, Array]) -> Model:
        """The parameters must have been checked against the shapes that were traced."""
        network, operands, places, outputs = self.model
        operands = list(operands)
        for name, position in self.positions.items():
            operands[position] = params[name]
        return Model(network, operands, places, outputs)


class TemplateTrace(Trace):
    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self._positions: dict[str, int] = {}

    def declare(self, name: str, shape: Shape) -> Weight:
        self._positions[name] = len(self.operands)
        return self.parameter(np.broadcast_to(np.zeros((), self.dtype), shape))

    def template(
        self, stacks: tuple[Stack, ...], signature: Signature, outputs: optree.PyTreeSpec
    ) -> Template:
        positions = Nest.of("params", self._positions)
        places = Nest("params", list(map(Operand, positions.leaves)), positions.tree)
        model = Model(network_of(stacks, signature), self.operands, places, outputs)
        return Template(model, self._positions)
