"""Describe a program to the runtime, as linked records."""

import ctypes
import os
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate, starmap, zip_longest

from recurra.arrays import round_up
from recurra.backends.cpu import libraries, prefetch
from recurra.backends.cpu.arenas import Arena
from recurra.backends.cpu.blueprint import GROUP, LINE, Blueprint, Pack
from recurra.backends.cpu.ir import WORD
from recurra.backends.cpu.kernel import PHASES
from recurra.backends.cpu.records import (
    CarryRecord,
    ChainRecord,
    Cursor,
    Fixed,
    PackRecord,
    PortRecord,
    ProgramRecord,
    ScanRecord,
    Strides,
    Tables,
    WeightRecord,
)
from recurra.backends.cpu.split import row_cycles, streaming_cycles
from recurra.compiler import chains
from recurra.compiler.program import Buffer, Home, Port, Program, Scan, marks_for
from recurra.compiler.views import are_a_tiling


class Descriptor:
    """The records and kernels of one program, and the sizes of the memory that a call needs."""

    def __init__(
        self,
        program: Program,
        blueprints: Mapping[Scan, Blueprint],
        itemsize: int,
    ) -> None:
        self._itemsize = itemsize
        self._kernels = {each: libraries.kernel(each) for each in blueprints.values()}
        self._tables: list[ctypes.Array[ctypes.c_char]] = []
        arrays = (*program.arguments, *program.weights)
        self._frames = {buffer: index for index, buffer in enumerate(arrays, len(Fixed))}
        blocks = [chains.chains(block) for block in chains.blocks(program.layers)]
        every = [chain for block in blocks for chain in block]
        passing = chains.passing(every)
        written = (port.buffer for scan in program.scans for port in scan.written)
        whole = (each for each in written if each.home is Home.TEMPORARY and each not in passing)
        self._marks = {scan: scan.marks or marks_for(scan) for scan in program.scans}
        windowed = (scan for chain in filter(chains.has_windows, every) for scan in chain)
        unsaved = (self._marks[scan] for scan in windowed if not scan.marks)
        self.temporary, self.saved = Arena(whole, itemsize), Arena(program.saved, itemsize)
        self.passing = Arena((*passing, *unsaved), itemsize)
        self.longest_chain = max(map(len, every), default=0)
        self.largest_packed = max((each.packed_size for each in blueprints.values()), default=0)
        self.packed_at: dict[Scan, int] = {}
        self.packed_size = self.thread_size = 0
        gradients = program.gradient_views
        sizes = (round_up(each.width * itemsize, LINE) for each in gradients)
        *offsets, self.private_size = accumulate(sizes, initial=0)
        self._private = dict(zip(gradients, offsets, strict=True))
        self.tiles_gradients = all(are_a_tiling(views, x.width) for x, views in gradients.items())
        records = (
            ChainRecord.pack(
                scans=self._table(self._scan(scan, blueprints[scan]) for scan in chain),
                scan_count=len(chain),
                direction=direction,
                ends_block=chain is block[-1],
                has_windows=chains.has_windows(chain),
                unwinds=chain[0].unwinds,
            )
            for block in blocks
            for direction, chain in enumerate(block)
        )
        record = ProgramRecord.pack(
            chains=self._table(records),
            chain_count=len(every),
            thread_size=self.thread_size,
            gradients=self._table(self._weight(each, each) for each in gradients),
            gradient_count=len(gradients),
            private_size=self.private_size,
            **_thread_functions(),
        )
        self.address = self._table([record])

    def _table(self, records: Iterable[bytes]) -> int:
        self._tables.append(ctypes.create_string_buffer(b"".join(records)))
        return ctypes.addressof(self._tables[-1])

    def _lines(self, port: Port) -> int:
        return (port.buffer.width - port.column) * self._itemsize // LINE + 1

    def _port(self, port: Port) -> bytes:
        buffer = port.buffer
        if buffer.home is Home.CALLER:
            frame = self._frames[buffer]
            place = {"row_size": 0, "rows_before": 0, "sequences_before": 0}
        elif buffer.home is Home.SAVED:
            frame, place = Fixed.SAVED, self.saved.places[buffer]
        elif buffer in self.passing.places:
            frame, place = Fixed.PASSING, self.passing.places[buffer]
        else:
            frame, place = Fixed.WORKSPACE, self.temporary.places[buffer]
        column = port.column * self._itemsize
        return PortRecord.pack(
            frame=frame,
            lines=self._lines(port),
            column=column,
            layer=port.layer,
            per_step=buffer.per_step,
            **place,
        )

    def _carries(self, scan: Scan, blueprint: Blueprint) -> Iterable[bytes]:
        marked = WORD
        for carry, node, rows in zip(scan.carries, scan.step.states, blueprint.states, strict=True):
            ports = {name: getattr(carry, name) for name in ("initial", "final", "reset", "spill")}
            yield CarryRecord.pack(
                **{
                    name: self._table([self._port(port)]) if port else 0
                    for name, port in ports.items()
                },
                persistent=carry.persistent,
                width=node.width,
                offset=rows.offset,
                stride=rows.stride,
                marked=marked,
            )
            marked += node.width * self._itemsize

    def _weight(self, weight: Buffer, gradient: Buffer | None) -> bytes:
        return WeightRecord.pack(
            frame=self._frames[weight],
            gradient_frame=self._frames[gradient] if gradient else 0,
            private=self._private[gradient] if gradient else 0,
            width=weight.width,
        )

    def _scan(self, scan: Scan, blueprint: Blueprint) -> bytes:
        ports = (*scan.inputs, *scan.outputs)
        # Stores keep up by themselves, unless the saved values multiply them.
        prefetched = ports if self.saved.places else scan.inputs
        lines = sum(map(self._lines, prefetched))
        words = {
            "rows": blueprint.chunk * (len(ports) + 1),
            "weights": len(scan.weights),
            "gradients": len(scan.weights),
            "cursors": GROUP * len(Cursor.fields),
            "origins": GROUP * len(ports),
            "strides": len(ports) * len(Strides.fields),
            "sizes": blueprint.chunk,
            "queue_start": prefetch.queue_entries(blueprint.deepest_tile, GROUP * lines),
        }
        *offsets, end = accumulate(
            (n * WORD for n in words.values()), initial=blueprint.scratch_size
        )
        marks = self.saved if scan.marks else self.passing
        record = ScanRecord.pack(
            **{phase: self._kernels[blueprint].address(phase) for phase in PHASES},
            reverse=scan.reverse,
            adjoint=scan.adjoint,
            once=scan.once,
            replays=scan.replays,
            saves_marks=scan.marks is not None,
            mark=marks.marks.get(self._marks[scan], 0),
            mark_stride=marks.per_mark,
            ports=self._table(map(self._port, ports)),
            port_count=len(ports),
            prefetched=len(prefetched),
            carries=self._table(self._carries(scan, blueprint)),
            carry_count=len(scan.carries),
            packs=self._table(pack_record(each, self._itemsize) for each in blueprint.packs),
            pack_parts=blueprint.pack_parts,
            pack_count=len(blueprint.packs),
            weights=self._table(starmap(self._weight, zip_longest(scan.weights, scan.gradients))),
            weight_count=len(scan.weights),
            packed=self.packed_size,
            deepest_tile=blueprint.deepest_tile,
            tile=blueprint.tile_rows,
            chunk=blueprint.chunk,
            state_size=blueprint.state_size,
            row_cycles=int(row_cycles(blueprint)),
            step_cycles=streaming_cycles(blueprint),
            tables=self._table([Tables.pack(**dict(zip(words, offsets, strict=True)))]),
        )
        self.thread_size = max(self.thread_size, round_up(end, 2 * LINE))
        self.packed_at[scan] = self.packed_size
        self.packed_size += blueprint.packed_size
        return record


def pack_record(pack: Pack, itemsize: int) -> bytes:
    view = pack.view
    return PackRecord.pack(
        slot=view.slot,
        source=view.offset * itemsize,
        depth=view.shape[0],
        width=view.shape[1],
        source_depth_stride=view.strides[0] * itemsize,
        source_column_stride=view.strides[1] * itemsize,
        destination=pack.offset,
        depth_stride=pack.depth_stride,
        vector_stride=pack.vector_stride,
        panel_vectors=pack.panel_vectors,
        panel_stride=pack.panel_stride,
    )


@cache
def _thread_functions() -> dict[str, int]:
    functions = {
        "create_thread": "pthread_create",
        "join_thread": "pthread_join",
        "yield_thread": "sched_yield",
    }
    addresses = dict.fromkeys(functions, 0)
    if os.name == "posix":
        process = ctypes.CDLL(None)
        for field, name in functions.items():
            addresses[field] = ctypes.cast(process[name], ctypes.c_void_p).value or 0
    return addresses
