"""What runs a call on each device: the CPU's kernels, Triton's, or the interpreter."""

import logging
from functools import cache

import torch

from recurra.backends import selection
from recurra.errors import ArgumentError
from recurra.hosts.torch.jobs import Job

_log = logging.getLogger("recurra")


def has_kernels(device: torch.device) -> bool:
    """Triton's must be asked for, since they have not been run on a card."""
    return device.type == "cpu" or selection.chosen.get() == "triton"


def job_on(device: torch.device, job: Job) -> Job | None:
    """None for the interpreter."""
    chosen = selection.chosen.get()
    if chosen == "triton":
        _require_triton(device)
        is_halved = (
            job.dtype is torch.float32
            and torch.is_autocast_enabled(device.type)
            and torch.get_autocast_dtype(device.type) is torch.bfloat16
        )
        return job.on_gpu(is_halved)
    if chosen == "interpreter":
        return None
    return job if device.type == "cpu" else _say_interpreted(device.type)


@cache
def _say_interpreted(kind: str) -> None:
    if kind != "meta":
        cure = " For generated kernels, use recurra.backend('triton')." * (kind == "cuda")
        _log.warning("On %s, cells run step by step in PyTorch's operations.%s", kind, cure)


def _require_triton(device: torch.device) -> None:
    from recurra.backends.gpu.kernels import IS_INTERPRETED

    if device.type != ("cpu" if IS_INTERPRETED else "cuda"):
        wanted = "the CPU, since TRITON_INTERPRET is set" if IS_INTERPRETED else "a CUDA device"
        raise ArgumentError(
            f"the back end is triton, but the tensors are on {device}, not {wanted}."
        )
