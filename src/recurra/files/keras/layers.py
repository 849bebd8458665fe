"""Read one layer: its weights, checked against its config if it has one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.arrays import Array
from recurra.conversion import LayerData, layer_data
from recurra.dialects import keras
from recurra.errors import ArgumentError, ChoiceError, ConversionError, DTypeError, FileError
from recurra.files import bare
from recurra.files.keras import options
from recurra.files.keras.configs import Described
from recurra.files.keras.container import Container
from recurra.files.keras.stored_cells import StoredCell
from recurra.naming import of_cells


def described(
    file: Container, layer: Described, cells: list[StoredCell], keywords: Mapping[str, Any]
) -> LayerData:
    stated = options.of(layer, file.version, keywords)
    kind, bidirectional = stated.pop("cell"), len(layer.node.sides()) == 2
    overrides = _without_merge_mode(layer.name, bidirectional, keywords)
    if (given := overrides.pop("cell", kind)) != kind:
        raise ArgumentError(f"cell is {given!r}, but {file.name} says that it is {kind!r}.")
    inconsistent = f"{file.name} is inconsistent: the weights of {layer.name}"
    if len(cells) != len(layer.cells()):
        raise FileError(
            f"{inconsistent} are missing or cannot be told from others: found those of "
            f"{len(cells)} cells, expected {len(layer.cells())}."
        )
    weights = of_cells([_arrays(file, cell) for cell in cells], bidirectional)
    attributes = {"reset_after": stated["reset_after"]} if kind == "gru" else {}
    try:
        found = layer_data(weights, "keras", kind, **attributes)
    except (ArgumentError, DTypeError) as error:
        raise FileError(f"{inconsistent} do not fit its config: {error}") from None
    for ours, theirs in (("hidden_size", "units"), ("bias", "use_bias")):
        if found.options[ours] != stated[ours]:
            raise FileError(
                f"{inconsistent} are for {theirs}={found.options[ours]}, but its config has "
                f"{stated[ours]!r}."
            )
    return found._replace(options=found.options | stated | overrides)


def undescribed(
    file: Container,
    name: str,
    cells: list[StoredCell],
    in_described_model: bool,
    keywords: Mapping[str, Any],
) -> LayerData:
    cells = sorted(cells, key=lambda cell: cell.backward)
    bidirectional = cells[0].backward != cells[-1].backward
    keywords = _without_merge_mode(name, bidirectional, keywords)
    arrays = [_arrays(file, cell) for cell in cells]
    if reason := _obstacle(cells, arrays, bidirectional, in_described_model):
        raise ConversionError(f"{name} {reason}.")
    if cells[0].kind is None and "cell" not in keywords:
        cause = f"the file does not say whether {name} has one of Keras's standard cells"
        raise ChoiceError(cause, "cell", ["rnn", "gru", "lstm"])
    try:
        weights = of_cells(arrays, bidirectional)
        return bare.layer(weights, "keras", {"cell": cells[0].kind} | keywords)
    except ChoiceError:
        raise
    except (ArgumentError, DTypeError) as error:
        if keywords.keys() & {"cell", "reset_after"}:
            raise  # These may be what is wrong.
        raise FileError(f"{file.name} is inconsistent in {name}: {error}") from None


def _obstacle(
    cells: list[StoredCell],
    arrays: list[dict[str, Array]],
    bidirectional: bool,
    in_described_model: bool,
) -> str | None:
    """Why weights that have no config are not those of a layer of ours."""
    if any(array.ndim > 2 for each in arrays for array in each.values()):
        return "convolves where Recurra's layers multiply"
    if (
        cells[0].custom_class
        or (in_described_model and not cells[0].kind)
        or any(name not in keras.ARRAYS for each in arrays for name in each)
    ):
        return "is not one of Keras's standard classes, and a file's code is never run"
    if bidirectional and len(cells) > 2:
        return "stacks each direction apart, but Recurra's layers join them after every layer"
    if len({tuple(sorted((k, x.shape[-1:]) for k, x in each.items())) for each in arrays}) > 1:
        return "has cells of different kinds or sizes, but those of Recurra's layers are alike"
    return None


def _without_merge_mode(
    name: str, bidirectional: bool, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    others = dict(keywords)
    if "merge_mode" in others and not bidirectional:
        raise ArgumentError(f"merge_mode was given, but {name} is not bidirectional.")
    if (mode := others.pop("merge_mode", "concat")) != "concat":
        raise ArgumentError(f"merge_mode is {mode!r}, but Recurra's layers have only 'concat'.")
    return others


def _arrays(file: Container, cell: StoredCell) -> dict[str, Array]:
    arrays = {name: file.read(key) for name, key in cell.arrays.items()}
    match [arrays[name].shape for name in keras.ARRAYS if name in arrays]:
        # Only CuDNNGRU and CuDNNLSTM have two biases end to end.
        case [(_, width), (units, columns), (biases,)] if (
            width == columns == biases / 2 and width in (3 * units, 4 * units)
        ):
            return _from_cudnn(arrays, units, width // units)
    return arrays


def _from_cudnn(arrays: dict[str, Array], units: int, gates: int) -> dict[str, Array]:
    """Each gate's block has Keras's shape, but holds the values of its transpose."""
    kernels = {
        name: np.hstack([block.reshape(units, -1).T for block in np.hsplit(arrays[name], gates)])
        for name in keras.ARRAYS[:2]
    }
    bias = arrays["bias"].reshape(2, -1)
    bias = bias.astype(np.promote_types(bias.dtype, np.float32))
    with np.errstate(all="ignore"):  # A file may hold any numbers.
        return kernels | {"bias": bias if gates == 3 else bias.sum(axis=0)}
