"""Recurra's own files: what comes back from them, what is refused, and what a failure leaves."""

import json
import pickle
import subprocess
import sys
from collections import OrderedDict, deque
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optree
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support import assert_close, assert_same_bits, normal

import recurra as rc

FORMATS = Path(__file__).parent / "formats"
X = normal(np.random.default_rng(0), (4, 4, 3), np.float32)
MASK = np.random.default_rng(0).random((4, 4)) < 0.7


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.safetensors"


@pytest.fixture
def interpreted():
    """What a file holds does not depend on the back end, and this one has nothing to compile."""
    with rc.backend("interpreter"):
        yield


def weight(*shape):
    return normal(np.random.default_rng(shape), shape, np.float32, 0.5)


def elman(p, x, h):
    h = rc.tanh(x @ p["w"] + h @ p["u"])
    return h, h


def custom_layer():
    return rc.Layer(elman, {"w": weight(3, 5), "u": weight(5, 5)}, weight(5), batch_first=True)


def assert_same_layer(loaded, layer):
    assert type(loaded) is type(layer)
    assert_same_bits(loaded.params, layer.params)
    assert_same_bits(loaded(X, mask=MASK), layer(X, mask=MASK))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (rc.RNN, {}),
        (rc.RNN, {"activation": "relu", "gate_clip": 0.3, "bias": False, "reverse": True}),
        (rc.RNN, {"activation": ("leaky_relu", 0.1), "dtype": np.float64, "gate_clip": np.inf}),
        (rc.GRU, {"num_layers": 11, "bidirectional": True, "batch_first": True}),
        (rc.GRU, {"reset_after": False, "gate_activation": ("hard_sigmoid", 0.2, 0.5)}),
        (rc.GRU, {"reset_after": False, "bias": False, "activation": "softsign"}),
        (rc.GRU, {"go_backwards": True, "masked_outputs": "repeat", "gate_clip": 1}),
        (rc.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2, "dtype": np.float64}),
        (rc.LSTM, {"proj_size": 7, "projection_clip": 0.1, "cell_clip": 0.2, "gate_clip": 0.9}),
        (rc.LSTM, {"coupled": True, "cell_activation": "identity", "activation": "elu"}),
        (rc.LSTM, {"coupled": True, "peepholes": True, "bias": False}),
        (rc.LSTM, {"peepholes": True, "cell_clip": 0, "gate_activation": "hard_sigmoid"}),
        (rc.LSTM, {"proj_size": np.int64(2), "peepholes": np.True_, "cell_clip": np.float32(0.1)}),
        (rc.GRU, {"num_layers": np.uint8(2), "activation": ("elu", np.float32(0.3))}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value.__name__,
)
def test_every_option_comes_back(path, kind, options):
    layer = kind(3, 5, seed=0, **options)
    layer.save(path)
    loaded = rc.load(path)
    assert loaded.options == layer.options
    assert loaded.left_behind == ()
    assert_same_layer(loaded, layer)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("activation", "spelling"),
    [
        (rc.relu, "relu"),
        (np.tanh, "tanh"),
        (partial(rc.hard_sigmoid, slope=0.2), ("hard_sigmoid", 0.2, 0.5)),
    ],
)
def test_our_functions_are_saved_by_name(path, activation, spelling):
    layer = rc.RNN(3, 5, activation=activation, seed=0)
    layer.save(path)
    assert rc.load(path).options["activation"] == spelling
    assert_same_layer(rc.load(path), layer)


def test_a_function_of_the_users_own_is_refused(path):
    def relu(x):
        return rc.relu(x) / 2

    with pytest.raises(rc.ConversionError, match="gate_activation is a function of your own"):
        rc.GRU(3, 5, gate_activation=relu).save(path)
    assert not path.exists()


