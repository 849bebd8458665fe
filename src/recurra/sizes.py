"""Sizes that are known by name, such as `input + hidden`, in which shapes are declared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Size:
    """A sum of whole multiples of named sizes, and a constant."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0

    @classmethod
    def named(cls, name: str) -> Size:
        return cls(((name, 1),))

    @classmethod
    def of(cls, size: Size | int) -> Size:
        return size if isinstance(size, Size) else cls((), size)

    def __add__(self, other: Size | int) -> Size:
        other, terms = Size.of(other), Counter(dict(self.terms))
        terms.update(dict(other.terms))
        return Size(tuple(terms.items()), self.constant + other.constant)

    def __rmul__(self, factor: int) -> Size:
        return Size(tuple((name, factor * n) for name, n in self.terms), factor * self.constant)

    def replaced(self, old: str, new: Size) -> Size:
        terms = (n * (new if name == old else Size.named(name)) for name, n in self.terms)
        return sum(terms, Size.of(self.constant))

    def substitute(self, values: Mapping[str, int]) -> tuple[list[tuple[str, int]], int]:
        """The terms that have no value, and the sum of all the rest."""
        unknown, known = [], self.constant
        for name, n in self.terms:
            if name in values:
                known += n * values[name]
            else:
                unknown.append((name, n))
        return unknown, known

    def __str__(self) -> str:
        parts = [name if n == 1 else f"{n}*{name}" for name, n in self.terms]
        return "+".join([*parts, str(self.constant)] if self.constant or not parts else parts)


Sizes: TypeAlias = tuple[Size | int, ...]

STEPS, BATCH, INPUT, HIDDEN = map(Size.named, ("steps", "batch", "input", "hidden"))
# The width of h, which differs from the hidden size only where an LSTM projects it.
OUTPUT = Size.named("output")


def evaluate(shape: Sizes, values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(
        size
        if isinstance(size, int)
        else size.constant + sum(n * values[name] for name, n in size.terms)
        for size in shape
    )
