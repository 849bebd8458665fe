"""The checks that turn what a user passed into an array that a kernel can read."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from recurra.errors import ArgumentError, DTypeError, ShapeError
from recurra.hosting import host_of, is_jax, is_tracer

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
_INT64 = np.dtype(np.int64)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def numeric_array(name: str, value: object) -> Array:
    """`value` as a plain NumPy array of booleans, integers or floats."""
    array = value if type(value) is np.ndarray else plain_array(name, value)
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"{name} has dtype {array.dtype}, expected real numbers.")
    return array


def any_array(name: str, value: object) -> tuple[Any, DType]:
    """An array of real numbers, NumPy's or a host's, and the type that it counts as."""
    if host := host_of(value):
        return value, host.dtype(value, lambda: name)
    array = numeric_array(name, value)
    return array, array.dtype


def is_transposed(array: Any) -> bool:
    """Whether an array is stored by columns."""
    if type(array) is np.ndarray:
        return array.ndim > 1 and array.flags.fnc
    return (host := host_of(array)) is not None and host.is_transposed(array)


def copy_of(array: Any) -> Any:
    """Of any kind of array. A host goes on differentiating it."""
    if array is None or (type(array) is not np.ndarray and is_jax(array)):
        return array
    return array.copy() if hasattr(array, "copy") else array.clone()


def plain_array(name: str, value: object) -> Array:
    """An array of any subclass that loses nothing by it, as a plain one."""
    if not isinstance(value, np.ndarray | np.generic):
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise DTypeError(
            f"{name} is of type {kind}, expected a NumPy array. Convert it with numpy.asarray."
        )
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(
            f"{name} is a masked array, whose mask would be lost. "
            "Pass its .filled(0), and mark the steps to skip with mask=."
        )
    return np.asarray(value)


def any_dtype(name: str, dtype: npt.DTypeLike) -> DType:
    try:
        return np.dtype(dtype)
    except TypeError:
        raise DTypeError(f"{name} is {dtype!r}, which is not one of NumPy's types.") from None


def float_dtype(name: str, dtype: npt.DTypeLike) -> DType:
    """The native float32 or float64 that `dtype` stands for."""
    given = None if dtype is None else any_dtype(name, dtype)
    if given is None or given.kind != "f" or given.itemsize not in (4, 8):
        raise DTypeError(
            f"{name} is {given}, but kernels compute in float32 or float64. "
            "Convert with .astype(numpy.float32)."
        )
    return FLOAT32 if given.itemsize == 4 else FLOAT64


def has_readable_rows(array: Array, dtype: DType) -> bool:
    """Whether an array is of `dtype`, with each row aligned and contiguous."""
    return array.dtype == dtype and array.strides[-1] == dtype.itemsize and array.flags.aligned


def readable_rows(array: Array, dtype: DType) -> Array:
    """An array that has readable rows; a copy only if it must be."""
    if has_readable_rows(array, dtype):
        return array
    # Padding may hold anything, so a value that overflows the cast is no cause for a warning.
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(array, dtype, order="C")


def contiguous(array: Array, dtype: DType) -> Array:
    """`array` in `dtype`, aligned and in C order; a copy only if it must be."""
    flags = array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    return np.array(array, dtype, order="C")


def whole_number(name: str, value: object, least: int = 0) -> int:
    """`value` as an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise DTypeError(f"{name} is {value!r}, expected an integer.")
    if value < least:
        raise ArgumentError(f"{name} is {value}, expected at least {least}.")
    return int(value)


def real_number(name: str, value: object) -> float:
    """`value` as a float that is not NaN."""
    if not isinstance(value, float | int | np.floating | np.integer) or value != value:
        raise DTypeError(f"{name} is {value!r}, expected a number.")
    return float(value)


def switch(name: str, value: object) -> bool:
    """`value` as a boolean; a string such as "false" must not pass for true."""
    if value is False or value is True:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise DTypeError(f"{name} is {value!r}, expected True or False, or 1 or 0.")


def integer_vector(name: str, value: npt.ArrayLike) -> Array:
    """A private int64 copy of a list or vector of integers."""
    array = plain_data(name, value)
    if isinstance(value, list) and array.dtype is _INT64 and array.ndim == 1:
        return array
    _require_integer_vector(name, array)
    if array.dtype.kind == "u" and array.max(initial=0) > np.iinfo(_INT64).max:
        raise ArgumentError(f"{name} holds {array.max()}. Did a subtraction wrap round?")
    return array.astype(_INT64)


def integers_or_tracer(name: str, value: Any) -> Any:
    """As `integer_vector`, but a tracer stays as it is, with its numbers still to be checked."""
    if not is_tracer(value):
        return integer_vector(name, value)
    _require_integer_vector(name, value)
    return value


def _require_integer_vector(name: str, array: Any) -> None:
    if array.ndim != 1:
        raise ShapeError(f"{name} has shape {array.shape}, expected a vector.")
    if getattr(array.dtype, "kind", "V") not in "iu" and array.size:
        raise DTypeError(
            f"{name} has dtype {array.dtype}, expected integers. Convert with .astype(int)."
        )


def plain_data(name: str, value: npt.ArrayLike) -> Array:
    """An array made of anything that NumPy converts, for data that needs no gradient."""
    if is_jax(value):  # To NumPy, its bfloat16 is no number.
        return np.asarray(value, any_array(name, value)[1])
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array: {error}") from None
    except TypeError:
        if isinstance(value, list | tuple) and any(map(is_tracer, value)):
            raise DTypeError(f"{name} is a list of tracers. Pass one JAX array.") from None
        raise
    return numeric_array(name, array)