def test_params_are_saved_as_the_layer_would_use_them(path):
    layer = rc.RNN(3, 5, seed=0)
    layer.params["weight_ih_l0"] = np.arange(15.0).reshape(3, 5).T
    layer.params["bias_ih_l0"] = weight(10)[::-2]
    layer.save(str(path))
    expected = {name: array.astype(np.float32) for name, array in layer.params.items()}
    loaded = rc.load(str(path))
    assert_same_bits(loaded.params, expected)
    # Neither a view of the file nor read-only.
    loaded.params["bias_ih_l0"] *= 2
    assert_same_bits(rc.load(path).params, expected)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "options"),
    [("RNN", {"bias": False}), ("GRU", {"batch_first": True}), ("LSTM", {"proj_size": 2})],
)
def test_the_tensors_fit_torch(path, name, options):
    ours, theirs = (
        getattr(x, name)(3, 5, 2, bidirectional=True, **options) for x in (rc, torch.nn)
    )
    ours.save(path)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert_close(ours(X), theirs(torch.tensor(X)))


def test_a_custom_layer_comes_back_frozen_or_with_its_cell(path):
    layer = custom_layer()
    layer.save(path)
    frozen, expected = rc.load(path), layer.freeze()
    assert isinstance(frozen, rc.Frozen)
    assert_same_bits(frozen(X, mask=MASK), expected(X, mask=MASK))
    assert_same_bits(frozen.step(X[0]), expected.step(X[0]))
    assert_same_layer(rc.load(path, cell=elman), layer)
    with pytest.raises(rc.ArgumentError, match="activation was given, but the file has a Layer"):
        rc.load(path, activation="relu")


@pytest.mark.usefixtures("interpreted")
def test_tied_weights_are_stored_once_and_stay_tied(path):
    tied = weight(3, 3)
    layer = rc.Layer(elman, {"w": tied, "u": tied}, weight(3))
    layer.save(path)
    assert sum(x.shape == (3, 3) for x in safetensors.numpy.load_file(path).values()) == 1
    loaded = rc.load(path, cell=elman)
    assert loaded.params["w"] is loaded.params["u"]
    assert_same_layer(loaded, layer)
    assert_same_bits(rc.load(path)(X), layer(X))


class Pair(NamedTuple):
    first: Any
    second: Any


def mix_of_leaves(p, x, state):
    """Each leaf counts differently, so that no two can change places unseen."""
    total = x + sum(leaf * n for n, leaf in enumerate(optree.tree_leaves(p), 1))
    return {"z": [total], "a": None}, optree.tree_map(lambda h: rc.tanh(h + total), state)


A, B, C, D = weight(4, 3)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    "nest",
    [
        A,
        {"a.b": A, "a": {"b": B}},
        {"a.b": A, "a.b#": B, "a": {"b": C}, "": D},
        {"tensor": A, "__metadata__": B, 'é "😀"\n': C, "dict": None},
        {10: A, 9: B},
        {(0, "x"): A, (0, "y"): B},
        {np.str_("b"): A, np.str_("a"): B},
        {np.int64(1): A, np.int64(0): B},
        OrderedDict(z=A, a=[B, (C, None, [])]),
        Pair(A, Pair({}, B[::-1])),
    ],
    ids=lambda nest: " ".join(map(ascii, optree.tree_paths(nest))),
)
def test_odd_names_and_nests(path, nest):
    layer = rc.Layer(mix_of_leaves, nest, nest)
    expected = layer(X)
    layer.save(path)
    loaded = rc.load(path, cell=mix_of_leaves)
    assert optree.tree_paths(loaded.params) == optree.tree_paths(nest)
    assert_same_bits(optree.tree_leaves(loaded.params), optree.tree_leaves(nest))
    for each in (loaded, rc.load(path)):
        # A stream may go on from a state of the layer that was saved.
        for state in (None, expected[1]):
            assert_same_bits(each(X, state)[0], layer(X, state)[0])
        assert optree.tree_paths(each(X)) == optree.tree_paths(expected)
        assert_same_bits(optree.tree_leaves(each(X)), optree.tree_leaves(expected))


@pytest.mark.usefixtures("interpreted")
def test_a_named_tuple_whose_class_is_out_of_reach(path):
    class Local(NamedTuple):
        h: Any

    layer = rc.Layer(lambda p, x, state: (state.h, Local(p * state.h + x)), A, Local(B))
    layer.save(path)
    frozen = rc.load(path)
    outputs, state = frozen(X[:2])
    assert_same_bits(np.concatenate([outputs, frozen(X[2:], state)[0]]), layer(X)[0])
    assert state._fields == ("h",)


