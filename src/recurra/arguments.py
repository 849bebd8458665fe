"""Check the arguments of a call, and bring them into the form that back ends take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt

from recurra import arrays
from recurra.arrays import Array, DType, Shape
from recurra.compiler.trace import Signature
from recurra.errors import ArgumentError, ShapeError
from recurra.nests import Layout, Nest
from recurra.ragged import Ragged, check_offsets
from recurra.sequences import RowPlan


class Options(TypedDict, total=False):
    """The keywords of `scan`, `vjp`, `explain` and layers; docs/sequences.md gives their meaning."""

    lengths: npt.ArrayLike | None
    mask: npt.ArrayLike | Ragged | None
    resets: npt.ArrayLike | Ragged | None
    reset_state: Any
    static: Any
    steps: int | None
    reverse: bool
    batch_first: bool


class Expected(NamedTuple):
    """What a layer knows of its arguments before it sees them."""

    dtype: DType  # Arrays are cast to it.
    state: Layout
    layers: int | None = None  # The size of a stacked state's first axis.


class Arguments:
    """One call's arrays, as given (the nests) and as back ends take them (`arrays`)."""

    def __init__(
        self,
        inputs: Any,
        state: Any,
        options: Options,
        *,
        params: Nest | None = None,
        expected: Expected | None = None,
        single: bool = False,
    ) -> None:
        if not options.keys() <= Options.__optional_keys__:
            unknown = min(options.keys() - Options.__optional_keys__)
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"{unknown!r} is not a keyword of this call. Those are: {known}.")
        self.expected = expected
        self.inputs = Nest.of("frame" if single else "inputs", inputs)
        self.static = Nest.of("static", options.get("static")).of_arrays()
        if expected is None:
            self.state = Nest.of("state", state).of_arrays()
        else:
            self.state = Nest.like("state", state, expected.state.tree).of_arrays()
        reset = options.get("reset_state")
        self.reset = Nest.like("reset_state", reset, self.state.tree).of_arrays()

        plan = self.plan = self._plan(options, single)
        self.inputs = self.inputs.of_steps(plan)
        nests = (self.inputs, self.static, self.state, self.reset, *([params] if params else []))
        self.dtype = common_dtype(nests) if expected is None else expected.dtype
        state_widths = widths_of(self.state) if expected is None else expected.state.widths
        self.signature = Signature(
            Layout(self.inputs.tree, widths_of(self.inputs)),
            Layout(self.state.tree, state_widths),
            Layout(self.static.tree, widths_of(self.static)),
        )
        self.state_shape = (
            (plan.batch,)
            if expected is None or expected.layers is None
            else (expected.layers, plan.batch)
        )
        self.arrays = [
            *self.per_step(self.inputs, self.signature.inputs.widths),
            *self.per_sequence(self.static, self.signature.static.widths, (plan.batch,)),
            *self.per_sequence(self.state, state_widths, self.state_shape),
            *self.per_sequence(self.reset, state_widths, self.state_shape),
        ]

    def _plan(self, options: Options, single: bool) -> RowPlan:
        plan = RowPlan(
            steps=1,
            batch=1,
            reverse=arrays.switch("reverse", options.get("reverse", False)),
            batch_first=arrays.switch("batch_first", options.get("batch_first", False)),
            single=single,
        )
        steps = options.get("steps")
        steps = None if steps is None else arrays.whole_number("steps", steps)
        if self.inputs.leaves:
            _size_from_inputs(plan, self.inputs)
            if steps is not None and steps != plan.steps:
                raise ShapeError(f"steps is {steps}, but the inputs have {plan.steps} steps.")
        elif steps is None and not single:
            raise ArgumentError("there are no inputs, so steps= must say how many steps to run.")
        else:
            plan.steps, plan.batch = (
                1 if steps is None else steps,
                self._batch_without_inputs(plan, options),
            )
        if (lengths := options.get("lengths")) is not None:
            plan.set_lengths(lengths)
        if (mask := options.get("mask")) is not None:
            plan.mask = plan.flags("mask", mask)
        if (resets := options.get("resets")) is not None:
            plan.resets = plan.flags("resets", resets)
        return plan

    def _batch_without_inputs(self, plan: RowPlan, options: Options) -> int:
        for array in (*self.state.leaves, *self.static.leaves, *self.reset.leaves):
            if array is not None and array.ndim > 1:
                return int(array.shape[-2])
        axis = 0 if plan.batch_first else -1
        for name in ("lengths", "mask", "resets"):
            value: Any = options.get(name)
            if value is not None and (shape := arrays.plain_data(name, value).shape):
                return int(shape[axis])
        return 1

    def _rows(self, nest: Nest, index: int) -> Array:
        array = nest.leaves[index]
        if array.dtype != self.dtype and self.expected is None and array.dtype.kind == "f":
            arrays.shared_dtype(
                [("the scan", np.empty(0, self.dtype)), (nest.name_of(index), array)]
            )
        return arrays.readable_rows(array, self.dtype)

    def per_step(self, nest: Nest, widths: Sequence[int]) -> list[Array | None]:
        plan, checked = self.plan, list[Array | None]()
        for index, (array, width) in enumerate(zip(nest.leaves, widths, strict=True)):
            if array is not None and array.shape != (*plan.shape, width):
                raise _mismatch(nest, index, (*plan.shape, width), plan.describe(f"width={width}"))
            checked.append(None if array is None else plan.inward(self._rows(nest, index)))
        return checked

    def per_sequence(self, nest: Nest, widths: Sequence[int], leading: Shape) -> list[Array | None]:
        checked: list[Array | None] = []
        for index, (array, width) in enumerate(zip(nest.leaves, widths, strict=True)):
            if array is not None and array.shape not in ((*leading, width), (width,)):
                layers = f"layers*directions={leading[0]}, " if len(leading) == 2 else ""
                known = self.expected is not None or nest is not self.state
                sizes = (
                    f"batch={leading[-1]}, width={width}"
                    if known
                    else f"batch={leading[-1]}, width"
                )
                raise _mismatch(nest, index, (*leading, width), f"({layers}{sizes})")
            checked.append(None if array is None else self._rows(nest, index))
        return checked


