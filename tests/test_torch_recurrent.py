"""`Recurrent` against the Python loop over the very same module."""

import copy
import io
import math
import pickle
import random
import shutil
import types

import numpy as np
import optree
import published_cells
import pytest
import torch
from support import assert_close, loop, soaked
from torch import nn
from torch.autograd import Variable
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import recurra as rc
from recurra.backends.cpu import loader
from recurra.torch import Recurrent
from recurra.torch.translation import recordings

STEPS, BATCH, INPUT, HIDDEN = 5, 3, 4, 6


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def randomised(cell):
    cell = cell.double()
    for parameter in cell.parameters():
        nn.init.uniform_(parameter, -0.8, 0.8)
    return cell


def python_loop(cell, x, state, static=None):
    outputs = []
    for frame in x:
        result = cell(frame, state, *([] if static is None else [static]))
        is_state = optree.tree_structure(result) == optree.tree_structure(state)
        output, state = (optree.tree_leaves(result)[0], result) if is_state else result
        outputs.append(output)
    return optree.tree_map(lambda *each: torch.stack(each), *outputs), state


def with_gradients(run, leaves):
    torch.manual_seed(1)
    results = optree.tree_leaves(run())
    loss = sum((each * (1 + index)).sin().sum() for index, each in enumerate(results))
    leaves = [each for each in optree.tree_leaves(leaves) if each.requires_grad]
    return results, torch.autograd.grad(loss, leaves, materialize_grads=True)


def check(cell, x, state, layer=None, **static):
    """Twice, since the first call translates and the second replays."""
    layer = Recurrent(cell) if layer is None else layer
    leaves = (x, state, static, list(cell.parameters()))
    expected = with_gradients(lambda: python_loop(cell, x, state, **static), leaves)
    for _ in range(2):
        found = with_gradients(lambda: layer(x, state, **static), leaves)
        for got, wanted in zip(*map(optree.tree_leaves, (found, expected)), strict=True):
            torch.testing.assert_close(got, wanted, rtol=1e-8, atol=1e-9)


class Cell(nn.Module):
    """`body(self, x, h)` with some parameters to use."""

    def __init__(self, body):
        super().__init__()
        self.body, self.linear = body, nn.Linear(INPUT + HIDDEN, HIDDEN)
        self.matrix = nn.Parameter(torch.empty(HIDDEN, HIDDEN))
        self.vector = nn.Parameter(torch.empty(HIDDEN))

    def forward(self, x, h):
        return self.body(self, self.linear(torch.cat([x, h], 1)), h)


def cell_of(body):
    return randomised(Cell(body))


def arguments(batch=BATCH):
    return normal(STEPS, batch, INPUT), normal(batch, HIDDEN)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "LayerNormLSTM",
        "MinimalGRU",
        "MinimalGatedUnit",
        "IndRNN",
        "EntityAwareLSTM",
        "StabilisedSLSTM",
        "ZoneoutLSTM",
    ],
)
def test_published_cells(name, training):
    cell = randomised(getattr(published_cells, name)(INPUT, HIDDEN)).train(training)
    states = [normal(BATCH, HIDDEN).detach().abs().requires_grad_() for _ in range(cell.states)]
    static = {"static": normal(BATCH, INPUT)} if name == "EntityAwareLSTM" else {}
    check(cell, normal(STEPS, BATCH, INPUT), tuple(states) if states[1:] else states[0], **static)


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_torch_s_own_cells_need_no_state(kind):
    cell, x = kind(INPUT, HIDDEN), torch.randn(STEPS, BATCH, INPUT)
    layer = getattr(nn, kind.__name__.removesuffix("Cell"))(INPUT, HIDDEN)
    layer.load_state_dict({f"{name}_l0": value for name, value in cell.state_dict().items()})
    outputs, final = layer(x)
    assert_close(Recurrent(cell)(x), (outputs, optree.tree_map(lambda each: each[0], final)))


