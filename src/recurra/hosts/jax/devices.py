"""Calls on several devices. Each device takes its own sequences, and all the weights."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from recurra.hosting import is_tracer
from recurra.hosts.jax.jobs import Arrays


def _varying(array: Any) -> frozenset[Any]:
    """The axes of a shard_map along which an array differs."""
    own = getattr(array.aval, "manual_axis_type", None) if is_tracer(array) else None
    return frozenset(() if own is None else own.varying)


def varying_alike(arrays: Arrays) -> list[Any]:
    """Inside a shard_map, this is what makes JAX add up the devices' gradients of a weight."""
    if not (every := frozenset[Any]().union(*map(_varying, arrays))):
        return list(arrays)

    def cast(array: Any) -> Any:
        if array is None or not (axes := tuple(sorted(every - _varying(array), key=str))):
            return array
        return jax.lax.pcast(array, axes, to="varying")

    return list(map(cast, arrays))


def _explicit(array: Any) -> Any:
    """The sharding that is part of an array's type, if that splits it."""
    sharding = getattr(getattr(array, "aval", None), "sharding", None)
    return sharding if sharding is not None and any(sharding.spec) else None


def on_each_device(
    function: Callable[[list[Any]], Sequence[Any]],
    arrays: Arrays,
    axes: Sequence[int | None],
    result_axes: Sequence[int | None],
) -> Sequence[Any]:
    """Call a function whose work is independent along one axis of some arrays and results.

    That axis is split as the types of the arrays say, if they do, and all others are gathered.
    """
    shardings = list(map(_explicit, arrays))
    if not any(shardings):
        return function(varying_alike(arrays))
    mesh = next(filter(None, shardings)).mesh
    pairs = zip(shardings, axes, strict=True)
    split = next(filter(None, (x.spec[axis] for x, axis in pairs if x and axis is not None)), None)

    def spec(axis: int | None) -> PartitionSpec:
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, split)

    specs = list(map(spec, axes))
    placed = [
        x if x is None else jax.sharding.reshard(x, NamedSharding(mesh, each))
        for x, each in zip(arrays, specs, strict=True)
    ]
    return jax.shard_map(
        lambda local: list(function(varying_alike(local))),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=list(map(spec, result_axes)),
        axis_names=frozenset(mesh.explicit_axes),
    )(placed)
