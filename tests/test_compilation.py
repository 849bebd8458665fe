"""When kernels are compiled, and the cache that spares doing it again."""

import errno
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from support import assert_close

import recurra as rc
from recurra.backends.cpu import cache, libraries, loader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def loads(monkeypatch):
    """A list that grows whenever machine code is loaded, whether compiled or from the disk."""
    seen, load = [], libraries._library
    monkeypatch.setattr(libraries, "_library", lambda *each: seen.append(each) or load(*each))
    return seen


def test_new_lengths_batches_and_scalars_compile_nothing(loads):
    random, weight = np.random.default_rng(0), np.full((11, 11), 0.01)

    def train(steps, batch, rate, **options):
        def cell(p, x, h):
            h = rate * rc.tanh((x + h) @ p + x @ p.T) / (steps + 3)
            return h, h

        (outputs, _), pullback = rc.vjp(
            cell, weight, np.ones((steps, batch, 11)), weight[0], **options
        )
        pullback(outputs)

    for steps, batch in [(1, 1), (9, 2), (9, 20)]:
        train(steps, batch, 0.5)
    assert loads
    loads.clear()
    for steps, batch in random.integers(0, 90, (30, 2)):
        train(steps, batch, random.random(), lengths=random.integers(0, steps + 1, batch))
        train(
            steps, batch, random.random(), resets=random.random((steps, batch)) < 0.1, reverse=True
        )
    assert not loads


def test_freeze_compiles_everything_at_once(loads):
    frozen = rc.GRU(13, 21, 3).freeze()
    assert loads
    loads.clear()
    for batch in (0, 1, 2, 9, 100):
        frozen.step(np.ones((batch, 13)), mask=np.ones(batch))
        frozen(np.ones((7, batch, 13)))
    assert not loads


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_a_second_process_compiles_nothing(folder):
    run = "print(rc.GRU(2, 3, seed=0)(numpy.ones((9, 1, 2)))[1].tolist())"
    forbid = "del rc.backends.cpu.loader.compile_object"
    first, second = (
        subprocess.check_output([sys.executable, "-c", f"import numpy, recurra as rc\n{code}"])
        for code in (run, f"{forbid}\n{run}")
    )
    assert first == second
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}


def test_a_damaged_entry_is_built_again(folder):
    assert cache.cached("key", lambda: b"code") == cache.cached("key", lambda: b"other") == b"code"
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    bits = (int.from_bytes(whole) ^ 1 << bit for bit in range(8 * len(whole)))
    flipped = [each.to_bytes(len(whole)) for each in bits]
    for damaged in (*(whole[:end] for end in range(len(whole))), whole + b"\0", *flipped):
        path.write_bytes(damaged)
        assert cache.cached("key", build := Mock(return_value=b"code")) == b"code"
        assert build.called
        assert path.read_bytes() == whole


def test_an_entry_under_another_name_is_not_used(folder):
    cache.cached("one", lambda: b"one")
    (path,) = folder.iterdir()
    cache.cached("two", lambda: b"two")
    (other,) = set(folder.iterdir()) - {path}
    other.write_bytes(path.read_bytes())
    assert cache.cached("two", lambda: b"again") == b"again"


def test_the_key_covers_the_compiler_and_the_cpu(folder, monkeypatch):
    target, dtype = rc.backends.cpu.target.host_targets()[0], np.dtype(np.float32)
    others = [target._replace(cpu="other"), target._replace(extensions=("other",))]
    monkeypatch.setattr(loader, "compile_object", Mock(return_value=b"code"))
    monkeypatch.setattr(loader, "Library", Mock())
    for change in (None, (loader, "VERSION", "0"), (cache, "_SOURCE_DIGEST", b"other")):
        if change:
            monkeypatch.setattr(*change)
        for each in (target, *others):
            libraries._library("empty", each, dtype, lambda module: None)
    assert len(list(folder.iterdir())) == 9


def test_a_folder_that_others_can_write_is_not_trusted(folder, caplog):
    folder.mkdir()
    os.chmod(folder, 0o777)
    assert [cache.cached("key", lambda each=each: each) for each in (b"1", b"2")] == [b"1", b"2"]
    assert "another user can write" in caplog.text


