"""Files that Keras wrote, against what Keras computes."""

import json
import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support import assert_close, normal

import recurra as rc
from recurra.errors import ArgumentError, ChoiceError, ConversionError, FileError
from recurra.files import reading

os.environ["KERAS_BACKEND"] = "torch"
import keras
from keras import layers

# Both are about Keras's own code. The second says that a mask is not handed on to a next layer.
pytestmark = pytest.mark.filterwarnings(
    "ignore:__array__ implementation:DeprecationWarning", "ignore:.*with a mask attached to it"
)

MODELS = Path(__file__).parent / "models"
ALL = {"return_sequences": True, "return_state": True}
INPUTS = normal(np.random.default_rng(0), (4, 6, 3), np.float32)
# Holes, left padding, right padding, and nothing masked.
MASK = np.array([[1, 0, 1, 0, 0, 1], [0, 0, 1, 1, 0, 1], [1, 1, 1, 0, 0, 0], [1] * 6], bool)
LENGTHS = np.array([4, 1, 6, 3])
TOLERANCE = 1e-5


class Shifted(layers.LSTM):
    def call(self, sequences, initial_state=None):
        return super().call(sequences + 1, initial_state)


class ShiftedCell(layers.GRUCell):
    def call(self, inputs, states, training=False):
        return super().call(inputs + 1, states, training)


def cube(x):
    return x * x * x


def randomised(model):
    random = np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.5, each.shape) for each in model.weights])
    return model


def side_by_side(*members, shape=(None, 3)):
    inputs = keras.Input(shape)
    return randomised(keras.Model(inputs, keras.tree.flatten([each(inputs) for each in members])))


def saved(model, path):
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


def listed(path):
    with reading.opened(path) as contents:
        return sorted(each.name for each in contents.layers)


def random_state(ours):
    random = np.random.default_rng(2)
    zeros = ours.initial_state(len(INPUTS))
    return keras.tree.map_structure(lambda x: normal(random, x.shape, np.float32, 0.5), zeros)


def through(theirs, inputs, state, mask=None):
    """Keras's results, with the state arranged as ours is."""
    parts = [torch.as_tensor(each) for each in keras.tree.flatten(state)]
    initial = [part[index] for index in range(len(parts[0])) for part in parts]
    mask = None if mask is None else torch.as_tensor(mask)
    outputs, *final = theirs(torch.as_tensor(inputs), initial_state=initial, mask=mask)
    final = keras.tree.flatten(final)
    stacked = tuple(torch.stack(final[index :: len(parts)]) for index in range(len(parts)))
    return outputs, stacked if len(parts) == 2 else stacked[0]


def check(ours, theirs, mask=MASK):
    state = random_state(ours)
    expected = through(theirs, INPUTS, state, mask)
    assert_close(ours(INPUTS, state, mask=mask), expected, TOLERANCE)


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """One model with many layers, in each format."""
    both, stack = layers.Bidirectional, layers.RNN
    members = {
        "rnn": layers.SimpleRNN(5, activation="relu", use_bias=False, **ALL),
        "gru": layers.GRU(5, **ALL),
        "before": layers.GRU(5, reset_after=False, recurrent_activation="hard_sigmoid", **ALL),
        "unbiased": layers.GRU(5, reset_after=False, use_bias=False, **ALL),
        "lstm": layers.LSTM(5, **ALL),
        "backwards": layers.LSTM(5, go_backwards=True, **ALL),
        "zeros": layers.GRU(5, go_backwards=True, zero_output_for_mask=True, **ALL),
        "cell": stack(layers.LSTMCell(5, activation=layers.LeakyReLU(0.1)), **ALL),
        "stack": stack([layers.GRUCell(5, trainable=False), layers.GRUCell(5)], **ALL),
        "both": both(layers.LSTM(5, **ALL)),
        "own": both(layers.GRU(5, **ALL), backward_layer=layers.GRU(5, go_backwards=True, **ALL)),
        "summed": both(layers.GRU(5, **ALL), merge_mode="sum"),
        "cubic": layers.SimpleRNN(5, activation=cube, **ALL),
        "unlike": both(layers.GRU(2), backward_layer=layers.GRU(2, "relu", go_backwards=True)),
        "turned": both(layers.GRU(2, go_backwards=True), backward_layer=layers.GRU(2)),
        "narrowing": stack([layers.GRUCell(4), layers.GRUCell(2)]),
        "two_stacks": both(stack([layers.GRUCell(2), layers.GRUCell(2)])),
        "subclass": Shifted(2),
        "custom_cell": stack(ShiftedCell(2)),
    }
    for name, layer in members.items():
        layer.name = name
    model, folder = side_by_side(*members.values()), tmp_path_factory.mktemp("zoo")
    return members, {x: saved(model, folder / f"zoo.{x}") for x in ("keras", "h5", "weights.h5")}


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize(
    "name",
    [
        "rnn",
        "gru",
        "before",
        "unbiased",
        "lstm",
        "backwards",
        "zeros",
        "cell",
        "stack",
        "both",
        "own",
    ],
)
def test_a_layer_computes_what_keras_does(zoo, suffix, name):
    members, paths = zoo
    with rc.backend("interpreter"):
        ours = rc.load(paths[suffix], name)
        check(ours, members[name])
        check(ours, members[name], mask=None)


