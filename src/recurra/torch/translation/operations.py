"""ATen's operations in the cell language. Their in-place forms share these entries.

PyTorch has already broken up what it can, so `linear`, `chunk`, `dropout` and `lstm_cell` never
arrive here. Views need no entry.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from recurra import language
from recurra.compiler.values import logical
from recurra.language import clip, exp, expm1, log, sigmoid, sqrt, tanh, where
from recurra.torch.translation.elements import Elements, Sheet, Untranslatable


def _times(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        raise Untranslatable("with rounding, which a compiled cell lacks.")
    return x / y


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return where(
        _times(x, beta) > threshold, x, _times(language.softplus(_times(x, beta)), 1 / beta)
    )


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return _times(where(x > 0, x, language.elu(_times(x, input_scale), alpha)), scale)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return language.gelu(x)
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _logit(x: Any, eps: float | None = None) -> Any:
    x = x if eps is None else clip(x, eps, 1 - eps)
    return log(x / (1 - x))


def _sign(x: Any) -> Any:
    return (x > 0) - (x < 0)


def _round(x: Any) -> Any:
    """To the even neighbour in a tie. From `unit` on, every float is whole."""
    size, unit = abs(x), 2.0 ** np.finfo(x.dtype).nmant
    return language.stop_gradient(where(size < unit, (size + unit - unit) * _sign(x), x))


def _floor(x: Any) -> Any:
    return _round(x) - (_round(x) > x)


def _finite(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    largest = float(np.finfo(x.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return where(x != x, nan or 0, where(x == math.inf, high, where(x == -math.inf, low, x)))


# These take a value for each tensor, and each gives one of the same width.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(language, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "erf")},
    **{name: getattr(language, name) for name in ("sigmoid", "tanh", "relu", "silu", "where")},
    **{name: getattr(operator, name) for name in ("mul", "neg", "abs", "pow")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{f"{kind}_and": partial(logical, "minimum") for kind in ("logical", "bitwise")},
    **{f"{kind}_or": partial(logical, "maximum") for kind in ("logical", "bitwise")},
    **{f"{kind}_xor": partial(logical, "not_equal") for kind in ("logical", "bitwise")},
    **{f"{kind}_not": operator.invert for kind in ("logical", "bitwise")},
    "add": lambda x, y, alpha=1: x + _times(y, alpha),
    "sub": lambda x, y, alpha=1: x - _times(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _times(x, alpha),
    "div": _divide,
    "addcmul": lambda x, y, z, value=1: x + _times(y * z, value),
    "addcdiv": lambda x, y, z, value=1: x + _times(y / z, value),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "logit": _logit,
    "logaddexp": lambda x, y: language.maximum(x, y) + language.log1p(exp(-abs(x - y))),
    "sign": _sign,
    "sgn": _sign,
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, x > 0),
    "round": _round,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "nan_to_num": _finite,
    "isnan": lambda x: x != x,
    "maximum": language.maximum,
    "minimum": language.minimum,
    "clamp": lambda x, min=None, max=None: clip(x, min, max),
    "clamp_min": clip,
    "clamp_max": lambda x, high: clip(x, high=high),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "leaky_relu": language.leaky_relu,
    "_prelu_kernel": language.leaky_relu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * tanh(language.softplus(x)),
    "log_sigmoid_forward": language.log_sigmoid,
    "hardtanh": lambda x, low=-1, high=1: language.saturate(x, low, high),
    "hardsigmoid": language.hard_sigmoid,
    "hardswish": lambda x: x * language.hard_sigmoid(x),
    "hardshrink": lambda x, limit=0.5: where(abs(x) <= limit, 0, x),
    "softshrink": lambda x, limit=0.5: where(abs(x) <= limit, 0, x - limit * _sign(x)),
}

# These only copy elements, so running them on the elements themselves says where those go.
COPYING = frozenset(["cat", "stack", "clone", "flip", "roll", "repeat"])

# From the arguments of each, what it fills a tensor with. None leaves the elements undefined.
FILLING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "new_empty"], lambda *_: None),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], lambda *_: 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda *_: 1),
    **dict.fromkeys(["fill", "full", "full_like", "new_full", "scalar_tensor"], lambda *x: x[-1]),
}


def _axes(x: Elements, dim: int | Sequence[int] | None) -> list[int]:
    """None and an empty list both stand for all."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed)


