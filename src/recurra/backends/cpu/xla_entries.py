"""Tell the door for XLA how to run a program on buffers of known shapes."""

from __future__ import annotations

import ctypes
import hashlib
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.arrays import DType, Shape, round_up
from recurra.backends.cpu import libraries, xla
from recurra.backends.cpu.blueprint import LINE
from recurra.backends.cpu.executable import CpuExecutable
from recurra.backends.cpu.planning import most_plan_bytes
from recurra.backends.cpu.records import Fixed
from recurra.backends.cpu.routines import frame_axes, request_formals
from recurra.backends.cpu.xla_door import (
    BUCKETS,
    STAMP_SIZE,
    WORKSPACE_ALIGNMENT,
    Entry,
    Place,
    Registry,
    Role,
)
from recurra.backends.interface import Formal, Use
from recurra.sequences import RAGGED, Axes, Extent
from recurra.sharing import fork_safe_lock

_BYTE = np.dtype(np.uint8)
_ROLES = {Use.OUTPUT: Role.PADDED, Use.SUM: Role.SUM}
_MISSING = (
    "recurra: this computation calls kernels that this process has not prepared. They are not "
    "part of a serialised computation, so trace and lower the function again here."
)
_MISFIT = "recurra: the buffers of this call are not those that its kernels were prepared for."
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class RowBounds(NamedTuple):
    """All that is known of a call's rows before it runs."""

    axes: Axes
    reverse: bool
    steps: int  # Of ragged rows, the most that a sequence may have.
    batch: int
    total: int | None  # Of ragged rows.

    @property
    def sizes(self) -> dict[Any, Any]:
        """By the names that formals give them."""
        named = {"steps": self.steps, "batch": self.batch, "total": self.total}
        return named | {"bounds": self.batch + 1}

    @property
    def cells(self) -> int:
        return self.steps * self.batch if self.total is None else self.total

    @property
    def extent(self) -> Extent:
        """With every row taken, and ragged lengths as if they were spread evenly."""
        spread = -(-2 * self.cells // max(1, self.batch))
        return Extent(min(self.steps, spread) if self.total else self.steps, self.batch, self.cells)

    def shape(self, formal: Formal) -> Shape:
        sizes = self.sizes
        return tuple([sizes.get(size, size) for size in formal.shape])


class Operand(NamedTuple):
    """A buffer that the caller gives. If it is `shared`, all samples read the same one."""

    dtype: DType
    shared: bool


class Prepared(NamedTuple):
    """The results are those that the formals make, the saved values if any, and the workspace."""

    digest: int
    workspace: int


class _Table:
    """XLA may run a computation at any time, even while Python shuts down, so nothing is freed."""

    def __init__(self) -> None:
        library = libraries.xla_door()
        self.handler, self.add = library.address("handle"), _FUNCTION(library.address("add"))
        self.known: dict[int, Prepared] = {}
        self.kept: list[object] = [library]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.kept))
        registry = Registry.pack(
            buckets=self.hold(bytes(BUCKETS * ctypes.sizeof(ctypes.c_int64))),
            missing=self.hold(_MISSING.encode()),
            misfit=self.hold(_MISFIT.encode()),
            memset=_address(ctypes.memset),
            madvise=_address(ctypes.CDLL(None).madvise) if sys.platform == "linux" else 0,
        )
        _FUNCTION(library.address("open"))(self.hold(registry))

    def hold(self, data: bytes) -> int:
        self.kept.append(buffer := ctypes.create_string_buffer(data))
        return ctypes.addressof(buffer)


_lock, _tables = fork_safe_lock(), list[_Table]()


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _table() -> _Table:
    """Of two that threads make at once, both use the first."""
    if not _tables:
        _tables.append(_Table())
    return _tables[0]


def handler() -> int:
    """The address of the function to register with XLA."""
    return _table().handler


def saved_bytes(size: int) -> int:
    """Those of the buffer for saved values of some size. Each sample's starts on a whole line."""
    return STAMP_SIZE + round_up(size, LINE)