def side_by_side(*functions):
    """One cell for many operations, whose results are outputs, since each cell compiles."""
    return cell_of(lambda self, a, h: ([each(self, a, h) for each in functions], torch.tanh(a)))


ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SELU(), nn.CELU(0.5), nn.GELU()),
    *(nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus(2, 1), nn.Softsign(), nn.LogSigmoid()),
    *(nn.Hardtanh(-0.3, 0.4), nn.Hardshrink(), nn.Softshrink(), nn.Tanhshrink()),
    *(
        nn.Threshold(0.1, 3),
        nn.Softmax(1),
        nn.LogSoftmax(-1),
        nn.Softmin(1),
        nn.GLU(),
        nn.Identity(),
    ),
]


def test_activations():
    check(side_by_side(*(lambda _, a, h, f=f: f(a) for f in ACTIVATIONS)), *arguments())


def test_hard_sigmoid_and_swish():
    """PyTorch's own gradients of these have only single precision."""
    cell, (x, h) = (
        cell_of(lambda _, a, h: functional.hardsigmoid(4 * a) + functional.hardswish(a)),
        arguments(),
    )
    found = with_gradients(lambda: Recurrent(cell)(x, h), x)
    assert_close(found, with_gradients(lambda: python_loop(cell, x, h), x), 1e-6)


def test_arithmetic():
    cell = side_by_side(
        lambda _, a, h: torch.add(a, h, alpha=3) - torch.sub(a, 0.3, alpha=2) * np.sqrt(2),
        lambda _, a, h: 1.5 - a / (2 + h**2) + 3 / (1 + a.square()) + 2**h + a.abs() ** 1.7,
        lambda _, a, h: torch.addcmul(a, a, h, value=0.5) + torch.addcdiv(a, h, a.exp()),
        lambda _, a, h: a.lerp(h, 0.3) + a.sinh() + h.cosh() + a.exp2() + a.sigmoid().logit(),
        lambda _, a, h: a.exp().log2() + h.exp().log10() + a.exp().rsqrt() + torch.erf(-a),
        lambda _, a, h: a.clamp(-0.2, 0.5) + h.clamp(max=0.1) + a.clamp_min(h) + torch.min(a, h),
        lambda _, a, h: torch.where(a > h, a, 0.25) + a.masked_fill(h <= 0, -3) * a.sign(),
        lambda _, a, h: (((a > 0) & ~(h > 0)) | (a < -1)).to(a.dtype) + ((a > 0) + (h > 0)) * a,
        lambda _, a, h: torch.logaddexp(a, h) + a.bool().double() + a.type_as(h).to(h.device),
        lambda _, a, h: (4 * a).round() + (4 * a).floor() * h + (4 * a).ceil() + a.nan_to_num(),
        lambda _, a, h: a.clone().index_put_([a > h], torch.tensor(0.5, dtype=a.dtype)),
        lambda self, a, h: functional.prelu(a, self.vector) + torch.tensor([0.5]) * a,
    )
    check(cell, *arguments())


def test_reductions():
    cell = side_by_side(
        lambda _, a, h: a.sum(1) + h.mean(-1) + a.amax(1) + a.amin(1) + a.logsumexp(1),
        lambda _, a, h: a.var(1, keepdim=True) + h.std(-1, correction=0, keepdim=True) * a,
        lambda _, a, h: a.relu().max(1).values + (a - a.detach()).min(dim=-1)[0],
        lambda _, a, h: functional.normalize(a) + a.norm(1, -1, True) + a.norm(math.inf, 1, True),
        lambda _, a, h: a.softmax(-1).cumsum(-1) + functional.cosine_similarity(a, h)[:, None],
        lambda self, a, h: functional.rms_norm(a, [HIDDEN], self.vector, 1e-6),
        lambda self, a, h: functional.group_norm(a, 2, self.vector, self.vector),
        lambda _, a, h: torch.stack([a, h], 1).mean(1) + a.view(-1, 2, 3).sum(-1).repeat(1, 3),
    )
    check(cell, *arguments())


