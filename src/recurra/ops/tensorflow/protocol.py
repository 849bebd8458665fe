"""What a TensorFlow cell is."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.arrays import whole_number
from recurra.errors import ArgumentError, DTypeError
from recurra.hosting import uncompiled
from recurra.ops.tensorflow import scopes
from recurra.ops.tensorflow.programs import layout_of
from recurra.ops.tensorflow.runs import Run
from recurra.ops.tensorflow.variables import FloatType, Seed, float_type
from recurra.sequences import FRAME
from recurra.sharing import lazy


class RNNCell(ABC):
    """A cell has `state_size` and `output_size`, each a width or a nest of widths, and `call`.

    Its variables lie in a scope called `name`: by default its class's name in snake case.
    """

    state_size: Any
    output_size: Any
    name: str | None = None

    def __init_subclass__(cls) -> None:
        if cls.__call__ is not RNNCell.__call__:
            raise DTypeError(
                f"{cls.__name__} overrides __call__. Define call(inputs, state) instead."
            )

    @abstractmethod
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        """`(output, new state)` for one row, in Recurra's cell language.

        It gets its weights from `get_variable`, and may call other cells as `cell(inputs, state)`.
        """

    @uncompiled
    def __call__(
        self,
        inputs: Any,
        state: Any,
        scope: str | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        seed: Seed = None,
    ) -> tuple[Any, Any]:
        """One step of `[batch, width]` arrays, or of the rows of a cell that calls this one.

        `scope` takes the place of the cell's name.
        """
        scope = scopes.check_name("scope", scope)
        if (outer := scopes.current.get()) is None:
            return Run(
                (self,), scope, inputs, (state,), FRAME, variables=variables, seed=seed
            ).run()
        if variables is not None or seed is not None:
            raise ArgumentError("a cell that another calls takes no variables or seed of its own.")
        known, parent = outer
        with scopes.enter(known, known.home(self, parent, scope or self._scope_name())):
            return self.call(inputs, state)

    @uncompiled
    def zero_state(self, batch_size: int, dtype: FloatType) -> Any:
        """NumPy's zeros, which go with any kind of inputs."""
        tree, widths = layout_of(self, "state_size")
        batch = whole_number("batch_size", batch_size)
        return tree.unflatten(np.zeros((batch, width), float_type(dtype)) for width in widths)

    def _scope_name(self) -> str:
        if self.name is None:
            return _snake_case(type(self).__name__)
        return scopes.check_name("a cell's name", self.name)

    @lazy
    def _is_fixed(self) -> bool:
        """Whether it would trace the same way again."""
        return False

    def _layers(self) -> list[tuple[str, RNNCell]]:
        """If it only feeds each of some cells to the next: those, each with its parent scope."""
        return []


def _snake_case(name: str) -> str:
    words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return "private" * words.startswith("_") + words


def require_cell(name: str, cell: object) -> RNNCell:
    if not isinstance(cell, RNNCell):
        raise DTypeError(
            f"{name} is of type {type(cell).__name__}, expected a recurra.ops.tensorflow.RNNCell."
        )
    return cell
