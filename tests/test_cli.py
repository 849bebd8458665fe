"""The `recurra` command, as its user meets it."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

import recurra as rc
from recurra.cli import main, measuring, output
from tests.support import assert_close

MANUAL = Path(__file__).parents[1] / "docs" / "command.md"
X = np.random.default_rng(0).normal(size=(5, 3, 8))


@pytest.fixture(scope="module")
def lstm():
    return rc.LSTM(8, 16, seed=0)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch, lstm):
    monkeypatch.chdir(tmp_path)
    tensors = {f"model.encoder.{name}": each for name, each in lstm.params.items()}
    tensors |= {f"model.decoder.{name}": x for name, x in rc.RNN(16, 4, seed=1).params.items()}
    safetensors.numpy.save_file(tensors | {"head.weight": np.ones(3)}, "checkpoint.safetensors")
    lstm.save("model.onnx")
    lstm.save("lstm.safetensors")
    np.save("x.npy", X)


def invoke(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def printed(line):
    result = invoke(line)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def report(line):
    return json.loads(printed(f"{line} --json"), parse_constant=pytest.fail)


def refusal(line):
    result = invoke(line)
    assert result.exit_code != 0
    assert result.stdout == ""
    (message,) = result.stderr.splitlines()
    return message


def arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def save_tagger(path, time_major=False):
    """Token ids and lengths, through an embedding of two words and a GRU."""
    weights = rc.convert(rc.GRU(8, 16, seed=2).params, "torch", "onnx")
    weights["table"] = X[0, :2].astype(np.float32)
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["words"]),
        helper.make_node("Transpose", ["words"], ["x"], perm=[1 - time_major, +time_major, 2]),
        helper.make_node(
            "GRU",
            ["x", *"WRB", "lengths"],
            ["", "file"],
            "tagger",
            hidden_size=16,
            **weights.attributes,
        ),
    ]
    declare = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        "tagger",
        [
            declare("ids", TensorProto.INT64, ["s0", "s1"]),
            declare("lengths", TensorProto.INT32, ["s2"]),
        ],
        [declare("file", TensorProto.FLOAT, [1, None, 16])],
        [numpy_helper.from_array(each, name) for name, each in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model_gen_version(graph, opset_imports=opsets), path)


def test_the_manual_runs():
    blocks = re.findall(r"```sh\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    lines = [line.removeprefix("recurra ") for block in blocks for line in block.splitlines()]
    assert {line.split()[0] for line in lines} == set(main.commands)
    for line in lines:
        assert printed(line + " --seconds 0.01" * line.startswith("bench"))


def test_help_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "recurra", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"click", "torch", "onnx", "onnxruntime", "h5py"} == {"click"}
    assert result.stdout.startswith("Usage: recurra ")
    assert printed("--version") == f"recurra {rc.__version__}\n"


def test_inspect_shows_sizes_even_where_a_choice_is_open():
    found = report("inspect checkpoint.safetensors")
    decoder, encoder = found["layers"]
    assert found["left_behind"] == ["head.weight"]
    assert (encoder["cell"], encoder["parameters"], encoder["needs"]) == ("LSTM", 1664, [])
    assert (decoder["cell"], decoder["input_size"], decoder["hidden_size"]) == ("RNN", 16, 4)
    assert "activation" not in decoder["options"]
    text = printed("inspect checkpoint.safetensors")
    assert "model.decoder needs --set activation=tanh or --set activation=relu" in text
    assert re.search(r"model.encoder +torch +LSTM +8 +16 +1 +1,664\n", text)
    settled = printed("inspect checkpoint.safetensors --name decoder --set activation=relu")
    assert "activation=relu" in settled
    assert "needs" not in settled


def test_inspect_follows_one_choice_to_the_next():
    shapes = {"w_ih": (4, 3), "w_hh": (4, 4)}
    np.savez("port.npz", **{name: np.ones(shape) for name, shape in shapes.items()})
    (layer,) = report("inspect port.npz")["layers"]
    assert [each["keyword"] for each in layer["needs"]] == ["dialect", "activation"]
    assert layer["parameters"] == 28


def test_a_printed_choice_can_be_pasted(lstm):
    np.savez("keras.npz", **rc.convert(lstm.params, "torch", "keras"))
    hard = refusal("convert keras.npz out.safetensors").removesuffix(".").rpartition(" or ")[2]
    printed(f"convert keras.npz out.safetensors {hard}")
    assert rc.load("out.safetensors").options["gate_activation"] == ("hard_sigmoid", 1 / 6, 0.5)


def test_inspect_says_why_an_onnx_node_is_left():
    assert [each["taken"] for each in report("inspect model.onnx")["nodes"]] == [True]
    model = onnx.load("model.onnx")
    (weight,) = (each for each in model.graph.initializer if each.name == "W")
    model.graph.input.append(helper.make_tensor_value_info("W", weight.data_type, weight.dims))
    model.graph.initializer.remove(weight)
    onnx.save(model, "open.onnx")
    found = report("inspect open.onnx")
    (node,), (layer,) = found["nodes"], found["layers"]
    assert not node["taken"]
    text = printed("inspect open.onnx")
    assert f"ONNX Runtime: {node['reason']}" in text
    assert f"cannot be loaded: {layer['reason']}" in text


def test_names_are_shown_as_text_and_many_are_summarised(lstm):
    tensors = {f"[red]\x1b[2J:smile:.{name}": each for name, each in lstm.params.items()}
    tensors |= {f"\x1b]0;{index:02}": np.ones(1) for index in range(30)}
    safetensors.numpy.save_file(tensors, "odd.safetensors")
    text = printed("inspect odd.safetensors") + refusal("inspect odd.safetensors --name other")
    assert "\x1b" not in text
    assert text.count(r"[red]\x1b[2J:smile:") == 2
    assert r"\x1b]0;07 and 22 more." in text


def test_run_gives_a_layer_all_of_its_arrays(lstm):
    c0, lengths = np.ones((1, 3, 16)), np.array([5, 2, 0])
    np.savez("inputs.npz", x=X, c0=c0, lengths=lengths)
    printed("run checkpoint.safetensors inputs.npz -o out.npz --name encoder")
    y, (hn, cn) = lstm(X, (None, c0), lengths=lengths)
    assert_close(arrays("out.npz"), {"y": y, "hn": hn, "cn": cn})
    assert "To keep hn, cn as well" in printed("run lstm.safetensors inputs.npz -o y.npy")
    assert_close(np.load("y.npy"), y)


def test_a_cell_of_your_own_runs_and_is_inspected():
    def cell(p, x, state):
        total = state["total"] + x @ p["w"]
        return total, {"total": total, "last": x}

    start = {"total": np.ones(2, np.float32), "last": np.zeros(8, np.float32)}
    layer = rc.Layer(cell, {"w": np.ones((8, 2), np.float32)}, start)
    layer.save("own.safetensors")
    printed("run own.safetensors x.npy -o out.npz")
    y, state = layer(X)
    expected = {"y": y, "hn.total": state["total"], "hn.last": state["last"]}
    assert_close(arrays("out.npz"), expected)
    assert report("inspect own.safetensors")["layers"][0]["parameters"] == 16
    np.savez("part.npz", **{"x": X, "h0.last": X[0]})
    assert "lacks h0.total" in refusal("run own.safetensors part.npz -o out.npz")
    assert "cell of your own" in refusal("convert own.safetensors own.onnx")
    assert "cell of your own" in refusal("bench own.safetensors")


def test_run_takes_an_onnx_model_whole_unless_a_layer_is_named():
    save_tagger("tagger.onnx")
    ids, lengths = np.array([[0, 1, 1], [1, 0, 0]]), np.array([3, 2])
    np.savez("inputs.npz", ids=ids, lengths=lengths)
    feed = {"ids": ids, "lengths": lengths.astype(np.int32)}
    (expected,) = onnxruntime.InferenceSession("tagger.onnx").run(None, feed)
    printed("run tagger.onnx inputs.npz -o out.npz")
    printed("run tagger.onnx inputs.npz -o out.npy")
    assert_close([arrays("out.npz")["file"], np.load("out.npy")], [expected, expected])
    printed("run tagger.onnx x.npy -o y.npy --name tagger")
    assert_close(np.load("y.npy"), rc.GRU(8, 16, seed=2, batch_first=True)(X)[0])
    assert "takes ids, lengths" in refusal("run tagger.onnx x.npy -o out.npy")
    for wrong in (lengths + 0.5, lengths + 2**40):
        np.savez("inputs.npz", ids=ids, lengths=wrong)
        assert "do not fit the model's int32" in refusal("run tagger.onnx inputs.npz -o out.npy")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("inspect absent.onnx", "absent.onnx: No such file"),
        ("inspect x.npy", "a single NumPy array"),
        ("inspect lstm.safetensors --set colour=1", "'colour' is not a keyword"),
        ("inspect lstm.safetensors --set colour", "expected a name, = and a value"),
        ("inspect lstm.safetensors --colour", "No such option"),
        ("run checkpoint.safetensors x.npy -o o.npz", "--name model.decoder or --name model.enc"),
        ("run lstm.safetensors extra.npz -o o.npz", "extra.npz has length, but the model takes"),
        ("run model.onnx extra.npz -o o.npz", "extra.npz has length, but the model takes only x"),
        ("run model.onnx pickled.npy -o o.npz", "the array in pickled.npy is a pickled object"),
        ("run model.onnx cut.npz -o o.npz", "cut.npz is truncated"),
        ("run model.onnx lstm.safetensors -o o.npz", "not an npy or npz file"),
        ("run model.onnx narrow.npy -o o.npz", "Error: x has shape (5, 3, 7)"),
        ("run model.onnx x.npy -o o.npy", "gives y, hn, cn"),
        ("run model.onnx x.npy -o o.npz --set bias=False", "Pick a layer with --name"),
        ("run lstm.safetensors x.npy -o x.npy", "overwritten"),
        ("run lstm.safetensors x.npy -o o.txt", "end in .npy or .npz"),
        ("run lstm.safetensors x.npy -o absent/o.npy", "its folder does not exist"),
        ("run lstm.safetensors x.npy -o o.npz --precision int4", "Invalid value for '--precision'"),
        ("run model.onnx x.npy -o o.npz --precision float64", "computes in float32, not float64"),
        ("convert model.onnx model.onnx", "would lose all but"),
        ("convert checkpoint.safetensors checkpoint.safetensors --name encoder", "would lose"),
        ("convert model.onnx o.npz", "needs --to"),
        ("convert model.onnx o.onnx --to keras", "--to is for an .npz"),
        ("convert model.onnx o.safetensors --state", "to an .onnx file only"),
        ("convert lstm.safetensors o.npz --to torch --set cell_clip=3", "cell_clip=3, which would"),
        ("convert lstm.safetensors o.npz --to torch --set reverse=True", "reverse=True, which"),
        ("convert lstm.safetensors o.npz --to paddle --set activation=relu", "'relu', which"),
        ("bench model.onnx --dim time=3", "the open axes are: steps, batch"),
        ("bench model.onnx --shape y=3", "the inputs are x"),
        ("bench model.onnx --shape x=3,a", "expected a size"),
        ("bench model.onnx --shape x=3,1,7", "does not run on made-up inputs (x [3, 1, 7])"),
        ("bench model.onnx --inputs x.npy --dim steps=3", "but --inputs was given"),
        ("bench lstm.safetensors --set dtype=float64", "Pass --set dtype=float32"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(line, expected, capfd):
    np.savez("extra.npz", x=X, length=[5, 5, 5])
    np.save("pickled.npy", np.array([{}]))
    np.save("narrow.npy", X[..., :7])
    Path("cut.npz").write_bytes(Path("extra.npz").read_bytes()[:200])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert expected in refusal(line)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("error", "expected"),
    [(KeyboardInterrupt, "interrupted"), (MemoryError, "out of memory"), (OSError("full"), "full")],
)
def test_an_output_survives_a_failed_write(error, expected, monkeypatch):
    def fail(file, *_, **__):
        file.write(b"half")
        raise error

    Path("out.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "save", fail)
    assert expected in refusal("convert lstm.safetensors out.npz --to torch")
    assert Path("out.npz").read_bytes() == b"old"


def test_onnx_runtimes_own_errors_are_one_line_too(capfd):
    model = onnx.load("model.onnx")
    model.graph.node[-1].op_type = "Unheard"
    onnx.save(model, "strange.onnx")
    assert re.match("Error: ONNX Runtime.*Unheard", refusal("run strange.onnx x.npy -o o.npz"))
    found = report("inspect strange.onnx")
    assert found["layers"][0]["hidden_size"] == 16
    assert "Unheard" in found["refusal"]
    assert capfd.readouterr().err == ""


def test_a_missing_extra_names_the_pip_command(monkeypatch):
    for name in [name for name in sys.modules if re.match(r"recurra\.onnx(\.|$)", name)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert refusal("bench model.onnx").endswith("pip install 'recurra[onnx]'")


def test_convert_keeps_the_function_and_says_what_it_leaves(lstm):
    text = printed("convert checkpoint.safetensors out.onnx --name encoder --state --lengths")
    assert "head.weight" in text
    inputs = onnxruntime.InferenceSession("out.onnx").get_inputs()
    assert [each.name for each in inputs] == ["x", "h0", "c0", "lengths"]
    assert "only the recurrent layer" in printed("convert out.onnx out.safetensors")
    printed("convert out.safetensors turned.safetensors --set batch_first=true")
    assert_close(rc.load("turned.safetensors")(X), lstm(X, batch_first=True))


@pytest.mark.parametrize(
    ("layer", "target", "attributes"),
    [
        (lambda: rc.LSTM(8, 4), "tensorflow", {"forget_bias": 1.0}),
        (
            lambda: rc.RNN(8, 4, activation="relu", batch_first=True),
            "torch",
            {"nonlinearity": "relu", "batch_first": True},
        ),
        (
            lambda: rc.GRU(8, 4, reset_after=False, activation="identity", go_backwards=True),
            "keras",
            {"reset_after": False, "activation": "linear", "go_backwards": True},
        ),
        (
            lambda: rc.GRU(8, 4, activation="relu", gate_clip=2.0, reverse=True),
            "onnx",
            {
                "linear_before_reset": 1,
                "activations": ["Sigmoid", "Relu"],
                "clip": 2.0,
                "direction": "reverse",
            },
        ),
    ],
)
def test_convert_says_what_the_target_must_be_told(layer, target, attributes):
    (layer := layer()).save("in.safetensors")
    line = f"convert in.safetensors out.npz --to {target}"
    assert report(line)["attributes"] == attributes
    assert all(f"{name}={value!r}" in printed(line) for name, value in attributes.items())
    own = {"reset_after": layer.options["reset_after"]} if isinstance(layer, rc.GRU) else {}
    assert_close(arrays("out.npz"), dict(rc.convert(layer.params, "recurra", target, **own)))


@pytest.mark.parametrize(("time_major", "shape"), [(False, [1, 100]), (True, [100, 1])])
def test_bench_finds_the_time_axis_and_makes_valid_integers(time_major, shape, monkeypatch):
    save_tagger("tagger.onnx", time_major=time_major)
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    before = set(Path().iterdir())
    found = report("bench tagger.onnx --seconds 0.01")
    made = [(each["shape"], each["values"]) for each in found["inputs"]]
    assert made == [(shape, "all 1"), ([1], "all 100")]
    assert (found["steps"], found["batch"]) == (100, 1)
    assert found["largest_difference"] < 1e-5
    assert 0 < found["recurrent_share"] <= 1
    assert set(Path().iterdir()) == before


def test_bench_fits_other_inputs_to_the_sizes_that_are_given():
    save_tagger("tagger.onnx")
    for sizes in ("--shape ids=4,9", "--dim s0=4 --dim s1=9"):
        _, lengths = report(f"bench tagger.onnx --seconds 0.01 {sizes}")["inputs"]
        assert (lengths["shape"], lengths["values"]) == ([4], "all 9")


def test_bench_gives_a_layer_the_inputs_of_the_file():
    np.savez("inputs.npz", x=X, lengths=[5, 4, 1])
    found = report("bench lstm.safetensors --inputs inputs.npz --seconds 0.01")
    assert [each["name"] for each in found["inputs"]] == ["x", "lengths"]
    assert found["layer"].startswith("LSTM(8, 16")


def test_bench_says_when_the_kernels_are_not_used(monkeypatch):
    for uses in (False, True):
        monkeypatch.setattr(rc.onnx.InferenceSession, "uses_kernels", lambda *_, uses=uses: uses)
        assert ("too small to gain" in printed("bench model.onnx --seconds 0.01")) is not uses


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_run_in_a_lower_precision(precision, lstm):
    def cell(p, x, h):
        h = rc.tanh(x @ p["weight_ih_l0"][:16].T + h @ p["weight_hh_l0"][:16])
        return h, h

    own = rc.Layer(cell, lstm.params, np.zeros(16, np.float32))
    own.save("own.safetensors")
    for file, layer in {
        "lstm.safetensors": lstm,
        "model.onnx": lstm,
        "own.safetensors": own,
    }.items():
        printed(f"run {file} x.npy -o out.npz --precision {precision}")
        assert_close(y := arrays("out.npz")["y"], layer.freeze(precision)(X)[0])
        assert np.abs(y - layer(X)[0]).max() > 5e-5


def test_run_names_the_nodes_that_kept_their_precision():
    shutil.copy(Path(__file__).parent / "models" / "keras3_mixed.onnx", "mixed.onnx")
    np.save("x.npy", X[..., :3])
    assert "did not run in int8" in printed("run mixed.onnx x.npy -o out.npz --precision int8")
    assert report("run mixed.onnx x.npy -o out.npz")["notes"] == []


@pytest.mark.parametrize("file", ["model.onnx", "lstm.safetensors"])
def test_bench_tells_rounding_from_disagreement(file, lstm):
    line = f"bench {file} --inputs x.npy --seconds 0.01"
    found = report(f"{line} --precision int8")
    (y, state), (exact_y, exact_state) = lstm.freeze("int8")(X), lstm(X)
    pairs = list(zip([y, *state], [exact_y, *exact_state], strict=True))
    assert (found["precision"], found["uses_kernels"]) == ("int8", True)
    assert found["largest_difference"] < 1e-5
    assert found["float32"]["largest_difference"] == pytest.approx(
        max(np.abs(ours - exact).max() for ours, exact in pairs), rel=0.01
    )
    assert found["float32"]["relative_difference"] == pytest.approx(
        max(np.linalg.norm(ours - exact) / np.linalg.norm(exact) for ours, exact in pairs), rel=0.01
    )
    assert "int8 from float32" in printed(f"{line} --precision int8")
    assert report(line)["float32"] is report(f"{line} --precision float32")["float32"] is None


def test_the_relative_difference_of_odd_outputs():
    def difference(ours, theirs):
        return measuring.relative_difference({"y": np.array(ours)}, {"y": np.array(theirs)})

    assert difference([np.nan, 3.0, 5.0], [np.nan, 3.0, 4.0]) == 0.2
    assert difference([0.0], [0.0]) == difference([], []) == difference(["a"], ["b"]) == 0
    assert difference([np.nan], [1.0]) == difference([1.0], [0.0]) == np.inf


def test_a_nan_on_one_side_is_a_difference_and_stays_out_of_json(capsys):
    def difference(ours, theirs):
        return measuring.largest_difference({"y": np.array(ours)}, {"y": np.array(theirs)})

    assert difference([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.5]) == 0.5
    assert difference([np.nan, 1.0], [0.0, 1.0]) == difference([1.0], [1.0, 1.0]) == np.inf
    output.show({"values": [np.nan, np.inf, 1.0]}, True, print)
    assert json.loads(capsys.readouterr().out) == {"values": [None, None, 1.0]}