def _size_from_inputs(plan: RowPlan, inputs: Nest) -> None:
    ragged = [i for i, leaf in enumerate(inputs.leaves) if isinstance(leaf, Ragged)]
    if ragged and not plan.single:
        first = inputs.leaves[ragged[0]]
        plan.offsets = first.offsets.copy()
        check_offsets(plan.offsets, len(first.values))
        plan.lengths = plan.offsets[1:] - plan.offsets[:-1]
        plan.steps, plan.batch = int(plan.lengths.max(initial=0)), len(first)
        if first.values.ndim != 2:
            raise ShapeError(
                f"{inputs.name_of(ragged[0])} has values of shape {first.values.shape}, expected "
                "(total, width). For one number a step, add an axis: values[:, None]."
            )
        return
    shape = inputs.array(0).shape
    if plan.single and len(shape) != 2:
        raise ShapeError(
            f"{inputs.name_of(0)} has shape {shape}, expected (batch, width). "
            "For one stream, add an axis: frame[None]."
        )
    if not plan.single and len(shape) != 3:
        axes, cure = (
            ("batch, steps", "x[None]") if plan.batch_first else ("steps, batch", "x[:, None]")
        )
        raise ShapeError(
            f"{inputs.name_of(0)} has shape {shape}, expected ({axes}, width). For one sequence use "
            f"{cure}; for one number a step, x[..., None]; for a list, recurra.Ragged.from_list."
        )
    plan.steps, plan.batch = (
        (1, shape[0]) if plan.single else shape[1::-1] if plan.batch_first else shape[:2]
    )


def widths_of(nest: Nest) -> tuple[int, ...]:
    for index, array in enumerate(nest.leaves):
        if array.ndim == 0:
            raise ShapeError(f"{nest.name_of(index)} is a scalar, expected an array with a width.")
    return tuple([array.shape[-1] for array in nest.leaves])


def common_dtype(nests: Iterable[Nest]) -> DType:
    def floats() -> Iterable[tuple[Nest, int, Array]]:
        for nest in nests:
            for index, leaf in enumerate(nest.leaves):
                if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
                    yield nest, index, leaf

    dtypes = {array.dtype for *_, array in floats()}
    if dtypes in ({arrays.FLOAT32}, {arrays.FLOAT64}):
        return arrays.float_dtype("", dtypes.pop())
    return arrays.shared_dtype((nest.name_of(index), array) for nest, index, array in floats())


def _mismatch(nest: Nest, index: int, shape: Shape, described: str) -> ShapeError:
    given = nest.leaves[index].shape
    turned = len(given) > 1 and (
        sorted(given) == sorted(shape) or (len(given) == 2 and given[1] == shape[0])
    )
    hint = " Is it transposed?" if turned else ""
    return ShapeError(f"{nest.name_of(index)} has shape {given}, expected {described}.{hint}")
