"""Faults that other recurrent libraries have shipped, each at the sizes that showed it.

There is one test, or one class, for each fault, and its docstring names the public reports. Biases
and initial states are not zero unless the fault needs that, since zeros hid several of them.
"""

import os
from functools import partial
from unittest.mock import Mock

import h5py
import numpy as np
import onnx
import onnxruntime
import optree
import pytest
import test_ops_onnx as nodes
import torch
from support import assert_close, assert_same_bits, normal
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
from recurra.backends.cpu.split import Cost, Split

os.environ["KERAS_BACKEND"] = "torch"
import keras

# Both are about Keras's own code.
pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation:DeprecationWarning", "ignore:.*with a mask attached to it"
)
EVERY_STEP = {"return_sequences": True, "return_state": True}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def to_numpy(nest):
    return optree.tree_map(lambda tensor: tensor.detach().numpy(), nest)


def keras_model(layer, width, random):
    inputs = keras.Input((None, width))
    model = keras.Model(inputs, layer(inputs))
    model.set_weights([normal(random, each.shape, scale=0.5) for each in model.weights])
    return model


def through_keras(layer, x, state, mask=None):
    """It is batch first, and each part of its state has an axis for one layer in front."""
    initial, mask = [torch.tensor(each[0]) for each in state], optree.tree_map(torch.tensor, mask)
    y, *final = to_numpy(layer(torch.tensor(x), initial_state=initial, mask=mask))
    return y, tuple(each[None] for each in final)


def loaded_node(folder, op, inputs, **attributes):
    """The layer that `load` makes of a model with these weights."""
    model = nodes.model_of(op, inputs, attributes)
    weights = [name for name in "WRBP" if name in inputs]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(inputs[x], x) for x in weights)
    onnx.save(model, folder / "node.onnx")
    return rc.load(folder / "node.onnx")


def check_node(folder, op, inputs, **attributes):
    """The operator and the loaded layer, in one direction, against ONNX Runtime."""
    y, *final = expected = nodes.runtime(op, inputs, **attributes)
    nodes.assert_matches(nodes.ours(op, inputs, **attributes), expected)
    state = (inputs["initial_h"], inputs["initial_c"]) if op == "LSTM" else inputs["initial_h"]
    found = loaded_node(folder, op, inputs, **attributes)(inputs["X"], state)
    nodes.assert_matches(leaves(found), [y[:, 0], *final])
    return y


class TestTheFormOfAGruSurvivesOnnx:
    """microsoft/onnxscript#2852."""

    @pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
    @pytest.mark.parametrize("exporter", ["dynamo", "torchscript", "save"])
    def test_written(self, tmp_path, exporter):
        ours, theirs = pair("GRU", 1, 32, torch.float32, batch_first=True)
        given, path = draw(ours, 10, 1), tmp_path / "gru.onnx"
        if exporter == "save":
            rc.GRU(1, 32, batch_first=True, params=to_numpy(ours.state_dict())).save(
                path, state=True
            )
        else:
            torch.onnx.export(ours.eval(), given, path, dynamo=exporter == "dynamo", verbose=False)
        (node,) = (each for each in onnx.load(path).graph.node if each.op_type == "GRU")
        assert onnx.helper.get_node_attr_value(node, "linear_before_reset") == 1
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_inputs()]
        found = session.run(None, dict(zip(names, to_numpy(given), strict=True)))
        nodes.assert_matches(found, to_numpy(theirs(*given)))

    def test_read(self, tmp_path, random):
        inputs = nodes.draw(random, "GRU", steps=10, batch=1, width=1, hidden=32)
        default, before, after = (
            check_node(tmp_path, "GRU", inputs, **attributes)
            for attributes in ({}, {"linear_before_reset": 0}, {"linear_before_reset": 1})
        )
        assert_same_bits(default, before)
        assert np.abs(after - before).max() > 0.05


