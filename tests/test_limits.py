"""Past a limit, or without the memory, the error is clear and the library stays usable."""

import json
import subprocess
import sys
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib import format as npy
from onnx_models import model, node, weights
from support import assert_close

import recurra as rc
import recurra.torch
from recurra import description, limits
from recurra.backends.interpreter import Interpreter
from recurra.files import npz

X, H = np.ones((3, 2, 4), np.float32), np.ones(4, np.float32)
WIDE = limits.MOST_WIDTH + 1


def repeated(change, count):
    def cell(p, x, h):
        return reduce(lambda y, _: change(y), range(count), x), h

    return cell


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), H)


def recursive():
    nest = [H]
    nest.append(nest)
    return nest


def scan(cell=lambda p, x, h: (x, h), params=None, x=X, h=H, **options):
    with rc.backend("interpreter"):
        return rc.scan(cell, params, x, h, **options)


def doubled(x):
    return rc.concatenate([x, x])


class Endless(torch.nn.Module):
    def forward(self, x, h):
        while True:
            h = h.tanh()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scan(repeated(rc.tanh, 10**12)), r"test_limits.py:\d+ .* over 5,000 operations"),
        (lambda: scan(repeated(lambda x: x @ X[0].T @ X[0], 10**12)), "over 5,000 operations"),
        (lambda: scan(repeated(doubled, 99)), "joins over 5,000 parts"),
        (lambda: scan(repeated(lambda x: -doubled(x), 99)), "row of width 8,388,608, over"),
        (lambda: scan(x=np.broadcast_to(H[0], (1, 1, WIDE))), "input has width 4,194,305"),
        (lambda: rc.GRU(1, 10**9), "state has width 1,000,000,000, expected at most 4,194,304"),
        (lambda: rc.GRU(1, 1, 10**9), "num_layers is 1,000,000,000, expected at most 256"),
        (lambda: recurra.torch.RNN(4, 1, 257)(torch.tensor(X)), "num_layers is 257"),
        (lambda: scan(params=[H] * 5001), "params has 5,001 leaves, expected at most 5,000"),
        (lambda: scan(x=np.ones((50, 50, 4)).tolist()), "inputs has 10,000 leaves.* one array"),
        (lambda: scan(lambda p, x, h: ([x] * 5001, h)), "output has 5,001 leaves"),
        (lambda: scan(params=nested(101)), "params is nested over 100 deep"),
        (lambda: scan(params=recursive()), "params is nested .* contain itself"),
        (lambda: scan(h=recursive()), "state is nested over"),
        (lambda: scan(h=(H,), reset_state=(H, recursive()), resets=X[..., 0]), "nested over"),
        (lambda: scan(lambda p, x, h: (recursive(), h)), "output is nested over"),
        (lambda: scan(lambda p, x, h: (x, recursive())), "new state is nested over"),
        pytest.param(
            lambda: recurra.torch.Recurrent(Endless())(torch.tensor(X), torch.tensor(X[0])),
            "over 5,000 operations",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_past_a_limit(call, message):
    with pytest.raises(rc.ArgumentError, match=message):
        call()


def test_at_the_limits_a_layer_is_saved_and_loaded(tmp_path):
    params = {"deep": nested(limits.MOST_DEPTH - 1), "many": [1] * (limits.MOST_LEAVES - 1)}
    with rc.backend("interpreter"):
        layer = rc.Layer(repeated(np.negative, limits.MOST_OPERATIONS), params, H)
        assert_close(layer(X)[0], X)
        layer.save(tmp_path / "large.safetensors")
        assert_close(rc.load(tmp_path / "large.safetensors")(X)[0], X)


def test_a_ragged_batch_is_no_nest():
    with rc.backend("interpreter"):
        assert len(rc.RNN(4, 1)([X[0]] * (limits.MOST_LEAVES + 1))[0]) == limits.MOST_LEAVES + 1


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["operations", "leaves", "width", "layers"])
def test_at_the_limits_kernels_are_right(kind):
    wide = np.ones((2, 1, limits.MOST_WIDTH))
    x, h = X.astype(float), H.astype(float)
    run = {
        "operations": lambda: rc.vjp(repeated(rc.tanh, limits.MOST_OPERATIONS), None, x, h),
        "leaves": lambda: rc.vjp(lambda p, x, h: (x, h + sum(p)), [h] * limits.MOST_LEAVES, x, h),
        "width": lambda: rc.vjp(lambda p, x, h: (h, rc.tanh(x + h)), None, wide, wide[0]),
        "layers": lambda: rc.LSTM(4, 4, limits.MOST_LAYERS, dtype=float, seed=0).vjp(x),
    }[kind]
    results, pullback = run()
    with rc.backend("interpreter"):
        expected, reference = run()
    assert_close((results, pullback(*results)), (expected, reference(*results)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stack: stack.extend(stack[-1:] * 256), "num_layers is"),
        (lambda stack: stack[0][0]["nodes"].extend([["tanh"]] * 5001), "a cell of 5,.* operations"),
        (lambda stack: stack[0][0]["nodes"].append(["constant", [], WIDE, 0, 0, []]), "has width"),
    ],
)
def test_a_stored_network_has_the_same_limits(change, message):
    layer = rc.RNN(4, 4)
    setting = rc.network.Setting(Interpreter(), layer.dtype, rc.sequences.TIME_MAJOR, 1, True)
    whole = json.loads(description.write(layer._traced.model.network, setting))
    change(whole["stacks"][0])
    with pytest.raises(rc.ArgumentError, match=message):
        description.read(json.dumps(whole), Interpreter())
    with pytest.raises(rc.ArgumentError, match="damaged"):
        description.read("[" * 10**6, Interpreter())


def compressed(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            {".npz": "w.npy", ".pt": "m/data.pkl"}.get(path.suffix, "config.json"), "0"
        )
        archive.infolist()[0].file_size = 2**40


def expanded(path):
    huge = torch.zeros(1).expand(3 << 20, 1 << 20)
    torch.save({"weight_ih_l0": huge, "weight_hh_l0": huge}, path)


def computed(path):
    nodes = [node("R = ConstantOfShape size"), node("y = GRU x W R", hidden_size=1 << 20)]
    constants = {"W": weights("GRU", 4)["W"], "size": [1, 3 << 20, 1 << 20]}
    path.write_bytes(model(nodes, {"x": X}, "y", constants))


@pytest.mark.parametrize(
    ("write", "name"),
    [
        *((compressed, f"m.{suffix}") for suffix in ("npz", "pt", "keras")),
        (expanded, "m.pt"),
        (computed, "m.onnx"),
    ],
)
def test_a_small_file_that_declares_terabytes(tmp_path, write, name):
    write(tmp_path / name)
    with pytest.raises(rc.FileError, match="bytes, over 100 times the file's"):
        rc.load(tmp_path / name)


def test_an_input_file_that_declares_terabytes(tmp_path):
    with (path := tmp_path / "x.npy").open("wb") as file:
        npy.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        )
    with pytest.raises(rc.FileError, match=r"x.npy is truncated.* bytes, not 0"):
        npz.arrays(path)


def test_calls_under_a_cap_on_memory():
    script = Path(__file__).with_name("memory_caps.py")
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    for cause in ("Unable to allocate", "checkpoint=True", "compiling a kernel"):
        assert cause in ended.stdout