@pytest.mark.parametrize("suffix", ["keras", "h5", "weights.h5"])
def test_every_recurrent_layer_is_listed_once(zoo, suffix):
    members, paths = zoo
    assert listed(paths[suffix]) == sorted(members)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("summed", "merge_mode='sum'.*Pass merge_mode='concat'"),
        ("cubic", "applies .*cube"),
        ("unlike", "directions of unlike differ in activation"),
        ("turned", "go_backwards inside Bidirectional"),
        ("narrowing", r"differ in hidden_size \(4 and 2\)"),
        ("two_stacks", "stacks each direction apart"),
        ("subclass", "uses Shifted, which is not one of Keras's"),
        ("custom_cell", "uses ShiftedCell, which is not one of Keras's"),
    ],
)
def test_a_layer_with_no_equal_is_refused(zoo, suffix, name, reason):
    with pytest.raises(ConversionError, match=reason):
        rc.load(zoo[1][suffix], name)


def test_keywords_replace_what_the_file_says(zoo):
    members, paths = zoo
    path = paths["keras"]
    with rc.backend("interpreter"):
        ours = rc.load(path, "summed", merge_mode="concat", batch_first=False)
        outputs = ours(INPUTS.swapaxes(0, 1))[0].swapaxes(0, 1)
        assert_close(outputs[..., :5] + outputs[..., 5:], members["summed"](INPUTS)[0], TOLERANCE)
        outputs, _ = rc.load(path, "cubic", activation=cube)(INPUTS[:, :2])
        assert_close(outputs, members["cubic"](INPUTS[:, :2])[0], TOLERANCE)
    for name, keywords, message in [
        ("summed", {"merge_mode": "sum"}, "only 'concat'"),
        ("gru", {"merge_mode": "concat"}, "not bidirectional"),
        ("gru", {"cell": "lstm"}, "says that it is 'gru'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            rc.load(path, name, **keywords)


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("rnn", {"activation": "relu"}),
        ("gru", {"gate_activation": "sigmoid"}),
        ("before", {"gate_activation": "hard_sigmoid"}),
        ("unbiased", {"reset_after": False, "gate_activation": "sigmoid"}),
        ("stack", {"gate_activation": "sigmoid"}),
        ("both", {"gate_activation": "sigmoid"}),
    ],
)
def test_weights_alone_ask_for_what_they_do_not_say(zoo, name, answers):
    members, paths = zoo
    given = {}
    for keyword, answer in answers.items():
        with pytest.raises(ChoiceError) as caught:
            rc.load(paths["weights.h5"], name, **given)
        assert caught.value.keyword == keyword
        given[keyword] = answer
    with rc.backend("interpreter"):
        check(rc.load(paths["weights.h5"], name, **given), members[name])


@pytest.mark.parametrize(
    ("name", "error", "reason"),
    [
        ("subclass", ConversionError, "not one of Keras's standard classes"),
        ("custom_cell", ChoiceError, "whether custom_cell has one of Keras's standard cells"),
        ("narrowing", ConversionError, "different kinds or sizes"),
        ("two_stacks", ConversionError, "stacks each direction apart"),
    ],
)
def test_weights_alone_are_refused_too(zoo, name, error, reason):
    with pytest.raises(error, match=reason):
        rc.load(zoo[1]["weights.h5"], name, gate_activation="sigmoid")


