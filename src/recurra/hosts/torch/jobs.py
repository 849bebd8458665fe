"""A network on flat lists of tensors, forward and backward, with no part in autograd.

`tensors` are always the inputs, static values, state and reset state, and then the weights. Unless
its rows are ragged, a request gives both its sizes.
"""

from __future__ import annotations

import json
from functools import lru_cache, reduce
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from recurra import description
from recurra.backends import selection
from recurra.backends.cpu.arenas import Arena
from recurra.backends.cpu.blueprint import LINE
from recurra.backends.interface import Formal, Routine, Use
from recurra.backends.interpreter import Interpreted, Interpreter
from recurra.errors import ArgumentError
from recurra.hosts.torch import resources
from recurra.hosts.torch.library import TORCH_TYPES, TorchLibrary
from recurra.hosts.torch.tensors import Tensors, check_tensor, device_of, readable, to_numpy
from recurra.network import Gradient, Network, Pull, Setting, Wanted
from recurra.sequences import RAGGED, Request, RowPlan

# For each of the tensors, whether its gradient is wanted.
Flags: TypeAlias = tuple[bool, ...]


class Job:
    def __init__(self, text: str) -> None:
        self.text = text
        self._network, self._setting = description.read(text, Interpreter())
        self.axes, self.dtype = self._setting.axes, TORCH_TYPES[self._setting.dtype]
        self.checkpoint = self._setting.checkpoint
        self._formals = self._network.formals(self._setting) + self._network.weight_formals
        self.given = [each for each in self._formals if not each.use.is_made]
        self.results = [each for each in self._formals if each.use.is_made]
        self.first_weight = len(self.given) - len(self._network.weight_formals)
        inputs = len(self._network.signature.inputs.widths)
        self.per_sequence = range(inputs, self.first_weight)
        self.has_dense_inputs = self.axes is not RAGGED and inputs > 0
        self._has_lone_numbers = any(each.shape[-1:] in ((), (1,)) for each in self._formals)
        self._forwards: dict[tuple[str, Flags], Routine] = {}
        self._pulls: dict[tuple[str, Flags, Flags], Pull] = {}
        self._on_gpu: dict[bool, Job] = {}

    def on_gpu(self, halved: bool) -> Job:
        """The text says so, since the two kinds of kernels save their values differently."""
        if (found := self._on_gpu.get(halved)) is None:
            whole = json.loads(self.text) | {"triton": "bfloat16" if halved else "full"}
            found = self._on_gpu[halved] = job_of(json.dumps(whole))
        return found

    def _kernels(self, backend: str) -> Setting:
        """A graph that holds calls of the kernels runs them, whatever is chosen by then."""
        name = "cpu" if backend in ("interpreter", "triton") else backend
        return self._setting._replace(backend=selection.named(name, resources.EXCHANGE))

    def _gradient(self, backend: str, wanted: Flags) -> Gradient:
        return self._network.gradient(self._kernels(backend), Wanted.of(wanted, self.first_weight))

    def saved_size(self, wanted: Flags, sizes: dict[str, Any]) -> Any:
        """Enough bytes for the saved values, however many rows are taken. A GPU's need no more."""
        arena = Arena(self._gradient("cpu", wanted).saved, self.dtype.itemsize)
        rows = sizes["total"] if self.axes is RAGGED else sizes["steps"] * sizes["batch"]
        return arena.saved_size(rows, sizes["batch"])

    def forward(
        self, wanted: Flags, request: Request, tensors: Tensors, saved: Tensor | None = None
    ) -> list[Tensor]:
        """The results. Unless `wanted` is empty, the values saved for those gradients follow."""
        if (routine := self._forwards.get(key := (selection.chosen.get(), wanted))) is None:
            if wanted:
                routine = self._gradient(*key).forward
            else:
                routine = self._network.routine(self._kernels(key[0]), None)
            self._forwards[key] = routine
        made = self._attempt(routine, saved, request, tensors)
        if made is None:
            request = self._checked(request, tensors)
            made = self._attempt(routine, saved, request, self._readable(tensors))
        assert made is not None
        return made

    def _attempt(
        self, routine: Routine, saved: Any, request: Request, tensors: Tensors
    ) -> list[Tensor] | None:
        # The imaginary part of a conjugate is negated lazily, which DLPack does not tell. Its
        # stride gives it away, unless a row has one number.
        if self._has_lone_numbers and any(each is not None and each.is_neg() for each in tensors):
            return None
        if (made := routine(resources.pool(), saved, *request, *tensors)) is None:
            return None
        return [torch.from_numpy(each) if type(each) is np.ndarray else each for each in made]

    def _checked(self, request: Request, tensors: Tensors) -> Request:
        return self.check(request, tensors).request

    def pull(self, wanted: Flags, absent: Flags) -> Pull:
        if (found := self._pulls.get(key := (selection.chosen.get(), wanted, absent))) is None:
            found = self._pulls[key] = self._gradient(key[0], wanted).pull(absent)
        return found

    def backward(
        self, wanted: Flags, request: Request, tensors: Tensors, saved: Tensor, seeds: Tensors
    ) -> list[Tensor | None]:
        """The gradient of each of the tensors, or None."""
        routine, reads, shares = self.pull(wanted, tuple([seed is None for seed in seeds]))
        split = self.first_weight
        # A saved-tensor hook may have copied it anywhere, and a transform wrapped it.
        saved = saved.detach()
        saved = saved.clone() if saved.data_ptr() % LINE else saved

        def run(request: Request, tensors: Tensors, seeds: Tensors) -> Any:
            given, weights = (
                compress(tensors[:split], reads),
                compress(tensors[split:], reads[split:]),
            )
            present = [seed for seed in seeds if seed is not None]
            return self._attempt(routine, saved, request, [*given, *present, *weights])

        made = run(request, tensors, seeds)
        if made is None:
            # The gradient of a sum is one number, broadcast, and is the usual reason.
            seeds = [seed if seed is None else readable(seed, Use.INPUT) for seed in seeds]
            made = run(request, tensors, seeds)
        if made is None:
            made = run(self._checked(request, tensors), self._readable(tensors), seeds)
        if made is None:
            raise ArgumentError("the cotangents or the saved values do not fit the forward call.")
        return [reduce(torch.add, [made[i] for i in each]) if each else None for each in shares]

    def interpret(self, request: Request, tensors: Tensors) -> list[Tensor]:
        """The results, by PyTorch's own operations."""
        device = device_of(tensors)
        plan, library = (
            self.check(request, tensors, device),
            TorchLibrary(self._setting.dtype, device),
        )
        program = Interpreted(self._network.program(self._setting.backend), library)
        made = program.routine(self.axes, self._formals)(None, None, *plan.request, *tensors)
        return list(made or ())

    def sizes(self, request: Request, tensors: Tensors) -> dict[str, Any]:
        """The steps and batch, or for ragged rows the total and batch. They may be symbolic."""
        if self.axes is not RAGGED:
            return {"steps": request.steps, "batch": request.batch}
        values: Any = tensors[0]
        if request.offsets is not None:
            batch = request.offsets.shape[0] - 1
        else:
            batch = request.step_sizes[0].item() if request.batch is None else request.batch
        return {"total": values.shape[0], "batch": batch}

    def check(
        self, request: Request, tensors: Tensors, device: torch.device | None = None
    ) -> RowPlan:
        numbers = Request(*[to_numpy(x) if isinstance(x, Tensor) else x for x in request])
        total = len(tensors[0]) if self.axes is RAGGED else None  # type: ignore[arg-type]
        plan = RowPlan.of(self.axes, numbers, total)
        sizes = {"batch": plan.batch, **dict(zip(self.axes, plan.shape, strict=True))}
        for number, (formal, tensor) in enumerate(zip(self.given, tensors, strict=True)):
            name = f"the network's array {number}"
            if tensor is not None:
                check_tensor(name, tensor, shape_of(formal, sizes), self.dtype, device)
            elif formal.use is not Use.OPTIONAL:
                raise ArgumentError(f"{name} is None.")
        return plan

    def _readable(self, tensors: Tensors) -> list[Tensor | None]:
        pairs = zip(tensors, self.given, strict=True)
        return [x if x is None else readable(x, formal.use) for x, formal in pairs]


class GpuJob(Job):
    def _kernels(self, backend: str) -> Setting:
        from recurra.backends.gpu.executable import GpuBackend

        halved = json.loads(self.text)["triton"] == "bfloat16"
        return self._setting._replace(backend=GpuBackend(halved))

    def _attempt(
        self, routine: Routine, saved: Any, request: Request, tensors: Tensors
    ) -> list[Tensor] | None:
        made = routine(device_of([saved, *tensors]), saved, *request, *tensors)
        return None if made is None else list(made)

    def _checked(self, request: Request, tensors: Tensors) -> Request:
        self.check(request, tensors, device_of(tensors))
        return request


@lru_cache(maxsize=256)
def job_of(text: str) -> Job:
    return (GpuJob if '"triton":' in text else Job)(text)


@lru_cache(maxsize=256)
def job_for(network: Network, setting: Setting) -> Job:
    return job_of(description.write(network, setting))


def shape_of(formal: Formal, sizes: dict[str, Any]) -> tuple[Any, ...]:
    return tuple([sizes[size] if isinstance(size, str) else size for size in formal.shape])
