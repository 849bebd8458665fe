"""What runs a call on each device: the CPU's kernels, Triton's, or the interpreter."""

import logging
from functools import cache
from importlib.util import find_spec

import torch

from recurra.backends import selection
from recurra.errors import ArgumentError
from recurra.hosts.torch.jobs import Job

_log = logging.getLogger("recurra")
# Triton's oldest, from Ampere on.
_LEAST_CAPABILITY = (8, 0)


def job_on(device: torch.device, job: Job) -> Job | None:
    """None for the interpreter."""
    chosen = selection.chosen.get()
    if chosen == "triton":
        _require_triton(device)
    elif chosen == "interpreter":
        return None
    elif device.type == "cpu":
        return job
    elif not has_triton(device):
        return None
    is_halved = (
        job.dtype is torch.float32
        and torch.is_autocast_enabled(device.type)
        and torch.get_autocast_dtype(device.type) is torch.bfloat16
    )
    return job.on_gpu(is_halved)


@cache
def has_triton(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    if torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        cause = "is older than Ampere"
    elif find_spec("triton") is None:
        cause = "needs Triton, which is not installed"
    else:
        return True
    _log.warning(
        "%s %s, so Recurra's cells run there step by step, with no kernels.", device, cause
    )
    return False


def _require_triton(device: torch.device) -> None:
    from recurra.backends.gpu.kernels import IS_INTERPRETED

    if device.type != ("cpu" if IS_INTERPRETED else "cuda"):
        wanted = "the CPU, since TRITON_INTERPRET is set" if IS_INTERPRETED else "a CUDA device"
        raise ArgumentError(
            f"the back end is triton, but the tensors are on {device}, not {wanted}."
        )
