"""What a built-in layer is, apart from its numbers: a cell, stacked, in one or both directions."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import optree

from recurra import limits
from recurra.arrays import DType, Shape
from recurra.compiler.trace import Signature
from recurra.layouts import WeightLayout
from recurra.nests import LEAF, NO_ROWS, Layout
from recurra.network import stacked
from recurra.sizes import evaluate
from recurra.templates import Template, TemplateTrace


class Kind(NamedTuple):
    """What sets one built-in layer apart."""

    cell: partial[Any]
    layout: WeightLayout
    state: Any  # The width of each state, the output's first.
    roles: tuple[str, ...] = ()  # Those of its parameters besides two matrices and their biases.


class Design(NamedTuple):
    """Parameters and states have torch.nn's names and shapes."""

    kind: Kind
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    bias: bool

    @property
    def sides(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    @property
    def state(self) -> Layout:
        widths, tree = optree.tree_flatten(self.kind.state)
        return Layout(tree, tuple(map(int, widths)))

    @property
    def stacked_states(self) -> int:
        return self.num_layers * len(self.sides)

    def shapes(self) -> dict[str, Shape]:
        limits.require_layers(self.num_layers)
        limits.require_width("the input", self.input_size)
        limits.require_width("the state", max(self.state.widths))
        return {
            f"{name}_l{depth}{side}": shape
            for depth in range(self.num_layers)
            for side in self.sides
            for name, shape in self._cell_shapes(depth).items()
        }

    def _signature(self, depth: int) -> Signature:
        width = self.state.widths[0] * len(self.sides) if depth else self.input_size
        return Signature(Layout(LEAF, (width,)), self.state, NO_ROWS)

    def _cell_shapes(self, depth: int) -> dict[str, Shape]:
        inputs, state, _ = self._signature(depth)
        sizes = {"input": inputs.widths[0], "hidden": self.hidden_size, "output": state.widths[0]}
        biases = ("input bias", "recurrent bias") if self.bias else ()
        layout = self.kind.layout
        names = layout.names(*biases, *self.kind.roles)
        return {name: evaluate(layout.arrays[name].shape, sizes) for name in names}

    def trace(self, dtype: DType) -> Template:
        trace = TemplateTrace(dtype)
        weights = {name: trace.declare(name, shape) for name, shape in self.shapes().items()}
        layers = [
            [
                trace.cell(
                    self.kind.cell,
                    {name: weights[f"{name}_l{depth}{side}"] for name in self._cell_shapes(depth)},
                    self._signature(depth),
                )
                for side in self.sides
            ]
            for depth in range(self.num_layers)
        ]
        return trace.template((stacked(layers),), self._signature(0), LEAF)
