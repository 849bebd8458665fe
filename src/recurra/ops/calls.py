"""Hand an operator's checked arrays and its cell to the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from recurra.arguments import Arguments, Expected, Options
from recurra.arrays import DType, Shape
from recurra.backends import selection
from recurra.compiler.trace import Signature
from recurra.contracts import Checked, Contract, cast, cast_all, dtype_of, is_float, native
from recurra.equations import Values
from recurra.hosted_pullback import HostedPullback
from recurra.hosting import host_of
from recurra.layouts import WeightLayout, Weights
from recurra.nests import LEAF, NO_ROWS, Layout, flat_layout
from recurra.network import Setting, stacked
from recurra.ops.operators import Either
from recurra.pullback import Pullback
from recurra.ragged import Ragged, check_offsets
from recurra.runner import Attempt, Results, Runner
from recurra.sequences import BATCH_MAJOR, EVERY_ROW, FRAME, RAGGED, Axes, Request, check_lengths
from recurra.sharing import Recent, lazy
from recurra.sizes import HIDDEN, Size, Sizes
from recurra.templates import Template, TemplateTrace

Result = TypeVar("Result")

_RECENT = 256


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
    axes: Axes
    outputs: Callable[[Values, Any], Any] = hidden_only
    rows: str | None = None  # The argument with the lengths, or if the axes are ragged the offsets.
    stacked: bool = False  # Whether weights and states have an axis for the direction.

    @lazy
    def shortcuts(self) -> Shortcuts:
        return Shortcuts(self)


class Shortcuts:
    """The runners of the calls that have passed their checks.

    They are found by all that a contract asks and a runner would let pass: the float type, which
    arguments are there, the rank of the states and the shapes of the weights. These runners decline
    a host's arrays.
    """

    def __init__(self, recurrence: Recurrence) -> None:
        weights, states = recurrence.layout.arrays, recurrence.states
        self._pick = itemgetter(recurrence.inputs, *states, *weights)
        self._traits = ["dtype", *["ndim"] * len(states), *["shape"] * len(weights)]
        self._given, self._no_reset = slice(1 + len(states)), (None,) * len(states)
        self._known: Recent[object, tuple[Runner, Template]] = Recent(_RECENT)

    def _key(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        return (selection.chosen.get(), *map(getattr, arrays, self._traits, arrays))

    def keep(self, values: Mapping[str, Any], runner: Runner, template: Template) -> None:
        self._known.keep(self._key(self._pick(values)), (runner, template))

    def find(self, values: Mapping[str, Any], request: Request) -> Attempt | None:
        arrays = self._pick(values)
        try:
            runner, template = self._known[self._key(arrays)]
        except (KeyError, TypeError):  # What is not an array may have no hash.
            return None
        given = arrays[self._given] + self._no_reset
        return runner, request, given, template.unchecked_weights(values), None


def weight_shapes(layout: WeightLayout) -> dict[str, Sizes]:
    """The shapes of a layout whose h is not projected, for a contract."""
    return {
        name: tuple(Size.of(size).replaced("output", HIDDEN) for size in stored.shape)
        for name, stored in layout.arrays.items()
    }


class Call:
    """Arguments, by the names of a recurrence's contract. Lengths and offsets are `integers`."""

    def __init__(
        self, recurrence: Recurrence, values: dict[str, Any], reverse: bool = False
    ) -> None:
        self._recurrence, self._values, self._reverse = recurrence, values, reverse

    @lazy
    def checked(self) -> Checked:
        recurrence, name = self._recurrence, self._recurrence.rows or ""
        rows, ragged = self._values.get(name), recurrence.axes is RAGGED
        if type(rows) is np.ndarray and ragged:
            check_offsets(rows, None, name)
        checked = recurrence.contract.check(self._values)
        sizes = checked.solution.sizes
        if type(rows) is np.ndarray and ragged:
            check_offsets(rows, sizes.get("rows"), name, recurrence.inputs)
        elif type(rows) is np.ndarray and "steps" in sizes:
            check_lengths(name, rows, sizes["steps"])
        return checked

    def _unchecked(self) -> Attempt | None:
        recurrence, values, request = self._recurrence, self._values, EVERY_ROW
        if recurrence.axes is RAGGED:
            request = Request(self._reverse, None, None, None, values[recurrence.rows or ""])
        elif recurrence.rows:
            request = Request(self._reverse, None, None, values[recurrence.rows])
        if recurrence.axes is BATCH_MAJOR:
            values = values | {name: _turned(values[name]) for name in recurrence.states}
        return recurrence.shortcuts.find(values, request)

    def _converted(self) -> Attempt:
        recurrence, checked, axes = self._recurrence, self.checked, self._recurrence.axes
        inputs, solution = checked.array(recurrence.inputs), checked.solution
        params = {
            name: checked.array(name) for name in recurrence.layout.arrays if name in checked.values
        }
        template, expected = template_of(
            recurrence,
            tuple([(name, tuple(map(int, array.shape))) for name, array in params.items()]),
            int(inputs.shape[-1]),
            solution.sizes["hidden"],
            solution.computed_in,
        )
        states = tuple(map(checked.array, recurrence.states))
        states = tuple(map(_turned, states)) if axes is BATCH_MAJOR else states
        options = Options(reverse=self._reverse, batch_first=axes is BATCH_MAJOR)
        rows, host = checked.data(recurrence.rows or ""), checked.host
        if axes is RAGGED and host_of(rows):
            # A Ragged needs numbers for its offsets. These are the host's to check when it has any.
            setting = Setting(selection.current(), expected.dtype, axes, None, True, host)
            runner, weights = template.prepare(params, setting)
            request = Request(self._reverse, None, rows.shape[0] - 1, None, rows)
            return runner, request, [inputs, *states, *[None] * len(states)], weights, None
        if axes is RAGGED:
            inputs = Ragged(inputs, rows)
        else:
            options["lengths"] = rows
        expected = expected._replace(host=host)
        arguments = Arguments(inputs, states, options, expected, axes is FRAME)
        runner, weights = template.prepare(params, arguments.setting)
        if solution.dtype is solution.computed_in and template.allows_shortcut(runner.setting):
            recurrence.shortcuts.keep(self._values, runner, template)
        return runner, arguments.plan.request, arguments.given, weights, None

    def run(self) -> Results:
        """The outputs and the final states, whose direction always comes before their batch."""
        if (attempt := self._unchecked()) and (results := Runner.run(*attempt)):
            return results
        found: Any = Runner.run(*self._converted())
        outputs, final = cast_all(found, self.checked.solution.dtype)
        return outputs, final

    def gradients(self, cotangent: str, make: Callable[..., Result], *names: str) -> Either[Result]:
        """`make` of the gradients of the named arguments; None for one that was left out.

        They have the cotangent's float type, if it has one.
        """
        recurrence, values = self._recurrence, self._values

        def pull(attempt: Attempt, seed: Any, way: Callable[..., Any]) -> list[Any] | None:
            results = Runner.vjp(*attempt, lasting=False)
            if not (found := results and way(results[1], [seed, *[None] * len(recurrence.states)])):
                return None
            by_name = found.params
            by_name[recurrence.inputs] = found.inputs
            by_name.update(zip(recurrence.states, found.state, strict=True))
            return [None if values[name] is None else by_name[name] for name in names]

        def float_type() -> DType:
            own = dtype_of(cotangent, self.checked.values[cotangent])
            return native(own) if is_float(own) else self.checked.solution.dtype

        def run() -> Result:
            seed, attempt = values[cotangent], self._unchecked()
            if attempt and seed is not None and (found := pull(attempt, seed, Pullback.attempt)):
                return make(*found)
            way = HostedPullback.of_checked if self.checked.host else Pullback.of_leaves
            found = pull(self._converted(), self.checked.array(cotangent), way)
            assert found is not None
            return make(*[x if x is None else cast(x, float_type()) for x in found])

        def infer() -> Result:
            checked, shapes = self.checked, recurrence.contract.shapes
            specs = {
                name: checked.spec(*shapes[name], dtype=float_type()) for name in checked.values
            }
            return make(*map(specs.get, names))

        return Either(infer=infer, run=run)


def _turned(state: Any) -> Any:
    """From batch first to direction first."""
    is_array = type(state) is np.ndarray or (state is not None and host_of(state))
    return state.swapaxes(0, 1) if is_array and state.ndim == 3 else state


@lru_cache(maxsize=_RECENT)
def template_of(
    recurrence: Recurrence,
    shapes: tuple[tuple[str, Shape], ...],
    width: int,
    hidden: int,
    dtype: DType,
) -> tuple[Template, Expected]:
    trace, count = TemplateTrace(dtype), len(recurrence.states)
    params = {name: trace.declare(name, shape) for name, shape in shapes}
    state = flat_layout([hidden] * count)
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
