"""Run a cell's Python once for each call, on stand-ins, so that no translation can be stale.

Each of its operations is looked up on a tape of earlier runs, which gives back stand-ins at once.
Work on parameters alone is really done, by PyTorch, and its results become the operands.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.arrays import Shape
from recurra.errors import TraceError, blame

# From the key of each operation that has come next, to its result and all that has followed it.
Tape: TypeAlias = dict[Any, tuple[Any, "Tape"]]
# The result of an operation that must really be done.
OUTSIDE = object()

_CONSTANTS = frozenset([int, bool, float, str, type(None), type(...), torch.dtype, torch.device])
# A float in these is an operand, so one that is annealed needs no new translation.
ARITHMETIC = frozenset(
    getattr(owner, name)
    for stem in ("add", "sub", "mul", "div", "truediv")
    for name in (stem, f"{stem}_", f"__{stem}__", f"__r{stem}__", f"__i{stem}__")
    for owner in (torch, Tensor)
    if hasattr(owner, name)
)


class StandIn(Tensor):
    """A tensor that depends on the cell's arguments. All that is known of it lies on a tape."""

    serial: tuple[int]

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(blame("uses a tensor that a compiled cell kept, which has no numbers."))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        raise Refused(
            blame(
                f"reaches {operation.name()} by a way that cannot be followed, such as TorchScript "
                "or Variable. Call PyTorch's functions on the tensor itself."
            )
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor of a compiled cell>"

    def __format__(self, _: str) -> str:
        return repr(self)

    # A cell may keep its gates for inspection, and must still be copied and saved.
    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(None), ()


class Strayed(BaseException):
    """The cell did something that is not on the tape. No handler of the cell's should see this."""


class Refused(BaseException):
    """A TraceError, in a form that a tensor's operators do not take for NotImplemented."""


class Replay(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        self.tape, self.differentiates = tape, torch.is_grad_enabled()
        self.brought: list[Any] = []  # The tensors and numbers that the cell has brought in.
        self._places: dict[int, tuple[int, None]] = {}

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        found = self.tape.get(self.key(function, args, kwargs))
        if found is None:
            raise Strayed
        result, self.tape = found
        return function(*args, **kwargs or {}) if result is OUTSIDE else result

    def key(self, function: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, ...]:
        encode = self._encode_arithmetic if function in ARITHMETIC else self.encode
        key = [function, torch.is_grad_enabled()]
        for value in args:
            key.append(value.serial if type(value) is StandIn else encode(value))
        for name in kwargs or ():
            key += (name, self.encode(kwargs[name]))
        return tuple(key)

    def last_key(self, result: Any) -> tuple[Any, ...]:
        leaves, tree = optree.tree_flatten(result)
        return tree, *map(self.encode, leaves)

    def _encode_arithmetic(self, value: Any) -> Any:
        if not is_operand(value):
            return self.encode(value)
        self.brought.append(value)
        return float

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _CONSTANTS:
            return value
        if kind is StandIn:
            return value.serial
        if isinstance(value, Tensor):
            if (place := self._places.get(id(value))) is not None:
                return place
            self._places[id(value)] = (len(self.brought), None)
            self.brought.append(value)
            shape: Shape = value.shape
            strides = value.stride()
            if kind is not torch.nn.Parameter:  # A compiler may have made its sizes symbolic.
                shape, strides = tuple(map(int, shape)), tuple(map(int, strides))
            return shape, strides, value.dtype
        if isinstance(value, tuple | list):
            return kind, *map(self.encode, value)
        if kind is slice:
            return kind, *map(self.encode, (value.start, value.stop, value.step))
        return value if isinstance(value, Hashable) else kind


def is_operand(value: object) -> bool:
    return isinstance(value, float) and value not in (-1, 0, 1, 2)
