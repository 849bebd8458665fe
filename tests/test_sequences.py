"""Lengths, masks, resets, directions, static values, generation and ragged batches."""

import numpy as np
import optree
import pytest
import torch
from support import assert_close, assert_same_bits, check_against_loop, normal, random_like

import recurra as rc

I, H, S = 3, 5, 2  # noqa: E741


def cell(p, x, state, static, tanh=rc.tanh):
    h, c = state
    c = 0.5 * c + x @ p["w"] + tanh(static @ p["s"]) * h
    h = tanh(h @ p["u"] + c) * static[:1]
    return h, (h, c)


def reference(*arguments):
    return cell(*arguments, tanh=torch.tanh)


def draw(random, steps, batch):
    params = {"w": normal(random, (I, H)), "u": normal(random, (H, H)), "s": normal(random, (S, H))}

    def rows(width):
        return normal(random, (batch, width) if random.integers(3) else width)

    options = {"static": rows(S), "reverse": bool(random.integers(2))}
    if random.integers(2):
        options["lengths"] = random.integers(0, steps + 1, batch)
    if random.integers(2):
        options["mask"] = random.random((steps, batch)) < 0.6
    if random.integers(3):
        options["resets"] = random.random((steps, batch)) < 0.3
    if random.integers(2):
        options["reset_state"] = (rows(H), rows(H))
    return params, normal(random, (steps, batch, I)), (rows(H), rows(H)), options


@pytest.mark.parametrize("seed", range(40))
def test_every_keyword_together(each_backend, seed):
    random = np.random.default_rng(seed)
    *arguments, options = draw(random, *random.integers(0, 12, 2))
    check_against_loop(cell, reference, *arguments, **options)


@pytest.mark.parametrize("seed", range(12))
def test_layouts_agree(each_backend, seed):
    """Batch-major and ragged calls give what the time-major call does, gradients included."""
    random = np.random.default_rng(seed)
    params, x, state, options = draw(random, 7, 6)
    lengths = options["lengths"] = random.integers(0, 8, 6)
    expected, pullback = rc.vjp(cell, params, x, state, **options)
    d_outputs, d_final = random_like(random, expected)
    wanted = pullback(d_outputs, d_final)

    def ragged(array):
        return rc.Ragged.from_list([array[:n, b] for b, n in enumerate(lengths)])

    for convert, changes in (
        (lambda array: array.swapaxes(0, 1).copy(), {"batch_first": True}),
        (ragged, {"lengths": None}),
    ):
        changes |= {name: convert(options[name]) for name in ("mask", "resets") if name in options}
        results, pullback = rc.vjp(cell, params, convert(x), state, **options | changes)
        assert type(results[0]) is type(convert(x))
        assert_close(results, (convert(expected[0]), expected[1]))
        found = pullback(convert(d_outputs), d_final)
        assert_close(found, wanted._replace(inputs=convert(wanted.inputs)))


@pytest.mark.parametrize("reverse", [False, True])
def test_what_lies_in_the_padding_never_matters(each_backend, reverse):
    def logarithmic(p, x, h, static):
        h = rc.tanh(rc.log(x) @ p + h * rc.sqrt(static))
        return h, h

    random = np.random.default_rng(0)
    p, x, static = normal(random, (I, H)), random.random((6, 4, I)), random.random((4, H))
    lengths, mask = np.array([6, 0, 3, 5]), random.random((6, 4)) < 0.7
    dead = ~mask | (np.arange(6)[:, None] >= lengths)
    d_outputs = normal(random, (6, 4, H))

    def run():
        options = {"lengths": lengths, "mask": mask, "static": static, "reverse": reverse}
        results, pullback = rc.vjp(logarithmic, p, x, np.ones(H), **options)
        return results, pullback(d_outputs, results[1])

    clean = run()
    x[dead] = d_outputs[dead] = static[1] = np.nan
    assert_same_bits(run(), clean)
    assert all(np.isfinite(leaf).all() for leaf in optree.tree_leaves(clean))
    assert not clean[0][0][dead].any()
    assert not clean[1].inputs[dead].any()


