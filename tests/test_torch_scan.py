"""`scan` and `vjp` on tensors, against a plain loop."""

from functools import partial

import numpy as np
import optree
import pytest
import test_cells
import torch
from support import assert_close, assert_same_bits, gradients, loop, normal, random_like, tensors
from test_sequences import H, I, cell, draw, reference
from test_torch_layers import leaves, weighted_sum

import recurra as rc

T, B = 6, 4
ARRAYS = ("static", "reset_state")


def case(seed=0, steps=T, batch=B):
    """`scan`'s arguments by name: those that have gradients, as tensors, and the others."""
    params, x, state, options = draw(np.random.default_rng(seed), steps, batch)
    given = {"params": params, "inputs": x, "state": state}
    return tensors(given | {name: options.pop(name) for name in ARRAYS if name in options}), options


def looped(step, params, inputs, state, **options):
    return loop(step, params, inputs, state, **options)


def everything(run, given, **options):
    results = run(**given, **options)
    loss, wanted = weighted_sum(results), leaves(given)
    if not loss.requires_grad:
        return results, tuple(map(torch.zeros_like, wanted))
    return results, torch.autograd.grad(loss, wanted, materialize_grads=True)


def check(step, plain, given, **options):
    expected = everything(partial(looped, plain), given, **options)
    assert_close(everything(partial(rc.scan, step), given, **options), expected)


def decay(p, x, h, tanh=rc.tanh):
    h = tanh(x @ p["w"] + h @ p["u"])
    return h, h


plain_decay = partial(decay, tanh=torch.tanh)


def simple():
    random = np.random.default_rng(0)
    params = {"w": normal(random, (I, H)), "u": normal(random, (H, H), scale=0.5)}
    arrays = {"inputs": normal(random, (T, B, I)), "state": normal(random, (B, H))}
    return tensors({"params": params, **arrays})


@pytest.mark.parametrize("seed", range(24))
def test_every_keyword_together(each_backend, seed):
    given, options = case(seed, *np.random.default_rng(seed).integers(0, 8, 2).tolist())
    if seed % 2:
        options = {k: v if k == "reverse" else torch.from_numpy(v) for k, v in options.items()}
    check(cell, reference, given, **options)


@pytest.mark.parametrize("seed", range(6))
def test_vjp(each_backend, seed):
    given, options = case(seed)
    results, pullback = rc.vjp(cell, **given, **options)
    expected = looped(reference, **given, **options)
    assert_close(results, expected)
    cotangents = random_like(np.random.default_rng(1), results)
    wanted = gradients(expected, cotangents, given)
    for seeds in (cotangents, optree.tree_map(torch.from_numpy, cotangents)):
        found = pullback(*seeds)._asdict()
        assert all(map(torch.is_tensor, leaves(found)))
        assert_close({name: found[name] for name in given}, wanted)


def test_a_pullback_makes_what_is_asked_from_values_of_its_own():
    given = simple()
    expected = torch.autograd.grad(looped(plain_decay, **given)[1].sum(), leaves(given["params"]))
    (_, final), pullback = rc.vjp(decay, **given, wrt="params")
    for each in leaves(given):
        each.data.zero_()
    found = pullback(None, torch.ones_like(final))
    assert_close(leaves(found.params), list(expected))
    assert found.inputs is found.state is None
    with pytest.raises(rc.ShapeError, match=r"has shape \(4, 2\)"):
        pullback(None, final[:, :2])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", ["batch first", "ragged"])
def test_layouts(each_backend, layout, seed):
    given, options = case(seed)
    options["lengths"] = lengths = np.random.default_rng(seed).permutation([0, 6, 2, 3])

    def ragged(rows):
        return rc.Ragged.from_list([rows[:length, b] for b, length in enumerate(lengths)])

    def padded(rows):
        columns = [torch.nn.functional.pad(each, (0, 0, 0, T - len(each))) for each in rows]
        return torch.stack(columns, 1)

    def run(inputs, **rest):
        there = back = partial(torch.transpose, dim0=0, dim1=1)
        if layout == "ragged":
            there, back, rest["lengths"] = ragged, padded, None
        flags = {k: there(torch.tensor(rest[k])) for k in ("mask", "resets") if k in rest}
        y, final = rc.scan(cell, inputs=there(inputs), batch_first=there is back, **rest | flags)
        return back(y), final

    expected = everything(partial(looped, reference), given, **options)
    assert_close(everything(run, given, **options), expected)


def test_a_pullback_of_ragged_tensors():
    params, _, state = simple().values()
    values = tensors(normal(np.random.default_rng(1), (9, I)))
    x = rc.Ragged(values, torch.tensor([0, 4, 4, 7, 9]))
    (y, _), pullback = rc.vjp(decay, params, x, state)
    found = pullback(y, None).inputs
    assert found.lengths.tolist() == y.lengths.tolist() == [4, 0, 3, 2]
    assert_close(found.values, torch.autograd.grad(y.values.square().sum() / 2, values)[0])