def _reduce(
    function: Callable[[Any], Any], sheet: Sheet, x: Elements, dim: Any = None, *_: Any, **__: Any
) -> Elements:
    """`keepdim` and `dtype` show in the sample result, whose shape the elements take."""
    return sheet.along(function, x, _axes(x, dim))


def _sum(sheet: Sheet, x: Elements, dim: Any = None, *_: Any, **__: Any) -> Elements:
    return sheet.sums(x, _axes(x, dim))


def _mean(sheet: Sheet, x: Elements, dim: Any = None, *_: Any, **__: Any) -> Elements:
    total = _sum(sheet, x, dim)
    return sheet.elementwise(lambda value: value / (x.size // total.size), total)


def _extreme(sign: int, sheet: Sheet, x: Elements, dim: Any = None, *_: Any) -> Elements:
    """Unlike amax, `max` along an axis gives the whole gradient to the first of equal values."""

    def first(row: Any) -> Any:
        signed = row if sign > 0 else -row
        ranks = where(signed == language.max(signed), np.arange(row.size, 0, -1), 0)
        return language.sum(where(ranks == language.max(ranks), row, 0))

    return sheet.along(first, x, _axes(x, dim))


def _variance(row: Any, correction: float | None) -> Any:
    centred = row - language.mean(row)
    return language.sum(centred * centred) / (row.size - (1 if correction is None else correction))


def _spread(
    finish: Callable[[Any], Any],
    sheet: Sheet,
    x: Elements,
    dim: Any = None,
    *,
    correction: float | None = None,
    **_: Any,
) -> Elements:
    return sheet.along(lambda row: finish(_variance(row, correction)), x, _axes(x, dim))


def _root(total: Any, order: float = 2) -> Any:
    """As in PyTorch, its gradient at zero is zero."""
    return where(total == 0, 0, where(total == 0, 1, total) ** (1 / order))


def _norm(
    sheet: Sheet, x: Elements, order: float | None = 2, dim: Any = None, *_: Any, **__: Any
) -> Elements:
    power = 2 if order is None else order
    if not power > 0:
        raise Untranslatable(f"of order {power}, but a compiled cell has only positive orders.")

    def norm(row: Any) -> Any:
        if power == math.inf:
            return language.max(abs(row))
        return _root(language.sum((row if power == 2 else abs(row)) ** power), power)

    return sheet.along(norm, x, _axes(x, dim))


def _log_sum_exp(row: Any) -> Any:
    largest = language.stop_gradient(language.max(row))
    return largest + log(language.sum(exp(row - largest)))


def _keeping(
    function: Callable[[Any], Any], sheet: Sheet, x: Elements, dim: int, *_: Any, **__: Any
) -> Elements:
    """A function that keeps the width of each run along an axis."""
    return np.moveaxis(sheet.along(function, x, [dim]), -1, dim)


def _cumulative_sum(row: Any) -> Any:
    return row @ np.tri(row.size, dtype=bool).T


def _affine(sheet: Sheet, x: Elements, scale: Any, bias: Any, trailing: int = 0) -> Elements:
    """`trailing` axes follow those that the scale and the bias run along."""
    for function, operand in ((operator.mul, scale), (operator.add, bias)):
        if operand is not None:
            x = sheet.elementwise(function, x, operand[..., *[None] * trailing])
    return x


def _layer_norm(
    sheet: Sheet, x: Elements, shape: Sequence[int], scale: Any, bias: Any, epsilon: float
) -> Elements:
    normal = sheet.along(partial(language.layer_norm, epsilon=epsilon), x, range(-len(shape), 0))
    return _affine(sheet, normal.reshape(x.shape), scale, bias)


def _group_norm(sheet: Sheet, x: Elements, scale: Any, bias: Any, *sizes: Any) -> Elements:
    *_, groups, epsilon = sizes
    normal = _layer_norm(sheet, x.reshape(len(x), groups, -1), [-1], None, None, epsilon)
    return _affine(sheet, normal.reshape(x.shape), scale, bias, x.ndim - 2)


def _batch_norm(sheet: Sheet, x: Elements, scale: Any, bias: Any, *rest: Any) -> Elements:
    mean, variance, training, _, epsilon = rest
    if training:
        raise Untranslatable("in training, when it mixes the sequences of a batch. Use layer norm.")
    statistics = (each[..., *[None] * (x.ndim - 2)] for each in (mean, variance))
    normal = sheet.elementwise(lambda x, m, v: (x - m) / sqrt(v + epsilon), x, *statistics)
    return _affine(sheet, normal, scale, bias, x.ndim - 2)


def _product(sheet: Sheet, x: Elements, y: Elements) -> Elements:
    if (right := sheet.view(y)) is not None:
        return sheet.along(lambda row: row @ right, x, [1])
    if sheet.view(x) is not None:
        return _product(sheet, y.T, x.T).T
    # The longer of the two axes goes last, where it is read in runs.
    if x.shape[1] >= y.shape[1]:
        return sheet.sums(sheet.elementwise(operator.mul, x[:, None], y.T), [2])[..., 0]
    return sheet.sums(sheet.elementwise(operator.mul, x.T[..., None], y[:, None]), [0])[..., 0]


def _products(sheet: Sheet, x: Elements, y: Elements) -> Elements:
    return np.stack([_product(sheet, *pair) for pair in zip(x, y, strict=True)])


def _added(
    product: Callable[..., Elements],
    sheet: Sheet,
    bias: Elements,
    x: Elements,
    y: Elements,
    beta: float = 1,
    alpha: float = 1,
) -> Elements:
    def add(total: Any, bias: Any) -> Any:
        return _times(total, alpha) + (_times(bias, beta) if beta else 0)

    return sheet.elementwise(add, product(sheet, x, y), bias)


def _gated(sheet: Sheet, x: Elements, dim: int = -1) -> Elements:
    return sheet.elementwise(lambda value, gate: value * sigmoid(gate), *np.split(x, 2, dim))


def _padded(sheet: Sheet, x: Elements, widths: Sequence[int], value: float = 0) -> Elements:
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + [
        *zip(widths[-2::-2], widths[::-2], strict=True)
    ]
    padded = np.pad(x, np.maximum(pairs, 0), constant_values=sheet.shared(value))
    return padded[tuple(slice(max(0, -low), min(0, high) or None) for low, high in pairs)]


# These take the sheet, and the elements of each tensor. They give those of their first result.
STRUCTURAL: dict[str, Callable[..., Elements]] = {
    "mm": _product,
    "mv": lambda sheet, x, y: _product(sheet, x, y[:, None]),
    "bmm": _products,
    "addmm": partial(_added, _product),
    "baddbmm": partial(_added, _products),
    "sum": _sum,
    "mean": _mean,
    "amax": partial(_reduce, language.max),
    "amin": partial(_reduce, lambda row: row.min()),
    "max": partial(_extreme, 1),
    "min": partial(_extreme, -1),
    "var": partial(_spread, language.identity),
    "std": partial(_spread, _root),
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "logsumexp": partial(_reduce, _log_sum_exp),
    "_softmax": partial(_keeping, language.softmax),
    "_log_softmax": partial(_keeping, language.log_softmax),
    "cumsum": partial(_keeping, _cumulative_sum),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "glu": _gated,
    "constant_pad_nd": _padded,
}
