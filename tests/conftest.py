import os

import pytest
import torch

import recurra as rc
from recurra.backends.cpu.target import host_targets

torch.set_num_threads(1)
# Triton reads this as it is imported, which PyTorch's compiler may do in any test.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the long trials, and only those")


def pytest_collection_modifyitems(config, items):
    items[:] = [x for x in items if bool(x.get_closest_marker("soak")) == config.option.soak]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests compile for themselves, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECURRA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv(
            "TRITON_CACHE_DIR",
            os.environ.get("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton"))),
        )
        yield


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    rc.set_num_threads(None)


@pytest.fixture(params=[target.name for target in host_targets()])
def each_target(request):
    """Every vector width that this CPU can run."""
    with rc.backend(request.param):
        yield request.param


@pytest.fixture(params=["cpu", "interpreter"])
def each_backend(request):
    with rc.backend(request.param):
        yield request.param
