"""Weights from one framework's layout to another's, computing the same function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra import dialects, gates, naming
from recurra.arrays import Array, switch
from recurra.dialects import DIALECTS, keras
from recurra.errors import ArgumentError, ChoiceError, DTypeError
from recurra.gates import Gates
from recurra.naming import Group, Place
from recurra.recognition import recognise


class Converted(dict[str, Array]):
    """Arrays by name, with what their framework must be told to compute the same function.

    `cell` is "rnn", "gru" or "lstm". `attributes` has the framework's own arguments, such as
    ONNX's `linear_before_reset`.
    """

    dialect: str
    cell: str
    attributes: dict[str, Any]


class LayerData(NamedTuple):
    """A built-in layer as plain data."""

    cell: str
    options: dict[str, Any]  # The keywords of its constructor.
    params: Mapping[str, Array]

    def converted(self, target: str) -> Converted:
        attributes = dialects.attributes_among(self.options)
        return convert(self.params, "recurra", target, cell=self.cell, **attributes)


def convert(
    weights: Mapping[str, Any] | Sequence[Any],
    source: str,
    target: str,
    *,
    cell: str | None = None,
    **attributes: Any,
) -> Converted:
    """One layer's weights in another layout, or a `ConversionError` that says why there are none.

    The layouts are "torch", "keras", "onnx", "paddle", "tensorflow", "nd4j" and "recurra".
    `weights` has the source's own names, or is the list that Keras's `get_weights` gives. If they
    do not tell which cell they belong to, the error asks for `cell` or one of the source's
    `attributes`: `linear_before_reset`, `reset_after`, `origin_mode` or `forget_bias`.
    """
    dialects.named("source", source)
    dialects.named("target", target)
    if isinstance(weights, Converted):
        if weights.dialect != source:
            raise ArgumentError(f"source is {source!r}, but weights are {weights.dialect!r}.")
        cell, attributes = cell or weights.cell, weights.attributes | attributes
    if source == "keras" and isinstance(weights, list | tuple):
        weights = _named_as_in_keras(weights, attributes.pop("bidirectional", None))
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise DTypeError(f"weights is a {type(weights).__name__}, expected arrays by name.")
    return _written(recognise(_only_group(weights, source), weights, cell, attributes), target)


def layer_data(
    weights: Mapping[str, Any], source: str | Group, cell: str | None = None, **attributes: Any
) -> LayerData:
    """The layer that runs some weights as their dialect does, with the usual activations."""
    group = _only_group(weights, source) if isinstance(source, str) else source
    found = recognise(group, weights, cell, attributes)
    params, sizes = _written(found, "recurra"), found.sizes
    options = {
        "input_size": sizes["input"],
        "hidden_size": sizes["hidden"],
        "num_layers": len(found.layers),
        "bidirectional": len(found.layers[0]) == 2,
        "bias": "bias_ih_l0" in params,
        "dtype": params["weight_ih_l0"].dtype.name,
        **DIALECTS[group.dialect].options,
        **params.attributes,
    }
    if options["bidirectional"]:
        options.pop("masked_outputs", None)  # Keras's Bidirectional writes zeros.
    if params.cell == "lstm":
        options["proj_size"] = sizes["output"] * ("weight_hr_l0" in params)
        options["peepholes"] = "peephole_i_l0" in params
    return LayerData(
        params.cell, options | ({"reverse": True} if group.reverse else {}), {**params}
    )


def _named_as_in_keras(weights: Sequence[Any], bidirectional: bool | None) -> dict[str, Any]:
    if len(weights) not in (2, 3, 4, 6):
        raise ArgumentError(
            f"weights has {len(weights)} arrays, expected those of one layer: 2 or 3, or twice "
            "as many for Bidirectional or a stack of two."
        )
    cells = 1 + (len(weights) > 3)
    names = keras.ARRAYS[: len(weights) // cells]
    kernel, recurrent, *_ = shapes = [getattr(each, "shape", None) for each in weights]
    if bidirectional is None and cells == 2 and kernel == recurrent:
        raise ChoiceError("the shapes fit a stack of two as well", "bidirectional", [True, False])
    if bidirectional is None:
        bidirectional = cells == 2 and shapes[len(names)] != recurrent
    if switch("bidirectional", bidirectional) and cells == 1:
        raise ArgumentError("bidirectional is True, but weights has the arrays of one direction.")
    halves = (weights[: len(names)], weights[len(names) :])[:cells]
    return naming.of_cells([dict(zip(names, x, strict=True)) for x in halves], bidirectional)


def _only_group(weights: Mapping[str, Any], source: str) -> Group:
    shapes = {key: tuple(getattr(value, "shape", ())) for key, value in weights.items()}
    groups = sorted(naming.by_prefix(shapes, source), key=lambda each: -len(each.keys))
    taken = set(groups[0].keys.values()) if groups else set()
    if (strangers := [key for key in weights if key not in taken]) or not groups:
        names = dict.fromkeys(x for each in DIALECTS[source].variants for x in each.layout.arrays)
        raise ArgumentError(
            f"weights has {', '.join(strangers[:4]) or 'nothing'}, expected only the arrays of one "
            f"layer. In {DIALECTS[source].title} their names end in: {', '.join(names)}."
        )
    return groups[0]


def _written(found: Gates, target: str) -> Converted:
    dialect, result = DIALECTS[target], Converted()
    variant = found.variant_in(dialect)
    result.dialect, result.cell, result.attributes = target, variant.cell, {**variant.attributes}
    numbered = dialect.numbers_layers or len(found.layers) > 1
    for depth, layer in enumerate(found.layers):
        sides = [gates.write(variant, blocks) for blocks in layer]
        if dialect.stacks_directions:
            sides = [{name: np.stack([side[name] for side in sides]) for name in sides[0]}]
        for side, arrays in enumerate(sides):
            result |= {Place(x, depth, side == 1).spelled(numbered): arrays[x] for x in arrays}
    return result
