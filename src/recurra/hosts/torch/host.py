"""PyTorch as a host of `scan` and the operators."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.arrays import FLOAT32, DType, integer_vector, plain_data
from recurra.errors import DTypeError
from recurra.hosts.torch import autograd
from recurra.hosts.torch.jobs import Job, job_for, shape_of
from recurra.hosts.torch.library import HALVES, TorchLibrary
from recurra.network import Network, Setting
from recurra.sequences import Request

_COUNTS_AS = dict.fromkeys(HALVES, FLOAT32) | {
    getattr(torch, name): np.dtype(name)
    for name in ("float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
}


def as_tensor(name: str, value: Any) -> Tensor | None:
    """Lengths, offsets or flags. What is not a tensor yet is copied."""
    if value is None or isinstance(value, Tensor):
        return value
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(value)
    is_flags = name in ("mask", "resets")
    array = plain_data(name, value) if is_flags else integer_vector(name, value)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


class TorchHost(NamedTuple):
    device: torch.device

    def __str__(self) -> str:
        return f"a tensor on {self.device}"

    def dtype(self, array: Tensor, name: Callable[[], str]) -> DType:
        if array.layout is not torch.strided or array.is_nested:
            raise DTypeError(f"{name()} is not a dense tensor.")
        if (found := _COUNTS_AS.get(array.dtype)) is None:
            raise DTypeError(f"{name()} has dtype {array.dtype}, expected real numbers.")
        return found

    def is_transposed(self, array: Tensor) -> bool:
        return array.dim() == 2 and array.stride(0) == 1 and not array.is_contiguous()

    def concatenate(self, arrays: list[Any]) -> Tensor:
        return torch.cat([torch.as_tensor(each, device=self.device) for each in arrays])

    def library(self, dtype: DType) -> TorchLibrary:
        return TorchLibrary(dtype, self.device)

    def routine(self, network: Network, setting: Setting) -> Callable[..., tuple[Tensor, ...]]:
        job = job_for(network, setting)
        return partial(_run, job, self.library(setting.dtype), self.device.type == "cpu")

    def pull(self, *arguments: Any) -> list[Any]:
        return autograd.pull_through(*arguments)


def host_of(tensor: Tensor) -> TorchHost:
    return TorchHost(tensor.device)


def _run(
    job: Job, library: TorchLibrary, on_cpu: bool, threads: object, saved: None, *flat: Any
) -> tuple[Tensor, ...]:
    """A routine. PyTorch says how many threads it has, and what is to be saved."""
    count = len(Request._fields)
    request = Request(*flat[:3], *map(as_tensor, Request._fields[3:], flat[3:count]))
    tensors = [each if each is None else library.convert(each) for each in flat[count:]]
    for index, formal in enumerate(job.given[: job.first_weight]):
        if (row := tensors[index]) is not None and row.dim() < len(formal.shape):
            tensors[index] = row.expand(shape_of(formal, {"batch": request.batch}))
    results = autograd.run(job, request, tensors, on_cpu)
    # The first array of floats decides whether the results go back to half precision.
    floats = (x.dtype for x in flat[count:] if isinstance(x, Tensor) and x.is_floating_point())
    if (given := next(floats, None)) in HALVES:
        return tuple([each.to(given) for each in results])
    return tuple(results)
