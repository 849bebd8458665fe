"""The cells that each framework has: a layout for each, and what its weights then mean."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from recurra import layouts
from recurra.activations import Spelled
from recurra.errors import ArgumentError
from recurra.layouts import WeightLayout


class Variant(NamedTuple):
    cell: str
    layout: WeightLayout
    # What the framework must be told to compute it, by the names of its own arguments.
    attributes: Mapping[str, Any] = {}
    reset_after: bool = False
    update_keeps: bool = True
    coupled: bool = False


class Dialect(NamedTuple):
    title: str
    variants: tuple[Variant, ...]  # A conversion takes the first that can compute its function.
    # Each lists arrays that, side by side, only a recurrent layer would have.
    telling: tuple[tuple[str, ...], ...]
    options: Mapping[str, Any] = {}  # How its layers are called, as keywords of ours.
    stacks_directions: bool = False  # Along a first axis; the others add "_reverse" to names.
    numbers_layers: bool = False  # Whether names end in "_l0" even if there is no other layer.


# Paddle's own default comes first. Users project its inputs with a layer that may have a bias.
_PADDLE = tuple(
    variant._replace(layout=variant.layout.with_projection(bias))
    for bias in (False, True)
    for variant in (
        Variant("gru", layouts.PADDLE_GRU, {"origin_mode": False}, update_keeps=False),
        Variant("gru", layouts.PADDLE_GRU, {"origin_mode": True}),
        Variant("lstm", layouts.PADDLE_LSTM, {"use_peepholes": False}),
        Variant("lstm", layouts.PADDLE_PEEPHOLE_LSTM, {"use_peepholes": True}),
    )
)

# Names that fit two of them equally are taken to be the first one's.
DIALECTS = {
    "torch": Dialect(
        "PyTorch",
        (
            Variant("rnn", layouts.TORCH_RNN),
            Variant("gru", layouts.TORCH_GRU, reset_after=True),
            Variant("lstm", layouts.TORCH_LSTM.without("peephole")),
        ),
        (("weight_ih",), ("weight_hh",)),
        numbers_layers=True,
    ),
    "keras": Dialect(
        "Keras",
        (
            Variant("rnn", layouts.KERAS_RNN),
            Variant("gru", layouts.KERAS_GRU_AFTER, {"reset_after": True}, reset_after=True),
            Variant("gru", layouts.KERAS_GRU_BEFORE, {"reset_after": False}),
            Variant("lstm", layouts.KERAS_LSTM),
        ),
        (("recurrent_kernel",),),
        {"batch_first": True, "masked_outputs": "repeat"},
    ),
    "onnx": Dialect(
        "ONNX",
        (
            Variant("rnn", layouts.ONNX_RNN),
            Variant("gru", layouts.ONNX_GRU, {"linear_before_reset": 0}),
            Variant("gru", layouts.ONNX_GRU, {"linear_before_reset": 1}, reset_after=True),
            Variant("lstm", layouts.ONNX_LSTM, {"input_forget": 0}),
            Variant("lstm", layouts.ONNX_LSTM, {"input_forget": 1}, coupled=True),
        ),
        (("W", "R"),),
        stacks_directions=True,
    ),
    "paddle": Dialect("Paddle", _PADDLE, (("input_weight", "weight"),)),
    "tensorflow": Dialect(
        "TensorFlow 1",
        (
            Variant("rnn", layouts.TENSORFLOW_RNN),
            Variant("gru", layouts.TENSORFLOW_GRU),
            Variant("lstm", layouts.TENSORFLOW_LSTM, {"forget_bias": 1.0}),
        ),
        (("gates/kernel",), ("candidate/kernel",)),
        {"batch_first": True},
    ),
    "nd4j": Dialect(
        "libnd4j",
        (
            Variant("gru", layouts.ND4J_GRU, reset_after=True),
            Variant("gru", layouts.ND4J_GRU_CELL),
        ),
        (("Wx", "Wh"), ("Wru", "Wc")),
    ),
    "recurra": Dialect(
        "Recurra",
        (
            Variant("rnn", layouts.TORCH_RNN),
            Variant("gru", layouts.TORCH_GRU, {"reset_after": True}, reset_after=True),
            Variant("gru", layouts.TORCH_GRU, {"reset_after": False}),
            Variant("lstm", layouts.TORCH_LSTM, {"coupled": False}),
            Variant("lstm", layouts.TORCH_COUPLED_LSTM, {"coupled": True}, coupled=True),
        ),
        (("weight_ih",), ("weight_hh",)),
        numbers_layers=True,
    ),
}
# What nearly every model leaves as it is. Other attributes are asked for, if shapes do not tell.
ASSUMED = {"input_forget": 0, "coupled": False}
ATTRIBUTES = {name for x in DIALECTS.values() for each in x.variants for name in each.attributes}

KERAS_ARRAYS = tuple(layouts.KERAS_RNN.arrays)  # In the order that Keras keeps them.
# Keras's and TensorFlow's names, in our terms.
_ALIKE = "tanh sigmoid relu elu softplus softsign silu gelu hard_tanh log_sigmoid"
KERAS_ACTIVATIONS: dict[str, Spelled] = {
    **{name: name for name in _ALIKE.split()},
    "linear": "identity",
    "swish": "silu",
    "leaky_relu": ("leaky_relu", 0.2),
}
# By Keras's major version. It keeps the name, whichever format it writes.
KERAS_HARD_SIGMOIDS: dict[str, Spelled] = {
    "2": ("hard_sigmoid", 0.2, 0.5),
    "3": ("hard_sigmoid", 1 / 6, 0.5),
}


def attributes_among(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in ATTRIBUTES}


def named(argument: str, name: object) -> Dialect:
    if not isinstance(name, str) or name not in DIALECTS:
        raise ArgumentError(f"{argument} is {name!r}, expected one of: {', '.join(DIALECTS)}.")
    return DIALECTS[name]
