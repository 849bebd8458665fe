"""Layers exported by torch.onnx, against ONNX Runtime."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra as rc
import recurra.torch as rt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
INPUT, HIDDEN = 5, 7


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, layer, **keywords):
        super().__init__()
        self.layer, self.keywords = layer, keywords
        self.eval()

    def forward(self, x, lengths=None, h=None, c=None):
        output, final = self.call(x, lengths, h if c is None else (h, c))
        return output, *(final if isinstance(final, tuple) else [final])

    def call(self, x, lengths, state):
        return self.layer(x, state, **{"lengths": lengths} | self.keywords)


class Packing(Model):
    def call(self, x, lengths, state):
        first = self.layer.batch_first
        output, final = self.layer(pack_padded_sequence(x, lengths, first, **self.keywords), state)
        return pad_packed_sequence(output, first)[0], final


def arguments(layer, steps, batch, *, state=False, lengths=None):
    """A batch of None is no batch axis."""
    rows = [] if batch is None else [batch]
    leading = [*rows, steps] if layer.batch_first else [steps, *rows]
    given = {"x": torch.randn(*leading, INPUT)}
    if lengths is not None:
        given["lengths"] = torch.tensor(lengths)
    for name in ("hc" if layer.mode == "LSTM" else "h") * state:
        given[name] = torch.randn(layer.num_layers * (1 + layer.bidirectional), *rows, HIDDEN)
    return given


def export(model, given, dynamo):
    """Every axis of steps or of the batch is free."""
    leading = ["batch", "steps"] if model.layer.batch_first else ["steps", "batch"]
    free = {"x": dict(enumerate(leading)), "lengths": {0: "batch"}, "h": {1: "batch"}}
    if given["x"].dim() == 2:
        free = {"x": {0: "steps"}, "lengths": {}, "h": {}}
    free = {name: free.get(name, free["h"]) for name in given}
    if dynamo:
        shapes = {name: dict.fromkeys(free[name], torch.export.Dim.DYNAMIC) for name in free}
        program = torch.onnx.export(model, kwargs=given, dynamic_shapes=shapes, verbose=False)
        return program.model_proto
    file = io.BytesIO()
    torch.onnx.export(
        model, (), file, kwargs=given, input_names=[*given], dynamic_axes=free, dynamo=False
    )
    return onnx.load_from_string(file.getvalue())


def recurrent_nodes(exported, layer):
    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in exported.graph.node} == {""}
    nodes = [node for node in exported.graph.node if node.op_type in ("RNN", "GRU", "LSTM")]
    assert [node.op_type for node in nodes] == [layer.mode.partition("_")[0]] * layer.num_layers
    return nodes


def assert_agrees(exported, model, given):
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    results = session.run(None, {name: each.numpy() for name, each in given.items()})
    actual = [*map(torch.from_numpy, results)]
    torch.testing.assert_close(actual, model(**given), atol=1e-5, rtol=0)


def cause_of_failure(model, given, dynamo):
    """The default exporter wraps what the layer raises."""
    with pytest.raises(torch.onnx.OnnxExporterError if dynamo else rc.RecurraError) as caught:
        export(model, given, dynamo)
    return caught.value.__cause__ if dynamo else caught.value


@each_exporter
@pytest.mark.parametrize(
    ("kind", "options", "state"),
    [
        (rt.RNN, {}, False),
        (rt.RNN, {"nonlinearity": "relu", "num_layers": 2, "bidirectional": True}, True),
        (rt.GRU, {"num_layers": 2, "batch_first": True, "dropout": 0.5}, True),
        (rt.GRU, {"bias": False, "bidirectional": True}, False),
        (rt.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}, True),
        (rt.LSTM, {"bias": False}, False),
    ],
)
def test_each_layer_is_a_standard_node_with_constant_weights(kind, options, state, dynamo):
    layer = kind(INPUT, HIDDEN, **options)
    model = Model(layer)
    exported = export(model, arguments(layer, 6, 3, state=state), dynamo)
    constants = {"", *(each.name for each in exported.graph.initializer)}
    for node in recurrent_nodes(exported, layer):
        assert constants.issuperset(node.input[1:4])
    for steps, batch in [(9, 4), (1, 1)]:
        assert_agrees(exported, model, arguments(layer, steps, batch, state=state))


@each_exporter
@pytest.mark.parametrize(("kind", "state"), [(rt.RNN, True), (rt.GRU, False), (rt.LSTM, True)])
def test_lengths_agree_even_for_empty_sequences(kind, state, dynamo):
    layer = kind(INPUT, HIDDEN, 2, bidirectional=True, batch_first=kind is rt.GRU)
    model = Model(layer)
    exported = export(model, arguments(layer, 6, 3, state=state, lengths=[6, 2, 4]), dynamo)
    assert all(node.input[4] for node in recurrent_nodes(exported, layer))
    for lengths in ([3, 0, 9, 1], [2, 4], [0, 0]):
        given = arguments(layer, 9, len(lengths), state=state, lengths=lengths)
        assert_agrees(exported, model, given)


@each_exporter
@pytest.mark.parametrize(("kind", "lengths"), [(rt.GRU, None), (rt.LSTM, 3)])
def test_input_without_a_batch_axis(kind, lengths, dynamo):
    layer = kind(INPUT, HIDDEN, 2, batch_first=True, bidirectional=kind is rt.LSTM)
    model = Model(layer)
    exported = export(model, arguments(layer, 6, None, state=True, lengths=lengths), dynamo)
    recurrent_nodes(exported, layer)
    assert_agrees(exported, model, arguments(layer, 9, None, state=True, lengths=lengths))


@each_exporter
def test_an_accelerated_layer_with_a_parametrisation_from_a_batch_of_one(dynamo):
    layer = nn.utils.parametrizations.weight_norm(nn.GRU(INPUT, HIDDEN), "weight_hh_l0")
    model = rt.accelerate(Model(layer))
    exported = export(model, arguments(layer, 6, 1), dynamo)
    recurrent_nodes(exported, layer)
    assert_agrees(exported, model, arguments(layer, 9, 4))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.filterwarnings("ignore:Exporting a model", "ignore::torch.jit.TracerWarning")
def test_packing_exports_by_torchscript_as_under_torch_nn(kind, state, is_sorted):
    layer = kind(INPUT, HIDDEN, 2, bidirectional=True, batch_first=state)
    model = rt.accelerate(Packing(layer, enforce_sorted=is_sorted))
    exported = export(model, arguments(layer, 6, 3, state=state, lengths=[6, 4, 2]), dynamo=False)
    recurrent_nodes(exported, layer)
    lengths = [9, 3, 2, 1] if is_sorted else [3, 1, 9, 2]
    assert_agrees(exported, model, arguments(layer, 9, 4, state=state, lengths=lengths))


def test_the_rest_of_a_traced_model_sees_the_true_numbers():
    layer, seen = rt.LSTM(INPUT, HIDDEN, 2), []
    model, given = Model(layer), arguments(layer, 6, 3, state=True)
    expected = model(**given)
    model.register_forward_hook(lambda _, __, results: seen.extend(results))
    export(model, given, dynamo=False)
    torch.testing.assert_close(seen, expected, atol=0, rtol=0)


@each_exporter
@pytest.mark.parametrize("cause", ["proj_size", "mask", "resets"])
def test_what_onnx_lacks_is_refused(cause, dynamo):
    layer = rt.LSTM(INPUT, HIDDEN, proj_size=2 * (cause == "proj_size"))
    keywords = {} if layer.proj_size else {cause: torch.ones(6, 3, dtype=torch.bool)}
    error = cause_of_failure(Model(layer, **keywords), arguments(layer, 6, 3), dynamo)
    assert isinstance(error, rc.ArgumentError)
    assert f"cannot be exported to ONNX with {cause}" in str(error)


def test_a_bare_layer_exports_by_torchscript():
    """That exporter passes every default of `forward` by position."""
    layer, x, file = rt.GRU(INPUT, HIDDEN), torch.randn(6, 3, INPUT), io.BytesIO()
    torch.onnx.export(layer, (x,), file, input_names=["x"], dynamo=False)
    exported = onnx.load_from_string(file.getvalue())
    recurrent_nodes(exported, layer)
    assert_agrees(exported, Model(layer), {"x": x})


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_active_dropout_is_refused():
    layer = rt.GRU(INPUT, HIDDEN, 2, dropout=0.5)
    error = cause_of_failure(Model(layer).train(), arguments(layer, 6, 3), dynamo=True)
    assert "dropout in training mode. Call model.eval()" in str(error)


def test_the_default_exporter_refuses_a_packed_sequence():
    layer = rt.GRU(INPUT, HIDDEN)
    given = arguments(layer, 6, 3, lengths=[6, 4, 2])
    assert "with a PackedSequence" in str(cause_of_failure(Packing(layer), given, dynamo=True))


@each_exporter
@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("x", torch.zeros(6, 3, 4), "input has shape"),
        ("h", torch.zeros(2, 3, HIDDEN), "hx has shape"),
        ("h", torch.zeros(1, 3, HIDDEN).double(), "hx is torch.float64"),
        ("lengths", torch.tensor([6, 2]), "lengths has"),
        ("lengths", torch.tensor([6.0, 2.0, 1.5]), "lengths"),
    ],
)
def test_bad_arguments_give_the_errors_of_the_layer(name, wrong, message, dynamo):
    layer = rt.GRU(INPUT, HIDDEN)
    error = cause_of_failure(Model(layer), arguments(layer, 6, 3) | {name: wrong}, dynamo)
    assert isinstance(error, rc.RecurraError)
    assert message in str(error)


class OnlyStrict(Model):
    def call(self, x, lengths, state):
        assert torch.compiler.is_dynamo_compiling()
        return super().call(x, lengths, state)


def test_the_exporters_second_strategy_gives_the_same_nodes():
    layer = rt.LSTM(INPUT, HIDDEN, 2)
    exported = export(OnlyStrict(layer), arguments(layer, 6, 3, state=True), dynamo=True)
    recurrent_nodes(exported, layer)
    assert_agrees(exported, Model(layer), arguments(layer, 9, 4, state=True))
