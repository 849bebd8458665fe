"""Layers out of other people's npz archives, PyTorch checkpoints and safetensors files."""

import argparse
import json
import os
import pickle
import shutil
import zipfile
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_close, normal, require
from test_real_work import WHEEL
from torch.nn.utils import parametrizations, prune

import recurra as rc
from recurra.ops import paddle

X = normal(np.random.default_rng(0), (6, 2, 3), np.float32)
WRITERS = {
    "model.npz": lambda weights, path: np.savez(path, **weights),
    "compressed.npz": lambda weights, path: np.savez_compressed(path, **weights),
    "model.pt": torch.save,
    "legacy.pt": lambda x, path: torch.save(x, path, _use_new_zipfile_serialization=False),
    "model.safetensors": safetensors.torch.save_file,
}
RECORDED = Path(__file__).parent / "recorded"
CHECKPOINTS = ["model.pt", "legacy.pt"]

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def _without_compiling():
    with rc.backend("interpreter"):
        yield


@pytest.fixture
def saved(tmp_path):
    def save(weights, name="model.npz"):
        WRITERS[name](weights, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def gru():
    torch.manual_seed(0)
    return torch.nn.GRU(3, 5)


def assert_runs_like(layer, module):
    assert_close(layer(X), module(torch.tensor(X)))


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


@pytest.mark.parametrize("file", WRITERS)
def test_a_layer_is_found_in_a_larger_model(saved, file):
    lstm = torch.nn.LSTM(3, 5, 2, bidirectional=True, proj_size=4)
    model = torch.nn.ModuleDict({"lstm": lstm, "head": torch.nn.Linear(8, 2)})
    layer = rc.load(saved(model.state_dict(prefix="module._orig_mod."), file), "lstm")
    assert_runs_like(layer, lstm)
    assert sorted(layer.left_behind) == [f"module._orig_mod.head.{x}" for x in ("bias", "weight")]


@pytest.mark.parametrize(
    ("file", "dtype"),
    [
        ("model.npz", torch.float16),
        *((file, torch.float16) for file in ("model.pt", "model.safetensors")),
        *((file, torch.bfloat16) for file in (*CHECKPOINTS, "model.safetensors")),
    ],
)
def test_half_precision_is_widened(saved, gru, file, dtype):
    layer = rc.load(saved(gru.to(dtype).state_dict(), file))
    assert layer.dtype == np.float32
    assert_runs_like(layer, gru.float())


@pytest.mark.parametrize("file", WRITERS)
def test_a_layer_outlives_its_file(saved, gru, file):
    layer = rc.load(path := saved(gru.state_dict(), file))
    path.write_bytes(bytes(path.stat().st_size))
    assert_runs_like(layer, gru)


def test_several_layers_are_listed_and_chosen_by_name(saved, gru):
    cell = torch.nn.LSTMCell(3, 4)
    path = saved(gru.state_dict(prefix="net.encoder.") | cell.state_dict(prefix="net.decoder."))
    with pytest.raises(rc.ChoiceError, match=r"Pass name='net.decoder' or name='net.encoder'"):
        rc.load(path)
    with pytest.raises(rc.ChoiceError, match="no layer named 'coder'"):
        rc.load(path, "coder")
    assert_runs_like(rc.load(path, "encoder"), gru)
    assert_close(rc.load(path, "decoder")(X[:1])[0][0], cell(torch.tensor(X[0]))[0])


def test_an_rnn_asks_for_its_activation(saved):
    rnn = torch.nn.RNN(3, 5, nonlinearity="relu", batch_first=True, bias=False)
    path = saved(rnn.state_dict())
    with pytest.raises(rc.ChoiceError, match="Pass activation='tanh' or activation='relu'"):
        rc.load(path)
    assert_runs_like(rc.load(path, activation="relu", batch_first=True), rnn)


def test_keras_variables_are_not_taken_for_tensorflow_1s(saved, gru):
    weights = rc.convert(gru.state_dict(), "torch", "keras")
    path = saved({f"gru/gru_cell/{name}:0": each for name, each in weights.items()})
    with pytest.raises(rc.ChoiceError, match="Pass gate_activation='sigmoid' or"):
        rc.load(path)
    assert_runs_like(rc.load(path, gate_activation="sigmoid", batch_first=False), gru)


def test_peepholes_beside_torchs_names_are_not_dropped(saved):
    lstm = rc.LSTM(3, 5, peepholes=True, seed=0)
    assert_close(rc.load(saved(lstm.params))(X), lstm(X))


def test_paddle_nn_repeats_its_weights_under_its_cells(saved):
    lstm = torch.nn.LSTM(3, 5, 2, bidirectional=True)
    weights = lstm.state_dict(prefix="rnn.")
    for name, each in lstm.state_dict().items():
        side = "bw" if name.endswith("_reverse") else "fw"
        array, _, depth = name.removesuffix("_reverse").rpartition("_l")
        weights[f"rnn.{depth}.cell_{side}.{array}"] = each
    assert_runs_like(rc.load(saved(weights)), lstm)


def test_bidirectional_tensorflow_cells_make_one_layer(saved):
    case = json.loads((RECORDED / "tensorflow_bidirectional_lstm.json").read_text())
    arrays = {name: np.array(each) for name, each in case["inputs"].items()}
    layer = rc.load(saved(arrays), forget_bias=1.0, batch_first=False)
    state = [np.stack([arrays[f"initial_state_{side}/{x}"] for side in ("fw", "bw")]) for x in "hc"]
    found, _ = layer(arrays["inputs"], tuple(state), lengths=arrays["sequence_length"])
    assert_close(found, np.concatenate([case["outputs"][f"output_{x}"] for x in ("fw", "bw")], 2))


def test_paddles_update_gate_is_flipped_only_if_that_is_exact(saved):
    random = np.random.default_rng(0)
    shapes = {"input_weight": (3, 15), "weight": (5, 15), "bias": (1, 15)}
    weights = {name: normal(random, shape, np.float32, 0.3) for name, shape in shapes.items()}
    path, rows = saved(weights), X[:, 0] @ weights.pop("input_weight")
    for options in ({"origin_mode": False}, {"origin_mode": True, "gate_activation": "tanh"}):
        wanted = paddle.gru(rows, [[0, 6]], **weights, **options).hidden
        assert_close(rc.load(path, **options)(X)[0][:, 0], wanted)
    with pytest.raises(rc.ConversionError, match="only a sigmoid allows"):
        rc.load(path, origin_mode=False, gate_activation="tanh")


def tensorflow_checkpoint(shapes):
    """With the other names that a Saver writes after training with Adam."""
    shapes = shapes | {"dense/kernel": (5, 2), "dense/bias": (2,)}
    slots = {x + slot: shapes[x] for x in shapes for slot in ("", "/Adam", "/Adam_1")}
    random, others = np.random.default_rng(0), {"beta1_power": (), "beta2_power": ()}
    return {x: normal(random, shape) for x, shape in (slots | others).items()} | {"global_step": 2}


def tensorflow_gru(scope, width, units=5):
    return {
        f"{scope}/gru_cell/{part}/{array}": shape
        for part, columns in {"gates": 2 * units, "candidate": units}.items()
        for array, shape in {"kernel": (width + units, columns), "bias": (columns,)}.items()
    }


def test_a_tensorflow_stack_leaves_its_optimiser_behind(saved):
    shapes = {}
    for depth, width in enumerate([3, 5]):
        scope = f"rnn/multi_rnn_cell/cell_{depth}/lstm_cell"
        shapes |= {f"{scope}/kernel": (width + 5, 20), f"{scope}/bias": (20,)}
    path = saved(weights := tensorflow_checkpoint(shapes))
    with pytest.raises(rc.ChoiceError, match=r"Pass forget_bias=1.0 or forget_bias=0.0"):
        rc.load(path)
    layer = rc.load(path, forget_bias=1.0)
    assert repr(layer) == "LSTM(3, 5, num_layers=2, batch_first=True, dtype=float64)"
    assert set(layer.left_behind) == weights.keys() - shapes.keys()


def test_tensorflow_stacks_in_two_directions_stay_apart(saved):
    shapes = {}
    for side in ("fw", "bw"):
        for depth, width in enumerate([3, 5]):
            shapes |= tensorflow_gru(f"bidirectional_rnn/{side}/multi_rnn_cell/cell_{depth}", width)
    path = saved(tensorflow_checkpoint(shapes))
    for side in ("fw", "bw"):
        options = rc.load(path, f"{side}/multi_rnn_cell/gru_cell").options
        assert (options["num_layers"], options["reverse"]) == (2, side == "bw")


def test_tensorflow_cells_of_different_widths_stay_apart(saved):
    scope = "rnn/multi_rnn_cell/cell_"
    shapes = tensorflow_gru(f"{scope}0", 3) | tensorflow_gru(f"{scope}1", 5, 4)
    with pytest.raises(rc.ChoiceError) as caught:
        rc.load(saved(tensorflow_checkpoint(shapes)))
    assert caught.value.choices == [f"{scope}0/gru_cell", f"{scope}1/gru_cell"]


def test_a_recorded_tensorflow_stack_gives_its_outputs(saved):
    case = json.loads((RECORDED / "tensorflow_multi_mixed.json").read_text())
    arrays = {name: np.array(each) for name, each in case["inputs"].items()}
    path, x = saved(arrays), arrays["inputs"]
    states = {name[14:]: each[None] for name, each in arrays.items() if "initial_state" in name}
    for name, options, state in [
        ("basic_lstm_cell", {"forget_bias": 0.5}, (states["0/h"], states["0/c"])),
        ("gru_cell", {}, states["1"]),
        ("basic_rnn_cell", {"activation": "tanh"}, states["2"]),
    ]:
        layer = rc.load(path, name, batch_first=False, **options)
        x, _ = layer(x, state, lengths=arrays["sequence_length"])
    assert_close(x, np.array(case["outputs"]["outputs"]))


def extracted(wheel, member, folder):
    with zipfile.ZipFile(require(WHEEL.with_name(wheel))) as archive:
        return archive.extract(member, folder)


def test_g2ps_abbreviated_names_ask_for_their_dialect(tmp_path):
    path = extracted("g2p_en-2.1.0-py3-none-any.whl", "g2p_en/checkpoint20.npz", tmp_path)
    with pytest.raises(rc.ChoiceError, match="Pass name='dec' or name='enc'"):
        rc.load(path)
    with pytest.raises(rc.ChoiceError, match="Pass dialect='torch'"):
        rc.load(path, "enc")
    layer = rc.load(path, "enc", dialect="torch")
    assert repr(layer) == "GRU(256, 256, dtype=float32)"
    with np.load(path) as arrays:
        np.testing.assert_array_equal(layer.params["bias_hh_l0"], arrays["enc_b_hh"])


def test_sileros_cell_loads_and_its_torchscript_does_not(tmp_path):
    wheel = "silero_vad-6.3-py3-none-any.whl"
    layer = rc.load(extracted(wheel, "silero_vad/data/silero_vad_16k.safetensors", tmp_path))
    assert repr(layer) == "LSTM(128, 128, dtype=float32)"
    assert "conv1.weight" in layer.left_behind
    with pytest.raises(rc.FileError, match=r"TorchScript archive.*state_dict\(\)"):
        rc.load(extracted(wheel, "silero_vad/data/silero_vad.jit", tmp_path))


def test_npz_in_any_byte_and_memory_order(saved, gru):
    weights = {k: np.asfortranarray(v.numpy(), ">f4") for k, v in gru.state_dict().items()}
    assert_runs_like(rc.load(saved(weights)), gru)


def test_npz_reads_only_the_layers_arrays(saved, gru):
    path = saved(gru.state_dict() | {"embedding": np.ones(10_000)})
    rezip(path, lambda name, data: data[:200] if name == "embedding.npy" else data)
    assert_runs_like(rc.load(path), gru)
    rezip(path, lambda name, data: data[:200])
    with pytest.raises(rc.FileError, match=r"at weight_ih_l0: its shape \(15, 3\) takes 180 bytes"):
        rc.load(path)


def test_npz_whose_directory_hides_the_biases(saved, gru):
    data = bytearray((path := saved(gru.state_dict())).read_bytes())
    data[data.rindex(b"weight_hh_l0") - 14] = 0xFF  # The length of that entry's comment.
    path.write_bytes(data)
    with pytest.raises(rc.FileError, match="damaged, at weight_hh_l0: its entry"):
        rc.load(path)


def test_npz_of_a_dict_says_how_to_save_it(saved, gru):
    with pytest.raises(rc.FileError, match=r"state in model.npz is a pickled.*\*\*weights"):
        rc.load(saved({"state": {k: v.numpy() for k, v in gru.state_dict().items()}}))


@dataclass
class Config:
    width: int = 5


class Settings(dict):
    pass


@pytest.mark.parametrize("file", CHECKPOINTS)
def test_a_training_checkpoint(saved, gru, file):
    optimiser = torch.optim.Adam(gru.parameters())
    gru(torch.tensor(X))[0].sum().backward()
    optimiser.step()
    checkpoint = {
        "models": [{"net": dict(gru.named_parameters())}],
        "optimiser": optimiser.state_dict(),
        "arguments": argparse.Namespace(rate=0.1, folder=Path("runs"), kinds=(int, str, range(2))),
        "best": np.float64(0.5),
        "random": np.random.RandomState(0).get_state(),
        "config": [Config(), Settings(depth=1), Settings(), Settings(depth=1, width=2)],
        "history": [defaultdict(list, loss=[1.0]), deque([1, 2]), {1, 2}, b"bytes"],
        # The old format has the source of a module's class, which PyTorch's loader refuses.
        "criterion": torch.nn.MSELoss() if file == "model.pt" else None,
    }
    checkpoint["itself"] = checkpoint
    allowed = set(torch.serialization.get_safe_globals())
    layer = rc.load(saved(checkpoint, file), "models.0.net")
    assert_runs_like(layer, gru)
    assert "optimiser.state.0.exp_avg" in layer.left_behind
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("file", CHECKPOINTS)
def test_a_checkpoint_from_a_gpu(saved, gru, file, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    path = saved(gru.state_dict(), file)
    assert b"cuda:7" in path.read_bytes()
    assert_runs_like(rc.load(path), gru)


def test_a_checkpoint_that_was_compressed_afterwards(saved, gru):
    rezip(path := saved(gru.state_dict(), "model.pt"), compression=zipfile.ZIP_DEFLATED)
    assert_runs_like(rc.load(path), gru)


def test_a_checkpoint_without_checksums(saved, gru, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    assert_runs_like(rc.load(saved(gru.state_dict(), "model.pt")), gru)


class Call:
    """Unpickling it calls a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("file", [*CHECKPOINTS, "model.npz"])
def test_a_files_code_does_not_run(saved, gru, file, tmp_path):
    call = Call(shutil.copyfile, __file__, mark := tmp_path / "mark")
    assert_runs_like(rc.load(saved(gru.state_dict() | {"extra": call}, file)), gru)
    assert not mark.exists()
    pickle.loads(pickle.dumps(call))
    assert mark.exists()


@pytest.mark.parametrize("file", CHECKPOINTS)
@pytest.mark.parametrize(("function", "cause"), [(os.mkdir, "mkdir"), (Path.touch, "a method")])
def test_calls_that_have_no_stand_in_are_refused(saved, gru, file, function, cause, tmp_path):
    path = saved(gru.state_dict() | {"extra": Call(function, tmp_path / "mark")}, file)
    with pytest.raises(rc.FileError, match=f"without running its code: .*{cause}"):
        rc.load(path)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("file", CHECKPOINTS)
def test_a_whole_module_says_what_to_save(saved, gru, file):
    for checkpoint in (gru, {"model": torch.nn.Sequential(gru), "epoch": 3}):
        with pytest.raises(rc.FileError, match=r"whole pickled model.*state_dict\(\)"):
            rc.load(saved(checkpoint, file))


def test_other_pickles_are_named(gru, tmp_path):
    (path := tmp_path / "model.pdparams").write_bytes(pickle.dumps({"weight_ih_l0": X}))
    with pytest.raises(rc.FileError, match="a pickle, but not PyTorch's"):
        rc.load(path)
    torch.save(gru.state_dict(), path, pickle_protocol=4)
    with pytest.raises(rc.FileError, match="pickle_protocol above 3"):
        rc.load(path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "ends",
    [("weight_hh_l0",), ("bias_ih_l0", "bias_hh_l0", "bias_ih_l1", "bias_hh_l1"), ("l1",), ("",)],
    ids=["one", "the biases", "the last layer", "all"],
)
@pytest.mark.parametrize(
    "change",
    [
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        torch.nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
    ids=["pruned", "old weight norm", "weight norm", "spectral norm"],
)
def test_weights_that_are_computed_are_refused(saved, gru, change, ends):
    module = torch.nn.GRU(3, 5, 2)
    for name in [name for name in module.state_dict() if name.endswith(ends)]:
        change(module, name)
    path = saved(module.state_dict(prefix="changed.") | gru.state_dict(prefix="plain."), "model.pt")
    with pytest.raises(rc.ConversionError, match=r"computes weights from changed\..*Remove that"):
        rc.load(path, "changed")
    assert_runs_like(rc.load(path, "plain"), gru)


@pytest.mark.parametrize("raw", ["rnn.weight_hh_l0_raw", "rnn.module.weight_hh_l0_raw"])
def test_dropped_weights_do_not_pass_for_the_true_ones(saved, gru, raw):
    weights = gru.state_dict(prefix="rnn.module.") | {raw: torch.ones(15, 5)}
    with pytest.raises(rc.ConversionError, match=f"computes weights from {raw}"):
        rc.load(saved(weights, "model.pt"))


@pytest.mark.parametrize("file", WRITERS)
def test_a_truncated_file(saved, gru, file):
    whole = (path := saved(gru.state_dict(), file)).read_bytes()
    for length in [*range(12, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(rc.FileError, match=f"{file} is truncated or damaged"):
            rc.load(path)


@pytest.mark.parametrize("file", ["model.npz", "model.pt"])
def test_a_changed_weight_fails_its_checksum(saved, gru, file):
    path, old = saved(gru.state_dict(), file), gru.state_dict()["bias_hh_l0"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(old, bytes(len(old))))
    with pytest.raises(rc.FileError, match=r"damaged.*(CRC|checksum)"):
        rc.load(path)


@pytest.mark.parametrize("file", ["model.npz", "compressed.npz", "model.pt"])
def test_damage_to_any_member_is_reported_or_harmless(saved, gru, file):
    whole = (path := saved(gru.state_dict(), file)).read_bytes()
    for place in range(0, len(whole), 17):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            params = rc.load(path).params
        except rc.RecurraError:
            continue
        assert_close(params, dict(gru.state_dict()))


@pytest.mark.parametrize(
    ("file", "wrong", "message"),
    [
        ("model.npz", "x.pt", "like a PyTorch checkpoint, but it is an npz archive"),
        ("legacy.pt", "x.safetensors", "like a safetensors file, but it is a PyTorch checkpoint"),
        ("model.safetensors", "x.npz", "Rename it to end in .safetensors"),
    ],
)
def test_a_mislabelled_file(saved, gru, file, wrong, message):
    path = saved(gru.state_dict(), file)
    with pytest.raises(rc.FileError, match=message):
        rc.load(path.rename(path.with_name(wrong)))


@pytest.mark.parametrize("file", ["model.pt", "model.safetensors"])
def test_an_inconsistent_file(saved, gru, file):
    weights = gru.state_dict(prefix="rnn.")
    for tensor, message in [
        (torch.ones(15, 4).T.contiguous(), r"rnn.weight_ih_l0 has shape \(4, 15\)"),
        (torch.ones(15, 3, dtype=torch.int8), "rnn.weight_ih_l0 .*quantised"),
        (torch.ones(15, 3).to(torch.float8_e4m3fn), "rnn.weight_ih_l0 is quantised"),
    ]:
        with pytest.raises(rc.RecurraError, match=message):
            rc.load(saved(weights | {"rnn.weight_ih_l0": tensor}, file))
    del weights["rnn.weight_hh_l0"]
    with pytest.raises(rc.RecurraError, match=r"weight_hh_l0 is missing beside rnn\."):
        rc.load(saved(weights, file))
    with pytest.raises(rc.FileError, match=r"no recurrent layer. Its tensors are: .*weight"):
        rc.load(saved(torch.nn.Linear(2, 3).state_dict(), file))


def test_a_checkpoint_of_the_meta_device(saved, gru):
    with pytest.raises(rc.FileError, match="meta device"):
        rc.load(saved(gru.to("meta").state_dict(), "model.pt"))


@pytest.mark.parametrize("prefix", ["", "encoder.cell."])
def test_a_cell_with_more_parts_is_not_taken_for_a_standard_one(prefix, tmp_path):
    cell = torch.nn.LSTMCell(3, 5)
    cell.norm = torch.nn.LayerNorm(20)
    torch.save(cell.state_dict(prefix=prefix), path := tmp_path / "cell.pt")
    with pytest.raises(rc.ChoiceError, match=r"norm\.weight is no part of a standard cell"):
        rc.load(path)
    assert len(rc.load(path, dialect="torch").left_behind) == 2


def test_one_shard_is_refused(tmp_path):
    rc.GRU(3, 4).save(path := tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(rc.FileError, match="one shard of 2"):
        rc.load(path)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_checkpoint_says_so(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.LSTM(3, 4)))
    torch.save(model.state_dict(), path := tmp_path / "small.pt")
    with pytest.raises(rc.FileError, match="only quantised layers"):
        rc.load(path)
