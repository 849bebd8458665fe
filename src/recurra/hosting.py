"""Which framework an array belongs to, if it is not NumPy's. None is imported until then."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, wraps
from importlib import import_module
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np

from recurra.errors import ArgumentError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# For the full name of an array type, the module with its `host_of(array)`.
_MODULES = {"torch.Tensor": "recurra.hosts.torch.host"}
_JAX_MODULE = "recurra.hosts.jax.host"
_JAX_CLASSES = frozenset(["Array", "ArrayImpl", "PRNGKeyArray", "Tracer"])


class Host(Hashable, Protocol):
    """A framework on one device. It runs networks on its own arrays, and differentiates them."""

    def dtype(self, array: Any, name: Callable[[], str]) -> np.dtype[Any]:
        """The type that an array counts as. Half precision counts as float32."""

    def traits(self, arrays: Iterable[Any]) -> Hashable | None:
        """All that checks read of some arrays, its own or NumPy's, and of the Nones among them.

        It keeps none of them alive. None if any is something else, or is traced or transformed.
        """

    def is_transposed(self, array: Any) -> bool: ...

    def numbers(self, array: Any) -> list[Any] | None:
        """What an array holds, as nested lists. None while it is traced or transformed."""

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        """Its numbers, with no gradient. Half precision becomes float32."""

    def cast(self, array: Any, type_name: str) -> Any: ...

    def spell_cast(self, type_name: str) -> str:
        """How a user would write `cast`, for messages."""

    def trainable(self, array: np.ndarray[Any, Any], type_name: str) -> Any:
        """A new variable, as its optimisers take one."""

    # These three are as NumPy's, so that `host or numpy` serves either kind of array.
    def concatenate(self, arrays: list[Any]) -> Any: ...

    def where(self, test: Any, number: float, array: Any) -> Any: ...

    def ascontiguousarray(self, array: Any) -> Any: ...

    def library(self, dtype: np.dtype[Any]) -> Any:
        """A `Library` of its array functions."""

    def routine(self, network: Any, setting: Any) -> Callable[..., tuple[Any, ...]]:
        """As a back end's. It casts its arrays, and checks the request's."""

    def foresee(self, setting: Any, request: Any, given: Sequence[Any]) -> tuple[str, Any]:
        """For `explain`: what to say first, and the extent that the kernels are chosen for."""

    def pull(
        self,
        function: Callable[[list[Any]], Sequence[Any]],
        values: Sequence[Any],
        wanted: Sequence[bool],
        seeds: Sequence[Any],
    ) -> list[Any]:
        """The gradients of the wanted values, from cotangents of some of a function's results."""


@cache
def _jax_names(kind: type) -> frozenset[str]:
    """Those of a type's ancestors in JAX, whose modules change from one release to the next."""
    parents = (x for x in kind.__mro__ if x.__module__.partition(".")[0] in ("jax", "jaxlib"))
    return frozenset(parent.__name__ for parent in parents) & _JAX_CLASSES


def is_jax(value: object) -> bool:
    """Whether it is one of JAX's arrays, which never change, or a tracer."""
    return bool(_jax_names(type(value)))  # type: ignore[arg-type]


def is_tracer(value: object) -> bool:
    """Whether it is JAX's stand-in for an array, with a shape and a type but no numbers."""
    return "Tracer" in _jax_names(type(value))  # type: ignore[arg-type]


def is_weak(array: object) -> bool:
    """Whether it is what JAX makes of a Python number, which takes the type of those beside it."""
    return bool(getattr(array, "weak_type", False))


@cache
def _finder(kind: type) -> Callable[[Any], Host] | None:
    if _jax_names(kind):
        return import_module(_JAX_MODULE).host_of  # type: ignore[no-any-return]
    for parent in kind.__mro__:
        if module := _MODULES.get(f"{parent.__module__}.{parent.__name__}"):
            return import_module(module).host_of  # type: ignore[no-any-return]
    return None


def host_of(value: object) -> Host | None:
    find = _finder(type(value))  # type: ignore[arg-type]
    return find(value) if find else None


def shared_host(values: Iterable[Any], name_of: Callable[[int], str]) -> Host | None:
    """That of all the values that have one."""
    first: tuple[int, Host] | None = None
    for index, value in enumerate(values):
        if type(value) is not np.ndarray and (host := host_of(value)):
            first = first or (index, host)
            if host != first[1]:
                raise ArgumentError(
                    f"{name_of(index)} is {host}, but {name_of(first[0])} is {first[1]}. Move it."
                )
    return first[1] if first else None


def uncompiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`torch.compiler.disable`, which would take seconds to import. torch.compile would otherwise
    trace our own tracing, and turn its NumPy into PyTorch."""

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        torch = sys.modules.get("torch")
        # torch.compile skips a frame in which it sees no tensor, but goes on to trace its callees.
        if torch is not None and (
            torch.compiler.is_dynamo_compiling()
            or torch._C._dynamo.eval_frame.get_eval_frame_callback()
        ):
            return torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-any-return]
        return function(*args, **kwargs)

    return call
