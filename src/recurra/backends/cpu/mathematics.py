"""Each elementwise primitive in vector instructions.

exp, expm1, log, log1p, erf, sigmoid and tanh have a relative error below 1e-6 in float32 and 1e-14
in float64, and treat NaN and infinity as NumPy does. Denormal numbers count as zero.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from recurra.backends.cpu.vectors import Mask, Operand, Vector


class _Format(NamedTuple):
    mantissa: int
    bias: int
    saturation: float  # tanh rounds to one from here on; sigmoid does from twice this.
    exp_terms: int
    log_terms: int
    erf_terms: int


_FORMATS = {
    4: _Format(23, 127, saturation=10, exp_terms=2, log_terms=5, erf_terms=10),
    8: _Format(52, 1023, saturation=20, exp_terms=6, log_terms=10, erf_terms=19),
}

# r / (1 - exp(-r)) = 1 + r / 2 + these times r ** 2, r ** 4 and so on.
_BERNOULLI = (1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160, -691 / 1307674368000)

# log(2) in two parts; the first has so few bits that its product with an exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 0.693359375, -2.1219444005469057e-4


def _format(x: Vector) -> _Format:
    return _FORMATS[x.code.module.itemsize]


def _polynomial(x: Vector, coefficients: Sequence[Operand]) -> Vector:
    """Lowest power first."""
    result = Vector.of(x.code, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _round_product(x: Vector, factor: float) -> tuple[Vector, Vector]:
    """n = round(x * factor), and 2 to the power n, which must be a normal number or underflow."""
    form = _format(x)
    # Adding this leaves n + bias in the lowest bits, from where a shift makes it an exponent.
    shifter = 1.5 * 2.0**form.mantissa + form.bias
    shifted = x.multiply_add(factor, shifter)
    return shifted - shifter, shifted.bits("shl", form.mantissa)


def _reduce(x: Vector, rate: int) -> tuple[Vector, Vector, Vector, Vector]:
    """(n, 2 ** n, r, p) such that exp(rate * x) = 2 ** n * p / (p - r).

    A quotient needs half the terms of a polynomial, and sigmoid and tanh have to divide anyway.
    """
    module = x.code.module
    n, scale = _round_product(x, rate / math.log(2))
    if module.itemsize == 4 and module.target.fused_multiply_add:
        # float32's log(2) happens to be within 2e-9, which costs at most 2.5e-7 in the result.
        r = n.multiply_add(-math.log(2) / rate, x)
    else:
        r = n.multiply_add(-_LOG2_LOW / rate, n.multiply_add(-_LOG2_HIGH / rate, x))
    even = [b * rate ** (2 * i + 1) for i, b in enumerate(_BERNOULLI[: _format(x).exp_terms])]
    return n, scale, r, _polynomial(r * r, [r.multiply_add(0.5, 1 / rate), *even])


def exp(x: Vector) -> Vector:
    limit = (_format(x).bias + 2) * math.log(2)
    n, _, r, p = _reduce(x.clamp(-limit, limit), 1)
    # Two scales, since 2 ** n alone leaves the range before the result does.
    half, first = _round_product(n, 0.5)
    _, second = _round_product(n - half, 1)
    return p / (p - r) * first * second


def expm1(x: Vector) -> Vector:
    limit = 2 * _format(x).saturation
    _, scale, r, p = _reduce(x.clamp(-limit, limit), 1)
    return (x > limit).choose(exp(x), p.multiply_add(scale - 1, r) / (p - r))


def sigmoid(x: Vector) -> Vector:
    # At the lower limit the result is denormal, and so is flushed to zero.
    form = _format(x)
    _, scale, r, p = _reduce(x.clamp(-(form.bias + 0.4) * math.log(2), 2 * form.saturation), -1)
    lower = p - r
    return lower / p.multiply_add(scale, lower)


def tanh(x: Vector) -> Vector:
    # This form keeps its relative accuracy near zero, and cannot round to more than one.
    _, scale, r, p = _reduce(x.clamp(-_format(x).saturation, _format(x).saturation), 2)
    return p.multiply_add(scale - 1, r) / p.multiply_add(scale + 1, -r)


def log(x: Vector) -> Vector:
    form, dtype = _format(x), x.code.module.dtype

    def bits_of(value: float) -> int:
        return int(dtype.type(value).view(f"i{dtype.itemsize}"))

    # x = 2 ** n * m, with m between sqrt(1/2) and sqrt(2).
    lowest, unit = bits_of(math.sqrt(0.5)), 2.0**form.mantissa
    moved = x.bits("add", bits_of(1) - lowest)
    m = moved.bits("and", (1 << form.mantissa) - 1).bits("add", lowest)
    n = moved.bits("lshr", form.mantissa).bits("or", bits_of(unit)) - (unit + form.bias)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * i + 1) for i in range(form.log_terms)])
    result = (x < math.inf).choose(n.multiply_add(math.log(2), s * series), x)
    return (x < 0).choose(math.nan, (x == 0).choose(-math.inf, result))


def log1p(x: Vector) -> Vector:
    # The quotient makes up for the rounding of 1 + x.
    whole = x + 1
    return ((whole == 1) | (x == math.inf)).choose(x, log(whole) * (x / (whole - 1)))


def power(base: Vector, exponent: Vector) -> Vector:
    """The relative error grows with |exponent * log(base)|."""
    size = abs(base)
    result = ((exponent == 0) | (size == 1)).choose(1, exp(exponent * log(size)))
    whole = _is_whole(exponent)
    result = (whole & ~_is_whole(exponent * 0.5)).choose(result.call("copysign", base), result)
    return (~whole & (base < 0) & (size < math.inf)).choose(math.nan, result)


def _is_whole(x: Vector) -> Mask:
    # From `unit` on, every float is whole. floor would be a library call on the oldest CPUs.
    size, unit = abs(x), 2.0 ** _format(x).mantissa
    return (size > unit) | (size + unit - unit == size)


@cache
def _erfc_tail(terms: int) -> list[float]:
    """exp(x * x) * erfc(x) for x from 1 to 6, as a polynomial in u = 9.6 / (x + 2) - 2.2."""

    def tail(u: float) -> float:
        x = 9.6 / (u + 2.2) - 2
        return math.exp(x * x) * math.erfc(x)

    chebyshev = np.polynomial.chebyshev
    return list(
        map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(tail), terms)))
    )


def erf(x: Vector) -> Vector:
    terms = _format(x).erf_terms
    taylor = [
        (-1) ** i / (math.factorial(i) * (i + 0.5) * math.sqrt(math.pi)) for i in range(terms)
    ]
    size = abs(x).clamp(0, 6)
    square = size * size
    tail = exp(-square) * _polynomial(9.6 / (size + 2) - 2.2, _erfc_tail(terms - 1))
    return (size < 1).choose(size * _polynomial(square, taylor), 1 - tail).call("copysign", x)


def maximum(x: Vector, y: Vector) -> Vector:
    return x.is_nan().choose(x, (x > y).choose(x, y))


def minimum(x: Vector, y: Vector) -> Vector:
    return x.is_nan().choose(x, (x < y).choose(x, y))


LOWERINGS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": power,
    "negative": operator.neg,
    "absolute": abs,
    "maximum": maximum,
    "minimum": minimum,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "sqrt": lambda x: x.call("sqrt"),
    "erf": erf,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "less": lambda x, y: (x < y).as_number(),
    "less_equal": lambda x, y: (x <= y).as_number(),
    "equal": lambda x, y: (x == y).as_number(),
    "not_equal": lambda x, y: (x != y).as_number(),
    "where": lambda test, x, y: (test.truth or test != 0).choose(x, y),
    "straight_through": lambda value, surrogate: value,
}
