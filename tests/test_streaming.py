"""Frozen layers at work on live streams: in batches, among threads, and in other processes."""

import pickle
import pickletools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import optree
import pytest
from support import assert_close, assert_same_bits, normal, random_like

import recurra as rc
from examples import live_streams
from recurra.backends.cpu import libraries
from recurra.backends.cpu.target import host_targets

WIDTH = 5


def with_closure(random):
    """Nested state and outputs, captured values, and work on the parameters."""
    rate, offset = 0.25, normal(random, 19, np.float32)
    squash = lambda x: rc.tanh(x + offset)  # noqa: E731

    def cell(p, x, state):
        fast = squash(x @ p["w"] + state["fast"] @ (p["u"] - p["u"].T))
        slow = rc.sigmoid(p["decay"]) * state["slow"][0] + rate * rc.layer_norm(fast)
        return {"y": slow, "level": rc.mean(fast)}, {"fast": fast, "slow": (slow,)}

    shapes = {"w": (WIDTH, 19), "u": (19, 19), "decay": 19}
    params = {name: normal(random, shape, np.float32, 0.2) for name, shape in shapes.items()}
    return rc.Layer(cell, params, {"fast": np.zeros(19, np.float32), "slow": (offset / 2,)})


def with_static(random):
    layer = rc.Layer(
        lambda p, x, h, static: (rc.tanh(x["a"] @ p * static + h) - x["b"],) * 2,
        normal(random, (WIDTH, WIDTH)),
        np.ones(WIDTH),
        batch_first=True,
    )
    layer(dict.fromkeys("ab", np.ones((1, 1, WIDTH))), static=np.ones(WIDTH))
    return layer


LAYERS = {
    "rnn": lambda random: rc.RNN(WIDTH, 7, 3, activation=lambda z: rc.relu(z) / 2, seed=random),
    "gru": lambda random: rc.GRU(WIDTH, 33, 2, reset_after=False, seed=random),
    "lstm": lambda random: rc.LSTM(WIDTH, 70, 2, proj_size=9, peepholes=True, seed=random),
    "keras": lambda random: rc.GRU(WIDTH, 33, masked_outputs="repeat", seed=random),
    "closure": with_closure,
}
# These cannot step, or not on one array.
OTHERS = {
    "backwards": lambda random: rc.GRU(WIDTH, 33, go_backwards=True, batch_first=True, seed=random),
    "both ways": lambda random: rc.GRU(WIDTH, 33, bidirectional=True, seed=random),
    "static": with_static,
}


@cache
def frozen_layer(name):
    return (LAYERS | OTHERS)[name](np.random.default_rng(0)).freeze()


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.fixture(params=LAYERS)
def frozen(request):
    return frozen_layer(request.param)


def stepped(frozen, x, state=None, mask=None, resets=None, **options):
    outputs = []
    for t, frame in enumerate(x):
        flags = (None if each is None else each[t] for each in (mask, resets))
        y, state = frozen.step(frame, state, *flags, **options)
        outputs.append(y)
    return optree.tree_map(lambda *leaves: np.stack(leaves), *outputs), state


def rows(nest, chosen):
    """The batch is the last axis but one, of frames, outputs and states alike."""
    return optree.tree_map(lambda leaf: leaf[..., chosen, :], nest)


@pytest.mark.parametrize("batch", [1, 3, 21])
@pytest.mark.parametrize("name", LAYERS)
def test_stepping_equals_the_whole_run(name, batch, random):
    frozen, x = frozen_layer(name), normal(random, (12, batch, WIDTH), np.float32)
    state, fresh = (random_like(random, frozen.initial_state(batch)) for _ in range(2))
    mask, resets = random.random((2, 12, batch)) < [[[0.7]], [[0.2]]]
    if name == "keras":
        # A stalled step repeats its state, which is the last output only once there has been one.
        mask[0], mask[resets] = True, True
    both = {"mask": mask, "resets": resets}
    for options in ({}, {"mask": mask}, {"resets": resets}, both, both | {"reset_state": fresh}):
        assert_same_bits(stepped(frozen, x, state, **options), frozen(x, state, **options))


