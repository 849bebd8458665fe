"""Kernels against the interpreter, and gradients against finite differences, on random cells."""

from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import optree
import pytest
from guards import guard_everything
from random_cells import FIELDS, OPERATIONS, is_deep, random_call, random_cell
from support import TOLERANCE, assert_same_bits, normal, plain, random_like, restrided

import recurra as rc
from recurra.arguments import Options
from recurra.backends import interpreter
from recurra.backends.cpu import arenas, executable, launches, libraries
from recurra.backends.cpu.split import Cost
from recurra.backends.cpu.target import Caches, host_targets
from recurra.compiler import primitives, prologue, stages
from recurra.compiler.primitives import ELEMENTWISE, STRUCTURAL
from recurra.network import network_of

QUICK = range(len(OPERATIONS))
SOAK = range(1000, 6000)


@pytest.fixture(autouse=True)
def _fresh_networks():
    """A network remembers its gradients, its routines and its calls' splits."""
    network_of.cache_clear()
    yield
    network_of.cache_clear()


class Trial(NamedTuple):
    """How a call is run, as far as that changes its kernels."""

    target: str
    dtype: str
    wrt: list[str]
    checkpoint: bool
    inference: str | None
    small_caches: bool

    @classmethod
    def of(cls, seed):
        random = np.random.default_rng([seed, 2])
        some = [name for name in FIELDS if random.random() < 0.5]
        return cls(
            target=str(random.choice([target.name for target in host_targets()])),
            dtype=str(random.choice(["float32", "float64"])),
            wrt=some if some and random.random() < 0.4 else list(FIELDS),
            checkpoint=bool(random.random() < 0.2),
            inference=random.choice([None, "scan", "frozen"], p=[0.7, 0.15, 0.15]),
            small_caches=bool(random.random() < 0.2) or is_deep(seed),
        )


def arrays(nest):
    return optree.tree_map(plain, nest)


def draw_cotangents(random, call):
    """Some are absent, and those of rows that are not computed are NaN."""
    with rc.backend("interpreter"):
        cotangents = random_like(random, call.run(rc.scan))
    for leaf in optree.tree_leaves(cotangents[0]):
        leaf[~call.live] = np.nan
    leaves, tree = optree.tree_flatten(cotangents)
    absent = random.random(len(leaves)) < random.choice([0, 0, 0.5])
    absent[random.integers(len(leaves))] = False
    return tree.unflatten(None if gone else x for x, gone in zip(leaves, absent, strict=True))


def differentiate(call, values, cotangents, **options):
    results, pullback = call.run(rc.vjp, values, **options)
    return arrays((results, pullback(*cotangents)._asdict()))


def moved(values, direction, distance):
    return optree.tree_map(lambda x, way: x + distance * way, values, direction)


def assert_finite_differences(call, cotangents, gradients, random):
    """Along one direction in all the arguments that have a gradient."""
    wanted = {name: nest for name, nest in call.values.items() if gradients[name] is not None}
    direction = random_like(random, wanted)
    terms = optree.tree_leaves(
        optree.tree_map(np.multiply, direction, {x: gradients[x] for x in wanted})
    )
    slope, size = sum(map(np.sum, terms)), np.sqrt(sum(np.sum(each**2) for each in terms))

    def results(distance):
        with rc.backend("interpreter"):
            return arrays(call.run(rc.scan, call.values | moved(wanted, direction, distance)))

    def change(seed, after, before):
        return 0 if seed is None else np.nansum(seed * (after - before))

    # A kink within one distance spoils that estimate, but a wrong gradient is wrong at them all.
    estimates = []
    for distance in (1e-6, 1e-7, 1e-8, 1e-9):
        ends = results(distance), results(-distance)
        changes = optree.tree_map(change, cotangents, *ends, none_is_leaf=True)
        estimates.append(sum(optree.tree_leaves(changes)) / (2 * distance))
        if abs(estimates[-1] - slope) <= 1e-5 * size + 1e-7:
            return
    raise AssertionError(f"the gradient gives a slope of {slope}, finite differences {estimates}")


def allowed_errors(call, trial, cotangents, expected, random):
    """Float32 may also err as NumPy's does, and by as much as a nudge of the arguments changes.

    Both are small, unless a sum cancels or a value is so near a kink that rounding may cross it.
    """

    def widened(allowed, factor, values):
        seeds = optree.tree_map(lambda x: x.astype(optree.tree_leaves(values)[0].dtype), cotangents)
        with rc.backend("interpreter"):
            near = differentiate(call, values, seeds, wrt=trial.wrt)
        return optree.tree_map(
            lambda error, x, y: error + factor * abs(x - y).max(initial=0), allowed, near, expected
        )

    fraction = TOLERANCE[np.dtype(trial.dtype)]
    # A gradient can be zero but for rounding, hence the floor.
    allowed = optree.tree_map(lambda x: fraction * (abs(x).max(initial=0) + 0.1), expected)
    if trial.dtype == "float64":
        return allowed
    direction = random_like(random, call.values)
    for distance in (-2e-6, 2e-6):
        allowed = widened(allowed, 1, moved(call.values, direction, distance))
    return widened(allowed, 5, optree.tree_map(np.float32, call.values))


