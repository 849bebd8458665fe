"""The functions of the cell language.

Each works on traced rows and weights, and also on plain arrays or tensors along their last axis, so
a cell can be called directly to debug it. Most are compositions of a few primitives, and so need no
derivative or kernel of their own.
"""

import builtins
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from recurra.compiler import values
from recurra.compiler.values import Axes, Row, elementwise
from recurra.errors import ShapeError, blame


def exp(x: Any) -> Any:
    """e to the power x."""
    return elementwise("exp", x)


def expm1(x: Any) -> Any:
    """exp(x) - 1, accurate near zero."""
    return elementwise("expm1", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return elementwise("log", x)


def log1p(x: Any) -> Any:
    """log(1 + x), accurate near zero."""
    return elementwise("log1p", x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return elementwise("sqrt", x)


def erf(x: Any) -> Any:
    """The error function."""
    return elementwise("erf", x)


def minimum(x: Any, y: Any) -> Any:
    """The smaller of x and y in each position; NaN if either is."""
    return elementwise("minimum", x, y)


def maximum(x: Any, y: Any) -> Any:
    """The larger of x and y in each position; NaN if either is."""
    return elementwise("maximum", x, y)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` where the condition is not zero, else `otherwise`. Comparisons give 0 or 1."""
    return elementwise("where", condition, chosen, otherwise)


def clip(x: Any, low: Any = None, high: Any = None) -> Any:
    """x, limited to the bounds that are not None. At a bound the gradient still goes to x."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def straight_through(value: Any, surrogate: Any) -> Any:
    """`value`, with the gradient flowing back to `surrogate` in its place."""
    return elementwise("straight_through", value, surrogate)


def stop_gradient(x: Any) -> Any:
    """x, with no gradient flowing back through it."""
    return straight_through(x, 0)


def identity(x: Any) -> Any:
    """x itself, for a cell that should have no activation."""
    return x


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return elementwise("sigmoid", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return elementwise("tanh", x)


def relu(x: Any) -> Any:
    """x where it is positive, else 0."""
    return where(x <= 0, 0, x)


def leaky_relu(x: Any, slope: float = 0.01) -> Any:
    """x where it is positive, else slope * x."""
    return where(x > 0, x, slope * x)


def elu(x: Any, alpha: float = 1.0) -> Any:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    # The clip keeps the unused side finite, and so the gradient.
    return where(x > 0, x, alpha * expm1(clip(x, high=0)))


def softplus(x: Any) -> Any:
    """log(1 + exp(x)), without overflow."""
    return maximum(x, 0) + log1p(exp(-abs(x)))


def log_sigmoid(x: Any) -> Any:
    """log(sigmoid(x)), without underflow."""
    return -softplus(-x)


def softsign(x: Any) -> Any:
    """x / (1 + |x|)."""
    return x / (1 + abs(x))


def silu(x: Any) -> Any:
    """x * sigmoid(x), also called swish."""
    return x * sigmoid(x)


def gelu(x: Any) -> Any:
    """x times the standard normal distribution function at x."""
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def hard_sigmoid(x: Any, slope: float = 1 / 6, offset: float = 0.5) -> Any:
    """slope * x + offset, limited to [0, 1]. ONNX and Keras 2 use a slope of 0.2."""
    return saturate(slope * x + offset, 0, 1)


def hard_tanh(x: Any) -> Any:
    """x, limited to [-1, 1]."""
    return saturate(x, -1, 1)


def saturate(x: Any, low: float, high: float) -> Any:
    """As `clip`, but with no gradient at a bound, like PyTorch's hard activations."""
    return where(x <= low, low, where(x >= high, high, x))


def sum(x: Any, axis: Axes = -1, keepdims: bool = True) -> Any:
    """The sum of a row, with width one. For a weight, the sum along `axis`."""
    return x.sum(axis, keepdims=keepdims)


def mean(x: Any, axis: Axes = -1, keepdims: bool = True) -> Any:
    """The mean of a row, with width one."""
    return x.mean(axis, keepdims=keepdims)


def max(x: Any, axis: Axes = -1, keepdims: bool = True) -> Any:
    """The largest element of a row, with width one. Ties share the gradient."""
    largest = x.amax if hasattr(type(x), "amax") else x.max  # A tensor's max also gives indices.
    return largest(axis, keepdims=keepdims)


def softmax(x: Any, axis: int = -1) -> Any:
    """exp(x), scaled so that each row sums to one."""
    powers = exp(x - stop_gradient(max(x, axis)))
    return powers / sum(powers, axis)


def log_softmax(x: Any, axis: int = -1) -> Any:
    """log(softmax(x)), without underflow."""
    shifted = x - stop_gradient(max(x, axis))
    return shifted - log(sum(exp(shifted), axis))


def layer_norm(x: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Any:
    """A row with mean 0 and variance 1, then times `scale` and plus `bias` if they are given."""
    centred = x - mean(x)
    x = centred * (1 / sqrt(mean(centred * centred) + epsilon))
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def concatenate(parts: Sequence[Any], axis: int = -1) -> Any:
    """Rows joined end to end, or weights joined along `axis`."""
    return values.concatenate(list(parts), axis)


def split(x: Any, parts: int | Sequence[int], axis: int = -1) -> list[Any]:
    """Cut x into `parts` equal pieces, or into pieces of the listed widths."""
    width = _width(x, axis)
    if isinstance(parts, int | np.integer):
        if parts < 1 or width % parts:
            raise ShapeError(blame(f"splits width {width} into {parts} equal parts."))
        parts = [width // parts] * parts
    if builtins.sum(parts) != width or min(parts, default=0) < 0:
        raise ShapeError(
            blame(f"splits width {width} into widths {list(parts)}, which must add up to it.")
        )
    return cut(x, list(accumulate(parts[:-1])), axis)


def _width(x: Any, axis: int) -> int:
    if isinstance(x, Row):
        values.require_row_axis(axis)
    return int(x.shape[axis])


def cut(x: Any, points: Sequence[int], axis: int) -> list[Any]:
    """Cut x at some indices, as numpy.split does."""
    spans = pairwise([0, *points, _width(x, axis)])
    after = [slice(None)] * (x.ndim - 1 - axis % x.ndim)
    return [x[..., slice(*span), *after] for span in spans]
