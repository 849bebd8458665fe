"""What a layer's config asks for, as the keywords of our layers."""

from collections.abc import Mapping
from typing import Any

from recurra.activations import Spelled
from recurra.dialects import keras
from recurra.errors import ChoiceError, ConversionError
from recurra.files.keras.configs import CELLS, LAYERS, Described, Node


def of(layer: Described, version: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """With `cell`. An activation that is `given` is taken instead of the config's."""
    sides = layer.node.sides()
    for side in sides:
        if side.builtin not in (*LAYERS, "RNN"):
            raise _unknown_class(layer, side)
    cells = [_of_cell(layer, cell, version, given) for cell in layer.cells()]
    if len(sides) == 2:
        _check_bidirectional(layer, len(cells), given)
    for other in cells[1:]:
        if key := next((key for key in cells[0] if cells[0][key] != other.get(key)), None):
            parts = "directions" if len(sides) == 2 else "stacked cells"
            raise ConversionError(
                f"the {parts} of {layer.name} differ in {key} ({cells[0][key]!r} and "
                f"{other[key]!r}), but those of Recurra's layers are alike."
            )
    config = sides[0].config
    options = cells[0] | {"batch_first": not config.get("time_major")}
    if len(sides) == 1:
        options["go_backwards"] = bool(config.get("go_backwards"))
        options["masked_outputs"] = "zero" if config.get("zero_output_for_mask") else "repeat"
    return options


def _unknown_class(layer: Described, node: Node) -> ConversionError:
    if node.class_name.startswith("ConvLSTM"):
        reason = "which convolves where Recurra's layers multiply"
    else:
        reason = "which is not one of Keras's standard classes, and a file's code is never run"
    return ConversionError(f"{layer.name} uses {node.class_name}, {reason}.")


def _check_bidirectional(layer: Described, cells: int, given: Mapping[str, Any]) -> None:
    forward, backward = (side.config for side in layer.node.sides())
    if cells > 2:
        raise ConversionError(
            f"{layer.name} stacks each direction apart, but Recurra's layers join the directions "
            "after every layer."
        )
    if forward.get("go_backwards"):
        raise ConversionError(
            f"{layer.name} has go_backwards inside Bidirectional, which Recurra's layers lack."
        )
    if bool(forward.get("time_major")) != bool(backward.get("time_major")):
        raise ConversionError(f"the directions of {layer.name} differ in time_major.")
    mode = layer.node.config.get("merge_mode", "concat")
    if mode != "concat" and "merge_mode" not in given:
        raise ConversionError(
            f"{layer.name} has merge_mode={mode!r}, but Recurra's layers concatenate the "
            "directions. Pass merge_mode='concat', and merge the halves of the outputs yourself."
        )


def _of_cell(
    layer: Described, cell: Node, version: str | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    kind, config = (LAYERS | CELLS).get(cell.builtin or ""), cell.config
    if kind is None:
        raise _unknown_class(layer, cell)
    if "output_dim" in config:
        raise ConversionError(f"{layer.name} is from Keras 1. Load and save it with Keras 2 first.")
    if cell.class_name.startswith("CuDNN"):
        config = config | {"recurrent_activation": "sigmoid", "reset_after": True}

    def activation(keyword: str, serialised: Any) -> Any:
        return given.get(keyword) or _activation(layer, keyword, serialised, version)

    options = {
        "cell": kind,
        "hidden_size": config.get("units"),
        "bias": bool(config.get("use_bias", True)),
        "activation": activation("activation", config.get("activation", "tanh")),
    }
    if kind != "rnn":
        if "recurrent_activation" not in config and "gate_activation" not in given:
            cause = f"the config of {layer.name} does not say what the gates apply"
            raise ChoiceError(cause, "gate_activation", ["sigmoid", keras.HARD_SIGMOIDS["2"]])
        gates = config.get("recurrent_activation")
        options["gate_activation"] = activation("gate_activation", gates)
    if kind == "gru":
        options["reset_after"] = bool(config.get("reset_after"))  # Keras 2.1.5 brought the choice.
    return options


def _activation(layer: Described, keyword: str, serialised: Any, version: str | None) -> Spelled:
    name = serialised or "linear"
    if isinstance(serialised, dict) and "class_name" in serialised:
        name, config = serialised["class_name"], serialised.get("config")
        if not isinstance(config, dict):
            name = f"the function {config}"
        elif (builtin := Node.of(serialised).builtin) == "Activation":
            return _activation(layer, keyword, config.get("activation"), version)
        elif builtin == "LeakyReLU":
            slope: Any = config.get("negative_slope", config.get("alpha", 0.3))
            return "leaky_relu", slope
        elif builtin == "ELU":
            return "elu", config.get("alpha", 1.0)
    if name == "hard_sigmoid":
        if (major := str(version).partition(".")[0]) not in keras.HARD_SIGMOIDS:
            cause = "the file does not say which Keras wrote it, and hard_sigmoid has changed"
            raise ChoiceError(cause, keyword, list(keras.HARD_SIGMOIDS.values()))
        return keras.HARD_SIGMOIDS[major]
    if str(name) not in keras.ACTIVATIONS:
        raise ConversionError(
            f"{layer.name} applies {name}, which Recurra has no name for. If it is elementwise, "
            f"pass a function that computes it as {keyword}."
        )
    return keras.ACTIVATIONS[name]