def test_products_and_views():
    cell = side_by_side(
        lambda self, a, h: torch.mm(self.matrix, a.t()).T + a @ self.matrix.T[:, 1:2],
        lambda self, a, h: a @ self.vector + torch.einsum("bi,bi->b", a, h),
        lambda self, a, h: torch.addmm(h, a, self.matrix, beta=0.5, alpha=2),
        lambda self, a, h: (a.view(-1, 2, 3) @ self.matrix[:3]).flatten(1),
        lambda _, a, h: torch.bmm(a[:, :2, None], h[:, None]),
        lambda _, a, h: torch.bmm(a[:, None, :2], h.unflatten(1, (2, 3))).squeeze(1),
        lambda _, a, h: torch.cat([*a.split([1, 5], 1)[::-1], h[..., 2:4], a.narrow(1, 1, 2)], 1),
        lambda _, a, h: a.flip(1) + h.roll(2, 1) + a[:, [5, 0, 1, 1, 2, 3]] + a[:, 2, None],
        lambda _, a, h: functional.pad(a[:, ::2], (2, -1), value=0.5),
        lambda self, a, h: torch.cat([a, self.vector.repeat(len(a), 1), a.new_ones(len(a), 1)], 1),
    )
    check(cell, *arguments())


def test_updates_in_place_are_seen_through_views():
    def body(self, a, h):
        whole = torch.zeros(a.size(0), 2 * HIDDEN, dtype=a.dtype, device=a.device)
        left, right = whole[:, :HIDDEN], whole[:, HIDDEN:]
        whole[:, :HIDDEN] = a
        whole[:, HIDDEN:] += h
        whole[:, 0] = 0.5
        whole *= 0.7
        return (left + right).add_(self.vector).tanh_()

    check(cell_of(body), *arguments())


def test_gradients_stop_where_the_cell_stops_them():
    def body(self, a, h):
        with torch.no_grad():
            scale, weight = h.abs() + 1, self.vector * 2
        soft, later = torch.sigmoid(a), a * 1
        with torch.no_grad():
            later.clamp_(-0.1, 0.1)
        return soft + ((a > 0).double() - soft).detach() + a * weight / scale + h.data * later

    check(cell_of(body), *arguments())


def test_work_on_parameters_alone_may_be_anything():
    def body(self, a, h):
        rotation = torch.linalg.matrix_exp(self.matrix - self.matrix.T)
        return torch.tanh(a @ rotation + h * torch.cos(self.vector) * self.vector[0].item())

    cell = cell_of(body)
    parametrizations.weight_norm(cell.linear)
    check(cell, *arguments())


@pytest.mark.parametrize(
    "noise",
    [
        lambda a: functional.dropout(a, 0.4),
        lambda a: nn.Dropout(0.4, inplace=True)(a * 1) + functional.alpha_dropout(a, 0.2, True),
        lambda a: a * torch.bernoulli(torch.full_like(a, 0.7)) + torch.bernoulli(a.sigmoid()),
        lambda a: a * (torch.rand(a.shape) < 0.5) + torch.randn_like(a),
        lambda a: a * a.data.new(a.size()).bernoulli_(0.6) + torch.normal(a, 0.3),
        lambda a: functional.gumbel_softmax(a, tau=0.7),
    ],
)
def test_a_seed_gives_the_random_numbers_of_the_loop(noise):
    cell, (x, h) = cell_of(lambda _, a, h: torch.tanh(noise(a))), arguments()
    check(cell, x, h)
    assert not torch.equal(Recurrent(cell)(x, h)[0], Recurrent(cell)(x, h)[0])


