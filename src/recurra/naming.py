"""Find the recurrent layers among a checkpoint's names, and name a converted layer's arrays."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recurra.arrays import Shape
from recurra.dialects import DIALECTS
from recurra.dialects.variants import Dialect

# Ports of PyTorch models to NumPy often use these, but so could any other gate order.
_ABBREVIATIONS = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}
# TensorFlow's scopes. Outside these, "kernel" and "bias" belong to some other kind of layer.
_CELL_SCOPE = re.compile(r"(?:^|/)(?:\w*_)?(rnn|gru|lstm)_cell(?:_\d+)?/$")
# The directions of a layer; a stack inside one direction is a layer of its own.
_SIDE_SCOPE = re.compile(r"(?:^|(?<=/))([fb]w)/(?!.*\bcell_\d+/)")
_DEPTH_SCOPE = re.compile(r"(?:^|(?<=/))cell_(\d{1,6})/")
# paddle.nn lists a layer's weights a second time, under the cells that it is made of.
_REPEATED = re.compile(r"(|.*[./_])\d+\.cell(?:_[fb]w)?\.")
# What pruning, weight dropout, weight or spectral norm, and any parametrisation store.
_INGREDIENT = re.compile(
    r"(|.*?[./_])(?:parametrizations\.)?(?:weight|bias)_(?:ih|hh|hr)(?:_l\d+)?(?:_reverse)?"
    r"(?:_orig|_mask|_raw|_g|_v|\.original\d*)"
)


class Place(NamedTuple):
    """One array of a layer."""

    array: str
    depth: int = 0
    reverse: bool = False

    def spelled(self, numbered: bool) -> str:
        return self.array + f"_l{self.depth}" * numbered + "_reverse" * self.reverse


def of_cells(cells: Sequence[Mapping[str, Any]], bidirectional: bool = False) -> dict[str, Any]:
    """The arrays of a stack's cells, lowest first, or of one layer's two directions, by name."""
    places = [(0, False), (0, True)] if bidirectional else [(i, False) for i in range(len(cells))]
    numbered = len(cells) > 1 and not bidirectional
    return {
        Place(name, *place).spelled(numbered): array
        for place, arrays in zip(places, cells, strict=True)
        for name, array in arrays.items()
    }


class Group(NamedTuple):
    """The arrays of one layer."""

    name: str
    dialect: str
    keys: dict[Place, str]
    cell: str | None = None  # If the names say which.
    is_certain: bool = True  # Whether the names prove the dialect.
    reverse: bool = False


def recurrent_groups(shapes: Mapping[str, Shape], dialect: str | None = None) -> list[Group]:
    """Without a `dialect`, those that only a recurrent layer could be."""
    if dialect:
        groups = list(by_prefix(shapes, dialect))
        # Outside its cells' scopes, nothing tells TensorFlow's RNN or LSTM from a dense layer.
        found = list(filter(_is_told, groups)) or groups * (dialect == "tensorflow")
    else:
        told = [each for name in DIALECTS for each in by_prefix(shapes, name) if _is_told(each)]
        # Keras has TensorFlow's scopes, and Recurra has PyTorch's names. Each adds an array.
        found, holders = [], defaultdict[str, list[set[str]]](list)
        for each in sorted(told, key=lambda each: -len(each.keys)):
            own = set(each.keys.values())
            if not any(map(own.issubset, holders[min(own)])):
                found.append(each)
                for key in own:
                    holders[key].append(own)
    return sorted(found, key=lambda each: each.name)


def _is_told(group: Group) -> bool:
    arrays = {place.array for place in group.keys}
    return bool(group.cell) or any(map(arrays.issuperset, DIALECTS[group.dialect].telling))


def beside(group: Group, keys: Iterable[str]) -> list[str]:
    """Other tensors of the module that holds a layer, such as a layer norm's."""
    own, prefix = set(group.keys.values()), f"{group.name}." if group.name else ""
    if group.dialect not in ("torch", "recurra") or not min(own).startswith(prefix):
        return []
    # At the top of a file, anything may lie beside a layer. Custom cells seldom number theirs.
    if not prefix and "weight_ih_l0" in own:
        return []
    others = (key for key in keys if key.startswith(prefix) and key not in own)
    return [key for key in others if not _REPEATED.match(key)]