@pytest.mark.usefixtures("interpreted")
def test_scalars_static_values_and_work_on_params(path):
    def cell(p, x, h, static):
        h = p["rate"] * h + p["gain"] * rc.tanh(x @ (p["w"] / rc.exp(p["w"]))) + static
        return h, h

    params = {"w": np.float64(weight(3, 5)), "rate": 0.5, "gain": np.float64(0.3)}
    layer = rc.Layer(cell, params, np.zeros(5))
    expected = layer(X, static=weight(5))
    layer.save(path)
    for loaded in (rc.load(path), rc.load(path, cell=cell)):
        assert_same_bits(loaded(X, static=weight(5)), expected)


def test_a_nest_that_needs_code_is_refused(path):
    layer = rc.Layer(lambda p, x, h: (x + p["a"][0], h), {"a": deque([A])}, A)
    with pytest.raises(rc.ConversionError, match=r"params\.a is of type deque"):
        layer.save(path)


def rewritten(path, layer, change):
    """Save a layer, then let `change` at the file's metadata, its layer and its tensors."""
    layer.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    stated, tensors = json.loads(metadata["recurra.layer"]), safetensors.numpy.load_file(path)
    parts = {"metadata": metadata, "layer": stated, "tensors": tensors}
    metadata["recurra.layer"] = stated
    *route, key = change[:-1]
    place = reduce(getitem, route, parts)
    if change[-1] is ...:
        del place[key]
    else:
        place[key] = change[-1]
    if metadata.get("recurra.layer") is stated:
        metadata["recurra.layer"] = json.dumps(stated)
    safetensors.numpy.save_file(tensors, path, metadata)
    return path


