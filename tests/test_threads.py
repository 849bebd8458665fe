"""Each way of sharing a call among threads gives what one thread does."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_bits, normal, random_like
from test_cells import draw

import recurra as rc
from recurra.backends import cores
from recurra.backends.cpu import loader
from recurra.backends.cpu.split import Cost, Split

SPLITS = [Split(2), Split(shards=3), Split(2, shards=2), Split(team=2), Split(team=5)]


def everything(run, options):
    results, pullback = run(**options)
    return results, pullback(*random_like(np.random.default_rng(1), results))


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("name", ["stack", "layer_norm_lstm", "views_and_ties", "shifts"])
@pytest.mark.parametrize(("steps", "batch"), [(9, 14), (3, 5)], ids=["packed", "tiny"])
def test_forced_splits(monkeypatch, name, split, steps, batch):
    random = np.random.default_rng(0)
    if name == "stack":
        layer = rc.LSTM(6, 70, 2, bidirectional=True, proj_size=20, dtype=np.float64, seed=0)
        x = normal(random, (steps, batch, 6))
        run = partial(layer.vjp, x)
    else:
        cell, _, *arguments = draw(name, np.float64, steps, batch)
        run = partial(rc.vjp, cell, *arguments)
    mask, resets = random.random((2, steps, batch)) < [[[0.8]], [[0.2]]]
    lengths = random.integers(0, steps + 1, batch)
    for options in ({}, {"lengths": lengths, "mask": mask, "resets": resets}):
        rc.set_num_threads(1)
        alone = everything(run, options)
        # A call's split is remembered for its number of threads, so take one that no other has.
        rc.set_num_threads(100 + SPLITS.index(split))
        with monkeypatch.context() as patch:
            patch.setattr(Cost, "split", forced := Mock(return_value=split))
            shared = everything(run, options)
            assert_same_bits(everything(run, options), shared)
        assert forced.call_count == 2
        assert_same_bits(shared[0], alone[0])
        assert_close(shared[1], alone[1])


@pytest.mark.parametrize(
    ("layer", "shape", "words"),
    [
        (rc.GRU(16, 64), (2, 2, 16), "1 of 2"),
        (rc.GRU(16, 64), (200, 64, 16), "2 ways by sequence"),
        (rc.GRU(16, 128, bidirectional=True), (900, 1, 16), "2 ways by direction"),
        (rc.GRU(16, 64, 2), (4000, 1, 16), "2 ways by layer"),
        (rc.LSTM(16, 1024), (20, 1, 16), "2 ways by hidden unit"),
    ],
)
def test_the_choice_of_split(layer, shape, words):
    x = normal(np.random.default_rng(0), shape, np.float32)
    rc.set_num_threads(1)
    expected = layer(x)
    rc.set_num_threads(2)
    assert rc.get_num_threads() == 2
    assert words in layer.explain(x)
    assert_same_bits(layer(x), expected)


def test_python_threads_share_a_layer():
    layer = rc.LSTM(8, 40, 2, seed=0)
    frozen = layer.freeze()

    def work(seed):
        x, state = normal(np.random.default_rng(seed), (30, 1 + seed % 3, 8), np.float32), None
        for frame in x:
            _, state = frozen.step(frame, state)
        (outputs, _), pullback = layer.vjp(x)
        return state, pullback(outputs)

    with ThreadPoolExecutor(8) as pool:
        assert_same_bits(list(pool.map(work, range(48))), list(map(work, range(48))))


@pytest.mark.parametrize("width", [41, pytest.param(None, marks=pytest.mark.soak)])
def test_threads_may_make_first_calls_together(width):
    x, start = np.ones((30, 2, 8)), threading.Barrier(8)

    def first_calls(layer):
        start.wait()
        (outputs, _), pullback = layer.vjp(x)
        start.wait()
        frozen = layer.freeze()
        return pullback(outputs), frozen(x), frozen.step(x[0])

    for each in [width] if width else range(50, 70):
        with ThreadPoolExecutor(8) as pool:
            first, *others = pool.map(first_calls, [rc.GRU(8, each, seed=0)] * 8, timeout=300)
        assert_same_bits(others, [first] * 7)


def small_call():
    return rc.RNN(2, 43, seed=0)(np.ones((9, 1, 2)))[1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_compilation_can_compile(monkeypatch):
    compiling, parse = threading.Event(), loader.llvm.parse_assembly

    def slow_parse(*arguments):
        compiling.set()
        time.sleep(0.1)
        return parse(*arguments)

    monkeypatch.setattr(loader.llvm, "parse_assembly", slow_parse)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(rc.LSTM(7, 77), np.ones((9, 1, 7)))
        assert compiling.wait(60)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert_same_bits(pool.apply_async(small_call).get(timeout=60), small_call())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_a_kernel_is_freed_can_compile():
    """That takes llvmlite's lock, in whichever thread collects the garbage."""
    inside = threading.Event()

    def free():
        with loader.llvm.ffi.lib._lock:
            inside.set()
            time.sleep(0.1)

    with ThreadPoolExecutor(1) as threads:
        threads.submit(free)
        assert inside.wait(60)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(rc.RNN(2, 45), [np.ones((9, 1, 2))]).get(timeout=60)


