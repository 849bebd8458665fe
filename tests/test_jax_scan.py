"""`scan`, `vjp` and `explain` on JAX's arrays, in kernels and under lax.scan."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import (
    BATCH,
    HIDDEN,
    INPUT,
    LENGTHS,
    MASK,
    RESETS,
    STEPS,
    assert_close,
    both_ways,
    gated,
    gated_in_jax,
    kernel_calls,
    loss_of,
    normal,
    ours,
    problem,
    theirs,
    with_gradients,
)

import recurra as rc
from recurra.compiler.primitives import ELEMENTWISE
from recurra.compiler.views import View
from recurra.hosts.jax.library import JaxLibrary

ROWS = {"lengths": LENGTHS, "mask": MASK, "resets": RESETS}
OFFSETS = np.cumsum([0, *LENGTHS])
PRESENT = np.arange(STEPS)[:, None] < LENGTHS


def end_to_end(dense):
    return dense.swapaxes(0, 1)[PRESENT.T]


def results_of(scan, names, reverse):
    def run(p, x, h, fresh, rows):
        return scan(p, x, h, reset_state=fresh, reverse=reverse, **rows)

    rows = {name: ROWS[name] for name in names}
    return jax.jit(with_gradients(run, 4))(*problem(), normal(HIDDEN), rows)


expected_results = cache(partial(results_of, theirs))


@both_ways
@pytest.mark.parametrize(
    ("names", "reverse"),
    [((), True), (("resets",), False), ((*ROWS,), False), ((*ROWS,), True)],
)
def test_values_and_gradients(backend, names, reverse):
    with rc.backend(backend):
        assert_close(results_of(ours, names, reverse), expected_results(names, reverse))


def test_eager_calls_and_float64():
    with jax.enable_x64():
        given = jax.device_put(problem(np.float64))
        expected = jax.jit(with_gradients(theirs))(*given, **ROWS)
        assert_close(with_gradients(ours)(*given, **ROWS), expected, 1e-12)
        assert_close(ours(*given, **ROWS | {"lengths": LENGTHS.tolist()}), expected[0], 1e-12)
        with jax.disable_jit():
            assert_close(ours(*given, **jax.device_put(ROWS)), expected[0], 1e-12)


def test_new_rows_trace_nothing_again():
    traces = []

    @jax.jit
    def run(rows):  # The floats are all NumPy's.
        traces.append(rows)
        return ours(*problem(), **rows)

    for rows in (ROWS, {"lengths": LENGTHS[::-1], "mask": ~MASK, "resets": ~RESETS}):
        assert_close(run(rows), ours(*problem(), **rows))
    assert len(traces) == 1


@both_ways
def test_padding_reaches_no_gradient(backend):
    def cell(p, x, h):
        return gated(p, rc.log(x) * p["b"][:INPUT], h)

    p, x, h = problem()
    x = np.where((MASK & PRESENT)[..., None], np.abs(x), np.nan)
    flags = {"mask": np.where(PRESENT, MASK, np.nan), "resets": np.where(PRESENT, RESETS, 7)}
    results, pullback = rc.vjp(cell, p, x, h, **ROWS)
    expected = results, tuple(pullback(*map(np.cos, results))[:3])
    with rc.backend(backend):
        run = jax.jit(with_gradients(partial(rc.scan, cell)))
        assert_close(run(p, x, h, lengths=LENGTHS, **flags), expected)


@both_ways
def test_nests_static_values_captures_and_work_on_parameters(backend):
    def cell(gain, p, x, state, static):
        turned = rc.tanh(p["u"])[::-1, 1::2].T
        h = rc.tanh(x["a"] @ p["w"][:, :HIDDEN] + state[0] @ turned + static @ p["w"][:, HIDDEN:])
        h = rc.layer_norm(h) * gain * p["rate"] + x["b"]
        return {"h": h, "none": None}, (h, state[1] + h.max())

    def run(p, x, state, static, gain, wrapper=rc.scan):
        options = {"static": static, "lengths": LENGTHS, "batch_first": True}
        return wrapper(partial(cell, gain), p, x, state, **options)

    p, x, h = problem()
    p["rate"], gain = np.float32(0.5), normal(HIDDEN)
    x = {"a": x.swapaxes(0, 1), "b": normal(BATCH, STEPS, 1)}
    given = (p, x, (h, normal(1)), normal(BATCH, INPUT))
    results, pullback = run(*given, gain, rc.vjp)
    expected = tuple(pullback(*jax.tree.map(np.cos, results))[:4])
    with rc.backend(backend):
        found, (*gradients, of_gain) = jax.jit(with_gradients(run, 5))(*given, gain)
    assert_close((found, tuple(gradients)), (results, expected))
    # The gain and the rate are factors of one product.
    np.testing.assert_allclose(of_gain @ gain, expected[0]["rate"] * 0.5, rtol=1e-4)


@both_ways
def test_generation(backend):
    def run(p, h):
        return rc.scan(lambda p, _, h: gated(p, h[:INPUT], h), p, None, h, steps=STEPS)

    p, x, h = problem()
    reference = partial(theirs, x=x, cell=lambda p, _, h: gated_in_jax(p, h[:, :INPUT], h))
    with rc.backend(backend):
        found = jax.jit(with_gradients(run, 2))(p, h)
    assert_close(found, jax.jit(with_gradients(lambda p, h: reference(p, h=h), 2))(p, h))


@both_ways
@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_nothing_to_do(backend, steps, batch):
    given, rows = problem(steps=steps, batch=batch), {"mask": np.ones((steps, batch), bool)}
    rows["lengths"] = np.zeros(batch, int)
    with rc.backend(backend):
        found = jax.jit(with_gradients(ours))(*given, **rows)
    p, x, h = given
    zeros = jax.tree.map(np.zeros_like, (p, x))
    assert_close(found, ((np.zeros((steps, batch, HIDDEN), np.float32), h), (*zeros, np.cos(h))))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_long_batches_with_few_of_their_rows_taken(threads, checkpoint):
    """Memory and threads are shared out for every row, and windows then hold fewer."""
    rc.set_num_threads(threads)
    p, x, h = problem(steps=700, batch=70)
    run = jax.jit(with_gradients(partial(ours, checkpoint=checkpoint, reverse=True)))
    random = np.random.default_rng(0)
    for lengths in (random.integers(0, 701, 70), np.eye(70, dtype=int)[5] * 700, np.zeros(70, int)):
        results, pullback = rc.vjp(gated, p, x, h, lengths=lengths, reverse=True)
        expected = results, tuple(pullback(*map(np.cos, results))[:3])
        assert_close(run(p, x, h, lengths=lengths), expected, 1e-4)


def test_checkpoints_save_less():
    def saved(**options):
        kept = jax.eval_shape(lambda *given: jax.vjp(partial(ours, **options), *given)[1], *given)
        return sum(each.size for each in jax.tree.leaves(kept) if each.dtype == np.uint8)

    given = problem(steps=4000)
    assert 0 < 20 * saved(checkpoint=True) < saved()


@both_ways
def test_ragged(backend):
    def run(p, values, h, offsets, mask, **options):
        rows = {"mask": mask, "resets": end_to_end(RESETS), "reverse": True}
        outputs, final = ours(p, rc.Ragged(values, offsets), h, **rows, **options)
        return outputs.values, final

    def in_numpy(*given):
        results, pullback = rc.vjp(gated, *given, reverse=True, **ROWS)
        of_p, of_x, of_h = pullback(*map(np.cos, results))[:3]
        return (end_to_end(results[0]), results[1]), (of_p, end_to_end(of_x), of_h)

    p, x, h = problem()
    expected, values = in_numpy(p, x, h), end_to_end(x)
    results = expected[0]
    mask = rc.Ragged(end_to_end(MASK), OFFSETS)
    with rc.backend(backend):
        assert_close(run(p, jnp.asarray(values), h, OFFSETS, mask), results)
        assert_close(jax.jit(partial(run, steps=STEPS))(p, values, h, OFFSETS, mask), results)
        assert_close(jax.jit(with_gradients(run))(p, values, h, OFFSETS, mask), expected)


def test_a_ragged_is_a_pytree():
    p, x, h = problem()
    given = rc.Ragged.from_list([x[:length, b] for b, length in enumerate(LENGTHS)])
    found, expected = jax.jit(ours)(p, given, h)[0], ours(p, given, h)[0]
    assert found.lengths.tolist() == LENGTHS.tolist()
    assert repr(found) == repr(expected)
    assert_close([*found, found[[3, 0]].values], [*expected, expected[[3, 0]].values])
    assert_close(
        ours(p, found.with_values(jnp.asarray(given.values)), h)[0].values, expected.values
    )
    assert jax.eval_shape(ours, p, given, h)[0].values.shape == (14, HIDDEN)
    with pytest.raises(rc.DTypeError, match="offsets are traced"):
        jax.jit(lambda ragged: ragged[0])(given)


def test_a_ragged_prints_whatever_jax_puts_in_it():
    given = rc.Ragged(normal(3, 1), [0, 1, 3])
    assert repr(jax.grad(lambda x: x.values.sum(), allow_int=True)(given)).startswith("Ragged(")
    for change in (np.shape, np.sum, lambda x: x[None], lambda x: x if x.ndim == 1 else None):
        assert repr(jax.tree.map(change, given)).startswith("Ragged(")


@both_ways
@pytest.mark.parametrize("batch", [0, 2])
def test_a_ragged_with_no_rows(backend, batch):
    def run(p, values, h, offsets):
        outputs, final = ours(p, rc.Ragged(values, offsets), h, steps=STEPS)
        return outputs.values, final

    (p, _, h), values = problem(batch=batch), normal(0, INPUT)
    with rc.backend(backend):
        found = jax.jit(with_gradients(run))(p, values, h, np.zeros(batch + 1, int))
    zeros = jax.tree.map(np.zeros_like, p)
    assert_close(found, ((normal(0, HIDDEN), h), (zeros, values, np.cos(h))))


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(40))
def test_random_calls_against_numpy(seed):
    """Launches are sized before the rows are known, so try rows of every density."""
    random = np.random.default_rng(seed)
    hidden, steps, batch = (int(random.choice(x)) for x in ([5, 600], [1, 9, 130], [1, 3, 37]))
    shapes = {"w": (INPUT, 2 * hidden), "u": (hidden, 2 * hidden), "b": (2 * hidden,)}
    p = {name: normal(*shape) / hidden**0.5 for name, shape in shapes.items()}
    is_ragged, reverse, checkpoint = map(bool, random.integers(2, size=3))
    options = {"reverse": reverse, "checkpoint": checkpoint}
    rc.set_num_threads(int(random.integers(1, 5)))

    def pack(x, offsets):
        return rc.Ragged(x, offsets) if is_ragged else x

    def bare(nest):
        return tuple(each.values if type(each) is rc.Ragged else each for each in nest)

    def run(p, x, h, offsets, **rows):
        bound = {"steps": steps * batch} if is_ragged and seed % 2 else {}
        return bare(ours(p, pack(x, offsets), h, **rows, **options, **bound))

    leading, run = (steps * batch,) if is_ragged else (steps, batch), jax.jit(with_gradients(run))
    x, h = normal(*leading, INPUT), normal(batch, hidden)
    for share in (0, 0.05, 0.6, 1):
        cuts = random.integers(0, 1 + int(share * steps * batch), batch - 1)
        offsets = np.array([0, *np.sort(cuts), steps * batch])
        rows = {"mask": random.random(leading) < share, "resets": random.random(leading) < 0.1}
        rows |= {} if is_ragged else {"lengths": random.integers(0, steps + 1, batch)}
        results, pullback = rc.vjp(gated, p, pack(x, offsets), h, **rows, **options)
        expected = bare(results), bare(pullback(*map(np.cos, bare(results)))[:3])
        assert_close(run(p, x, h, offsets, **rows), expected, 1e-4)


@pytest.mark.parametrize("ragged", [False, True])
def test_vjp(ragged):
    def run(p, x, h, seed):
        results, pullback = rc.vjp(gated, p, x, h, wrt=("params", "inputs"))
        found = pullback(results[0], seed)
        assert found.state is None
        return [getattr(each, "values", each) for each in (results[0], found.inputs)], found.params

    p, x, h = problem()
    given = (p, rc.Ragged(end_to_end(x), OFFSETS) if ragged else x, h, normal(HIDDEN))
    assert_close(jax.jit(run)(*given), run(*given))


def test_an_unused_result_sends_back_not_even_zero():
    def cell(p, x, h):
        h = gated(p, x, h)[1]
        return rc.sqrt(h - h), h

    found = jax.jit(jax.grad(lambda *given: rc.scan(cell, *given)[1].sum()))(*problem())
    assert_close(found, jax.jit(jax.grad(lambda *given: theirs(*given)[1].sum()))(*problem()))


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_computed_in_float32(half):
    narrow = jax.tree.map(lambda x: jnp.asarray(x.astype(half)), problem())
    wide = jax.tree.map(lambda x: np.asarray(x, np.float32), narrow)
    results, gradients = jax.jit(with_gradients(ours))(*narrow, mask=MASK.astype(half))
    assert_close(results, tuple(x.astype(half) for x in ours(*wide, mask=MASK)), 1e-6)
    assert {each.dtype for each in jax.tree.leaves(gradients)} == {np.dtype(half)}
    found = ours(*narrow[:2], jnp.asarray(wide[2]), mask=jnp.asarray(MASK.astype(half)))
    assert [each.dtype for each in found] == [half, np.float32]


def test_python_numbers_take_the_type_of_the_arrays():
    def run(p, x, h, gain):
        return rc.scan(lambda p, x, h: gated(p, x * p["rate"] * gain, h), p, x, h)

    p, x, h = problem()
    with jax.enable_x64():
        assert_close(jax.jit(run)(p | {"rate": 0.5}, x, h, 3.0), ours(p, x * 1.5, h))


def test_the_strict_settings_of_jax():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        for backend in ("cpu", "interpreter"):
            with rc.backend(backend):
                run = jax.grad(loss_of(lambda *given, **rows: ours(*given, **rows)))
                jax.eval_shape(run, *problem(), **ROWS | {"mask": MASK.astype(np.float32)})


def test_every_primitive_has_the_meaning_and_the_kinks_of_the_kernels():
    functions = {
        kind: lambda x, y, kind=kind, arity=primitive.arity: rc.compiler.values.elementwise(
            kind, *(x, y, x * y)[:arity]
        )
        for kind, primitive in ELEMENTWISE.items()
    }

    def cell(_, given, state):
        return {kind: each(*given[kind]) for kind, each in functions.items()}, state

    x, y = np.float32([[[0, 0, 1, 2, -1, 0.5]]]), np.float32([[[0, 2, 1, 0, 2, -3]]])
    inputs = dict.fromkeys(functions, (x, y))
    with rc.backend("interpreter"):
        (expected, _), pullback = rc.vjp(cell, None, inputs, ())
        seeds = jax.tree.map(np.ones_like, expected)

        @jax.jit
        def run(inputs):
            found, pull = jax.vjp(lambda inputs: rc.scan(cell, None, inputs, ())[0], inputs)
            return found, pull(seeds)[0]

        pairs = map(jax.tree.leaves_with_path, (run(inputs), (expected, pullback(seeds).inputs)))
    for (path, got), (_, wanted) in zip(*pairs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, err_msg=str(path))


def test_views_read_what_numpy_reads():
    array, whole = normal(4, 6, 5), View.whole((4, 6, 5))
    views = [
        whole.permute((2, 0, 1)).select((slice(None, None, -2), slice(1, 4), slice(0, 6, 5))),
        whole.select((3, None, slice(None, 1, -1), 4)),
        whole.select((1, 2, 3)),
        whole.reshape((8, 15)).select((slice(5, 8), slice(1, 15, 13))).transpose(),
        View((3, 4), (2, 3), 1),
    ]
    library = JaxLibrary(np.dtype(np.float32))
    found = jax.jit(lambda array: [library.read(view, array) for view in views])(array)
    assert_close(found, [view.read(array) for view in views], 0)


def test_the_platform_is_chosen_when_a_call_is_lowered():
    gradient = jax.value_and_grad(loss_of(ours))
    assert kernel_calls(ours, *problem()) == 1
    assert kernel_calls(gradient, *problem()) == 2
    assert kernel_calls(gradient, *problem(), platform="tpu") == 0
    with rc.backend("interpreter"):
        assert kernel_calls(partial(gradient), *problem()) == 0


def test_explain():
    texts = []
    jax.eval_shape(
        lambda *given, **rows: texts.append(rc.explain(gated, *given, wrt="params", **rows)),
        *problem(),
        **ROWS,
    )
    heading, _, rest = texts[0].partition("\n")
    assert heading == "JAX: on the CPU, the kernels below; elsewhere, lax.scan"
    assert rest == rc.explain(gated, *problem(), wrt="params")