def counter(_, x, total):
    return total + x, total + x


def test_where_resets_fall(each_backend):
    x, start, fresh = np.ones((4, 1, 1)), np.array([100.0]), np.array([10.0])
    resets = np.array([[1], [0], [1], [0]])

    def run(**options):
        outputs, final = rc.scan(
            counter, None, x, start, resets=resets, reset_state=fresh, **options
        )
        return outputs.ravel().tolist(), final.item()

    assert run() == ([11, 12, 11, 12], 12)
    assert run(reverse=True) == ([12, 11, 102, 101], 12)
    assert run(mask=[[1], [1], [0], [0]]) == ([11, 12, 0, 0], 10)
    assert run(lengths=[2]) == ([11, 12, 0, 0], 12)
    assert run(lengths=[0]) == ([0, 0, 0, 0], 100)


def test_generation(each_backend):
    def fibonacci(_, x, state):
        assert x is None
        return state[0], (state[1], state[0] + state[1])

    start = (np.array([[0.0], [2.0]]), np.ones(1))
    (outputs, _), pullback = rc.vjp(fibonacci, None, None, start, steps=6, lengths=[6, 4])
    assert outputs[..., 0].T.tolist() == [[0, 1, 1, 2, 3, 5], [2, 1, 3, 4, 0, 0]]
    found = pullback(np.ones_like(outputs))
    assert (found.state[0].tolist(), found.state[1].tolist()) == ([[8], [3]], [16])
    assert rc.scan(fibonacci, None, None, (np.ones(1),) * 2, steps=2, lengths=[1] * 3)[0].shape == (
        2,
        3,
        1,
    )


def test_no_state(each_backend):
    x = normal(np.random.default_rng(0), (4, 3, 2))
    outputs, final = rc.scan(lambda p, x, _: (x["a"] * x["b"], None), None, {"a": x, "b": x}, None)
    assert final is None
    assert_close(outputs, x * x)


def test_integers_are_cast_and_get_no_gradient(each_backend):
    x, start = np.arange(6).reshape(3, 2, 1), np.zeros(1, np.float32)
    (outputs, _), pullback = rc.vjp(lambda p, x, h: counter(p, x * p, h), np.array([2]), x, start)
    assert_same_bits(outputs, np.cumsum(2 * x, axis=0, dtype=np.float32))
    found = pullback(outputs)
    assert found.params is found.inputs is None
    assert found.state.shape == (1,)


def test_ragged_indexing():
    sequences = [np.arange(n * 2.0).reshape(n, 2) + n for n in (2, 0, 3)]
    ragged = rc.Ragged.from_list([sequences[0], [], sequences[2]])
    assert (len(ragged), ragged.offsets.tolist(), ragged.lengths.tolist()) == (
        3,
        [0, 2, 2, 5],
        [2, 0, 3],
    )
    assert_same_bits(list(ragged), sequences)
    assert_same_bits(ragged[-1], sequences[2])
    assert_same_bits(list(ragged[::-1]), sequences[::-1])
    assert_same_bits(list(ragged[[2, 2, 0]]), [sequences[2], sequences[2], sequences[0]])
    assert_same_bits(list(ragged[ragged.lengths > 0]), [sequences[0], sequences[2]])
    assert len(ragged[:0]) == len(ragged[[]]) == 0
    with pytest.raises(IndexError):
        ragged[3]


def test_with_values_keeps_the_sequences():
    ragged = rc.Ragged(np.ones((5, 2)), [0, 2, 2, 5])
    assert [each.shape for each in ragged.with_values(np.zeros((5, 7)))] == [(2, 7), (0, 7), (3, 7)]
    with pytest.raises(rc.ShapeError, match="expected 5 rows"):
        ragged.with_values(np.zeros((4, 2)))
