"""What NumPy's own functions and array methods do when a cell calls them on traced values."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from recurra import language
from recurra.compiler import stand_in, values
from recurra.compiler.primitives import ELEMENTWISE
from recurra.compiler.values import Value, elementwise, logical
from recurra.errors import TraceError, blame


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *arguments, **options: getattr(x, name)(*arguments, **options)


def _power(x: Any, exponent: Any) -> Any:
    return x**exponent if isinstance(x, Value) else elementwise("power", x, exponent)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return language.clip(x, min if a_min is None else a_min, max if a_max is None else a_max)


def _split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Any]:
    if isinstance(indices_or_sections, int | np.integer):
        return language.split(x, indices_or_sections, axis)
    return language.cut(x, indices_or_sections, axis)


def _astype(x: Value, dtype: Any) -> Any:
    """A cell computes in one float type, and its comparisons already give 0 or 1."""
    kind = np.dtype(dtype).kind
    if kind not in "bf":
        raise TraceError(blame(f"casts to {np.dtype(dtype)}, but a cell has only floats."))
    return x != 0 if kind == "b" else x


def register() -> None:
    functions = stand_in.NUMPY_FUNCTIONS
    for kind, primitive in ELEMENTWISE.items():
        functions[primitive.meaning] = partial(elementwise, kind)
    for name in ("sum", "mean", "max", "min", "reshape", "swapaxes", "ravel"):
        functions[getattr(np, name)] = _method(name)
    for name in ("shape", "ndim", "size"):
        functions[getattr(np, name)] = operator.attrgetter(name)
    functions |= {
        np.amax: _method("max"),
        np.amin: _method("min"),
        np.transpose: lambda x, axes=(): x.transpose(axes or ()) if x.ndim > 1 else x,
        np.greater: lambda x, y: elementwise("less", y, x),
        np.greater_equal: lambda x, y: elementwise("less_equal", y, x),
        np.logical_and: partial(logical, "minimum"),
        np.logical_or: partial(logical, "maximum"),
        np.logical_xor: partial(logical, "not_equal"),
        np.logical_not: operator.invert,
        np.power: _power,
        np.square: lambda x: x * x,
        np.reciprocal: lambda x: 1 / x,
        np.clip: _clip,
        np.matmul: values.matmul,
        np.dot: values.matmul,
        np.concatenate: lambda parts, axis=0: language.concatenate(parts, axis),
        np.hstack: language.concatenate,
        np.split: _split,
        np.zeros_like: lambda x: language.where(0, x, 0),
        np.ones_like: lambda x: language.where(0, x, 1),
    }
    stand_in.NUMPY_METHODS.update(
        astype=_astype,
        clip=_clip,
        copy=language.identity,
        dot=values.matmul,
        flatten=lambda x: x.ravel() if x.ndim != 1 else x,
    )