@pytest.mark.parametrize("options", [{}, {"lengths": [6, 0, 2, 3], "reverse": True}])
def test_generation(each_backend, options):
    def step(p, _, h, tanh=rc.tanh):
        return h, tanh(h @ p["u"])

    given = simple()
    x = given.pop("inputs")
    found = everything(partial(rc.scan, step, inputs=None, steps=T), given, **options)
    plain = partial(looped, partial(step, tanh=torch.tanh), inputs=x)
    assert_close(found, everything(plain, given, **options))


@pytest.mark.parametrize("name", ["work_on_parameters", "views_and_ties", "plumbing"])
def test_cells_on_kernels(name):
    step, plain, *arrays = test_cells.draw(name, np.float64, T, B)
    check(step, plain, tensors(dict(zip(("params", "inputs", "state"), arrays, strict=True))))


@pytest.mark.parametrize("name", test_cells.CELLS)
def test_cells_in_the_interpreter(name):
    step, plain, *arrays = test_cells.draw(name, np.float64, 3, 2)
    with rc.backend("interpreter"):
        check(step, plain, tensors(dict(zip(("params", "inputs", "state"), arrays, strict=True))))


@pytest.mark.parametrize("entry", ["scan", "vjp"])
def test_transposed_and_strided_parameters(each_backend, entry):
    given = simple()
    w, u = given["params"].values()
    given["params"] = {"w": w.repeat_interleave(2, 0)[::2], "u": u.T.contiguous().T}
    if entry == "scan":
        check(decay, plain_decay, given)
    else:
        (y, _), pullback = rc.vjp(decay, **given)
        expected = torch.autograd.grad(looped(plain_decay, **given)[0], (u, w), y)
        assert_close(leaves(pullback(y, None).params), list(expected))


def test_captured_tensors_get_gradients_and_are_never_stale(each_backend):
    given = simple() | {"gain": tensors(0.7), "bias": tensors(np.arange(H) / 9)}

    def run(scan, tanh, params, gain, bias, **rest):
        def step(_, x, h):
            h = tanh(x @ params["w"] + params["u"] @ h + bias) * gain + bias.sin() * h
            return h, h

        return scan(step, None, **rest)

    for _ in range(2):
        expected = everything(partial(run, looped, torch.tanh), given)
        assert_close(everything(partial(run, rc.scan, rc.tanh), given), expected)
        given["gain"].data.mul_(-2)


def test_one_captured_tensor_among_arrays_is_refused():
    given, gain = simple(), tensors(0.7)
    arrays = optree.tree_map(lambda each: each.detach().numpy(), given)
    with pytest.raises(rc.TraceError, match="uses a Tensor"):
        rc.scan(lambda p, x, h: decay(p, x * gain, h), **arrays)


@pytest.mark.parametrize("tensor", ["params", "inputs", "state"])
def test_one_tensor_among_arrays_gives_tensors(tensor):
    given = simple()
    arrays = optree.tree_map(lambda each: each.detach().numpy(), given)
    chosen = {tensor: given[tensor]}
    expected = everything(partial(looped, plain_decay, **given), chosen)
    assert_close(everything(partial(rc.scan, decay, **arrays), chosen), expected)


def test_floats_and_integers(each_backend):
    def step(p, x, h, tanh=rc.tanh):
        return decay(p["weights"], x * p["gain"], h, tanh)

    params, _, state = simple().values()
    x = torch.arange(T * B * I).view(T, B, I) % 3
    params = {"weights": params, "gain": 0.1}
    expected = loop(partial(step, tanh=torch.tanh), params, x.double(), state)
    assert_close(rc.scan(step, params, x, state), expected)
    (y, _), pullback = rc.vjp(step, params, x, state)
    found, gain = pullback(y, None), tensors(0.1)
    assert found.inputs is None
    plain = loop(partial(step, tanh=torch.tanh), params | {"gain": gain}, x.double(), state)[0]
    assert_close(found.params["gain"], torch.autograd.grad(plain, gain, y)[0])


