"""PyTorch as a host of `scan` and the operators."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.arrays import FLOAT32, Array, DType, integer_vector, plain_data
from recurra.errors import DTypeError
from recurra.hosts.torch import autograd, devices, modes
from recurra.hosts.torch.jobs import Job, job_for, shape_of
from recurra.hosts.torch.library import HALVES, TorchLibrary
from recurra.network import Network, Setting
from recurra.sequences import FIRST_ARRAY, Extent, Request, RowPlan, split_request

_TENSOR_OR_NONE = frozenset([Tensor, type(None)])
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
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
    if name not in ("mask", "resets"):
        return torch.from_numpy(integer_vector(name, value))
    array = plain_data(name, value)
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

    def traits(self, arrays: Iterable[Any]) -> Hashable | None:
        # A tracer's sizes are symbols or tensors, even if its arrays are of a plain type.
        if modes.transforms() or not modes.is_unobserved(()):
            return None
        found: list[Hashable] = []
        for each in arrays:
            if each is None:
                found.append(None)
            elif type(each) in _PLAIN and not each.is_nested:
                found.append((each.shape, each.dtype, each.device, each.layout))
            elif type(each) is np.ndarray:
                found.append((each.shape, each.dtype))
            else:
                return None
        return tuple(found)

    def is_transposed(self, array: Tensor) -> bool:
        return array.dim() == 2 and array.stride(0) == 1 and not array.is_contiguous()

    def numbers(self, array: Tensor) -> list[Any] | None:
        return array.tolist() if modes.has_numbers(array) else None

    def to_numpy(self, array: Tensor) -> Array:
        return (array.float() if array.dtype in HALVES else array).numpy(force=True)

    def cast(self, array: Tensor, type_name: str) -> Tensor:
        return array.to(getattr(torch, type_name))

    def spell_cast(self, type_name: str) -> str:
        return f".to(torch.{type_name})"

    def trainable(self, array: Array, type_name: str) -> Tensor:
        with torch.inference_mode(False):  # What is made in that mode can never be trained.
            tensor = torch.tensor(array, dtype=getattr(torch, type_name), device=self.device)
            return torch.nn.Parameter(tensor)

    def concatenate(self, arrays: list[Any]) -> Tensor:
        return torch.cat([torch.as_tensor(each, device=self.device) for each in arrays])

    def where(self, test: Tensor | Array, number: float, array: Tensor) -> Tensor:
        return torch.where(torch.as_tensor(test, device=self.device), number, array)

    def ascontiguousarray(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def library(self, dtype: DType) -> TorchLibrary:
        return TorchLibrary(dtype, self.device)

    def routine(self, network: Network, setting: Setting) -> Callable[..., tuple[Tensor, ...]]:
        job = job_for(network, setting)
        return partial(_run, job, self.library(setting.dtype), self.device)

    def foresee(self, setting: Setting, request: Request, given: Any) -> tuple[str, Extent]:
        heading = f"On {self.device} the interpreter runs this. On the CPU:\n"
        is_described = devices.has_kernels(self.device) or not setting.backend.optimises
        return "" if is_described else heading, RowPlan.of(setting.axes, request).extent

    def pull(self, *arguments: Any) -> list[Any]:
        return autograd.pull_through(*arguments)


def host_of(tensor: Tensor) -> TorchHost:
    return TorchHost(tensor.device)


def _run(
    job: Job, library: TorchLibrary, device: torch.device, threads: object, saved: None, *flat: Any
) -> tuple[Tensor, ...]:
    """A routine. PyTorch says how many threads it has, and what is to be saved."""
    request, given = split_request(flat)
    if not _TENSOR_OR_NONE.issuperset(map(type, arrays := request[FIRST_ARRAY:])):
        names = Request._fields[FIRST_ARRAY:]
        request = Request(*request[:FIRST_ARRAY], *map(as_tensor, names, arrays))
    tensors = [each if each is None else library.convert(each) for each in given]
    for index in job.per_sequence:
        if (row := tensors[index]) is not None and row.dim() == 1:
            tensors[index] = row.expand(shape_of(job.given[index], {"batch": request.batch}))
    results = autograd.run(job, request, tensors, device)
    # The first array of floats decides whether the results go back to half precision.
    for each in given:
        if isinstance(each, Tensor) and (dtype := each.dtype).is_floating_point:
            return tuple([result.to(dtype) for result in results] if dtype in HALVES else results)
    return tuple(results)
