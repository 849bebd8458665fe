"""ONNX models for tests: exported by PyTorch, put together node by node, or out of a wheel."""

import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn

RECORDED = Path(__file__).parent / "models"
SILERO = Path(__file__).parents[1] / ".data" / "silero_vad-6.3-py3-none-any.whl"
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def silero():
    with zipfile.ZipFile(SILERO) as wheel:
        return wheel.read("silero_vad/data/silero_vad_16k_sequence.onnx")


def one_thread():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return options


def theirs(model, feed, names=None):
    return onnxruntime.InferenceSession(model, one_thread()).run(names, feed)


def assert_matches(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5, strict=True)


class Tagger(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.before, self.recurrent = nn.Linear(7, recurrent.input_size), recurrent
        self.after = nn.Linear(recurrent.hidden_size * (1 + recurrent.bidirectional), 2)

    def forward(self, x):
        y, state = self.recurrent(self.before(x).relu())
        return self.after(y), state


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(7, 6, 2, bidirectional=True, batch_first=True)

    def forward(self, x, lengths):
        y, state = self.recurrent(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))
        return nn.utils.rnn.pad_packed_sequence(y, True)[0], state


def export(module, path, arguments, free, dynamo):
    """`free` has the dynamic axes of each argument, by its name."""
    if dynamo:
        shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values()]
        options = {"dynamic_shapes": tuple(shapes), "verbose": False}
    else:
        options = {"dynamic_axes": {name: list(axes) for name, axes in free.items()}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), arguments, path, input_names=[*free], dynamo=dynamo, **options
        )
    return str(path)


def weights(operator, width=3, hidden=5, sides=1, suffix="", dtype=np.float32):
    random, rows = np.random.default_rng([hidden, *suffix.encode()]), GATES[operator] * hidden
    shapes = {"W": (sides, rows, width), "R": (sides, rows, hidden), "B": (sides, 2 * rows)}
    return {k + suffix: random.uniform(-0.6, 0.6, x).astype(dtype) for k, x in shapes.items()}


def node(text, **attributes):
    """From such as "y h = GRU x W R _ lengths", where _ is left out."""
    outputs, (operator, *inputs) = (side.split() for side in text.split("="))
    inputs, outputs = ([name.strip("_") for name in names] for names in (inputs, outputs))
    return helper.make_node(operator, inputs, outputs, **attributes)


def model(nodes, feed, outputs, constants, opset=17, functions=(), static=False):
    """Unless it is `static`, only the last size of an input of several axes is fixed."""

    def declared(name, array):
        fixed = array.shape if static else array.shape[-1:] * (array.ndim > 1)
        shape = [None] * (array.ndim - len(fixed)) + list(fixed)
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), shape
        )

    graph = helper.make_graph(
        nodes,
        "test",
        [declared(name, array) for name, array in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    domains = {"": opset} | {each.domain: 1 for each in nodes if each.domain}
    opsets = [helper.make_opsetid(*each) for each in domains.items()]
    made = helper.make_model(graph, opset_imports=opsets, ir_version=9, functions=functions)
    return made.SerializeToString()
