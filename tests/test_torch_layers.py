"""recurra.torch's RNN, GRU and LSTM, and `accelerate`, against torch.nn and a plain loop."""

import copy
import io
import logging
import pickle
from contextlib import contextmanager
from functools import partial

import numpy as np
import optree
import pytest
import torch
from support import assert_close, assert_same_bits, loop, soaked
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)

import recurra as rc
import recurra.torch as rt
from recurra.hosts.torch import autograd
from recurra.torch import layers

T, B, I, H = 6, 4, 3, 5  # noqa: E741
KINDS = ["RNN", "GRU", "LSTM"]
DEEP = {"num_layers": 2, "bidirectional": True}


def pair(kind, inputs=I, hidden=H, dtype=torch.float64, **options):
    """Our layer and torch.nn's, with equal weights. This seeds whatever is drawn next."""
    torch.manual_seed(0)
    ours, theirs = (getattr(m, kind)(inputs, hidden, dtype=dtype, **options) for m in (rt, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def draw(layer, steps=T, batch=B):
    """An input and a state. They are unbatched if `batch` is None."""
    normal = partial(torch.randn, dtype=next(layer.parameters()).dtype)
    rows = () if batch is None else (batch,)
    x = normal(*((*rows, steps) if layer.batch_first else (steps, *rows)), layer.input_size)
    leading = (layer.num_layers * (1 + layer.bidirectional), *rows)
    h = normal(*leading, layer.proj_size or layer.hidden_size)
    return x, ((h, normal(*leading, layer.hidden_size)) if layer.mode == "LSTM" else h)


def flat(results):
    output, final = results
    return [output.data if isinstance(output, PackedSequence) else output, *leaves(final)]


def leaves(nest):
    return optree.tree_leaves(nest)


def weighted_sum(results):
    """A loss that gives each number a cotangent of its own."""
    return sum(
        (each * torch.arange(n, n + each.numel()).double().cos().view(each.shape)).sum()
        for n, each in enumerate(leaves(results))
    )


def everything(layer, x, hx=None, *, call=None, loss=weighted_sum, **keywords):
    """The results, and the gradients of the input, the state and each parameter."""
    x, hx = optree.tree_map(lambda each: each.detach().requires_grad_(), (x, hx))
    torch.manual_seed(1)
    results = flat((layer if call is None else call)(x, hx, **keywords))
    wanted = [x, *leaves(hx), *(each for each in layer.parameters() if each.requires_grad)]
    return results, torch.autograd.grad(loss(results), wanted, materialize_grads=True)


def packing(layer, lengths, enforce_sorted=False):
    """The layer as a function of a padded input and padded flags, which it gets packed."""
    pack = partial(pack_padded_sequence, lengths=lengths, enforce_sorted=enforce_sorted)

    def call(x, hx, **flags):
        first = layer.batch_first
        flags = {name: pack(each, batch_first=first) for name, each in flags.items()}
        output, final = layer(pack(x, batch_first=first), hx, **flags)
        return pad_packed_sequence(output, first, total_length=x.shape[first])[0], final

    return call


def plain_cell(mode, p, x, state):
    h = state[0]
    from_x = p["weight_ih"] @ x + p.get("bias_ih", 0)
    from_h = p["weight_hh"] @ h + p.get("bias_hh", 0)
    if mode == "LSTM":
        i, f, g, o = (from_x + from_h).chunk(4)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        h = p["weight_hr"] @ h if "weight_hr" in p else h
        return h, (h, c)
    if mode == "GRU":
        (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3), from_h.chunk(3)
        h = torch.lerp((xn + (xr + hr).sigmoid() * hn).tanh(), h, (xz + hz).sigmoid())
    else:
        h = (from_x + from_h).tanh() if mode == "RNN_TANH" else (from_x + from_h).relu()
    return h, (h,)


def by_loop(layer, x, hx, lengths=None, **flags):
    """What a float64 layer means, one sequence and one step at a time."""
    turned = (lambda each: each.transpose(0, 1)) if layer.batch_first else (lambda each: each)
    x, flags, finals = turned(x), {name: turned(each) for name, each in flags.items()}, []
    for depth in range(layer.num_layers):
        if depth:
            x = x * torch.dropout(torch.ones(x.shape, dtype=x.dtype), layer.dropout, layer.training)
        sides = []
        for suffix in [f"_l{depth}", f"_l{depth}_reverse"][: 1 + layer.bidirectional]:
            named = layer.named_parameters()
            p = {name.removesuffix(suffix): each for name, each in named if name.endswith(suffix)}
            state = tuple(each[len(finals)] for each in leaves(hx))
            cell = partial(plain_cell, layer.mode)
            y, final = loop(cell, p, x, state, lengths=lengths, reverse=bool(sides), **flags)
            sides.append(y)
            finals.append(final)
        x = torch.cat(sides, -1)
    return turned(x), tuple(map(torch.stack, zip(*finals, strict=True)))


def check_against_loop(layer, x, hx, **rows):
    expected = everything(layer, x, hx, call=partial(by_loop, layer), **rows)
    assert_close(everything(layer, x, hx, **rows), expected)


def draw_rows(steps=T, batch=B):
    mask, resets = torch.rand(steps, batch) < 0.7, torch.rand(steps, batch) < 0.3
    return {"lengths": torch.randint(1, steps + 1, (batch,)), "mask": mask, "resets": resets}


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


STRIDINGS = {
    "reversed axes": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "swapped rows": lambda x: x.movedim(0, -2 % x.dim()).contiguous().movedim(-2 % x.dim(), 0),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "inside": lambda x: nn.functional.pad(x, (1, 1), value=torch.nan)[..., 1:-1],
    "broadcast rows": lambda x: x[:1].expand(x.shape),
    "broadcast columns": lambda x: x[..., :1].expand(x.shape),
    "lazily negated": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("seed", [*range(9), *soaked(range(9, 90))])
def test_random_options(seed):
    random, kind = np.random.default_rng(seed), KINDS[seed % 3]

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    options = {"num_layers": one_of(1, 2, 3), "bidirectional": one_of(False, True)}
    options |= {"bias": one_of(True, True, False), "batch_first": one_of(False, True)}
    options |= {"dropout": one_of(0, 0.3) if options["num_layers"] > 1 else 0}
    options |= {"RNN": {"nonlinearity": one_of("tanh", "relu")}, "GRU": {}}.get(
        kind, {"proj_size": one_of(0, 2)}
    )
    ours, theirs = pair(kind, dtype=one_of(torch.float32, torch.float64), **options)
    steps, batch = one_of(1, 2, 7), one_of(1, 4, 9)
    x, hx = optree.tree_map(one_of(*STRIDINGS.values()), draw(ours, steps, batch))
    assert_close(everything(ours, x, hx), everything(theirs, x, hx))
    lengths = random.integers(1, steps + 1, batch).tolist()
    for arguments in [(lengths, False), (sorted(lengths, reverse=True), True)]:
        found = [everything(each, x, hx, call=packing(each, *arguments)) for each in (ours, theirs)]
        assert_close(*found)
    x, hx = draw(ours, steps, None)
    assert_close(everything(ours, x, hx), everything(theirs, x, hx))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [B, None])
def test_with_no_state_and_with_no_gradients(kind, batch):
    ours, theirs = pair(kind, **DEEP)
    x, hx = draw(ours, T, batch)
    assert_close(everything(ours, x), everything(theirs, x))
    with torch.no_grad():
        assert_close((ours(x), ours(x, hx=hx)), (theirs(x), theirs(x, hx=hx)))
        assert not ours(x)[0].requires_grad


@pytest.mark.parametrize("striding", STRIDINGS.values(), ids=STRIDINGS)
@pytest.mark.parametrize("sizes", [(I, H), (1, 1)], ids=["wide", "lone numbers"])
def test_any_strides(striding, sizes):
    ours, theirs = pair("LSTM", *sizes)
    for layer in (ours, theirs):
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(striding(weight.detach())))
    x, hx = optree.tree_map(striding, draw(ours))
    assert_close(everything(ours, x, hx), everything(theirs, x, hx))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("enforce_sorted", [False, True])
def test_many_packed_sequences(threads, enforce_sorted):
    ours, theirs = pair("GRU", 16, 64, bidirectional=True)
    (x, hx), lengths = draw(ours, 20, 131), torch.randint(1, 21, (131,))
    lengths = lengths.sort(descending=True)[0] if enforce_sorted else lengths
    expected = everything(theirs, x, hx, call=packing(theirs, lengths, enforce_sorted))
    with torch_threads(threads):
        assert_close(everything(ours, x, hx, call=packing(ours, lengths, enforce_sorted)), expected)
        assert_close(everything(ours, x, hx, lengths=lengths), expected)


@pytest.mark.parametrize("lengths", [(5, 2, 2), (2, 5, 1)])
def test_a_packed_output_is_packed_like_the_input(lengths):
    ours, theirs = pair("GRU")
    sequences = [draw(ours, steps, None)[0] for steps in lengths]
    packed = pack_sequence(sequences, enforce_sorted=lengths[0] == 5)
    found, expected = ours(packed), theirs(packed)
    assert_close(flat(found), flat(expected))
    assert_same_bits(found[0][1:], expected[0][1:])


@pytest.mark.parametrize("frozen", ["weight_hh_l0", "bias", "l0", "_l"])
def test_frozen_weights_get_no_gradient(frozen):
    found = []
    for layer in pair("RNN", num_layers=2):
        for name, weight in layer.named_parameters():
            weight.requires_grad_(frozen not in name)
        torch.manual_seed(1)
        x, hx = draw(layer)
        weighted_sum(layer(x, hx.requires_grad_(frozen == "_l"))).backward()
        found.append([each.grad for each in (x, hx, *layer.parameters())])
    assert_close(*found)


def test_tied_weights_add_their_gradients():
    ours, theirs = pair("GRU", **DEEP)
    for layer in (ours, theirs):
        layer.weight_hh_l1 = layer.weight_hh_l0_reverse = layer.weight_hh_l0
    x, hx = draw(ours)
    assert_close(everything(ours, x, hx), everything(theirs, x, hx))


def test_gradients_share_no_memory():
    """An RNN's two biases have equal gradients, which clipping in place must not scale twice."""
    found = []
    for layer in pair("RNN", **DEEP):
        torch.manual_seed(1)
        for _ in range(2):
            weighted_sum(layer(*draw(layer))).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
        found.append([each.grad for each in layer.parameters()])
    assert_close(*found)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("names", ["lengths", "mask", "resets", "lengths mask resets"])
@pytest.mark.parametrize(("batch_first", "dropout"), [(False, 0), (True, 0.4)])
def test_rows_against_a_loop(kind, names, batch_first, dropout):
    layer, _ = pair(kind, batch_first=batch_first, dropout=dropout, **DEEP)
    rows = {name: each.t() if batch_first else each for name, each in draw_rows().items()}
    rows["lengths"][1] = 0
    check_against_loop(layer, *draw(layer), **{name: rows[name] for name in names.split()})


@pytest.mark.parametrize("enforce_sorted", [False, True])
@pytest.mark.parametrize("batch", [B, 70])
def test_flags_on_packed_input(each_backend, enforce_sorted, batch):
    layer, _ = pair("LSTM", **DEEP)
    (x, hx), flags = draw(layer, T, batch), draw_rows(T, batch)
    lengths = flags.pop("lengths")
    lengths = lengths.sort(descending=True)[0] if enforce_sorted else lengths
    found = everything(layer, x, hx, call=packing(layer, lengths, enforce_sorted), **flags)
    looped = partial(by_loop, layer) if batch == B else None
    assert_close(found, everything(layer, x, hx, call=looped, lengths=lengths, **flags))


def test_flags_for_packed_input_may_be_its_rows():
    layer, _ = pair("GRU", dropout=0.4, **DEEP)
    pack = partial(pack_padded_sequence, lengths=[2, 6, 1, 4], enforce_sorted=False)
    x, resets = pack(draw(layer)[0]), pack(draw_rows()["resets"])

    def run(**flags):
        torch.manual_seed(1)
        return flat(layer(x, **flags))

    assert_same_bits(run(resets=resets.data), run(resets=resets))
    assert not torch.equal(run(resets=resets)[0], run()[0])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("lengths", [4, [4], torch.tensor(4)], ids=["number", "list", "tensor"])
def test_rows_of_unbatched_input(batch_first, lengths):
    layer, _ = pair("GRU", batch_first=batch_first, **DEEP)
    (x, h), axis = draw(layer, T, None), int(not batch_first)
    flags = {"mask": torch.tensor([1, 0, 1, 1, 1, 1]), "resets": torch.tensor([0, 0, 1, 0, 0, 1])}
    batched = {name: each.unsqueeze(axis) for name, each in flags.items()}
    y, (final,) = by_loop(layer, x.unsqueeze(axis), h[:, None], [4], **batched)
    assert_close(layer(x, h, lengths=lengths, **flags), (y.squeeze(axis), final[:, 0]))


@pytest.mark.parametrize(
    ("of_lengths", "of_flags"),
    [
        (torch.Tensor.tolist, torch.Tensor.tolist),
        (lambda x: tuple(x.tolist()), lambda x: x.int().tolist()),
        (torch.Tensor.numpy, torch.Tensor.numpy),
        (lambda x: x.numpy().astype(np.uint32), lambda x: np.asfortranarray(x.numpy(), ">f4")),
        (torch.Tensor.int, torch.Tensor.float),
        (torch.Tensor.byte, torch.Tensor.bfloat16),
        (STRIDINGS["every other"], STRIDINGS["every other"]),
        (torch.Tensor.short, lambda x: x.double().requires_grad_()),
    ],
)
def test_rows_in_other_forms(each_backend, of_lengths, of_flags):
    layer, _ = pair("GRU")
    (x, hx), rows = draw(layer), draw_rows()
    given = {
        name: (of_flags if each.dim() > 1 else of_lengths)(each) for name, each in rows.items()
    }
    assert_same_bits(everything(layer, x, hx, **given), everything(layer, x, hx, **rows))


def test_dropout_of_one_drops_everything():
    ours, theirs = pair("GRU", dropout=1.0, **DEEP)
    x, hx = draw(ours)
    assert_close(everything(ours, x, hx), everything(theirs, x, hx))


def test_a_changed_attribute_is_obeyed():
    ours, theirs = pair("GRU", **DEEP)
    x, _ = draw(ours)
    for name, value in [("dropout", 0.5), ("batch_first", True), ("training", False)]:
        before = everything(ours, x)
        setattr(ours, name, value)
        setattr(theirs, name, value)
        assert_close(found := everything(ours, x), everything(theirs, x))
        assert not torch.equal(found[0][0], before[0][0])


@pytest.mark.parametrize(
    ("kind", "arguments", "options"),
    [
        ("RNN", (2, "relu", False, True, 0.25, True), {}),
        ("RNN", (), {"dtype": torch.float64}),
        ("GRU", (3, False, True, 0.25, True), {}),
        ("GRU", (), {}),
        ("LSTM", (2, True, True, 0.25, True, 2), {"device": "cpu"}),
    ],
)
def test_it_is_built_as_torch_builds_it(kind, arguments, options):
    built = []
    for library in (rt, nn):
        torch.manual_seed(3)
        built.append(getattr(library, kind)(I, H, *arguments, **options))
    ours, theirs = built
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_bits(ours.state_dict(), theirs.state_dict())
    assert_same_bits(ours.all_weights, theirs.all_weights)
    assert repr(ours) == repr(theirs)
    assert set(dir(theirs)) <= set(dir(ours))
    public = {name: value for name, value in vars(theirs).items() if not name.startswith("_")}
    assert {name: getattr(ours, name) for name in public} == public


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["to torch", "from torch"])
def test_checkpoints_load_both_ways(order, assign):
    source, target = pair("LSTM", **DEEP)[::order]
    x, hx = draw(source)
    target(x, hx)
    source.reset_parameters()
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    target.flatten_parameters()
    assert_close(everything(target, x, hx), everything(source, x, hx))


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_an_instance_of_torchs_layer(kind):
    layer, _ = pair(kind)
    for library in (rt, nn):
        assert [each for each in KINDS if isinstance(layer, getattr(library, each))] == [kind]
    assert isinstance(layer, nn.RNNBase)
    assert layer.__class__.__name__ == kind


