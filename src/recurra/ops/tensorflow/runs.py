"""Check a call of one or two TensorFlow cells, and then infer, run or differentiate it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import optree

from recurra import engine
from recurra.arguments import Arguments, Expected, Options
from recurra.arrays import DType, plain_array
from recurra.errors import ArgumentError, DTypeError
from recurra.nests import Layout, Nest, describe, leaf_name
from recurra.network import Model
from recurra.ops.contracts import Contract, Spec, cast, integers, is_float
from recurra.ops.tensorflow.programs import Program, Side, layout_of, together, trace_program
from recurra.ops.tensorflow.variables import Seed
from recurra.sequences import BATCH_MAJOR, FRAME, TIME_MAJOR
from recurra.sizes import BATCH, INPUT, STEPS, Size

Results: TypeAlias = tuple[Any, Any]

_LEADING = {TIME_MAJOR: (STEPS, BATCH), BATCH_MAJOR: (BATCH, STEPS), FRAME: (BATCH,)}


class Gradients(NamedTuple):
    """`variables` is a dict by name. Two directions' `initial_state` is a pair."""

    variables: Any
    inputs: Any
    initial_state: Any


_ENGINE_NAMES = dict(zip(Gradients._fields, ("params", "inputs", "state"), strict=True))


class Arrangement:
    """All that follows from the cells and the nest of the inputs, whatever the sizes."""

    def __init__(self, sides: tuple[Side, ...], tree: optree.PyTreeSpec, axes: Any) -> None:
        self._sides, self._tree, self.leading = sides, tree, _LEADING[axes]
        self.states = [layout_of(side.cell, "state_size") for side in sides]
        self.state = together(self.states)
        self.outputs = together([layout_of(side.cell, "output_size") for side in sides])
        self.input_names = [leaf_name("inputs", tree, i) for i in range(tree.num_leaves)]
        self.state_names = [
            leaf_name(side.argument, layout.tree, i)
            for side, layout in zip(sides, self.states, strict=True)
            for i in range(len(layout.widths))
        ]
        names = self.input_names
        self.widths = [INPUT] if tree.is_leaf() else [Size.named(f"{n} width") for n in names]
        shapes = {
            **{n: (*self.leading, width) for n, width in zip(names, self.widths, strict=True)},
            **{n: (BATCH, w) for n, w in zip(self.state_names, self.state.widths, strict=True)},
            "sequence_length": (BATCH,),
            "dtype": (),
        }
        self.contract = Contract(shapes, optional=("sequence_length", "dtype"))
        self.program = lru_cache(maxsize=16)(self._trace)

    def _trace(self, widths: tuple[int, ...], dtype: DType, computed_in: DType) -> Program:
        return trace_program(
            self._sides, Layout(self._tree, widths), self.state, dtype, computed_in
        )


_fixed_arrangement = lru_cache(maxsize=256)(Arrangement)


