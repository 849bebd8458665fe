"""Tell which of a dialect's cells some arrays belong to, check them, and read their gates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from recurra import gates
from recurra.arrays import FLOAT32, FLOAT64, Array, plain_array, real_number
from recurra.contracts import Contract, is_float
from recurra.dialects import ASSUMED, DIALECTS
from recurra.dialects.variants import Dialect, Variant
from recurra.errors import ArgumentError, ChoiceError, DTypeError, ShapeError
from recurra.gates import Gates
from recurra.hosting import host_of
from recurra.naming import Group, Place
from recurra.sizes import HIDDEN, INPUT, OUTPUT, Size, Sizes

_CELLS = ("rnn", "gru", "lstm")
_DIRECTIONS = Size.named("directions")


def recognise(
    group: Group, values: Mapping[str, Any], cell: str | None, attributes: Mapping[str, Any]
) -> Gates:
    """`attributes` are the dialect's own, for what the arrays do not tell."""
    if cell not in (None, *_CELLS):
        raise ArgumentError(f"cell is {cell!r}, expected one of {_CELLS}.")
    layer = _Layer(group, _floats({key: values[key] for key in group.keys.values()}))
    variants = [x for x in layer.dialect.variants if (cell or group.cell) in (None, x.cell)]
    if not variants:
        raise ArgumentError(f"cell is {cell!r}, which {layer.dialect.title} has no operator for.")
    variant = _chosen(layer.fitting(layer.named_like(variants)), attributes, layer.dialect)
    return Gates(variant, list(layer.read(variant)))


def _floats(values: Mapping[str, Any]) -> dict[str, Array]:
    """Half precision is widened, since biases get added up."""
    arrays = {}
    for key, value in values.items():
        host = host_of(value)
        array = arrays[key] = host.to_numpy(value) if host else plain_array(key, value)
        if not is_float(array.dtype):
            raise DTypeError(f"{key} has dtype {array.dtype}, expected floats. Is it quantised?")
    dtype = FLOAT64 if any(each.itemsize == 8 for each in arrays.values()) else FLOAT32
    return {key: np.ascontiguousarray(each, dtype) for key, each in arrays.items()}


def _chosen(variants: list[Variant], given: Mapping[str, Any], dialect: Dialect) -> Variant:
    for name, value in given.items():
        if not (takers := [each for each in variants if name in each.attributes]):
            cells = " or ".join(dict.fromkeys(each.cell.upper() for each in variants))
            raise ArgumentError(f"{name} was given, but {dialect.title}'s {cells} has no {name}.")
        if name == "forget_bias":
            variants = [x._replace(attributes={name: real_number(name, value)}) for x in takers]
        elif not (variants := [each for each in takers if each.attributes[name] == value]):
            fits = " or ".join(repr(each.attributes[name]) for each in takers)
            raise ArgumentError(f"{name} is {value!r}, but the weights fit only {fits}.")
    if len(cells_left := list(dict.fromkeys(each.cell for each in variants))) > 1:
        raise ChoiceError("the shapes fit more than one cell", "cell", cells_left)
    for name in [each for each in variants[0].attributes if each not in given]:
        choices = list(dict.fromkeys(each.attributes[name] for each in variants))
        if name in ASSUMED and len(choices) > 1:
            return _chosen(variants, {**given, name: ASSUMED[name]}, dialect)
        # TensorFlow's default is 1, and that of its cells that match cuDNN is 0.
        if len(choices := [1.0, 0.0] if name == "forget_bias" else choices) > 1:
            cause = f"the weights do not say which of {dialect.title}'s {cells_left[0].upper()}s"
            raise ChoiceError(f"{cause} they belong to", name, choices)
    return variants[0]


