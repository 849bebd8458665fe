"""Find the recurrent layers in a model's config."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

# Keras's classes, by the cell of ours that each computes.
LAYERS = {"SimpleRNN": "rnn", "GRU": "gru", "LSTM": "lstm", "CuDNNGRU": "gru", "CuDNNLSTM": "lstm"}
CELLS = {"SimpleRNNCell": "rnn", "GRUCell": "gru", "LSTMCell": "lstm"}
_PACKAGES = ("keras", "tf_keras", "tensorflow")


class Node(NamedTuple):
    """A serialised model, layer or cell."""

    class_name: str
    config: dict[str, Any]
    module: str = "keras"  # The older format does not say.

    @classmethod
    def of(cls, entry: Any) -> Node:
        if not _is_node(entry):
            raise ValueError("its config does not describe a model")
        config = entry["config"]
        # Before Keras 2.2.3, a Sequential's config was the list of its layers.
        config = {"layers": config} if isinstance(config, list) else config
        return cls(str(entry["class_name"]), config, str(entry.get("module", "keras")))

    @property
    def builtin(self) -> str | None:
        """The name of its class, unless that is known not to be Keras's own."""
        return self.class_name if self.module.partition(".")[0] in _PACKAGES else None

    def child(self, key: str) -> Node | None:
        return Node.of(self.config[key]) if _is_node(self.config.get(key)) else None

    def children(self, key: str) -> list[Node]:
        entries = self.config.get(key)
        return [Node.of(x) for x in entries if _is_node(x)] if isinstance(entries, list) else []

    def sides(self) -> list[Node]:
        """The layer of each direction."""
        if self.builtin != "Bidirectional" or not (forward := self.child("layer")):
            return [self]
        turned = forward.config | {"go_backwards": not forward.config.get("go_backwards")}
        return [forward, self.child("backward_layer") or forward._replace(config=turned)]

    def cells(self) -> list[Node]:
        """Those of one direction, lowest first. An LSTM's own config describes its cell."""
        if not (cell := self.child("cell")):
            return [self]
        return (cell.builtin == "StackedRNNCells" and cell.children("cells")) or [cell]


class Described(NamedTuple):
    node: Node
    names: tuple[str, ...]  # Its own, after those of the models around it.
    path: str  # Of its weights, in the newer format.
    frozen: bool

    @property
    def name(self) -> str:
        return "/".join(self.names)

    def cells(self) -> list[Node]:
        return [cell for side in self.node.sides() for cell in side.cells()]


def recurrent_layers(model: Node) -> Iterator[Described]:
    return _inside(Described(model, (), "", False))


def _inside(parent: Described) -> Iterator[Described]:
    seen = Counter[str]()
    for node in parent.node.children("layers"):
        # The newer format files a layer under its class, and numbers those that repeat.
        group = _snake_case(node.class_name)
        path = f"{parent.path}layers/{group}" + f"_{seen[group]}" * bool(seen[group]) + "/"
        seen[group] += 1
        names = (*parent.names, str(node.config.get("name", group)))
        frozen = parent.frozen or not node.config.get("trainable", True)
        while node.builtin == "TimeDistributed" and (wrapped := node.child("layer")):
            node, path = wrapped, f"{path}layer/"
        layer = Described(node, names, path, frozen)
        yield from [layer] if _looks_recurrent(node) else _inside(layer)


def _looks_recurrent(node: Node) -> bool:
    if node.builtin in LAYERS or node.child("cell"):
        return True
    if wrapped := node.child("layer"):
        return _looks_recurrent(wrapped)
    return "go_backwards" in node.config or "recurrent_activation" in node.config


def _is_node(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and "class_name" in entry
        and isinstance(entry.get("config"), dict | list)
    )


def _snake_case(name: str) -> str:
    """Keras's rule, which makes conv_lstm2d of ConvLSTM2D."""
    name = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W", "", name))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()
