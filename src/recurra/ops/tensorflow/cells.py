"""TensorFlow 1's cells. They hold no weights, and cannot be changed once made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from recurra import activations, equations
from recurra.activations import Activation
from recurra.arrays import real_number, switch, whole_number
from recurra.compiler.values import Row
from recurra.dialects import keras, tensorflow
from recurra.errors import ArgumentError, DTypeError
from recurra.language import concatenate, split
from recurra.layouts import WeightLayout, Weights
from recurra.ops.tensorflow import scopes
from recurra.ops.tensorflow.programs import layout_of
from recurra.ops.tensorflow.protocol import RNNCell, require_cell
from recurra.ops.tensorflow.scopes import Initializer, check_initializer, check_name, get_variable
from recurra.sharing import lazy
from recurra.sizes import evaluate


class LSTMStateTuple(NamedTuple):
    c: Any
    h: Any


_ACTIVATIONS = keras.ACTIVATIONS | {"hard_sigmoid": keras.HARD_SIGMOIDS["2"]}


def _activation(given: Activation | None) -> Activation:
    return _ACTIVATIONS.get(given, given) if isinstance(given, str) else given or "tanh"


def _unused(cure: str) -> Any:
    def check(name: str, value: object) -> None:
        if value is not None:
            raise ArgumentError(f"{name} is {value!r}, expected None. {cure}")

    return check


def _limit(name: str, value: object) -> None:
    if value is not None and real_number(name, value) < 0:
        raise ArgumentError(f"{name} is {value}, expected None or a number of at least 0.")


_CHECKS = {
    "num_units": lambda name, value: whole_number(name, value, least=1),
    "num_proj": lambda name, value: value is None or whole_number(name, value, least=1),
    "activation": lambda name, value: activations.function(name, _activation(value)),
    "forget_bias": real_number,
    "name": check_name,
    **dict.fromkeys(("use_peepholes", "state_is_tuple"), switch),
    **dict.fromkeys(("cell_clip", "proj_clip"), _limit),
    **dict.fromkeys(("initializer", "kernel_initializer", "bias_initializer"), check_initializer),
    "reuse": _unused("Calls share variables when they share the dict and the scope."),
    "dtype": _unused("A cell computes in the float type of its inputs."),
    **dict.fromkeys(("num_unit_shards", "num_proj_shards"), _unused("Join the shards first.")),
}


@dataclass(frozen=True, eq=False)
class _BuiltIn(RNNCell):
    num_units: int

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name in _CHECKS:
                _CHECKS[field.name](field.name, getattr(self, field.name))

    @property
    def state_size(self) -> Any:
        return self.num_units

    @property
    def output_size(self) -> Any:
        return self.num_units

    def _weights(
        self, layout: WeightLayout, inputs: Any, initializers: Mapping[str, Initializer | None]
    ) -> Weights:
        """The variables that `initializers` names."""
        if not isinstance(inputs, Row):
            raise ArgumentError(f"inputs is a nest, but {type(self).__name__} takes one array.")
        sizes = {"input": inputs.shape[-1], "hidden": self.num_units, "output": self.output_size}
        arrays = {
            name: get_variable(name, evaluate(layout.arrays[name].shape, sizes), initializer)
            for name, initializer in initializers.items()
        }
        return Weights(layout, arrays, sizes)

    @lazy
    def _is_fixed(self) -> bool:
        ours = type(self).__module__ == __name__
        return ours and not activations.may_change(vars(self)["activation"])


@dataclass(frozen=True, eq=False)
class BasicRNNCell(_BuiltIn):
    """Elman's cell. `activation` is a function of the cell language or its name; None is tanh."""

    activation: Activation | None = None
    reuse: None = None
    name: str | None = None
    dtype: None = None

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        weights = self._weights(tensorflow.RNN, inputs, {"kernel": None, "bias": np.zeros})
        h = equations.rnn(weights, inputs, state, activation=_activation(self.activation))["h"]
        return h, h


@dataclass(frozen=True, eq=False)
class GRUCell(_BuiltIn):
    """A GRU that resets the state before its product. The gates' bias starts at one."""

    activation: Activation | None = None
    reuse: None = None
    kernel_initializer: Initializer | None = None
    bias_initializer: Initializer | None = None
    name: str | None = None
    dtype: None = None

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        initializers = {
            "gates/kernel": self.kernel_initializer,
            "gates/bias": self.bias_initializer or np.ones,
            "candidate/kernel": self.kernel_initializer,
            "candidate/bias": self.bias_initializer or np.zeros,
        }
        weights = self._weights(tensorflow.GRU, inputs, initializers)
        activation = _activation(self.activation)
        h = equations.gru(weights, inputs, state, reset_after=False, activation=activation)["h"]
        return h, h


