"""A run of a cell in which each operation is translated, and noted for a tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from recurra.arrays import DType, Shape
from recurra.errors import blame
from recurra.hosts.torch import modes
from recurra.torch.translation import operations
from recurra.torch.translation.elements import Untranslatable
from recurra.torch.translation.tapes import (
    ARITHMETIC,
    OUTSIDE,
    Refused,
    Replay,
    StandIn,
    is_operand,
)
from recurra.torch.translation.translator import NEEDS_NUMBERS, Translation, Translator

_FOR_AUTOGRAD = ("detach_", "requires_grad_", "register_hook", "retain_grad")
# What may be asked of a tensor that has no numbers.
_QUESTIONS = frozenset(
    ["size", "shape", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "type"]
) | {
    "dtype",
    "layout",
    "is_floating_point",
    "is_complex",
    "is_contiguous",
    "is_nested",
    "is_sparse",
}


class Argument(NamedTuple):
    """One of the cell's tensors: an "input", a "static" value or a "state"."""

    group: str
    shape: Shape  # Without the batch.
    dtype: torch.dtype


class Recorder(Replay):
    """`entries` are the keys and results. The translator works on the `worker`'s thread."""

    def __init__(self, batch: int, dtype: DType, device: torch.device) -> None:
        super().__init__({})
        self.entries: list[tuple[Any, Any]] = []
        self.worker = ThreadPoolExecutor(1)
        self._batch, self._device = batch, device
        self._translator = Translator(batch, dtype)
        self._samples: dict[int, tuple[object, Any]] = {}  # By the id of what they stand for.
        self._versions: list[tuple[Tensor, int]] = []
        self._count = 0

    def _apart(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.worker.submit(function, *arguments).result()

    def stand_in(self, argument: Argument) -> StandIn:
        return self._stand_in(self._apart(self._translator.argument, *argument))  # type: ignore[no-any-return]

    def _stand_in(self, sample: Any) -> Any:
        if not isinstance(sample, Tensor):
            return sample
        made = self._apart(Tensor._make_wrapper_subclass, StandIn, sample.shape)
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
            self._versions.append((value, modes.version(value)))
        return self._samples[id(value)][1]

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name, earlier = kwargs or {}, _name_of(function), len(self.brought)
        key = self.key(function, args, kwargs)
        given: Any = (args, kwargs)
        traced = StandIn in map(type, optree.tree_leaves(given))
        result = OUTSIDE
        if traced or name in operations.FILLING or _may_be_random(name):
            try:
                result = self._inside(function, name, args, kwargs, earlier, traced)
            except Untranslatable as problem:
                raise Refused(blame(f"uses {name} {problem}")) from None
        self.entries.append((key, result))
        if result is not OUTSIDE:
            return result
        result = function(*args, **kwargs)
        # Kernels read the operands only once the cell has returned.
        if any(modes.version(tensor) != version for tensor, version in self._versions):
            raise Refused(blame(f"uses {name} to change a tensor that is in use. Make a new one."))
        return result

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
        if name == "requires_grad" and len(args) == 1:
            return self.differentiates
        samples: Any = optree.tree_map(self._sample, args)
        options: Any = optree.tree_map(self._sample, kwargs)
        if "device" in options:
            options["device"] = "cpu"
        if function in ARITHMETIC:
            places = (i for i in range(earlier, len(self.brought)) if is_operand(self.brought[i]))
            samples = [
                self._apart(translator.operand, next(places), (), (), torch.float64)
                if is_operand(each)
                else each
                for each in samples
            ]
        if function.__name__ == "__set__" or name in _FOR_AUTOGRAD:
            raise Untranslatable("on a tensor that autograd does not see. Make a new tensor.")
        if name in ("detach", "data"):
            return self._stand_in(self._apart(translator.detached, *samples))
        draws = len(translator.draws)
        differentiates = (differentiates or not self.differentiates) and name != "tensor"
        result = self._apart(translator.call, function, samples, options, differentiates)
        # Unless it was random, it is inside only if it fills a batch of rows, which the cell may
        # yet write traced values into.
        if not traced and len(translator.draws) == draws:
            makes = name in operations.FILLING and name not in ("fill", "zero")
            if not makes or result.shape[:1] != (self._batch,):
                return OUTSIDE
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