@torch.no_grad()
def test_a_deep_wide_gru_keeps_the_order_of_its_gates_on_its_way_to_keras():
    """keras#15915 and #8720."""
    ours, theirs = pair("GRU", 80, 512, torch.float32, num_layers=2)
    x, hx = draw(ours, 10, 3)
    expected = theirs(x, hx)
    assert_close(ours(x, hx), expected)
    converted = rc.convert(to_numpy(theirs.state_dict()), "torch", "keras")
    y = x.transpose(0, 1).numpy()
    for depth, (h, final) in enumerate(zip(hx, expected[1], strict=True)):
        layer = keras.layers.GRU(
            512, recurrent_initializer="zeros", **EVERY_STEP, **converted.attributes
        )
        layer.build(y.shape)
        layer.set_weights([each for name, each in converted.items() if name.endswith(str(depth))])
        y, (found,) = through_keras(layer, y, [h[None].numpy()])
        assert_close(found[0], final)
    assert_close(y.swapaxes(0, 1), expected[0])


def test_the_candidates_hidden_bias_is_inside_the_reset_product():
    """flax#5594. libnd4j's GRU is one that has no place for it."""
    layer, _ = pair("GRU", 3, 4)
    layer.bias_hh_l0.data[8:] = 2
    check_against_loop(layer, *draw(layer, 5, 2))
    with pytest.raises(rc.ConversionError, match="bias"):
        rc.convert(to_numpy(layer.state_dict()), "torch", "nd4j")
    layer.bias_hh_l0.data[8:] = 0
    assert rc.convert(to_numpy(layer.state_dict()), "torch", "nd4j").cell == "gru"


def test_each_framework_has_its_own_order_of_lstm_blocks(tmp_path):
    """CrispASR#102."""
    layer, theirs = pair("LSTM", 3, 5, torch.float32)
    for each in (layer, theirs):
        each.bias_ih_l0.data += torch.tensor([-2, -1, 1, 2]).repeat_interleave(5)
    x, hx = draw(layer, 4, 2)
    expected = theirs(x, hx)
    assert_close(layer(x, hx), expected)
    # From input, forget, candidate, output to input, output, forget, candidate.
    w, r, *biases = (
        each.reshape(4, 5, -1)[[0, 3, 1, 2]].reshape(1, *each.shape)
        for each in to_numpy([*layer.parameters()])
    )
    inputs = {"X": x.numpy(), "W": w, "R": r, "B": np.hstack(biases)}
    inputs |= {"initial_h": hx[0].numpy(), "initial_c": hx[1].numpy()}
    assert_close(check_node(tmp_path, "LSTM", inputs)[:, 0], expected[0])


@pytest.mark.parametrize(("version", "gate"), [("2.15.0", 0), (keras.__version__, 1 / 12)])
def test_a_hard_sigmoid_has_the_slope_of_the_keras_that_wrote_it(tmp_path, random, version, gate):
    """tensorflow#65381. The candidate is zero, so a step multiplies the state by the gate."""
    layer = keras.layers.GRU(4, recurrent_activation="hard_sigmoid", **EVERY_STEP)
    model, path = keras_model(layer, 3, random), tmp_path / "gru.h5"
    bias = np.outer([-1.5, -1], np.repeat([1, 1, 0], 4))
    model.set_weights([np.zeros((3, 12)), np.zeros((4, 12)), bias])
    model.save(path)
    with h5py.File(path, "r+") as file:
        for group in (file, file["model_weights"]):
            group.attrs["keras_version"] = version
    x, h = normal(random, (2, 1, 3), np.float32), normal(random, (1, 2, 4), np.float32)
    rc.load(path).save(tmp_path / "gru.onnx")
    for each in (path, tmp_path / "gru.onnx"):
        np.testing.assert_allclose(rc.load(each)(x, h)[1], gate * h, rtol=0, atol=1e-6)


