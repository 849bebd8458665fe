"""The runtime's doors for Python, which read NumPy arrays without asking the interpreter.

`run_numpy(call, arrays)` is for ctypes, and trusts its tuple of arrays. `repeat` becomes a built-in
function that makes one checked call again: it compares its arrays with that call's, allocates the
results and runs. In Python those three things take as long as a small layer's whole step.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from recurra.arrays import Array
from recurra.backends.cpu import memory
from recurra.backends.cpu.ir import WORD, Code, Integer, Module
from recurra.backends.cpu.loader import Library
from recurra.backends.cpu.records import Field, Fixed, Frame, Record

# What compiled code assumes of this build of Python; part of its key in the cache.
LAYOUT = _OBJECT, _TUPLE = object.__basicsize__, tuple.__basicsize__
_ALIGNED, _FASTCALL = 0x100, 0x80  # NumPy's NPY_ARRAY_ALIGNED and Python's METH_FASTCALL.

# ctypes releases the GIL around a call of this type. The last argument is None.
Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.py_object, ctypes.py_object)


class _ArrayFields(Record):
    """What follows an array's object header. NumPy's ABI fixes it."""

    data = Field()
    rank = Field()  # 32 bits, as are the flags.
    shape = Field()
    strides = Field()
    base = Field()
    dtype = Field()
    flags = Field()


class _Varying(Record):
    """An array that differs from one repetition to the next."""

    frame = Field()
    turned = Field()  # Whether its batch axis comes before its steps.
    rank = Field()
    sizes = Field()  # For a given array, the address of its shape, followed by its strides.
    allocation = Field()  # For a result, the arguments of numpy.empty.


class _Repeat(Record):
    call = Field()
    arrays = Field()  # A tuple as for `run_numpy`, with None for the varying ones.
    given = Field()
    given_count = Field()
    results = Field()
    result_count = Field()
    # Python objects.
    none = Field()
    ndarray = Field()
    dtype = Field()
    empty = Field()
    take_workspace = Field()
    return_workspace = Field()
    # Functions of Python's C API.
    Py_DecRef = Field()
    Py_IncRef = Field()
    PyErr_Clear = Field()
    PyEval_RestoreThread = Field()
    PyEval_SaveThread = Field()
    PyObject_CallNoArgs = Field()
    PyObject_CallObject = Field()
    PyObject_CallOneArg = Field()
    PyTuple_New = Field()


def emit_doors(module: Module) -> None:
    """Define `run_numpy` and `repeat`, given `run(call, frames)`."""
    with module.function("read_array", 2) as code:
        _read_array(code, Frame(code.arguments[0]), _ArrayFields(code.arguments[1] + _OBJECT))
    with module.function("run_numpy", 3) as code:
        call, arrays, none = code.arguments
        code.call("run", call, _read_arrays(code, arrays, none))
    with module.function("matches", 3) as code:
        _matches(code, _Repeat(code.arguments[0]), *code.arguments[1:])
    with module.function("repeat", 3) as code:
        owner, given, count = code.arguments
        record = _ArrayFields(code.load(owner + _TUPLE) + _OBJECT).data
        _repeat(code, _Repeat(record), given, count)


def _read_array(code: Code, frame: Frame, fields: _ArrayFields) -> None:
    frame.data, rank = fields.data, fields.rank % (1 << 32)
    with code.when(rank >= 2):
        frame.outer = code.load(fields.strides)
        frame.inner = code.load(fields.strides + (rank - 2) * WORD)


def _read_arrays(code: Code, arrays: Integer, none: Integer) -> Integer:
    count = code.load(arrays + _OBJECT)
    frames = code.stack(count * Frame.size())
    with code.loop(count) as i:
        array, frame = code.load(arrays + _TUPLE + i * WORD), Frame.at(frames, i)
        frame.data = frame.outer = frame.inner = 0
        with code.when(array != none):
            code.call("read_array", frame.address, array)
    return frames


def _matches(code: Code, repeat: _Repeat, given: Integer, count: Integer) -> None:
    """One if every object is an aligned array with the recorded dtype, shape and strides."""
    with code.when(count != repeat.given_count):
        code.leave(0)
    with code.loop(count) as i:
        array, expected = code.load(given + i * WORD), _Varying.at(repeat.given, i)
        with code.when(code.load(array + _OBJECT - WORD) != repeat.ndarray):
            code.leave(0)
        fields, rank = _ArrayFields(array + _OBJECT), expected.rank
        unaligned = code.load(fields.address_of("flags"), 32) // _ALIGNED % 2 == 0
        with code.when(
            unaligned | (fields.dtype != repeat.dtype) | (fields.rank % (1 << 32) != rank)
        ):
            code.leave(0)
        with code.loop(rank * WORD, step=WORD) as axis:
            for actual, start in ((fields.shape, 0), (fields.strides, rank * WORD)):
                with code.when(
                    code.load(actual + axis) != code.load(expected.sizes + start + axis)
                ):
                    code.leave(0)
    code.leave(1)


def _repeat(code: Code, repeat: _Repeat, given: Integer, count: Integer) -> None:
    """A tuple of the results; None if the caller must take the long way; or zero, for an error."""

    def decline() -> None:
        code.call(repeat.Py_IncRef, repeat.none)
        code.leave(repeat.none)

    def place(varying: _Varying, array: Integer) -> None:
        frame = Frame.at(frames, varying.frame)
        code.call("read_array", frame.address, array)
        with code.when(varying.turned != 0):
            frame.outer, frame.inner = frame.inner, frame.outer

    with code.when(code.call("matches", repeat.address, given, count) == 0):
        decline()
    frames = _read_arrays(code, repeat.arrays, repeat.none)
    with code.loop(count) as i:
        place(_Varying.at(repeat.given, i), code.load(given + i * WORD))
    results = code.call(repeat.PyTuple_New, repeat.result_count)
    with code.when(results == 0):
        code.leave(0)
    with code.loop(repeat.result_count) as i:
        varying = _Varying.at(repeat.results, i)
        array = code.call(repeat.PyObject_CallObject, repeat.empty, varying.allocation)
        with code.when(array == 0):
            code.call(repeat.Py_DecRef, results)
            code.leave(0)
        code.store(results + _TUPLE + i * WORD, array)
        place(varying, array)
    workspace = code.call(repeat.PyObject_CallNoArgs, repeat.take_workspace)
    with code.when(workspace == 0):
        code.call(repeat.PyErr_Clear)
        code.call(repeat.Py_DecRef, results)
        decline()
    code.call("read_array", Frame.at(frames, Fixed.WORKSPACE).address, workspace)
    thread = code.call(repeat.PyEval_SaveThread)
    code.call("run", repeat.call, frames)
    code.call(repeat.PyEval_RestoreThread, thread)
    returned = code.call(repeat.PyObject_CallOneArg, repeat.return_workspace, workspace)
    code.call(repeat.Py_DecRef, workspace)
    with code.when(returned == 0):
        code.call(repeat.Py_DecRef, results)
        code.leave(0)
    code.call(repeat.Py_DecRef, returned)
    code.leave(results)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


@cache
def _api() -> dict[str, int]:
    names = (name for name in _Repeat.fields if name.startswith("Py"))
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))

# An array of a call, as the user sees it: its frame, whether it is turned, and itself.
Placed: TypeAlias = tuple[int, bool, Array]


class Doors:
    """A loaded runtime. It holds its machine code for as long as anything holds it."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._definition = _MethodDefinition(b"repeat", library.address("repeat"), _FASTCALL, None)
        self.run = Entry(library.address("run_numpy"))

    def repeater(
        self,
        call: bytes,
        arrays: tuple[Array | None, ...],
        given: Sequence[Placed],
        results: Sequence[Placed],
        owner: object,
    ) -> Callable[..., Any]:
        """Wrap the native `repeat`. The workspace must fit a page; `owner` is only kept alive."""
        dtype, kept = given[0][2].dtype, [self, owner]

        def address(data: bytes) -> int:
            kept.append(block := np.frombuffer(data, np.uint8).copy())
            return int(block.ctypes.data)

        def identity(value: object) -> int:
            kept.append(value)
            return id(value)

        def table(placed: Sequence[Placed]) -> int:
            records = (
                _Varying.pack(
                    frame=frame,
                    turned=turned,
                    rank=array.ndim,
                    sizes=address(np.array(array.shape + array.strides, np.int64).tobytes()),
                    allocation=identity((array.shape, dtype)),
                )
                for frame, turned, array in placed
            )
            return address(b"".join(records))

        objects: dict[str, object] = {
            "arrays": arrays,
            "none": None,
            "ndarray": np.ndarray,
            "dtype": dtype,
            "empty": np.empty,
        }
        objects |= {"take_workspace": memory.pages.pop, "return_workspace": memory.pages.append}
        record = _Repeat.pack(
            call=address(call),
            given=table(given),
            given_count=len(given),
            results=table(results),
            result_count=len(results),
            **{name: identity(value) for name, value in objects.items()},
            **_api(),
        )
        bound = (np.frombuffer(record, np.uint8).copy(), kept)
        return _new_function(ctypes.addressof(self._definition), bound, None)  # type: ignore[no-any-return]
