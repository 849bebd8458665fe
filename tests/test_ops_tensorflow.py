"""TensorFlow's functions and cells against their equations in PyTorch, one row at a time."""

import copy
import pickle

import numpy as np
import optree
import pytest
import torch
from support import assert_close, assert_same_bits, gradients, loop, normal, random_like, tensors

import recurra as rc
from recurra.ops import tensorflow as tf
from recurra.testing import check_gradients

BATCH, STEPS, INPUT, UNITS = 3, 5, 11, 7
LENGTHS = [3, 0, 2]  # The last steps are padding in every sequence.
CELLS = {
    "gru": lambda: tf.GRUCell(UNITS),
    "lstm": lambda: tf.LSTMCell(UNITS),
    "stacked lstm": lambda: tf.MultiRNNCell([tf.LSTMCell(UNITS) for _ in range(3)]),
}


def reference(cell, scope):
    """A built-in cell with default options, as `step(variables, x, state)`."""

    def linear(p, name, *rows):
        return torch.cat(rows) @ p[f"{scope}/{name}kernel"] + p[f"{scope}/{name}bias"]

    def gru(p, x, h):
        r, u = linear(p, "gru_cell/gates/", x, h).sigmoid().chunk(2)
        h = u * h + (1 - u) * linear(p, "gru_cell/candidate/", x, r * h).tanh()
        return h, h

    def lstm(p, x, state):
        i, g, f, o = linear(p, "lstm_cell/", x, state.h).chunk(4)
        c = (f + 1).sigmoid() * state.c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, tf.LSTMStateTuple(c, h)

    def stack(p, x, state):
        states = []
        for n, (member, own) in enumerate(zip(cell.cells, state, strict=True)):
            x, own = reference(member, f"{scope}/multi_rnn_cell/cell_{n}")(p, x, own)
            states.append(own)
        return x, tuple(states)

    return {tf.GRUCell: gru, tf.LSTMCell: lstm, tf.MultiRNNCell: stack}[type(cell)]


def draw_variables(function, *arguments, **options):
    """Random biases too, since zeros would hide a mistake."""
    variables, random = {}, np.random.default_rng(1)
    function(*arguments, **options, variables=variables)
    return {name: normal(random, x.shape, x.dtype, 0.3) for name, x in variables.items()}


def expect(cells, scopes, variables, x, states, lengths, time_major, reverse=False):
    """The results of one or two directions, and a function for their gradients."""
    leaves = tensors((variables, x, states))
    steps = leaves[1] if time_major else leaves[1].swapaxes(0, 1)
    sides = []
    for side, (cell, scope, state) in enumerate(zip(cells, scopes, leaves[2], strict=True)):
        options = {"lengths": lengths, "reverse": reverse or side == 1}
        y, final = loop(reference(cell, scope), leaves[0], steps, state, **options)
        sides.append((y if time_major else y.swapaxes(0, 1), final))
    results = sides[0] if len(sides) == 1 else tuple(zip(*sides, strict=True))

    def pullback(seeds):
        *found, states = gradients(results, seeds, leaves)
        return *found, states[0] if len(sides) == 1 else tuple(states)

    return results, pullback


def check(function, cells, expected, **arguments):
    results, pullback = tf.vjp(function, *cells, **arguments)
    assert_close(results, expected[0])
    assert_close(function(*cells, **arguments), expected[0])
    seeds = random_like(np.random.default_rng(2), results)
    assert_close(tuple(pullback(*seeds)), expected[1](seeds))


def draw_inputs(time_major=False, dtype=np.float32):
    x = normal(np.random.default_rng(0), (BATCH, STEPS, INPUT), dtype)
    return x.swapaxes(0, 1) if time_major else x


@pytest.mark.parametrize("function", [tf.functional_rnn, tf.dynamic_rnn])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_one_direction_from_zeros(name, time_major, function):
    cell, x = CELLS[name](), draw_inputs(time_major)
    options = {"sequence_length": LENGTHS, "dtype": np.float32, "time_major": time_major}
    variables = draw_variables(function, cell, x, **options)
    zeros = [cell.zero_state(BATCH, np.float32)]
    expected = expect([cell], ["rnn"], variables, x, zeros, LENGTHS, time_major)
    check(function, [cell], expected, inputs=x, variables=variables, **options)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_an_initial_state_and_nan_padding(name, reverse, each_backend):
    """Reverse starts at each sequence's own end, and an empty one keeps its state."""
    cell, x = CELLS[name](), draw_inputs(dtype=np.float64)
    state = random_like(np.random.default_rng(3), cell.zero_state(BATCH, np.float64))
    options = {"sequence_length": LENGTHS, "initial_state": state, "scope": "encoder"}
    variables = draw_variables(tf.functional_rnn, cell, x, **options)
    expected = expect([cell], ["encoder"], variables, x, [state], LENGTHS, False, reverse)
    x[np.arange(STEPS) >= np.array(LENGTHS)[:, None]] = np.nan
    options |= {"inputs": x, "variables": variables, "reverse": reverse}
    check(tf.functional_rnn, [cell], expected, **options)


