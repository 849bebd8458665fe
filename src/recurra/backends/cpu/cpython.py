"""What compiled code needs to know of CPython and NumPy: their objects, and a few functions."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from recurra.backends.cpu.ir import WORD, Index, Integer
from recurra.backends.cpu.records import Field, Record

# What compiled code assumes of this build of Python; part of its key in the cache.
LAYOUT = _OBJECT, _TUPLE, _BYTES = tuple(each.__basicsize__ for each in (object, tuple, bytes))
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_FASTCALL = 0x80
# Places in NumPy's table of functions, which its ABI fixes.
_NUMPY_FUNCTIONS = {"PyArray_Zeros": 183, "PyArray_Empty": 184}
LONG_BITS = -1 if ctypes.sizeof(ctypes.c_ulong) == WORD else (1 << 32) - 1

_main_thread = ctypes.c_uint64(threading.main_thread().ident or 0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: setattr(_main_thread, "value", threading.get_ident())
    )


class Api(Record):
    """The addresses of some objects and functions."""

    none = Field()
    true = Field()
    false = Field()
    integer = Field()
    ndarray = Field()
    index_error = Field()
    main_thread = Field()  # A word that holds its identity.
    PyArray_Empty = Field()
    PyArray_Zeros = Field()
    PyErr_CheckSignals = Field()
    PyErr_Clear = Field()
    PyErr_ExceptionMatches = Field()
    PyErr_NoMemory = Field()
    PyEval_RestoreThread = Field()
    PyEval_SaveThread = Field()
    PyLong_AsLongLongAndOverflow = Field()
    PyLong_FromLongLong = Field()
    PyMem_Free = Field()
    PyMem_Malloc = Field()
    PyObject_CallNoArgs = Field()
    PyObject_CallOneArg = Field()
    PyObject_GetItem = Field()
    PyThread_get_thread_ident = Field()
    PyTuple_New = Field()
    Py_DecRef = Field()
    Py_NewRef = Field()


class ArrayFields(Record):
    """What follows an array's object header. NumPy's ABI fixes it."""

    data = Field()
    rank = Field()  # Of 32 bits.
    shape = Field()
    strides = Field()
    base = Field()
    dtype = Field()

    def __init__(self, array: Integer) -> None:
        super().__init__(array + _OBJECT)

    @property
    def itemsize(self) -> Integer:
        return self.address.code.load(self.dtype + _OBJECT + 3 * WORD)

    @property
    def kind(self) -> Integer:
        """The letter of its `dtype.kind`, or zero if its bytes are swapped."""
        code, letters = self.address.code, self.dtype + _OBJECT + WORD
        return code.choose(code.load(letters + 2, 8) == _SWAPPED, 0, code.load(letters, 8))


def type_of(value: Integer) -> Integer:
    return value.code.load(value + _OBJECT - WORD)


def item(values: Integer, index: Index) -> Integer:
    """The address of a tuple's item."""
    return values + _TUPLE + index * WORD


def contents(data: Integer) -> Integer:
    """The address of a bytes object's bytes. Its basic size counts the final zero."""
    return data + _BYTES - 1


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def table_in(capsule: object, name: bytes | None) -> Any:
    """The words that a capsule points to."""
    result, arguments = ctypes.POINTER(ctypes.c_int64), (ctypes.py_object, ctypes.c_char_p)
    return _function("PyCapsule_GetPointer", result, *arguments)(capsule, name)


@cache
def api() -> bytes:
    table = table_in(_multiarray_umath._ARRAY_API, None)
    objects: dict[str, object] = {"none": None, "true": True, "false": False}
    objects |= {"integer": int, "ndarray": np.ndarray, "index_error": IndexError}
    addresses = {name: id(value) for name, value in objects.items()}
    addresses |= {name: table[index] for name, index in _NUMPY_FUNCTIONS.items()}
    addresses["main_thread"] = ctypes.addressof(_main_thread)
    for name in set(Api.fields) - addresses.keys():
        addresses[name] = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
    return Api.pack(**addresses)


def address_of(data: bytes) -> int:
    """That of its bytes, which stay where they are for as long as it lives."""
    return id(data) + _BYTES - 1


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


_new_function = _function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)
# Python reads a definition until its function is gone, which is after that has let go of its tuple.
_definition = cache(lambda address: _MethodDefinition(b"routine", address, _FASTCALL, None))


def built_in(address: int, bound: tuple[Any, ...]) -> Callable[..., Any]:
    """A function that calls `address(bound, arguments, count)` with the GIL held."""
    return _new_function(ctypes.addressof(_definition(address)), bound, None)  # type: ignore[no-any-return]
