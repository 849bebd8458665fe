"""A model as a list of steps: kernels, glue, and parts that ONNX Runtime runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from recurra.errors import ConversionError
from recurra.onnx import script, steps
from recurra.onnx.kernels import Kernel
from recurra.onnx.partition import partition
from recurra.onnx.steps import Step
from recurra.onnx_graphs import glue, parts
from recurra.onnx_graphs.graph import Graph, Node

# Each has a pool of threads. A model with more is a loop that has been unrolled.
_MOST_PARTS = 32

_COPY, _CONTIGUOUS = partial(np.array, order="C"), partial(np.asarray, order="C")


class Plan:
    def __init__(self, graph: Graph, kernels: Mapping[Node, Kernel], options: Any) -> None:
        """Raises a ConversionError if the graph cannot be cut."""
        self._inputs = [each.name for each in graph.inputs]
        self.steps = list(_steps(graph, kernels, options))
        named = {*graph.outputs, *(name for step in self.steps for name in step.inputs)}
        self._constants = parts.constants(graph, named & graph.constant)
        for name, value in self._constants.items():
            if not isinstance(value, np.ndarray):
                raise ConversionError(f"{name!r} would pass between parts, and is not a tensor.")

    def route(
        self, outputs: Sequence[str], bind: Callable[[Kernel], Callable[..., Any]]
    ) -> script.Route:
        """`bind` gives the function that runs a kernel."""
        bound = [
            step._replace(function=bind(step.function))
            if isinstance(step.function, Kernel)
            else step
            for step in self.steps
        ]
        finishers = self._finishers(outputs)
        results = [name if f is None else f"\0{i}" for i, (name, f) in enumerate(finishers)]
        bound += (Step(f, (x,), y) for (x, f), y in zip(finishers, results, strict=True) if f)
        return script.route_of(self._inputs, self._constants, bound, results)

    def _finishers(self, outputs: Sequence[str]) -> list[tuple[str, Callable[..., Any] | None]]:
        """As from ONNX Runtime, each output is to be contiguous, and have its memory to itself."""
        owners: dict[str, str | None] = {}  # The value whose memory each one is all of.
        views = set()
        for function, inputs, made, node in self.steps:
            if node is None or isinstance(function, Kernel):
                owners |= {name: name for name in made}
                views |= set(node.outputs[:1] if node else ())  # Y.
            elif isinstance(made, str) and glue.memory(node) != "part":
                owners[made] = made if glue.memory(node) == "own" else owners.get(inputs[0])
                views.add(made)
        taken: set[str | None] = {None, *(x for x in outputs if x not in views)}
        finishers: list[tuple[str, Callable[..., Any] | None]] = []
        for name in outputs:
            if name in owners and name not in views:
                finishers.append((name, None))
            else:
                finishers.append((name, _COPY if owners.get(name) in taken else _CONTIGUOUS))
                taken.add(owners.get(name))
        return finishers


def _steps(graph: Graph, kernels: Mapping[Node, Kernel], options: Any) -> Iterator[Step]:
    types = parts.inferred_types(graph, {node: each.dtype for node, each in kernels.items()})
    cuts = list(partition(graph, kernels, cache(partial(glue.is_glue, graph=graph, types=types))))
    if (count := sum(isinstance(each, list) for each in cuts)) > _MOST_PARTS:
        raise ConversionError(f"the model would fall into {count} parts.")
    groups = [each if isinstance(each, list) else [each] for each in cuts]
    reads = [*([name for node in group for name in node.reads] for group in groups), graph.outputs]
    last = {name: index for index, names in enumerate(reads) for name in names}
    # Values that follow from shapes alone are put off until they are read, to be made together.
    sizes: set[str] = set()
    made = graph.constant | {each.name for each in graph.inputs}

    def sizes_for(names: Sequence[str]) -> Iterator[Step]:
        if wanted := [name for name in dict.fromkeys(names) if name in sizes and name not in made]:
            nodes = graph.behind(wanted, made - sizes)
            made.update(wanted)
            yield steps.of_sizes(graph, nodes, wanted)

    for index, each in enumerate(cuts):
        if isinstance(each, Node) and each not in kernels and _is_sizes(each, graph, sizes):
            sizes.update(each.outputs)
            continue
        yield from sizes_for(reads[index])
        outputs = [name for node in groups[index] for name in node.outputs]
        made.update(outputs)
        if isinstance(each, list):
            wanted = [name for name in outputs if last.get(name, 0) > index]
            yield steps.of_part(graph, each, wanted, types, options)
        elif kernel := kernels.get(each):
            yield Step(kernel, kernel.inputs, kernel.outputs, each)
        else:
            yield steps.of_glue(graph, each)
    yield from sizes_for(graph.outputs)


def _is_sizes(node: Node, graph: Graph, sizes: set[str]) -> bool:
    return node.operator == "Shape" or all(x in sizes or x in graph.constant for x in node.reads)
