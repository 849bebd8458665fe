"""A model's nodes in order, with what each reads and which values are constant."""

from __future__ import annotations

import copy
import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, helper

from recurra.errors import DTypeError, FileError
from recurra.onnx_attributes import KINDS

# Their results change from run to run, whatever they are given.
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True, eq=False)
class Node:
    proto: NodeProto
    operator: str  # With its domain, unless that is the standard one.
    inputs: tuple[str, ...]  # One that is left out is empty.
    outputs: tuple[str, ...]
    reads: tuple[str, ...]  # With the values that its subgraphs take from around them.

    @classmethod
    def of(cls, proto: NodeProto) -> Node:
        domain = "" if proto.domain in ("", "ai.onnx") else f"{proto.domain}."
        outer = (name for graph in _subgraphs(proto) for name in _outer_values(graph))
        reads = tuple(filter(None, dict.fromkeys([*proto.input, *outer])))
        return cls(proto, domain + proto.op_type, tuple(proto.input), tuple(proto.output), reads)

    @property
    def name(self) -> str:
        return self.proto.name or next(filter(None, self.outputs), self.operator)

    @property
    def title(self) -> str:
        return f"the {self.operator} node {self.name!r}"

    def nested(self) -> Iterator[Node]:
        """All the nodes of its subgraphs."""
        for each in (Node.of(proto) for body in _subgraphs(self.proto) for proto in body.node):
            yield each
            yield from each.nested()

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: helper.get_attribute_value(each) for each in self.proto.attribute}


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _given(graph: GraphProto) -> set[str]:
    sparse = (each.values for each in graph.sparse_initializer)
    return {each.name for each in (*graph.input, *graph.initializer, *sparse)}


def _outer_values(graph: GraphProto) -> list[str]:
    own = _given(graph) | {name for node in graph.node for name in node.output}
    read = [name for node in graph.node for name in Node.of(node).reads]
    return [name for name in (*read, *(each.name for each in graph.output)) if name not in own]


class Graph:
    """External data stays on the disk, beside `path`."""

    options: Any = None  # ONNX Runtime's, if the user gave any. They may replace initializers.

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        if not isinstance(source, str | os.PathLike | bytes):
            kind = type(source).__name__
            cure = " Pass its SerializeToString()." * isinstance(source, ModelProto)
            raise DTypeError(f"the model is of type {kind}, expected a path or bytes.{cure}")
        self.path = None if isinstance(source, bytes) else Path(source).absolute()
        self.title = self.path.name if self.path else "the model"
        self.model = _parsed(source, self.title)
        graph = self.model.graph
        self.initializers = {each.name: each for each in graph.initializer}
        self.constant = self.initializers.keys() | {x.values.name for x in graph.sparse_initializer}
        self.inputs = [each for each in graph.input if each.name not in self.constant]
        self.outputs = [each.name for each in graph.output]
        # A node that is kept must not keep the whole model's memory alive.
        nodes = [Node.of(copy.deepcopy(each)) for each in graph.node]
        self.producers = {name: node for node in nodes for name in node.outputs if name}
        self._rank = {node: rank for rank, node in enumerate(self._sorted(nodes, _given(graph)))}
        self.nodes = self.behind(self.outputs)  # The others are dead.
        for node in self.nodes:
            is_plain = "." not in node.operator and not any(_subgraphs(node.proto))
            is_fixed = is_plain and not node.operator.startswith(_RANDOM)
            if is_fixed and self.constant.issuperset(node.reads):
                self.constant.update(filter(None, node.outputs))

    @property
    def files(self) -> set[Path]:
        """Its own, and those with its external data."""
        entries = (entry for each in self.initializers.values() for entry in each.external_data)
        names = {entry.value for entry in entries if entry.key == "location"}
        return {self.path, *(self.path.parent / name for name in names)} if self.path else set()

    def require_external_data(self) -> None:
        for path in self.files:
            if not path.exists():
                raise FileError(
                    f"{self.title} keeps weights in {path.name}, which is not beside it."
                )

    def _sorted(self, nodes: list[Node], given: set[str]) -> list[Node]:
        """In the file's order, if that is in order as it should be."""
        for name in (*(name for node in nodes for name in node.reads), *self.outputs):
            if name not in given and name not in self.producers:
                raise FileError(f"{self.title} is inconsistent: no node or tensor is {name!r}.")
        parents = {x: [self.producers[y] for y in x.reads if y in self.producers] for x in nodes}
        places = {node: place for place, node in enumerate(nodes)}
        if all(places[parent] < places[node] for node in nodes for parent in parents[node]):
            return nodes
        try:
            return list(TopologicalSorter(parents).static_order())
        except CycleError:
            raise FileError(f"{self.title} is inconsistent: its nodes form a cycle.") from None

    def behind(self, names: Iterable[str], known: Container[str] = ()) -> list[Node]:
        """The nodes, in order, that make some values out of those that are known."""
        found: set[Node] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name not in known and (node := self.producers.get(name)) and node not in found:
                found.add(node)
                pending += node.reads
        return sorted(found, key=self._rank.__getitem__)


def _parsed(source: str | os.PathLike[str] | bytes, title: str) -> ModelProto:
    data = source if isinstance(source, bytes) else Path(source).read_bytes()
    if data[4:8] == b"ORTM":
        raise FileError(
            f"{title} is in ONNX Runtime's own format. Use the .onnx that it came from."
        )
    try:
        model: ModelProto = ModelProto.FromString(data)
    except DecodeError:
        raise FileError(
            f"{title} is truncated, damaged or not ONNX: it cannot be parsed."
        ) from None
    # A file that is cut between two fields still parses. These come last.
    if not model.HasField("graph") or not model.opset_import:
        raise FileError(f"{title} is truncated or not ONNX: it lacks a graph or an operator set.")
    if any(node.op_type in KINDS for each in model.functions for node in each.node):
        return onnx.inliner.inline_local_functions(model)
    return model
