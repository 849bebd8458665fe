"""Keras 2 and 3 files, read without Keras: whole models, and weights alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from recurra.files.contents import Contents, Found
from recurra.files.keras import container, layers, matching, stored_cells
from recurra.files.keras.configs import Node, recurrent_layers
from recurra.files.keras.container import Container


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    with container.opened(path) as file:
        with container.damage_reported(file.name):
            found = list(_layers(file))
        yield Contents("keras", found, file.tensors)


def _layers(file: Container) -> Iterator[Found]:
    cells = stored_cells.of(file)
    model = None if file.config is None else Node.of(file.config)
    taken: set[str] = set()
    for match in matching.matches(file, list(recurrent_layers(model)) if model else [], cells):
        taken |= match.tensors
        read = partial(layers.described, file, match.layer, match.cells)
        yield Found(match.layer.name, "keras", match.tensors, read)
    # No config speaks of these: there is none, or the user's own class made them.
    others = [cell for cell in cells if taken.isdisjoint(cell.arrays.values())]
    is_described = bool(model and model.children("layers"))
    for name, own in stored_cells.by_layer(others).items():
        read = partial(layers.undescribed, file, name, own, is_described)
        yield Found(name, "keras", stored_cells.tensors(own), read)
