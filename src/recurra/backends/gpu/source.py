"""A thin layer over the text of a Triton kernel. Only names and numbers of ours go into it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple


class Parameters(NamedTuple):
    """What each kernel of some scans is given. All are 64-bit integers, addresses included."""

    shared: Sequence[str]
    own: Sequence[str]  # Each of the scans has these. A program's third index says which it serves.
    sides: int

    @property
    def names(self) -> list[str]:
        return [
            *self.shared,
            *(f"{name}_{side}" for side in range(self.sides) for name in self.own),
        ]


class Section:
    """A place in the text where lines can still be added."""

    def __init__(self, depth: int) -> None:
        self.depth, self.lines = depth, list[str | Section]()

    def __iter__(self) -> Iterator[str]:
        for line in self.lines:
            yield from line if isinstance(line, Section) else ["    " * self.depth + line]


class Source:
    """A CUDA graph fixes the arguments of its kernels, so those read theirs `from_table`."""

    def __init__(self, name: str, parameters: Parameters, from_table: bool = False) -> None:
        self.name, self._parameters, self._from_table = name, parameters, from_table
        self.signature = ["table", "offset"] if from_table else parameters.names
        self._whole = self._current = Section(1)
        self._count, self._known = 0, dict[str, str]()
        for each in self.signature:  # Triton's interpreter takes small numbers for 32-bit ones.
            self.line(f"{each} = tl.cast({each}, tl.int64)")
        self.line("side = tl.program_id(2).to(tl.int64)")
        self.top = self.section()

    def __str__(self) -> str:
        return "\n".join([f"def {self.name}({', '.join(self.signature)}):", *self._whole, ""])

    def line(self, text: str) -> None:
        self._current.lines.append(text)

    def let(self, expression: str) -> str:
        self._count += 1
        name = f"v{self._count}"
        self.line(f"{name} = {expression}")
        return name

    def constant(self, expression: str) -> str:
        """Of arguments and other constants. It is computed once, at the top."""
        if expression not in self._known:
            with self.at(self.top):
                self._known[expression] = self.let(expression)
        return self._known[expression]

    def section(self, indent: int = 0) -> Section:
        self._current.lines.append(section := Section(self._current.depth + indent))
        return section

    @contextmanager
    def at(self, section: Section) -> Iterator[None]:
        outer, self._current = self._current, section
        yield
        self._current = outer

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        with self.at(self.section(indent=1)):
            yield

    def argument(self, name: str) -> str:
        shared, own, sides = self._parameters
        if self._from_table:
            index = self._parameters.names.index(name if name in shared else f"{name}_0")
            return self.constant(
                f"tl.load({self._entry(index)} + side * {len(own) * (name in own)})"
            )
        if name in shared:
            return name
        chosen = f"{name}_0"
        for side in range(1, sides):
            chosen = self.constant(f"tl.where(side == {side}, {name}_{side}, {chosen})")
        return chosen

    def pointer(self, name: str, element: str) -> str:
        return self.constant(f"{self.argument(name)}.to(tl.pointer_type({element}))")

    def _entry(self, index: int) -> str:
        """The table has the number of steps that have been replayed, and then the arguments."""
        return f"table.to(tl.pointer_type(tl.int64)) + {index + 1}"

    def fill_table(self) -> None:
        with self.block("if (tl.program_id(0) == 0) & (side == 0)"):
            for index, name in enumerate(["0", *self.signature], -1):
                self.line(f"tl.store({self._entry(index)}, {name})")

    def replayed_step(self) -> str:
        return f"(tl.load({self._entry(-1)}) + offset).to(tl.int32)"
