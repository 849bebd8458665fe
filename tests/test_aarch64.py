"""NEON kernels, run by a real AArch64 Python under QEMU. `make aarch64` fetches both."""

import contextlib
import os
import pickle
import subprocess
from pathlib import Path

import pytest

from recurra.backends.cpu import loader

PROJECT = Path(__file__).parents[1]
FOLDER = PROJECT / ".data" / "aarch64"
# QEMU's name for a CPU with each set of extensions. It is slow at what is turned off.
CPUS = {"dotprod,bf16": "max,pauth=off,sve=off", "dotprod": "neoverse-n1", "": "cortex-a53"}


@pytest.fixture
def emulate(tmp_path, monkeypatch):
    if not FOLDER.exists():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{FOLDER} is missing. Run `make aarch64`, which needs Debian's apt.")

    def serve(requests, replies):
        with contextlib.suppress(EOFError):
            while True:
                text, target, triple = pickle.load(requests)
                with monkeypatch.context() as patch:
                    patch.setattr(loader.llvm, "get_process_triple", lambda triple=triple: triple)
                    pickle.dump(loader.compile_object(text, target), replies)
                replies.flush()

    def run(extensions, *arguments, host_compiles=True, triple=""):
        (requests, asking), (answered, replies) = os.pipe(), os.pipe()
        environment = {
            "PYTHONPATH": f"{PROJECT / 'src'}:{PROJECT / 'tests'}:{FOLDER / 'packages'}",
            "OPENBLAS_NUM_THREADS": "1",
            "RECURRA_CACHE_DIR": str(tmp_path),
            "HOST_PIPES": f"{asking} {answered}" * host_compiles,
            "GUEST_TRIPLE": triple,
        }
        emulator = [FOLDER / "qemu", "-cpu", CPUS[extensions], "-L", FOLDER / "root"]
        python = [FOLDER / "root/usr/bin/python3", "-X", "faulthandler", "tests/aarch64/guest.py"]
        guest = subprocess.Popen(
            [*emulator, *python, *arguments],
            cwd=PROJECT,
            env=environment,
            pass_fds=(asking, answered),
        )
        os.close(asking)
        os.close(answered)
        try:
            with open(requests, "rb") as requests, open(replies, "wb") as replies:
                serve(requests, replies)
            assert guest.wait() == 0
        finally:
            guest.kill()

    return run


def test_neon_kernels_match_the_interpreter(emulate):
    emulate("dotprod,bf16", "checks", "dotprod,bf16")


@pytest.mark.soak
def test_random_layers_and_dense_sweeps(emulate):
    emulate("dotprod,bf16", "checks", "dotprod,bf16", "6")


@pytest.mark.soak
@pytest.mark.parametrize("extensions", ["", "dotprod"])
def test_older_cpus(emulate, extensions):
    """An instruction that the CPU lacks would kill it."""
    emulate(extensions, "checks", extensions)


@pytest.mark.soak
@pytest.mark.parametrize("triple", ["arm64-apple-darwin23.0.0", "aarch64-pc-windows-msvc"])
def test_the_objects_of_other_systems(emulate, triple):
    """They pass integers as Linux does, and LLVM's loader reads their objects anywhere."""
    emulate("dotprod,bf16", "checks", "dotprod,bf16", triple=triple)


@pytest.mark.soak
def test_the_llvm_of_aarch64_wheels(emulate):
    emulate("dotprod,bf16", "checks", "dotprod,bf16", host_compiles=False)


@pytest.mark.soak
@pytest.mark.parametrize("name", ["mathematics", "precision", "random_cells"])
def test_other_tests_pass_there_too(emulate, name):
    emulate("dotprod,bf16", "pytest", f"tests/test_{name}.py")