@pytest.mark.parametrize("name", ["lstm", "backwards", "zeros", "both"])
def test_masks_lengths_and_ragged_batches_frozen_or_not(zoo, name):
    theirs, ours = zoo[0][name], rc.load(zoo[1]["keras"], name)
    state, present = random_state(ours), np.arange(6) < LENGTHS[:, None]
    outputs, final = through(theirs, INPUTS, state, present)
    # With go_backwards, Keras's outputs for the padding come first.
    kept = present[:, ::-1].copy() if ours.options["go_backwards"] else present
    ragged = rc.Ragged.from_list([x[:length] for x, length in zip(INPUTS, LENGTHS, strict=True)])
    for layer in (ours, ours.freeze()):
        check(layer, theirs)
        assert_close(layer(INPUTS, state, lengths=LENGTHS), (outputs, final), TOLERANCE)
        assert_close(layer(ragged, state), (outputs[kept], final), TOLERANCE)


@pytest.mark.parametrize("name", ["lstm", "backwards"])
@pytest.mark.parametrize("options", [{}, {"mask": MASK}, {"lengths": LENGTHS}])
def test_gradients_are_those_through_keras(zoo, name, options):
    theirs, ours = zoo[0][name], rc.load(zoo[1]["keras"], name)
    mask = np.arange(6) < LENGTHS[:, None] if "lengths" in options else options.get("mask")
    state, random = random_state(ours), np.random.default_rng(3)
    (outputs, final), pullback = ours.vjp(INPUTS, state, **options)
    cotangents = [normal(random, each.shape, np.float32) for each in (outputs, *final)]
    found = pullback(cotangents[0], tuple(cotangents[1:]))

    leaves = [torch.tensor(each, requires_grad=True) for each in (INPUTS, *state)]
    expected, (h, c) = through(theirs, leaves[0], tuple(leaves[1:]), mask)
    leaves.append(theirs.cell.recurrent_kernel.value)
    wanted = torch.autograd.grad((expected, h, c), leaves, list(map(torch.tensor, cotangents)))
    assert_close(outputs, expected, TOLERANCE)
    assert_close((found.inputs, *found.state, found.params["weight_hh_l0"].T), wanted, TOLERANCE)


@pytest.mark.parametrize("name", ["lstm", "stack"])
def test_stepping_with_a_mask_repeats_outputs(zoo, name):
    frozen = rc.load(zoo[1]["keras"], name).freeze()
    state, outputs = frozen.initial_state(len(INPUTS)), []
    expected = through(zoo[0][name], INPUTS, state, MASK)
    for frame, mask in zip(INPUTS.swapaxes(0, 1), MASK.T, strict=True):
        output, state = frozen.step(frame, state, mask)
        outputs.append(output)
    assert_close((np.stack(outputs, 1), state), expected, TOLERANCE)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_nested_wrapped_and_shared_layers(tmp_path, suffix):
    def gru(name, **options):
        return layers.GRU(3, name=name, return_sequences=True, **options)

    def chain(name, *members):
        return keras.Sequential([keras.Input((6, 3)), *members], name=name)

    shared, wrapped = gru("shared"), gru("wrapped")
    members = {
        "shared": shared,
        "first/frozen": gru("frozen", trainable=False),
        "first/deep/twin": gru("twin"),
        "second/twin": gru("twin"),
    }
    first = chain("first", members["first/frozen"], chain("deep", members["first/deep/twin"]))
    second = chain("second", members["second/twin"], shared, layers.Dense(2))
    spread = layers.TimeDistributed(wrapped, name="spread")
    model = chain(
        "all",
        *(shared, first, layers.Lambda(cube), second),
        *(layers.Dense(3), layers.Reshape((2, 3, 3)), spread),
    )
    members["spread"] = wrapped
    path = saved(randomised(model), tmp_path / f"nested.{suffix}")
    assert listed(path) == sorted(members)
    for name, theirs in members.items():
        with rc.backend("interpreter"):
            ours = rc.load(path, name)
            assert_close(ours(INPUTS)[0], theirs(INPUTS), TOLERANCE)
    assert sum("dense" in name for name in ours.left_behind) == 4
    assert not any("spread" in name or "distributed" in name for name in ours.left_behind)


