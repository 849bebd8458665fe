"""What a TensorFlow cell is, and the cell that stacks others."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from recurra.arrays import switch, whole_number
from recurra.errors import ArgumentError, DTypeError
from recurra.language import concatenate, split
from recurra.ops.tensorflow import scopes
from recurra.ops.tensorflow.programs import layout_of
from recurra.ops.tensorflow.runs import Run
from recurra.ops.tensorflow.variables import Seed
from recurra.sequences import FRAME
from recurra.sharing import lazy


class RNNCell(ABC):
    """A cell has `state_size` and `output_size`, each a width or a nest of widths, and `call`.

    Its variables lie in a scope called `name`: by default its class's name in snake case.
    """

    state_size: Any
    output_size: Any
    name: str | None = None

    @abstractmethod
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        """`(output, new state)` for one row, in Recurra's cell language.

        It gets its weights from `get_variable`, and may call other cells as `cell(inputs, state)`.
        """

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

    def zero_state(self, batch_size: int, dtype: npt.DTypeLike) -> Any:
        tree, widths = layout_of(self, "state_size")
        batch = whole_number("batch_size", batch_size)
        return tree.unflatten(np.zeros((batch, width), dtype) for width in widths)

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


@lru_cache(maxsize=256)
def _snake_case(name: str) -> str:
    words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return "private" * words.startswith("_") + words


def require_cell(name: str, cell: object) -> RNNCell:
    if not isinstance(cell, RNNCell):
        raise DTypeError(
            f"{name} is of type {type(cell).__name__}, expected a recurra.ops.tensorflow.RNNCell."
        )
    return cell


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
