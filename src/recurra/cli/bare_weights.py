"""A layer as another framework's arrays, with all that the arrays do not say."""

from typing import Any

from recurra import activations, onnx_attributes
from recurra.conversion import Converted, LayerData
from recurra.dialects import DIALECTS, keras
from recurra.errors import ConversionError
from recurra.layer_options import DEFAULTS
from recurra.stacks import BuiltIn

# The options that change the function and leave no mark on the weights.
_UNMARKED = ("activation", "_clip", "reverse", "go_backwards")
_IN_KERAS = {
    activations.in_full(name, ours): name
    for name, ours in (keras.ACTIVATIONS | {"hard_sigmoid": keras.HARD_SIGMOIDS["3"]}).items()
}


def bare_weights(layer: BuiltIn, target: str) -> tuple[Converted, list[str]]:
    """With notes on how the target is called differently. Refuses what it cannot be told."""
    options, cell, title = layer.options, type(layer).__name__.lower(), DIALECTS[target].title
    weights = LayerData(cell, options, layer.params).converted(target)
    unusual = _unusual(cell, options)
    weights.attributes |= _take_attributes(target, cell, options, unusual)
    if lost := ", ".join(f"{name}={value!r}" for name, value in unusual.items()):
        raise ConversionError(
            f"this layer has {lost}, which would be lost in weights for {title}. "
            "A .safetensors file keeps every option."
        )
    theirs, notes = DIALECTS[target].options, []
    if options["batch_first"] != theirs.get("batch_first", False):
        if target == "torch":
            weights.attributes["batch_first"] = True
        else:
            axes = "batch, steps" if options["batch_first"] else "steps, batch"
            notes.append(f"The layer takes [{axes}, width], which is not the default of {title}.")
    masked = options["masked_outputs"]
    if masked != theirs.get("masked_outputs", "zero") and not layer.bidirectional:
        ways = {"zero": "gives zeros", "repeat": "repeats its last output"}
        notes.append(f"At a masked step the layer {ways[masked]}, and {title}'s does not.")
    return weights, notes


def _unusual(cell: str, options: dict[str, Any]) -> dict[str, Any]:
    def meaning(name: str, value: Any) -> Any:
        if not name.endswith("activation"):
            return value
        return activations.in_full(name, value or options["activation"])

    return {
        name: options[name]
        for name, usual in DEFAULTS[cell].items()
        if name.endswith(_UNMARKED) and meaning(name, options[name]) != meaning(name, usual)
    }


def _take_attributes(
    target: str, cell: str, options: dict[str, Any], unusual: dict[str, Any]
) -> dict[str, Any]:
    """The target's own arguments, for the options that this removes from `unusual`."""
    told: dict[str, Any] = {}
    if target == "torch" and cell == "rnn" and unusual.get("activation") == "relu":
        told["nonlinearity"] = unusual.pop("activation")
    elif target == "keras":
        for ours, theirs in ("activation",) * 2, ("gate_activation", "recurrent_activation"):
            if ours in unusual and (full := activations.in_full(ours, unusual[ours])) in _IN_KERAS:
                told[theirs] = _IN_KERAS[full]
                del unusual[ours]
        # In a stack, Keras would turn the sequence round again at each layer.
        if options["num_layers"] == 1 and unusual.pop("go_backwards", False):
            told["go_backwards"] = True
    elif target == "onnx":
        sides = 1 + options["bidirectional"]
        if [unusual.pop(name) for name in list(unusual) if name.endswith("activation")]:
            told |= onnx_attributes.activation_attributes(cell.upper(), options, sides)
        if unusual.get("gate_clip"):
            told["clip"] = unusual.pop("gate_clip")
        if sides == 2 or unusual.pop("reverse", False):
            told["direction"] = "bidirectional" if sides == 2 else "reverse"
    return {name: value for name, value in told.items() if value is not None}
