"""Check a gradient against finite differences. It works for any NumPy function."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optree

from recurra.arrays import Array, real_number
from recurra.errors import ArgumentError, DTypeError
from recurra.nests import Nest, describe
from recurra.ragged import Ragged

__all__ = ["check_gradients"]

# An array with more elements is probed along random directions, and not element by element.
_MOST_ELEMENTS, _DIRECTIONS = 256, 16
# How much rounding a function is allowed, as a share of its results: some twenty float64 steps.
_ROUNDING = 4e-15
# Finite differences that are less sure than this could not show an error of 0.1%.
_INCONCLUSIVE = 2e-4
# The directions that a step is tried along. One alone could agree, or vanish, by chance.
_PILOTS = 4
# From one step to the next. With a whole number, both could be rounded alike.
_GROWTH = 3.7


def check_gradients(
    function: Callable[..., Any],
    gradient: Callable[..., Any],
    *arguments: Any,
    tolerance: float = 1e-5,
    step: float = 1e-6,
    seed: int | np.random.Generator = 0,
) -> None:
    """Raise an AssertionError unless `gradient` is that of `function` at `arguments`.

    `function(*arguments)` returns an array, a `Ragged` or a nest of them. `gradient(cotangent,
    *arguments)` gets random numbers shaped like that result, and returns a tuple with the gradient
    of `sum(cotangent * result)` for each argument; for a lone argument, just its gradient. None
    stands for zeros. Each argument may be a nest. Its floats are passed on in float64 and checked,
    and all else is passed on as it is.

    Each derivative must be within `tolerance` of the central difference, relative to its own size,
    besides that difference's own error. `step` is relative to the size of an array's elements, and
    grows if its effect is lost in rounding. If no step gives a sure answer, that is an error too.
    """
    if not (real_number("tolerance", tolerance) >= 0 and real_number("step", step) > 0):
        raise ArgumentError(f"tolerance is {tolerance} and step is {step}, expected both positive.")
    random, given = np.random.default_rng(seed), Nest.of("arguments", arguments)
    points = {i: x.astype(np.float64) for i, x in _floats(given).items() if x.size}
    if not points:
        raise ArgumentError("arguments has no floats, so there is nothing to check.")

    def nest_with(moved: dict[int, Array]) -> Any:
        """Always copies, since the functions may write into what they are given."""
        return _replace(given, {i: x.copy() for i, x in (points | moved).items()})

    def results_at(moved: dict[int, Array]) -> Array:
        results = _floats(Nest.of("results", function(*nest_with(moved))))
        return np.concatenate([each.ravel() for each in results.values()])

    nest = Nest.of("the result", function(*nest_with({})))
    cotangents = {i: random.standard_normal(x.shape) for i, x in _check_results(nest).items()}
    weights = np.concatenate([each.ravel() for each in cotangents.values()])
    claimed = gradient(_replace(nest, cotangents), *nest_with({}))
    # A lone argument's gradient may come bare, or in a tuple like those of several.
    bare = len(arguments) == 1 and not (type(claimed) is tuple and given.tree.child(0).is_leaf())
    claims = _claims(given, (claimed,) if bare else claimed, points)

    def difference(index: int, direction: Array, length: float) -> _Estimate:
        up, down = (results_at({index: points[index] + n * direction}) for n in (length, -length))
        # Only the results that moved can have been rounded differently.
        rounding = _ROUNDING * float(np.linalg.norm((weights * up)[up != down])) / length
        return _Estimate(float(weights @ (up - down)) / (2 * length), rounding)

    for index, point in points.items():
        name, along = given.name_of(index), partial(difference, index)
        size = float(np.sqrt(np.mean(point**2))) or 1
        pilots = [partial(along, random.standard_normal(point.shape)) for _ in range(_PILOTS)]
        length, noise = _choose_step(name, pilots, step * size, 1e-2 * max(1, size))
        for where, direction in _probes(point.shape, random):
            (estimate, rounding), (coarser, _) = (along(direction, n * length) for n in (1, 2))
            allowed = tolerance * abs(estimate) + abs(estimate - coarser) + max(rounding, noise)
            claim = float(np.sum(claims[index] * direction))
            if not abs(claim - estimate) <= allowed:
                raise AssertionError(
                    f"The gradient of {name} {where} is {claim:.9g}, but finite differences give "
                    f"{estimate:.9g} ± {allowed:.1g}."
                )


class _Estimate(NamedTuple):
    value: float
    error: float


def _choose_step(
    name: str, pilots: Sequence[Callable[[float], _Estimate]], length: float, most: float
) -> tuple[float, float]:
    """The shortest step that agrees well with a longer one, or else the best; and its error."""

    def at(length: float) -> Array:
        with np.errstate(all="ignore"):  # A long step may leave the function's domain.
            return np.array([pilot(length) for pilot in pilots]).T

    chosen, size, error = length, 0.0, 0.0
    values, rounding = at(length)
    while length <= most and not error < 1e-7 * size:
        longer = at(_GROWTH * length)
        if not np.isfinite(spread := np.max(np.abs(values - longer[0]) + rounding)):
            break
        # A step that moves nothing tells nothing, unless all are like that.
        if values.any() and (spread * size < error * np.abs(values).max() or not size):
            chosen, size, error = length, np.abs(values).max(), spread
        length, (values, rounding) = _GROWTH * length, longer
    # A derivative within its own error of zero is as sure as zero can be.
    if _INCONCLUSIVE * size < error < size / 10:
        raise ArgumentError(
            f"finite differences for {name} are too rough to check it: {size:.3g} ± {error:.1g}. "
            "Is the function noisy? If it is near a kink or a pole, try a smaller step."
        )
    return chosen, error


def _floats(nest: Nest) -> dict[int, Array]:
    values = (leaf.values if isinstance(leaf, Ragged) else leaf for leaf in nest.leaves)
    return {
        index: np.asarray(value)
        for index, value in enumerate(values)
        if isinstance(value, float | np.generic | np.ndarray)
        and np.asarray(value).dtype.kind == "f"
    }


def _replace(nest: Nest, arrays: dict[int, Array]) -> Any:
    leaves = list(nest.leaves)
    for index, array in arrays.items():
        old = leaves[index]
        like = old.with_values if isinstance(old, Ragged) else float if type(old) is float else None
        leaves[index] = like(array) if like else np.asarray(array)
    return nest.tree.unflatten(leaves)


def _check_results(nest: Nest) -> dict[int, Array]:
    results = _floats(nest)
    if not any(each.size for each in results.values()):
        raise ArgumentError(
            "function returns no floats in an array, or in a tuple or dict of them."
        )
    for index, array in results.items():
        if array.itemsize < 8:
            raise DTypeError(
                f"{nest.name_of(index)} is {array.dtype} for float64 arguments, which is too "
                "coarse for finite differences."
            )
        if not np.isfinite(array).all():
            raise ArgumentError(f"{nest.name_of(index)} is not finite at these arguments.")
    return results


def _claims(given: Nest, claimed: Any, points: dict[int, Array]) -> dict[int, Array]:
    """The claimed gradient of each point, found by the path that leads to that point."""
    if not isinstance(claimed, tuple | list) or len(claimed) != given.tree.num_children:
        raise AssertionError(
            f"gradient returned {describe(optree.tree_structure(claimed))}, expected one for each "
            f"of {given.tree.num_children} arguments."
        )
    claims, paths = {}, given.tree.paths()
    for index, point in points.items():
        claim: Any = claimed
        try:
            for key in paths[index]:
                claim = None if claim is None else claim[key]
        except (LookupError, TypeError):
            raise AssertionError(f"gradient has nothing for {given.name_of(index)}.") from None
        claim = claim.values if isinstance(claim, Ragged) else claim
        claims[index] = np.zeros_like(point) if claim is None else np.asarray(claim)
        if claims[index].shape != point.shape:
            raise AssertionError(
                f"The gradient of {given.name_of(index)} has shape {claims[index].shape}, "
                f"expected {point.shape}."
            )
    return claims


def _probes(shape: tuple[int, ...], random: np.random.Generator) -> Iterator[tuple[str, Array]]:
    if np.prod(shape) > _MOST_ELEMENTS:
        for _ in range(_DIRECTIONS):
            yield "along a random direction", random.standard_normal(shape)
        return
    for position in np.ndindex(shape):
        direction = np.zeros(shape)
        direction[position] = 1
        yield f"at {list(position)}", direction
