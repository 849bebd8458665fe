"""Faults that other recurrent libraries have shipped, each at the sizes that showed it."""

from functools import partial

import numpy as np
import optree
import pytest
import torch
from support import assert_close, assert_same_bits
from test_torch_layers import (
    KINDS,
    check_against_loop,
    draw,
    everything,
    flat,
    halve,
    leaves,
    pair,
    torch_threads,
    train,
)
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import recurra as rc


def test_a_deep_wide_gru_keeps_the_order_of_its_gates():
    ours, theirs = pair("GRU", 80, 512, torch.float32, num_layers=2)
    x, hx = draw(ours, 10, 3)
    with torch.no_grad():
        assert_close(ours(x, hx), theirs(x, hx))


def test_the_candidates_hidden_bias_is_inside_the_reset_product():
    layer, _ = pair("GRU", 3, 4)
    layer.bias_hh_l0.data[8:] = 2
    check_against_loop(layer, *draw(layer, 5, 2))


def test_lstm_blocks_are_input_forget_candidate_output():
    layer, _ = pair("LSTM", 3, 5)
    layer.bias_ih_l0.data += torch.tensor([-2, -1, 1, 2]).repeat_interleave(5)
    check_against_loop(layer, *draw(layer, 4, 2))


def test_padding_gives_zeros_and_does_not_repeat_the_last_output():
    layer, _ = pair("LSTM", 3, 5)
    y, (h, _) = layer(*draw(layer, 4, 2), lengths=[4, 2])
    assert not y[2:, 1].any()
    assert_same_bits(h[0], y[[3, 1], [0, 1]])


def test_the_reverse_pass_begins_at_each_last_real_step():
    ours, theirs = pair("GRU", 9, 5, bidirectional=True)
    (x, hx), lengths = draw(ours, 7, 3), [7, 4, 1]
    y, h = ours(x, hx, lengths=lengths)
    for b, length in enumerate(lengths):
        assert_close((y[:length, b], h[:, b]), theirs(x[:length, b], hx[:, b]))


@pytest.mark.parametrize("real", [[2, 3, 4], [0, 1, 2], [0, 3, 4]], ids=["left", "right", "middle"])
def test_it_does_not_matter_where_the_padding_sits(real):
    ours, theirs = pair("RNN", 3, 4, bidirectional=True)
    x, hx = draw(ours, 5, 2)
    mask = torch.zeros(5, 2)
    mask[real] = 1
    y, h = ours(x, hx, mask=mask)
    assert_close((y[real], h), theirs(x[real], hx))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("steps", "lengths"), [(4, [0, 3]), (4, [0, 0]), (0, [0, 0]), (0, None)])
def test_an_empty_sequence_keeps_its_initial_state(each_backend, kind, steps, lengths):
    layer, _ = pair(kind, 3, 5)
    x, hx = draw(layer, steps, 2)
    y, final = layer(x, hx, lengths=lengths)
    assert not y[:, 0].any()
    assert not y[3:].any()
    assert_same_bits([each[:, 0] for each in leaves(final)], [each[:, 0] for each in leaves(hx)])
    check_against_loop(layer, x, hx, lengths=lengths)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch(kind):
    ours, theirs = pair(kind, 3, 5)
    x, hx = draw(ours, 4, 0)
    assert_close(everything(ours, x, hx), everything(theirs, x, hx))


@pytest.mark.parametrize("steps", [3, 2], ids=["other sizes", "as many steps as sequences"])
def test_batch_first_is_obeyed(steps):
    ours, theirs = pair("RNN", 4, 3, batch_first=True)
    x, hx = draw(ours, steps, 2)
    assert_close(ours(x, hx), theirs(x, hx))


def packed(rows, sizes, order=None):
    return PackedSequence(torch.ones(rows, 5), torch.tensor(sizes), order, order)