BIDIRECTIONAL = [
    (tf.bidirectional_dynamic_rnn, {}),
    (tf.bidirectional_functional_rnn, {}),
    (tf.bidirectional_functional_rnn, {"fast_reverse": True}),
]


@pytest.mark.parametrize(("function", "more"), BIDIRECTIONAL)
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_both_directions_with_their_gradients(shared, time_major, function, more):
    forward, x = CELLS["lstm"](), draw_inputs(time_major)
    cells = [forward, forward if shared else CELLS["stacked lstm"]()]
    scopes = ["bidirectional_rnn/fw", f"bidirectional_rnn/{'fw' if shared else 'bw'}"]
    states = [each.zero_state(BATCH, np.float32) for each in cells]
    states[1] = random_like(np.random.default_rng(3), states[1])
    options = {"sequence_length": LENGTHS, "dtype": np.float32, "time_major": time_major, **more}
    options |= {"inputs": x, "initial_state_bw": states[1]}
    variables = draw_variables(function, *cells, **options)
    assert len(variables) == (2 if shared else 8)
    expected = expect(cells, scopes, variables, x, states, LENGTHS, time_major)
    check(function, cells, expected, variables=variables, **options)


@pytest.mark.parametrize(
    "function", [tf.bidirectional_dynamic_rnn, tf.bidirectional_functional_rnn]
)
@pytest.mark.parametrize("symmetric", [False, True])
def test_time_major_agrees_with_batch_major(symmetric, function):
    """A symmetric array is its own transpose, so its shape cannot show which axis is time."""
    cell, x = CELLS["lstm"](), draw_inputs()
    x = x[:, :BATCH] + x[:, :BATCH].swapaxes(0, 1) if symmetric else x
    options = {"sequence_length": [1, 0, 2], "dtype": np.float32}
    options["variables"] = draw_variables(function, cell, cell, x, **options)
    found = []
    for time_major, inputs in ((False, x), (True, x if symmetric else x.swapaxes(0, 1))):
        results, pullback = tf.vjp(function, cell, cell, inputs, **options, time_major=time_major)
        outputs = [each.swapaxes(0, time_major) for each in results[0]]
        found.append((outputs, results[1], pullback(*results).variables))
    assert_close(*found)


def test_lengths_out_of_range_are_limited():
    cell, x = CELLS["gru"](), draw_inputs()
    options = {"dtype": "float32", "variables": {}}
    expected = tf.dynamic_rnn(cell, x, [STEPS, 0, 2], **options)
    assert_same_bits(tf.dynamic_rnn(cell, x, [99, -4, 2], **options), expected)


def test_joined_states_equal_tuples():
    def make(state_is_tuple):
        members = [
            tf.LSTMCell(4, num_proj=3, state_is_tuple=state_is_tuple),
            tf.GRUCell(2),
            tf.BasicLSTMCell(5, state_is_tuple=state_is_tuple),
        ]
        return tf.MultiRNNCell(members, state_is_tuple)

    def joined(state):
        return np.hstack(optree.tree_leaves(state))

    x, random = draw_inputs(dtype=np.float64), np.random.default_rng(3)
    state = random_like(random, make(True).zero_state(BATCH, float))
    variables = draw_variables(tf.dynamic_rnn, make(True), x, LENGTHS, state)
    runs = [
        tf.vjp(tf.dynamic_rnn, make(nested), x, LENGTHS, start, variables=variables)
        for nested, start in ((True, state), (False, joined(state)))
    ]
    (outputs, final), found = runs[0][0], runs[0][1](*runs[0][0])
    assert_close(runs[1][0], (outputs, joined(final)))
    assert_close(runs[1][1](*runs[1][0]), found._replace(initial_state=joined(found.initial_state)))