@pytest.mark.parametrize("batch", [1, BATCH, HIDDEN, 11])
def test_a_cell_may_depend_on_the_batch(batch):
    cell = cell_of(lambda self, a, h: torch.tanh(a * self.mask + h / math.sqrt(len(h))))
    for _ in range(2):
        cell.mask = torch.rand(batch, HIDDEN, dtype=torch.float64)
        check(cell, *arguments(batch))
    check(cell_of(lambda _, a, h: torch.tanh(a / len(a))), *arguments(batch))


def test_a_cell_may_branch_on_the_batch():
    cell = cell_of(lambda _, a, h: a.tanh() if len(a) == 1 or a.size(0) > 16 else a.sigmoid())
    for batch in (3, 1, 32, 3, 11):
        check(cell, *arguments(batch))


def test_rows_in_many_pieces():
    def outer(self, a, h):
        pairs = (torch.cat([a, h, -a], 1)[:, :, None] * a.repeat(1, 3)[:, None]).tanh()
        return pairs.sum(1) + pairs.mean(2) + pairs[:, :, 0]

    def infinite(self, a, h):
        wide = torch.cat([a, h, -a], 1)
        return wide.masked_fill(wide > 0.5, -math.inf).repeat_interleave(2, 1).flip(1).exp()

    check(side_by_side(outer, infinite), *arguments())


def test_block_diagonal_weights_of_a_real_size():
    cell = published_cells.StabilisedSLSTM(INPUT, 128).double()
    cell.r.data /= 8
    check(cell, normal(STEPS, BATCH, INPUT), tuple(torch.rand(4, BATCH, 128).double()))


def test_the_order_of_a_dict_s_keys_counts():
    class Joining(nn.Module):
        def forward(self, x, state):
            h = torch.tanh(torch.cat(list(x.values()), 1) + state["c"])
            return {"h": h, "c": state["h"]}

    layer, state = Recurrent(Joining()), {"h": normal(BATCH, HIDDEN), "c": normal(BATCH, HIDDEN)}
    first, second = normal(1, BATCH, 2), normal(1, BATCH, 4)
    for x in ({"a": first, "b": second}, {"b": second, "a": first}):
        assert_close(layer(x, state)[0], torch.tanh(torch.cat(list(x.values()), 2) + state["c"]))


def test_a_counter_that_changes_nothing_is_allowed():
    def body(self, a, h):
        self.calls += 1
        return a.tanh()

    cell = cell_of(body)
    cell.calls = 0
    check(cell, *arguments())


def test_checkpointing_the_first_call():
    cell, (x, h) = cell_of(lambda self, a, h: a + h * self.vector.sigmoid()), arguments()
    layer, leaves = Recurrent(cell), (x, cell.vector)
    found = with_gradients(lambda: checkpoint(layer, x, h, use_reentrant=False), leaves)
    assert_close(found, with_gradients(lambda: python_loop(cell, x, h), leaves))


def test_tensors_in_a_list_break_the_compiled_graph():
    cell = cell_of(lambda self, a, h: a.tanh() * self.masks[0])
    cell.masks = [torch.rand(HIDDEN)]
    check(cell, *arguments(), torch.compile(Recurrent(cell), backend="aot_eager"))


SCALE = 1.0


def test_nothing_that_a_cell_reads_goes_stale(monkeypatch):
    settings, shifts = types.SimpleNamespace(leak=0.5), [0.0]

    def body(self, a, h):
        a = self.dropout(self.activation(a * SCALE + shifts[0]))
        return self.offset + (settings.leak * h + a if self.leaks else a)

    cell = cell_of(body)
    cell.leaks, cell.activation, cell.dropout = True, torch.tanh, nn.Dropout(0.5)
    cell.offset = torch.zeros(HIDDEN)
    layer, (x, h) = Recurrent(cell), arguments()
    for change in (
        lambda: None,
        lambda: setattr(cell.dropout, "p", 0.2),
        layer.eval,
        lambda: setattr(settings, "leak", 0.25),
        lambda: monkeypatch.setitem(globals(), "SCALE", 0.3),
        lambda: shifts.insert(0, 0.4),
        lambda: cell.offset.add_(0.1),
        lambda: cell.linear.weight.data.mul_(2),
        lambda: setattr(cell, "activation", torch.sigmoid),
        lambda: setattr(cell, "leaks", False),
        lambda: cell.linear.register_forward_hook(lambda _, __, output: -output),
        layer.train,
    ):
        change()
        check(cell, x, h, layer)


