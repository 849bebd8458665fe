"""When kernels are compiled, and the cache that spares doing it again."""

import os
import subprocess
import sys

import numpy as np
import pytest

import recurra as rc
from recurra.backends.cpu import cache, libraries, loader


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


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry[:-1],
        lambda entry: b"",
        lambda entry: entry[:-1] + bytes([entry[-1] ^ 1]),
    ],
    ids=["truncated", "empty", "flipped"],
)
def test_a_damaged_entry_is_built_again(folder, damage):
    assert cache.cached("key", lambda: b"first") == b"first"
    assert cache.cached("key", lambda: b"second") == b"first"
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("key", lambda: b"third") == b"third"
    assert cache.cached("key", lambda: b"fourth") == b"third"


def test_an_entry_under_another_name_is_not_used(folder):
    cache.cached("one", lambda: b"one")
    (path,) = folder.iterdir()
    cache.cached("two", lambda: b"two")
    (other,) = set(folder.iterdir()) - {path}
    other.write_bytes(path.read_bytes())
    assert cache.cached("two", lambda: b"again") == b"again"


def test_the_key_covers_the_compiler(folder, monkeypatch):
    target, dtype = rc.backends.cpu.target.host_targets()[0], np.dtype(np.float32)
    for change in (None, (loader, "VERSION", "0"), (cache, "_SOURCE_DIGEST", b"other")):
        if change:
            monkeypatch.setattr(*change)
        libraries._library("empty", target, dtype, lambda module: None)
    assert len(list(folder.iterdir())) == 3


def test_a_folder_that_others_can_write_is_not_trusted(folder, caplog):
    folder.mkdir()
    os.chmod(folder, 0o777)
    assert [cache.cached("key", lambda each=each: each) for each in (b"1", b"2")] == [b"1", b"2"]
    assert "another user can write" in caplog.text


def test_an_unusable_folder_only_costs_time(folder, caplog):
    folder.write_text("not a folder")
    assert cache.cached("key", lambda: b"code") == b"code"
    assert "will not be cached" in caplog.text


def test_the_cache_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 8)
    for number in range(30):
        cache.cached(str(number), lambda: b"code")
    assert 0 < len(list(folder.iterdir())) <= 8
