"""Converted weights compute the same in the target as the originals do in the source.

PyTorch, Keras and ONNX Runtime are the real ones. The other frameworks are `recurra.ops`, which
shares its layouts with the conversion, so their recorded outputs are checked too.
"""

import json
import os
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from support import assert_close, normal

import recurra as rc
from recurra.ops import nd4j, paddle
from recurra.ops import tensorflow as tf

os.environ["KERAS_BACKEND"] = "torch"
import keras

STEPS, BATCH, INPUT, HIDDEN, PROJECTED = 6, 2, 3, 5, 4
LAYOUTS = ["torch", "keras", "onnx", "paddle", "tensorflow", "nd4j", "recurra"]
RECORDED = Path(__file__).parent / "recorded"

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def _without_compiling():
    with rc.backend("interpreter"):
        yield


# Each runs one direction of one layer. x is time major, and the state is [h] or [h, c].


def run_torch(cell, weights, x, state):
    projection = {"proj_size": state[0].shape[1]} if "weight_hr" in weights else {}
    sizes = x.shape[2], state[-1].shape[1]
    layer = getattr(torch.nn, cell.upper())(*sizes, bias="bias_ih" in weights, **projection)
    layer.load_state_dict({f"{name}_l0": torch.tensor(each) for name, each in weights.items()})
    initial = tuple(torch.tensor(each[None]) for each in state)
    return layer(torch.tensor(x), initial if cell == "lstm" else initial[0])[0].detach().numpy()


def run_keras(cell, weights, x, state, **attributes):
    kind = getattr(keras.layers, "SimpleRNN" if cell == "rnn" else cell.upper())
    layer = kind(state[0].shape[1], use_bias="bias" in weights, return_sequences=True, **attributes)
    layer.build((None, None, x.shape[2]))
    layer.set_weights(list(weights.values()))
    initial = list(map(torch.tensor, state))
    return layer(x.swapaxes(0, 1), initial_state=initial).detach().numpy().swapaxes(0, 1)


