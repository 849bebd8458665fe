"""Pair the layers that a config describes with the cells that the file stores."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from recurra.files.keras import stored_cells
from recurra.files.keras.configs import Described
from recurra.files.keras.container import Container
from recurra.files.keras.stored_cells import StoredCell


class Match(NamedTuple):
    layer: Described
    cells: list[StoredCell]  # The forward ones first.
    tensors: frozenset[str]


def matches(file: Container, layers: list[Described], cells: list[StoredCell]) -> list[Match]:
    """A layer that several models share is listed where it first appears."""
    is_older = any(cell.group for cell in cells)
    found: list[Match] = []
    for layer, own in _by_group(layers, cells) if is_older else _by_path(layers, cells):
        own = sorted(own, key=lambda cell: cell.backward)
        tensors = stored_cells.tensors(own)
        for index, earlier in enumerate(found):
            # The newer format stores it once, and the older once for each outermost layer.
            if earlier.layer.node == layer.node and (not own or _equal(file, earlier.cells, own)):
                found[index] = earlier._replace(tensors=earlier.tensors | tensors)
                break
        else:
            found.append(Match(layer, own, tensors))
    return found


def _equal(file: Container, first: list[StoredCell], second: list[StoredCell]) -> bool:
    keys = [[key for cell in each for key in cell.arrays.values()] for each in (first, second)]
    return len(keys[0]) == len(keys[1]) and all(
        np.array_equal(file.read(one), file.read(other)) for one, other in zip(*keys, strict=True)
    )


def _by_path(
    layers: list[Described], cells: list[StoredCell]
) -> Iterator[tuple[Described, list[StoredCell]]]:
    for layer in layers:
        yield layer, [cell for cell in cells if cell.layer.startswith(layer.path)]


def _by_group(
    layers: list[Described], cells: list[StoredCell]
) -> Iterator[tuple[Described, list[StoredCell]]]:
    for group, members in groupby(layers, lambda layer: layer.names[0]):
        inside = list(members)
        shares = _shares(inside, [cell for cell in cells if cell.group == group])
        yield from ((x, _lowest_first(x, own)) for x, own in zip(inside, shares, strict=True))


def _shares(layers: list[Described], cells: list[StoredCell]) -> list[list[StoredCell]]:
    """The cells of each layer. Scopes usually tell, but TensorFlow 1 renumbered them."""
    if len(layers[0].names) == 1:
        return [cells] * len(layers)
    counts = [len(layer.cells()) for layer in layers]
    named = [
        [cell for cell in cells if set(layer.names[1:]) <= set(cell.scopes)]
        or [cell for cell in cells if layer.names[-1] in cell.scopes]
        for layer in layers
    ]
    if list(map(len, named)) == counts or sum(counts) != len(cells):
        return named
    # Keras itself goes by their order, in which the trainable come first.
    remaining = iter(cells)
    for index in sorted(range(len(layers)), key=lambda index: layers[index].frozen):
        named[index] = list(islice(remaining, counts[index]))
    return named


def _lowest_first(layer: Described, cells: list[StoredCell]) -> list[StoredCell]:
    """In a stack too, the trainable cells are stored first."""
    frozen = [not cell.config.get("trainable", True) for cell in layer.node.cells()]
    if len(frozen) != len(cells):
        return cells
    depths = sorted(range(len(frozen)), key=frozen.__getitem__)
    return [cells[depths.index(depth)] for depth in range(len(cells))]
