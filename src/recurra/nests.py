"""Nested tuples and dicts of arrays, flattened, with a name for each leaf to use in errors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optree

from recurra import hosting
from recurra.arrays import FLOAT32, FLOAT64, DType, float_dtype, numeric_array
from recurra.errors import ArgumentError, DTypeError, ShapeError
from recurra.hosting import Host, host_of, is_weak
from recurra.limits import MOST_DEPTH, MOST_LEAVES
from recurra.ragged import Ragged

LEAF = optree.treespec_leaf()
NOTHING = optree.treespec_none()


class Layout(NamedTuple):
    """A nest of rows: its structure, and the width of each leaf."""

    tree: optree.PyTreeSpec
    widths: tuple[int, ...]

    def __str__(self) -> str:
        return repr(self.tree.unflatten(self.widths))


class Nest:
    __slots__ = ("_names", "leaves", "name", "tree")
    _names: list[str]

    def __init__(self, name: str, leaves: list[Any], tree: optree.PyTreeSpec) -> None:
        self.name, self.leaves, self.tree = name, leaves, tree

    @classmethod
    def of(cls, name: str, value: Any) -> Nest:
        if value is None:
            return cls(name, [], NOTHING)
        if type(value) is np.ndarray:
            return cls(name, [value], LEAF)
        return cls(name, *flatten(name, value))

    @classmethod
    def like(cls, name: str, value: Any, tree: optree.PyTreeSpec) -> Nest:
        """A nest that must have some structure. None may stand for all of it, or for a leaf."""
        if value is None:
            return cls(name, [None] * tree.num_leaves, tree)
        value = tuple(value) if type(value) is list and tree.type is tuple else value
        if (leaves := leaves_up_to(tree, value)) is None:
            raise misnested(name, value, tree)
        return cls(name, leaves, tree)

    def name_of(self, index: int) -> str:
        if self.tree.is_leaf():
            return self.name
        if not hasattr(self, "_names"):  # Finding one leaf's place takes as long as all of them.
            self._names = [str(each.codify(self.name)) for each in self.tree.accessors()]
        return self._names[index]

    def array(self, index: int) -> Any:
        """One leaf, checked to be an array of numbers."""
        leaf = self.leaves[index]
        if type(leaf) is np.ndarray and leaf.dtype.kind == "f":
            return leaf
        return leaf if host_of(leaf) else numeric_array(self.name_of(index), leaf)

    def rows(self, index: int) -> Any:
        """One leaf as it is, or the values of a Ragged."""
        leaf = self.leaves[index]
        return leaf.values if type(leaf) is Ragged else leaf

    def dtype(self, index: int) -> DType | None:
        """The type that a leaf counts as, if it is an array."""
        if isinstance(array := self.rows(index), np.ndarray):
            return array.dtype  # type: ignore[no-any-return]
        host = host_of(array)
        return host.dtype(array, partial(self.name_of, index)) if host else None

    def layout(self) -> Layout:
        widths = []
        for index, leaf in enumerate(self.leaves):
            shape = (leaf.values if type(leaf) is Ragged else self.array(index)).shape
            if not shape:
                raise ShapeError(f"{self.name_of(index)} is a scalar, expected a row with a width.")
            widths.append(int(shape[-1]))
        return Layout(self.tree, tuple(widths))


NO_ROWS = Layout(NOTHING, ())


def flatten(name: str, value: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    try:
        leaves, tree = optree.tree_flatten(value)
    except RecursionError:
        raise _too_deep(name) from None
    if tree.num_nodes > MOST_DEPTH:  # Which is below both limits.
        if len(leaves) > MOST_LEAVES:
            raise ArgumentError(
                f"{name} has {len(leaves):,} leaves, expected at most {MOST_LEAVES:,}. "
                "A list is a nest: join its items into one array."
            )
        if tree.num_nodes - len(leaves) > MOST_DEPTH and _depth(tree) > MOST_DEPTH:
            raise _too_deep(name)
    return leaves, tree


def _depth(tree: optree.PyTreeSpec) -> int:
    return max(map(len, tree.paths()), default=0)


def _too_deep(name: str) -> ArgumentError:
    return ArgumentError(f"{name} is nested over {MOST_DEPTH} deep. Does it contain itself?")


def flat_layout(widths: Sequence[int]) -> Layout:
    return Layout(optree.treespec_tuple([LEAF] * len(widths)), tuple(widths))


def leaves_up_to(tree: optree.PyTreeSpec, value: Any) -> list[Any] | None:
    """What stands at each of a tree's leaves; None if the value is nested otherwise."""
    try:
        return tree.flatten_up_to(value)
    except ValueError:
        return None


def shared_dtype(nests: Iterable[Nest]) -> DType:
    """The one float type of the arrays in some nests; float32 if all hold integers."""
    first: tuple[Nest, int, DType] | None = None
    default = FLOAT32
    for nest in nests:
        for index in range(len(nest.leaves)):
            if (own := nest.dtype(index)) is None or own.kind != "f":
                continue
            if is_weak(nest.rows(index)):
                default = own
            elif first is None:
                usual = own is FLOAT32 or own is FLOAT64
                first = (nest, index, own if usual else float_dtype(nest.name_of(index), own))
            elif own.itemsize != first[2].itemsize:
                raise mixed_types(nest, index, first[0].name_of(first[1]), first[2])
    return default if first is None else first[2]


def misnested(name: str, value: Any, tree: optree.PyTreeSpec) -> ArgumentError:
    given = describe(flatten(name, value)[1])
    return ArgumentError(
        f"{name} is nested as {given}, expected {describe(tree)}, with an array for each *."
    )


def shared_host(nests: Iterable[Nest]) -> Host | None:
    places = [(nest, index) for nest in nests for index in range(len(nest.leaves))]
    arrays = [nest.rows(index) for nest, index in places]
    return hosting.shared_host(arrays, lambda number: Nest.name_of(*places[number]))


def mixed_types(nest: Nest, index: int, other: str, dtype: DType) -> DTypeError:
    array = nest.rows(index)
    cure = host.spell_cast(dtype.name) if (host := host_of(array)) else f".astype(numpy.{dtype})"
    return DTypeError(
        f"{nest.name_of(index)} is {getattr(array.dtype, 'name', array.dtype)} but {other} is "
        f"{dtype}. Use one float type, for example with {cure}."
    )


def leaf_name(argument: str, tree: optree.PyTreeSpec, index: int) -> str:
    """One leaf of a nested argument, as the user would write it: state[1], params['w']."""
    return argument if tree.is_leaf() else str(tree.accessors()[index].codify(argument))


def describe(tree: optree.PyTreeSpec) -> str:
    """A nest with a star for each leaf, such as (*, *)."""
    return repr(tree).removeprefix("PyTreeSpec(").removesuffix(")")
