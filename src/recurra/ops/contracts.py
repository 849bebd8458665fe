"""Check an operator's arguments against declared shapes, with or without their data."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import optree

from recurra import arrays
from recurra.arrays import FLOAT32, FLOAT64, Array, DType
from recurra.errors import ArgumentError, DTypeError, ShapeError
from recurra.sizes import Size, Sizes

Dimension: TypeAlias = int | str | None
Dimensions: TypeAlias = tuple[Dimension, ...]
# An argument without its data: its name, shape and dtype.
_Given: TypeAlias = tuple[str, Dimensions, DType]

# What each float type is computed in. bfloat16 is not NumPy's own, so types go by name.
_COMPUTED_IN = {"float16": FLOAT32, "bfloat16": FLOAT32, "float32": FLOAT32, "float64": FLOAT64}


@dataclass(frozen=True, init=False)
class Spec:
    """An array's shape and dtype. A dimension is a number, a name, or None (or -1) if unknown."""

    shape: Dimensions
    dtype: DType

    def __init__(self, shape: Iterable[Dimension], dtype: npt.DTypeLike = np.float32) -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise DTypeError(f"shape is {shape!r}, expected a tuple of dimensions.")
        object.__setattr__(self, "shape", tuple(map(_dimension, shape)))
        object.__setattr__(self, "dtype", arrays.any_dtype("dtype", dtype))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"


def _dimension(given: object) -> Dimension:
    if given is None or isinstance(given, str):
        return given or None
    size = arrays.whole_number("a dimension", given, least=-1)
    return None if size == -1 else size


def integers(name: str, value: npt.ArrayLike | Spec) -> Array | Spec:
    """Lengths or offsets: a private int64 vector, or a Spec of one."""
    if not isinstance(value, Spec):
        return arrays.integer_vector(name, value)
    if value.dtype.kind not in "iu":
        raise DTypeError(f"{name} has dtype {value.dtype}, expected integers.")
    return value


def is_float(dtype: DType) -> bool:
    return dtype.name in _COMPUTED_IN


class Contract:
    """The shapes that an operator takes.

    Its float arguments must share one type, except the `untyped` ones. `known` has the sizes that
    attributes fix, each with the name of that attribute. `hints` end an argument's shape error.
    """

    def __init__(
        self,
        shapes: Mapping[str, Sizes],
        *,
        optional: Collection[str] = (),
        untyped: Collection[str] = (),
        known: Mapping[str, tuple[int, str]] | None = None,
        hints: Mapping[str, str] | None = None,
    ) -> None:
        self.shapes = {name: tuple(map(Size.of, shape)) for name, shape in shapes.items()}
        self.optional, self.untyped = optional, untyped
        self.known, self.hints = known or {}, hints or {}

    def check(self, values: Mapping[str, Any]) -> Checked:
        """Each size is taken from the first of `values` that shows it."""
        present, given = {}, []
        for name, value in values.items():
            if type(value) is not np.ndarray and type(value) is not Spec:
                if value is None and name in self.optional:
                    continue
                if value is None:
                    raise ArgumentError(f"{name} is None, but this operator requires it.")
                value = arrays.plain_array(name, value)
            present[name] = value
            given.append((name, value.shape, value.dtype))
        return Checked(present, _solve(self, tuple(given)))


class Checked:
    """Arguments that keep a contract. Those that were left out are not among the `values`."""

    def __init__(self, values: dict[str, Any], solution: Solution) -> None:
        self.values, self.solution = values, solution

    def data(self, name: str) -> Any:
        """An argument as it was given, or None if it was left out."""
        if type(value := self.values.get(name)) is Spec:
            raise DTypeError(f"{name} is a Spec, which has no data. Pass it to the .infer method.")
        return value

    def array(self, name: str) -> Any:
        """The same, in the type that kernels compute in."""
        value, dtype = self.data(name), self.solution.computed_in
        return value if value is None or value.dtype is dtype else cast(value, dtype)

    def spec(self, *shape: Size | int, dtype: DType | None = None) -> Spec:
        dimensions = (self.solution.dimension(Size.of(size)) for size in shape)
        return Spec(dimensions, self.solution.dtype if dtype is None else dtype)


def cast(array: Array, dtype: DType) -> Array:
    # Padding may hold anything, and kernels overflow without a warning too.
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, copy=False)


def cast_all(nest: Any, dtype: DType | None) -> Any:
    """None leaves the arrays as they are."""
    return nest if dtype is None else optree.tree_map(partial(cast, dtype=dtype), nest)


