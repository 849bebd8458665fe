"""What compiled code needs to know of XLA's foreign function interface, as in its c_api.h.

A field of 32 bits takes a whole word here, as it does there with its padding. Read it with `low`.
"""

import numpy as np

from recurra.backends.cpu.ir import WORD, Code, Index, Integer
from recurra.backends.cpu.records import Field, Record

# The oldest version of the interface that has all that is used here. Later ones accept it.
MAJOR, MINOR = 0, 1
METADATA_EXTENSION, SCALAR_ATTRIBUTE = 1, 3
INVALID_ARGUMENT, NOT_FOUND = 3, 5
INT64 = 5
_CODES = {"bool": 1, "int32": 4, "int64": INT64, "uint8": 6, "float32": 11, "float64": 12}
TYPE_CODES = {np.dtype(name): code for name, code in _CODES.items()}


def low(field: Integer) -> Integer:
    return field % (1 << 32)


class _Struct(Record):
    struct_size = Field()
    extension = Field()


class Buffer(_Struct):
    dtype = Field()  # Of 32 bits.
    data = Field()
    rank = Field()
    dimensions = Field()


class List(_Struct):
    """The arguments or the results of a call."""

    count = Field()
    types = Field()
    buffers = Field()

    def buffer(self, index: Index) -> Buffer:
        return Buffer(self.address.code.load(self.buffers + index * WORD))


class Attributes(_Struct):
    count = Field()
    types = Field()
    names = Field()
    values = Field()


class Scalar(Record):
    dtype = Field()  # Of 32 bits.
    value = Field()


class CallFrame(_Struct):
    api = Field()
    context = Field()
    stage = Field()

    @property
    def arguments(self) -> List:
        return List(self.address + self.size())

    @property
    def results(self) -> List:
        return List(self.address + self.size() + List.size())

    @property
    def attributes(self) -> Attributes:
        return Attributes(self.address + self.size() + 2 * List.size())


class Extension(Record):
    struct_size = Field()
    kind = Field()  # Of 32 bits.
    following = Field()
    metadata = Field()


class Metadata(_Struct):
    """Its version is a struct of its own, which starts at `extension`."""

    version_extension = Field()
    version = Field()  # The major number, then the minor, of 32 bits each.
    traits = Field()  # Of 32 bits.


class Api(_Struct):
    version_size = Field()
    version_extension = Field()
    version = Field()
    internal = Field()
    create_error = Field()


class _Error(_Struct):
    message = Field()
    status = Field()


def error(code: Code, frame: CallFrame, message: Integer, status: int) -> Integer:
    """What a handler returns to make the computation fail."""
    record = _Error.local(code)
    record.struct_size, record.extension = _Error.size(), 0
    record.message, record.status = message, status
    return code.call(Api(frame.api).create_error, record.address)
