"""The interpreter's array functions in JAX: for any platform and any kind of derivative."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from recurra.arrays import DType, Shape
from recurra.compiler import graph
from recurra.compiler.primitives import ELEMENTWISE, Library, derivative, evaluate
from recurra.compiler.views import View
from recurra.errors import DTypeError

HALVES = (np.dtype(jnp.float16), np.dtype(jnp.bfloat16))
# Derivatives are linear in their cotangent by way of these, so JAX must be able to transpose them.
_LINEAR = ("add", "subtract", "multiply", "divide", "negative", "where")
# The other primitives have NumPy's names.
_RENAMED: dict[str, Callable[..., Any]] = {
    "erf": lax.erf,
    "sigmoid": lax.logistic,
    "where": lambda test, x, y: jnp.where(test != 0, x, y),
    "straight_through": lambda value, surrogate: value,
}


class JaxLibrary(Library):
    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise DTypeError(
                f"the floats of this call are {dtype}, which JAX would round to float32. Convert "
                "them with .astype(numpy.float32), or set jax_enable_x64."
            )

    def as_kernels(self) -> AbstractContextManager[Any]:
        return jax.numpy_rank_promotion("allow")  # type: ignore[no-any-return]

    def elementwise(self, kind: str, *operands: Any) -> Any:
        if kind in _LINEAR:
            return _meaning(kind, self.dtype, *operands)
        return _differentiable(kind, self.dtype)(*jnp.broadcast_arrays(*operands))

    def convert(self, array: Any) -> Any:
        if isinstance(array, jax.Array) and array.dtype == self.dtype and not array.weak_type:
            return array
        with np.errstate(over="ignore", invalid="ignore"):  # Padding may hold anything.
            return jnp.asarray(array, self.dtype)

    def contiguous(self, array: Any) -> Any:
        return self.convert(array)

    def full(self, shape: Shape, value: float) -> Any:
        return jnp.full(shape, value, self.dtype)

    def broadcast(self, array: Any, shape: Shape) -> Any:
        return jnp.broadcast_to(array, shape)

    def concatenate(self, parts: Sequence[Any], axis: int) -> Any:
        return jnp.concatenate(parts, axis)

    def read(self, view: View, array: Any) -> Any:
        """By slices and a transpose where those can express it, since a gather is slow."""
        if 0 in view.shape:
            return self.full(view.shape, 0)
        moving = [axis for axis, size in enumerate(view.shape) if size > 1]
        moving.sort(key=lambda axis: -abs(view.strides[axis]))
        sizes, strides = ([each[axis] for axis in moving] for each in (view.shape, view.strides))
        backwards = [i for i, stride in enumerate(strides) if stride < 0]
        first = view.offset + sum((sizes[i] - 1) * strides[i] for i in backwards)
        window = _window(array.reshape(-1)[first:], sizes, [*map(abs, strides)])
        return jnp.flip(window, backwards).transpose(np.argsort(moving)).reshape(view.shape)


def _window(flat: Any, sizes: Sequence[int], strides: Sequence[int]) -> Any:
    """Along the last axis, from its start. The strides fall."""
    if not sizes:
        return flat[..., 0]
    (size, *rest), (stride, *inner) = sizes, strides
    reach = 1 + sum((count - 1) * apart for count, apart in zip(rest, inner, strict=True))
    if reach > stride:  # The runs interleave.
        return flat[..., np.tensordot(strides, np.indices(sizes), 1)]
    short = max(0, size * stride - flat.shape[-1])
    whole = jnp.pad(flat[..., : size * stride], [*[(0, 0)] * (flat.ndim - 1), (0, short)])
    return _window(whole.reshape(*flat.shape[:-1], size, stride), rest, inner)


def _meaning(kind: str, dtype: DType, *operands: Any) -> Any:
    return (_RENAMED.get(kind) or getattr(jnp, kind))(*operands).astype(dtype)


@cache
def _differentiable(kind: str, dtype: DType) -> Callable[..., Any]:
    """With the compiler's derivative and not JAX's, so that ties and kinks are as in a kernel.

    The Jacobian is diagonal, so the rule for a cotangent serves for a tangent too.
    """
    count = ELEMENTWISE[kind].arity
    *operands, seed, result = (graph.leaf("input", i, ()) for i in range(count + 2))
    node = graph.apply(kind, *operands)
    shares = [
        None if share is None else graph.Step((share,), ()).substitute({node: result}).outputs[0]
        for share in derivative(node, seed)
    ]
    function: Any = jax.custom_jvp(partial(_meaning, kind, dtype))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        value, library = function(*primals), JaxLibrary(dtype)
        terms = [
            evaluate(
                library, graph.topological([share]), {"input": [*primals, tangent, value]}, {}
            )[share]
            for share, tangent in zip(shares, tangents, strict=True)
            if share is not None and not isinstance(tangent, SymbolicZero)
        ]
        return value, reduce(add, terms) if terms else jnp.zeros_like(value)

    function.defjvp(rule, symbolic_zeros=True)
    return function  # type: ignore[no-any-return]
