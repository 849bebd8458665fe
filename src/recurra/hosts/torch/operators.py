"""A job as PyTorch operators, which is how compilers, exporters and tensor subclasses see it.

Exported programs hold `recurra::scan`, so its schema is a stored format.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from recurra.hosting import uncompiled
from recurra.hosts.torch import resources
from recurra.hosts.torch.jobs import Flags, Job, job_of, shape_of
from recurra.hosts.torch.tensors import Tensors, device_of
from recurra.sequences import Request

# A list may not hold None, so `present` says where the tensors belong. Not every tracer takes a
# list of flags, so those are spelt in zeros and ones.
_CALL = (
    "str network, str wanted, bool reverse, SymInt? steps, SymInt? batch, Tensor? lengths, "
    "Tensor? offsets, Tensor? mask, Tensor? resets, Tensor? step_sizes, Tensor? order, "
    "str present, Tensor[] tensors"
)
LIBRARY = torch.library.Library("recurra", "DEF")
LIBRARY.define(f"scan({_CALL}) -> Tensor[]")
LIBRARY.define(f"scan_backward({_CALL}) -> Tensor[]")


def _arguments(job: Job, wanted: Flags, request: Request, tensors: Tensors) -> tuple[Any, ...]:
    present = [each is not None for each in tensors]
    # torch.jit.trace would record these as constants.
    request = request._replace(steps=None, batch=None) if job.has_dense_inputs else request
    return job.text, _spelt(wanted), *request, _spelt(present), list(compress(tensors, present))


def _spelt(flags: Sequence[bool]) -> str:
    return "".join("1" if each else "0" for each in flags)


def _flags(text: str) -> Flags:
    return tuple([each == "1" for each in text])


def spread(present: Sequence[bool], tensors: Sequence[Tensor]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [next(remaining) if each else None for each in present]


def read(arguments: Sequence[Any]) -> tuple[Job, Flags, Request, list[Any]]:
    text, wanted, *fields, present, given = arguments
    job, request, tensors = job_of(text), Request(*fields), spread(_flags(present), given)
    if job.has_dense_inputs:
        sizes = {"steps": 1, **dict(zip(job.axes, given[0].shape, strict=False))}
        request = request.with_sizes(sizes["steps"], sizes["batch"])
    return job, _flags(wanted), request, tensors


def forward(job: Job, wanted: Flags, request: Request, tensors: Tensors) -> list[Tensor]:
    """As `Job.forward`."""
    return torch.ops.recurra.scan.default(*_arguments(job, wanted, request, tensors))  # type: ignore[no-any-return]


def backward(
    job: Job, wanted: Flags, request: Request, tensors: Tensors, saved: Tensor, seeds: Tensors
) -> list[Tensor | None]:
    """As `Job.backward`."""
    arguments = _arguments(job, wanted, request, [*tensors, saved, *seeds])
    made = torch.ops.recurra.scan_backward.default(*arguments)
    return spread(_reached(job, wanted, seeds), made)


def _reached(job: Job, wanted: Flags, seeds: Tensors) -> list[bool]:
    return list(map(bool, job.pull(wanted, tuple([seed is None for seed in seeds])).shares))


def _scan(*arguments: Any) -> list[Tensor]:
    job, wanted, request, tensors = read(arguments)
    if not wanted:
        return job.forward(wanted, request, tensors)
    # A compiler must know the size of the saved values from shapes alone.
    size, device = job.saved_size(wanted, job.sizes(request, tensors)), device_of(tensors)
    saved = resources.lease(size) if device.type == "cpu" else _empty((size,), torch.uint8, tensors)
    return job.forward(wanted, request, tensors, saved)


def _scan_shapes(*arguments: Any) -> list[Tensor]:
    job, wanted, request, tensors = read(arguments)
    sizes = job.sizes(request, tensors)
    made = [_empty(shape_of(formal, sizes), job.dtype, tensors) for formal in job.results]
    return (
        [*made, _empty((job.saved_size(wanted, sizes),), torch.uint8, tensors)] if wanted else made
    )


def _scan_backward(*arguments: Any) -> list[Tensor]:
    job, wanted, request, tensors = read(arguments)
    saved, *seeds = tensors[len(wanted) :]
    made = job.backward(wanted, request, tensors[: len(wanted)], saved, seeds)
    return [each for each in made if each is not None]


def _scan_backward_shapes(*arguments: Any) -> list[Tensor]:
    job, wanted, _, tensors = read(arguments)
    reached = _reached(job, wanted, tensors[len(wanted) + 1 :])
    return [_empty(each.shape, job.dtype, tensors) for each in compress(tensors, reached)]


def _empty(shape: Sequence[Any], dtype: torch.dtype, beside: Tensors) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device_of(beside))


for _name, _run, _shapes in (
    ("scan", _scan, _scan_shapes),
    ("scan_backward", _scan_backward, _scan_backward_shapes),
):
    LIBRARY.impl(_name, uncompiled(_run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"recurra::{_name}", _shapes, lib=LIBRARY)