def test_a_standard_layer_of_a_subclassed_model(tmp_path):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = layers.LSTM(5, **ALL)

        def call(self, inputs):
            return self.encoder(inputs)[0]

    model = Tagger()
    model(INPUTS)
    path = saved(randomised(model), tmp_path / "tagger.keras")
    check(rc.load(path, gate_activation="sigmoid"), model.encoder)


@pytest.mark.parametrize("suffix", ["keras", "h5", "weights.h5"])
def test_a_convolutional_lstm_is_refused(tmp_path, suffix):
    model = side_by_side(layers.ConvLSTM1D(2, 1), shape=(2, 4, 3))
    with pytest.raises(ConversionError, match="convolves"):
        rc.load(saved(model, tmp_path / f"convolution.{suffix}"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_widened(tmp_path, dtype):
    half, full = layers.LSTM(5, dtype=dtype, recurrent_initializer="zeros"), layers.LSTM(5, **ALL)
    path = saved(side_by_side(half), tmp_path / "half.keras")
    full.build(INPUTS.shape)
    full.set_weights([each.value.detach().float().numpy() for each in half.weights])
    check(rc.load(path), full)


@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "elu",
        "softplus",
        "softsign",
        "swish",
        "gelu",
        "hard_tanh",
        "log_sigmoid",
        "leaky_relu",
    ],
)
def test_activations_mean_the_same(tmp_path, name):
    theirs = layers.SimpleRNN(5, activation=name, **ALL)
    with rc.backend("interpreter"):
        check(rc.load(saved(side_by_side(theirs), tmp_path / "model.keras")), theirs)


def check_recorded(path, name, **keywords):
    with np.load(MODELS / "keras2_outputs.npz") as recorded, rc.backend("interpreter"):
        inputs, mask = recorded["inputs"], recorded["mask"]
        if name == "time_major":
            inputs, mask = inputs.swapaxes(0, 1), mask.T
        outputs, _ = rc.load(path, name, **keywords)(inputs, mask=mask)
        assert_close(outputs, recorded[name], TOLERANCE)


@pytest.mark.parametrize("file", ["keras2.h5", "keras2.keras"])
@pytest.mark.parametrize("name", ["hard_gru", "time_major", "both", "stack", "frozen", "trained"])
def test_keras_2_models(file, name):
    check_recorded(MODELS / file, name)


def test_other_keras_2_files(tmp_path):
    check_recorded(MODELS / "keras2_cudnn.h5", "cudnn_gru")
    check_recorded(MODELS / "keras2_cudnn.h5", "cudnn_lstm")
    check_recorded(MODELS / "keras2_weights.h5", "weights_only", gate_activation="sigmoid")
    check_recorded(shutil.copy(MODELS / "keras2.h5", tmp_path / "older.keras"), "hard_gru")


@pytest.fixture
def older(tmp_path):
    """A Keras 2 file to edit."""
    return shutil.copyfile(MODELS / "keras2.h5", tmp_path / "older.h5")


def edit_config(path, *dropped, **changed):
    with h5py.File(path, "r+") as file:
        model = json.loads(file.attrs["model_config"])
        config = next(x["config"] for x in model["config"]["layers"] if x["name"] == "hard_gru")
        config.update(changed)
        for key in dropped:
            del config[key]
        file.attrs["model_config"] = json.dumps(model)


def test_old_configs_lack_keys(older):
    edit_config(older, "reset_after", "time_major", "go_backwards", "use_bias", "activation")
    check_recorded(older, "hard_gru")
    with h5py.File(older, "r+") as file:
        del file.attrs["keras_version"]
    with pytest.raises(ChoiceError, match="which Keras wrote it"):
        rc.load(older, "hard_gru")
    check_recorded(older, "hard_gru", gate_activation=("hard_sigmoid", 0.2, 0.5))


def test_renumbered_scopes_are_matched_by_order(older):
    with h5py.File(older, "r+") as file:
        group = file["model_weights/inner"]
        for name in list(group):
            group.move(name, f"{name}_1")
        group.attrs["weight_names"] = [
            x.replace("/", "_1/", 1) for x in group.attrs["weight_names"]
        ]
    check_recorded(older, "frozen")
    check_recorded(older, "trained")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"units": 7}, "are for units=4, but its config has 7"),
        ({"use_bias": False}, "are for use_bias=True"),
        ({"reset_after": True}, "reset_after is True, but the weights fit only False"),
        ({"name": "other"}, "weights of other are missing"),
    ],
)
def test_a_config_that_does_not_fit_the_weights(older, changed, cause):
    edit_config(older, **changed)
    with pytest.raises(FileError, match=cause):
        rc.load(older, changed.get("name", "hard_gru"))


