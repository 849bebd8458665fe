"""Run a cell's Python once for each call, on stand-ins, so that no translation can be stale.

Each of its operations is looked up on a tape of earlier runs, which gives back stand-ins at once.
Work on parameters alone is really done, by PyTorch, and its results become the operands.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.arrays import DType, Shape
from recurra.errors import TraceError, blame
from recurra.hosts.torch import modes
from recurra.torch.translation import operations
from recurra.torch.translation.elements import Untranslatable
from recurra.torch.translation.translator import NEEDS_NUMBERS, Translation, Translator

# From the key of each operation that has come next, to its result and all that has followed it.
Tape: TypeAlias = dict[Any, tuple[Any, "Tape"]]
# The result of an operation that must really be done.
_OUTSIDE = object()

_CONSTANTS = frozenset([int, bool, float, str, type(None), type(...), torch.dtype, torch.device])
# A float in these is an operand, so one that is annealed needs no new translation.
_ARITHMETIC = frozenset(
    getattr(owner, name)
    for stem in ("add", "sub", "mul", "div", "truediv")
    for name in (stem, f"{stem}_", f"__{stem}__", f"__r{stem}__", f"__i{stem}__")
    for owner in (torch, Tensor)
    if hasattr(owner, name)
)
# What may be asked of a tensor that has no numbers.
_QUESTIONS = frozenset(
    ["size", "shape", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "type"]
) | {
    "dtype",
    "layout",
    "requires_grad",
    "is_floating_point",
    "is_complex",
    "is_contiguous",
    "is_nested",
    "is_sparse",
}


class StandIn(Tensor):
    """A tensor that depends on the cell's arguments. All that is known of it lies on a tape."""

    serial: tuple[int]

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(blame("uses a tensor that a compiled cell kept, which has no numbers."))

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
        return function(*args, **kwargs or {}) if result is _OUTSIDE else result

    def key(self, function: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, ...]:
        encode = self._encode_arithmetic if function in _ARITHMETIC else self.encode
        key = [function, torch.is_grad_enabled()]
        for value in args:
            key.append(value.serial if type(value) is StandIn else encode(value))
        for name in kwargs or ():
            key += (name, self.encode(kwargs[name]))
        return tuple(key)

    def _encode_arithmetic(self, value: Any) -> Any:
        if not _is_operand(value):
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


def _is_operand(value: object) -> bool:
    return isinstance(value, float) and value not in (-1, 0, 1, 2)


class Argument(NamedTuple):
    """One of the cell's tensors: an "input", a "static" value or a "state"."""

    group: str
    shape: Shape  # Without the batch.
    dtype: torch.dtype


class Recording(Replay):
    """A run that translates each operation. `entries` are its keys and results."""

    def __init__(self, batch: int, dtype: DType, device: torch.device) -> None:
        super().__init__({})
        self.entries: list[tuple[Any, Any]] = []
        self.worker = ThreadPoolExecutor(1)
        self._batch, self._device = batch, device
        self._translator = Translator(batch, dtype)
        self._samples: dict[int, tuple[object, Any]] = {}  # By the id of what they stand for.
        self._count = 0

    def _apart(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.worker.submit(function, *arguments).result()

    def stand_in(self, argument: Argument) -> StandIn:
        return self._stand_in(self._apart(self._translator.argument, *argument))  # type: ignore[no-any-return]

    def _stand_in(self, sample: Any) -> Any:
        if not isinstance(sample, Tensor):
            return sample
        made = self._apart(lambda: torch.empty(0).as_subclass(StandIn))
        made.serial, self._count = (self._count,), self._count + 1
        self._samples[id(made)] = (made, sample)
        return made

    def _sample(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            if hasattr(type(value), "__array__") and value.ndim:
                raise Untranslatable("with a NumPy array. Make it a tensor first.")
            return value
        if type(value) is StandIn and id(value) not in self._samples:
            raise Untranslatable(
                "on a tensor that the cell kept from an earlier step. Carry it in the state, or "
                "compute it before the call."
            )
        if id(value) not in self._samples:
            layout = (tuple(map(int, each)) for each in (value.shape, value.stride()))
            index, _ = self._places[id(value)]
            sample = self._apart(self._translator.operand, index, *layout, value.dtype)
            self._samples[id(value)] = (value, sample)
        return self._samples[id(value)][1]

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name, earlier = kwargs or {}, _name_of(function), len(self.brought)
        key = self.key(function, args, kwargs)
        given: Any = (args, kwargs)
        traced = StandIn in map(type, optree.tree_leaves(given))
        result = _OUTSIDE
        if traced or name in operations.FILLING or _may_be_random(name):
            try:
                result = self._inside(function, name, args, kwargs, earlier, traced)
            except Untranslatable as problem:
                raise Refused(blame(f"uses {name} {problem}")) from None
        self.entries.append((key, result))
        return function(*args, **kwargs) if result is _OUTSIDE else result

    def _inside(
        self, function: Any, name: str, args: Any, kwargs: Any, earlier: int, traced: bool
    ) -> Any:
        translator, differentiates = self._translator, torch.is_grad_enabled()
        if traced and self.differentiates and modes.is_inside_function():
            raise Untranslatable(
                "inside an autograd.Function, whose backward a compiled cell would not call. Write "
                "a surrogate gradient as soft + (hard - soft).detach()."
            )
        if name in ("device", "is_cuda", "is_cpu"):
            return (
                self._device if name == "device" else self._device.type == name.removeprefix("is_")
            )
        samples: Any = optree.tree_map(self._sample, args)
        options: Any = optree.tree_map(self._sample, kwargs)
        if "device" in options:
            options["device"] = "cpu"
        if function in _ARITHMETIC:
            places = (i for i in range(earlier, len(self.brought)) if _is_operand(self.brought[i]))
            samples = [
                self._apart(translator.operand, next(places), (), (), torch.float64)
                if _is_operand(each)
                else each
                for each in samples
            ]
        if name in ("detach", "data"):
            return self._stand_in(self._apart(translator.detached, *samples))
        if name in ("detach_", "requires_grad_", "register_hook", "retain_grad"):
            raise Untranslatable("on a tensor that autograd does not see. Use detach, if anything.")
        draws = len(translator.draws)
        result = self._apart(
            translator.call, function, samples, options, differentiates or not self.differentiates
        )
        # Unless it was random, it is inside only if it fills a batch of rows, which the cell may
        # yet write traced values into.
        if not traced and len(translator.draws) == draws:
            makes = name in operations.FILLING and name not in ("fill", "zero")
            if not makes or result.shape[:1] != (self._batch,):
                return _OUTSIDE
        if name in _QUESTIONS and not isinstance(result, Tensor):
            return result
        if not all(isinstance(each, Tensor) for each in optree.tree_leaves(result)):
            raise Untranslatable(NEEDS_NUMBERS)
        return optree.tree_map(self._stand_in, result)

    def shape_of(self, tensor: Tensor) -> Shape:
        return tuple(self._sample(tensor).shape)

    def finish(self, outputs: Sequence[Tensor], states: Sequence[Tensor]) -> Translation:
        """The tensors must have been encoded."""
        samples = ([self._sample(each) for each in group] for group in (outputs, states))
        return self._apart(self._translator.finish, *samples)  # type: ignore[no-any-return]


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return str(function.__self__.__name__ if name in ("__get__", "__set__") else name)


@cache
def _may_be_random(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if not name.startswith("_") else None
    overloads = (
        [getattr(packet, each) for each in packet.overloads()]
        if hasattr(packet, "overloads")
        else []
    )
    tagged = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return tagged or "dropout" in name or name == "gumbel_softmax"
