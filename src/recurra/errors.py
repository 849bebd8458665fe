"""The errors that Recurra raises, and the way they point at the user's code."""

import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


class ConversionError(ArgumentError):
    """A layer has no form that computes the same function in the framework or file asked for."""


class ChoiceError(ArgumentError):
    """Weights or a file leave something open. `keyword` takes one of the `choices`."""

    def __init__(self, cause: str, keyword: str, choices: Sequence[object]) -> None:
        super().__init__(cause, keyword, choices)
        self.cause, self.keyword, self.choices = cause, keyword, list(choices)

    def __str__(self) -> str:
        listed = " or ".join(f"{self.keyword}={each!r}" for each in self.choices)
        return f"{self.cause}. Pass {listed}."


class FileError(RecurraError, ValueError):
    """A file is damaged, is not what its name says, or holds nothing that Recurra can run."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports of packages that only an extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{purpose} needs {error.name}. Install it with: pip install 'recurra[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None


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
