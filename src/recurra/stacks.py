"""The built-in layers, on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Never, TypedDict, Unpack

import numpy as np
import numpy.typing as npt

from recurra import activations, arrays, cells, layer_options, layouts
from recurra.activations import Activation, may_change
from recurra.arguments import Arguments, Expected
from recurra.arrays import Array, switch, whole_number
from recurra.conventions import Conventions, unsupported
from recurra.conversion import Converted, LayerData
from recurra.designs import Design, Kind
from recurra.dialects import ATTRIBUTES
from recurra.errors import ArgumentError, ConversionError, DTypeError, ShapeError
from recurra.files import writing
from recurra.files.contents import StrPath
from recurra.layers import BaseLayer
from recurra.network import Model
from recurra.runner import Runner
from recurra.templates import Template


class _Common(TypedDict, total=False):
    """The keywords of every built-in layer."""

    bidirectional: bool
    bias: bool
    batch_first: bool
    reverse: bool
    go_backwards: bool
    masked_outputs: Literal["zero", "repeat"]
    dtype: npt.DTypeLike
    seed: int | np.random.Generator | None
    params: Mapping[str, Array] | None


class BuiltIn(BaseLayer):
    """Parameters and states have torch.nn's names, shapes and initial distribution."""

    params: dict[str, Array]

    def __init__(
        self,
        kind: Kind,
        settings: dict[str, Any],
        input_size: int,
        hidden_size: int,
        num_layers: int,
        *,
        bidirectional: bool = False,
        bias: bool = True,
        batch_first: bool = False,
        reverse: bool = False,
        go_backwards: bool = False,
        masked_outputs: Literal["zero", "repeat"] = "zero",
        dtype: npt.DTypeLike = np.float32,
        seed: int | np.random.Generator | None = None,
        params: Mapping[str, Array] | None = None,
        **unknown: Never,
    ) -> None:
        """`settings` are the constructor's keywords that are not the cell's."""
        for name in unknown:
            cure = " Use activation=." * (name == "nonlinearity")
            raise TypeError(f"{type(self).__name__} has no keyword {name!r}.{cure}")
        design = self._design = Design(
            kind,
            whole_number("input_size", input_size),
            whole_number("hidden_size", hidden_size),
            whole_number("num_layers", num_layers, least=1),
            switch("bidirectional", bidirectional),
            switch("bias", bias),
        )
        if masked_outputs not in ("zero", "repeat"):
            raise ArgumentError(
                f"masked_outputs is {masked_outputs!r}, expected 'zero' or 'repeat'."
            )
        flips, repeats = switch("go_backwards", go_backwards), masked_outputs == "repeat"
        reverse = switch("reverse", reverse)
        if self.bidirectional and (reverse or flips or repeats):
            raise ArgumentError(
                "a bidirectional layer takes no reverse, go_backwards or masked_outputs='repeat'."
            )
        ways = {"reverse": reverse, "go_backwards": flips, "masked_outputs": masked_outputs}
        self._settings, self._shapes = ways | settings, design.shapes()
        self._conventions = Conventions(
            Expected(arrays.float_dtype("dtype", dtype), design.state, design.stacked_states),
            switch("batch_first", batch_first),
            lists_are_ragged=True,
            bidirectional=self.bidirectional,
            reverse=reverse or flips,
            flips=flips,
            repeats=repeats,
        )
        if params is not None and seed is not None:
            raise ArgumentError("seed was given, but params leaves nothing to draw.")
        self.params = self._drawn(seed) if params is None else self._adopted(params)
        self.params = self._checked_params()
        self._traced, self._runners = self._design.trace(self.dtype), {}
        self._retraces = any(map(may_change, kind.cell.keywords.values()))

    def _drawn(self, seed: int | np.random.Generator | None) -> dict[str, Array]:
        random, bound = np.random.default_rng(seed), 1 / math.sqrt(max(1, self.hidden_size))
        return {
            name: random.uniform(-bound, bound, shape).astype(self.dtype)
            for name, shape in self._shapes.items()
        }

    def _adopted(self, params: Mapping[str, Array]) -> dict[str, Array]:
        if not isinstance(params, Mapping):
            raise DTypeError(f"params is a {type(params).__name__}, expected arrays by name.")
        if isinstance(params, Converted):
            keywords = self._design.kind.cell.keywords
            for name in keywords.keys() & ATTRIBUTES:
                meant = params.attributes.get(name, layer_options.DEFAULTS[self._cell_name][name])
                if keywords[name] != meant:
                    raise ArgumentError(f"params were converted for {name}={meant}. Pass that.")
        return dict(params)

    @property
    def _cell_name(self) -> str:
        return self._design.kind.cell.func.__name__

    @property
    def input_size(self) -> int:
        return self._design.input_size

    @property
    def hidden_size(self) -> int:
        return self._design.hidden_size

    @property
    def num_layers(self) -> int:
        return self._design.num_layers

    @property
    def bidirectional(self) -> bool:
        return self._design.bidirectional

    def _template(self) -> Template:
        return self._design.trace(self.dtype) if self._retraces else self._traced

    def _prepare(self, arguments: Arguments) -> tuple[Runner, list[Array]]:
        template = self._template()
        if arguments.signature != (known := template.model.network.signature):
            raise unsupported(arguments.signature, [known])
        runner, weights = template.prepare(self._checked_params(), arguments.setting)
        if template.is_direct and not self._retraces:
            self._keep(runner)
        return runner, weights

    def _unchecked_weights(self) -> list[Any] | None:
        if type(self.params) is not dict or len(self.params) != len(self._shapes):
            return None
        return self._traced.unchecked_weights(self.params)

    def _models_to_freeze(self) -> list[Model]:
        return [self._template().fill(self._checked_params())]

    def _checked_params(self) -> dict[str, Array]:
        params, dtype, checked = self.params, self.dtype, {}
        if not isinstance(params, Mapping) or params.keys() != self._shapes.keys():
            given = set(params) if isinstance(params, Mapping) else set()
            raise ArgumentError(
                f"params lacks {sorted(self._shapes.keys() - given)} and should not have "
                f"{sorted(given - self._shapes.keys(), key=str)}."
            )
        for name, shape in self._shapes.items():
            array = params[name]
            if type(array) is not np.ndarray or array.dtype is not dtype:
                array = arrays.numeric_array(f"params[{name!r}]", array)
            if array.shape != shape:
                hint = " Is it transposed?" if array.shape == shape[::-1] else ""
                raise ShapeError(
                    f"params[{name!r}] has shape {array.shape}, expected {shape}.{hint}"
                )
            checked[name] = array
        return checked

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code belongs to one process, so a copy traces again."""
        return {k: v for k, v in vars(self).items() if k not in ("_traced", "_runners")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._traced, self._runners = self._design.trace(self.dtype), {}

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that would construct a layer like it."""
        return {
            "input_size": self.input_size,
            "hidden_size": self.hidden_size,
            "num_layers": self.num_layers,
            "bidirectional": self.bidirectional,
            "batch_first": self.batch_first,
            "bias": self._design.bias,
            **self._settings,
            **self._design.kind.cell.keywords,
            "dtype": self.dtype.name,
        }

    def save(self, path: StrPath, *, state: bool = False, lengths: bool = False) -> None:
        """Write a .safetensors file, which `recurra.load` gives back whole, or a standard .onnx.

        An ONNX model takes the inputs, and if asked the initial `state` and the `lengths` too.
        If writing fails, a file that was there stays as it was.
        """
        options = self.options
        for name, value in options.items():
            if callable(value) and (spelling := activations.spelled(value)) is None:
                raise ConversionError(
                    f"{name} is a function of your own, and a file holds no code. Use a name, or "
                    "save a recurra.Layer of recurra.cells with it."
                )
            options[name] = spelling if callable(value) else value
        params = {name: x.astype(self.dtype) for name, x in self._checked_params().items()}
        layer = LayerData(self._cell_name, options, params)
        writing.save_layer(layer, path, switch("state", state), switch("lengths", lengths))

    def __repr__(self) -> str:
        options = {"num_layers": self.num_layers} if self.num_layers > 1 else {}
        options |= layer_options.unusual(self._cell_name, self.options)
        changed = (f"{name}={value!r}" for name, value in options.items() if name != "dtype")
        listed = [str(self.input_size), str(self.hidden_size), *changed, f"dtype={self.dtype}"]
        return f"{type(self).__name__}({', '.join(listed)})"


