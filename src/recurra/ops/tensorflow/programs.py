"""Trace one or two TensorFlow cells into a network, with a scan for each layer of each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import optree

from recurra.arrays import DType, whole_number
from recurra.compiler.trace import Signature
from recurra.errors import ArgumentError, ShapeError
from recurra.hosting import Host
from recurra.nests import NO_ROWS, Layout
from recurra.network import Placed, Stack, StatePlace
from recurra.ops.tensorflow.scopes import Scopes, enter, join
from recurra.ops.tensorflow.variables import Variables
from recurra.templates import Template, TemplateTrace

if TYPE_CHECKING:
    from recurra.ops.tensorflow.protocol import RNNCell


class Side(NamedTuple):
    """A cell, the scope that it is run in, its name there, and the argument for its state."""

    cell: RNNCell
    scope: str
    name: str
    argument: str


def sides_of(cells: tuple[RNNCell, ...], scope: str, single: bool) -> tuple[Side, ...]:
    """An empty `scope` is the default. For a single step it takes the place of the cell's name."""
    if single:
        return (Side(cells[0], "", scope or cells[0]._scope_name(), "state"),)
    if len(cells) == 1:
        return (Side(cells[0], scope or "rnn", cells[0]._scope_name(), "initial_state"),)
    return tuple(
        Side(
            cell,
            join(scope or "bidirectional_rnn", way),
            cell._scope_name(),
            f"initial_state_{way}",
        )
        for cell, way in zip(cells, ("fw", "bw"), strict=True)
    )


class Program(NamedTuple):
    template: Template
    variables: Variables


def layout_of(cell: RNNCell, attribute: str) -> Layout:
    """A cell's `state_size` or `output_size`."""
    name = f"{type(cell).__name__}.{attribute}"
    if not hasattr(cell, attribute):
        raise ArgumentError(f"{name} is missing. Set it to a width, or a nest of widths.")
    sizes, tree = optree.tree_flatten(getattr(cell, attribute))
    return Layout(tree, tuple(whole_number(name, size, least=1) for size in sizes))


def together(layouts: list[Layout]) -> Layout:
    """That of the only side, or else of the pair."""
    if len(layouts) == 1:
        return layouts[0]
    tree = optree.treespec_tuple([each.tree for each in layouts])
    return Layout(tree, tuple(width for each in layouts for width in each.widths))


def trace_program(
    sides: tuple[Side, ...],
    inputs: Layout,
    state: Layout,
    dtype: DType,
    computed_in: DType,
    host: Host | None,
) -> Program:
    """The second side, if there is one, runs in reverse. Cells may capture the host's arrays."""
    trace = TemplateTrace(computed_in, host)
    scopes, places = Scopes(trace), _Places(state.widths)
    stacks: list[Stack] = []
    outputs = []
    for number, (top, parent, name, _) in enumerate(sides):
        layers, below = [], inputs
        for cell, home in _layers(scopes, top, scopes.home(top, parent, name)):
            signature = Signature(below, layout_of(cell, "state_size"), NO_ROWS)
            with enter(scopes, home):
                traced = trace.cell(partial(_step, cell), None, signature)
            below = Layout(traced.outputs, tuple(node.width for node in traced.step.outputs))
            if below != (declared := layout_of(cell, "output_size")):
                raise ShapeError(
                    f"{type(cell).__name__}.output_size is {declared}, but its output has {below}."
                )
            states = tuple(map(places.take, signature.state.widths))
            layers.append((Placed(traced, states, reverse=number == 1),))
        stacks.append(tuple(layers))
        outputs.append(below)
    signature = Signature(inputs, state, NO_ROWS)
    template = trace.template(tuple(stacks), signature, together(outputs).tree)
    return Program(template, Variables(scopes.variables, dtype))


def _step(cell: RNNCell, _: None, inputs: Any, state: Any) -> Any:
    return cell.call(inputs, state)


def _layers(scopes: Scopes, cell: RNNCell, home: str) -> Iterator[tuple[RNNCell, str]]:
    """Run apart, each layer keeps its weights in the cache and can hoist its input product."""
    if not (members := cell._layers()):
        yield cell, home
    for scope, member in members:
        own = scopes.home(member, join(home, scope), member._scope_name())
        yield from _layers(scopes, member, own)


class _Places:
    """Deals out the leaves of a state, in order. One that joins several states is cut up."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        self._widths, self._leaf, self._column = widths, 0, 0

    def take(self, width: int) -> StatePlace:
        place = StatePlace(self._leaf, column=self._column)
        self._column += width
        if self._column == self._widths[self._leaf]:
            self._leaf, self._column = self._leaf + 1, 0
        return place
