"""Check the arguments of a call, and bring them into the form that back ends take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt

from recurra import arrays
from recurra.arrays import Array, DType, Shape
from recurra.backends import selection
from recurra.compiler.trace import Signature
from recurra.errors import ArgumentError, ShapeError
from recurra.hosting import Host, host_of, is_tracer, is_weak
from recurra.nests import Layout, Nest, mixed_types, shared_dtype, shared_host
from recurra.network import Setting
from recurra.ragged import Ragged
from recurra.sequences import BATCH_MAJOR, FRAME, RAGGED, TIME_MAJOR, RowPlan


class Options(TypedDict, total=False):
    """The keywords of `scan`, `vjp`, `explain` and layers; `scan` gives their meaning."""

    lengths: npt.ArrayLike | None
    mask: npt.ArrayLike | Ragged | None
    resets: npt.ArrayLike | Ragged | None
    reset_state: Any
    static: Any
    steps: int | None
    reverse: bool
    batch_first: bool
    checkpoint: bool


class Expected(NamedTuple):
    """What a layer knows of its arguments before it sees them."""

    dtype: DType  # Arrays are cast to it.
    state: Layout
    layers: int | None = None  # The size of a stacked state's first axis.
    host: Host | None = None  # That of its weights.


_KEYWORDS = frozenset(Options.__annotations__)


class Arguments:
    """One call's arrays, as given (the nests) and as runners take them (`given`)."""

    def __init__(
        self,
        inputs: Any,
        state: Any,
        options: Options,
        known: Expected | Nest,
        single: bool = False,
        plan: RowPlan | None = None,
    ) -> None:
        """`known` is what a layer expects, or else the params, whose float type all must share.

        A `plan` is for inputs whose shape does not tell how their rows lie.
        """
        _check_keywords(options)
        self.inputs = Nest.of("frame" if single else "inputs", inputs)
        self.static = Nest.of("static", options.get("static"))
        if isinstance(known, Expected):
            casts, (self.dtype, layout, layers, host) = True, known
            self.state = Nest.like("state", state, layout.tree)
            self.reset = Nest.like("reset_state", options.get("reset_state"), layout.tree)
            host = shared_host((self.inputs, self.static, self.state, self.reset)) or host
        else:
            self.state = Nest.of("state", state)
            casts, layout, layers = False, self.state.layout(), None
            self.reset = Nest.like("reset_state", options.get("reset_state"), layout.tree)
            nests = (self.inputs, self.static, self.state, self.reset, known)
            self.dtype, host = shared_dtype(nests), shared_host(nests)
        plan = self.plan = self._plan(options, single, plan)
        rows = (options.get("reverse", False), *map(options.get, ("lengths", "mask", "resets")))
        host = host or _tracing_host(plan.offsets, *rows)
        (plan.defer if host else plan.restrict)(*rows)
        given, static = self.inputs.layout(), self.static.layout()
        self.signature = Signature(given, layout, static)
        checkpoint = arrays.switch("checkpoint", options.get("checkpoint", False))
        self.setting = Setting(
            selection.current(), self.dtype, plan.axes, layers, casts, host, checkpoint
        )
        converter = Converter(plan, self.setting)
        self.given = [
            *converter.per_step(self.inputs, given.widths),
            *converter.static(self.static, static.widths),
            # Outside a layer, the state's own last axis is all that gives its width.
            *converter.states(self.state, layout.widths, free=not casts),
            *converter.states(self.reset, layout.widths),
        ]

    @property
    def ragged(self) -> Ragged | None:
        return next((leaf for leaf in self.inputs.leaves if type(leaf) is Ragged), None)

    @property
    def floats(self) -> tuple[bool, ...]:
        """Which of the `given` arrays did not come as integers."""
        nests = (self.inputs, self.static, self.state, self.reset)
        dtypes = (nest.dtype(i) for nest in nests for i in range(len(nest.leaves)))
        return tuple([dtype is None or dtype.kind == "f" for dtype in dtypes])

    def _plan(self, options: Options, single: bool, plan: RowPlan | None) -> RowPlan:
        batch_first = arrays.switch("batch_first", options.get("batch_first", False))
        axes = FRAME if single else BATCH_MAJOR if batch_first else TIME_MAJOR
        if (steps := 1 if single else options.get("steps")) is not None:
            steps = arrays.whole_number("steps", steps)
        if self.inputs.leaves:
            plan = plan or _plan_of_inputs(self.inputs, axes)
            if steps is not None and is_tracer(plan.offsets):
                plan.steps = min(steps, plan.steps)  # A bound, which is checked when it runs.
            elif steps is not None and steps != plan.steps:
                raise ShapeError(f"steps is {steps}, but the inputs have {plan.steps} steps.")
        elif steps is None:
            raise ArgumentError("there are no inputs, so steps= must say how many steps to run.")
        else:
            plan = RowPlan(axes, steps, self._batch_without_inputs(axes, options))
        return plan

    def _batch_without_inputs(self, axes: tuple[str, ...], options: Options) -> Any:
        for leaf in (*self.state.leaves, *self.static.leaves, *self.reset.leaves):
            if getattr(leaf, "ndim", 0) > 1:
                return leaf.shape[-2]
        for name in ("lengths", "mask", "resets"):
            value: Any = options.get(name)
            if value is not None and (
                shape := np.shape(value if host_of(value) else arrays.plain_data(name, value))
            ):
                return shape[0 if axes is BATCH_MAJOR else -1]
        return 1