def test_new_sizes_and_numbers_need_no_translation_and_no_kernel(monkeypatch):
    cell = cell_of(lambda self, a, h: torch.tanh(a / self.temperature))
    cell.temperature = 0.9
    check(cell, *arguments())
    monkeypatch.delattr(recordings, "Recorder")
    monkeypatch.delattr(loader, "compile_object")
    cell.temperature = 0.8
    check(cell, normal(9, 2, INPUT), normal(2, HIDDEN))


def test_nests_and_states_with_more_axes():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(INPUT, HIDDEN)

        def forward(self, x, state):
            memory = state["memory"].softmax(-1) + self.linear(x).view(-1, 2, 3)
            return {"all": memory, "sum": memory.sum((1, 2))}, {"memory": memory}

    check(randomised(Heads()), normal(STEPS, BATCH, INPUT), {"memory": normal(BATCH, 2, 3)})


@pytest.mark.parametrize("reverse", [False, True])
def test_the_keywords_of_scan(reverse, each_backend):
    cell = randomised(published_cells.EntityAwareLSTM(INPUT, HIDDEN))
    x, state = normal(STEPS, BATCH, INPUT), (normal(HIDDEN), normal(BATCH, HIDDEN))
    tensors = {"static": normal(BATCH, INPUT), "reset_state": (normal(HIDDEN), normal(HIDDEN))}
    flags = {"mask": torch.rand(STEPS, BATCH) < 0.8, "resets": torch.rand(STEPS, BATCH) < 0.3}
    options = {"lengths": [5, 0, 3], "reverse": reverse, **tensors}
    leaves = (x, state, tensors, list(cell.parameters()))

    def one_row(_, *rows):
        return optree.tree_map(lambda y: y[0], cell(*optree.tree_map(lambda y: y[None], rows)))

    def batch_first():
        turned = {name: each.T for name, each in flags.items()}
        y, final = Recurrent(cell)(x.transpose(0, 1), state, batch_first=True, **turned, **options)
        return y.transpose(0, 1), final

    expected = with_gradients(lambda: loop(one_row, None, x, state, **flags, **options), leaves)
    assert_close(with_gradients(batch_first, leaves), expected)


def test_packed_and_ragged_inputs():
    layer, (x, h), lengths = (
        Recurrent(randomised(nn.GRUCell(INPUT, HIDDEN))),
        arguments(),
        [2, 5, 3],
    )
    resets = torch.rand(STEPS, BATCH) < 0.3
    outputs, final = layer(x, h, lengths=lengths, resets=resets)
    packed, flags = (pack_padded_sequence(y, lengths, enforce_sorted=False) for y in (x, resets))
    found, last = layer(packed, h, resets=flags)
    assert_close((pad_packed_sequence(found)[0], last), (outputs, final))
    ragged, flags = (
        rc.Ragged.from_list(y[:n, b] for b, n in enumerate(lengths)) for y in (x, resets)
    )
    found, last = layer(ragged, h, resets=flags)
    assert_close((found[2], last), (outputs[:3, 2], final))


def test_generation():
    class Oscillator(nn.Module):
        def forward(self, _, h):
            return torch.tanh(h.roll(1, 1) * 1.5)

    h = normal(BATCH, HIDDEN)
    expected = python_loop(Oscillator(), [None] * STEPS, h)
    assert_close(Recurrent(Oscillator())(None, h, steps=STEPS), expected)


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x > 0).double()


def counting(self, a, h):
    self.count = getattr(self, "count", 2) + 1
    return a / self.count