def run_node(cell, feeds, **attributes):
    order = ["X", "W", "R", "B", "", "h", "c", "P"][: 8 if cell == "lstm" else 6]
    inputs, hidden = [name * (name in feeds) for name in order], feeds["R"].shape[2]
    node = helper.make_node(cell.upper(), inputs, ["Y"], hidden_size=hidden, **attributes)
    *given, y = (helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in [*feeds, "Y"])
    graph, opset = helper.make_graph([node], cell, given, [y]), helper.make_opsetid("", 17)
    model = helper.make_model(graph, opset_imports=[opset], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def run_onnx(cell, weights, x, state, **attributes):
    arrays = weights | dict(zip("hc", state, strict=False))
    return run_node(cell, {"X": x} | {k: v[None] for k, v in arrays.items()}, **attributes)[:, 0]


def run_paddle(cell, weights, x, state, **attributes):
    steps, batch, width = x.shape
    rows = x.swapaxes(0, 1).reshape(-1, width) @ weights["input_weight"]
    arrays = rows + weights.get("input_bias", 0), [list(range(0, len(rows) + 1, steps))]
    operator = getattr(paddle, cell)
    result = operator(*arrays, weights["weight"], weights.get("bias"), *state, **attributes)
    return result.hidden.reshape(batch, steps, -1).swapaxes(0, 1)


def run_tensorflow(cell, weights, x, state, **attributes):
    if cell == "lstm":
        attributes["use_peepholes"] = "w_i_diag" in weights
        attributes["num_proj"] = state[0].shape[1] if "projection/kernel" in weights else None
    kind = {"rnn": tf.BasicRNNCell, "gru": tf.GRUCell, "lstm": tf.LSTMCell}[cell]
    return tf.dynamic_rnn(
        kind(state[-1].shape[1], name="cell", **attributes),
        x,
        initial_state=tf.LSTMStateTuple(*state[::-1]) if cell == "lstm" else state[0],
        time_major=True,
        variables={f"rnn/cell/{name}": each for name, each in weights.items()},
    )[0]


def run_nd4j(cell, weights, x, state):
    if "Wx" in weights:
        return nd4j.gru(x, state[0], **weights)
    states = [*state]
    for row in x:
        states.append(nd4j.gru_cell(row, states[-1], **weights).h)
    return np.stack(states[1:])


def run_recurra(cell, weights, x, state, **attributes):
    if cell == "lstm":
        attributes["peepholes"] = "peephole_i" in weights
        attributes["proj_size"] = state[0].shape[1] * ("weight_hr" in weights)
    params = {f"{name}_l0": each for name, each in weights.items()}
    sizes, bias = (x.shape[2], state[-1].shape[1]), "bias_ih" in weights
    layer = getattr(rc, cell.upper())(*sizes, bias=bias, params=params, **attributes)
    initial = tuple(each[None] for each in state)
    return layer(x, initial if cell == "lstm" else initial[0])[0]


RUNNERS = {
    "torch": run_torch,
    "keras": run_keras,
    "onnx": run_onnx,
    "paddle": run_paddle,
    "tensorflow": run_tensorflow,
    "nd4j": run_nd4j,
    "recurra": run_recurra,
}


def ending(layout, depth, side, depths):
    numbered = depths > 1 or layout in ("torch", "recurra")
    return f"_l{depth}" * numbered + "_reverse" * (side == 1 and layout != "onnx")


def run(layout, cell, attributes, weights, x, states):
    """`states` has a list for each layer, with a state for each direction."""
    used = set()
    for depth, sides in enumerate(states):
        outputs = []
        for side, state in enumerate(sides):
            end, way = ending(layout, depth, side, len(states)), -1 if side else 1
            keys = [k for k in weights if k.endswith(end) and (side or "_reverse" not in k)]
            own = {k.removesuffix(end): weights[k][side if layout == "onnx" else ...] for k in keys}
            outputs.append(RUNNERS[layout](cell, own, x[::way].copy(), state, **attributes)[::way])
            used.update(keys)
        x = np.concatenate(outputs, axis=2)
    assert used == weights.keys()
    return x


def torch_shapes(gates, bias=True, output=HIDDEN, peepholes=""):
    rows = gates * HIDDEN
    shapes = {"weight_ih": (rows, "input"), "weight_hh": (rows, output)}
    shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
    shapes |= {"weight_hr": (output, HIDDEN)} if output != HIDDEN else {}
    return shapes | {f"peephole_{gate}": (HIDDEN,) for gate in peepholes}


def keras_shapes(gates, bias=()):
    shapes = {"kernel": ("input", gates * HIDDEN), "recurrent_kernel": (HIDDEN, gates * HIDDEN)}
    return shapes | ({} if bias is None else {"bias": (*bias, gates * HIDDEN)})


def onnx_shapes(gates, optional="B"):
    rows = gates * HIDDEN
    shapes = {"W": (rows, "input"), "R": (rows, HIDDEN), "B": (2 * rows,), "P": (3 * HIDDEN,)}
    return {name: shapes[name] for name in "WR" + optional}


def paddle_shapes(gates, bias, input_bias=True):
    shapes = {"input_weight": ("input", gates * HIDDEN), "weight": (HIDDEN, gates * HIDDEN)}
    shapes |= {"bias": (1, bias * HIDDEN)} if bias else {}
    return shapes | ({"input_bias": (gates * HIDDEN,)} if input_bias else {})


def joined(gates, kernel="kernel", bias="bias"):
    return {kernel: ("joined", gates * HIDDEN), bias: (gates * HIDDEN,)}


TENSORFLOW_GRU = joined(2, "gates/kernel", "gates/bias")
TENSORFLOW_GRU |= joined(1, "candidate/kernel", "candidate/bias")
DIAGONALS = {f"w_{gate}_diag": (HIDDEN,) for gate in "ifo"}
PROJECTION = {"projection/kernel": (HIDDEN, PROJECTED)}
ND4J_GRU = {"Wx": ("input", 3 * HIDDEN), "Wh": (HIDDEN, 3 * HIDDEN), "b": (3 * HIDDEN,)}

# The targets that refuse each kind of layer, and a part of the reason that they give.
PLAIN = dict.fromkeys(["paddle", "nd4j"], "has no operator for the RNN")
BEFORE = {"torch": "resets before its recurrent product, and PyTorch's GRU resets after"}
AFTER = dict.fromkeys(["paddle", "tensorflow"], "resets after its recurrent product")
AFTER_WITH_BIAS = AFTER | {"nd4j": "adds a bias inside its reset product"}
LSTM = {"nd4j": "libnd4j has no operator for the LSTM"}
PEEPING = LSTM | dict.fromkeys(["torch", "keras"], "has no peepholes")
PROJECTING = LSTM | dict.fromkeys(["keras", "onnx", "paddle"], "has no projection")
BOTH = PROJECTING | PEEPING


class Source(NamedTuple):
    cell: str
    attributes: dict
    shapes: dict
    refusals: dict


SOURCES = {
    "torch rnn": Source("rnn", {}, torch_shapes(1), PLAIN),
    "torch rnn, no bias": Source("rnn", {}, torch_shapes(1, False), PLAIN),
    "torch gru": Source("gru", {}, torch_shapes(3), AFTER_WITH_BIAS),
    "torch gru, no bias": Source("gru", {}, torch_shapes(3, False), AFTER),
    "torch lstm": Source("lstm", {}, torch_shapes(4), LSTM),
    "torch lstm, no bias": Source("lstm", {}, torch_shapes(4, False), LSTM),
    "torch lstm, projection": Source("lstm", {}, torch_shapes(4, True, PROJECTED), PROJECTING),
    "keras rnn": Source("rnn", {}, keras_shapes(1), PLAIN),
    "keras gru": Source("gru", {"reset_after": True}, keras_shapes(3, [2]), AFTER_WITH_BIAS),
    "keras gru, before": Source("gru", {"reset_after": False}, keras_shapes(3), BEFORE),
    "keras gru, no bias": Source("gru", {"reset_after": False}, keras_shapes(3, None), BEFORE),
    "keras lstm": Source("lstm", {}, keras_shapes(4), LSTM),
    "onnx rnn": Source("rnn", {}, onnx_shapes(1), PLAIN),
    "onnx gru": Source("gru", {"linear_before_reset": 0}, onnx_shapes(3), BEFORE),
    "onnx gru, after": Source("gru", {"linear_before_reset": 1}, onnx_shapes(3), AFTER_WITH_BIAS),
    "onnx lstm": Source("lstm", {}, onnx_shapes(4), LSTM),
    "onnx lstm, peepholes alone": Source("lstm", {}, onnx_shapes(4, "P"), PEEPING),
    "onnx lstm, coupled": Source("lstm", {"input_forget": 1}, onnx_shapes(4), LSTM),
    "onnx lstm, both": Source("lstm", {"input_forget": 1}, onnx_shapes(4, "BP"), PEEPING),
    "paddle gru": Source("gru", {"origin_mode": False}, paddle_shapes(3, 3), BEFORE),
    "paddle gru, origin": Source("gru", {"origin_mode": True}, paddle_shapes(3, 3, False), BEFORE),
    "paddle gru, fc bias": Source("gru", {"origin_mode": False}, paddle_shapes(3, 0), BEFORE),
    "paddle lstm": Source("lstm", {"use_peepholes": False}, paddle_shapes(4, 4), LSTM),
    "paddle lstm, peepholes": Source("lstm", {"use_peepholes": True}, paddle_shapes(4, 7), PEEPING),
    "tensorflow rnn": Source("rnn", {}, joined(1), PLAIN),
    "tensorflow gru": Source("gru", {}, TENSORFLOW_GRU, BEFORE),
    "tensorflow lstm": Source("lstm", {"forget_bias": 0.7}, joined(4), LSTM),
    "tensorflow lstm, peepholes": Source(
        "lstm", {"forget_bias": 0.0}, joined(4) | DIAGONALS, PEEPING
    ),
    "tensorflow lstm, both": Source(
        "lstm", {"forget_bias": 1.0}, joined(4) | DIAGONALS | PROJECTION, BOTH
    ),
    "nd4j gru": Source("gru", {}, ND4J_GRU, AFTER),
    "nd4j gruCell": Source("gru", {}, joined(2, "Wru", "bru") | joined(1, "Wc", "bc"), BEFORE),
    "recurra rnn": Source("rnn", {}, torch_shapes(1), PLAIN),
    "recurra gru": Source("gru", {"reset_after": True}, torch_shapes(3), AFTER_WITH_BIAS),
    "recurra gru, before": Source("gru", {"reset_after": False}, torch_shapes(3), BEFORE),
    "recurra lstm, coupled": Source("lstm", {"coupled": True}, torch_shapes(3), LSTM),
    "recurra lstm, everything": Source(
        "lstm", {"coupled": True}, torch_shapes(3, True, PROJECTED, "io"), BOTH
    ),
}


def drawn(name, depths=1, sides=1):
    """Weights, inputs and states."""
    layout, source, random = name.split()[0], SOURCES[name], np.random.default_rng(0)
    output = PROJECTED if source.shapes.keys() & {"weight_hr", "projection/kernel"} else HIDDEN
    weights, leading = {}, [sides] * (layout == "onnx")
    for depth, side, (array, shape) in product(range(depths), range(sides), source.shapes.items()):
        width = sides * output if depth else INPUT
        shape = [{"input": width, "joined": width + output}.get(size, size) for size in shape]
        key = array + ending(layout, depth, side, depths)
        weights[key] = normal(random, leading + shape, np.float32, 0.4)
    widths = [output, HIDDEN][: 1 + (source.cell == "lstm")]
    states = [
        [[normal(random, (BATCH, width), np.float32) for width in widths] for _ in range(sides)]
        for _ in range(depths)
    ]
    return weights, normal(random, (STEPS, BATCH, INPUT), np.float32), states


@cache
def expected(name, depths, sides):
    source = SOURCES[name]
    return run(name.split()[0], source.cell, source.attributes, *drawn(name, depths, sides))


def outputs(converted, x, states):
    return run(converted.dialect, converted.cell, converted.attributes, converted, x, states)


@pytest.mark.parametrize("size", [(1, 1), (2, 2)], ids=["one", "bidirectional stack"])
@pytest.mark.parametrize("target", LAYOUTS)
@pytest.mark.parametrize("name", SOURCES)
def test_every_pair_computes_the_same_or_refuses(name, target, size):
    layout, source, (weights, x, states) = name.split()[0], SOURCES[name], drawn(name, *size)
    if target in source.refusals:
        with pytest.raises(rc.ConversionError, match=source.refusals[target]):
            rc.convert(weights, layout, target, cell=source.cell, **source.attributes)
        return
    there = rc.convert(weights, layout, target, cell=source.cell, **source.attributes)
    assert_close(outputs(there, x, states), expected(name, *size))
    if size == (1, 1):
        back = rc.convert(there, target, layout)
        assert_close(outputs(back, x, states), expected(name, *size))
    for ours, theirs in product(there.values(), weights.values()):
        assert not np.may_share_memory(ours, theirs)
    np.testing.assert_equal(weights, drawn(name, *size)[0])


def recording(name):
    case = json.loads((RECORDED / f"{name}.json").read_text("utf-8"))
    return (
        {key: np.array(each, np.float32) for key, each in case[part].items()}
        for part in ("inputs", "outputs")
    )


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("gru_h0_bias", {"origin_mode": False}),
        ("gru_origin_mode", {"origin_mode": True}),
        ("lstm_peepholes", {}),
    ],
)
def test_recorded_paddle_runs_in_onnx_runtime(name, attributes):
    inputs, recorded = recording(f"paddle_{name}")
    weights = {key.lower(): inputs[key] for key in ("Weight", "Bias") if key in inputs}
    weights["input_weight"] = np.eye(inputs["Input"].shape[1], dtype=np.float32)
    converted, offsets = rc.convert(weights, "paddle", "onnx", **attributes), inputs["lod"][0]
    longest = np.diff(offsets).argmax()
    rows = slice(int(offsets[longest]), int(offsets[longest + 1]))
    state = [inputs[key][[longest]] for key in ("H0", "C0") if key in inputs]
    found = outputs(converted, inputs["Input"][rows, None], [[state]])
    assert_close(found[:, 0], recorded["Hidden"][rows])


