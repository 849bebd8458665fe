"""What the engine asks of a back end."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from recurra.arrays import Array, DType
from recurra.compiler.program import Program
from recurra.sequences import RowPlan

# Runs a program on (plan, arguments, saved values). The arrays have been checked: they have the
# program's dtype and widths, the plan's inner layout, and contiguous, aligned rows. One of shape
# [width] stands for the same row everywhere.
Bound: TypeAlias = Callable[[RowPlan, Sequence[Array | None], Any], None]


class Executable(Protocol):
    def new_saved(self, plan: RowPlan) -> object:
        """Room for what a forward program leaves to its backward program."""

    def borrow(self, weights: Sequence[Array]) -> Bound:
        """The program with these weights, read anew on each run."""

    def own(self, weights: Sequence[Array]) -> Bound:
        """The program with a private copy of the weights as they are now."""


class Backend(Protocol):
    @property
    def optimises(self) -> bool:
        """Whether it takes simplified programs, or runs them as they were traced."""

    def variant(self, rows: int | None) -> Any:
        """Which of its few forms of a program suits so many rows; None means any number."""

    def compile(self, program: Program, dtype: DType, variant: Any) -> Executable: ...

    def explain(self, program: Program, dtype: DType, variant: Any, plan: RowPlan) -> str: ...