def large_call():
    return rc.GRU(16, 64, seed=0)(np.ones((200, 64, 16)))[1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_threads():
    rc.set_num_threads(2)
    expected = large_call()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_bits(pool.apply_async(large_call).get(timeout=60), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader")
def test_the_workers_of_a_data_loader_can_use_threads():
    layer, x = rc.GRU(16, 64, seed=0), torch.ones(200, 64, 16)
    params = {name.removesuffix("_l0"): torch.tensor(each) for name, each in layer.params.items()}

    def features(_):
        torch.set_num_threads(2)
        return layer(x.numpy())[1][0], rc.scan(rc.cells.gru, params, x, torch.zeros(64))[1]

    rc.set_num_threads(2)
    try:
        expected = features(None)
    finally:
        torch.set_num_threads(1)
    batches = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=features, timeout=60, multiprocessing_context="fork"
    )
    assert_same_bits(list(batches), [expected] * 2)


@pytest.fixture
def _one_core():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    yield
    os.sched_setaffinity(0, allowed)


@pytest.mark.usefixtures("_one_core")
def test_more_threads_than_cores_take_turns():
    layer, x = rc.LSTM(16, 1024, seed=0), np.ones((20, 1, 16))
    assert rc.get_num_threads() == 1
    expected = layer(x)
    rc.set_num_threads(16)
    assert "ways by hidden unit" in layer.explain(x)
    assert_same_bits(layer(x), expected)


@pytest.mark.parametrize(
    ("kind", "own", "root", "quotas", "expected"),
    [
        ("cgroup2", "0::/", "/", {"": "max"}, 64),
        ("cgroup2", "0::/", "/", {"": 200_000}, 2),
        ("cgroup2", "0::/", "/", {"": 10_000}, 1),
        ("cgroup2", "0::/", "/", {"": 9_900_000}, 64),
        ("cgroup2", "0::/pod/a/b", "/", {"pod": 250_000, "pod/a": 800_000, "other": 1000}, 3),
        ("cgroup2", "0::/pod/a", "/", {"pod": "nonsense", "pod/a": 400_000}, 4),
        ("cgroup", "3:cpu,cpuacct:/", "/", {"": -1}, 64),
        ("cgroup", "3:cpu:/a/b\n2:cpuset:/c\n0::/", "/", {"a": 300_000, "a/b": -1, "c": 1000}, 3),
        ("cgroup", "3:cpu:/docker/7", "/docker/7", {"": 150_000}, 2),
        ("cgroup", "3:cpu:/docker/7/job", "/docker/7", {"": 800_000, "job": 500_000}, 5),
        ("cgroup", "nonsense", "/", {"": 100_000}, 64),
    ],
)
def test_the_default_follows_a_quota(
    tmp_path, monkeypatch, request, kind, own, root, quotas, expected
):
    (tmp_path / "cgroup").write_text(own)
    (tmp_path / "mountinfo").write_text(
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"37 36 0:33 {root} {tmp_path}/groups rw,relatime shared:9 - {kind} {kind} rw\n"
    )
    for name, quota in quotas.items():
        (folder := tmp_path / "groups" / name).mkdir(parents=True, exist_ok=True)
        files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}
        for file, text in (files if kind == "cgroup" else {"cpu.max": f"{quota} 100000"}).items():
            (folder / file).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    cores._quota.cache_clear()
    request.addfinalizer(cores._quota.cache_clear)
    assert rc.get_num_threads() == expected