def test_a_loop_over_a_cell_equals_dynamic_rnn():
    cell, x = CELLS["stacked lstm"](), draw_inputs()
    variables = draw_variables(tf.dynamic_rnn, cell, x, dtype=np.float32)
    outputs, final = tf.dynamic_rnn(cell, x, dtype=np.float32, variables=variables)
    state = cell.zero_state(BATCH, np.float32)
    for t in range(STEPS):
        y, state = cell(x[:, t], state, "rnn/multi_rnn_cell", variables=variables)
        assert_close(y, outputs[:, t])
    assert_close(state, final)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("linear", lambda x: x),
        ("swish", lambda x: x / (1 + np.exp(-x))),
        ("hard_sigmoid", lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
        ("leaky_relu", lambda x: np.maximum(x, 0.2 * x)),
    ],
)
def test_activations_have_tensorflow_s_meanings(name, function):
    x, variables = (
        np.linspace(-4, 4, 9)[:, None],
        {"a/kernel": np.ones((2, 1)), "a/bias": np.zeros(1)},
    )
    assert_close(tf.BasicRNNCell(1, name)(x, 0 * x, "a", variables=variables)[0], function(x))


def test_half_floats_are_computed_in_float32():
    cell, x = CELLS["lstm"](), draw_inputs(dtype=np.float16)
    variables = draw_variables(tf.dynamic_rnn, cell, x, dtype=np.float16)
    found = []
    for dtype in (np.float16, np.float32):
        inputs, store = optree.tree_map(lambda a, to=dtype: a.astype(to), (x, variables))
        results, pullback = tf.vjp(tf.dynamic_rnn, cell, inputs, dtype=dtype, variables=store)
        found.append((results, pullback(np.ones_like(results[0]))))
    assert_same_bits(found[0], optree.tree_map(lambda a: a.astype(np.float16), found[1]))


class Minimal2Cell(tf.RNNCell):
    def __init__(self, units, leak=0.5):
        self.state_size = self.output_size = units
        self.leak = leak

    def call(self, inputs, state):
        w = tf.get_variable("w", (inputs.shape[-1], self.state_size))
        h = self.leak * state + rc.tanh(
            inputs @ w + tf.get_variable("b", [self.state_size], np.ones)
        )
        return h, h


class Residual(tf.RNNCell):
    name = ""

    def __init__(self, cell):
        self.cell, self.state_size = cell, cell.state_size
        self.output_size = {"sum": cell.output_size, "gate": 1}

    def call(self, inputs, state):
        output, state = self.cell(inputs["x"], state)
        return {"sum": inputs["x"] + output, "gate": inputs["y"][:1] * output[:1]}, state


def test_a_user_s_cell_sees_its_current_attributes():
    cell, x, variables = Minimal2Cell(UNITS), draw_inputs(True, np.float64), {}
    for cell.leak in (0.5, 0.25):
        outputs, _ = tf.dynamic_rnn(cell, x, dtype=float, time_major=True, variables=variables)
        h, w = 0, variables["rnn/minimal2_cell/w"]
        for frame, output in zip(x, outputs, strict=True):
            h = cell.leak * h + np.tanh(frame @ w + 1)
            assert_close(output, h)


def test_a_wrapper_with_nested_inputs_and_outputs():
    cell = Residual(tf.MultiRNNCell([Minimal2Cell(3), tf.LSTMCell(4, True, 0.8, num_proj=2)]))
    random = np.random.default_rng(0)
    x = {"x": normal(random, (BATCH, STEPS, 2)), "y": normal(random, (BATCH, STEPS, 3))}
    state = random_like(random, cell.zero_state(BATCH, float))
    variables = draw_variables(tf.dynamic_rnn, cell, x, LENGTHS, state)
    assert "rnn/multi_rnn_cell/cell_1/lstm_cell/projection/kernel" in variables
    check_gradients(
        lambda v, x, state: tf.dynamic_rnn(cell, x, LENGTHS, state, variables=v),
        lambda seeds, v, x, state: tf.vjp(tf.dynamic_rnn, cell, x, LENGTHS, state, variables=v)[1](
            *seeds
        ),
        variables,
        x,
        state,
    )


class Twice(tf.RNNCell):
    state_size = output_size = INPUT

    def __init__(self, first, second):
        self.first, self.second = first, second

    def call(self, inputs, state):
        return self.second(*self.first(inputs, state))


SHARED = tf.BasicRNNCell(INPUT, name="x")


