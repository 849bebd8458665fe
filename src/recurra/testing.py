"""Check a gradient against finite differences. It works for any NumPy function."""

from collections.abc import Callable, Iterator
from typing import Any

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
    besides that difference's own error. `step` is relative to the size of an array's elements.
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
    claims = _claims(given, (claimed,) if len(arguments) == 1 else claimed, points)

    for index, point in points.items():
        length = step * (float(np.sqrt(np.mean(point**2))) or 1)
        for where, direction in _probes(point.shape, random):
            near, far = (
                [results_at({index: point + n * length * direction}) for n in (span, -span)]
                for span in (1, 2)
            )
            estimate, coarser = (weights @ (up - down) / (2 * length) for up, down in (near, far))
            # Only the results that moved can have been rounded differently.
            moved = (near[0] != near[1]) | (far[0] != far[1])
            rounding = _ROUNDING * np.linalg.norm((weights * near[0])[moved]) / length
            allowed = tolerance * abs(estimate) + abs(estimate - coarser / 2) + rounding
            claim = float(np.sum(claims[index] * direction))
            if not abs(claim - estimate) <= allowed:
                raise AssertionError(
                    f"The gradient of {given.name_of(index)} {where} is {claim:.9g}, but finite "
                    f"differences give {estimate:.9g} ± {allowed:.1g}."
                )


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
        raise ArgumentError("function returns no floats, so there is nothing to check.")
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