def test_going_backwards_keras_gives_the_order_of_work_and_onnx_that_of_the_input(tmp_path, random):
    """onnxruntime#4187 and apache/tvm#15176."""
    theirs = keras.layers.LSTM(4, go_backwards=True, **EVERY_STEP)
    keras_model(theirs, 2, random).save(tmp_path / "lstm.keras")
    x, (h, c) = normal(random, (1, 3, 2), np.float32), normal(random, (2, 1, 1, 4), np.float32)
    y, final = expected = through_keras(theirs, x, (h, c))
    layer = rc.load(tmp_path / "lstm.keras")
    assert_close(layer(x, (h, c)), expected)
    layer.save(tmp_path / "lstm.onnx", state=True)
    session = onnxruntime.InferenceSession(tmp_path / "lstm.onnx")
    nodes.assert_matches(session.run(None, {"x": x, "h0": h, "c0": c}), leaves(expected))
    inputs = {"X": x.swapaxes(0, 1), "initial_h": h, "initial_c": c}
    inputs |= rc.convert(theirs.get_weights(), "keras", "onnx")
    found = nodes.ours("LSTM", inputs, direction="reverse")
    nodes.assert_matches(found, [y[0, ::-1, None, None], *final])


def test_on_padding_keras_repeats_the_last_output_and_the_others_give_zeros(tmp_path, random):
    """onnxruntime#12492."""
    theirs = keras.layers.LSTM(5, **EVERY_STEP)
    keras_model(theirs, 3, random).save(tmp_path / "lstm.keras")
    x, (h, c) = normal(random, (2, 4, 3), np.float32), normal(random, (2, 1, 2, 5), np.float32)
    lengths = np.int32([4, 2])
    mask = np.arange(4) < lengths[:, None]
    y, final = expected = through_keras(theirs, x, (h, c), mask)
    assert (y[1, 2:] == y[1, 1]).all()
    assert_close(rc.load(tmp_path / "lstm.keras")(x, (h, c), lengths=lengths), expected)
    zeroed = (y * mask[..., None]).swapaxes(0, 1)
    inputs = {"X": x.swapaxes(0, 1), "sequence_lens": lengths, "initial_h": h, "initial_c": c}
    inputs |= rc.convert(theirs.get_weights(), "keras", "onnx")
    nodes.assert_matches(nodes.ours("LSTM", inputs), [zeroed[:, None], *final])
    layer, _ = pair("LSTM", 3, 5, torch.float32)
    weights = rc.convert(theirs.get_weights(), "keras", "torch")
    layer.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    given = optree.tree_map(torch.tensor, (inputs["X"], (h, c)))
    assert_close(layer(*given, lengths=[4, 2]), (zeroed, final))


def test_the_reverse_pass_begins_at_each_last_real_step():
    """onnx/onnx-tensorflow#342 and deeplearning4j#1030."""
    ours, theirs = pair("GRU", 9, 5, bidirectional=True)
    (x, hx), lengths = draw(ours, 7, 3), [7, 4, 1]
    y, h = ours(x, hx, lengths=lengths)
    for b, length in enumerate(lengths):
        assert_close((y[:length, b], h[:, b]), theirs(x[:length, b], hx[:, b]))
    weights = rc.convert(to_numpy(ours.state_dict()), "torch", "onnx")
    inputs = {name: each[1:] for name, each in weights.items()}
    inputs |= {"X": x.numpy(), "sequence_lens": lengths, "initial_h": hx[1:].numpy()}
    found = nodes.ours("GRU", inputs, direction="reverse", **weights.attributes)
    assert_close(found, (y[:, None, :, 5:], h[1:]))


@pytest.mark.parametrize("real", [[2, 3, 4], [0, 1, 2], [0, 3, 4]], ids=["left", "right", "middle"])
def test_it_does_not_matter_where_the_padding_sits(real):
    """keras#4192."""
    ours, theirs = pair("RNN", 3, 4, bidirectional=True)
    x, hx = draw(ours, 5, 2)
    mask = torch.zeros(5, 2)
    mask[real] = 1
    y, h = ours(x, hx, mask=mask)
    assert_close((y[real], h), theirs(x[real], hx))


