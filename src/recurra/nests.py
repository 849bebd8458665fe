"""Nested tuples and dicts of arrays, flattened, with a name for each leaf to use in errors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import optree

from recurra.arrays import Array, numeric_array
from recurra.errors import ArgumentError
from recurra.ragged import Ragged
from recurra.sequences import RowPlan

LEAF = optree.tree_structure(0)
NOTHING = optree.tree_structure(None)


class Layout(NamedTuple):
    """A nest of rows: its structure, and the width of each leaf."""

    tree: optree.PyTreeSpec
    widths: tuple[int, ...]

    def __str__(self) -> str:
        return repr(self.tree.unflatten(self.widths))


class Nest(NamedTuple):
    name: str
    leaves: list[Any]
    tree: optree.PyTreeSpec

    @classmethod
    def of(cls, name: str, value: Any) -> Nest:
        if value is None:
            return cls(name, [], NOTHING)
        if type(value) is np.ndarray:
            return cls(name, [value], LEAF)
        return cls(name, *optree.tree_flatten(value))

    @classmethod
    def like(cls, name: str, value: Any, tree: optree.PyTreeSpec) -> Nest:
        """A nest that must have some structure. None may stand for all of it, or for a leaf."""
        if value is None:
            return cls(name, [None] * tree.num_leaves, tree)
        value = tuple(value) if isinstance(value, list) and tree.type is tuple else value
        try:
            return cls(name, tree.flatten_up_to(value), tree)
        except ValueError:
            given = describe(optree.tree_structure(value))
            raise ArgumentError(
                f"{name} is nested as {given}, expected {describe(tree)}, with an array for each *."
            ) from None

    def name_of(self, index: int) -> str:
        return leaf_name(self.name, self.tree, index)

    def array(self, index: int) -> Array:
        leaf = self.leaves[index]
        if type(leaf) is np.ndarray and leaf.dtype.kind == "f":
            return leaf
        return numeric_array(self.name_of(index), leaf)

    def of_arrays(self) -> Nest:
        """The same nest, checked to hold only arrays of numbers, or None."""
        if not self.leaves:
            return self
        leaves = [None if leaf is None else self.array(i) for i, leaf in enumerate(self.leaves)]
        return Nest(self.name, leaves, self.tree)

    def of_steps(self, plan: RowPlan) -> Nest:
        """As `of_arrays`, taking the rows out of each Ragged."""
        leaves = [
            plan.values(self.name_of(i), leaf) if isinstance(leaf, Ragged) else leaf
            for i, leaf in enumerate(self.leaves)
        ]
        return Nest(self.name, leaves, self.tree).of_arrays()


def leaf_name(argument: str, tree: optree.PyTreeSpec, index: int) -> str:
    """One leaf of a nested argument, as the user would write it: state[1], params['w']."""
    return argument if tree.is_leaf() else str(tree.accessors()[index].codify(argument))


def describe(tree: optree.PyTreeSpec) -> str:
    """A nest with a star for each leaf, such as (*, *)."""
    return repr(tree).removeprefix("PyTreeSpec(").removesuffix(")")