def clockwork(self, a, h):
    self.count = getattr(self, "count", 0) + 1
    return a if self.count % 6 else h


def reusing(self, a, h):
    scale = self.vector.clone()
    return a * scale + h * scale.mul_(2)


def remembering(self, a, h):
    self.previous = a + getattr(self, "previous", 0)
    return self.previous


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda _, a, h: torch.sin(a),
            r"recurrent.py:\d+ uses sin \(aten::sin\).*\n.*torch.sin\(a\)",
        ),
        (lambda _, a, h: a if a[0, 0] > 0 else h, "uses __bool__ to read the numbers.*torch.where"),
        (lambda _, a, h: a * a.tolist()[0][0], "uses tolist to read the numbers"),
        (lambda _, a, h: a - a.mean(0), "uses mean in a way that mixes the sequences"),
        (lambda _, a, h: a + h[0], "uses add in a way that mixes the sequences"),
        (lambda _, a, h: a.flip(0), "not computed in the same way for each sequence"),
        (lambda _, a, h: a.long().double(), "uses long to round to torch.int64"),
        (lambda _, a, h: a * a.max(1, True).indices, "uses mul on values .* indices"),
        (lambda _, a, h: a + torch.empty_like(a), "those of an empty tensor"),
        (lambda self, a, h: a @ functional.dropout(self.matrix), "does not start with the batch"),
        (lambda self, a, h: self.vector.data.copy_(a[0]), "uses copy_ to write into a tensor"),
        (lambda _, a, h: Surrogate.apply(a), "inside an autograd.Function"),
        (lambda _, a, h: (a, a, a), r"returned \(\*, \*, \*\), expected the new state"),
        (lambda _, a, h: (3, a), "returned a int, expected tensors"),
        (lambda _, a, h: a / Variable(h.data).norm(), "by a way that cannot be followed"),
        (lambda _, a, h: a.requires_grad and a.register_hook(abs), "uses register_hook"),
        (lambda _, a, h: a if random.random() < 2 else h, "draw random numbers with PyTorch"),
        (reusing, "uses mul_ to change a tensor that is in use"),
        (counting, "does not do the same at each step"),
        (remembering, "kept from an earlier step"),
    ],
)
def test_what_cannot_be_translated(body, message):
    cell = cell_of(body)
    before = set(vars(cell))
    with pytest.raises(rc.TraceError, match=message):
        Recurrent(cell)(*arguments())
    assert set(vars(cell)) == before


def test_a_counter_that_matters_only_later():
    with pytest.raises(rc.TraceError, match="does not do the same at each step"):
        Recurrent(cell_of(clockwork))(*arguments())