def test_an_unusable_folder_only_costs_time(folder, caplog):
    folder.write_text("not a folder")
    assert cache.cached("key", lambda: b"code") == b"code"
    assert "will not be cached" in caplog.text


def test_the_folder_may_be_deleted_or_opened_up_at_any_time(folder):
    cache.cached("key", lambda: b"first")
    shutil.rmtree(folder)
    assert [cache.cached("key", lambda each=each: each) for each in (b"2", b"3")] == [b"2", b"2"]
    os.chmod(folder, 0o777)
    assert cache.cached("key", lambda: b"4") == b"4"


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_read_only_or_full_disk_is_read_and_warned_of_once(folder, monkeypatch, caplog, number):
    cache.cached("old", lambda: b"old")
    with monkeypatch.context() as patch:
        for name in ("open", "utime"):
            patch.setattr(os, name, Mock(side_effect=OSError(number, os.strerror(number))))
        found = [cache.cached(key, lambda: b"new") for key in ("old", "one", "two")]
    assert found == [b"old", b"new", b"new"]
    assert caplog.text.count(os.strerror(number)) == 1


def run_all(*jobs):
    """Each in a process of its own, and all at once. Gives their exit codes."""
    children = [FORK.Process(target=job, daemon=True) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join(300)
    return [child.exitcode for child in children]


@pytest.mark.parametrize(
    ("handler", "status"), [(signal.SIG_DFL, -signal.SIGXFSZ), (signal.SIG_IGN, 0)]
)
def test_a_write_that_is_killed_or_fails_halfway_leaves_nothing_behind(folder, handler, status):
    def write():
        signal.signal(signal.SIGXFSZ, handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        assert cache.cached("key", lambda: bytes(2 << 20)) == bytes(2 << 20)

    assert run_all(write, write) == [status] * 2
    assert cache.cached("key", lambda: b"whole") == b"whole"
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("count", [1, pytest.param(30, marks=pytest.mark.soak)])
def test_eight_processes_compile_write_and_prune_at_once(folder, monkeypatch, count):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 4)
    start, x = FORK.Barrier(8), np.ones((9, 2, 3))
    rc.RNN(3, 2)(x)

    def work(seed):
        start.wait()
        for width in range(47, 47 + count):
            layer = rc.RNN(3, width, seed=seed)
            with rc.backend("interpreter"):
                expected = layer(x)
            assert_close(layer(x), expected)
            for key in np.random.default_rng(seed).integers(6, size=100):
                code = bytes([key]) * 50_000
                assert cache.cached(str(key), lambda code=code: code) == code

    assert run_all(*(partial(work, seed) for seed in range(8))) == [0] * 8
    assert len(list(folder.iterdir())) <= 4


@pytest.mark.parametrize(("bound", "value"), [("_MOST_ENTRIES", 8), ("_MOST_BYTES", 8500)])
def test_the_cache_is_bounded_and_keeps_what_is_used(folder, monkeypatch, bound, value):
    monkeypatch.setattr(cache, bound, value)
    for number in range(30):
        assert cache.cached("used", lambda first=not number: bytes(1000 * first)) == bytes(1000)
        cache.cached(str(number), lambda: bytes(1000))
        for path in folder.iterdir():  # The file system's clock may be coarse.
            os.utime(path, (earlier := path.stat().st_mtime - 10, earlier))
    assert len(list(folder.iterdir())) == 8


_MANY_CELLS = """
import gc, numpy as np, recurra as rc
for width in range(1, 901):
    row = np.ones(width)
    results, pullback = rc.vjp(lambda p, x, h: (h * x + p,) * 2, row, np.ones((9, 1, 1)), row)
    pullback(*results)
    if width % 450 == 0:
        gc.collect()
        print(open("/proc/self/statm").read().split()[1])
"""


@pytest.mark.soak
def test_memory_levels_off_over_many_cells():
    """A cell whose kernels are kept takes over 200 kB. llvmlite itself loses about 5."""
    half, whole = map(int, subprocess.check_output([sys.executable, "-c", _MANY_CELLS]).split())
    assert (whole - half) * resource.getpagesize() / 450 < 20_000
