"""Nests of arrays, numbers and text as JSON beside named tensors, and back."""

import sys
from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import optree

from recurra.arrays import Array
from recurra.errors import ConversionError

_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}


class Encoder:
    """A nest as JSON. Each array in it becomes a tensor, once, named after its first place."""

    def __init__(self) -> None:
        self.tensors: dict[str, Array] = {}
        self._names: dict[int, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value).__name__
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return {"tensor": self._name(value, path)}
        if type(value) in _MAPPINGS.values():
            # A key must come back hashable, which a tensor is not.
            pairs = ((k.item() if isinstance(k, np.generic) else k, v) for k, v in value.items())
            return {kind: [[self.encode(k, path), self.encode(v, f"{path}.{k}")] for k, v in pairs]}
        if type(value) in _SEQUENCES.values():
            return {kind: [self.encode(each, f"{path}.{i}") for i, each in enumerate(value)]}
        if optree.is_namedtuple_instance(value):
            fields = self.encode(dict(value._asdict()), path)
            return {"namedtuple": [type(value).__module__, kind, fields]}
        raise ConversionError(
            f"{path} is of type {kind}, and a file holds no code. It can hold arrays, numbers and "
            "text, in dicts, lists and tuples."
        )

    def _name(self, array: Any, path: str) -> str:
        if id(array) not in self._names:
            while path in self.tensors:
                path += "#"
            self._names[id(array)], self.tensors[path] = path, array
        return self._names[id(array)]


def decode(value: Any, tensors: Mapping[str, Array]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, items),) = value.items()
    if kind == "tensor":
        return tensors[items]
    if kind == "namedtuple":
        module, name, fields = items[0], items[1], decode(items[2], tensors)
        return tuple.__new__(_named_tuple(module, name, tuple(fields)), fields.values())
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((decode(k, tensors), decode(v, tensors)) for k, v in items)
    return _SEQUENCES[kind](decode(each, tensors) for each in items)


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """Nests must match by class, so take the user's own if it is there. Nothing is imported."""
    known: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if optree.is_namedtuple_class(known) and optree.namedtuple_fields(known) == fields:
        return known
    return _stand_in(name, fields)


@lru_cache(maxsize=256)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)
