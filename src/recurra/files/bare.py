"""The layers of a file that has named weights, and nothing that says how they are used."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

from recurra import naming
from recurra.arrays import Shape
from recurra.conversion import LayerData, layer_data
from recurra.dialects import attributes_among, keras
from recurra.errors import ChoiceError, ConversionError
from recurra.files.contents import Contents, Found
from recurra.naming import Group


def contents(
    format: str, shapes: Mapping[str, Shape], read: Callable[[str], Any], dialect: str | None
) -> Contents:
    """`read` gives the tensor of some name."""
    computed = naming.reparametrised(shapes)
    layers = [
        Found(
            group.name,
            group.dialect,
            frozenset(group.keys.values()),
            partial(_layer, group, {} if dialect else shapes, read),
        )
        for group in naming.recurrent_groups(shapes, dialect)
        # fastai's weight dropout keeps the true weights beside a module that has dropped ones.
        if not computed.keys() & {group.name, re.sub(r"(^|\.)module$", "", group.name)}
    ]
    for name, keys in computed.items():
        layers.append(Found(name, "torch", frozenset(keys), partial(_refuse, keys)))
    return Contents(format, layers, list(shapes))


def _refuse(keys: list[str], _: Mapping[str, Any]) -> NoReturn:
    raise ConversionError(
        f"the layer computes weights from {', '.join(keys[:2])}, as pruning, weight norm and "
        "weight dropout do, and the file does not say how. Remove that before saving, for example "
        "with torch.nn.utils.prune.remove or torch.nn.utils.parametrize.remove_parametrizations."
    )


def _doubt(group: Group, shapes: Mapping[str, Shape]) -> str:
    """Why the names may not mean what they do in their dialect, if so."""
    own = group.keys.values()
    if not group.is_certain:
        return f"{', '.join(own)} are not any framework's own names"
    if extras := naming.beside(group, shapes):
        return f"{extras[0]} is no part of a standard cell, so this may be a custom one"
    return ""


def _layer(
    group: Group,
    shapes: Mapping[str, Shape],
    read: Callable[[str], Any],
    keywords: Mapping[str, Any],
) -> LayerData:
    """Without the file's `shapes`, the user has named the dialect and there is no doubt."""
    if shapes and (doubt := _doubt(group, shapes)):
        raise ChoiceError(doubt, "dialect", [group.dialect])
    return layer({key: read(key) for key in group.keys.values()}, group, keywords)


def layer(
    weights: Mapping[str, Any], source: str | Group, keywords: Mapping[str, Any]
) -> LayerData:
    """Activations are taken to be the usual ones, except where two are about as common."""
    attributes = attributes_among(keywords)
    found = layer_data(weights, source, keywords.get("cell"), **attributes)
    options = {k: v for k, v in keywords.items() if k not in attributes and k != "cell"}
    if found.cell == "rnn" and "activation" not in options:
        raise ChoiceError(
            "the file does not say what the RNN applies", "activation", ["tanh", "relu"]
        )
    is_keras = (source if isinstance(source, str) else source.dialect) == "keras"
    if is_keras and found.cell != "rnn" and "gate_activation" not in options:
        cause = (
            "the file does not say what the gates apply. The default is the sigmoid, and "
            "hard_sigmoid has the slope 0.2 in Keras 2 and 1/6 in Keras 3"
        )
        raise ChoiceError(cause, "gate_activation", ["sigmoid", *keras.HARD_SIGMOIDS.values()])
    gate = options.get("gate_activation", "sigmoid")
    if not attributes.get("origin_mode", True) and not _is_symmetric(gate):
        raise ConversionError(
            f"gate_activation is {gate!r}, but without origin_mode the update gate must be "
            "flipped, which only a sigmoid allows. Run it with recurra.ops.paddle.gru."
        )
    return found._replace(options=found.options | options)


def _is_symmetric(gate: object) -> bool:
    """Whether 1 - gate(a) is gate(-a)."""
    match gate:
        case "sigmoid" | "hard_sigmoid" | ("hard_sigmoid", _, 0.5):
            return True
    return False
