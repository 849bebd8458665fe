"""A job as three of JAX's primitives: the scan, its tangents, and their transpose.

On the CPU the first and the last are kernels. Tangents, the derivatives of derivatives and all
that is lowered for another platform come from the interpreter, which JAX differentiates.
"""

# mypy: allow-untyped-calls

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import PartitionSpec

from recurra.hosts.jax import kernels, looping, mapping
from recurra.hosts.jax.jobs import Arrays, Flags, Job, Selection


class Operands(NamedTuple):
    """Those of any of the three. They take the leaves, and the tree as a parameter."""

    selection: Selection
    arrays: tuple[Any, ...]
    saved: Any = None
    # A tangent for each of the arrays, or a cotangent for each of the results.
    linear: tuple[Any, ...] = ()


scan_p, tangent_p, pull_p = (Primitive(f"recurra_{name}") for name in ("scan", "tangent", "pull"))


def _bind(primitive: Primitive, job: Job, wanted: Flags, operands: Operands) -> list[Any]:
    leaves, tree = jax.tree.flatten(operands)
    return list(primitive.bind(*leaves, job=job, wanted=wanted, tree=tree))


def run(job: Job, selection: Selection, arrays: Arrays) -> list[Any]:
    return _bind(scan_p, job, (), Operands(selection, tuple(arrays)))


def _spread(flags: Sequence[bool], values: Sequence[Any], otherwise: Arrays) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if flag else x for flag, x in zip(flags, otherwise, strict=True)]


def _present(values: Arrays) -> Flags:
    return tuple([each is not None for each in values])


def _of_chosen(function: Callable[[list[Any]], Any], flags: Flags, values: Arrays) -> Any:
    """A function of only some of its values, and those."""
    return lambda *chosen: function(_spread(flags, chosen, values)), [*compress(values, flags)]


def _tangents(function: Callable[[list[Any]], Any], values: Arrays, changes: Arrays) -> list[Any]:
    flags = _present(changes)
    narrowed, chosen = _of_chosen(function, flags, values)
    return list(jax.jvp(narrowed, chosen, [*compress(changes, flags)])[1])


# What each means, in JAX's own operations.


def _interpreted_scan(job: Job, wanted: Flags, operands: Operands) -> list[Any]:
    """Nothing is saved, so the pullback runs forward again."""
    results: list[Any] = looping.interpret(job, operands.selection, operands.arrays)
    if not wanted:
        return results
    shape = (*job.samples(jax.tree.leaves(operands)), kernels.saved_size(job, wanted))
    return [*results, jnp.zeros(shape, np.uint8)]


def _widened(job: Job, operands: Operands, flags: Flags, arrays: Arrays) -> list[Any]:
    """With a copy of the flagged arrays for each sample."""
    samples = job.samples(jax.tree.leaves(operands))
    pairs = zip(arrays, flags, strict=True)
    return [
        jnp.broadcast_to(x, (*samples, *x.shape[job.depth :])) if own else x for x, own in pairs
    ]


def _interpreted_tangent(job: Job, wanted: Flags, operands: Operands) -> list[Any]:
    flags, function = _present(operands.linear), partial(looping.interpret, job, operands.selection)
    arrays, tangents = (_widened(job, operands, flags, x) for x in operands[1::2])
    return _tangents(function, arrays, tangents)


def _interpreted_pull(job: Job, wanted: Flags, operands: Operands) -> list[Any]:
    used = _present(operands.linear)

    def used_results(arrays: list[Any]) -> list[Any]:
        return [*compress(looping.interpret(job, operands.selection, arrays), used)]

    function, chosen = _of_chosen(
        used_results, wanted, _widened(job, operands, wanted, operands.arrays)
    )
    seeds = [*compress(_widened(job, operands, used, operands.linear), used)]
    return list(jax.vjp(function, *chosen)[1](seeds))


_MEANINGS = {scan_p: _interpreted_scan, tangent_p: _interpreted_tangent, pull_p: _interpreted_pull}


def _meaning(primitive: Primitive, *leaves: Any, job: Job, wanted: Flags, tree: Any) -> list[Any]:
    return _MEANINGS[primitive](job, wanted, tree.unflatten(leaves))


def _on_cpu(primitive: Primitive, *leaves: Any, job: Job, wanted: Flags, tree: Any) -> Any:
    operands = tree.unflatten(leaves)
    if primitive is tangent_p or not kernels.are_registered():
        return _MEANINGS[primitive](job, wanted, operands)
    if primitive is scan_p:
        return kernels.forward(job, wanted, operands.selection, operands.arrays)
    return kernels.backward(job, wanted, *operands)