def test_recorded_tensorflow_gru_runs_in_keras():
    inputs, recorded = recording("tensorflow_gru")
    weights = {key: each for key, each in inputs.items() if key.startswith("rnn/")}
    converted, row = rc.convert(weights, "tensorflow", "keras"), inputs["sequence_length"].argmax()
    found = outputs(converted, inputs["inputs"][row, :, None], [[[inputs["initial_state"][[row]]]]])
    assert_close(found[:, 0], recorded["outputs"][row])


def test_recorded_bidirectional_tensorflow_lstm_runs_in_torch():
    inputs, recorded = recording("tensorflow_bidirectional_lstm")
    weights = {key: each for key, each in inputs.items() if key.startswith("bidirectional_rnn/")}
    converted = rc.convert(weights, "tensorflow", "torch", forget_bias=1.0)
    row = [inputs["sequence_length"].argmax()]
    sides = [[inputs[f"initial_state_{side}/{x}"][row] for x in "hc"] for side in ("fw", "bw")]
    both = np.concatenate([recorded["output_fw"], recorded["output_bw"]], axis=2)
    assert_close(outputs(converted, inputs["inputs"][:, row], [sides]), both[:, row])


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_whole_bidirectional_layers_take_the_arrays_as_they_come(cell):
    """Other libraries have got the gates' order wrong here, and ONNX's form of the GRU."""
    torch.manual_seed(0)
    x = normal(np.random.default_rng(0), (STEPS, BATCH, INPUT), np.float32)
    module = getattr(torch.nn, cell.upper())(INPUT, HIDDEN, bidirectional=True)
    wanted = module(torch.tensor(x))[0]

    node = rc.convert(dict(module.named_parameters()), "torch", "onnx")
    assert node.attributes == ({"linear_before_reset": 1} if cell == "gru" else {"input_forget": 0})
    y = run_node(cell, {"X": x, **node}, direction="bidirectional", **node.attributes)
    assert_close(y.swapaxes(1, 2).reshape(STEPS, BATCH, -1), wanted)

    weights = rc.convert(module.state_dict(), "torch", "keras")
    inner = getattr(keras.layers, cell.upper())(HIDDEN, return_sequences=True, **weights.attributes)
    layer = keras.layers.Bidirectional(inner)
    layer.build((None, None, INPUT))
    layer.set_weights(list(weights.values()))
    assert_close(layer(x.swapaxes(0, 1)).swapaxes(0, 1), wanted)

    other = getattr(torch.nn, cell.upper())(INPUT, HIDDEN, bidirectional=True)
    back = rc.convert(layer.get_weights(), "keras", "torch")
    other.load_state_dict({name: torch.from_numpy(each) for name, each in back.items()})
    assert_close(other(torch.tensor(x))[0], wanted)


