"""JAX's transformations of `scan`, against the same ones of a hand-written lax.scan."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as Split
from jax_support import (
    LENGTHS,
    MASK,
    RESETS,
    assert_close,
    both_ways,
    kernel_calls,
    loss_of,
    ours,
    problem,
    theirs,
    with_gradients,
)

import recurra as rc
from recurra.hosts.jax import kernels

GIVEN = (*problem(), LENGTHS)


def positional(scan):
    return lambda p, x, h, lengths: scan(p, x, h, lengths=lengths)


def compare(transform, *given, calls=None):
    """`transform` makes a function of one that takes (params, inputs, state, lengths)."""
    found, expected = (transform(positional(scan)) for scan in (ours, theirs))
    assert_close(jax.jit(found)(*given), jax.jit(expected)(*given))
    assert calls is None or kernel_calls(found, *given) == calls


def samples(axes, count=3, **sizes):
    """The arguments, with different ones for each sample along the axes that are not None."""
    lengths = LENGTHS[: sizes.get("batch")]
    each = [(*problem(seed=i, **sizes), np.maximum(lengths - i, 0)) for i in range(count)]
    return [
        column[0] if axis is None else jax.tree.map(lambda *x, at=axis: np.stack(x, at), *column)
        for axis, column in zip(axes, zip(*each, strict=True), strict=True)
    ]


INPUTS, ENSEMBLE = (None, 2, None, 0), (0, None, 1, None)


@pytest.mark.parametrize("axes", [INPUTS, ENSEMBLE])
def test_the_gradient_of_a_vmap(axes):
    compare(lambda scan: with_gradients(jax.vmap(scan, axes)), *samples(axes))


@pytest.mark.parametrize("axes", [INPUTS, ENSEMBLE])
def test_the_vmap_of_a_gradient(axes):
    def transform(scan):
        return jax.vmap(jax.grad(loss_of(scan), (0, 1, 2)), axes)

    compare(transform, *samples(axes), calls=2)


def test_samples_with_shared_weights_become_more_sequences():
    axes = (None, 0, 0, 0)
    for batch, shape in ((4, "6x12x5"), (1, "3x6x5")):
        function, given = jax.vmap(positional(ours), axes), samples(axes, batch=batch)
        assert f"-> (tensor<{shape}xf32>" in jax.jit(function).lower(*given).as_text()
    compare(lambda scan: with_gradients(jax.vmap(scan, axes)), *given)


@pytest.mark.parametrize("ensemble_outside", [False, True])
def test_an_ensemble_over_many_batches(ensemble_outside):
    members, batches = (0, None, None, None), (None, 0, None, 0)
    outer, inner = (members, batches) if ensemble_outside else (batches, members)
    given = samples(members, 2, batch=1)[:1] + samples(batches, batch=1)[1:]
    compare(lambda scan: with_gradients(jax.vmap(jax.vmap(scan, inner), outer)), *given)


def test_a_vmap_of_no_samples():
    for axes in (INPUTS, ENSEMBLE):
        given = [
            each if axis is None else jax.tree.map(lambda x, at=axis: x.take([], at), each)
            for each, axis in zip(samples(axes), axes, strict=True)
        ]
        compare(partial(jax.vmap, in_axes=axes), *given)


def test_a_vmap_over_ragged_batches():
    p, x, h = problem()
    values, offsets = x[:3].reshape(2, 6, -1), np.array([[0, 1, 1, 4, 6], [0, 3, 4, 6, 6]])
    found = jax.vmap(lambda *parts: ours(p, rc.Ragged(*parts), h)[1])(values, offsets)
    expected = [ours(p, rc.Ragged(*parts), h)[1] for parts in zip(values, offsets, strict=True)]
    assert_close(found, np.stack(expected))


def forward_mode(function):
    return lambda p, x, *rest: jax.jvp(lambda p, x: function(p, x, *rest), (p, x), (p, x))[1]


def reverse_mode(function):
    return jax.grad(loss_of(function), (0, 1))


@pytest.mark.parametrize("inner", [forward_mode, reverse_mode])
@pytest.mark.parametrize("outer", [lambda function: function, forward_mode, reverse_mode])
def test_derivatives_of_derivatives(outer, inner):
    compare(lambda scan: outer(inner(scan)), *GIVEN)


def test_a_hessian_in_other_arguments_than_the_gradient():
    compare(lambda scan: jax.jacfwd(jax.jacrev(lambda *given: scan(*given)[1][0], 2), 1), *GIVEN)


def test_a_pullback_transposes():
    def transform(scan):
        def run(p, x, h, lengths):
            results, pullback = jax.vjp(lambda h: scan(p, x, h, lengths), h)
            return jax.linear_transpose(pullback, results)((h,))

        return run

    compare(transform, *GIVEN)


def test_inside_scan_and_checkpoint():
    def transform(scan):
        def chunks(p, x, h, lengths):
            step = jax.checkpoint(lambda h, chunk: scan(p, chunk, h, lengths)[::-1])
            return jax.lax.scan(step, h, jnp.stack([x, -x]))

        return with_gradients(chunks)

    compare(transform, *GIVEN)


def test_values_are_saved_only_where_they_are_read():
    function = jax.value_and_grad(jax.checkpoint(loss_of(ours)))
    text = jax.jit(function).lower(*problem()).as_text()
    results = [line.split("->")[1] for line in text.splitlines() if "@recurra_run" in line]
    assert sorted(each.count("ui8") for each in results) == [1, 1, 2]  # One is the workspace.


def test_a_branch_that_a_sample_does_not_take():
    """Its backward call gets zeros for saved values, which checkpoints would take for places."""

    def run(scan, **options):
        def branching(p, x, h, taken):
            loss = partial(loss_of(scan), mask=mask, reverse=True, **options)
            return jax.lax.cond(taken, loss, lambda p, x, h: x.sum(), p, x, h)

        function = jax.vmap(jax.grad(branching, (0, 1)), (None, None, None, 0))
        return jax.jit(function)(*problem(steps=300), np.array([True, False]))

    mask = np.tile(MASK, (50, 1))
    assert_close(run(ours, checkpoint=True), run(theirs))


def test_what_other_platforms_are_given(monkeypatch):
    """A CPU that has no handler is given the same."""
    monkeypatch.setattr(kernels, "are_registered", lambda: False)

    def transform(scan):
        gradient = jax.grad(loss_of(jax.vmap(scan, (0, None, None, None))), (0, 1))
        return jax.vmap(gradient, (None, 0, None, 0))

    given = samples(ENSEMBLE, 2, steps=7)[:1] + samples((None, 0, None, 0), steps=7)[1:]
    compare(transform, *given, calls=0)


def mesh_of(kind):
    return jax.make_mesh((2,), ("devices",), (kind,))


BY_SEQUENCE = (Split(), Split(None, "devices"), Split("devices"), Split("devices"))


def placed(mesh, given, splits):
    pairs = zip(given, splits, strict=True)
    return [jax.device_put(each, NamedSharding(mesh, split)) for each, split in pairs]


def with_resets(scan):
    return positional(partial(scan, resets=RESETS))


@cache
def on_one_device():
    return jax.jit(with_gradients(with_resets(theirs)))(*GIVEN)


@both_ways
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays(backend, kind):
    expected, mesh = on_one_device(), mesh_of(kind)
    with rc.backend(backend), jax.set_mesh(mesh):
        found = jax.jit(with_gradients(with_resets(ours)))(*placed(mesh, GIVEN, BY_SEQUENCE))
    assert_close(found, expected)
    assert kind is AxisType.Auto or found[0][0].sharding.spec[1] == "devices"


def test_sharded_arrays_with_no_mesh_in_force():
    splits = (Split(), Split(None, "devices"), Split(), Split())
    found = positional(ours)(*placed(mesh_of(AxisType.Explicit), GIVEN, splits))
    assert_close(found, positional(ours)(*GIVEN))


@both_ways
def test_shard_map(backend):
    mesh = mesh_of(AxisType.Auto)
    split = jax.shard_map(
        lambda p, x, h, lengths, resets: ours(p, x, h, lengths=lengths, resets=resets),
        mesh=mesh,
        in_specs=(*BY_SEQUENCE, BY_SEQUENCE[1]),
        out_specs=BY_SEQUENCE[1:3],
    )
    with rc.backend(backend):
        found = jax.jit(with_gradients(split))(*GIVEN, RESETS)
    assert_close(found, on_one_device())


@pytest.mark.parametrize("axes", [(None, 0, None, 0), (0, None, None, None)])
def test_a_vmap_over_devices(axes):
    def transform(scan):
        vmapped = jax.vmap(jax.grad(loss_of(scan)), axes)
        return lambda *given: (with_gradients(jax.vmap(scan, axes))(*given), vmapped(*given))

    given, mesh = samples(axes, 2), mesh_of(AxisType.Explicit)
    expected = jax.jit(transform(positional(theirs)))(*given)
    splits = [Split() if axis is None else Split("devices") for axis in axes]
    with jax.set_mesh(mesh):
        assert_close(jax.jit(transform(positional(ours)))(*placed(mesh, given, splits)), expected)
