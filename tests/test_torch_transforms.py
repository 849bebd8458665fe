"""The layers under PyTorch's compilers, exporters, transforms and modes."""

import copy
import json
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from operator import getitem
from pathlib import Path

import optree
import pytest
import torch
from support import assert_close, assert_same_bits
from test_torch_layers import (
    DEEP,
    KINDS,
    B,
    Described,
    H,
    I,
    T,
    by_loop,
    draw,
    draw_rows,
    everything,
    flat,
    halve,
    leaves,
    packing,
    pair,
    torch_threads,
    weighted_sum,
)
from torch import func, nn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import recurra as rc
import recurra.torch as rt
from recurra import description
from recurra.backends.interpreter import Interpreter
from recurra.hosts.torch import jobs, resources

SIZES = [(6, 4), (9, 2), (2, 11), (40, 7)]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("kind", "options", "has_rows"),
    [
        ("LSTM", DEEP, False),
        ("GRU", {}, True),
        ("RNN", {"batch_first": True, "dropout": 0.4, **DEEP}, False),
    ],
)
def test_one_whole_graph_serves_all_sizes(kind, options, has_rows):
    layer, _ = pair(kind, **options)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    # PyTorch takes sizes that are equal at first, such as a batch and a width, to stay so.
    for count, sizes in enumerate([(6, 7), *SIZES, (900, 3)]):
        (x, hx), rows = draw(layer, *sizes), draw_rows(*sizes) if has_rows else {}
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            found = everything(layer, x, hx, call=compiled, **rows)
        assert_close(found, everything(layer, x, hx, **rows))


class Classifier(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(H, 2, dtype=torch.float64)

    def forward(self, x, hx, lengths=None):
        self.layer.flatten_parameters()
        y, h = self.layer(x.sin(), hx, lengths=lengths)
        return self.head(y), h * 2


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor():
    layer, _ = pair("GRU")

    def call(x, hx):
        y, h = layer(x.transpose(0, 1), hx)
        return y.transpose(0, 1), h

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for steps, batch in SIZES:
        x, hx = draw(layer, steps, batch)
        x = x.transpose(0, 1).contiguous()
        assert_close(*[everything(layer, x, hx, call=each) for each in (compiled, call)])


def test_a_compiled_layer_sees_new_weights_and_modes():
    ours, theirs = pair("GRU", dropout=0.5, **DEEP)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    x, hx = draw(ours)
    for change in (nn.Module.train, nn.Module.eval, lambda layer: layer.bias_hh_l1.data.add_(1)):
        found = []
        for layer, call in ((ours, compiled), (theirs, theirs)):
            change(layer)
            torch.manual_seed(1)
            with torch.no_grad():
                found.append(call(x, hx))
        assert_close(*found)


@pytest.mark.parametrize(
    "make",
    [
        lambda: halve(rt.GRU(I, H, dtype=torch.float64)),
        lambda: rt.accelerate(halve(nn.GRU(I, H, dtype=torch.float64))),
        lambda: rt.accelerate(Described(I, H, dtype=torch.float64)),
    ],
    ids=["parametrised", "parametrised first", "subclass"],
)
def test_derived_layers_compile(make):
    """Dynamo skips their forward, and must not compile each function below it instead."""
    torch.manual_seed(0)
    model = Classifier(make())
    compiled = torch.compile(model, backend="aot_eager")
    x, hx = draw(model.layer)
    expected, frames = everything(model, x, hx), torch._dynamo.utils.counters["frames"]
    frames.clear()
    assert_close(everything(model, x, hx, call=compiled), expected)
    assert 0 < frames["total"] < 25


def test_a_model_that_asks_for_the_kind_of_layer_compiles_to_the_same_answer():
    layer, _ = pair("LSTM")

    def call(x):
        return layer(x)[0] * (2 if isinstance(layer, nn.LSTM) else 1)

    x, _ = draw(layer)
    assert_close(torch.compile(call, backend="eager")(x), call(x))


@pytest.mark.parametrize("form", ["dense", "lengths as a list", "unbatched", "packed"])
def test_backward_inside_a_compiled_function(form):
    layer, _ = pair("GRU")
    x, hx = draw(layer, T, None if form == "unbatched" else B)
    lengths = [2, 6, 1, 4]
    calls = {
        "packed": packing(layer, lengths),
        "lengths as a list": partial(layer, lengths=lengths),
    }
    call = calls.get(form, layer)

    def step(x):
        layer.zero_grad()
        y, h = call(x * 2, hx)
        (y.sin().sum() + h.sum()).backward()
        return y, [each.grad for each in layer.parameters()]

    compiled = torch.compile(step, backend="aot_eager")
    for each in (x, -x):
        assert_close(compiled(each), step(each))


@pytest.mark.parametrize("enforce_sorted", [False, True])
def test_packed_input_compiles_whole(enforce_sorted):
    layer, _ = pair("GRU")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    lengths = [6, 4, 2, 1] if enforce_sorted else [2, 6, 1, 4]
    x, hx = draw(layer)
    rows = pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted)

    def run(module):
        return everything(layer, rows.data, hx, call=lambda x, h: module(rows._replace(data=x), h))

    assert_close(run(compiled), run(layer))


