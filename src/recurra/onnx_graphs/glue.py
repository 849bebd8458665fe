"""The nodes that exporters put around recurrent ones, in NumPy.

They only move numbers or work out sizes. Most give views, so the transposes between two layers of a
stack cost nothing, where a visit to ONNX Runtime would cost more than a small layer does.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import itemgetter, methodcaller
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from onnx import TensorProto, TypeProto, helper, numpy_helper

from recurra.arrays import Array
from recurra.onnx_graphs import parts
from recurra.onnx_graphs.graph import Graph, Node
from recurra.onnx_graphs.parts import INTEGERS

Function: TypeAlias = Callable[..., Any]
Sizes: TypeAlias = Sequence[int]

_NUMBERS = (*INTEGERS, TensorProto.FLOAT, TensorProto.DOUBLE)
_ALL = slice(None)


def _transpose(perm: Sizes | None = None) -> Function:
    return methodcaller("transpose", perm and tuple(perm))


def _squeeze(axes: Sizes = ()) -> Function:
    return methodcaller("squeeze", tuple(set(axes)) or None)


def _unsqueeze(axes: Sizes | int) -> Function:
    axes = [axes] if isinstance(axes, int) else axes
    if min(axes, default=-1) < 0:
        return partial(np.expand_dims, axis=tuple(axes))
    return itemgetter((*[None if axis in axes else _ALL for axis in range(max(axes) + 1)], ...))


def _reshape(shape: Sizes, allowzero: int = 0) -> Function:
    if allowzero or 0 not in shape:
        return methodcaller("reshape", shape)
    return lambda x: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def _slice(starts: Sizes, ends: Sizes, axes: Sizes = (), steps: Sizes = ()) -> Function:
    slices = map(slice, starts, ends, steps or [1] * len(starts))
    cuts = dict(zip(axes or range(len(starts)), slices, strict=True))

    def index(rank: int) -> tuple[slice, ...]:
        return tuple([cuts.get(axis) or cuts.get(axis - rank, _ALL) for axis in range(rank)])

    if min(cuts, default=-1) < 0:
        return lambda x: x[index(x.ndim)]
    return itemgetter(index(max(cuts) + 1))


def _expand(shape: Sizes) -> Function:
    def expanded(x: Array) -> Array:
        # Kernels could not read a view whose rows are one number.
        result = np.empty(np.broadcast_shapes(x.shape, shape) if x.ndim else shape, x.dtype)
        result[...] = x
        return result

    return expanded


def _split(split: Sizes, axis: int = 0) -> Function:
    def pieces(x: Array) -> list[Array]:
        if sum(split) != x.shape[axis]:
            raise ValueError(f"{split} does not add up to {x.shape[axis]}")
        return np.split(x, list(accumulate(split[:-1])), axis)

    return pieces


def _shape(start: int = 0, end: int | None = None) -> Function:
    return lambda x: np.array(x.shape[start:end], np.int64)


def _constant_of_shape(value: TensorProto | None = None) -> Function:
    number = np.float32(0) if value is None else numpy_helper.to_array(value).ravel()[0]
    return lambda shape: np.full(shape.tolist(), number)


def _concat(axis: int) -> Function:
    return lambda *arrays: np.concatenate(arrays, axis)


def _gather(axis: int = 0) -> Function:
    return lambda x, indices: np.asarray(x.take(indices, axis))


def _cast(to: int, saturate: int = 1) -> Function:
    """Only 8-bit floats saturate."""
    return methodcaller("astype", helper.tensor_dtype_to_np_dtype(to))


class _Rule(NamedTuple):
    prepare: Callable[..., Function]  # From the attributes and the operands, by name.
    operands: tuple[str, ...] = ()  # The inputs after the first. Older versions had attributes.
    # Whether its result has memory of its own, or else is a view of all or of a part of its input.
    memory: Literal["own", "all", "part"] = "all"
    types: tuple[int, ...] = _NUMBERS  # Of its first input.


_RULES = {
    "Identity": _Rule(lambda: methodcaller("view")),
    "Transpose": _Rule(_transpose),
    "Squeeze": _Rule(_squeeze, ("axes",)),
    "Unsqueeze": _Rule(_unsqueeze, ("axes",)),
    "Reshape": _Rule(_reshape, ("shape",)),
    "Slice": _Rule(_slice, ("starts", "ends", "axes", "steps"), "part"),
    "Split": _Rule(_split, ("split",), "part"),
    "Expand": _Rule(_expand, ("shape",), memory="own"),
    "Concat": _Rule(_concat, memory="own"),
    "Gather": _Rule(_gather, memory="own"),
    "Shape": _Rule(_shape, memory="own"),
    "ConstantOfShape": _Rule(_constant_of_shape, memory="own"),
    "Cast": _Rule(_cast, memory="own", types=INTEGERS),
    "Mul": _Rule(lambda: lambda x, y: np.asarray(x * y), memory="own", types=INTEGERS),
}


class Glue(NamedTuple):
    """`function` takes the values named by `inputs`. A Split's gives a list."""

    function: Function
    inputs: tuple[str, ...]