def test_bad_arguments():
    layer, (x, h) = Recurrent(cell_of(lambda _, a, h: a)), arguments()
    for call, error, message in [
        (lambda: Recurrent(torch.tanh), rc.DTypeError, "expected a torch.nn.Module"),
        (lambda: layer(x), rc.ArgumentError, "state is None"),
        (lambda: layer(x.detach().numpy(), h), rc.DTypeError, "x is of type ndarray"),
        (lambda: layer(x, h[:2]), rc.ShapeError, r"state has shape \(2, 6\), expected \(batch=3"),
        (lambda: layer(x, h[None]), rc.ShapeError, r"state has shape \(1, 3, 6\)"),
        (lambda: layer(x, h.float()), rc.DTypeError, "state is torch.float32"),
        (lambda: layer(x, h, lengths=[1, 2, 6]), rc.ShapeError, r"lengths\[2\] is 6"),
        (lambda: layer(x[..., :2], h), RuntimeError, "3x8 and 10x6"),
        (lambda: Recurrent(cell_of(lambda _, a, h: a[:, 1:]))(x, h), rc.ShapeError, "returns"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_parametrisation_that_changes_itself_must_be_cached():
    cell, (x, h) = cell_of(lambda _, a, h: torch.tanh(a)), arguments()
    parametrizations.spectral_norm(cell.linear)
    with pytest.raises(rc.TraceError, match=r"parametrize\.cached"):
        Recurrent(cell)(x, h)
    with parametrize.cached():
        assert_close(Recurrent(cell)(x, h), python_loop(cell, x, h))


def test_copies_and_pickles_are_independent():
    layer, x = Recurrent(nn.GRUCell(INPUT, HIDDEN)), torch.randn(STEPS, BATCH, INPUT)
    expected = layer(x)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.cell.weight_hh.data.zero_()
    assert_close([each(x) for each in copies], [expected] * 2)


def test_inference_mode_autocast_and_other_devices():
    layer = Recurrent(published_cells.LayerNormLSTM(INPUT, HIDDEN))
    x, state = torch.randn(STEPS, BATCH, INPUT), (torch.randn(HIDDEN), torch.randn(HIDDEN))
    expected = layer(x, state)
    with torch.inference_mode():
        assert_close(layer(x, state), expected)
    with torch.autocast("cpu"):
        narrow = layer(x.bfloat16(), state)[0]
    assert narrow.dtype is torch.bfloat16
    assert_close(narrow.float(), expected[0], 0.05)
    outputs, _ = layer.to("meta")(x.to("meta"), tuple(each.to("meta") for each in state))
    assert (outputs.device.type, outputs.shape) == ("meta", expected[0].shape)


def test_transforms_and_higher_derivatives():
    cell, (x, h) = cell_of(lambda self, a, h: torch.tanh(a * self.vector.exp())), arguments()
    layer, params = Recurrent(cell), dict(Recurrent(cell).named_parameters())

    def loss(params, x):
        return torch.func.functional_call(layer, params, (x[:, None], h[0]))[0].sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 1))(params, x)
    expected = torch.autograd.grad(python_loop(cell, x[:, 1:2], h[:1])[0].sum(), cell.vector)
    assert_close(found["cell.vector"][1], expected[0])
    assert torch.autograd.gradcheck(layer, (x, h), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, (x, h), fast_mode=True)


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.dropout = nn.GRUCell(INPUT, HIDDEN), nn.Dropout(1.0)
        self.leak, self.offset, self.rates = 0.5, torch.randn(HIDDEN).double(), {"new": 0.5}

    def forward(self, x, h):
        new = self.gru(x, h) * self.rates["new"] * SCALE
        return self.leak * h + self.dropout(new) + self.offset + torch.zeros(h.shape)


@pytest.mark.parametrize("backend", ["eager", *soaked(["aot_eager"]), "inductor"])
def test_compiled_as_one_graph(backend, monkeypatch):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler.")
    torch.compiler.reset()
    cell = randomised(Leaky()).eval()
    layer = torch.compile(Recurrent(cell), fullgraph=True, backend=backend, dynamic=True)
    check(cell, *arguments(), layer)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(cell, normal(8, 2, INPUT), normal(2, HIDDEN), layer)
    for value in (0.3, 0.7):
        cell.leak = value
        check(cell, *arguments(), layer)
        cell.rates["new"] = value
        check(cell, *arguments(), layer)
        monkeypatch.setitem(globals(), "SCALE", value)
        check(cell, *arguments(), layer)
    check(cell.train(), *arguments(), layer)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_with_free_steps_and_batch(strict):
    cell, file = randomised(Leaky()).eval(), io.BytesIO()
    steps, batch = torch.export.Dim("steps"), torch.export.Dim("batch")
    free = ({0: steps, 1: batch}, {0: batch})
    example = tuple(each.detach() for each in arguments())
    program = torch.export.export(Recurrent(cell), example, dynamic_shapes=free, strict=strict)
    torch.export.save(program, file)
    x, h = normal(9, 2, INPUT), normal(2, HIDDEN)
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    found = with_gradients(lambda: exported(x, h), x)
    assert_close(found, with_gradients(lambda: python_loop(cell, x, h), x))
