"""How compiled code sees an array: one of NumPy's, or through DLPack another library's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from recurra.backends.cpu import cpython, memory
from recurra.backends.cpu.ir import WORD, Code, Index, Integer
from recurra.backends.cpu.records import Field, Record

# DLPack's numbers: the version of its table, the place there of the function that describes an
# array without owning it, the CPU, and the type code of each of NumPy's kinds.
_MAJOR_VERSION, _DESCRIBE, _CPU = 1, 5, 1
_KINDS = {"i": 0, "u": 1, "f": 2, "b": 6}


class Exchange(NamedTuple):
    """The arrays that a routine takes besides NumPy's, and where its saved values go."""

    types: tuple[type, ...] = ()  # At most two, which share a `__dlpack_c_exchange_api__`.
    lease: Callable[[int], Any] = memory.lease

    def describer(self) -> int:
        if not self.types:
            return 0
        capsule = self.types[0].__dlpack_c_exchange_api__  # type: ignore[attr-defined]
        table = cpython.table_in(capsule, b"dlpack_exchange_api")
        if (version := table[0] % (1 << 32)) != _MAJOR_VERSION:
            raise ImportError(f"{self.types[0]} speaks DLPack {version}. Upgrade Recurra.")
        return int(table[_DESCRIBE])


class _DLTensor(Record):
    data = Field()
    device = Field()  # Its type and number, of 32 bits each.
    rank_and_type = Field()  # Of 32 bits, then a code and a number of bits, of 8 each.
    shape = Field()
    strides = Field()
    offset = Field()


class Description(Record):
    data = Field()
    rank = Field()
    shape = Field()
    strides = Field()
    unit = Field()  # The bytes in a stride of one.
    itemsize = Field()
    kind = Field()  # As NumPy's letter; zero for what no kernel can read.

    def length(self, axis: Index) -> Integer:
        return self.address.code.load(self.shape + axis * WORD)

    def stride(self, axis: Index) -> Integer:
        return self.address.code.load(self.strides + axis * WORD) * self.unit

    def set_from_numpy(self, array: Integer) -> None:
        fields = cpython.ArrayFields(array)
        self.data, self.shape, self.strides = fields.data, fields.shape, fields.strides
        self.rank = array.code.load(fields.address_of("rank"), 32)
        self.unit, self.itemsize, self.kind = 1, fields.itemsize, fields.kind

    def set_from_dlpack(self, array: Integer, describer: Integer, clear_error: Integer) -> None:
        """Leaves the function with zero if the array has no memory of its own."""
        code = array.code
        tensor = _DLTensor.local(code)
        with code.when(code.call(describer, array, tensor.address) % (1 << 32) != 0):
            code.call(clear_error)
            code.leave(0)
        self.data, self.shape, self.strides = (
            tensor.data + tensor.offset,
            tensor.shape,
            tensor.strides,
        )
        packed = tensor.address_of("rank_and_type")
        self.rank, self.kind = code.load(packed, 32), 0
        self.unit = self.itemsize = (code.load(packed + 5, 8) & 0xFF) // 8
        for letter, number in _KINDS.items():
            on_cpu = code.load(tensor.address_of("device"), 32) == _CPU
            with code.when(on_cpu & (code.load(packed + 4, 8) == number)):
                self.kind = ord(letter)

    def require_readable(self, code: Code, whole: Index) -> None:
        """Leave with zero unless the items are aligned, and the last `whole` axes contiguous."""
        count, misaligned, dense = code.counter(1), code.counter(self.data), code.counter(1)
        with code.loop(self.rank) as back:
            axis = self.rank - 1 - back
            with code.when(self.length(axis) > 1):
                misaligned.value |= self.stride(axis)
                with code.when((back < whole) & (self.stride(axis) != count.value * self.itemsize)):
                    dense.value = code.integer(0)
            count.value *= self.length(axis)
        aligned = misaligned.value & self.itemsize - 1 == 0
        code.require((count.value == 0) | (aligned & (dense.value != 0) & (self.data != 0)))
        # An empty array may lie nowhere, but a frame with no data would stand for no array.
        self.data = code.choose(self.data == 0, WORD, self.data)
