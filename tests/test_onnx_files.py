"""Layers out of ONNX files and into them, against PyTorch and ONNX Runtime."""

import numpy as np
import onnx
import optree
import pytest
import torch
from onnx_models import (
    RECORDED,
    SILERO,
    Packed,
    Tagger,
    assert_matches,
    export,
    model,
    node,
    silero,
    theirs,
    weights,
)
from support import assert_close, require
from torch import nn

import recurra as rc
from recurra.onnx import InferenceSession

X = np.random.default_rng(0).standard_normal((6, 4, 3), np.float32)


def written(folder, source):
    (path := folder / "m.onnx").write_bytes(source)
    return path


@pytest.mark.parametrize(
    ("layer", "dynamo", "shown"),
    [
        (nn.GRU(3, 5, 3), False, "GRU(3, 5, num_layers=3, dtype"),
        (nn.RNN(3, 5, 2, "relu", bias=False), False, "num_layers=2, bias=False, activation='relu'"),
        (nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True), False, "batch_first=True"),
        (nn.LSTM(3, 60, 2, batch_first=True, bidirectional=True), True, "num_layers=2, bidi"),
    ],
)
def test_a_stack_comes_out_of_a_pytorch_model(layer, dynamo, shown, tmp_path):
    path = export(Tagger(layer), tmp_path / "m.onnx", (torch.ones(2, 3, 7),), {"x": (0,)}, dynamo)
    loaded = rc.load(path)
    assert shown in repr(loaded)
    assert_close(loaded(X), layer(torch.tensor(X)))
    assert {"before.bias", "after.bias"} <= set(loaded.left_behind)
    assert len(loaded.left_behind) <= 5


def test_static_and_packed_exports_are_stacks_too(tmp_path):
    arguments = (torch.ones(4, 3, 7), torch.tensor([3, 2, 1, 3]))
    path = export(Packed(), tmp_path / "m.onnx", arguments, {"x": (), "lengths": ()}, False)
    assert rc.load(path).num_layers == 2


def test_a_decoder_that_starts_from_its_encoder_is_no_stack(tmp_path):
    nodes = [
        node("y h = GRU x W R B", hidden_size=5, name="encoder"),
        node("a = Squeeze y one"),
        node("z = GRU a W2 R2 B2 _ h", hidden_size=5, name="decoder"),
    ]
    constants = weights("GRU") | weights("GRU", 5, suffix="2") | {"one": [1]}
    with pytest.raises(rc.ChoiceError, match="name='encoder' or name='decoder'"):
        rc.load(written(tmp_path, model(nodes, {"x": X}, "z", constants)))


def test_keras_going_backwards_and_in_a_loop():
    whole = onnx.load(path := RECORDED / "keras3_backwards.onnx")
    (lstm,) = (each for each in whole.graph.node if each.op_type == "LSTM")
    whole.graph.output.add(name=lstm.output[0])
    _, y = theirs(whole.SerializeToString(), {whole.graph.input[0].name: X})
    assert_close(rc.load(path)(X)[0], y[:, 0].swapaxes(0, 1))
    with pytest.raises(rc.ChoiceError) as raised:
        rc.load(path := RECORDED / "keras3_mixed.onnx")
    with pytest.raises(rc.ConversionError, match="load Keras's own file"):
        rc.load(path, raised.value.choices[0])


def test_keras_and_silero(tmp_path):
    assert "num_layers=2, batch_first=True" in repr(rc.load(RECORDED / "keras3_stacked.onnx"))
    require(SILERO)
    assert repr(rc.load(written(tmp_path, silero()))) == "LSTM(128, 128, dtype=float32)"


@pytest.mark.parametrize(
    ("between", "constants", "is_stack"),
    [
        ("b = Identity a", {}, True),
        ("b = Reshape a s", {"s": [0, 0, -1]}, True),
        ("b = Relu a", {}, False),
        ("b = Reshape a s", {"s": [-1, 1, 5]}, False),
        ("b = Slice a s e", {"s": [0], "e": [100]}, False),
        ("b = Slice a s e t s", {"s": [-1], "e": [-(2**63)], "t": [0]}, False),
        ("b = Gather a s", {"s": [0, 1, 2, 3, 4]}, False),
    ],
)
def test_only_glue_that_changes_nothing_makes_a_stack(between, constants, is_stack, tmp_path):
    nodes = [
        node("y = GRU x W R B", hidden_size=5, name="lower"),
        node("a = Squeeze y one"),
        node(between),
        node("z = GRU b W2 R2 B2", hidden_size=5, name="upper"),
    ]
    constants = weights("GRU") | weights("GRU", 5, suffix="2") | constants | {"one": [1]}
    path = written(tmp_path, source := model(nodes, {"x": X}, "z", constants))
    if is_stack:
        assert_close(rc.load(path)(X)[0], theirs(source, {"x": X})[0][:, 0])
    else:
        with pytest.raises(rc.ChoiceError, match="name='lower' or name='upper'"):
            rc.load(path)
        assert rc.load(path, "upper").left_behind == ("W", "R", "B")


