"""Hand an operator's checked arrays and its cell to the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import optree

from recurra import engine
from recurra.arguments import Arguments, Expected, Options
from recurra.arrays import Array, DType, Shape
from recurra.compiler.trace import Signature
from recurra.equations import Values
from recurra.layouts import WeightLayout, Weights
from recurra.nests import LEAF, NO_ROWS, Layout
from recurra.network import Model, stacked
from recurra.ops.contracts import Checked, Contract, cast
from recurra.ops.operators import Either
from recurra.ragged import Ragged
from recurra.sizes import Size, Sizes
from recurra.templates import Template, TemplateTrace

Result = TypeVar("Result")


def hidden_only(values: Values, previous: Any) -> Any:
    return values["h"]


@dataclass(frozen=True, eq=False)
class Recurrence:
    """An operator with its attributes fixed.

    `equations` has a function of `recurra.equations` for each direction. `inputs` and `states` name
    arguments: h, and for an LSTM c. `outputs` picks from a step's values and the h before it.
    """

    contract: Contract
    layout: WeightLayout
    equations: tuple[Callable[..., Values], ...]
    inputs: str
    states: tuple[str, ...]
    outputs: Callable[[Values, Any], Any] = hidden_only
    offsets: str | None = None  # The argument that cuts the inputs' rows into sequences.
    single: bool = False  # Whether the inputs are one frame.
    stacked: bool = False  # Whether weights and states have a first axis for the direction.


def weight_shapes(layout: WeightLayout) -> dict[str, Sizes]:
    """The shapes of a layout whose h is not projected, for a contract."""
    return {
        name: tuple(Size.of(size).renamed("output", "hidden") for size in stored.shape)
        for name, stored in layout.arrays.items()
    }


class Call:
    """Arguments, by the names of a recurrence's contract."""

    def __init__(self, recurrence: Recurrence, values: Mapping[str, Any]) -> None:
        self._recurrence = recurrence
        self.checked: Checked = recurrence.contract.check(values)
        self.options = Options()
        self.states_batch_first = False

    def _per_step(self, name: str) -> Array | Ragged:
        array: Array = self.checked.array(name)
        offsets = self._recurrence.offsets
        return array if offsets is None else Ragged(array, self.checked.data(offsets))

    def _prepare(self) -> tuple[Model, Arguments]:
        recurrence, checked = self._recurrence, self.checked
        inputs, solution = self._per_step(recurrence.inputs), checked.solution
        params = {
            name: checked.array(name) for name in recurrence.layout.arrays if name in checked.values
        }
        template, expected = _template(
            recurrence,
            tuple([(name, array.shape) for name, array in params.items()]),
            checked.values[recurrence.inputs].shape[-1],
            solution.sizes["hidden"],
            solution.computed_in,
        )
        states = [checked.array(name) for name in recurrence.states]
        if self.states_batch_first:
            states = [each if each is None else each.swapaxes(0, 1) for each in states]
        arguments = Arguments(inputs, tuple(states), self.options, expected, recurrence.single)
        return template.fill(params), arguments

    def run(self) -> tuple[Any, tuple[Array, ...]]:
        """The outputs and the final states."""
        results, solution = engine.run(*self._prepare()), self.checked.solution
        if self._recurrence.offsets or solution.dtype is not solution.computed_in:
            results = optree.tree_map(partial(_result, solution.dtype), results)  # type: ignore[arg-type, assignment]
        return results

    def gradients(
        self, cotangent: str, make: Callable[..., Result], *names: str, dtype: DType | None = None
    ) -> Either[Result]:
        """`make` of the gradients of the named arguments; None for one that was left out."""
        recurrence, checked = self._recurrence, self.checked
        dtype = checked.solution.dtype if dtype is None else dtype

        def of_given(gradient: Callable[[str], Any]) -> Result:
            return make(*[gradient(name) if name in checked.values else None for name in names])

        def run() -> Result:
            d_outputs = self._per_step(cotangent)
            found = engine.differentiate(*self._prepare(), None)[1](d_outputs)
            by_name = found.params | {recurrence.inputs: found.inputs}
            by_name.update(zip(recurrence.states, found.state, strict=True))
            return of_given(lambda name: _result(dtype, by_name[name]))

        shapes = recurrence.contract.shapes
        return Either(
            infer=lambda: of_given(lambda name: checked.spec(*shapes[name], dtype=dtype)), run=run
        )


def _result(dtype: DType, value: Array | Ragged) -> Array:
    array = value.values if isinstance(value, Ragged) else value
    return array if array.dtype is dtype else cast(array, dtype)


@lru_cache(maxsize=256)
def _template(
    recurrence: Recurrence,
    shapes: tuple[tuple[str, Shape], ...],
    width: int,
    hidden: int,
    dtype: DType,
) -> tuple[Template, Expected]:
    trace, count = TemplateTrace(dtype), len(recurrence.states)
    params = {name: trace.declare(name, shape) for name, shape in shapes}
    state = Layout(optree.treespec_tuple([LEAF] * count), (hidden,) * count)
    signature = Signature(Layout(LEAF, (width,)), state, NO_ROWS)
    sizes = {"input": width, "hidden": hidden, "output": hidden}

    def cell(side: int, params: dict[str, Any], x: Any, state: tuple[Any, ...]) -> tuple[Any, Any]:
        own = {name: each[side] for name, each in params.items()} if recurrence.stacked else params
        values = recurrence.equations[side](Weights(recurrence.layout, own, sizes), x, *state)
        return recurrence.outputs(values, state[0]), tuple(values[name] for name in "hc"[:count])

    sides = range(len(recurrence.equations))
    cells = [trace.cell(partial(cell, side), params, signature) for side in sides]
    template = trace.template((stacked([cells]),), signature, cells[0].outputs)
    return template, Expected(dtype, state, len(cells) if recurrence.stacked else None)
