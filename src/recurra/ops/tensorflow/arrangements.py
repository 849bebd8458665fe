"""What follows from some cells and the nest of their inputs, and is kept between calls."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import optree

from recurra.arrays import DType
from recurra.contracts import Contract
from recurra.hosting import Host
from recurra.nests import Layout, leaf_name, leaves_up_to, misnested
from recurra.ops.tensorflow.programs import Program, layout_of, sides_of, together, trace_program
from recurra.runner import Runner
from recurra.sequences import BATCH_MAJOR, FRAME, TIME_MAJOR, Axes
from recurra.sharing import Recent
from recurra.sizes import BATCH, INPUT, STEPS, Size
from recurra.templates import Template

if TYPE_CHECKING:
    from recurra.ops.tensorflow.protocol import RNNCell

_LEADING = {TIME_MAJOR: (STEPS, BATCH), BATCH_MAJOR: (BATCH, STEPS), FRAME: (BATCH,)}


_RECENT = 16


class Shortcut(NamedTuple):
    """What a call that passed its checks leaves for the next."""

    runner: Runner
    template: Template
    keys: dict[str, str]  # Each variable's key in the caller's dict.
    weight_keys: list[Any]
    rivals: frozenset[str]  # Their other spellings.


class Arrangement:
    """All that follows from the cells and the nest of the inputs, whatever the sizes."""

    def __init__(
        self, cells: tuple[RNNCell, ...], scope: str, tree: optree.PyTreeSpec, axes: Axes
    ) -> None:
        sides = self.sides = sides_of(cells, scope, single=axes is FRAME)
        self._tree, self.leading = tree, _LEADING[axes]
        self.states = [layout_of(side.cell, "state_size") for side in sides]
        self.state = together(self.states)
        self.outputs = together([layout_of(side.cell, "output_size") for side in sides])
        self.input_names = [leaf_name("inputs", tree, i) for i in range(tree.num_leaves)]
        self.state_names = [
            leaf_name(side.argument, layout.tree, i)
            for side, layout in zip(sides, self.states, strict=True)
            for i in range(len(layout.widths))
        ]
        self.state_sides = [i for i, layout in enumerate(self.states) for _ in layout.widths]
        names = self.input_names
        self.widths = [INPUT] if tree.is_leaf() else [Size.named(f"{n} width") for n in names]
        shapes = {
            **{n: (*self.leading, width) for n, width in zip(names, self.widths, strict=True)},
            **{n: (BATCH, w) for n, w in zip(self.state_names, self.state.widths, strict=True)},
            "sequence_length": (BATCH,),
            "dtype": (),
        }
        self.contract = Contract(shapes, optional=("sequence_length", "dtype"))
        self.program = lru_cache(maxsize=_RECENT)(self._trace)
        self.shortcuts: Recent[object, Shortcut] = Recent(_RECENT)

    def _trace(
        self, widths: tuple[int, ...], dtype: DType, computed_in: DType, host: Host | None
    ) -> Program:
        inputs = Layout(self._tree, widths)
        return trace_program(self.sides, inputs, self.state, dtype, computed_in, host)


fixed_arrangement = lru_cache(maxsize=256)(Arrangement)


def leaves_of(name: str, nest: Any, tree: optree.PyTreeSpec) -> list[Any]:
    """A tuple or list may stand for an LSTMStateTuple, and None for any part of the nest."""
    if nest is None:
        return [None] * tree.num_leaves
    if (leaves := leaves_up_to(tree, nest)) is not None:
        return leaves

    def flatten(value: Any, part: optree.PyTreeSpec) -> list[Any]:
        if value is None:
            return [None] * part.num_leaves
        if part.is_leaf():
            return [value]
        if part.type is dict and isinstance(value, dict) and value.keys() == set(part.entries()):
            value = [value[key] for key in part.entries()]
        elif part.type is dict or not isinstance(value, tuple | list):
            value = None
        if value is None or len(value) != part.num_children:
            raise misnested(name, nest, tree)
        return [
            leaf for pair in zip(value, part.children(), strict=True) for leaf in flatten(*pair)
        ]

    return flatten(nest, tree)
