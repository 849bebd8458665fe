"""A compiler for recurrent networks: write one step, get fused forward and backward kernels."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from recurra import cells, numpy_functions
from recurra.backends.selection import backend
from recurra.backends.threads import get_num_threads, set_num_threads
from recurra.compiler.values import Row, Weight
from recurra.conversion import Converted, convert
from recurra.engine import explain, scan, vjp
from recurra.errors import (
    ArgumentError,
    ChoiceError,
    ConversionError,
    DTypeError,
    FileError,
    RecurraError,
    ShapeError,
    TraceError,
)
from recurra.frozen import Frozen
from recurra.language import (
    clip,
    concatenate,
    elu,
    erf,
    exp,
    expm1,
    gelu,
    hard_sigmoid,
    hard_tanh,
    identity,
    layer_norm,
    leaky_relu,
    log,
    log1p,
    log_sigmoid,
    log_softmax,
    max,
    maximum,
    mean,
    minimum,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    softsign,
    split,
    sqrt,
    stop_gradient,
    straight_through,
    sum,
    tanh,
    where,
)
from recurra.layers import Layer
from recurra.loading import load
from recurra.pullback import Gradients, Pullback
from recurra.ragged import Ragged
from recurra.stacks import GRU, LSTM, RNN

numpy_functions.register()

if TYPE_CHECKING:
    from recurra import ops, testing

__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "ArgumentError",
    "ChoiceError",
    "ConversionError",
    "Converted",
    "DTypeError",
    "FileError",
    "Frozen",
    "Gradients",
    "Layer",
    "Pullback",
    "Ragged",
    "RecurraError",
    "Row",
    "ShapeError",
    "TraceError",
    "Weight",
    "backend",
    "cells",
    "clip",
    "concatenate",
    "convert",
    "elu",
    "erf",
    "exp",
    "explain",
    "expm1",
    "gelu",
    "get_num_threads",
    "hard_sigmoid",
    "hard_tanh",
    "identity",
    "layer_norm",
    "leaky_relu",
    "load",
    "log",
    "log1p",
    "log_sigmoid",
    "log_softmax",
    "max",
    "maximum",
    "mean",
    "minimum",
    "ops",
    "relu",
    "scan",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "split",
    "sqrt",
    "stop_gradient",
    "straight_through",
    "sum",
    "tanh",
    "testing",
    "vjp",
    "where",
]


def __getattr__(name: str) -> ModuleType:
    """Most programs do not need all of these, and they take long to import."""
    if name not in ("onnx", "ops", "testing", "torch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
