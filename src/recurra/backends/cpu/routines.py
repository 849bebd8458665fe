"""Describe a routine's arrays to the door, and make it a function that Python can call."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from recurra.arrays import DType
from recurra.backends.cpu import cpython, memory
from recurra.backends.cpu.door import FormalRecord, Launch, RoutineRecord
from recurra.backends.cpu.exchange import Exchange
from recurra.backends.cpu.loader import Library
from recurra.backends.cpu.records import Fixed, Sizes
from recurra.backends.interface import Formal, Routine, Use
from recurra.sequences import FRAME, RAGGED, Axes

_NAMED: dict[Any, int] = {name: i for i, name in enumerate(Sizes.fields, -len(Sizes.fields))}
_ALONG_BATCH = ("batch", "total")


def request_formals(axes: Axes) -> list[tuple[Fixed, Formal, str]]:
    """The frame of each of a request's arrays, its formal, and the kind of its numbers."""
    arrays = (
        (Fixed.LENGTHS, ("batch",), "i"),
        (Fixed.OFFSETS, ("bounds",), "i"),
        (Fixed.MASK, axes, "b"),
        (Fixed.RESETS, axes, "b"),
        (Fixed.STEP_SIZES, ("steps",), "i"),
        (Fixed.ORDER, ("batch",), "i"),
    )
    return [(frame, Formal(shape, Use.OPTIONAL), kind) for frame, shape, kind in arrays]


def frame_axes(formal: Formal, kind: str) -> tuple[int, int]:
    """The axes that give an array's outer and inner stride; negative for none."""
    along = _ALONG_BATCH if kind != "i" else formal.shape
    named = [axis for axis, size in enumerate(formal.shape) if size in along]
    if not named:
        return -1, -1
    return 1 - named[0] if len(formal.shape) - (kind == "f") == 2 else named[0], named[0]


class Door:
    """A loaded runtime. Its routines hold it, and so its machine code."""

    def __init__(self, library: Library, dtype: DType) -> None:
        self.library, self._dtype = library, dtype

    def routine(
        self,
        axes: Axes,
        formals: Sequence[Formal | None],
        saves: bool,
        launches: Mapping[Any, Launch],
        exchange: Exchange,
    ) -> Routine:
        kept: list[object] = [self]

        def hold(data: bytes) -> int:
            kept.append(data)
            return cpython.address_of(data)

        def record(frame: int, formal: Formal, kind: str = "f") -> bytes:
            shape = [_NAMED.get(size, size) for size in formal.shape]
            outer, inner = frame_axes(formal, kind)
            return FormalRecord.pack(
                frame=frame,
                kind=ord(kind),
                rank=len(shape),
                shape=hold(struct.pack(f"{len(shape)}q", *shape)),
                outer=outer,
                inner=inner,
                use=formal.use.value,
            )

        given = [record(*each) for each in request_formals(axes)]
        made: list[bytes] = []
        for frame, formal in enumerate(formals, len(Fixed)):
            if formal:
                (made if formal.use.is_made else given).append(record(frame, formal))
        objects = {"dtype": self._dtype, "launches": launches, "borrow": memory.borrow}
        objects |= {"lease": exchange.lease, "leased": memory.Lease}
        objects |= zip(("first_type", "second_type"), (*exchange.types, None, None), strict=False)
        routine = RoutineRecord.pack(
            api=hold(cpython.api()),
            frame_count=len(Fixed) + len(formals),
            steps=1 if axes is FRAME else -1,
            ragged=axes is RAGGED,
            saves=saves,
            describer=exchange.describer(),
            given=hold(b"".join(given)),
            given_count=len(given),
            made=hold(b"".join(made)),
            made_count=len(made),
            **{name: id(value) for name, value in objects.items()},
        )
        return cpython.built_in(self.library.address("enter"), (routine, kept, objects))
