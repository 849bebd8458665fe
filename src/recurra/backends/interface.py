"""What the engine asks of a back end."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from recurra.arrays import Array, DType
from recurra.compiler.program import Program
from recurra.sequences import RowPlan

Repeater: TypeAlias = Callable[..., tuple[Array, ...] | None]


class Launch(Protocol):
    """A program with its weights and a row plan."""

    def __call__(self, arguments: Sequence[Array | None]) -> None:
        """Run on checked arguments.

        They have the program's dtype and widths, the plan's inner layout, and contiguous, aligned
        rows. One of shape [width] stands for the same row everywhere.
        """

    def repeater(
        self, given: Sequence[Array], others: Sequence[Array | None], results: Sequence[Array]
    ) -> Repeater | None:
        """A quicker way to make a call again, if there is one.

        The three lists were that call's arguments, the first and last in the user's layout. The
        repeater takes arrays like `given` and returns new `results`; for anything else, None.
        """


Bound: TypeAlias = Callable[[RowPlan], Launch]


class Executable(Protocol):
    def new_saved(self, plan: RowPlan) -> Any:
        """Room for what a forward program leaves to its backward program."""

    def launch(self, weights: Sequence[Array], plan: RowPlan, saved: Any) -> Launch:
        """A run that reads the weights as they are when it is called."""

    def freeze(self, weights: Sequence[Array]) -> Bound:
        """Runs for any plan, with all compiled now. The weights must never change."""

    def explain(self, plan: RowPlan) -> str: ...


class Backend(Protocol):
    @property
    def optimises(self) -> bool:
        """Whether it takes simplified programs, or runs them as they were traced."""

    def compile(self, program: Program, dtype: DType) -> Executable: ...