def _types(primitive: Primitive, *given: Any, job: Job, wanted: Flags, tree: Any) -> list[Any]:
    formals = compress(job.given, wanted) if primitive is pull_p else job.results
    types = [(job.rows.shape(formal), job.dtype) for formal in formals]
    if primitive is scan_p and wanted:
        types.append(((kernels.saved_size(job, wanted),), np.dtype(np.uint8)))
    # The operands vary alike between devices, and so do the results.
    model, samples = given[0] if given else ShapedArray((), job.dtype), job.samples(given)
    whole = model.sharding.update(spec=PartitionSpec())
    return [
        model.update(shape=(*samples, *shape), dtype=dtype, weak_type=False, sharding=whole)
        for shape, dtype in types
    ]


# Derivatives. The saved values have none: the rules of the last two start from the arrays.


def _nonzero(values: Sequence[Any]) -> list[Any]:
    return [None if type(each) is ad.Zero else each for each in values]


def _zero(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _scan_jvp(leaves: Any, tangents: Any, *, job: Job, wanted: Flags, tree: Any) -> Any:
    operands, changes = tree.unflatten(leaves), tree.unflatten(_nonzero(tangents)).arrays
    moved, count = _present(changes), len(job.results)
    made = _bind(scan_p, job, wanted or moved * any(moved), operands)
    results = made if wanted else made[:count]
    if not any(moved):
        return results, list(map(_zero, results))
    saved = made[-1] if wanted in ((), moved) else _bind(scan_p, job, moved, operands)[-1]
    found = _bind(tangent_p, job, moved, operands._replace(saved=saved, linear=changes))
    return results, [*found, *map(_zero, results[count:])]


def _interpreted_jvp(primitive: Primitive, leaves: Any, tangents: Any, **params: Any) -> Any:
    changes = _nonzero(tangents)
    results = primitive.bind(*leaves, **params)
    if not any(_present(changes)):
        return results, list(map(_zero, results))
    return results, _tangents(lambda given: _meaning(primitive, *given, **params), leaves, changes)


def _transpose(
    other: Primitive, seeds: Any, *leaves: Any, job: Job, wanted: Flags, tree: Any
) -> Any:
    """The tangents and the pullback are each other's."""
    operands, seeds = tree.unflatten(leaves), _nonzero(seeds)
    if not any(_present(seeds)):
        return [None] * len(leaves)
    nothing = [None] * len(wanted)
    if other is pull_p:
        made = _bind(pull_p, job, wanted, operands._replace(linear=tuple(seeds)))
        made = _spread(wanted, made, nothing)
    else:
        changes = tuple(_spread(wanted, seeds, nothing))
        made = _bind(tangent_p, job, wanted, operands._replace(linear=changes))
    found = [
        mapping.summed_to(each, given.aval.shape) if ad.is_undefined_primal(given) else None
        for each, given in zip(made, operands.linear, strict=True)
        if given is not None
    ]
    return [*[None] * (len(leaves) - len(found)), *found]


def _without_unused_saves(used: list[bool], *rest: Any) -> Any:
    """Forward mode and the first run of a jax.checkpoint never read them."""
    equation = rest[-1]  # From 0.12 on, another argument comes before it.
    if not any(used):
        return [False] * len(equation.invars), None
    if equation.params["wanted"] and not used[-1]:
        params = {**equation.params, "wanted": ()}
        equation = equation.replace(params=params, outvars=equation.outvars[:-1])
    return [True] * len(equation.invars), equation


def _batch(
    primitive: Primitive, leaves: Any, axes: Any, *, job: Job, wanted: Flags, tree: Any
) -> Any:
    def bind(job: Job, leaves: Arrays) -> list[Any]:
        return list(primitive.bind(*leaves, job=job, wanted=wanted, tree=tree))

    count = sum(wanted) if primitive is pull_p else len(job.results)
    count += primitive is scan_p and bool(wanted)
    # Saved values must stay each sample's own, as must the gradients that are made of them.
    formals = None
    if not wanted:
        pairs = zip((*job.selection, *job.given), _flat(tree.unflatten(leaves)), strict=True)
        formals = [formal for formal, each in pairs if each is not None]
    return mapping.mapped(bind, job, leaves, axes, formals, count), [0] * count


def _flat(operands: Operands) -> tuple[Any, ...]:
    return (*operands.selection, *operands.arrays)


for _each in (scan_p, tangent_p, pull_p):
    _each.multiple_results = True
    _each.def_impl(partial(xla.apply_primitive, _each))
    _each.def_abstract_eval(partial(_types, _each))
    mlir.register_lowering(_each, mlir.lower_fun(partial(_meaning, _each)))
    mlir.register_lowering(_each, mlir.lower_fun(partial(_on_cpu, _each)), platform="cpu")
    batching.primitive_batchers[_each] = partial(_batch, _each)
    ad.primitive_jvps[_each] = _scan_jvp if _each is scan_p else partial(_interpreted_jvp, _each)
ad.primitive_transposes[tangent_p] = partial(_transpose, pull_p)
ad.primitive_transposes[pull_p] = partial(_transpose, tangent_p)
partial_eval.dce_rules[scan_p] = _without_unused_saves