def reparametrised(keys: Iterable[str]) -> dict[str, list[str]]:
    """By the name of a layer, the tensors from which PyTorch computes some of its weights."""
    found = defaultdict[str, list[str]](list)
    for match in filter(None, map(_INGREDIENT.fullmatch, keys)):
        found[match[1].rstrip("./_")].append(match[0])
    return found


def by_prefix(shapes: Mapping[str, Shape], dialect: str) -> Iterator[Group]:
    """All that end in the name of one of the dialect's arrays."""
    pattern, prefixes = _pattern(DIALECTS[dialect]), defaultdict[str, dict[Place, str]](dict)
    abbreviated = set()
    for key in shapes:
        if match := pattern.fullmatch(key):
            prefix, array, depth, reverse = match.groups()
            place = Place(_ABBREVIATIONS.get(array, array), int(depth or 0), bool(reverse))
            # A cell beside a layer, as in "weight_ih" and "weight_ih_l0", is not a part of it.
            prefix += "cell" * (depth is None and f"{prefix}{array}_l0" in shapes)
            prefixes[prefix][place] = key
            abbreviated |= {prefix} if array in _ABBREVIATIONS else set()
    if dialect == "tensorflow":
        yield from _scoped(prefixes, shapes)
        return
    for prefix, keys in prefixes.items():
        if not ((owner := _REPEATED.fullmatch(prefix)) and f"{owner[1]}weight_ih_l0" in shapes):
            yield Group(prefix.rstrip("./_"), dialect, keys, is_certain=prefix not in abbreviated)


def _pattern(dialect: Dialect) -> re.Pattern[str]:
    names = {name for variant in dialect.variants for name in variant.layout.arrays}
    names |= {short for short, name in _ABBREVIATIONS.items() if name in names}
    arrays = "|".join(map(re.escape, names))
    return re.compile(rf"(|.*?[./_])({arrays})(?:_l(\d{{1,6}}))?(_reverse)?(?::0)?", re.DOTALL)


def _scoped(prefixes: dict[str, dict[Place, str]], shapes: Mapping[str, Shape]) -> Iterator[Group]:
    """TensorFlow's scopes say what other dialects say at the end of a name."""
    stacks = defaultdict[str, list[tuple[str, int, bool]]](list)
    for prefix in prefixes:
        side, depth = _SIDE_SCOPE.search(prefix), _DEPTH_SCOPE.search(prefix)
        name = _DEPTH_SCOPE.sub("", _SIDE_SCOPE.sub("", prefix, 1), 1)
        stacks[name].append((prefix, int(depth[1]) if depth else 0, bool(side and side[1] == "bw")))

    def group(name: str, keys: dict[Place, str]) -> Group:
        scope = _CELL_SCOPE.search(name)
        reverse = "bw" in name.split("/")
        return Group(name.rstrip("./_"), "tensorflow", keys, scope and scope[1], reverse=reverse)

    for name, cells in stacks.items():
        widths = {
            frozenset((place, shapes[key][-1:]) for place, key in prefixes[prefix].items())
            for prefix, _, _ in cells
        }
        depths = {depth for _, depth, _ in cells}
        if len(cells) > 1 and len(widths) == 1 and depths == set(range(len(depths))):
            places = (
                (Place(place.array, depth, reverse), key)
                for prefix, depth, reverse in cells
                for place, key in prefixes[prefix].items()
            )
            yield group(name, dict(places))
        else:
            yield from (group(prefix, prefixes[prefix]) for prefix, _, _ in cells)
