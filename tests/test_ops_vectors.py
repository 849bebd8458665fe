"""The operators against numbers from the real frameworks.

RECURRA_VECTORS may name a folder of more files in the same format, such as those that other
projects publish with their tests, or a new recording.
"""

import json
import os
import re
from pathlib import Path

import numpy as np
import optree
import pytest

from recurra.ops import nd4j, onnx, paddle
from recurra.ops import tensorflow as tf

FOLDERS = [Path(__file__).parent / "recorded", *filter(None, [os.environ.get("RECURRA_VECTORS")])]
FILES = [path for folder in FOLDERS for path in sorted(Path(folder).glob("*.json"))]


def arrays(lists):
    integers = ("lod", "sequence_lens", "sequence_length")
    return {name: np.array(x, int if name in integers else float) for name, x in lists.items()}


def snake_case(name):
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def run_paddle(op, attributes, inputs, case):
    arguments = {snake_case(name): array for name, array in inputs.items()} | attributes
    result = getattr(paddle, op)(**arguments)
    hidden_grad = np.array(case["output_gradients"]["Hidden"])
    gradients = getattr(paddle, f"{op}_grad")(**arguments, hidden_grad=hidden_grad)
    return (
        {name: getattr(result, snake_case(name)) for name in case["outputs"]},
        {name: getattr(gradients, snake_case(name)) for name in case["gradients"]},
    )


def run_nd4j(op, attributes, inputs, case):
    return {"h": nd4j.gru(**inputs) if op == "gru" else nd4j.gru_cell(**inputs).h}, {}


def run_onnx(op, attributes, inputs, case):
    return getattr(onnx, op.lower())(**inputs, **attributes)._asdict(), {}


def make_cell(cell, cells=(), **options):
    if cells:
        return tf.MultiRNNCell([make_cell(**each) for each in cells])
    return getattr(tf, cell)(**options)


def flatten(nest):
    """By names such as initial_state/1/c."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(nest)
    keys = ("/".join(str(getattr(part, "field", part.entry)) for part in a) for a in accessors)
    return dict(zip(keys, leaves, strict=True))


def gather(flat, like):
    """The reverse of `flatten`, for the structure of `like`."""
    return optree.tree_structure(like).unflatten(flat[key] for key in flatten(like))


def name_results(outputs, state, both):
    if not both:
        return {"outputs": outputs, "state": state}
    names = ("output_fw", "output_bw", "output_state_fw", "output_state_bw")
    return dict(zip(names, (*outputs, *state), strict=True))


def run_tensorflow(op, attributes, inputs, case):
    if "gradients" not in case:
        return run_published_tensorflow(op, attributes, inputs), {}
    both, time_major = op.startswith("bidirectional"), attributes.pop("time_major")
    shared = attributes.pop("shared_cell", False)
    cells = [make_cell(**attributes)]
    cells += [cells[0] if shared else make_cell(**attributes)] * both
    names = ["initial_state_fw", "initial_state_bw"] if both else ["initial_state"]
    given = any(name.startswith("initial_state") for name in inputs)
    states = gather(inputs, dict.fromkeys(names, cells[0].state_size)) if given else {}
    results, pullback = tf.vjp(
        getattr(tf, op),
        *cells,
        inputs["inputs"],
        inputs.get("sequence_length"),
        **states,
        dtype=np.float64,
        time_major=time_major,
        variables=inputs,
    )
    named = name_results(*results, both)
    seeds = gather(arrays(case["output_gradients"]), named)
    seeds = [seeds[name] for name in named]
    found = pullback(tuple(seeds[:2]), tuple(seeds[2:])) if both else pullback(*seeds)
    d_states = dict(zip(names, found.initial_state if both else [found.initial_state], strict=True))
    return flatten(named), found.variables | flatten({"inputs": found.inputs, **d_states})


def run_published_tensorflow(op, attributes, inputs):
    """These name their variables from the cell's own scope."""
    x, units = inputs["inputs"], attributes.pop("num_units")
    if op == "dynamic_rnn":
        time_major = attributes.pop("time_major")
        outputs, final = tf.dynamic_rnn(
            make_cell(num_units=units, **attributes),
            x,
            initial_state=(inputs["initial_c"], inputs["initial_h"]),
            time_major=time_major,
            variables={f"rnn/lstm_cell/{name}": array for name, array in inputs.items()},
        )
        return {"outputs": outputs, "final_c": final.c, "final_h": final.h}
    if op == "GRUCell":
        cell = tf.GRUCell(units)
    else:
        nested = attributes.pop("state_is_tuple")
        if "cell_state_is_tuple" in attributes:
            attributes["state_is_tuple"] = attributes.pop("cell_state_is_tuple")
        members = [make_cell(num_units=each, name="", **attributes) for each in units]
        cell = tf.MultiRNNCell(members, nested)
    state = inputs["state"] if "state" in inputs else (inputs["state_0"], inputs["state_1"])
    variables = {f"top/{name}": array for name, array in inputs.items()}
    output, state = cell(x, state, scope="top", variables=variables)
    states = {key.replace("/", "_"): each for key, each in flatten({"state": state}).items()}
    return {"output": output, **states}


RUNNERS = {"paddle": run_paddle, "nd4j": run_nd4j, "onnx": run_onnx, "tf": run_tensorflow}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: Path(folder).name)
def test_each_folder_has_vectors(folder):
    assert any(Path(folder).glob("*.json"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_vector(path, each_backend):
    case = json.loads(path.read_text("utf-8"))
    dialect, op = case["op"].split(".")
    results = RUNNERS[dialect](op, case["attributes"], arrays(case["inputs"]), case)
    for found, kind in zip(results, ("outputs", "gradients"), strict=True):
        for name, expected in arrays(case.get(kind, {})).items():
            np.testing.assert_allclose(
                found[name], expected, rtol=0, atol=case["atol"], err_msg=name, strict=True
            )