@lru_cache(maxsize=4096)
def _solve(contract: Contract, given: tuple[_Given, ...]) -> Solution:
    solution = Solution(contract, given)
    if not solution.misfits:
        return solution
    # A transposed argument may be the one that gave the sizes, and so got others blamed.
    for index, (name, shape, dtype) in enumerate(given):
        turned = (name, (*shape[:-2], *shape[:-3:-1]), dtype)
        if not (other := Solution(contract, (*given[:index], turned, *given[index + 1 :]))).misfits:
            raise other.mismatch(name, shape, "Is it transposed?")
    name, shape = solution.misfits[0]
    raise solution.mismatch(name, shape, contract.hints.get(name, ""))


class Solution:
    """The sizes and the float type that some arguments imply, and those that disagree."""

    def __init__(self, contract: Contract, given: tuple[_Given, ...]) -> None:
        self._shapes, self.dtype = contract.shapes, _shared_float_type(contract, given)
        self.computed_in = _COMPUTED_IN[self.dtype.name]
        self.sizes = {name: size for name, (size, _) in contract.known.items()}
        self._sources = {name: source for name, (_, source) in contract.known.items()}
        self._numbers: dict[str, int] = {}  # What the caller's own names turn out to be.
        self._names: dict[Size, str] = {}
        pending = [
            (name, *axis)
            for name, shape, _ in given
            if len(shape) == len(contract.shapes[name])
            for axis in zip(contract.shapes[name], shape, strict=True)
        ]
        while len(rest := [axis for axis in pending if not self._learn(*axis)]) < len(pending):
            pending = rest
        self.misfits = [
            (name, shape) for name, shape, _ in given if not self._fits(self._shapes[name], shape)
        ]

    def _number(self, given: Dimension) -> int | None:
        return self._numbers.get(given) if isinstance(given, str) else given

    def _learn(self, argument: str, size: Size, given: Dimension) -> bool:
        """Take what one axis tells, and say whether it has nothing more to tell."""
        (unknown, known), number = size.substitute(self.sizes), self._number(given)
        if isinstance(given, str) and number is None:
            self._names.setdefault(size, given)
            if not unknown:
                self._numbers[given] = known
            return not unknown
        if number is not None and len(unknown) == 1:
            ((name, factor),) = unknown
            if number >= known and (number - known) % factor == 0:
                self.sizes[name], self._sources[name] = (number - known) // factor, argument
        return len(unknown) <= 1

    def _fits(self, sizes: tuple[Size, ...], shape: Dimensions) -> bool:
        if len(sizes) != len(shape):
            return False
        for size, given in zip(sizes, shape, strict=True):
            (unknown, known), number = size.substitute(self.sizes), self._number(given)
            # One unknown would have been learnt from this number, had any value fitted.
            if number is not None and len(unknown) <= 1 and (unknown or known != number):
                return False
        return True

    def dimension(self, size: Size) -> Dimension:
        """A number if the size is known, or else in terms of the caller's names, or else None."""
        unknown, known = size.substitute(self.sizes)
        if not unknown:
            return known
        if size in self._names:
            return self._names[size]
        named = [(self._names.get(Size.named(name), ""), factor) for name, factor in unknown]
        return str(Size(tuple(named), known)) if all(name for name, _ in named) else None

    def mismatch(self, name: str, shape: Dimensions, hint: str) -> ShapeError:
        def describe(size: Size) -> str:
            dimension = self.dimension(size)
            return f"{size}={dimension}" if size.terms and dimension is not None else str(size)

        sizes = self._shapes[name]
        sources = {term: self._sources.get(term, name) for size in sizes for term, _ in size.terms}
        notes = [f"{term} from {source}" for term, source in sources.items() if source != name]
        notes += [
            f"{each!r} being {self._numbers[each]}" for each in self._numbers if each in shape
        ]
        return ShapeError(
            f"{name} has shape {shape}, expected ({', '.join(map(describe, sizes))})"
            f"{', with ' * bool(notes)}{', '.join(notes)}. {hint}".rstrip()
        )


def _shared_float_type(contract: Contract, given: tuple[_Given, ...]) -> DType:
    first: tuple[str, DType] | None = None
    for name, _, dtype in given:
        if dtype.kind in "biu" or (first is not None and dtype is first[1]):
            continue
        if not is_float(dtype):
            expected = "expected integers or floats of 16 to 64 bits"
            raise DTypeError(f"{name} has dtype {dtype}, {expected}.")
        if name in contract.untyped:
            continue
        first = first or (name, dtype)
        if dtype.name != first[1].name:
            raise DTypeError(
                f"{name} is {dtype.name} but {first[0]} is {first[1].name}. "
                f"Use one float type, for example with .astype({first[1].name!r})."
            )
    return FLOAT32 if first is None else np.dtype(first[1].type)
