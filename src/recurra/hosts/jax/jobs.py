"""A call of a network: what is fixed while JAX traces it, and the arrays that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recurra import description
from recurra.arrays import DType, Shape
from recurra.backends.cpu.routines import request_formals
from recurra.backends.cpu.target import Target
from recurra.backends.cpu.xla_entries import RowBounds
from recurra.backends.interface import Formal
from recurra.backends.interpreter import Interpreter
from recurra.network import Network, Setting
from recurra.sharing import lazy

Arrays: TypeAlias = Sequence[Any]  # None stands for one that is left out.
# For each of a job's arrays, whether its gradient is wanted. Empty if none is.
Flags: TypeAlias = tuple[bool, ...]


class Selection(NamedTuple):
    """Which rows are taken, and which reset. Flags are booleans, or bytes that may be wrong."""

    lengths: Any = None
    offsets: Any = None
    mask: Any = None
    resets: Any = None


@dataclass(frozen=True)
class Job:
    """Its arrays are the inputs, static values, state and reset state, and then the weights.

    Each of them, and of the selection's, has `depth` more axes in front, one for each vmap that
    could not be folded into the batch. A size of one there stands for all the samples.
    """

    text: str  # The network, as `description` writes it.
    rows: RowBounds
    target: Target | None  # None for the interpreter.
    threads: int
    depth: int = 0

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={self.rows.sizes[name]}" for name in self.rows.axes)
        return f"Job({sizes})"

    @property
    def network(self) -> Network:
        return _read(self.text)[0]

    @lazy
    def setting(self) -> Setting:
        return _read(self.text)[1]._replace(axes=self.rows.axes)

    @property
    def dtype(self) -> DType:
        return self.setting.dtype

    @lazy
    def formals(self) -> list[Formal]:
        return self.network.formals(self.setting) + self.network.weight_formals

    @lazy
    def given(self) -> list[Formal]:
        return [each for each in self.formals if not each.use.is_made]

    @lazy
    def results(self) -> list[Formal]:
        return [each for each in self.formals if each.use.is_made]

    @property
    def selection(self) -> Selection:
        """Its formals."""
        formals = [formal for _, formal, _ in request_formals(self.rows.axes)]
        return Selection(*formals[: len(Selection._fields)])

    @property
    def first_weight(self) -> int:
        return len(self.given) - len(self.network.weight_formals)

    def with_rows(self, **changes: Any) -> Job:
        return replace(self, rows=self.rows._replace(**changes))

    def samples(self, arrays: Arrays) -> Shape:
        """The axes that the results have in front."""
        return np.broadcast_shapes(*(x.shape[: self.depth] for x in arrays if x is not None))


def batch_axis(formal: Formal) -> int | None:
    return formal.shape.index("batch") if "batch" in formal.shape else None


@lru_cache(maxsize=256)
def _read(text: str) -> tuple[Network, Setting]:
    return description.read(text, Interpreter())