@pytest.mark.parametrize("kind", ["RNN", "LSTM"])
@pytest.mark.parametrize(
    ("x", "state", "lengths", "words"),
    [
        (torch.ones(5), (3, 3), None, r"input has shape \(5,\)"),
        (torch.ones(3, 2, 5), (1, 3, 3), None, r"hx.* has shape \(1, 3, 3\)"),
        (torch.ones(3, 2, 5), (1, 2, 3), torch.tensor([4, 1]), r"lengths\[0\] is 4"),
        (packed(5, [2, 2, 1]), (1, 1, 3), None, r"hx.* has shape \(1, 1, 3\).*batch=2"),
        (packed(5, [2, 2, 1]), (1, 2, 4), None, r"hx.* has shape \(1, 2, 4\).*width=3"),
        (packed(5, [2, 2, 1]), (2, 3), None, r"hx.* has shape \(2, 3\)"),
        (packed(6, [1, 2, 3]), (1, 1, 3), None, "batch_sizes .* never rise"),
        (packed(1, [2, -1]), (1, 2, 3), None, "batch_sizes .* positive"),
        (packed(3, [2, 2, 1]), (1, 2, 3), None, "adds up to 5, but the data has 3 rows"),
        (packed(7, [2, 2, 1]), (1, 2, 3), None, "adds up to 5, but the data has 7 rows"),
        (packed(0, []), (1, 2, 3), None, r"batch_sizes has shape \(0,\)"),
        (packed(3, [2, 1], torch.tensor([0, 2])), (1, 2, 3), None, "sorted_indices is"),
        (packed(3, [2, 1], torch.tensor([1, 1])), (1, 2, 3), None, "sorted_indices is"),
        (packed(3, [2, 1], torch.tensor([0])), (1, 1, 3), None, "sorted_indices is"),
        (packed(3, [2, 1], torch.tensor([0, 1, 2])), (1, 3, 3), None, "sorted_indices is"),
    ],
)
def test_wrong_shapes_get_a_clear_error(kind, x, state, lengths, words):
    layer, _ = pair(kind, 5, 3, torch.float32)
    h = torch.ones(state)
    with torch.no_grad(), pytest.raises(rc.ShapeError, match=words):
        layer(x, (h, h) if kind == "LSTM" else h, lengths=lengths)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("rows", [{}, {"mask": [[1, 0, 1]]}], ids=["whole", "masked"])
def test_a_state_of_another_type_is_refused_on_every_device(device, rows):
    layer, _ = pair("GRU", 10, 10, torch.float32)
    x, hx = draw(layer, 1, 3)
    with pytest.raises(rc.DTypeError, match=r"hx is torch\.float64, expected torch\.float32"):
        layer.to(device)(x.to(device), hx.to(device, torch.float64), **rows)


@pytest.mark.parametrize("dropout", [0.5, 0])
def test_backward_uses_the_dropout_mask_of_forward(dropout):
    layer, _ = pair("LSTM", 4, 4, num_layers=2, dropout=dropout)
    (x, hx), names = draw(layer, 3, 2), list(layer.state_dict())

    def run(x, h, c, *weights):
        torch.manual_seed(5)
        weights = dict(zip(names, weights, strict=True))
        return tuple(flat(torch.func.functional_call(layer, weights, (x, (h, c)))))

    def joined(*arguments):
        return torch.cat([each.flatten() for each in run(*arguments)])

    arguments = [each.requires_grad_() for each in (x, *hx, *layer.parameters())]
    assert torch.autograd.gradcheck(joined, arguments)


def test_dropout_masks_are_fresh_in_training_and_absent_in_eval():
    ours, theirs = pair("LSTM", 8, 8, num_layers=2, dropout=0.5)
    (x, hx), found = draw(ours, 5, 1), []
    for layer in (ours, theirs):
        torch.manual_seed(1)
        with torch.no_grad():
            found.append([layer.train(mode)(x, hx)[0] for mode in (True, True, False, True)])
    assert_close(*found)
    assert len({each.sum().item() for each in found[0]}) == 4


def test_each_layer_gets_its_own_initial_state():
    layer, _ = pair("LSTM", 2, 4, num_layers=2, batch_first=True)
    check_against_loop(layer, *draw(layer, 5, 3))


def drop_weights(layer):
    """As AWD-LSTM does it: the weight becomes a plain attribute, which each call sets anew."""
    layer.raw = layer._parameters.pop("weight_hh_l0")
    layer.register_forward_pre_hook(
        lambda layer, _: setattr(layer, "weight_hh_l0", nn.functional.dropout(layer.raw, 0.5))
    )


def write_through_data(layer):
    def shrink(layer, _):
        layer.weight_hh_l0.data.mul_(0.5)

    layer.register_forward_pre_hook(shrink)