class Converter:
    """Checks arrays against a plan, and casts or copies those that a back end cannot read."""

    def __init__(self, plan: RowPlan, setting: Setting) -> None:
        self._plan, self._setting = plan, setting

    def per_step(self, nest: Nest, widths: Sequence[int]) -> list[Array | None]:
        plan = self._plan
        checked: list[Array | None] = [None] * len(widths)
        for index, leaf in enumerate(nest.leaves):
            if leaf is not None:
                ragged = type(leaf) is Ragged
                array = plan.values(nest.name_of(index), leaf) if ragged else nest.array(index)
                if array.shape != (shape := (*plan.shape, widths[index])):
                    described = plan.describe(f"width={shape[-1]}")
                    raise _mismatch(nest.name_of(index), array.shape, shape, described)
                checked[index] = self._rows(nest, index, array)
        return checked

    def static(self, nest: Nest, widths: Sequence[int]) -> list[Array | None]:
        return self._per_sequence(nest, widths, (self._plan.batch,), free=True)

    def states(self, nest: Nest, widths: Sequence[int], free: bool = False) -> list[Array | None]:
        batch, layers = self._plan.batch, self._setting.layers
        return self._per_sequence(nest, widths, (layers, batch) if layers else (batch,), free)

    def _per_sequence(
        self, nest: Nest, widths: Sequence[int], leading: Shape, free: bool
    ) -> list[Array | None]:
        """If the widths are `free`, they came from these very arrays."""
        checked: list[Array | None] = [None] * len(widths)
        for index, leaf in enumerate(nest.leaves):
            if leaf is not None:
                array, shape = nest.array(index), (*leading, widths[index])
                if array.shape != (shape[-1:] if array.ndim == 1 else shape):
                    layers = f"layers*directions={leading[0]}, " if len(leading) == 2 else ""
                    width = "width" if free else f"width={shape[-1]}"
                    described = f"({layers}batch={leading[-1]}, {width})"
                    raise _mismatch(nest.name_of(index), array.shape, shape, described)
                checked[index] = self._rows(nest, index, array)
        return checked

    def _rows(self, nest: Nest, index: int, array: Array) -> Array:
        dtype, own = self._setting.dtype, nest.dtype(index)
        if (
            not self._setting.casts
            and own is not None
            and own.itemsize != dtype.itemsize
            and own.kind == "f"
            and not is_weak(array)
        ):
            raise mixed_types(nest, index, "the scan", dtype)
        if type(array) is np.ndarray:
            return arrays.readable_rows(array, dtype)
        if self._setting.host is None:
            return arrays.plain_array(nest.name_of(index), array)
        return array


def _tracing_host(*rows: Any) -> Host | None:
    """Traced rows make a call JAX's, even if all its floats are NumPy's."""
    for each in rows:
        if each is not None and is_tracer(array := each.values if type(each) is Ragged else each):
            return host_of(array)
    return None


def _check_keywords(options: Options) -> None:
    if not _KEYWORDS.issuperset(options):
        unknown, known = min(options.keys() - _KEYWORDS), ", ".join(Options.__annotations__)
        raise TypeError(f"{unknown!r} is not a keyword of this call. Those are: {known}.")


_CURES = {
    FRAME: "For one stream, add an axis: frame[None].",
    TIME_MAJOR: "For one sequence use x[:, None]; for one number a step, x[..., None].",
    BATCH_MAJOR: "For one sequence use x[None]; for one number a step, x[..., None].",
    RAGGED: "For one number a step, add an axis: values[:, None].",
}


def _plan_of_inputs(inputs: Nest, axes: tuple[str, ...]) -> RowPlan:
    """The first Ragged decides the sizes, or else the first array."""
    ragged = [i for i, leaf in enumerate(inputs.leaves) if type(leaf) is Ragged]
    if ragged and axes is not FRAME:
        index, axes, shape = ragged[0], RAGGED, inputs.leaves[ragged[0]].values.shape
    else:
        index, shape = 0, inputs.array(0).shape
    if len(shape) != len(axes) + 1:
        listed = " Make a list of sequences a Ragged with Ragged.from_list." * (
            inputs.tree.type is list
        )
        raise ShapeError(
            f"{inputs.name_of(index)} has shape {tuple(shape)}, "
            f"expected ({', '.join(axes)}, width). {_CURES[axes]}{listed}"
        )
    if axes is RAGGED:
        return RowPlan.of_offsets(inputs.leaves[index].offsets, shape[0])
    if axes is TIME_MAJOR:
        return RowPlan(axes, shape[0], shape[1])
    return RowPlan(axes, 1 if axes is FRAME else shape[1], shape[0])


def _mismatch(name: str, given: Shape, shape: Shape, described: str) -> ShapeError:
    turned = sorted(given) == sorted(shape) or (
        len(given) == len(shape) == 2 and given[1] == shape[0]
    )
    hint = " Is it transposed?" if turned else ""
    return ShapeError(f"{name} has shape {tuple(given)}, expected {described}.{hint}")