@pytest.mark.parametrize(
    ("cell", "scopes"),
    [
        (tf.MultiRNNCell([SHARED] * 2), ["multi_rnn_cell/cell_0/x"]),
        (Twice(SHARED, SHARED), ["twice/x"]),
        (Twice(SHARED, copy.copy(SHARED)), ["twice/x", "twice/x_1"]),
        (tf.BasicRNNCell(2), ["basic_rnn_cell"]),
    ],
)
def test_names_are_tensorflow_s(cell, scopes):
    variables = draw_variables(tf.dynamic_rnn, cell, draw_inputs(), dtype=np.float32)
    assert list(variables) == [f"rnn/{each}/{end}" for each in scopes for end in ("kernel", "bias")]


def test_an_empty_dict_is_initialised_as_in_tensorflow():
    members = [
        tf.GRUCell(60),
        tf.LSTMCell(300, use_peepholes=True),
        tf.GRUCell(2, None, None, np.ones),
    ]
    filled = [{}, {}, {}]
    for variables, seed in zip(filled, (1, 1, 2), strict=True):
        tf.dynamic_rnn(
            tf.MultiRNNCell(members), draw_inputs(), dtype="f4", variables=variables, seed=seed
        )
    assert_same_bits(filled[0], filled[1])
    for name, array in filled[0].items():
        assert array.dtype == np.float32
        if name.endswith("bias") or "cell_2" in name:
            assert (array == ("gates/bias" in name or name.endswith("kernel"))).all()
        else:
            limit = (6 / (array.shape[0] + array.shape[-1])) ** 0.5
            assert 0.95 * limit < array.max() <= limit
            assert 0.95 * limit < -array.min() <= limit
            assert not np.array_equal(array, filled[2][name])


def test_other_keys_are_left_alone_and_suffixes_accepted():
    cell, x = CELLS["gru"](), draw_inputs()
    variables = draw_variables(tf.dynamic_rnn, cell, x, dtype=np.float32)
    expected = tf.dynamic_rnn(cell, x, dtype=np.float32, variables=variables)
    suffixed = {f"{name}:0": array for name, array in variables.items()}
    store = suffixed | {"global_step": 7, "rnn/gru_cell/gates/kernel/Adam": "anything"}
    before = dict(store)
    results, pullback = tf.vjp(tf.dynamic_rnn, cell, x, dtype=np.float32, variables=store)
    assert_close(results, expected)
    assert pullback(*results).variables.keys() == suffixed.keys()
    assert store == before


def test_variables_are_read_on_every_call():
    cell, x, variables = CELLS["gru"](), draw_inputs(), {}
    assert tf.dynamic_rnn(cell, x, dtype=np.float32, variables=variables)[0].any()
    variables["rnn/gru_cell/candidate/kernel"][...] = 0
    assert not tf.dynamic_rnn(cell, x, dtype=np.float32, variables=variables)[0].any()


def test_wrt_and_absent_cotangents():
    cell, x = CELLS["lstm"](), draw_inputs()
    options = {"dtype": np.float32, "variables": {}}
    (outputs, final), whole = tf.vjp(tf.dynamic_rnn, cell, x, **options)
    expected = whole(np.zeros_like(outputs), (np.zeros_like(final.c), final.h))
    found = tf.vjp(tf.dynamic_rnn, cell, x, **options, wrt="variables")[1](None, (None, final.h))
    assert_close(found, expected._replace(inputs=None, initial_state=None))


def test_cells_and_operators_can_be_pickled():
    function, cell = pickle.loads(pickle.dumps((tf.dynamic_rnn, CELLS["stacked lstm"]())))
    assert function is tf.dynamic_rnn
    assert cell.state_size == (tf.LSTMStateTuple(UNITS, UNITS),) * 3