def test_a_frozen_layer_never_compiles(frozen, random, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(libraries, "_library", lambda *_: pytest.fail("It loaded machine code."))
        for threads, batch in [(1, 1), (1, 0), (2, 2), (1, 9), (2, 17), (3, 3000)]:
            rc.set_num_threads(threads)
            x, flags = normal(random, (3, batch, WIDTH)), random.random((3, batch)) < 0.5
            state = frozen.initial_state(batch)
            for dtype in (np.float32, np.float64, np.float16, np.int16):
                stepped(frozen, x.astype(dtype))
                stepped(frozen, x.astype(dtype), state, flags)
                stepped(frozen, x.astype(dtype), state, flags, ~flags, reset_state=state)
            frozen(x, lengths=random.integers(0, 4, batch), reverse=True)
        with pytest.raises(pytest.fail.Exception):
            rc.GRU(3, 59).freeze()


def test_a_cell_that_takes_several_widths_is_compiled_for_each(monkeypatch):
    params, state = np.eye(6, dtype=np.float32), np.ones(6, np.float32)
    frozen = rc.Layer(lambda p, x, h: (rc.softsign(x + h @ p),) * 2, params, state).freeze()
    monkeypatch.setattr(libraries, "_library", lambda *_: pytest.fail("It loaded machine code."))
    for width in (1, 6):
        assert frozen.step(np.ones((2, width), np.float32))[0] == pytest.approx(2 / 3)


@pytest.mark.parametrize("masked", [False, True])
def test_a_step_of_a_stack_is_one_native_call(masked):
    def calls_of_a_step(layers):
        frozen, calls = rc.GRU(33, 33, layers, reset_after=False).freeze(), []
        frame, state = np.ones((2, 33), np.float32), frozen.initial_state(2)
        arguments = (frame, state, np.array([True, False]) if masked else None)
        for _ in range(2):
            frozen.step(*arguments)
        previous = sys.getprofile()
        sys.setprofile(lambda _, event, called: event == "c_call" and calls.append(called))
        try:
            frozen.step(*arguments)
        finally:
            sys.setprofile(previous)
        (runner,) = frozen._runners.values()
        assert calls.count(runner._routine) == 1
        return len(calls)

    assert calls_of_a_step(1) == calls_of_a_step(5)


def test_threads_share_a_frozen_layer_from_its_first_step(frozen):
    # A copy has yet to see any call, so the threads also race to prepare theirs.
    shared, start = pickle.loads(pickle.dumps(frozen)), threading.Barrier(16, timeout=60)

    def streams(seed):
        random, batch = np.random.default_rng(seed), 1 + seed**2
        x = normal(random, (25, batch, WIDTH), np.float32)
        return x, random.random((25, batch)) < 0.8 if seed % 2 else None

    def work(seed):
        x, mask = streams(seed)
        start.wait()
        return stepped(shared, x, None, mask)

    with ThreadPoolExecutor(start.parties) as pool:
        found = list(pool.map(work, range(start.parties)))
    assert_same_bits(found, [frozen(x, mask=mask) for x, mask in map(streams, range(len(found)))])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_streams_that_share_slots_do_not_touch_each_other(frozen, random, poison):
    x = normal(random, (30, 11, WIDTH), np.float32)
    arrived, joined = random.random((2, 30, 11)) < [[[0.7]], [[0.1]]]
    x[~arrived] = poison
    # Stream 4 is broken throughout, and so is whoever had slot 7 before tick 10.
    x[:, 4], x[:10, 7], joined[10, 7], joined[0] = poison, poison, True, True
    outputs, final = stepped(frozen, x, None, arrived, joined)
    assert not np.isfinite(optree.tree_leaves(rows(final, 4))[0]).all()
    for slot in {*range(11)} - {4}:
        first = np.flatnonzero(joined[:, slot])[-1]
        ticks = first + np.flatnonzero(arrived[first:, slot])
        zeros = optree.tree_map(np.zeros_like, frozen.initial_state(1))
        alone = frozen(x[ticks][:, [slot]], zeros)
        together = optree.tree_map(lambda leaf, ticks=ticks: leaf[ticks], outputs), final
        assert all(np.isfinite(leaf).all() for leaf in optree.tree_leaves(alone))
        assert_same_bits(rows(together, [slot]), alone)


def test_a_batch_may_grow_and_shrink(frozen, random):
    x = normal(random, (12, 20, WIDTH), np.float32)
    _, state = stepped(frozen, x[:4, :3])
    state = optree.tree_map(
        lambda *leaves: np.concatenate(leaves, axis=-2), state, frozen.initial_state(17)
    )
    _, state = stepped(frozen, x[4:8], state)
    _, state = stepped(frozen, x[8:, [19, 1]], rows(state, [19, 1]))
    assert_same_bits(rows(state, [0]), frozen(x[4:, [19]])[1])
    assert_same_bits(rows(state, [1]), frozen(x[:, [1]])[1])


def call_of(name):
    random = np.random.default_rng(2)
    x = normal(random, (6, 6, WIDTH), np.float32)
    options = {"mask": random.random((6, 6)) < 0.7, "lengths": [6, 0, 3, 5, 6, 1]}
    if name == "static":
        return {"a": x, "b": x[::-1]}, options | {"static": x[0]}
    return x, options


@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_a_frozen_layer_pickles(name):
    frozen, (x, options) = frozen_layer(name), call_of(name)
    twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(frozen))))
    assert repr(twin) == repr(frozen)
    assert_same_bits(twin.initial_state(2), frozen.initial_state(2))
    assert_same_bits(twin(x, **options), frozen(x, **options))