class _LSTM(_BuiltIn):
    forget_bias: float
    state_is_tuple: bool
    activation: Activation | None

    @property
    def state_size(self) -> Any:
        sizes = LSTMStateTuple(self.num_units, self.output_size)
        return sizes if self.state_is_tuple else sum(sizes)

    def _step(self, weights: Weights, inputs: Any, state: Any, **clips: Any) -> tuple[Any, Any]:
        c, h = state if self.state_is_tuple else split(state, [self.num_units, self.output_size])
        activation = _activation(self.activation)
        values = equations.lstm(
            weights,
            inputs,
            h,
            c,
            forget_bias=self.forget_bias,
            activation=activation,
            cell_activation=activation,
            **clips,
        )
        new = LSTMStateTuple(values["c"], values["h"])
        return new.h, new if self.state_is_tuple else concatenate(new)


@dataclass(frozen=True, eq=False)
class BasicLSTMCell(_LSTM):
    """An LSTM whose state is `(c, h)`. `forget_bias` is added on each step, and is not stored."""

    forget_bias: float = 1.0
    state_is_tuple: bool = True
    activation: Activation | None = None
    reuse: None = None
    name: str | None = None
    dtype: None = None

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        weights = self._weights(tensorflow.LSTM, inputs, {"kernel": None, "bias": np.zeros})
        return self._step(weights, inputs, state)


@dataclass(frozen=True, eq=False)
class LSTMCell(_LSTM):
    """`BasicLSTMCell` with peepholes, a bound on c, and a projection of h that may be bounded."""

    use_peepholes: bool = False
    cell_clip: float | None = None
    initializer: Initializer | None = None
    num_proj: int | None = None
    proj_clip: float | None = None
    num_unit_shards: None = None
    num_proj_shards: None = None
    forget_bias: float = 1.0
    state_is_tuple: bool = True
    activation: Activation | None = None
    reuse: None = None
    name: str | None = None
    dtype: None = None

    @property
    def output_size(self) -> Any:
        return self.num_proj or self.num_units

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        roles = ("peephole",) * bool(self.use_peepholes) + ("projection",) * bool(self.num_proj)
        layout = tensorflow.LSTM
        initializers = dict.fromkeys(layout.names(*roles), self.initializer) | {"bias": np.zeros}
        weights = self._weights(layout, inputs, initializers)
        return self._step(
            weights, inputs, state, cell_clip=self.cell_clip, projection_clip=self.proj_clip
        )


@dataclass(frozen=True, eq=False)
class MultiRNNCell(RNNCell):
    """Each cell's output is the next one's input. The state is theirs, as a tuple or joined."""

    cells: Sequence[RNNCell]
    state_is_tuple: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.cells, list | tuple):
            raise DTypeError(f"cells is of type {type(self.cells).__name__}, expected a list.")
        if not self.cells:
            raise ArgumentError("cells is empty, expected at least one cell.")
        cells = tuple(require_cell(f"cells[{i}]", cell) for i, cell in enumerate(self.cells))
        object.__setattr__(self, "cells", cells)
        nested = [
            i for i, cell in enumerate(cells) if not layout_of(cell, "state_size").tree.is_leaf()
        ]
        if not switch("state_is_tuple", self.state_is_tuple) and nested:
            raise ArgumentError(
                f"state_is_tuple is false, but cells[{nested[0]}] has a tuple state."
            )

    @property
    def state_size(self) -> Any:
        sizes = tuple(cell.state_size for cell in self.cells)
        return sizes if self.state_is_tuple else sum(sizes)

    @property
    def output_size(self) -> Any:
        return self.cells[-1].output_size

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        if not self.state_is_tuple:
            state = split(state, [cell.state_size for cell in self.cells])
        states, (known, home) = [], scopes.opened()
        for (scope, cell), own in zip(self._members(), state, strict=True):
            with scopes.enter(known, scopes.join(home, scope)):
                inputs, own = cell(inputs, own)
            states.append(own)
        return inputs, tuple(states) if self.state_is_tuple else concatenate(states)

    @lazy
    def _is_fixed(self) -> bool:
        return type(self) is MultiRNNCell and all(cell._is_fixed for cell in self.cells)

    def _layers(self) -> list[tuple[str, RNNCell]]:
        return self._members() if type(self).call is MultiRNNCell.call else []

    def _members(self) -> list[tuple[str, RNNCell]]:
        return [(f"cell_{number}", cell) for number, cell in enumerate(self.cells)]
