"""What the emulated Python runs: `guest.py checks ...` or `guest.py pytest ...`.

Emulated, LLVM is some twenty times slower. So if the host offers a pair of pipes, it compiles.
Everything else happens here: finding the CPU's features, emitting, loading and running.
"""

import os
import pickle
import sys
import threading
import types

from recurra.backends.cpu import loader


def compile_on_host(requests, replies):
    requests, replies, lock = os.fdopen(requests, "wb"), os.fdopen(replies, "rb"), threading.Lock()

    def compile_object(text, target):
        with lock:
            pickle.dump((text, target, loader.llvm.get_process_triple()), requests)
            requests.flush()
            return pickle.load(replies)

    loader.compile_object = compile_object


def run_pytest(*arguments):
    """With a stand-in for PyTorch, which skips the tests that would use it."""
    import pytest

    def missing(name):
        if name.startswith("_") or "PYTEST_CURRENT_TEST" not in os.environ:
            raise AttributeError(name)
        pytest.skip("it needs PyTorch")

    torch = sys.modules["torch"] = types.ModuleType("torch")
    torch.__getattr__, torch.Tensor = missing, type("Tensor", (), {})
    torch.set_num_threads = lambda count: None
    torch.cuda = types.SimpleNamespace(is_available=bool)

    class Plugin:
        def pytest_collection_finish(self):
            del sys.modules["torch"]  # Recurra looks for it there.

    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *arguments], [Plugin()]))


def run_checks(*arguments):
    import checks

    checks.main(*arguments)


if __name__ == "__main__":
    if pipes := os.environ.get("HOST_PIPES"):
        compile_on_host(*map(int, pipes.split()))
    if system := os.environ.get("GUEST_TRIPLE"):
        loader.llvm.get_process_triple = lambda: system
    {"checks": run_checks, "pytest": run_pytest}[sys.argv[1]](*sys.argv[2:])
