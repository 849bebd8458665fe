"""Run some scans side by side: allocate their matrices, and launch products and kernels in turn."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from recurra.arrays import round_up
from recurra.backends.gpu import packing, passes, replay
from recurra.backends.gpu.blueprint import Blueprint, Height, Matrix, Product
from recurra.backends.gpu.kernels import Grid, Kernel
from recurra.backends.gpu.resident import emit_resident
from recurra.backends.gpu.rows import DeviceRows
from recurra.backends.gpu.tiling import power_of_two
from recurra.compiler.program import Buffer
from recurra.compiler.stages import Phase, Place
from recurra.sharing import Recent

# So many programs fill the largest cards.
_ENOUGH_PROGRAMS = 8192
# Not timed. Recording launches 44 steps, which a stream of a few at a time should not pay for.
_LEAST_REPLAYED_STEPS = 4
_RECENT_RECORDINGS = 4


class Call(NamedTuple):
    rows: DeviceRows
    reverse: bool
    arrays: Mapping[Buffer, Tensor]
    dtype: torch.dtype
    device: torch.device
    stream: int

    def launch(self, kernel: Kernel, grid: Grid, arguments: Sequence[int]) -> None:
        kernel.launch(grid, arguments, self.device.index, self.stream)


class Kernels:
    def __init__(self, blueprint: Blueprint, adds: bool) -> None:
        tiling, steps = blueprint.tiling, blueprint.actions[Phase.STEP]
        self.actions: dict[Phase, list[Product | Kernel]] = {}
        for phase, actions in blueprint.actions.items():
            emit = partial(passes.emit_cells, blueprint)
            if phase is Phase.STEP and tiling:
                emit = partial(emit_resident, blueprint, tiling)
            elif phase is Phase.STEP:
                emit = partial(passes.emit_step, blueprint)
            self.actions[phase] = [emit(x) if isinstance(x, list) else x for x in actions]
        # A step's last kernel and the next step's first can be one. It also ends the last step.
        self.closing = None
        match steps:
            case [list() as first, *_, list() as last]:
                self.closing = passes.emit_step(blueprint, first, last)
                self.actions[Phase.STEP] = [self.closing, *self.actions[Phase.STEP][1:-1]]
        self.beginning = passes.emit_beginning(blueprint) if steps and not tiling else None
        products = [x for stage in blueprint.schedule.stages for x in blueprint.products[stage]]
        self.packing = packing.emit_packing(blueprint, products) if products else None
        self.unpacking = packing.emit_unpacking(blueprint, adds) if blueprint.outers else None

    def __iter__(self) -> Iterator[Kernel]:
        copies = (each.kernel for each in (self.packing, self.unpacking) if each)
        every = chain(*self.actions.values(), copies, [self.beginning])
        return (each for each in every if isinstance(each, Kernel))


class _Stepper(NamedTuple):
    """The memory of the steps, for some number of sequences."""

    capacity: int
    matrices: dict[Matrix, Tensor]
    table: Tensor
    graphs: replay.Graphs | None = None


class Launcher:
    def __init__(self, blueprint: Blueprint, adds: bool) -> None:
        self.blueprint, self._sides = blueprint, len(blueprint.scans)
        # The first pass finds which values are read from memory, and the second stores those.
        Kernels(blueprint, adds)
        self.kernels = Kernels(blueprint, adds)
        self._ports = [list(blueprint.ports(scan).values()) for scan in blueprint.scans]
        self._recordings = Recent[object, _Stepper](_RECENT_RECORDINGS)

    def run(self, call: Call) -> None:
        if self.kernels.beginning is None:
            self._run(call, None)
        elif call.rows.steps < _LEAST_REPLAYED_STEPS or not replay.can_record(call.device):
            self._run(call, self._stepper(call, call.rows.batch))
        else:
            with replay.lock:
                self._run(call, self._recorded(call))

    def _allocate(self, matrix: Matrix, call: Call, sequences: int) -> Tensor:
        height, stride = matrix.height, matrix.stride
        if height is Height.CELLS:
            height = call.rows.batch if self.blueprint.scan.once else call.rows.cells
        sides = self._sides * (1 + (height is Height.SEQUENCES))
        height = height if isinstance(height, int) else sequences
        dtype = torch.bfloat16 if matrix.halved else call.dtype
        shape, strides = (sides, height, matrix.width), (height * stride, stride, 1)
        return torch.empty_strided(shape, strides, dtype=dtype, device=call.device)

    def _stepper(self, call: Call, capacity: int) -> _Stepper:
        blueprint = self.blueprint
        matrices = {x: self._allocate(x, call, capacity) for x in blueprint.matrices if x.in_step}
        size = len(blueprint.parameters.names) + 1
        return _Stepper(
            capacity, matrices, torch.empty(size, dtype=torch.int64, device=call.device)
        )

    def _recorded(self, call: Call) -> _Stepper:
        """Batches of about the same size share graphs."""
        batch = call.rows.batch
        capacity = round_up(batch, min(power_of_two(batch), max(8, power_of_two(batch) // 8)))
        key = (capacity, call.device, call.stream, torch.backends.cuda.matmul.fp32_precision)
        if (found := self._recordings.get(key)) is None:
            with torch.inference_mode(False):  # What is made in that mode is read-only outside it.
                found = self._stepper(call, capacity)
                graphs = replay.Graphs(partial(self._step, call, found), found.table)
            found = found._replace(graphs=graphs)
            self._recordings.keep(key, found)
        return found

    def _step(self, call: Call, stepper: _Stepper, offset: int, stream: int) -> None:
        half = slice(offset % 2 * self._sides, (offset % 2 + 1) * self._sides)
        for action in self.kernels.actions[Phase.STEP]:
            if isinstance(action, Kernel):
                grid, arguments = (
                    (stepper.capacity, 1, self._sides),
                    (stepper.table.data_ptr(), offset),
                )
                action.launch(grid, arguments, call.device.index, stream)
            else:
                matrices = (action.operand, action.weights, action.result)
                operand, weights, result = (stepper.matrices[each] for each in matrices)  # type: ignore[index]
                _multiply(operand[half], weights, result[half])

    def _arguments(
        self, call: Call, matrices: Mapping[Matrix, Tensor], stepper: _Stepper | None
    ) -> list[int]:
        arguments = [*call.rows, stepper.table.data_ptr() if stepper else 0]
        arguments += [matrices[x].data_ptr() if x.width else 0 for x in self.blueprint.matrices]
        batch, itemsize, arrays = call.rows.batch, call.dtype.itemsize, call.arrays
        for scan, ports in zip(self.blueprint.scans, self._ports, strict=True):
            arguments.append(int(scan.reverse != call.reverse))
            for port in ports:
                if port is None or (array := arrays.get(port.buffer)) is None:
                    arguments.append(0)
                else:
                    first = port.layer * batch * port.buffer.width + port.column
                    arguments.append(array.data_ptr() + first * itemsize)
        return arguments

    def _run(self, call: Call, stepper: _Stepper | None) -> None:
        blueprint, kernels, sides = self.blueprint, self.kernels, self._sides
        steps, batch = call.rows.steps, call.rows.batch
        matrices = dict(stepper.matrices) if stepper else {}
        for matrix in blueprint.matrices:
            if matrix.width and matrix not in matrices:
                matrices[matrix] = self._allocate(matrix, call, batch)
        arguments = self._arguments(call, matrices, stepper)
        turns = 1 if blueprint.scan.once else min(steps, -(-_ENOUGH_PROGRAMS // batch))

        def take(phase: Phase, grid: Grid) -> None:
            for action in kernels.actions[phase]:
                if isinstance(action, Kernel):
                    call.launch(action, grid, arguments)
                else:
                    operand = action.operand
                    left = (
                        matrices[operand]
                        if isinstance(operand, Matrix)
                        else self._in_place(call, operand, action.depth)
                    )
                    _multiply(left, matrices[action.weights], matrices[action.result])  # type: ignore[index]

        if kernels.packing:
            call.launch(kernels.packing.kernel, (kernels.packing.programs, 1, sides), arguments)
        take(Phase.BEFORE, (batch, turns, sides))
        if stepper and kernels.beginning:
            call.launch(kernels.beginning, (stepper.capacity, 1, sides), arguments)
            if stepper.graphs:
                stepper.graphs.replay(steps)
            for step in range(0 if stepper.graphs else steps):
                self._step(call, stepper, step, call.stream)
            if kernels.closing and not (stepper.graphs and steps % 2):
                table, offset = stepper.table.data_ptr(), 0 if stepper.graphs else steps
                call.launch(kernels.closing, (stepper.capacity, 1, sides), (table, offset))
        else:
            take(Phase.STEP, (batch, 1, sides))
        take(Phase.AFTER, (batch, turns, sides))
        for left, right, result, _ in blueprint.outers:
            _multiply(matrices[left].mT, matrices[right], matrices[result])
        if kernels.unpacking:
            call.launch(kernels.unpacking.kernel, (kernels.unpacking.programs, 1, sides), arguments)

    def _in_place(self, call: Call, place: Place, width: int) -> Tensor:
        buffer, column, _ = self.blueprint.scan.inputs[place.number]
        array, height = call.arrays[buffer], call.rows.cells if buffer.per_step else call.rows.batch
        first = array.storage_offset() + column + place.column
        return array.as_strided((self._sides, height, width), (0, buffer.width, 1), first)


def _multiply(left: Tensor, right: Tensor, result: Tensor) -> None:
    if left.dtype is result.dtype:
        torch.bmm(left, right, out=result)
    else:
        torch.bmm(left, right, result.dtype, out=result)
