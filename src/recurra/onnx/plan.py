"""A model as a list of steps: kernels, glue, and parts that ONNX Runtime runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from recurra.errors import ConversionError, RecurraError, ShapeError
from recurra.onnx.kernels import Kernel
from recurra.onnx.partition import partition
from recurra.onnx_graphs import glue, parts
from recurra.onnx_graphs.graph import Graph, Node

# Each has a pool of threads. A model with more is a loop that has been unrolled.
_MOST_PARTS = 32
# Under this name, a part finds the call's run options among the values. No model can use it.
_OPTIONS = None


class Step(NamedTuple):
    """`function` takes some values, and gives one or a list of them."""

    function: Callable[..., Any]
    inputs: tuple[str | None, ...]
    outputs: tuple[str, ...]
    node: Node | None = None  # None for a part.


class Plan:
    def __init__(self, graph: Graph, kernels: Mapping[Node, Kernel], options: Any) -> None:
        """Raises a ConversionError if the graph cannot be cut."""
        types = parts.inferred_types(graph, {node: each.dtype for node, each in kernels.items()})
        is_glue = cache(partial(glue.is_glue, graph=graph, types=types))
        cuts = list(partition(graph, kernels, is_glue))
        self.parts = sum(isinstance(each, list) for each in cuts)
        if self.parts > _MOST_PARTS:
            raise ConversionError(f"the model would fall into {self.parts} parts.")
        reads = [[x for node in _nodes(each) for x in node.reads] for each in cuts]
        last = {
            name: index for index, names in enumerate([*reads, graph.outputs]) for name in names
        }
        self.steps = []
        for index, each in enumerate(cuts):
            if isinstance(each, list):
                wanted = [x for node in each for x in node.outputs if last.get(x, 0) > index]
                self.steps.append(_part(graph, each, wanted, types, options))
            elif kernel := kernels.get(each):
                self.steps.append(Step(kernel, kernel.inputs, each.outputs, each))
            else:
                self.steps.append(Step(*glue.bound(each, graph), each.outputs, each))
        named = {*graph.outputs, *(name for step in self.steps for name in step.inputs if name)}
        self._constants = {"": None} | parts.constants(graph, named & graph.constant)
        self._finishers = _finishers(graph, self.steps, kernels)
        self._outputs = graph.outputs
        # For each step: its function, how to get its arguments, where its results go, what dies.
        self._code = [
            (
                step.function,
                itemgetter(*step.inputs),
                len(step.inputs) > 1,
                step.outputs[0] if _gives_one(step) else [name or 0 for name in step.outputs],
                [name for name in {*step.inputs} if name and last[name] == index],
            )
            for index, step in enumerate(self.steps)
        ]

    def run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        options: Any,
        watch: Callable[[Any, Any], None] | None = None,
    ) -> list[Any]:
        """`watch` sees each step's function and arguments, once it has run."""
        values: dict[Any, Any] = {**self._constants, **feed, _OPTIONS: options}
        try:
            for function, get, takes_several, outputs, dead in self._code:
                given = get(values)
                made = function(*given) if takes_several else function(given)
                if type(outputs) is str:
                    values[outputs] = made
                else:
                    values.update(zip(outputs, made))  # noqa: B905 - A node may omit the last.
                for name in dead:
                    del values[name]
                if watch:
                    watch(function, given)
        except (IndexError, ValueError, RecurraError) as error:
            if (node := next(x.node for x in self.steps if x.function is function)) is None:
                raise
            kind = type(error) if isinstance(error, RecurraError) else ShapeError
            raise kind(f"at {node.title}, {error}") from None
        finishers = self._finishers
        return [finishers[name](values[name]) for name in names or self._outputs]


def _nodes(cut: Node | list[Node]) -> list[Node]:
    return cut if isinstance(cut, list) else [cut]


def _gives_one(step: Step) -> bool:
    return bool(step.node) and len(step.outputs) == 1 and not isinstance(step.function, Kernel)


def _part(
    graph: Graph, nodes: list[Node], outputs: list[str], types: dict[str, TypeProto], options: Any
) -> Step:
    own = graph.constant | {name for node in nodes for name in node.outputs}
    inputs = list(dict.fromkeys(name for node in nodes for name in node.reads if name not in own))
    for name in inputs:
        if not types.get(name, TypeProto()).tensor_type.elem_type:
            raise ConversionError(f"{name!r} would pass between parts, and is not a known tensor.")
    declared = [ValueInfoProto(name=name, type=types[name]) for name in inputs]
    try:
        session = parts.session_of(graph, nodes, declared, outputs, options)
    except parts.RUNTIME_ERRORS as error:
        raise ConversionError(f"ONNX Runtime refused a part of the model: {error}") from None
    # It also knows the types that its own operators give.
    for each in session.get_outputs():
        if each.name not in types and each.type.startswith("tensor("):
            number = TensorProto.DataType.Value(each.type[len("tensor(") : -1].upper())
            types[each.name] = helper.make_tensor_type_proto(number, each.shape or None)
    run = parts.bare_run(session)

    def function(options: Any, *values: Any) -> Any:
        return run(outputs, dict(zip(inputs, values)), options)  # noqa: B905 - Slow, and needless.

    return Step(function, (_OPTIONS, *inputs), tuple(outputs))


def _finishers(
    graph: Graph, steps: Sequence[Step], kernels: Mapping[Node, Kernel]
) -> dict[str, Callable[[Any], Any]]:
    """As from ONNX Runtime, each output is contiguous and has its memory to itself."""
    owners: dict[str, str | None] = {}  # The value whose memory each one is all of.
    theirs = {name for step in steps if step.node is None for name in step.outputs}
    for step in steps:
        if step.node is None or step.node in kernels or glue.copies(step.node):
            owners |= {name: name for name in step.outputs}
        elif step.node.operator not in ("Slice", "Split"):
            owners[step.outputs[0]] = owners.get(step.node.inputs[0])
    finishers: dict[str, Callable[[Any], Any]] = {}
    taken: set[str | None] = {None}
    for name in sorted(dict.fromkeys(graph.outputs), key=lambda name: name not in theirs):
        shared = owners.get(name) in taken
        finishers[name] = _same if name in theirs else _copy if shared else _contiguous
        taken.add(owners.get(name))
    return finishers


def _same(value: Any) -> Any:
    return value


_copy, _contiguous = partial(np.array, order="C"), partial(np.asarray, order="C")