# The route to a value, and what takes its place; an ellipsis deletes it.
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("metadata", "recurra.format", "2"), "format version '2'.*Upgrade Recurra"),
        (("metadata", "recurra.layer", '{"cell": "ls'), "damaged metadata.*Unterminated"),
        (("metadata", "recurra.layer", "[]"), "damaged metadata"),
        (("metadata", "recurra.layer", ...), "damaged metadata.*recurra.layer"),
        (("layer", "cell", "gru"), "inconsistent"),
        (("layer", "cell", "mamba"), "mamba"),
        (("layer", "options", "hidden_size", 6), "hidden_size is 6, but the tensors say 5"),
        (("layer", "options", "num_layers", 3), "num_layers is 3, but the tensors say 2"),
        (("layer", "options", "dtype", "float64"), "dtype is 'float64', but the tensors say"),
        (("layer", "options", "peepholes", True), "peepholes is True, but the tensors say"),
        (("layer", "options", "coupled", True), "inconsistent"),
        (("layer", "options", "bias", ...), "damaged metadata.*bias"),
        (("layer", "options", "activation", ...), "damaged metadata.*activation"),
        (("layer", "options", "activation", "swirl"), "activation is 'swirl'"),
        (("layer", "options", "batch_first", "yes"), "batch_first"),
        (("layer", "options", "cell_clip", "high"), "cell_clip"),
        (("layer", "options", "colour", "red"), "colour"),
        (("tensors", "weight_hh_l1", ...), "weight_hh_l1"),
        (("tensors", "bias_ih_l1", ...), "bias_ih_l1"),
        (("tensors", "weight_ih_l1", weight(20, 4)), "weight_ih_l1"),
        (("tensors", "bias_hh_l0", np.ones(20, np.int8)), "bias_hh_l0"),
        (("tensors", "stray", weight(2)), "stray"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[-2],
)
def test_a_faulty_built_in_layer_is_named(path, change, cause):
    with pytest.raises(rc.FileError, match=rf"^layer\.safetensors .*{cause}"):
        rc.load(rewritten(path, rc.LSTM(3, 5, 2), change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("metadata", "recurra.format", "2"), "format version '2'.*Upgrade Recurra"),
        (("layer", "frozen", "dict", 0, ["format", 2]), "format 2.*Upgrade Recurra"),
        (("layer", "frozen", ...), "damaged metadata.*frozen"),
        (("layer", "params", {"set": []}), "damaged metadata.*set"),
        (("tensors", "params.u", ...), "params.u"),
        (("tensors", "params.u", weight(5, 4)), "weights do not have the shapes"),
        (("tensors", "state", weight(4)), "state"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[-2],
)
def test_a_faulty_custom_layer_is_named(path, change, cause):
    with pytest.raises(rc.FileError, match=rf"^layer\.safetensors .*{cause}"):
        rc.load(rewritten(path, custom_layer(), change))


@pytest.mark.parametrize("name", ["built_in_1.safetensors", "custom_1.safetensors"])
def test_a_truncated_file_is_named(path, name):
    data = (FORMATS / name).read_bytes()
    for size in [*range(20), *range(20, len(data), 13), len(data) - 1]:
        path.write_bytes(data[:size])
        # It takes nine bytes to tell the format.
        cause = "empty" if size == 0 else "not a safetensors file" if size < 9 else "truncated"
        with pytest.raises(rc.FileError, match=rf"^layer\.safetensors is {cause}"):
            rc.load(path)


ON_A_FULL_DISK = """
import errno, resource, sys
import numpy as np
import recurra as rc

resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
custom = rc.Layer(lambda p, x, h: (x @ p, h), np.ones((40, 40)), np.ones(1))
for layer in (rc.GRU(40, 40), custom):
    for path in sys.argv[1:]:
        try:
            layer.save(path)
        except OSError as error:
            print(errno.errorcode[error.errno])
"""


def test_a_failed_write_leaves_the_folder_as_it_was(path):
    rc.GRU(3, 5).save(path)
    before = path.read_bytes()
    command = [sys.executable, "-B", "-c", ON_A_FULL_DISK, path, path.with_stem("new")]
    assert subprocess.check_output(command, text=True).split() == ["EFBIG"] * 4
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_links_and_modes_are_kept(path):
    link, plain = path.with_stem("latest"), path.with_name("plain")
    link.symlink_to(path.name)
    plain.touch()
    rc.GRU(3, 5).save(link)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    rc.LSTM(3, 5).save(link)
    assert link.is_symlink()
    assert isinstance(rc.load(path), rc.LSTM)
    assert path.stat().st_mode & 0o777 == 0o640
    assert set(path.parent.iterdir()) == {path, link, plain}


def test_a_path_that_cannot_be_written(path):
    layer = rc.GRU(3, 5)
    with pytest.raises(rc.ArgumentError, match=r"end in \.safetensors or \.onnx"):
        layer.save(path.with_suffix(".pt"))
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        layer.save(path / "layer.safetensors")
    path.mkdir()
    with pytest.raises(IsADirectoryError):
        layer.save(path)
    assert list(path.parent.rglob("*")) == [path]


@pytest.mark.parametrize(
    "name", ["built_in_1.safetensors", "custom_1.safetensors", "frozen_1.pickle"]
)
def test_files_of_format_1_still_open(name):
    """Never write these again: users have files like them. A new format adds its own.

    The outputs come from float64 loops in NumPy, and for the pickle from torch.nn.LSTM.
    """
    recorded, file = json.loads((FORMATS / "outputs_1.json").read_text()), FORMATS / name
    layer = pickle.loads(file.read_bytes()) if file.suffix == ".pickle" else rc.load(file)
    assert_close(layer(np.array(recorded["inputs"]))[0], np.array(recorded[name]))


@pytest.mark.usefixtures("interpreted")
def test_a_custom_layer_of_format_1_still_takes_its_cell():
    def cell(p, x, state):
        h = rc.tanh(x @ p["w"] + state["h"] @ p["u"][0].T)
        trace = rc.sigmoid(p["u"][1]) * state["trace"] + 0.5 * h
        return rc.concatenate([h, trace]), {"h": h, "trace": trace}

    recorded, name = json.loads((FORMATS / "outputs_1.json").read_text()), "custom_1.safetensors"
    layer = rc.load(FORMATS / name, cell=cell)
    assert_close(layer(np.array(recorded["inputs"]))[0], np.array(recorded[name]))
