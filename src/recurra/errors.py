"""The errors that Recurra raises, and the way they point at the user's code."""

import linecache
import os
import sys
from types import FrameType


class RecurraError(Exception):
    """The base of every error that Recurra raises on purpose."""


class ArgumentError(RecurraError, ValueError):
    """An argument has a value or a structure that the call cannot use."""


class ShapeError(ArgumentError):
    """An array has the wrong shape, or lengths and offsets do not fit it."""


class DTypeError(RecurraError, TypeError):
    """An argument has the wrong type or dtype."""


class TraceError(RecurraError, TypeError):
    """A cell does something that cannot be compiled."""


def blame(problem: str) -> str:
    """Put the user's file and line before `problem`, and that line's text after it."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and _is_library(frame):
        frame = frame.f_back
    path, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(path, line, frame.f_globals).strip()
    return f"{os.path.basename(path)}:{line} {problem}" + (f"\n    {source}" if source else "")


def _is_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("recurra", "numpy", "optree", "torch")
