"""A program compiled for a GPU. It takes PyTorch tensors, and runs on their device's stream."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from recurra.arrays import DType, round_up
from recurra.backends.gpu import explain
from recurra.backends.gpu.blueprint import Blueprint, stages_of
from recurra.backends.gpu.kernels import load_all
from recurra.backends.gpu.launches import Call, Launcher
from recurra.backends.gpu.rows import DeviceRows, plan_rows
from recurra.backends.gpu.tiling import choose_tiling, is_resident, step_weights
from recurra.backends.interface import Formal, Routine, Use
from recurra.compiler.program import Buffer, Home, Program, Scan
from recurra.compiler.views import are_a_tiling
from recurra.errors import ArgumentError
from recurra.sequences import RAGGED, Axes, Extent, split_request
from recurra.sharing import lazy

_LINE = 64


@dataclass(frozen=True)
class GpuBackend:
    halved: bool = False  # Whether cuBLAS multiplies in bfloat16.
    optimises = declines = True

    def compile(self, program: Program, dtype: DType) -> GpuExecutable:
        return GpuExecutable(program, dtype, self.halved)

    def freeze(self, *arguments: object) -> NoReturn:
        raise ArgumentError("the back end is triton, but frozen layers run on the CPU.")


class Twins:
    """Scans that run side by side, in one of two forms. Each is emitted when first chosen."""

    def __init__(self, scans: Sequence[Scan], dtype: DType, halved: bool, adds: bool) -> None:
        self.scans, self._blueprint, self._adds = (
            scans,
            partial(Blueprint, scans, dtype, halved),
            adds,
        )
        schedule = stages_of(scans[0])
        self.tiling = choose_tiling(scans[0].step, schedule, dtype.itemsize)
        self.weight_bytes = step_weights(schedule) * dtype.itemsize

    @lazy
    def resident(self) -> Launcher:
        return Launcher(self._blueprint(self.tiling), self._adds)

    @lazy
    def stepwise(self) -> Launcher:
        return Launcher(self._blueprint(None), self._adds)

    def launcher(self, batch: int) -> Launcher:
        fits = self.tiling and is_resident(self.weight_bytes, batch * len(self.scans))
        return self.resident if fits else self.stepwise


class GpuExecutable:
    def __init__(self, program: Program, dtype: DType, halved: bool) -> None:
        self._program, self._dtype = program, dtype
        self._type: torch.dtype = getattr(torch, dtype.name)
        self._gradients = program.gradient_views
        self._adds = not all(are_a_tiling(views, x.width) for x, views in self._gradients.items())
        self.twins: list[Twins] = []
        for layer in program.layers:
            alike = defaultdict(list)
            for scan in layer:
                alike[_likeness(scan)].append(scan)
            self.twins += (Twins(each, dtype, halved, self._adds) for each in alike.values())
        # A temporary buffer is allocated before its first user, and freed after its last.
        self._temporaries = [
            {
                port.buffer
                for scan in twins.scans
                for port in (*scan.inputs, *scan.written)
                if port.buffer.home is Home.TEMPORARY
            }
            for twins in self.twins
        ]
        self._last_user = {x: i for i, buffers in enumerate(self._temporaries) for x in buffers}
        self._loaded: set[tuple[torch.device, tuple[Launcher, ...]]] = set()

    def routine(self, axes: Axes, formals: Sequence[Formal | None]) -> Routine:
        buffers = self._program.arguments + self._program.weights
        pairs = [(x, formal) for x, formal in zip(buffers, formals, strict=True) if formal]
        given, made = ([x for x in pairs if x[1].use.is_made == is_made] for is_made in (0, 1))
        return partial(self._run, axes, given, made)

    def explain(self, extent: Extent) -> str:
        launchers = [twins.launcher(extent.batch) for twins in self.twins]
        return explain.describe(launchers, self._dtype)

    def _run(
        self,
        axes: Axes,
        given: list[tuple[Buffer, Formal]],
        made: list[tuple[Buffer, Formal]],
        device: torch.device,
        saved: Tensor | None,
        *flat: Any,
    ) -> tuple[Any, ...] | None:
        """A device takes the place of the threads. The request's arrays must be tensors."""
        if not isinstance(device, torch.device):
            raise ArgumentError("the back end is triton, which takes only PyTorch's tensors.")
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self._run(axes, given, made, device, saved, *flat)
        program, dtype, (request, tensors) = self._program, self._type, split_request(flat)
        is_backward = bool(saved is not None and not program.saves)
        total = len(tensors[0]) if axes is RAGGED and not is_backward else None
        rows, _tables = plan_rows(axes, request, total, device, checks=not is_backward)
        sizes = {"steps": rows.steps, "batch": rows.batch, "total": rows.cells}
        arrays: dict[Buffer, Tensor] = {}
        for (buffer, (shape, use)), tensor in zip(given, tensors, strict=True):
            if tensor is None and use is Use.OPTIONAL:
                continue
            if not _fits(tensor, tuple([sizes.get(x, x) for x in shape]), dtype, device):  # type: ignore[arg-type]
                return None
            arrays[buffer] = tensor if tensor.is_contiguous() else tensor.contiguous()
        results = []
        for buffer, (shape, use) in made:
            zeroed = use is Use.SUM or (
                buffer in self._gradients and (self._adds or not rows.batch)
            )
            allocate = torch.zeros if zeroed else torch.empty
            arrays[buffer] = allocate([sizes.get(x, x) for x in shape], dtype=dtype, device=device)  # type: ignore[arg-type]
            results.append(arrays[buffer])
        if program.saves or is_backward:
            saved = self._place_saved(saved, rows, arrays, device)
            if saved is None:
                return None
        stream = torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
        call = Call(rows, request.reverse, arrays, dtype, device, stream)
        for number, launcher in enumerate(self._launchers(rows.batch, device)):
            for buffer in self._temporaries[number] - arrays.keys():
                arrays[buffer] = torch.empty(_size(buffer, rows), dtype=dtype, device=device)
            launcher.run(call)
            for buffer in self._temporaries[number]:
                if self._last_user[buffer] == number:
                    del arrays[buffer]
        return (*results, saved) if program.saves else tuple(results)

    def _launchers(self, batch: int, device: torch.device) -> tuple[Launcher, ...]:
        launchers = tuple([twins.launcher(batch) for twins in self.twins if batch])
        if (device, launchers) not in self._loaded:
            load_all((kernel for each in launchers for kernel in each.kernels), device)
            self._loaded.add((device, launchers))
        return launchers

    def _place_saved(
        self,
        saved: Tensor | None,
        rows: DeviceRows,
        arrays: dict[Buffer, Tensor],
        device: torch.device,
    ) -> Tensor | None:
        """The bytes that hold the saved buffers. None if those that were given do not fit."""
        buffers, itemsize = self._program.saved, self._type.itemsize
        sizes = [round_up(_size(each, rows), _LINE // itemsize) for each in buffers]
        if saved is None:
            saved = torch.empty(sum(sizes) * itemsize, dtype=torch.uint8, device=device)
        elif not _fits(saved, (len(saved),), torch.uint8, device) or not saved.is_contiguous():
            return None
        if (spare := len(saved) // itemsize - sum(sizes)) < 0:
            return None
        arrays |= zip(buffers, saved.view(self._type).split([*sizes, spare]), strict=False)
        return saved


def _size(buffer: Buffer, rows: DeviceRows) -> int:
    return buffer.width * (rows.cells if buffer.per_step else rows.batch)


def _fits(tensor: Any, shape: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.dtype is dtype
        and tensor.layout is torch.strided
        and tensor.shape == shape
        and tensor.device == device
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def _likeness(scan: Scan) -> Hashable:
    """All that its kernels depend on."""
    ports = Blueprint.ports(scan).values()
    shapes = tuple(port and (port.buffer.width, port.buffer.per_step) for port in ports)
    persistent = tuple(carry.persistent for carry in scan.carries)
    return scan.step, shapes, persistent, scan.adjoint, scan.once