class _Layer:
    def __init__(self, group: Group, arrays: dict[str, Array]) -> None:
        self.dialect, self._keys, self._arrays = DIALECTS[group.dialect], group.keys, arrays
        self._names = {place.array for place in group.keys}
        self._depth = 1 + max(place.depth for place in group.keys)
        self._sides = (False, True) if any(place.reverse for place in group.keys) else (False,)
        if self.dialect.stacks_directions and len(self._sides) > 1:
            raise ArgumentError(f"{self.dialect.title} has both directions in one array.")

    def named_like(self, variants: list[Variant]) -> list[Variant]:
        """Those that have just these arrays."""
        known = [each for each in variants if self._names <= each.layout.arrays.keys()]
        if not known:
            kinds = dict.fromkeys(", ".join(each.layout.arrays) for each in variants)
            raise ArgumentError(
                f"no cell of {self.dialect.title} has all of {', '.join(sorted(self._names))}. "
                f"Their arrays are: {'; or '.join(kinds)}."
            )
        missing = [next(self._missing(each), None) for each in known]
        if all(missing) and (place := missing[0]):
            numbered = self._depth > 1 or any("_l0" in key for key in self._arrays)
            raise ArgumentError(f"{place.spelled(numbered)} is missing beside {min(self._arrays)}.")
        return [each for each, place in zip(known, missing, strict=True) if not place]

    def _missing(self, variant: Variant) -> Iterator[Place]:
        """Biases come all or not at all, and so do peepholes."""
        arrays = variant.layout.arrays
        present = {arrays[name].parts[0].role for name in self._names if arrays[name].optional}
        if any(role.endswith("bias") for role in present):
            present |= {"input bias", "recurrent bias"}
        for depth in range(self._depth):
            for side, name in product(self._sides, variant.layout.names(*present)):
                if Place(name, depth, side) not in self._keys:
                    yield Place(name, depth, side)

    def _contract(self, variant: Variant) -> tuple[Contract, dict[str, Array]]:
        """With the arrays, led by the one that tells the most."""
        stored, stacked = variant.layout.arrays, self.dialect.stacks_directions
        projects = any(stored[name].parts[0].role == "projection" for name in self._names)
        sides = len(self._sides)
        if stacked:
            first = self._arrays[min(self._arrays)]
            sides = 2 if first.shape[:1] == (2,) else 1

        def shape(place: Place) -> Sizes:
            below = sides * OUTPUT if place.depth else INPUT
            sizes = (Size.of(x).replaced("input", below) for x in stored[place.array].shape)
            own = [size if projects else size.replaced("output", HIDDEN) for size in sizes]
            return (_DIRECTIONS, *own) if stacked else tuple(own)

        def order(place: Place) -> tuple[bool, Place]:
            return all(part.role != "recurrent" for part in stored[place.array].parts), place

        shapes = {self._keys[place]: shape(place) for place in sorted(self._keys, key=order)}
        known = {"directions": (sides, min(self._arrays))}
        return Contract(shapes, known=known), {key: self._arrays[key] for key in shapes}

    def fitting(self, variants: list[Variant]) -> list[Variant]:
        """Those that have these shapes. If none has, the nearest says what is wrong."""
        contracts = list(map(self._contract, variants))
        misfits = [contract.misfits(arrays) for contract, arrays in contracts]
        if all(misfits):
            first = next(iter(contracts[0][1]))
            best = min(range(len(misfits)), key=lambda i: (first in misfits[i], len(misfits[i])))
            try:
                Contract.check(*contracts[best])
            except ShapeError as error:
                cell = f"{self.dialect.title}'s {variants[best].cell.upper()}"
                raise ShapeError(f"the shapes fit no cell. For {cell}, {error}") from None
        return [each for each, wrong in zip(variants, misfits, strict=True) if not wrong]

    def read(self, variant: Variant) -> Iterator[list[gates.Blocks]]:
        sizes = {"output": 0} | Contract.check(*self._contract(variant)).solution.sizes
        sizes["output"] = sizes["output"] or sizes["hidden"]
        if not sizes["hidden"]:
            raise ShapeError(f"{min(self._arrays)} is empty, so the layer has no units.")
        for depth in range(self._depth):
            sides = [
                {name: self._arrays[self._keys[Place(name, depth, side)]] for name in self._names}
                for side in self._sides
            ]
            if self.dialect.stacks_directions:
                both = sides[0].items()
                sides = [{name: x[i] for name, x in both} for i in range(sizes["directions"])]
            yield [gates.read(variant, arrays, sizes) for arrays in sides]
            sizes["input"] = sizes["directions"] * sizes["output"]