def test_blocks_of_zeros_stop_nothing():
    weights, x, states = drawn("onnx lstm, peepholes alone")
    weights["P"][:] = 0
    found = outputs(rc.convert(weights, "onnx", "torch"), x, states)
    assert_close(found, run("onnx", "lstm", {}, weights, x, states))

    weights, x, states = drawn("torch gru")
    weights["bias_hh_l0"][2 * HIDDEN :] = 0
    found = outputs(rc.convert(weights, "torch", "nd4j"), x, states)
    assert_close(found, run("torch", "gru", {}, weights, x, states))


@pytest.mark.parametrize(
    ("given", "result"),
    [(np.float16, np.float32), (ml_dtypes.bfloat16, np.float32), (np.float64, np.float64)],
)
def test_biases_are_added_in_at_least_single_precision(given, result):
    weights = {name: each.astype(given) for name, each in drawn("torch lstm")[0].items()}
    total = weights["bias_ih_l0"].astype(result) + weights["bias_hh_l0"].astype(result)
    np.testing.assert_array_equal(rc.convert(weights, "torch", "keras")["bias"], total, strict=True)


@pytest.mark.parametrize(
    ("name", "given", "keyword", "choices"),
    [
        ("onnx gru", {}, "linear_before_reset", [0, 1]),
        ("keras gru, no bias", {}, "reset_after", [True, False]),
        ("paddle gru", {}, "origin_mode", [False, True]),
        ("tensorflow lstm", {}, "cell", ["rnn", "lstm"]),
        ("tensorflow lstm", {"cell": "lstm"}, "forget_bias", [1.0, 0.0]),
        ("recurra gru", {}, "cell", ["gru", "lstm"]),
    ],
)
def test_what_the_weights_leave_open_is_asked_for(name, given, keyword, choices):
    # With so many inputs, an LSTM's joined kernel could be a wider RNN's.
    wide = {"kernel": np.ones((30, 20)), "bias": np.ones(20)}
    weights = wide if name == "tensorflow lstm" else drawn(name)[0]
    with pytest.raises(rc.ChoiceError, match=f"Pass {keyword}={choices[0]!r} or ") as caught:
        rc.convert(weights, name.split()[0], "recurra", **given)
    assert (caught.value.keyword, caught.value.choices) == (keyword, choices)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bias_hh_l0": None}, rc.ArgumentError, "bias_hh_l0 is missing"),
        ({"weight_ih_l1": np.ones((15, 5))}, rc.ArgumentError, "weight_hh_l1 is missing"),
        ({"fc.weight": np.ones(3)}, rc.ArgumentError, "has fc.weight, expected only the arrays"),
        ({"weight_ih_l0": np.ones((3, 15))}, rc.ShapeError, r"weight_ih_l0 has.*transposed\?"),
        ({"bias_ih_l0": np.ones(14)}, rc.ShapeError, r"GRU, bias_ih_l0 has shape \(14,\)"),
        ({"bias_ih_l0": np.ones(15, np.int8)}, rc.DTypeError, "int8, expected floats"),
        ({"bias_ih_l0": [0.0] * 15}, rc.DTypeError, "bias_ih_l0 is of type list"),
    ],
)
def test_faulty_weights_are_named(changes, error, message):
    weights = {k: v for k, v in (drawn("torch gru")[0] | changes).items() if v is not None}
    with pytest.raises(error, match=message):
        rc.convert(weights, "torch", "onnx")