def is_glue(node: Node, graph: Graph, types: Mapping[str, TypeProto]) -> bool:
    if (rule := _RULES.get(node.operator)) is None or not node.inputs:
        return False
    if types.get(node.inputs[0], TypeProto()).tensor_type.elem_type not in rule.types:
        return False
    if not node.attributes.keys() <= inspect.signature(rule.prepare).parameters.keys():
        return False
    match node.operator, node.inputs:
        case "Cast", _:
            return node.attributes.get("to") in _NUMBERS
        case "Split", [_, *sizes]:
            return any(sizes) and len(node.outputs) > 1
        case "Slice", [_, starts, ends, _, steps] if steps:
            return _is_as_in_python(graph, starts, ends, steps)
    return True


def _is_as_in_python(graph: Graph, *names: str) -> bool:
    """A slice that steps backwards is clamped otherwise, unless it runs from the very end."""
    if not graph.constant.issuperset(names):
        return False
    starts, ends, steps = map(parts.constants(graph, names).__getitem__, names)
    return bool(((steps > 0) | ((starts == -1) & (ends < 0))).all())


def memory(node: Node) -> str:
    return _RULES[node.operator].memory


def bound(node: Node, graph: Graph) -> Glue:
    rule, attributes = _RULES[node.operator], node.attributes
    operands = {key: x for key, x in zip(rule.operands, node.inputs[1:], strict=False) if x}
    fixed = parts.constants(graph, filter(graph.constant.__contains__, operands.values()))
    attributes |= {key: fixed[x].tolist() for key, x in operands.items() if x in fixed}
    varying = {key: name for key, name in operands.items() if name not in fixed}
    if not varying:
        return Glue(rule.prepare(**attributes), node.inputs[: 1 if rule.operands else None])

    def function(x: Array, *values: Array) -> Any:
        given = {key: each.tolist() for key, each in zip(varying, values, strict=True)}
        return rule.prepare(**attributes, **given)(x)

    return Glue(function, (node.inputs[0], *varying.values()))


def chained(nodes: Sequence[Node], graph: Graph) -> Callable[[dict[str, Array]], dict[str, Array]]:
    """A function from the values that some nodes read to all of their values."""
    links = [(bound(node, graph), node.outputs) for node in nodes]
    fixed = parts.constants(graph, {x for glue, _ in links for x in glue.inputs} & graph.constant)

    def run(given: dict[str, Array]) -> dict[str, Array]:
        values = fixed | given
        for (function, inputs), outputs in links:
            made = function(*map(values.__getitem__, inputs))
            values.update(zip(outputs, made if len(outputs) > 1 else [made], strict=True))
        return values

    return run