class RNN(BuiltIn):
    """Elman's network. The state is `[layers * directions, batch, hidden]`.

    Keywords of all built-in layers: `bidirectional`, `bias`, `batch_first`, and `dtype`; a
    `seed` or the `params` themselves; `reverse`, the default for its calls; and Keras's
    `go_backwards` and `masked_outputs="repeat"`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        gate_clip: float | None = None,
        activation: Activation = "tanh",
        **common: Unpack[_Common],
    ) -> None:
        cell = partial(cells.rnn, gate_clip=gate_clip, activation=activation)
        kind = Kind(cell, layouts.TORCH_RNN, hidden_size)
        super().__init__(kind, {}, input_size, hidden_size, num_layers, **common)


class GRU(BuiltIn):
    """Gated recurrent units, with the options of `recurra.cells.gru`; otherwise as `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        reset_after: bool = True,
        gate_clip: float | None = None,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        **common: Unpack[_Common],
    ) -> None:
        cell = partial(
            cells.gru,
            reset_after=switch("reset_after", reset_after),
            gate_clip=gate_clip,
            activation=activation,
            gate_activation=gate_activation,
        )
        kind = Kind(cell, layouts.TORCH_GRU, hidden_size)
        super().__init__(kind, {}, input_size, hidden_size, num_layers, **common)


class LSTM(BuiltIn):
    """Long short-term memory, with the options of `recurra.cells.lstm`; otherwise as `RNN`.

    The state is `(h, c)`. With `proj_size`, h and the outputs are projected to that width.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        proj_size: int = 0,
        peepholes: bool = False,
        coupled: bool = False,
        gate_clip: float | None = None,
        cell_clip: float | None = None,
        projection_clip: float | None = None,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        cell_activation: Activation | None = None,
        **common: Unpack[_Common],
    ) -> None:
        cell = partial(
            cells.lstm,
            coupled=switch("coupled", coupled),
            gate_clip=gate_clip,
            cell_clip=cell_clip,
            projection_clip=projection_clip,
            activation=activation,
            gate_activation=gate_activation,
            cell_activation=cell_activation,
        )
        roles = ("projection",) * bool(whole_number("proj_size", proj_size))
        roles += ("peephole",) * switch("peepholes", peepholes)
        settings = {"proj_size": proj_size, "peepholes": peepholes}
        layout = layouts.TORCH_COUPLED_LSTM if coupled else layouts.TORCH_LSTM
        kind = Kind(cell, layout, (proj_size or hidden_size, hidden_size), roles)
        super().__init__(kind, settings, input_size, hidden_size, num_layers, **common)