def test_faulty_arguments_are_named():
    weights = drawn("keras gru")[0]
    for arguments, keywords, message in [
        ((weights, "keras", "jax"), {}, "target is 'jax', expected one of: torch, keras"),
        ((weights, "onnx", "keras"), {}, "In ONNX their names end in: W, R, B, P"),
        ((weights, "keras", "onnx"), {"cell": "GRU"}, "cell is 'GRU', expected one of"),
        ((weights, "keras", "onnx"), {"reset_after": False}, "the weights fit only True"),
        ((weights, "keras", "onnx"), {"origin_mode": True}, "Keras's GRU has no origin_mode"),
        (([weights["kernel"]], "keras", "onnx"), {}, "weights has 1 arrays"),
        ((list(weights.values()), "torch", "onnx"), {}, "is a list, expected arrays by name"),
        ((rc.convert(weights, "keras", "torch"), "recurra", "onnx"), {}, "weights are 'torch'"),
    ]:
        with pytest.raises(rc.RecurraError, match=message):
            rc.convert(*arguments, **keywords)


def test_a_list_from_keras_may_be_a_stack_or_two_directions():
    stack = rc.LSTM(4, 4, 2, seed=0)
    listed = list(rc.convert(stack.params, "torch", "keras").values())
    with pytest.raises(rc.ChoiceError, match="bidirectional=True or bidirectional=False"):
        rc.convert(listed, "keras", "torch")
    back = rc.convert(listed, "keras", "torch", bidirectional=False)
    np.testing.assert_array_equal(back["weight_ih_l1"], stack.params["weight_ih_l1"])


def test_a_layer_refuses_params_that_were_converted_for_another_variant():
    params = rc.convert(rc.GRU(3, 4).params, "recurra", "recurra", reset_after=False)
    with pytest.raises(rc.ArgumentError, match="converted for reset_after=False"):
        rc.GRU(3, 4, params=params)
