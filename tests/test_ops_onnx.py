"""The ONNX operators against ONNX Runtime and the onnx package's own tests."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support import assert_close, normal, restrided

import recurra as rc
from recurra import ops

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUTS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
# How many of alpha and beta each takes.
ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}
NEW_OPS = [ops.onnx.RNN, ops.onnx.GRU, ops.onnx.LSTM]


def draw(random, op, sides=1, steps=5, batch=3, width=4, hidden=6, dtype=np.float32):
    blocks = GATES[op] * hidden
    shapes = {
        "X": (steps, batch, width),
        "W": (sides, blocks, width),
        "R": (sides, blocks, hidden),
        "B": (sides, 2 * blocks),
        "initial_h": (sides, batch, hidden),
    }
    if op == "LSTM":
        shapes |= {"initial_c": (sides, batch, hidden), "P": (sides, 3 * hidden)}
    scales = {"W": width**-0.5, "R": 0.5 * hidden**-0.5}
    return {name: normal(random, s, dtype, scales.get(name, 0.5)) for name, s in shapes.items()}


def model_of(op, inputs, attributes, opset=22):
    names = [name if name in inputs else "" for name in INPUTS[: 8 if op == "LSTM" else 6]]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    node = helper.make_node(op, names, outputs, hidden_size=inputs["R"].shape[-1], **attributes)
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph([node], op, given, results)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def runtime(op, inputs, **attributes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = model_of(op, inputs, attributes).SerializeToString()
    return tuple(onnxruntime.InferenceSession(model, options).run(None, inputs))


def ours(op, inputs, **attributes):
    return tuple(getattr(ops.onnx, op.lower())(**inputs, **attributes))


def assert_matches(found, expected):
    """ONNX Runtime's own sigmoid and tanh have an absolute error of some 5e-7."""
    for got, wanted in zip(found, expected, strict=True):
        limit = 1e-5 * max(1, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, strict=True, equal_nan=False)


def random_node(random, op):
    direction = str(random.choice(["forward", "reverse", "bidirectional"]))
    sides = 1 + (direction == "bidirectional")
    steps, batch, width, hidden = random.integers(1, [6, 7, 12, 20]).tolist()
    inputs = draw(random, op, sides, steps, batch, width, hidden)
    inputs["sequence_lens"] = random.integers(0, steps + 1, batch, np.int32)
    inputs = {name: x for name, x in inputs.items() if name in "XWR" or random.random() < 0.7}
    names = random.choice(list(ACTIVATIONS), sides * {"RNN": 1, "GRU": 2, "LSTM": 3}[op]).tolist()
    attributes = {"activations": names, "clip": random.uniform(0.1, 2)}
    for queue, least in (("activation_alpha", 1), ("activation_beta", 2)):
        # Sometimes too few, so that the last activations get their defaults.
        count = sum(ACTIVATIONS[name] >= least for name in names) - (random.random() < 0.3)
        attributes |= {queue: random.uniform(0.1, 0.9, count).tolist()} if count > 0 else {}
    attributes |= {"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}.get(op, {})
    chance = {"activations": 0.9, "activation_alpha": 0.9, "activation_beta": 0.9}
    kept = {name: x for name, x in attributes.items() if random.random() < chance.get(name, 0.5)}
    return inputs, kept | {"direction": direction}


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize(("backend", "count"), [("interpreter", 150), ("cpu", 12)])
def test_random_nodes_match_onnx_runtime(op, backend, count):
    random = np.random.default_rng([count, GATES[op]])
    for _ in range(count):
        inputs, attributes = random_node(random, op)
        strided = {name: restrided(random, x) for name, x in inputs.items()}
        with rc.backend(backend):
            assert_matches(ours(op, strided, **attributes), runtime(op, inputs, **attributes))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_with_its_defaults(name):
    """The last input is exactly ThresholdedRelu's bound."""
    x = np.array([-30, -2.5, -0.3, 0.2, 0.7, 2.6, 30, 0, 0.5], np.float32).reshape(1, -1, 1)
    inputs = {"X": x, "W": np.ones((1, 1, 1), np.float32), "R": np.zeros((1, 1, 1), np.float32)}
    for numbers in ({}, {"activation_alpha": [0.5], "activation_beta": [0.25]}):
        attributes = {"activations": [name], **numbers}
        assert_matches(ours("RNN", inputs, **attributes), runtime("RNN", inputs, **attributes))


def node_tests():
    from onnx.backend.test.case import node

    # Importing a module adds its cases. Collecting them all would take a minute.
    from onnx.backend.test.case.node import gru, lstm, rnn  # noqa: F401

    return node._NodeTestCases


@pytest.mark.parametrize("op", GATES)
def test_the_onnx_package_s_node_tests(op):
    cases = [case for case in node_tests() if case.model.graph.node[0].op_type == op]
    assert len(cases) >= 4
    for case in cases:
        evaluator = ReferenceEvaluator(case.model, new_ops=NEW_OPS)
        assert type(evaluator.rt_nodes_[0]) in NEW_OPS
        for inputs, expected in case.data_sets:
            found = evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
            for got, wanted in zip(found, expected, strict=True):
                np.testing.assert_allclose(got, wanted, case.rtol, case.atol, strict=True)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("opset", [7, 14, 22])
def test_the_evaluator_s_classes_honour_what_its_own_ignore(op, opset):
    random = np.random.default_rng([opset, GATES[op]])
    for _ in range(10):
        inputs, attributes = random_node(random, op)
        evaluator = ReferenceEvaluator(model_of(op, inputs, attributes, opset), new_ops=NEW_OPS)
        with rc.backend("interpreter"):
            assert_matches(evaluator.run(None, inputs), runtime(op, inputs, **attributes))


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("lengths", [[7, 4, 1], [0, 3, 0], [0, 0, 0]])
def test_lengths_in_both_directions(op, lengths):
    inputs = draw(np.random.default_rng(0), op, 2, steps=7)
    inputs["sequence_lens"] = np.array(lengths, np.int32)
    expected = runtime(op, inputs, direction="bidirectional")
    inputs["X"][np.arange(7)[:, None] >= lengths] = np.nan
    assert_matches(ours(op, inputs, direction="bidirectional"), expected)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("batch", [2, 5])
def test_layout_one_is_batch_first(op, batch):
    """With as many sequences as steps or directions, shapes would hide a mistake."""
    inputs = draw(np.random.default_rng(0), op, 2, batch=batch)
    inputs["sequence_lens"] = np.arange(batch, dtype=np.int32)[::-1].copy()
    outputs, *final = runtime(op, inputs, direction="bidirectional")
    inputs |= {name: x.swapaxes(0, 1) for name, x in inputs.items() if name[0] in "Xi"}
    expected = [outputs.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in final)]
    assert_matches(ours(op, inputs, direction="bidirectional", layout=1), expected)