def test_tensors_and_arrays_give_the_same_bits():
    given = optree.tree_map(lambda each: each.detach().float(), simple())
    found = rc.scan(decay, **given)
    assert not any(each.requires_grad for each in found)
    assert_same_bits(found, rc.scan(decay, **optree.tree_map(torch.Tensor.numpy, given)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    given = optree.tree_map(lambda each: each.to(dtype), simple())
    results, found = everything(partial(rc.scan, decay), given)
    expected = rc.scan(decay, **optree.tree_map(torch.Tensor.float, given))
    assert {each.dtype for each in (*results, *found)} == {dtype}
    assert all(torch.equal(x, y.to(dtype)) for x, y in zip(results, expected, strict=True))


def test_a_result_never_shares_memory_with_an_argument(each_backend):
    given = optree.tree_map(torch.Tensor.detach, simple())
    before = optree.tree_map(torch.clone, given)
    for each in leaves(rc.scan(lambda p, x, h: (x, h), **given)):
        each.zero_()
    assert_same_bits(given, before)


@pytest.mark.parametrize("seed", range(4))
def test_second_derivatives(each_backend, seed):
    given, options = case(seed)

    def twice(run):
        loss = weighted_sum(optree.tree_map(torch.sin, run(**given, **options)))
        first = torch.autograd.grad(loss, leaves(given), create_graph=True, materialize_grads=True)
        return torch.autograd.grad(weighted_sum(first), leaves(given), materialize_grads=True)

    assert_close(twice(partial(rc.scan, cell)), twice(partial(looped, reference)))


def test_a_pullback_can_be_differentiated(each_backend):
    given = simple()
    (y, _), pullback = rc.vjp(decay, **given)
    plain = looped(plain_decay, **given)[0]
    (slope,) = torch.autograd.grad(plain, given["inputs"], plain, create_graph=True)
    slopes = (pullback(y, None).inputs, slope)
    assert_close(*[torch.autograd.grad(weighted_sum(each), leaves(given)) for each in slopes])


def test_func_transforms():
    params, x, state = optree.tree_map(torch.Tensor.detach, list(simple().values()))
    starts, lengths = torch.stack([state[0], state[1], -state[2]]), [6, 0, 2, 3]

    def loss(params, h, scan=rc.scan, step=decay):
        return weighted_sum(scan(step, params, x, h, lengths=lengths))

    plain = torch.func.grad(partial(loss, scan=loop, step=plain_decay), (0, 1))
    expected = optree.tree_map(lambda *each: torch.stack(each), *[plain(params, h) for h in starts])
    assert_close(torch.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(params, starts), expected)
    assert_close(torch.func.jacfwd(loss, (0, 1))(params, starts[0]), plain(params, starts[0]))


def test_on_the_meta_device():
    given = optree.tree_map(lambda each: each.detach().to("meta").requires_grad_(), simple())
    y, final = rc.scan(decay, **given, lengths=[6, 0, 2, 3])
    assert (y.shape, final.shape, y.device.type) == ((T, B, H), (B, H), "meta")
    assert torch.autograd.grad(y.sum(), given["inputs"])[0].shape == (T, B, I)


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        ("state", torch.ones(B, H), rc.DTypeError, r"state is torch.float32.*to\(torch.float64\)"),
        ("state", torch.ones(B + 1, H).double(), rc.ShapeError, r"state has shape \(5, 5\)"),
        ("state", torch.ones(B, H).double().to("meta"), rc.ArgumentError, "state is .* on meta"),
        ("inputs", torch.ones(T, I).double(), rc.ShapeError, r"inputs has shape \(6, 3\)"),
        ("inputs", torch.ones(T, B, I).cdouble(), rc.DTypeError, "inputs has dtype .*complex"),
        ("inputs", torch.ones(T, B, I).double().to_sparse(), rc.DTypeError, "not a dense"),
        ("params", torch.nn.Linear(I, H), rc.DTypeError, "params is of type Linear"),
        ("lengths", torch.tensor([1, 7, 2, 2]), rc.ShapeError, r"lengths\[1\] is 7"),
        ("lengths", [1, 2], rc.ShapeError, "lengths has 2 entries"),
        ("lengths", torch.ones(B).bool(), rc.DTypeError, "lengths"),
        ("mask", torch.ones(B, T), rc.ShapeError, "mask has shape.*transposed"),
        ("resets", torch.full((T, B), 2), rc.ArgumentError, "resets holds 2"),
        ("reverse", "yes", rc.RecurraError, "reverse"),
    ],
)
def test_errors(each_backend, name, value, error, words):
    with pytest.raises(error, match=words):
        rc.scan(decay, **simple() | {name: value})


def test_a_torch_function_on_a_row_is_blamed_on_its_line():
    with pytest.raises(rc.TraceError, match=r"test_torch_scan\.py:\d+ .*tanh"):
        rc.scan(plain_decay, **simple())


def low_rank(p, x, h):
    h = rc.tanh(x + h @ (p[0] @ p[1]))
    return h, h


def test_autocast_leaves_work_on_parameters_in_float32():
    arguments = ((torch.randn(4, 9), torch.randn(9, 4)), torch.randn(6, 3, 4), torch.randn(4))
    expected = rc.scan(low_rank, *arguments)
    with torch.autocast("cpu"):
        assert_close(rc.scan(low_rank, *arguments), expected)


def test_a_pullback_keeps_its_own_lengths():
    arguments = ((torch.randn(4, 9), torch.randn(9, 4)), torch.randn(6, 3, 4), torch.randn(4))
    results, pullback = rc.vjp(low_rank, *arguments, lengths=(lengths := [6, 2, 3]))
    expected, lengths[0] = pullback(*results).inputs, 1
    assert_close(pullback(*results).inputs, expected)