KERNEL, BIAS = np.zeros((18, 28), np.float32), np.zeros(28, np.float32)
ERRORS = [
    ({"variables": {"rnn/lstm_cell/kernel": KERNEL}}, "lacks 'rnn/lstm_cell/bias'.$"),
    ({"scope": "other"}, "lacks 'other/lstm_cell/kernel'.*It has 'rnn/lstm_cell/kernel'"),
    (
        {"variables": {"rnn/lstm_cell/kernel": KERNEL.T, "rnn/lstm_cell/bias": BIAS}},
        r"variables\['rnn/lstm_cell/kernel'\] has shape \(28, 18\), expected \(18, 28\)",
    ),
    (
        {"variables": {"rnn/lstm_cell/kernel": KERNEL, "rnn/lstm_cell/bias": np.zeros(28)}},
        r"variables\['rnn/lstm_cell/bias'\] is float64",
    ),
    (
        {
            "variables": dict.fromkeys(["rnn/lstm_cell/bias", "rnn/lstm_cell/bias:0"], BIAS)
            | {"rnn/lstm_cell/kernel": KERNEL}
        },
        "variables has both",
    ),
    ({"initial_state": (BIAS[:7], BIAS[:7])}, r"initial_state.c has shape \(7,\)"),
    ({"initial_state": (None, KERNEL[:3, :7])}, "initial_state.c is None"),
    ({"variables": [KERNEL]}, "variables is of type list"),
    ({"dtype": None}, "initial_state is None, so dtype must be given"),
    ({"dtype": np.float64}, "inputs is float32 but dtype is float64"),
    ({"dtype": "nonsense"}, "dtype is 'nonsense'"),
    ({"initial_state": np.zeros((3, 7), np.float32)}, "initial_state is nested as"),
    ({"initial_state": (KERNEL[:3, :7], KERNEL[:2, :7])}, r"initial_state.h has shape \(2, 7\)"),
    ({"sequence_length": [[1, 2, 3]]}, r"sequence_length has shape \(1, 3\), expected a vector"),
    ({"sequence_length": [1] * 5}, r"sequence_length has shape \(5,\), expected \(batch=3\)"),
    ({"inputs": KERNEL}, r"inputs has shape \(18, 28\), expected \(batch, steps, input\)"),
    ({"cell": rc.cells.gru}, "cell is of type function"),
    ({"parallel_iterations": 32}, "parallel_iterations is 32, but it means nothing here"),
    ({"swap_memory": True}, "swap_memory is true, but it means nothing here"),
]


@pytest.mark.parametrize(("changes", "message"), ERRORS)
def test_errors(changes, message):
    variables = {"rnn/lstm_cell/kernel": KERNEL, "rnn/lstm_cell/bias": BIAS}
    arguments = {"cell": CELLS["lstm"](), "inputs": draw_inputs(), "dtype": np.float32}
    for state in (None, arguments["cell"].zero_state(BATCH, np.float32)):
        # A shortcut must refuse the same.
        tf.dynamic_rnn(**arguments, initial_state=state, variables=variables)
    for call in (tf.dynamic_rnn, tf.dynamic_rnn.infer):
        with pytest.raises(rc.RecurraError, match=message):
            call(**arguments | {"variables": variables} | changes)


def run(cell, **options):
    return tf.functional_rnn(cell, draw_inputs(), dtype=np.float32, **{"variables": {}} | options)


def misdeclared():
    cell = Minimal2Cell(2)
    cell.output_size = 3
    return cell


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(tf.GRUCell(2), use_tpu=True), "use_tpu is true"),
        (lambda: run(tf.GRUCell(2), variables=None), "variables is None. Pass a dict"),
        (lambda: run(tf.MultiRNNCell([tf.GRUCell(2)] * 2)), "make a new one for each layer"),
        (lambda: run(misdeclared()), "output_size is 3, but its output has 2"),
        (lambda: run(tf.GRUCell(2, bias_initializer=lambda *_, **__: 0)), "gave shape"),
        (lambda: type("Old", (tf.GRUCell,), {"__call__": print}), "Old overrides __call__"),
        (lambda: run(Residual.__new__(Residual)), "Residual.state_size is missing"),
        (lambda: run(tf.GRUCell(2), seed="a"), "seed is 'a'"),
        (lambda: tf.GRUCell(2)(np.ones((1, 1)), None, variables={}), "cell.zero_state"),
        (lambda: tf.GRUCell(0), "num_units is 0"),
        (lambda: tf.GRUCell(2, reuse=True), "reuse is True, expected None"),
        (lambda: tf.GRUCell(2, activation="swoosh"), "activation is 'swoosh'"),
        (lambda: tf.LSTMCell(2, cell_clip=-1), "cell_clip is -1"),
        (lambda: tf.MultiRNNCell([]), "cells is empty"),
        (lambda: tf.MultiRNNCell([tf.LSTMCell(2)], False), r"cells\[0\] has a tuple state"),
        (lambda: tf.get_variable("w", (2,)), "needs a cell's scope"),
        (lambda: tf.vjp(rc.scan), "function is .* expected one of dynamic_rnn"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(rc.RecurraError, match=message):
        call()