@pytest.mark.parametrize("kind", KINDS)
class TestEmptySequences:
    """onnxruntime#28052 and #1193, onnx#1674 and pytorch#11514."""

    each_emptiness = pytest.mark.parametrize(
        ("steps", "lengths"), [(4, [0, 3]), (4, [0, 0]), (0, [0, 0]), (0, None)]
    )

    @each_emptiness
    def test_a_layer_keeps_the_initial_state(self, each_backend, kind, steps, lengths):
        layer, _ = pair(kind, 3, 5)
        x, hx = draw(layer, steps, 2)
        y, final = layer(x, hx, lengths=lengths)
        assert not y[:, 0].any()
        assert not y[3:].any()
        assert_same_bits(
            [each[:, 0] for each in leaves(final)], [each[:, 0] for each in leaves(hx)]
        )
        check_against_loop(layer, x, hx, lengths=lengths)

    @each_emptiness
    def test_onnx_ends_in_zeros(self, random, kind, steps, lengths):
        inputs = nodes.draw(random, kind, steps=steps, batch=2, width=3, hidden=5)
        inputs |= {} if lengths is None else {"sequence_lens": np.int32(lengths)}
        y, *final = found = nodes.ours(kind, inputs)
        assert y.shape == (steps, 1, 2, 5)
        assert not any(each.any() for each in (y[:, :, 0], y[3:], *(x[:, 0] for x in final)))
        if steps:  # Without any, ONNX Runtime may abort.
            nodes.assert_matches(found, nodes.runtime(kind, inputs))

    def test_a_batch_of_none(self, kind):
        ours, theirs = pair(kind, 3, 5)
        x, hx = draw(ours, 4, 0)
        assert_close(everything(ours, x, hx), everything(theirs, x, hx))


@pytest.mark.parametrize("steps", [3, 2], ids=["other sizes", "as many steps as sequences"])
def test_batch_first_is_obeyed(tmp_path, random, steps):
    """openvino#37820."""
    ours, theirs = pair("RNN", 4, 3, batch_first=True)
    x, hx = draw(ours, steps, 2)
    assert_close(ours(x, hx), theirs(x, hx))
    inputs = nodes.draw(random, "RNN", steps=steps, batch=2, width=4, hidden=3)
    (y, h), initial = nodes.runtime("RNN", inputs), inputs["initial_h"]
    y = y.transpose(2, 0, 1, 3)
    inputs |= {"X": inputs["X"].swapaxes(0, 1), "initial_h": initial.swapaxes(0, 1)}
    nodes.assert_matches(nodes.ours("RNN", inputs, layout=1), [y, h.swapaxes(0, 1)])
    layer = loaded_node(tmp_path, "RNN", inputs, layout=1)
    nodes.assert_matches(layer(inputs["X"], initial), [y[:, :, 0], h])


@pytest.mark.parametrize(
    "attribute",
    [{"activations": ["HardSigmoid", "Tanh", "Tanh"]}, {"clip": 0.1}, {"input_forget": 1}],
    ids=lambda attribute: next(iter(attribute)),
)
def test_no_attribute_of_an_onnx_lstm_is_ignored(tmp_path, random, attribute):
    """sonos/tract#2751 and onnxruntime#27224. The cell state is larger than the clip."""
    inputs = nodes.draw(random, "LSTM", steps=5, batch=2, width=3, hidden=4)
    y = check_node(tmp_path, "LSTM", inputs, **attribute)
    assert np.abs(y - nodes.runtime("LSTM", inputs)[0]).max() > 0.01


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
    """pytorch#175978, #173946, #195805, #146744 and #169254."""
    layer, _ = pair(kind, 5, 3, torch.float32)
    h = torch.ones(state)
    with torch.no_grad(), pytest.raises(rc.ShapeError, match=words):
        layer(x, (h, h) if kind == "LSTM" else h, lengths=lengths)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("rows", [{}, {"mask": [[1, 0, 1]]}], ids=["whole", "masked"])
def test_a_state_of_another_type_is_refused_on_every_device(device, rows):
    """pytorch#44704."""
    layer, _ = pair("GRU", 10, 10, torch.float32)
    x, hx = draw(layer, 1, 3)
    with pytest.raises(rc.DTypeError, match=r"hx is torch\.float64, expected torch\.float32"):
        layer.to(device)(x.to(device), hx.to(device, torch.float64), **rows)