@pytest.mark.parametrize(
    "way", ["link", "storage", "virtual", "absent", "unwritten", "integers", "huge"]
)
def test_a_tensor_that_is_not_in_the_file_as_floats(older, tmp_path, way):
    key, other = "model_weights/hard_gru/hard_gru/gru_cell/bias:0", str(tmp_path / "other")
    cause = "in another file"
    with h5py.File(older, "r+") as file:
        bias = file.pop(key)[()]
        with h5py.File(other, "w") as elsewhere:
            elsewhere["bias"] = bias
        if way == "link":
            file[key] = h5py.ExternalLink(other, "bias")
        elif way == "storage":
            file.create_dataset(key, data=bias, external=[(f"{other}.raw", 0, bias.nbytes)])
        elif way == "virtual":
            layout = h5py.VirtualLayout(bias.shape, bias.dtype)
            layout[:] = h5py.VirtualSource(other, "bias", bias.shape)
            file.create_virtual_dataset(key, layout)
        elif way == "unwritten":
            cause = "has no values"
            file.create_dataset(key, bias.shape, bias.dtype)
        elif way == "huge":
            cause = "would take 4,398,046,511,104 bytes"
            file.create_dataset(key, (2**40,), bias.dtype, chunks=bias.size)[0] = 1
        elif way == "integers":
            file[key], cause = bias.astype(np.int8), "has dtype int8"
        else:
            cause = "does not hold it"
    with pytest.raises(FileError, match=cause):
        rc.load(older, "hard_gru")
    check_recorded(older, "stack")


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        ("model.weights.h5", lambda data: None, "lacks model.weights.h5"),
        ("model.weights.h5", lambda data: data[:-500], "truncated file"),
        ("config.json", lambda data: data[:-5], "config.json is not JSON"),
        ("config.json", lambda data: b"{}", "does not describe a model"),
        ("metadata.json", lambda data: b"[]", "metadata.json is not a JSON object"),
    ],
)
def test_a_damaged_archive(tmp_path, member, change, cause):
    path = tmp_path / "damaged.keras"
    with zipfile.ZipFile(MODELS / "keras2.keras") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if data := change(source.read(name)) if name == member else source.read(name):
                target.writestr(name, data)
    with pytest.raises(FileError, match=cause):
        rc.load(path, "hard_gru")


def test_truncated_and_corrupted_files(older, tmp_path):
    whole = older.read_bytes()
    before, _, after = whole.rpartition(b"SNOD")  # It starts a group's table of members.
    for damaged in (whole[:20000], before + bytes(4) + after):
        older.write_bytes(damaged)
        with pytest.raises(FileError, match=r"older\.h5 is truncated or damaged"):
            rc.load(older, "hard_gru")
    data = bytearray((MODELS / "keras2.keras").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "flipped.keras").write_bytes(data)
    with pytest.raises(FileError, match="Bad CRC"):
        rc.load(tmp_path / "flipped.keras", "hard_gru")


def flipped(folder, place, bit):
    data = bytearray((MODELS / "keras2_cudnn.h5").read_bytes())
    data[place] ^= 1 << bit
    (path := folder / f"{place}_{bit}.h5").write_bytes(data)
    return path


@pytest.mark.parametrize(("place", "bit"), [(4712, 7), (1009, 3)], ids=["hang", "crash"])
def test_damage_that_libhdf5_does_not_survive(tmp_path, place, bit):
    with pytest.raises(FileError, match="damaged"):
        rc.load(flipped(tmp_path, place, bit))


@pytest.mark.soak
def test_any_flipped_bit_is_reported_or_loads(tmp_path):
    places = np.flatnonzero(np.fromfile(MODELS / "keras2_cudnn.h5", np.uint8))
    for place, bit in np.random.default_rng(0).integers([len(places), 8], size=(400, 2)):
        with (
            suppress(rc.RecurraError),
            reading.opened(flipped(tmp_path, places[place], bit)) as contents,
        ):
            for each in contents.layers:
                each.read({})