@pytest.mark.parametrize(
    ("operator", "attributes", "shown"),
    [
        ("GRU", {}, "reset_after=False"),
        (
            "GRU",
            {"direction": "reverse", "clip": 0.5},
            "reverse=True, reset_after=False, gate_clip",
        ),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.5]}, "('affine', 0.5, 0.0)"),
        ("LSTM", {"input_forget": 1}, "peepholes=True, coupled=True"),
        ("LSTM", {"activations": ["HardSigmoid", "Relu", "Tanh"]}, "cell_activation='tanh'"),
    ],
)
def test_attributes_are_kept(operator, attributes, shown, tmp_path):
    text = f"y = {operator} x W R B n {'_ _ P' * (operator == 'LSTM')}"
    feed = {"x": X, "n": np.array([6, 2, 1, 4], np.int32)}
    constants = weights(operator) | {"P": X.ravel()[None, :15]}
    source = model([node(text, hidden_size=5, **attributes)], feed, "y", constants)
    layer = rc.load(written(tmp_path, source))
    assert shown in repr(layer)
    assert_close(layer(X, lengths=feed["n"])[0], theirs(source, feed)[0][:, 0])


@pytest.mark.parametrize(
    ("attributes", "constants", "error", "message"),
    [
        ({"hidden_size": 6}, {}, rc.FileError, "attributes say 6 units in 1 directions"),
        ({"direction": "bidirectional"}, {}, rc.FileError, "its weights 5 in 1"),
        ({}, {"B": np.ones((1, 29), np.float32)}, rc.FileError, r"B has shape \(1, 29\)"),
        ({"activations": ["Sigmoid", "Swish"]}, {}, rc.ConversionError, "has 'swish'"),
        (
            {"direction": "bidirectional", "activations": ["Sigmoid", "Tanh", "Sigmoid", "Relu"]},
            weights("GRU", sides=2),
            rc.ConversionError,
            "different activations",
        ),
    ],
)
def test_nodes_that_do_not_load(attributes, constants, error, message, tmp_path):
    nodes = [node("y = GRU x W R B", **{"hidden_size": 5} | attributes)]
    with pytest.raises(error, match=message):
        rc.load(written(tmp_path, model(nodes, {"x": X}, "y", weights("GRU") | constants)))


def test_a_truncated_file(tmp_path):
    source = model([node("y = GRU x W R B", hidden_size=5)], {"x": X}, "y", weights("GRU"))
    for length in range(1, len(source), 5):
        with pytest.raises(rc.FileError, match=r"m\.onnx is truncated"):
            rc.load(written(tmp_path, source[:length]))


LAYERS = [
    rc.RNN(3, 5, activation="identity", gate_clip=0.8, bias=False, seed=0),
    rc.GRU(3, 5, 2, bidirectional=True, batch_first=True, seed=0),
    rc.GRU(3, 5, reset_after=False, gate_activation=("hard_sigmoid", 0.25), reverse=True, seed=0),
    rc.LSTM(3, 5, 2, go_backwards=True, batch_first=True, activation="softsign", seed=0),
    rc.LSTM(3, 5, 3, peepholes=True, coupled=True, cell_activation=("elu", 0.5), seed=0),
]


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
@pytest.mark.parametrize("everything", [False, True])
def test_a_saved_layer_is_a_standard_model(layer, everything, tmp_path):
    layer.save(path := tmp_path / "m.onnx", state=everything, lengths=everything)
    onnx.checker.check_model(path, full_check=True)
    batch, state, lengths, feed = X.shape[not layer.batch_first], None, None, {"x": X}
    if everything:
        lengths = np.arange(batch, dtype=np.int32) % 4
        state = layer(X)[1]
        feed |= {
            "lengths": lengths,
            **dict(zip(["h0", "c0"], optree.tree_leaves(state), strict=False)),
        }
    expected = optree.tree_leaves(layer(X, state, lengths=lengths))
    assert_matches(theirs(path, feed), expected)
    assert_matches(InferenceSession(path).run(None, feed), expected)
    loaded = rc.load(path)
    assert_matches(optree.tree_leaves(loaded(X, state, lengths=lengths)), expected)
    assert loaded.left_behind == ()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (rc.LSTM(3, 5, proj_size=2), "no projection"),
        (rc.LSTM(3, 5, cell_clip=1), "no cell_clip"),
        (rc.GRU(3, 5, activation="gelu"), "'gelu', which ONNX's GRU lacks"),
        (rc.GRU(3, 5, masked_outputs="repeat"), "masked_outputs='zero'"),
    ],
)
def test_what_onnx_lacks_is_refused_and_the_old_file_stays(layer, message, tmp_path):
    path = written(tmp_path, b"old")
    with pytest.raises(rc.ArgumentError, match=message):
        layer.save(path, lengths=True)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