def test_a_pickle_keeps_the_precision_and_the_lists_of_sequences(random):
    frozen = rc.GRU(WIDTH, 4, seed=0).freeze("float64")
    sequences = [normal(random, (steps, WIDTH)) for steps in (3, 1)]
    assert_same_bits(pickle.loads(pickle.dumps(frozen))(sequences), frozen(sequences))


def test_a_pickle_holds_the_weights_once_and_no_machine_code(random):
    layer = LAYERS["lstm"](random)
    frozen, (x, options) = layer.freeze(), call_of("lstm")
    unused = len(pickle.dumps(frozen))
    frozen(x, **options)
    data = pickle.dumps(frozen)
    assert len(data) == unused
    values = [value for _, value, _ in pickletools.genops(data)]
    # NumPy writes one byte beside each array.
    binary = [value for value in values if isinstance(value, bytes | bytearray) and len(value) > 1]
    assert sum(map(len, binary)) == sum(array.nbytes for array in layer.params.values())
    assert not [value for value in values if "recurra.backends" in str(value)]


ON_A_PLAINER_CPU = """
import pickle, sys
import llvmlite.binding
llvmlite.binding.get_host_cpu_features = dict
from recurra.backends import selection

calls = pickle.load(sys.stdin.buffer)
results = [frozen(x, **options) for frozen, x, options in calls]
pickle.dump((selection.current().target.name, results), sys.stdout.buffer)
"""


@pytest.mark.skipif(len(host_targets()) < 2, reason="This CPU has only one vector width.")
def test_a_pickle_runs_in_a_process_that_sees_another_cpu():
    calls = [(frozen_layer(x), *call_of(x)) for x in ("lstm", "backwards", "closure", "static")]
    command = [sys.executable, "-c", ON_A_PLAINER_CPU]
    target, results = pickle.loads(subprocess.check_output(command, input=pickle.dumps(calls)))
    assert target == "sse2" != host_targets()[0].name
    assert_close(results, [frozen(x, **options) for frozen, x, options in calls])


def test_the_live_streams_example():
    command = [sys.executable, live_streams.__file__, "--ticks", "400"]
    report = subprocess.check_output(command, text=True).splitlines()
    assert report[0] == "400 ticks of up to 200 streams"
    assert report[1].endswith("of a 10 ms frame")
    # More streams than slots were checked, so some took over from one that had left.
    assert int(report[-1].split()[0]) > live_streams.WATCHED_SLOTS
