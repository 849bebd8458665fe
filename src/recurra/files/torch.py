"""PyTorch's checkpoints, of which only the tensors are read.

PyTorch's own loader of weights refuses any class or function that it does not know. Each of those
gets a stand-in here, so that a configuration beside the weights neither stops the load nor runs.
"""

import pickletools
import re
import warnings
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any

import torch

from recurra import limits
from recurra.errors import FileError
from recurra.files import bare
from recurra.files.contents import Contents
from recurra.sharing import fork_safe_lock

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SAVE_WEIGHTS = "Save its weights alone: torch.save(model.state_dict(), path)."
# The loader puts items only into these very types, and not into their subclasses.
_FILLED_BY = {"SETITEM": OrderedDict, "SETITEMS": OrderedDict, "APPEND": list, "APPENDS": list}
# PyTorch has one list of allowed names for the whole process.
_ALLOWING = fork_safe_lock()


class _Inert:
    """An object of the file's that is not rebuilt."""

    def __setstate__(self, state: object) -> None:
        """The state is dropped."""


@contextmanager
def opened(path: Path, dialect: str | None) -> Iterator[Contents]:
    with _blaming(path):
        kinds, can_map = _survey(path)
    has_module = any(name.startswith("torch.nn.modules.") for name in kinds)
    whole = FileError(f"{path.name} holds a whole pickled model, which is code. {_SAVE_WEIGHTS}")
    stand_ins: list[Any] = [(_stand_in(kind), name) for name, kind in kinds.items()]
    safely = torch.serialization.safe_globals(stand_ins)
    with _blaming(path), _ALLOWING, safely, warnings.catch_warnings(action="ignore"):
        try:
            checkpoint = torch.load(path, "cpu", weights_only=True, mmap=can_map)
        except UnpicklingError as error:
            raise whole if has_module else _refusal(path, error) from None
        tensors: dict[str, torch.Tensor] = {}
        for name, tensor in _tensors(checkpoint, (), set()):
            if tensors.setdefault(name, tensor) is not tensor:
                raise FileError(f"{path.name} has two tensors that would both be named {name}.")

    def read(name: str) -> torch.Tensor:
        tensor = tensors[name]
        if tensor.dtype not in _FLOATS:
            raise FileError(f"{name} is quantised to {tensor.dtype}. Save it in 16 bits or more.")
        if tensor.is_meta:
            raise FileError(f"{name} was saved from the meta device, so it has no values.")
        # A sparse or expanded tensor can have any shape.
        limits.require_expansion(name, tensor.numel() * tensor.element_size(), path.stat().st_size)
        return tensor.to_dense()

    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    contents = bare.contents("PyTorch", shapes, read, dialect)
    if not contents.layers and "torch.ScriptObject" in kinds:
        raise FileError(f"{path.name} has only quantised layers. Save the model before quantising.")
    if not contents.layers and (has_module or isinstance(checkpoint, _Inert)):
        raise whole
    yield contents


def _survey(path: Path) -> tuple[dict[str, type], bool]:
    """What must stand in for each name in the file, and whether its tensors can be mapped."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            if torch.serialization.MAGIC_NUMBER not in [x for _, x, _ in pickletools.genops(file)]:
                raise FileError(
                    f"{path.name} is a pickle, but not PyTorch's. Save its arrays with np.savez."
                )
            # A version and the system's sizes come first, each as a pickle of its own.
            return [_kinds(path, file) for _ in range(3)][-1], False
    with zipfile.ZipFile(path) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "constants.pkl" in members:
            raise FileError(
                f"{path.name} is a TorchScript archive, which is code. If you trust it, open it "
                f"with torch.jit.load. {_SAVE_WEIGHTS}"
            )
        if not members["data.pkl"].CRC:  # PyTorch can be told to write no checksums.
            members["data.pkl"].CRC = None  # type: ignore[assignment]
        elif damaged := archive.testzip():  # It checks none, and would return damaged weights.
            raise ValueError(f"{damaged} fails its checksum")
        with archive.open(members["data.pkl"]) as pickled:
            is_plain = all(each.compress_type == zipfile.ZIP_STORED for each in members.values())
            return _kinds(path, pickled), is_plain


def _kinds(path: Path, pickled: IO[bytes]) -> dict[str, type]:
    """Follow a pickle's stack, keeping of each value only the name that made it."""
    kinds: dict[str, type] = {}
    stack: list[str] = []
    marks: list[int] = []
    memo: dict[object, str] = {}
    for code, argument, _ in pickletools.genops(pickled):
        if code.proto > 3:
            raise FileError(
                f"{path.name} was saved with a pickle_protocol above 3, which PyTorch cannot read "
                "without running code. Save it with the default."
            )
        taken = code.stack_before
        if pickletools.markobject in taken:
            del stack[marks.pop() :]
            taken = taken[: taken.index(pickletools.markobject)]
        maker = ["", *(stack.pop() for _ in taken)][-1]
        if code.name == "GLOBAL":
            kinds.setdefault(maker := _modern(*str(argument).split(" ", 1)), _Inert)
        elif code.name in _FILLED_BY and maker:
            kinds[maker] = _FILLED_BY[code.name]
        elif code.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif code.name.endswith("GET"):
            maker = memo[argument]
        if code.name == "MARK":
            marks.append(len(stack))
        else:
            stack += [maker] * len(code.stack_after)
    return kinds


def _modern(module: str, name: str) -> str:
    """A checkpoint spells names as Python 2 did."""
    return ".".join(NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))


def _stand_in(kind: type) -> type:
    """Called as a function or as a class, it gives an empty `kind`."""
    return type("StandIn", (_Inert,), {"__new__": lambda own, *_: _empty(own, kind)})


def _empty(stand_in: type, kind: type) -> object:
    # The loader sets the state only of an object whose own type it was told to allow.
    return object.__new__(stand_in) if kind is _Inert else kind()


def _refusal(path: Path, error: UnpicklingError) -> FileError:
    # Most of PyTorch's message is advice to let the code run.
    cause = re.search(r"(?:WeightsUnpickler error:|Trying to load)\s*(.+)", str(error))
    reason = cause[1] if cause else str(error).partition("\n")[0]
    reason = "it calls a method." if "StandIn" in reason else reason
    return FileError(f"{path.name} cannot be read without running its code: {reason}")


def _tensors(
    value: object, keys: tuple[object, ...], seen: set[int]
) -> Iterator[tuple[str, torch.Tensor]]:
    """By their keys and indices, joined with dots. A container that recurs is listed once."""
    if isinstance(value, torch.Tensor):
        yield ".".join(map(str, keys)), value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(each, (*keys, key), seen)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can make its loader fail in any way.
        cause = str(error).partition("\n")[0] or "it ends too soon"
        raise FileError(f"{path.name} is truncated or damaged: {cause}") from None