def prepare(
    name: str,
    executable: CpuExecutable,
    formals: Sequence[Formal | None],
    rows: RowBounds,
    threads: int,
    samples: int,
    operands: Sequence[Operand | None],
) -> Prepared:
    """Compile what a call needs, and add its entry. `name` must tell its program from any other.

    `operands` are the lengths, offsets, mask and resets, then the saved values, then one for each
    formal that is given.
    """
    variant = executable.variant
    whole = (name, variant.target.name, variant.dtype, formals, rows, threads, samples, operands)
    digest = int.from_bytes(hashlib.sha256(repr(whole).encode()).digest()[:8]) >> 1
    table = _table()
    if (found := table.known.get(digest)) is not None:
        return found
    lengths, _, mask, _, saved, *given = operands
    may_skip = lengths is not None or mask is not None
    launch, descriptor = executable.bounded_launch(
        rows.extent, rows.steps, may_skip, rows.reverse, threads
    )
    plan, room = round_up(launch.workspace, LINE), most_plan_bytes(rows.batch, rows.cells)
    workspace = WORKSPACE_ALIGNMENT + plan + room

    def place(frame: int, formal: Formal, operand: Operand, role: Role, refusal: int = 0) -> bytes:
        shape, itemsize = rows.shape(formal), operand.dtype.itemsize
        kind, elements = operand.dtype.kind.replace("u", "b"), math.prod(shape)
        outer, inner = (
            math.prod(shape[axis + 1 :]) * itemsize if axis >= 0 else 0
            for axis in frame_axes(formal, kind)
        )
        return Place.pack(
            frame=frame,
            role=role,
            dtype=xla.TYPE_CODES[operand.dtype],
            elements=elements * (1 if operand.shared else samples),
            length=elements * itemsize,
            stride=0 if operand.shared else elements * itemsize,
            outer=outer,
            inner=inner,
            refusal=refusal,
        )

    arguments, results, remaining = [], [], iter(given)
    for (frame, formal, kind), operand in zip(
        request_formals(rows.axes), operands[:4], strict=False
    ):
        if operand and kind == "b" and operand.dtype == _BYTE:
            text = f"recurra: {frame.name.lower()} holds a number other than 0 and 1."
            arguments.append(place(frame, formal, operand, Role.FLAGS, table.hold(text.encode())))
        elif operand:
            arguments.append(place(frame, formal, operand, Role.PLAIN))
    block = Formal((saved_bytes(launch.saved),), Use.FINAL)
    if saved:
        arguments.append(place(Fixed.SAVED, block, saved, Role.SAVED))
    for number, each in enumerate(formals, len(Fixed)):
        if each and each.use.is_made:
            made = Operand(variant.dtype, shared=False)
            results.append(place(number, each, made, _ROLES.get(each.use, Role.PLAIN)))
        elif each and (operand := next(remaining)):
            arguments.append(place(number, each, operand, Role.PLAIN))
    if executable.program.saves:
        results.append(place(Fixed.SAVED, block, Operand(_BYTE, shared=False), Role.SAVED))
    scratch = Formal((workspace,), Use.FINAL)
    results.append(place(Fixed.WORKSPACE, scratch, Operand(_BYTE, shared=True), Role.WORKSPACE))

    runtime = libraries.runtime(variant.target, variant.dtype).library
    entry = Entry.pack(
        following=0,
        digest=digest,
        call=table.hold(launch.call),
        samples=samples,
        steps=-1 if rows.axes is RAGGED else rows.steps,
        total=-1 if rows.total is None else rows.total,
        frame_count=len(Fixed) + len(formals),
        arguments=table.hold(b"".join(arguments)),
        argument_count=len(arguments),
        results=table.hold(b"".join(results)),
        result_count=len(results),
        plan=plan,
        plan_room=room,
        refusal=table.hold(_refusal(rows).encode()),
        **{each: runtime.address(each) for each in ("plan_size", "plan_rows", "run")},
    )
    with _lock:
        table.kept += (descriptor, runtime)
        table.add(table.hold(entry))
        return table.known.setdefault(digest, Prepared(digest, workspace))


def _refusal(rows: RowBounds) -> str:
    if rows.axes is not RAGGED:
        return f"recurra: lengths holds a number outside 0 to steps={rows.steps}."
    return (
        f"recurra: offsets must rise from 0 to the {rows.total} rows, by at most "
        f"steps={rows.steps} at a time, and be the same in every Ragged of a call."
    )