@pytest.mark.parametrize("wrap", [halve, drop_weights, write_through_data])
def test_training_never_uses_a_stale_copy_of_a_weight(wrap):
    found = []
    for layer in pair("LSTM", 3, 4):
        wrap(layer)
        found.append(train(layer, torch.optim.SGD(layer.parameters(), 0.1)))
    assert_close(*found)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, h, c: (h.transpose(0, 1).reshape(3, 12) @ torch.arange(12.0).double()).sum(),
        lambda y, h, c: sum((x.mT.contiguous().cumsum(-1) ** 2).sum() for x in (y, h, c)),
        lambda y, h, c: y.sum() + h.sum() + c.mean(),
        lambda y, h, c: y.sum(0).sin().sum() + h.sum(1).sin().sum() + c.sum(2).sin().sum(),
    ],
    ids=["transposed final state", "transposed columns", "one number", "broadcast axes"],
)
def test_a_gradient_may_arrive_with_any_strides(loss):
    ours, theirs = pair("LSTM", 5, 6, bidirectional=True)
    x, hx = draw(ours, 4, 3)
    run = partial(everything, x=x, hx=hx, loss=lambda results: loss(*results))
    assert_close(run(ours), run(theirs))


@pytest.mark.parametrize("keyword", ["lengths", "mask"])
def test_nan_in_the_padding_never_matters(each_backend, keyword):
    layer, _ = pair("LSTM", 8, 4, bidirectional=True, batch_first=True)
    (x, hx), lengths = draw(layer, 5, 8), torch.tensor([4, 5, 4, 1, 1, 1, 1, 1])
    mask = torch.arange(5) < lengths[:, None]
    rows = {keyword: lengths if keyword == "lengths" else mask}
    check_against_loop(layer, x, hx, **rows)
    found = everything(layer, x.where(mask[..., None], torch.nan), hx, **rows)
    assert_same_bits(found, everything(layer, x, hx, **rows))
    assert not found[1][0][~mask].any()


@torch.no_grad()
def test_a_very_long_sequence_equals_its_two_halves():
    layer, _ = pair("LSTM", 4, 128, torch.float32, num_layers=3)
    x, hx = draw(layer, 65536, 2)
    y, final = layer(x, hx)
    for part, expected in zip(x.chunk(2), y.chunk(2), strict=True):
        found, hx = layer(part, hx)
        assert torch.equal(found, expected)
    assert_same_bits(hx, final)


@torch.no_grad()
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads():
    layer, _ = pair("GRU", 22, 512, torch.float32)
    x, hx = draw(layer, 100, 100)
    whole = layer(x, hx)
    with torch_threads(2):
        halves = [layer(*half) for half in zip(x.chunk(2, 1), hx.chunk(2, 1), strict=True)]
    assert_same_bits(optree.tree_map(lambda *parts: torch.cat(parts, 1), *halves), whole)


def keeps_denormals():
    """For each of PyTorch's threads: this is long enough to be shared among them."""
    tiny = torch.full((torch.get_num_threads(), 1 << 17), torch.finfo(torch.float32).tiny)
    return ((tiny / 4).view(torch.int32) != 0).all(1).tolist()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("value", [0.1, -0.1])
def test_values_that_underflow_leave_the_floating_point_mode_alone(threads, value):
    ours, theirs = pair("LSTM", 256, 256, torch.float32)
    for weight in (*ours.parameters(), *theirs.parameters()):
        nn.init.constant_(weight, -0.1)
    x = torch.full((100, 32, 256), value)
    with torch_threads(threads):
        (y, *_), gradients = everything(ours, x)
        assert keeps_denormals() == [True] * threads
    # In a sum of equal terms, rounding errors do not cancel.
    assert_close(y, theirs.double()(x[:, :1].double())[0].expand(y.shape), 2e-4)
    assert all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize("threads", [1, 2])
def test_every_thread_flushes_denormals(threads):
    """The state is halved at each step, so it would pass through them."""
    layer, _ = pair("RNN", 3, 64, torch.float32, nonlinearity="relu", bias=False)
    layer.weight_hh_l0.data = torch.eye(64) / 2
    with torch_threads(threads), torch.no_grad():
        y, _ = layer(torch.zeros(140, 128, 3), torch.ones(1, 128, 64))
    assert (y[125] == np.finfo(np.float32).tiny).all()
    assert not y[126:].view(torch.int32).any()


def test_a_caller_that_flushes_denormals_goes_on_doing_so():
    layer, _ = pair("LSTM", 3, 5)
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot flush denormals on this CPU")
    try:
        everything(layer, *draw(layer))
        assert keeps_denormals() == [False]
    finally:
        torch.set_flush_denormal(False)
