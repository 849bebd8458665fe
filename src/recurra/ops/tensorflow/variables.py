"""The caller's dict of variables: find in it those that the cells need, or fill it."""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping
from typing import Any, TypeAlias

import numpy as np

from recurra.arrays import FLOAT32, Array, DType, Shape, any_dtype, whole_number
from recurra.contracts import Checked, Contract, Spec, cast, host_float, is_float, type_name
from recurra.errors import ArgumentError, DTypeError, ShapeError
from recurra.hosting import Host
from recurra.ops.tensorflow.scopes import Variable

Seed: TypeAlias = int | np.random.Generator | None
FloatType: TypeAlias = Any  # NumPy's, TensorFlow's or a host's.


class Variables:
    """Those of some traced cells, by their checkpoint names."""

    def __init__(self, declared: Mapping[str, Variable], dtype: DType) -> None:
        self._initializers = {name: each.initializer for name, each in declared.items()}
        self._dtype = dtype
        self.specs = {name: Spec(each.weight.shape, dtype) for name, each in declared.items()}
        self._labels = {name: f"variables[{name!r}]" for name in declared}
        shapes = {self._labels[name]: each.weight.shape for name, each in declared.items()}
        self._contract = Contract({"the call's float type": (), **shapes})
        self._float_type = Spec((), dtype)

    def keys_in(self, store: Mapping[str, Any]) -> dict[str, str]:
        """Each variable's key. Those taken from `variable.name`, not a checkpoint, end in ":0"."""
        keys, missing = {}, []
        for name in self.specs:
            if (suffixed := f"{name}:0") in store:
                if name in store:
                    raise ArgumentError(f"variables has both {name!r} and {suffixed!r}. Drop one.")
                keys[name] = suffixed
            elif name in store:
                keys[name] = name
            else:
                missing.append(name)
        if missing:
            raise _missing(missing, store, nothing_found=not keys)
        return keys

    def check(self, store: Mapping[str, Any], keys: Mapping[str, str]) -> Checked:
        values = {"the call's float type": self._float_type}
        for name, key in keys.items():
            values[self._labels[name]] = store[key]
        return self._contract.check(values)

    def arrays(self, checked: Checked) -> dict[str, Array]:
        return {name: checked.array(label) for name, label in self._labels.items()}

    def fill(
        self, store: Mapping[str, Any] | None, seed: Seed, host: Host | None
    ) -> Mapping[str, Any]:
        if store is None and not self.specs:
            return {}
        if not isinstance(store, MutableMapping):
            raise ArgumentError(
                f"variables is {store!r}. Pass a dict of arrays by their checkpoint names, or an "
                "empty dict to have it filled."
            )
        random = np.random.default_rng(seed)
        store.update({name: self._new(name, random, host) for name in self.specs})
        return store

    def _new(self, name: str, random: np.random.Generator, host: Host | None) -> Any:
        value = self._initial(name, random)
        return host.trainable(value, type_name(self._dtype)) if host else cast(value, self._dtype)

    def _initial(self, name: str, random: np.random.Generator) -> Array:
        shape: Any = self.specs[name].shape
        if (initializer := self._initializers[name]) is None:
            return _glorot_uniform(shape, random)
        # NumPy may have no arithmetic for bfloat16.
        dtype = self._dtype if self._dtype.kind == "f" else FLOAT32
        value = np.array(initializer(shape, dtype=dtype), dtype)
        if value.shape != shape:
            raise ShapeError(f"the initializer of {name!r} gave shape {value.shape}, not {shape}.")
        return value


def check_seed(seed: Seed) -> Seed:
    return seed if seed is None or type(seed) is np.random.Generator else whole_number("seed", seed)


def float_type(dtype: FloatType) -> DType:
    if not isinstance(dtype, np.dtype) and (found := host_float(dtype)) is not None:
        return found
    named: Any = getattr(dtype, "as_numpy_dtype", dtype)
    if not is_float(given := any_dtype("dtype", named)):
        raise DTypeError(f"dtype is {dtype!r}, expected a float type.")
    return given


def other_spellings(keys: Mapping[str, str]) -> frozenset[str]:
    """The keys that would make these ambiguous."""
    return frozenset(f"{name}:0" if key == name else name for name, key in keys.items())


def _glorot_uniform(shape: Shape, random: np.random.Generator) -> Array:
    """A vector's length counts as both its fan-in and its fan-out."""
    fans = sum(shape[-2:]) * math.prod(shape[:-2]) if len(shape) > 1 else 2 * math.prod(shape)
    limit = math.sqrt(6 / max(2, fans))
    return np.asarray(random.uniform(-limit, limit, shape))


def _missing(names: list[str], store: Mapping[str, Any], nothing_found: bool) -> ArgumentError:
    leaves = {name.rpartition("/")[2] for name in names}
    alike = [
        key
        for key in store
        if isinstance(key, str) and key.removesuffix(":0").rpartition("/")[2] in leaves
    ]
    message = f"variables lacks {', '.join(map(repr, names))}."
    if nothing_found and alike:
        listed = ", ".join(map(repr, alike[:4])) + ", ..." * (len(alike) > 4)
        message += f" It has {listed}: check `scope` and the cells' classes and names."
    if nothing_found:
        message += " Only an empty dict is initialised, so fill one of its own and merge it."
    return ArgumentError(message)