@pytest.mark.parametrize("dropout", [0.5, 0])
def test_backward_uses_the_dropout_mask_of_forward(dropout):
    """pytorch#190056 and Paddle#37080."""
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
    """pytorch#180744 and #185351, and tensorflow#29391."""
    ours, theirs = pair("LSTM", 8, 8, num_layers=2, dropout=0.5)
    (x, hx), found = draw(ours, 5, 1), []
    for layer in (ours, theirs):
        torch.manual_seed(1)
        with torch.no_grad():
            found.append([layer.train(mode)(x, hx)[0] for mode in (True, True, False, True)])
    assert_close(*found)
    assert len({each.sum().item() for each in found[0]}) == 4


def test_each_layer_gets_its_own_initial_state():
    """pytorch#95137."""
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
    """pytorch#65688 and #32346."""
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
    """pytorch#619 and #620."""
    ours, theirs = pair("LSTM", 5, 6, bidirectional=True)
    x, hx = draw(ours, 4, 3)
    run = partial(everything, x=x, hx=hx, loss=lambda results: loss(*results))
    assert_close(run(ours), run(theirs))


@pytest.mark.parametrize("keyword", ["lengths", "mask"])
def test_nan_in_the_padding_never_matters(each_backend, keyword):
    """jax#15183 and tensorflow#6209."""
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
    """pytorch#133751."""
    layer, _ = pair("LSTM", 4, 128, torch.float32, num_layers=3)
    x, hx = draw(layer, 65536, 2)
    y, final = layer(x, hx)
    for part, expected in zip(x.chunk(2), y.chunk(2), strict=True):
        found, hx = layer(part, hx)
        assert torch.equal(found, expected)
    assert_same_bits(hx, final)


@torch.no_grad()
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads():
    """pytorch#32023."""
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


class TestDenormals:
    """oneDNN#561, where they are the likely cause of calls that took many times as long."""

    @pytest.mark.parametrize("threads", [1, 2])
    @pytest.mark.parametrize("value", [0.1, -0.1])
    def test_values_that_underflow_leave_the_floating_point_mode_alone(self, threads, value):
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
    def test_every_thread_flushes_denormals(self, threads):
        """The state is halved at each step, so it would pass through them."""
        layer, _ = pair("RNN", 3, 64, torch.float32, nonlinearity="relu", bias=False)
        layer.weight_hh_l0.data = torch.eye(64) / 2
        with torch_threads(threads), torch.no_grad():
            y, _ = layer(torch.zeros(140, 128, 3), torch.ones(1, 128, 64))
        assert (y[125] == np.finfo(np.float32).tiny).all()
        assert not y[126:].view(torch.int32).any()

    @pytest.mark.parametrize("split", [Split(2), Split(shards=3), Split(team=2)], ids=str)
    def test_our_own_threads_flush_them_backward_too(self, monkeypatch, split):
        """The cotangent is halved likewise. Without PyTorch, a call starts its own threads."""
        layer = rc.RNN(3, 64, bidirectional=True, activation="identity", bias=False, seed=0)
        for name, weight in layer.params.items():
            weight[:] = np.eye(64) / 2 if "hh" in name else 0
        x, ones = np.zeros((140, 12, 3), np.float32), np.ones((2, 12, 64), np.float32)
        rc.set_num_threads(200 + split.shards + 10 * split.team)  # A split is remembered by this.
        monkeypatch.setattr(Cost, "split", forced := Mock(return_value=split))
        (_, final), pullback = layer.vjp(x, ones)
        assert not final.view(np.int32).any()
        assert not pullback(None, ones).state.view(np.int32).any()
        assert forced.call_count == 2
        assert (ones * np.finfo(np.float32).tiny / 4).view(np.int32).all()

    def test_a_caller_that_flushes_denormals_goes_on_doing_so(self):
        layer, _ = pair("LSTM", 3, 5)
        if not torch.set_flush_denormal(True):
            pytest.skip("PyTorch cannot flush denormals on this CPU")
        try:
            everything(layer, *draw(layer))
            assert keeps_denormals() == [False]
        finally:
            torch.set_flush_denormal(False)
