"""A model's inputs and outputs as it declares them, and the check of a call's arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper
from onnxruntime import OrtValue

from recurra.errors import ArgumentError, DTypeError, ShapeError


class NodeArg(NamedTuple):
    """As ONNX Runtime's: the type is such as "tensor(float)", and a size is a number or a name."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, value: ValueInfoProto) -> NodeArg:
        tensor = value.type.tensor_type
        shape = [
            x.dim_value if x.HasField("dim_value") else x.dim_param or None
            for x in tensor.shape.dim
        ]
        return cls(
            value.name, f"tensor({TensorProto.DataType.Name(tensor.elem_type).lower()})", shape
        )


def checked(
    feed: Mapping[str, Any], inputs: Sequence[ValueInfoProto], optional: Sequence[str]
) -> dict[str, Any]:
    """With lists and ONNX Runtime's own values as arrays. The `optional` ones are not checked."""
    if not isinstance(feed, Mapping):
        raise DTypeError(f"input_feed is a {type(feed).__name__}, expected arrays by name.")
    names = [each.name for each in inputs]
    for name in feed.keys() - {*names, *optional}:
        raise ArgumentError(f"input_feed has {name!r}, but the model's inputs are {names}.")
    if missing := [name for name in names if name not in feed]:
        raise ArgumentError(f"input_feed lacks {missing}.")
    return {**feed, **{each.name: _array(each, feed[each.name]) for each in inputs}}


def _array(declared: ValueInfoProto, value: Any) -> Any:
    name, tensor = f"input_feed[{declared.name!r}]", declared.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    value = value.numpy() if isinstance(value, OrtValue) else value
    if not isinstance(value, np.ndarray | list):
        raise DTypeError(f"{name} is of type {type(value).__name__}, expected a NumPy array.")
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(f"{name} is a masked array, whose mask would be lost.")
    try:
        array = np.asarray(value, dtype if isinstance(value, list) else None)
    except (TypeError, ValueError) as error:
        raise DTypeError(f"{name} is a list, but not of {dtype} in even rows: {error}") from None
    if tensor.elem_type != TensorProto.STRING:
        if array.dtype.newbyteorder("=") != dtype:
            raise DTypeError(
                f"{name} is {array.dtype.name}, but the model takes {dtype}. "
                f"Convert it with .astype(numpy.{dtype})."
            )
        array = array.astype(dtype, copy=False)
    shape = NodeArg.of(declared).shape
    fixed = [size if isinstance(size, int) and size >= 0 else None for size in shape]
    pairs = zip(fixed, array.shape, strict=False)
    # ONNX Runtime lets any shape pass for a scalar.
    if shape and (len(shape) != array.ndim or any(size not in (None, own) for size, own in pairs)):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ShapeError(f"{name} has shape {array.shape}, but the model takes ({expected}).")
    return array