def assert_within(found, expected, allowed, dtype):
    def compare(path, wanted, got, error):
        assert (got.shape, got.dtype) == (wanted.shape, dtype), path
        assert np.isfinite(wanted).all(), path
        assert (worst := np.abs(got - wanted).max(initial=0)) <= error, (path, worst, error)

    optree.tree_map_with_path(compare, expected, found, allowed)


@contextmanager
def circumstances(random, trial, at_end):
    """With guard pages come short windows, and threads for calls too small to be given any."""
    way, window = random.integers(6), int(random.choice([1, 2, 5, 1000]))

    def any_split(cost, extent, pool):
        ways = list(cost._ways(extent, pool.allowed, cycles=1e12))
        return ways[way % len(ways)]

    network_of.cache_clear()
    rc.set_num_threads(int(random.integers(2, 5) if at_end is None else random.integers(1, 4)))
    with pytest.MonkeyPatch.context() as patch, rc.backend(trial.target):
        if trial.small_caches:
            patch.setattr(executable, "host_caches", lambda: Caches(16 << 10, 16 << 10))
        if at_end is not None:
            guard_everything(patch, at_end)
            patch.setattr(Cost, "split", any_split)
            patch.setattr(launches, "window_steps", lambda *_: window)
            patch.setattr(arenas, "_checkpoints", lambda rows, _: rows // window + 1)
        yield


def frozen_scan(cell, params, inputs, state, **options):
    start = optree.tree_map(lambda x: np.zeros(x.shape[-1], x.dtype), state)
    if not optree.tree_leaves((params, state)):  # A layer takes its type from these.
        params = {"unused": np.zeros(1, plain(optree.tree_leaves(inputs)[0]).dtype)}
    layer = rc.Layer(cell, params, start)
    layer.explain(inputs, state, **options)
    return layer.freeze()(inputs, state, **options)


def assert_contained(call, run, clean, random):
    """NaN and infinities in one sequence give what NumPy does, and change no bit of another."""
    owners, victim = call.owners, random.integers(call.batch)

    def spoiled(array, chosen):
        specials = random.choice([np.nan, np.inf, -np.inf], array.shape).astype(array.dtype)
        return np.where(chosen[..., None] & (random.random(array.shape) < 0.2), specials, array)

    def of_others(results, gradients):
        (outputs, final), rows = results, gradients["inputs"]
        starts = [gradients[name] for name in ("state", "static", "reset_state")]
        per_sequence = [x for x in optree.tree_leaves((final, starts)) if x.ndim == 2]
        per_step = optree.tree_leaves((outputs, rows))
        return [x[owners != victim] for x in per_step], [
            np.delete(x, victim, 0) for x in per_sequence
        ]

    inputs = optree.tree_map(lambda x: spoiled(x, owners == victim), call.values["inputs"])
    values = call.values | {"inputs": inputs}
    found = run(values)
    assert_same_bits(of_others(*found), of_others(*clean))
    with rc.backend("interpreter"):
        expected = arrays(call.run(rc.scan, values))
    assert_same_bits(*(optree.tree_map(specials_of, each) for each in (found[0], expected)))


def specials_of(array):
    return np.nan_to_num(np.where(np.isfinite(array), 0, array), nan=2, posinf=1, neginf=-1)


def check_random_cell(seed):
    random, call, trial = np.random.default_rng([seed, 3]), random_call(seed), Trial.of(seed)
    cotangents = draw_cotangents(random, call)
    with rc.backend("interpreter"):
        expected = differentiate(call, call.values, cotangents, wrt=trial.wrt)
    assert_finite_differences(call, cotangents, expected[1], random)
    allowed = allowed_errors(call, trial, cotangents, expected, random)

    def scattered(x):
        is_array = isinstance(x, np.ndarray)
        return (
            restrided(random, x.astype(trial.dtype) if x.dtype.kind == "f" else x)
            if is_array
            else x
        )

    values, cotangents, options = optree.tree_map(
        scattered, (call.values, cotangents, call.options)
    )
    call = call._replace(values=values, options=options)
    run = partial(
        differentiate, call, cotangents=cotangents, wrt=trial.wrt, checkpoint=trial.checkpoint
    )
    for at_end in (None, False, True):
        with circumstances(random, trial, at_end):
            assert_within(found := run(values), expected, allowed, trial.dtype)
            if trial.inference:
                results = call.run(rc.scan if trial.inference == "scan" else frozen_scan)
                assert_within(arrays(results), expected[0], allowed[0], trial.dtype)
            if at_end:
                assert_contained(call, run, found, random)


@pytest.mark.parametrize("seed", QUICK)
def test_kernels_match_the_interpreter(seed):
    check_random_cell(seed)


@pytest.mark.soak
@pytest.mark.parametrize("seed", SOAK)
def test_thousands_of_cells(monkeypatch, seed):
    # No kernel is used twice, and a full cache is slow to prune.
    monkeypatch.setattr(libraries, "cached", lambda _, build: build())
    if seed % 8 == 3:  # So that a short cell is cut up as a long one would be.
        monkeypatch.setattr(stages, "_MOST_NODES", 3)
    check_random_cell(seed)


def test_the_quick_cells_have_every_primitive(monkeypatch):
    """Elementwise ones count only in a forward step, since kernels do no work on parameters."""

    def kinds_in(module, run):
        def noting(library, order, *values):
            kinds.update(node.kind for node in order)
            return primitives.evaluate(library, order, *values)

        kinds = set()
        with monkeypatch.context() as patch, rc.backend("interpreter"):
            patch.setattr(module, "evaluate", noting)
            run()
        return kinds

    in_steps, in_prologues = set(), set()
    for seed in QUICK:
        call = random_call(seed)
        cotangents, wrt = draw_cotangents(np.random.default_rng(0), call), Trial.of(seed).wrt
        in_steps |= kinds_in(interpreter, partial(call.run, rc.scan))
        in_prologues |= kinds_in(prologue, partial(differentiate, call, None, cotangents, wrt=wrt))
    assert ELEMENTWISE.keys() - in_steps == set()
    assert STRUCTURAL.keys() - in_steps == {"matmul", "view", "scatter"}
    assert {"matmul", "view", "scatter"} <= in_prologues


def test_the_quick_trials_have_every_option():
    calls, trials = list(map(random_call, QUICK)), list(map(Trial.of, QUICK))
    targets = {target.name for target in host_targets()}
    assert {(x.target, x.dtype) for x in trials} == {*product(targets, ["float32", "float64"])}
    assert {x.inference for x in trials} == {None, "scan", "frozen"}
    assert {x.checkpoint for x in trials} == {x.small_caches for x in trials} == {False, True}
    given = {name for call in calls for name in call.arguments()[1]}
    assert given == Options.__annotations__.keys() - {"checkpoint"}
    assert any(call.offsets is not None for call in calls)
    widths = {x.shape[-1] for call in calls for x in optree.tree_leaves(call.values["state"])}
    assert min(widths) == 1
    assert max(widths) > 64


def test_a_quick_cell_is_large_enough_to_be_given_threads(monkeypatch):
    split, splits = Cost.split, []
    monkeypatch.setattr(Cost, "split", lambda *given: splits.append(split(*given)) or splits[-1])
    rc.set_num_threads(2)
    for call in map(random_call, QUICK):
        if call.is_large:
            call.run(rc.explain, wrt=FIELDS)
    assert max(each.threads for each in splits) == 2


@pytest.mark.parametrize("kind", ["erf", "power", "minimum", "straight_through"])
def test_finite_differences_notice_a_derivative_that_is_slightly_wrong(monkeypatch, kind):
    right = ELEMENTWISE[kind]

    def derivative(cotangent, *values):
        return right.derivative(cotangent * 1.01, *values)

    def check_all():
        for seed in QUICK:
            random, call = np.random.default_rng(seed), random_call(seed)
            if not call.is_large:
                cotangents = draw_cotangents(random, call)
                gradients = differentiate(call, None, cotangents)[1]
                assert_finite_differences(call, cotangents, gradients, random)

    monkeypatch.setitem(ELEMENTWISE, kind, right._replace(derivative=derivative))
    with rc.backend("interpreter"), pytest.raises(AssertionError, match="gives a slope"):
        check_all()


@pytest.mark.parametrize("seed", range(6))
def test_a_frozen_cell_gives_the_same_bits_in_any_batch(seed):
    random = np.random.default_rng([seed, 2])
    params, state = normal(random, 8000, np.float32, 0.3), (np.ones(9, np.float32),) * 2
    layer = rc.Layer(random_cell(seed), params, state)
    x, static = tuple(normal(random, (2, 3, 12, 20))), np.ones(5)
    layer.explain(x, static=static)
    frozen = layer.freeze()
    outputs, _ = frozen(x, static=static)
    alone, _ = frozen(tuple(each[:, :1] for each in x), static=static)
    assert_same_bits(alone, optree.tree_map(lambda each: each[:, :1], outputs))
