"""The names that TensorFlow would give to the variables of some cells, found while tracing them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from recurra.arrays import Shape, whole_number
from recurra.compiler.values import Weight
from recurra.errors import ArgumentError, DTypeError, ShapeError, TraceError, blame
from recurra.templates import TemplateTrace

# Called as initializer(shape, dtype=dtype), which suits numpy.zeros and TensorFlow's own.
Initializer: TypeAlias = Callable[..., Any]


class Variable(NamedTuple):
    weight: Weight
    initializer: Initializer | None


class Scopes:
    """A cell keeps the scope of its first use, so every later use shares its variables."""

    def __init__(self, trace: TemplateTrace) -> None:
        self._trace = trace
        self.variables: dict[str, Variable] = {}
        # Each cell is held, so that its id stays its own.
        self._homes: dict[int, tuple[object, str]] = {}

    def home(self, cell: object, parent: str, name: str) -> str:
        """A name that is taken gets a number after it. An empty name opens no scope."""
        if id(cell) not in self._homes:
            taken = {home for _, home in self._homes.values()} if name else set()
            names = (join(parent, f"{name}_{n}" if n else name) for n in count())
            self._homes[id(cell)] = (cell, next(each for each in names if each not in taken))
        return self._homes[id(cell)][1]

    def variable(self, name: str, shape: Shape, initializer: Initializer | None) -> Weight:
        if name not in self.variables:
            self.variables[name] = Variable(self._trace.declare(name, shape), initializer)
        weight = self.variables[name].weight
        if weight.shape != shape:
            raise ShapeError(
                f"the variable {name!r} is used with the shapes {weight.shape} and {shape}. A cell "
                "that is used twice shares its variables: make a new one for each layer."
            )
        return weight


# While cells are being traced: their scopes, and the one that is open.
current: ContextVar[tuple[Scopes, str] | None] = ContextVar("recurra.scope", default=None)


@contextmanager
def enter(scopes: Scopes, scope: str) -> Iterator[None]:
    token = current.set((scopes, scope))
    try:
        yield
    finally:
        current.reset(token)


def opened() -> tuple[Scopes, str]:
    if (found := current.get()) is None:
        raise TraceError(
            blame("needs a cell's scope. Call a cell as cell(...), not cell.call(...).")
        )
    return found


def get_variable(name: str, shape: Iterable[int], initializer: Initializer | None = None) -> Weight:
    """In a cell's `call`, the variable of this name in that cell's scope.

    `initializer(shape, dtype=dtype)` fills it if `variables` is empty; by default Glorot's uniform.
    """
    scopes, scope = opened()
    if not check_name("name", name):
        raise ArgumentError(blame("calls get_variable with an empty name."))
    if not isinstance(shape, Iterable):
        raise DTypeError(blame(f"gives a variable the shape {shape!r}, expected a tuple."))
    sizes = tuple(whole_number(f"a size of the variable {name!r}", size) for size in shape)
    return scopes.variable(join(scope, name), sizes, check_initializer("initializer", initializer))


def join(*names: str) -> str:
    return "/".join(filter(None, names))


def check_name(name: str, value: object) -> str:
    """A scope or a name; empty for None."""
    if value is not None and not isinstance(value, str):
        raise DTypeError(f"{name} is {value!r}, expected a string.")
    return value or ""


def check_initializer(name: str, value: Initializer | None) -> Initializer | None:
    if value is not None and not callable(value):
        raise DTypeError(f"{name} is {value!r}, expected a function like numpy.zeros.")
    return value