class Run:
    def __init__(
        self,
        sides: tuple[Side, ...],
        inputs: Any,
        states: tuple[Any, ...],
        axes: tuple[str, ...],
        *,
        sequence_length: npt.ArrayLike | Spec | None = None,
        dtype: npt.DTypeLike | None = None,
        reverse: bool = False,
        variables: Mapping[str, Any] | None,
        seed: Seed,
    ) -> None:
        self._axes, self._reverse, self._store, self._seed = axes, reverse, variables, seed
        self._inputs = Nest.of("inputs", inputs)
        if not self._inputs.leaves or type(self._inputs.leaves[0]) in (float, int):
            raise DTypeError("inputs holds no arrays. Convert it with numpy.asarray.")
        # Anything but a built-in cell may have changed since it was last traced.
        fixed = all(side.cell._is_fixed() for side in sides)
        arrange = _fixed_arrangement if fixed else Arrangement
        arrangement = self._arrangement = arrange(sides, self._inputs.tree, axes)

        values: dict[str, Any] = {"dtype": None if dtype is None else _float_type(dtype)}
        values.update(zip(arrangement.input_names, self._inputs.leaves, strict=True))
        if sequence_length is not None:
            values["sequence_length"] = integers("sequence_length", sequence_length)
        first = 0
        for side, state, layout in zip(sides, states, arrangement.states, strict=True):
            if state is not None:
                leaves = _leaves(side.argument, state, layout.tree)
                values.update(zip(arrangement.state_names[first:], leaves, strict=False))
            elif dtype is None:
                raise ArgumentError(f"{side.argument} is None, so dtype must be given.")
            first += len(layout.widths)
        self._checked = arrangement.contract.check(values)
        solution = self._solution = self._checked.solution

        if variables is not None and not isinstance(variables, Mapping):
            raise DTypeError(f"variables is of type {type(variables).__name__}, expected a dict.")
        widths = tuple([solution.dimension(width) for width in arrangement.widths])
        self._program: Program | None = None
        if all(type(width) is int for width in widths):
            self._program = arrangement.program(widths, solution.dtype, solution.computed_in)
            if variables:
                self._find_variables(self._program, variables)

    def _find_variables(self, program: Program, store: Mapping[str, Any]) -> None:
        self._keys = program.variables.keys_in(store)
        self._variables = program.variables.check(store, self._keys)

    def _specs(self, layout: Layout, *leading: Size) -> Any:
        return layout.tree.unflatten(self._checked.spec(*leading, w) for w in layout.widths)

    def infer(self) -> Results:
        arrangement = self._arrangement
        outputs = self._specs(arrangement.outputs, *arrangement.leading)
        return outputs, self._specs(arrangement.state, BATCH)

    def _prepare(self) -> tuple[Model, Arguments]:
        arrangement, checked, store = self._arrangement, self._checked, self._store
        inputs = self._inputs.tree.unflatten([checked.array(n) for n in arrangement.input_names])
        state = arrangement.state.tree.unflatten(map(checked.array, arrangement.state_names))
        options = Options(reverse=self._reverse, batch_first=self._axes is BATCH_MAJOR)
        if (lengths := checked.data("sequence_length")) is not None:
            options["lengths"] = np.minimum(np.maximum(lengths, 0), self._solution.sizes["steps"])
        assert self._program is not None  # Arrays have known widths.
        template, variables = self._program
        if not store:
            self._find_variables(self._program, variables.fill(store, self._seed))
        expected = Expected(self._solution.computed_in, arrangement.state)
        arguments = Arguments(inputs, state, options, expected, self._axes is FRAME)
        return template.fill(variables.arrays(self._variables)), arguments

    def _narrowed(self, nest: Any) -> Any:
        dtype, computed_in = self._solution.dtype, self._solution.computed_in
        return nest if dtype is computed_in else optree.tree_map(partial(cast, dtype=dtype), nest)

    def run(self) -> Results:
        results: Results = self._narrowed(engine.run(*self._prepare()))
        return results

    def vjp(self, wrt: frozenset[str]) -> tuple[Results, Callable[..., Gradients]]:
        names = [_ENGINE_NAMES[name] for name in wrt]
        results, pull = engine.differentiate(*self._prepare(), names)
        outputs, state = self._arrangement.outputs.tree, self._arrangement.state.tree
        keys, narrowed, widened = self._keys, self._narrowed, self._widened

        def pullback(d_outputs: Any = None, d_final: Any = None) -> Gradients:
            """None, for a whole cotangent or part of one, means that the loss does not use it."""
            found = pull(
                widened("d_outputs", d_outputs, outputs), widened("d_final", d_final, state)
            )
            by_key = found.params and {key: found.params[name] for name, key in keys.items()}
            return narrowed(Gradients(by_key, found.inputs, found.state))  # type: ignore[no-any-return]

        return self._narrowed(results), pullback

    def _widened(self, name: str, cotangent: Any, tree: optree.PyTreeSpec) -> Any:
        """The engine does not know bfloat16."""
        dtype, computed_in = self._solution.dtype, self._solution.computed_in
        leaves = _leaves(name, cotangent, tree)
        if dtype is not computed_in:
            leaves = [x if x is None else cast(plain_array(name, x), computed_in) for x in leaves]
        return tree.unflatten(leaves)

    def infer_vjp(self, wrt: frozenset[str]) -> tuple[Results, Gradients]:
        arrangement = self._arrangement
        if "variables" in wrt and self._program is None:
            raise ArgumentError("the shapes of the variables depend on the width of inputs.")
        variables = self._program and self._program.variables.specs
        if variables and self._store:
            variables = {self._keys[name]: spec for name, spec in variables.items()}
        inputs = (self._checked.spec(*arrangement.leading, width) for width in arrangement.widths)
        results = self.infer()
        found = Gradients(dict(variables or {}), self._inputs.tree.unflatten(inputs), results[1])
        return results, found._replace(**dict.fromkeys(set(Gradients._fields) - wrt))


def _float_type(dtype: npt.DTypeLike) -> Spec:
    try:
        given = np.dtype(dtype)
    except TypeError:
        given = None
    if given is None or not is_float(given):
        raise DTypeError(f"dtype is {dtype!r}, expected one of NumPy's float types.")
    return Spec((), given)


def _leaves(name: str, nest: Any, tree: optree.PyTreeSpec) -> list[Any]:
    """A tuple or list may stand for an LSTMStateTuple, and None for any part of the nest."""

    def flatten(value: Any, part: optree.PyTreeSpec) -> list[Any]:
        if value is None:
            return [None] * part.num_leaves
        if part.is_leaf() and not isinstance(value, tuple):
            return [value]
        if part.type is dict and isinstance(value, dict) and value.keys() == set(part.entries()):
            value = [value[key] for key in part.entries()]
        elif part.type is dict or not isinstance(value, tuple | list):
            value = None
        if value is None or part.is_leaf() or len(value) != part.num_children:
            raise ArgumentError(
                f"{name} is nested as {describe(optree.tree_structure(nest))}, expected "
                f"{describe(tree)}, with an array for each *."
            )
        return [
            leaf for pair in zip(value, part.children(), strict=True) for leaf in flatten(*pair)
        ]

    return flatten(nest, tree)