class Described(nn.GRU):
    """A subclass that keeps torch.nn's forward."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.note = "mine"

    def extra_repr(self):
        return f"{self.note}, {super().extra_repr()}"


class Doubled(nn.GRU):
    def forward(self, x, hx=None):
        y, h = super().forward(x, hx)
        return 2 * y, h


class Tripled(rt.GRU):
    def forward(self, x, hx=None, **rows):
        y, h = super().forward(x, hx, **rows)
        return 3 * y, h


class Halve(nn.Module):
    def forward(self, weight):
        return weight / 2


def uses_kernels(layer):
    return "RecurraScan" in type(layer(draw(layer)[0])[1].grad_fn).__name__


def test_accelerate_reaches_every_layer():
    layers = [pair(kind, **DEEP)[1] for kind in KINDS]
    model = nn.ModuleDict({"deep": nn.Sequential(nn.ModuleList(layers)), "again": layers[1]})
    model["cell"] = nn.GRUCell(I, H)
    cases = [(layer, *draw(layer)) for layer in layers]
    expected, text = [everything(*case) for case in cases], repr(model)
    parameters = dict(model.named_parameters())
    for _ in range(2):
        assert rt.accelerate(model) is model
        assert [type(each) for each in model["deep"][0]] == [rt.RNN, rt.GRU, rt.LSTM]
    assert type(model["cell"]) is nn.GRUCell
    assert repr(model) == text
    assert all(each is parameters.pop(name) for name, each in model.named_parameters())
    assert not parameters
    assert_close([everything(*case) for case in cases], expected)


def train(layer, optimiser, steps=2):
    torch.manual_seed(2)
    for _ in range(steps):
        optimiser.zero_grad()
        weighted_sum(layer(*draw(layer))).backward()
        optimiser.step()
    return dict(layer.named_parameters()), layer(*draw(layer))


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_an_optimiser_and_hooks_go_on_working():
    found = []
    for change in (rt.accelerate, lambda layer: layer):
        _, layer = pair("GRU")
        layer.register_forward_pre_hook(lambda _, given: (given[0] + 1, given[1]))
        layer.register_forward_hook(lambda _, __, made: (made[0] * 2, made[1]))
        layer.register_full_backward_pre_hook(lambda _, seeds: (seeds[0] * 3, seeds[1]))
        layer.weight_hh_l0.register_hook(torch.neg)
        optimiser = torch.optim.SGD(layer.parameters(), 0.01, momentum=0.9)
        train(layer, optimiser)
        found.append(train(change(layer), optimiser))
    assert_close(*found)


def test_accelerate_keeps_a_subclass():
    layer = Described(I, H, dtype=torch.float64)
    (x, hx), text = draw(layer), repr(layer)
    expected = everything(layer, x, hx)
    assert not uses_kernels(layer)
    kind = type(rt.accelerate(layer))
    assert type(rt.accelerate(layer)) is kind
    assert all(isinstance(layer, each) for each in (Described, rt.GRU, nn.GRU))
    assert uses_kernels(layer)
    assert repr(layer) == text
    assert_close(everything(layer, x, hx), expected)
    assert not uses_kernels(Described(I, H))


def test_accelerate_leaves_another_forward_alone_and_says_so(caplog):
    patched = nn.GRU(I, H)
    patched.forward = partial(nn.GRU.forward, patched)
    model = nn.ModuleDict({"a": Doubled(I, H), "b": patched, "c": Tripled(I, H), "d": nn.GRU(I, H)})
    with caplog.at_level(logging.INFO, "recurra"):
        rt.accelerate(model)
    assert [type(each) for each in model.values()] == [Doubled, nn.GRU, Tripled, rt.GRU]
    assert caplog.messages == [
        "accelerate left a alone: this Doubled has its own forward.",
        "accelerate left b alone: this GRU has its own forward.",
    ]


def test_our_layers_can_be_subclassed():
    ours, theirs = Tripled(I, H, dtype=torch.float64), pair("GRU")[1]
    ours.load_state_dict(theirs.state_dict())
    x, hx = draw(ours)
    assert isinstance(ours, nn.GRU)
    assert_close(ours(x, hx)[0], 3 * theirs(x, hx)[0])


MAKERS = {
    "ours": lambda: rt.GRU(I, H, dtype=torch.float64),
    "accelerated": lambda: rt.accelerate(nn.GRU(I, H, dtype=torch.float64)),
    "their subclass": lambda: rt.accelerate(Described(I, H, dtype=torch.float64)),
    "our subclass": lambda: Tripled(I, H, dtype=torch.float64),
}


def saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_copies(make, clone):
    torch.manual_seed(0)
    x, hx = draw(layer := make())
    expected, other = everything(layer, x, hx), clone(layer)
    assert (type(other), repr(other)) == (type(layer), repr(layer))
    layer.reset_parameters()
    assert_same_bits(everything(other, x, hx), expected)


def halve(layer, name="weight_hh_l0"):
    return parametrize.register_parametrization(layer, name, Halve())


@pytest.mark.parametrize("kind", [nn.GRU, Described])
@pytest.mark.parametrize("early", [0, 1, 2], ids=["after", "before and after", "before"])
def test_parametrisations_come_and_go(kind, early):
    torch.manual_seed(0)
    theirs, names = kind(I, H, dtype=torch.float64), ["weight_hh_l0", "bias_ih_l0"]
    ours, (x, hx) = copy.deepcopy(theirs), draw(theirs)
    for count, name in enumerate(names):
        halve(theirs, name)
        halve(rt.accelerate(ours) if count >= early else ours, name)
    rt.accelerate(ours)
    for name in names:
        for layer in (ours, copy.deepcopy(ours)):
            assert all(isinstance(layer, each) for each in (kind, rt.GRU))
            assert uses_kernels(layer)
            assert_close(everything(layer, x, hx), everything(theirs, x, hx))
        for layer in (ours, theirs):
            parametrize.remove_parametrizations(layer, name)
    assert type(ours) is type(rt.accelerate(kind(I, H)))
    assert_close(everything(pickle.loads(pickle.dumps(ours)), x, hx), everything(theirs, x, hx))


def test_a_parametrised_layer_refuses_pickle_as_torchs_does():
    for layer in pair("GRU"):
        with pytest.raises(RuntimeError, match="only supported through state_dict"):
            pickle.dumps(halve(layer))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [halve, parametrizations.weight_norm, parametrizations.orthogonal, nn.utils.weight_norm],
)
def test_training_through_a_derived_weight(wrap):
    found = []
    for layer in pair("LSTM"):
        torch.manual_seed(1)
        wrap(layer, "weight_hh_l0")
        found.append(train(layer, torch.optim.SGD(layer.parameters(), 0.05)))
    assert_close(*found)


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_optimiser_is_seen(optimiser):
    found = [train(each, optimiser(each.parameters(), 0.05, fused=True)) for each in pair("LSTM")]
    assert_close(*found, 1e-8)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight_hh_l0.data.mul_(2),
        lambda layer: layer.bias_hh_l0.detach().numpy().fill(0.5),
        lambda layer: setattr(layer.weight_ih_l0, "data", -layer.weight_ih_l0.data),
        lambda layer: setattr(layer, "weight_hh_l0", nn.Parameter(layer.weight_hh_l0 * 2)),
        lambda layer: nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(layer.parameters()).flip(0), layer.parameters()
        ),
        lambda layer: layer.half().double(),
    ],
)
@pytest.mark.parametrize("steps", [1, 40])
def test_changed_weights_are_the_ones_used(change, steps):
    ours, theirs = pair("GRU")
    x, hx = draw(ours, steps)
    before = everything(ours, x, hx)
    change(ours)
    change(theirs)
    assert_close(found := everything(ours, x, hx), everything(theirs, x, hx))
    assert not torch.equal(found[0][0], before[0][0])


def test_functional_call():
    ours, theirs = pair("LSTM")
    (x, hx), found = draw(ours), []
    for layer in (ours, theirs):
        weights = {name: 2 * each for name, each in layer.named_parameters() if "hh" in name}

        def call(*arguments, layer=layer, weights=weights):
            return torch.func.functional_call(layer, weights, arguments)

        found.append((everything(layer, x, hx, call=call), layer(x, hx)))
    assert_close(*found)


def test_an_lstm_takes_a_list_or_a_stack_as_its_state():
    ours, theirs = pair("LSTM")
    x, hx = draw(ours)
    assert_close([ours(x, list(hx)), ours(x, torch.stack(hx))], [theirs(x, hx)] * 2)


X, STATE = torch.ones(T, B, I), torch.ones(1, B, H)
PACKED = pack_padded_sequence(X, [6, 4, 2, 2])


@pytest.mark.parametrize(
    ("kind", "changes", "error", "words"),
    [
        ("GRU", {"input": X.numpy()}, rc.DTypeError, "input is of type ndarray"),
        ("GRU", {"input": X[..., :2]}, rc.ShapeError, r"\(6, 4, 2\), expected .*input_size=3"),
        ("GRU", {"input": X[None]}, rc.ShapeError, r"input has shape \(1, 6, 4, 3\)"),
        ("GRU", {"input": X[0, :, :2]}, rc.ShapeError, r"input has shape \(4, 2\)"),
        ("GRU", {"input": X.double()}, rc.DTypeError, r"input is torch.float64.*\.to\("),
        ("GRU", {"input": X.half()}, rc.DTypeError, "input is torch.float16"),
        ("GRU", {"input": X.long()}, rc.DTypeError, "input is torch.int64"),
        ("GRU", {"input": X.to_sparse()}, rc.DTypeError, "input is .*sparse.*dense"),
        ("GRU", {"hx": (STATE, STATE)}, rc.DTypeError, "hx is of type tuple"),
        ("GRU", {"hx": STATE[0]}, rc.ShapeError, r"hx has shape \(4, 5\).*batch=4, width=5"),
        ("GRU", {"hx": STATE.to("meta")}, rc.ArgumentError, "hx is on meta, expected cpu"),
        ("GRU", {"input": X[:, 0], "hx": STATE}, rc.ShapeError, "input has no batch axis"),
        ("LSTM", {"hx": STATE}, rc.DTypeError, r"pair of tensors \(h, c\)"),
        ("LSTM", {"hx": (STATE, None)}, rc.DTypeError, r"pair of tensors \(h, c\)"),
        ("LSTM", {"hx": (STATE, STATE[:, :1])}, rc.ShapeError, r"hx\[1\] has shape \(1, 1, 5\)"),
        ("GRU", {"lengths": [1, 2]}, rc.ShapeError, "lengths has 2 entries"),
        ("GRU", {"lengths": torch.tensor([1, -1, 2, 3])}, rc.ShapeError, r"lengths\[1\] is -1"),
        ("GRU", {"lengths": torch.full((B,), 1.5)}, rc.RecurraError, "lengths"),
        ("GRU", {"lengths": torch.ones(B, 1).long()}, rc.ShapeError, "lengths"),
        ("GRU", {"mask": torch.ones(B, T)}, rc.ShapeError, "mask has shape.*transposed"),
        ("GRU", {"resets": torch.full((T, B), 0.5)}, rc.ArgumentError, "resets holds 0.5"),
        ("GRU", {"resets": "all"}, rc.DTypeError, "resets"),
        ("GRU", {"mask": PACKED}, rc.ArgumentError, "mask is packed, but not"),
        ("GRU", {"input": PACKED, "lengths": [1] * B}, rc.ArgumentError, "have their own"),
        ("GRU", {"input": PACKED, "mask": X[..., 0]}, rc.ShapeError, r"mask has .*total=14"),
        (
            "GRU",
            {"input": PACKED, "resets": pack_padded_sequence(X[..., 0], [5, 5, 2, 2])},
            rc.ArgumentError,
            "resets is packed, but not",
        ),
    ],
)
def test_errors(kind, changes, error, words):
    layer, _ = pair(kind, dtype=torch.float32)
    with pytest.raises(error, match=words):
        layer(**{"input": X} | changes)


@pytest.mark.parametrize(
    ("weight", "error", "words"),
    [
        (torch.ones(3 * H, H + 1), rc.ShapeError, r"weight_hh_l1 has shape \(15, 6\)"),
        (torch.ones(3 * H, H).double(), rc.DTypeError, "weight_hh_l1 is torch.float64"),
        (torch.ones(3 * H, H, device="meta"), rc.ArgumentError, "weight_hh_l1 is on meta"),
        (None, rc.DTypeError, "weight_hh_l1 is of type NoneType"),
    ],
)
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_wrong_weight_is_named(weight, error, words, dropout):
    layer, _ = pair("GRU", dtype=torch.float32, num_layers=2, dropout=dropout)
    layer.weight_hh_l1 = weight if weight is None else nn.Parameter(weight)
    with pytest.raises(error, match=words):
        layer(X)


def test_errors_outside_a_call():
    with pytest.raises(ValueError, match="gelu"):
        rt.RNN(I, H, nonlinearity="gelu")
    with pytest.raises(rc.DTypeError, match="model is of type list"):
        rt.accelerate([nn.GRU(I, H)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "rows", [{}, {"lengths": [2, 6, 1, 3]}, {"lengths": [2, 0, 1, 3]}, {"resets": np.eye(B, T)}]
)
def test_on_the_meta_device(kind, rows):
    ours, theirs = pair(kind, batch_first=True, **DEEP)
    x, hx = draw(ours)
    expected = flat(theirs(x, hx))
    found = flat(ours.to("meta")(*optree.tree_map(lambda each: each.to("meta"), (x, hx)), **rows))
    assert [(each.shape, each.is_meta) for each in found] == [(y.shape, True) for y in expected]


def test_a_layer_built_on_the_meta_device_comes_to_life():
    _, theirs = pair("GRU")
    with torch.device("meta"):
        ours = rt.GRU(I, H, dtype=torch.float64)
    ours.to_empty(device="cpu").load_state_dict(theirs.state_dict())
    x, hx = draw(ours)
    assert_close(everything(ours, x, hx), everything(theirs, x, hx))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [None, torch.tensor([2, 5, 1, 3])], ids=["whole", "lengths"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_kernels_give_other_devices_the_same(kind, lengths, batch_first):
    layer, _ = pair(kind, batch_first=batch_first, **DEEP)
    x, hx = draw(layer)
    found = everything(layer, x, hx, call=partial(layers.by_torch, layer), lengths=lengths)
    assert_close(found, everything(layer, x, hx, lengths=lengths))


@pytest.mark.parametrize("kind", KINDS)
def test_the_interpreter_gives_other_devices_the_same(monkeypatch, kind):
    layer, _ = pair(kind, **DEEP)
    (x, hx), rows, run = draw(layer), draw_rows(), autograd.run
    expected = everything(layer, x, hx, **rows)
    monkeypatch.setattr(autograd, "run", lambda *call: run(*call[:3], torch.device("meta")))
    monkeypatch.delattr("recurra.hosts.torch.jobs.Job.forward")
    assert_close(everything(layer, x, hx, **rows), expected)


def both(kind=nn.GRU, **options):
    theirs = kind(I, H, **options).double()
    return theirs, rt.accelerate(copy.deepcopy(theirs))


def test_what_torch_nn_copies_may_be_changed_in_place():
    x, found = torch.randn(3, 7, I, dtype=torch.float64), []
    for layer in both(batch_first=True):
        changed, h = x.clone(), torch.ones(1, 3, H, dtype=torch.float64)
        packed = pack_padded_sequence(x, [2, 7, 4], batch_first=True, enforce_sorted=False)
        loss = layer(changed)[0].sum() + layer(packed, h)[1].sum()
        changed += 1
        h += 1
        found.append(torch.autograd.grad(loss, list(layer.parameters())))
    assert_close(*found)


def test_weights_that_go_round_the_parameters():
    x, found = torch.randn(7, 3, I).double(), []
    for layer in both():
        layer._flat_weights = [2 * each for each in layer._flat_weights]
        doubled, weight = layer(x), layer._parameters.pop("weight_hh_l0")
        layer._flat_weights = list(map(partial(getattr, layer), layer._parameters))
        layer._flat_weights.insert(1, weight)
        layer.weight_hh_l0 = weight * 0.5
        halved = layer(x)
        del layer.weight_hh_l0
        layer._parameters["weight_hh_l0"] = weight
        found.append((doubled, halved, layer(x)))
    assert_close(*found)


def test_a_subclass_keeps_its_names_and_what_torch_nn_would_call():
    class Named(nn.GRU):
        _states = _weights = None

    class Permuting(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return 2 * hx

    x = torch.randn(7, 3, I).double()
    for kind in (Named, Permuting):
        theirs, ours = both(kind)
        assert isinstance(ours, rt.GRU) == (kind is Named)
        assert_close(ours(x), theirs(x))