@pytest.mark.parametrize("op", GATES)
def test_float64_matches_the_reference_evaluator(op):
    inputs = draw(np.random.default_rng(0), op, dtype=np.float64)
    expected = ReferenceEvaluator(model_of(op, inputs, {})).run(None, inputs)
    assert_close(list(ours(op, inputs))[:2], expected[:2])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_rounded_once(dtype):
    inputs = draw(np.random.default_rng(0), "LSTM", dtype=dtype)
    wide = runtime("LSTM", {name: x.astype(np.float32) for name, x in inputs.items()})
    for got, wanted in zip(ours("LSTM", inputs), wide, strict=True):
        assert got.dtype == dtype
        step = float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(got.astype(np.float32), wanted, rtol=step / 2, atol=2e-6)


def test_names_may_be_bytes_and_in_any_case():
    inputs = draw(np.random.default_rng(0), "GRU")
    expected = runtime("GRU", inputs, direction="reverse", activations=["HardSigmoid", "Relu"])
    for names in (
        [b"HardSigmoid", b"RELU"],
        ("hardsigmoid", "rElu"),
        np.array(["HARDSIGMOID", "Relu"]),
    ):
        assert_matches(ours("GRU", inputs, direction=b"Reverse", activations=names), expected)


@pytest.mark.parametrize(
    "attributes", [{"clip": -1.0}, {"clip": 0.0}, {"activations": ["Relu", "Sigmoid"]}]
)
def test_what_only_the_rnn_accepts(attributes):
    inputs = draw(np.random.default_rng(0), "RNN")
    assert_matches(ours("RNN", inputs, **attributes), runtime("RNN", inputs, **attributes))


ERRORS = [
    ({"sequence_lens": [5, 6, 1]}, r"sequence_lens\[1\] is 6"),
    ({"sequence_lens": [5, -1, 1]}, r"sequence_lens\[1\] is -1"),
    ({"sequence_lens": [5, 1]}, r"sequence_lens has shape \(2,\), expected \(batch=3\)"),
    ({"hidden_size": 7}, r"R has shape \(1, 24, 6\), .* hidden from hidden_size"),
    ({"direction": "bidirectional"}, r"expected \(directions=2, .* from direction='bidirectional'"),
    ({"direction": "backward"}, "direction is 'backward'"),
    ({"activations": ["Sigmoid", "Tanh"]}, "expected 3 names"),
    ({"activations": ["Sigmoid", "Tanh", "Gelu"]}, "activations has 'gelu'"),
    ({"activations": "Tanh"}, "activations is 'Tanh', expected a list"),
    ({"activation_alpha": [float("nan")]}, r"activation_alpha\[0\] is nan"),
    ({"clip": 0}, "clip is 0.0, expected a number above 0"),
    ({"layout": 2}, "layout is 2"),
    ({"R": np.zeros((1, 6, 24), np.float32)}, r"R has shape \(1, 6, 24\).*transposed"),
    ({"P": np.zeros((1, 24), np.float32)}, r"P has shape \(1, 24\), .*3\*hidden=18"),
    ({"X": np.zeros((5, 3, 4))}, "X is float64 but R is float32"),
    ({"X": np.zeros((5, 3, 4), complex)}, "X has dtype complex128"),
    ({"X": [[[0.0]]]}, "X is of type list"),
]


@pytest.mark.parametrize(("changes", "message"), ERRORS)
def test_errors(changes, message):
    arguments = draw(np.random.default_rng(0), "LSTM")
    ops.onnx.lstm(**arguments)  # A shortcut must refuse the same.
    arguments |= changes
    for call in (ops.onnx.lstm, ops.onnx.lstm.infer):
        with pytest.raises(rc.RecurraError, match=message):
            call(**arguments)
