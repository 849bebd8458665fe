"""Find the weights of recurrent cells by their names, without the help of a config.

The newer format (.keras and .weights.h5) numbers a cell's arrays, under a path of classes and
attributes. The older has a group for each layer of the outermost model, which lists its variables.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from recurra.dialects import keras
from recurra.files.keras.container import Container

_NUMBERED = re.compile(
    r"(?P<cell>(?P<layer>(?:.*/)?(?=(?:for|back)ward_layer/)|(?:.*/)?)"
    r"(?:(?P<side>for|back)ward_layer/)?cell(?:/cells/(?P<stacked>[^/]+))?)/vars/(?P<index>\d+)"
)
_NAMED = re.compile(rf"(?P<scope>.*/)?(?P<array>{'|'.join(keras.ARRAYS)})(?P<copy>_\d+)?(?::\d+)?")
# The names that Keras gives to its own layers and cells.
_KIND = re.compile(r"(?:forward_|backward_)?(?:cu_dnn_?|simple_(?=rnn))?(gru|lstm|(?<=simple_)rnn)")
_SUFFIX = re.compile(r"(?:_cell)?(?:_\d+)*$")
_INSIDE_A_LAYER = re.compile(r"(?:\w+_cell|stacked_rnn_cells)(?:_\d+)*")
_BY_CLASS = re.compile(r"(?:^|/)layers/([^/]+?)(?:_\d+)?/$")
_CLASSES = ("simple_rnn", "gru", "lstm", "rnn", "bidirectional")


class StoredCell(NamedTuple):
    arrays: dict[str, str]  # The tensor of each of its arrays.
    layer: str  # The same for all cells of a layer, and for no others.
    name: str  # What the user would call that layer.
    backward: bool
    kind: str | None  # "rnn", "gru" or "lstm", if its names are those that Keras gives.
    custom_class: str | None = None
    # In the older format, the outermost layer, and the scopes of the variables.
    group: str | None = None
    scopes: tuple[str, ...] = ()


def of(file: Container) -> list[StoredCell]:
    for root in ("model_weights", ""):
        if groups := file.names(root, "layer_names"):
            return [cell for group in groups for cell in _named(file, root, group)]
    return list(_numbered(file))


def by_layer(cells: Iterable[StoredCell]) -> dict[str, list[StoredCell]]:
    layers = defaultdict[str, list[StoredCell]](list)
    for cell in cells:
        layers[cell.layer].append(cell)
    uses = Counter(own[0].name for own in layers.values())
    return {own[0].name if uses[own[0].name] == 1 else key: own for key, own in layers.items()}


def tensors(cells: Iterable[StoredCell]) -> frozenset[str]:
    return frozenset(key for cell in cells for key in cell.arrays.values())


def _kind(name: str | None) -> str | None:
    match = _KIND.fullmatch(_SUFFIX.sub("", name or "", count=1))
    return match[1] if match else None


def _numbered(file: Container) -> Iterator[StoredCell]:
    cells = defaultdict[str, list[re.Match[str]]](list)
    for key in file.tensors:
        if match := _NUMBERED.fullmatch(key):
            cells[match["cell"]].append(match)
    # Shorter first, so that lstm_cell_10 follows lstm_cell_9.
    for path in sorted(cells, key=lambda path: (len(path), path)):
        first, indices = cells[path][0], {int(each["index"]): each[0] for each in cells[path]}
        arrays = {
            keras.ARRAYS[i] if i < len(keras.ARRAYS) else key: key for i, key in indices.items()
        }
        # Keras 2.12 and 2.13 had a longer word for it.
        layer = first["layer"].replace("_layer_checkpoint_dependencies/", "layers/")
        class_name = match[1] if (match := _BY_CLASS.search(layer)) else None
        yield StoredCell(
            arrays,
            layer,
            _familiar_name(file, first["layer"]),
            first["side"] == "back",
            _kind(first["stacked"] or file.label(path) or class_name),
            None if class_name in _CLASSES else class_name,
        )


def _familiar_name(file: Container, path: str) -> str:
    parts = path.rstrip("/").split("/")
    return "/".join(
        file.label("/".join(parts[: depth + 1])) or part
        for depth, part in enumerate(parts)
        if part not in ("layers", "layer", "_layer_checkpoint_dependencies")
    )


def _named(file: Container, root: str, group: str) -> Iterator[StoredCell]:
    path = f"{root}/{group}".lstrip("/")
    scoped = defaultdict[tuple[str, str], dict[str, str]](dict)
    for name in file.names(path, "weight_names"):
        if match := _NAMED.fullmatch(name):
            scoped[match["scope"] or "", match["copy"]][match["array"]] = f"{path}/{name}"
    cells = [
        (tuple(scope.split("/")[:-1]), arrays)
        for (scope, _), arrays in scoped.items()
        if "recurrent_kernel" in arrays
    ]
    owners = [_without_cell(scopes) for scopes, _ in cells]
    for (scopes, arrays), owner in zip(cells, owners, strict=True):
        # Keras 3 leaves a backward layer of the user's with the name it had.
        siblings = {each[-1] for each in owners if len(each) > 1 and each[:-1] == owner[:-1]}
        is_half = len(siblings) == 2 and sum(x.startswith("forward_") for x in siblings) == 1
        backward = is_half and not owner[-1].startswith("forward_")
        owner = owner[:-1] if is_half else owner
        # Scopes may start with the names of the models around the layer.
        inner = owner[owner.index(group) + 1 :] if group in owner else owner
        name, kind = "/".join((group, *inner)), _kind(scopes[-1] if scopes else group)
        yield StoredCell(
            arrays, "/".join((group, *owner)), name, backward, kind, None, group, scopes
        )


def _without_cell(scopes: tuple[str, ...]) -> tuple[str, ...]:
    for depth, scope in enumerate(scopes):
        if depth and _INSIDE_A_LAYER.fullmatch(scope):
            return scopes[:depth]
    return scopes