def test_scan_inside_a_compiled_function():
    layer, _ = pair("GRU")
    params = {name.removesuffix("_l0"): each for name, each in layer.named_parameters()}

    def call(x, hx):
        y, h = rc.scan(rc.cells.gru, params, x * 2, hx[0])
        return y + 1, h

    x, hx = draw(layer)
    compiled = torch.compile(call, backend="aot_eager")
    assert_close(*[everything(layer, x, hx, call=each) for each in (compiled, call)])


def export(model, strict=False):
    steps, batch = Dim("steps"), Dim("batch")
    shapes = ({0: steps, 1: batch}, {1: batch}, {0: batch})
    arguments = (*draw(model.layer), draw_rows()["lengths"])
    return torch.export.export(model, arguments, dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_model_takes_any_sizes_and_has_gradients(strict, decomposed):
    model = Classifier(pair("GRU")[0])
    program = export(model, strict)
    module = (program.run_decompositions() if decomposed else program).module()
    assert list(module.state_dict()) == list(model.state_dict())
    for sizes in [*SIZES, (1, 1)]:
        (x, hx), lengths = draw(model.layer, *sizes), draw_rows(*sizes)["lengths"]
        found = [
            everything(each, x, hx, call=lambda *given, m=each, n=lengths: m(*given, n))
            for each in (module, model)
        ]
        assert_close(*found)
    with pytest.raises(rc.ShapeError, match=r"lengths\[0\] is 2"):
        module(x, hx, lengths + 1)


@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_is_exported_by_itself(strict):
    layer, _ = pair("LSTM", batch_first=True, **DEEP)
    shapes = ({0: Dim("batch"), 1: Dim("steps")},)
    program = torch.export.export(layer, draw(layer)[:1], dynamic_shapes=shapes, strict=strict)
    x, _ = draw(layer, 9, 2)
    assert_close(program.module()(x), layer(x))


LOAD = """
import sys, torch, recurra.torch
arguments, expected = torch.load(sys.argv[2])
torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(*arguments), expected)
"""


def test_a_fresh_process_runs_a_saved_program(tmp_path):
    model, paths = Classifier(pair("GRU")[0]), [tmp_path / "model.pt2", tmp_path / "case.pt"]
    torch.export.save(export(model), paths[0])
    arguments = (*draw(model.layer, 9, 2), torch.tensor([3, 9]))
    torch.save((arguments, model(*arguments)), paths[1])
    subprocess.run([sys.executable, "-c", LOAD, *paths], check=True, timeout=120)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace():
    model = Classifier(pair("GRU")[0])
    traced = torch.jit.trace(model, (*draw(model.layer), draw_rows()["lengths"]))
    arguments = (*draw(model.layer, 9, 2), torch.tensor([3, 9]))
    assert_close(traced(*arguments), model(*arguments))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.seen[str(operator)] = arguments
        return operator(*arguments, **keywords or {})


def test_opcheck():
    layer, _ = pair("GRU")
    (x, hx), rows = draw(layer), draw_rows()
    with Calls() as inference, torch.no_grad():
        layer(x, hx, **rows)
    with Calls() as training:
        found = everything(layer, x, hx, **rows)
    assert_same_bits(found, everything(layer, x, hx, **rows))
    torch.library.opcheck(torch.ops.recurra.scan.default, inference.seen["recurra.scan.default"])
    *rest, given = training.seen["recurra.scan_backward.default"]
    given = [each.detach() for each in given]
    torch.library.opcheck(torch.ops.recurra.scan_backward.default, (*rest, given))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    layer, _ = pair("LSTM", dtype=dtype)
    x, hx = draw(layer)

    def total(results):
        return sum(each.sum() for each in results)

    found = everything(layer, x, hx, loss=total)
    wide = everything(layer.float(), *optree.tree_map(torch.Tensor.float, (x, hx)), loss=total)
    narrow = optree.tree_map(lambda each: each.to(dtype), wide)
    torch.testing.assert_close(found, narrow, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_mixes_types_and_results_follow_the_input(each_backend, dtype):
    layer, _ = pair("LSTM", dtype=torch.float32)
    x, (h, c) = draw(layer)
    x, h = x.to(dtype), h.bfloat16()
    expected = everything(layer, x.float(), (h.float(), c))
    with torch.autocast("cpu"):
        results, found = everything(layer, x, (h, c))
    assert [each.dtype for each in results] == [dtype] * 3
    assert [each.dtype for each in found] == [each.dtype for each in (x, h, c, *layer.parameters())]
    assert_close(optree.tree_map(torch.Tensor.float, (results, found)), expected, 2e-2)


def functional(layer):
    def call(weights, x, hx, **rows):
        return flat(func.functional_call(layer, weights, (x, hx), rows))

    return call, {name: each.detach() for name, each in layer.named_parameters()}


def stack(nests, axis=0):
    return optree.tree_map(lambda *each: torch.stack(each, axis), *nests)


@pytest.mark.parametrize("kind", KINDS)
def test_func_grad(kind):
    layer, _ = pair(kind, **DEEP)
    (call, weights), (x, hx), rows = functional(layer), draw(layer), draw_rows()
    grad = func.grad(lambda *given: weighted_sum(call(*given, **rows)), (0, 1, 2))
    d_weights, *others = grad(weights, x, hx)
    assert_close((*leaves(others), *d_weights.values()), everything(layer, x, hx, **rows)[1])


@pytest.mark.parametrize(
    "mapped", ["x", "hx", "lengths", "mask resets", "weights", "weights x hx lengths mask resets"]
)
@pytest.mark.parametrize("inside", ["nothing", "grad"])
@pytest.mark.parametrize(("batch_first", "axis"), [(False, 0), (True, -1)])
def test_vmap(mapped, inside, batch_first, axis):
    layer, _ = pair("LSTM", batch_first=batch_first)
    call, weights = functional(layer)

    def sample():
        rows = {name: each.t() if batch_first else each for name, each in draw_rows().items()}
        arrays = dict(zip(("x", "hx"), draw(layer), strict=True))
        return {"weights": optree.tree_map(torch.randn_like, weights), **arrays, **rows}

    def run(changes):
        rows = shared | changes
        given = [rows.pop(name) for name in ("weights", "x", "hx")]
        if inside == "nothing":
            return call(*given, **rows)
        return func.grad(lambda *given: weighted_sum(call(*given, **rows)), (0, 1, 2))(*given)

    shared, samples = sample(), [sample() for _ in range(3)]
    samples = [{name: each[name] for name in mapped.split()} for each in samples]
    assert_close(torch.vmap(run, axis)(stack(samples, axis)), stack(map(run, samples)))


@pytest.mark.parametrize("depth", [1, 2])
def test_backward_through_vmap_of_unbatched_calls(depth):
    ours, theirs = pair("GRU")
    x, hx = draw(ours)

    def call(x, hx):
        mapped = torch.vmap(ours, 1, 1)
        if depth == 1:
            return mapped(x, hx)
        results = torch.vmap(mapped, 1, 1)(x.unflatten(1, (2, 2)), hx.unflatten(1, (2, 2)))
        return [each.flatten(1, 2) for each in results]

    assert_close(everything(ours, x, hx, call=call), everything(theirs, x, hx))


JACOBIAN = partial(torch.autograd.functional.jacobian, vectorize=True)


@pytest.mark.parametrize(
    ("transform", "order"),
    [
        (func.jacrev, 1),
        (func.jacfwd, 1),
        (lambda f: partial(JACOBIAN, f), 1),
        (lambda f: partial(JACOBIAN, f, strategy="forward-mode"), 1),
        (func.hessian, 2),
        (lambda f: func.jacrev(func.jacrev(f)), 2),
        (lambda f: func.jacrev(func.jacfwd(f)), 2),
        (lambda f: func.jacfwd(func.jacfwd(f)), 2),
    ],
    ids=["rev", "fwd", "autograd", "autograd fwd", "fwd rev", "rev rev", "rev fwd", "fwd fwd"],
)
def test_jacobians_and_hessians(transform, order):
    layer, _ = pair("GRU")
    x, hx = draw(layer, 4, 2)
    rows = {"lengths": torch.tensor([4, 2]), "resets": torch.eye(4, 2).roll(1, 0)}

    def of(call):
        return lambda x: call(x, hx, **rows)[0].sin().sum((0, 2))

    expected = of(partial(by_loop, layer))
    for _ in range(order):
        expected = partial(torch.autograd.functional.jacobian, expected, create_graph=True)
    assert_close(transform(of(layer))(x), expected(x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("is_packed", [False, True])
def test_backward_again(kind, order, is_packed):
    def penalty(layer):
        torch.manual_seed(1)
        x, hx = draw(layer)
        wanted = [each.requires_grad_() for each in (x, *leaves(hx), *layer.parameters())]
        found = leaves((packing(layer, [2, 6, 1, 4]) if is_packed else layer)(x, hx))
        for _ in range(order):
            loss = weighted_sum([each.sin() for each in found])
            found = torch.autograd.grad(loss, wanted, create_graph=True)
        return found

    assert_close(*map(penalty, pair(kind)))


def test_a_step_of_meta_learning():
    def outer(layer):
        torch.manual_seed(1)
        (call, weights), (x, hx) = functional(layer), draw(layer)

        def loss(weights):
            slope = func.grad(lambda x: call(weights, x, hx)[0].square().sum())(x)
            return weighted_sum(call(weights, x - slope, hx))

        return func.grad(loss)(weights)

    assert_close(*map(outer, pair("GRU")))


@pytest.mark.parametrize("kind", KINDS)
def test_forward_mode(kind):
    def tangents(layer):
        torch.manual_seed(1)
        call, weights = functional(layer)
        with forward_ad.dual_level():
            given = (weights, *draw(layer))
            duals = optree.tree_map(lambda x: forward_ad.make_dual(x, torch.randn_like(x)), given)
            return [tuple(forward_ad.unpack_dual(each)) for each in call(*duals)]

    assert_close(*map(tangents, pair(kind, **DEEP)))


def test_inference_mode():
    with torch.inference_mode():
        ours, theirs = pair("LSTM")
        x, hx = draw(ours)
        found = ours(x, hx, lengths=[T] * B)
        assert_close(found, theirs(x, hx))
    assert all(each.is_inference() for each in flat(found))
    ours, theirs = pair("LSTM")
    assert_close(*[everything(each, x.clone()) for each in (ours, theirs)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    layer, _ = pair("GRU", dropout=0.4, **DEEP)
    (x, hx), call = draw(layer), partial(layer, **draw_rows())
    expected = everything(layer, x, hx, call=call)[1]
    torch.manual_seed(1)
    results = checkpoint(call, x.requires_grad_(), hx.requires_grad_(), use_reentrant=reentrant)
    weighted_sum(results).backward()
    assert_same_bits(tuple(each.grad for each in (x, hx, *layer.parameters())), expected)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("steps", [T, 3000])
@pytest.mark.parametrize("pack", [torch.clone, lambda x: copy.deepcopy(x.detach()), misaligned])
def test_saved_tensors_may_be_copied(steps, pack):
    layer, _ = pair("LSTM")
    (x, hx), rows = draw(layer, steps), draw_rows(steps)
    expected = everything(layer, x, hx, **rows)
    with torch.autograd.graph.saved_tensors_hooks(pack, torch.Tensor.detach):
        assert_same_bits(everything(layer, x, hx, **rows), expected)


@pytest.mark.parametrize("steps", [T, 3000])
def test_a_retained_graph_outlives_other_calls(steps):
    layer, _ = pair("LSTM")
    x, hx = draw(layer, steps)
    loss, weights = weighted_sum(layer(x, hx)), list(layer.parameters())
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    everything(layer, -x, hx)
    assert_same_bits(torch.autograd.grad(loss, weights), first)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(loss, weights)


@pytest.mark.parametrize("name", ["x", "hx", "weight"])
def test_a_change_in_place_is_noticed(name):
    layer, _ = pair("GRU")
    (x, hx), rows = draw(layer), draw_rows()
    loss = weighted_sum(layer(x, hx, **rows))
    with torch.no_grad():
        {"x": x, "hx": hx, "weight": layer.weight_hh_l0}[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["lengths", "mask", "resets"])
def test_rows_may_be_refilled_before_backward(name):
    layer, _ = pair("GRU")
    (x, hx), rows = draw(layer), draw_rows()
    before, after = (weighted_sum(layer(x, hx, **rows)) for _ in range(2))
    expected = torch.autograd.grad(before, layer.weight_hh_l0)
    rows[name].zero_()
    assert_close(torch.autograd.grad(after, layer.weight_hh_l0), expected)


def test_a_program_exported_in_format_one_still_runs():
    """Users' files hold this call of the operator, so neither it nor the text may be changed."""
    text = (Path(__file__).parent / "formats" / "network_1.json").read_text()
    layer, x, hx = nn.GRU(3, 5), torch.randn(4, 2, 3), torch.randn(1, 2, 5)
    tensors = [x, hx, layer.weight_ih_l0, layer.bias_ih_l0, layer.weight_hh_l0, layer.bias_hh_l0]
    found = torch.ops.recurra.scan(text, "", False, *[None] * 8, "1101111", tensors)
    assert_close(tuple(found), layer(x, hx))


def test_results_may_be_changed_in_place():
    ours, theirs = pair("GRU")
    x, hx = draw(ours)

    def loss(results):
        return weighted_sum([each.mul_(2).relu_() for each in results])

    assert_close(*[everything(each, x, hx, loss=loss) for each in (ours, theirs)])


@pytest.mark.parametrize("used", range(3), ids=["y", "h", "c"])
def test_an_unused_result_gets_no_cotangent(monkeypatch, used):
    ours, theirs = pair("LSTM")
    x, hx = draw(ours)
    absent, backward = [], jobs.Job.backward

    def spy(*arguments):
        absent.append([seed is None for seed in arguments[-1]])
        return backward(*arguments)

    monkeypatch.setattr(jobs.Job, "backward", spy)
    run = partial(everything, x=x, hx=hx, loss=lambda results: weighted_sum(results[used]))
    assert_close(run(ours), run(theirs))
    assert absent == [[index != used for index in range(3)]]


def test_arguments_stay_resizable(each_backend):
    layer, _ = pair("GRU")
    (x, hx), rows = draw(layer), draw_rows()
    rows["mask"] = rows["mask"].float()
    everything(layer, x, hx, **rows)
    for each in (x, hx, *rows.values(), *layer.parameters()):
        assert each.untyped_storage().resizable()


def large_call():
    layer, _ = pair("GRU", 16, 64, bidirectional=True)
    return optree.tree_map(torch.Tensor.detach, everything(layer, *draw(layer, 20, 131)))


@pytest.mark.parametrize(("theirs", "ours", "allowed"), [(1, None, 1), (3, None, 3), (3, 2, 2)])
def test_torch_says_how_many_threads_work(monkeypatch, theirs, ours, allowed):
    expected, pools, pool = large_call(), [], resources.pool
    monkeypatch.setattr(resources, "pool", lambda: pools.append(pool()) or pools[-1])
    rc.set_num_threads(ours)
    with torch_threads(theirs):
        found = large_call()
        assert torch.get_num_threads() == theirs
    assert {each.allowed for each in pools} == {allowed}
    assert_same_bits(found[0], expected[0])
    assert_close(found[1], expected[1])


def run_in_child(layer, x, expected):
    """PyTorch's own threaded work would hang here, so NumPy compares."""
    with torch.no_grad():
        assert_same_bits(layer(x), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_after_threaded_work_does_not_hang():
    layer, _ = pair("GRU", 16, 64, bidirectional=True)
    x, _ = draw(layer, 20, 131)
    with torch_threads(2), torch.no_grad():
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=run_in_child, args=(layer, x, layer(x)))
        child.start()
        child.join(60)
        child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("threads", [1, 2])
def test_python_threads_share_a_layer(threads):
    layer, _ = pair("GRU", 16, 64, bidirectional=True)
    cases = [draw(layer, 5 + number, 1 + 4 * number) for number in range(12)]
    with torch_threads(threads), ThreadPoolExecutor(4) as pool:
        expected = [everything(layer, *case) for case in cases]
        assert_close(list(pool.map(lambda case: everything(layer, *case), cases)), expected)


@pytest.fixture(scope="module")
def text():
    layer, _ = pair("GRU", **DEEP)
    with Calls() as calls, torch.no_grad():
        layer(*draw(layer))
    return calls.seen["recurra.scan.default"][0]


def test_a_description_is_read_as_it_was_written(text):
    assert description.write(*description.read(text, Interpreter())) == text


CELL = ("stacks", 0, 0, 0)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("dtype",), "int32"),
        (("dtype",), "float16"),
        (("axes",), ["batch", "batch"]),
        (("layers",), 0),
        (("layers",), 3),
        (("layers",), 5),
        (("layers",), 2**62),
        (("widths", 0), [I + 1]),
        (("widths", 1), [H + 1]),
        (("widths", 1), [H, H]),
        (("weights", 0), [1]),
        (("weights", 0), [-3, -5]),
        (("weights",), []),
        (("stacks",), []),
        (("stacks", 0, 0), []),
        ((*CELL, "places", 0), [0, 1, 0]),
        ((*CELL, "places", 0), [0, 0, 1]),
        ((*CELL, "places", 0), [0, -4, 0]),
        ((*CELL, "outputs"), []),
        ((*CELL, "states"), [999]),
        ((*CELL, "weights", 0), 999),
        ((*CELL, "nodes", -1, 0), "unknown"),
        ((*CELL, "nodes", -1, 1), []),
        ((*CELL, "nodes", -1, 2), H + 1),
        ((*CELL, "nodes", -1, 4), 10**400),
        ((*CELL, "view", 0), [999, H]),
        ((*CELL, "view", 1), [1, 999]),
        ((*CELL, "view", 1), [1, -999]),
        ((*CELL, "view", 1), [1.0, 3]),
        ((*CELL, "view", 2), 999),
        ((*CELL, "view", 2), -1),
        ((*CELL, "view", 3), 999),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_damaged_description_is_refused(text, path, value):
    whole = json.loads(text)
    cell = reduce(getitem, CELL, whole)
    cell["view"] = next(node[5][0] for node in cell["nodes"] if node[0] == "product")
    description.read(json.dumps(whole), Interpreter())
    reduce(getitem, path[:-1], whole)[path[-1]] = value
    with pytest.raises(rc.ArgumentError, match="description of a network is damaged"):
        description.read(json.dumps(whole), Interpreter())


def test_other_text_is_refused(text):
    for other in ("", "[]", "{}", "null", text[:-1]):
        with pytest.raises(rc.ArgumentError, match="damaged"):
            description.read(other, Interpreter())
    with pytest.raises(rc.ArgumentError, match=r"format 2\. Upgrade"):
        description.read(json.dumps(json.loads(text) | {"format": 2}), Interpreter())
