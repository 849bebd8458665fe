"""What makes a function an operator: it reads its arguments, and then either infers or runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache, update_wrapper
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from recurra.hosting import uncompiled

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)


class Tensor(Protocol):
    """An array of NumPy's or a host's, or a Spec."""

    @property
    def shape(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> Any: ...


class Pending(Protocol[Result]):
    """A call whose attributes have been read. Both methods refuse the same arguments."""

    def infer(self) -> Result:
        """What `run` would return, with a Spec for each array."""

    def run(self) -> Result: ...


class Either(Generic[Result]):
    """A pending call, made of its two functions."""

    def __init__(self, *, infer: Callable[[], Result], run: Callable[[], Result]) -> None:
        self.infer, self.run = infer, run


def remembered(read: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Spares reading the same attributes on every call, as long as they have a hash."""
    cached = lru_cache(maxsize=256, typed=True)(read)

    def recall(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return cached(*args, **kwargs)  # type: ignore[arg-type]
        except TypeError:
            pass
        return read(*args, **kwargs)

    return recall


class Operator(Generic[Parameters, Result]):
    """Decorates the one function that reads a call's arguments."""

    __name__: str

    def __init__(self, read: Callable[Parameters, Pending[Result]]) -> None:
        self.read = read
        update_wrapper(self, read)
        self.__signature__ = inspect.signature(read).replace(
            return_annotation=inspect.Signature.empty
        )

    @uncompiled
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self.read(*args, **kwargs).run()

    @uncompiled
    def infer(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Check a call and return its results as Specs. Any array may be given as a Spec."""
        return self.read(*args, **kwargs).infer()

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<operator {self.__module__}.{self.__name__}>"
