"""Record a cell twice, as a loop's first two steps would run it, and check that they agree."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor, nn

from recurra.arrays import DType
from recurra.errors import ShapeError, TraceError
from recurra.hosts.torch import modes
from recurra.nests import describe, flatten, leaf_name
from recurra.torch.translation.elements import Untranslatable
from recurra.torch.translation.recorder import Argument, Recorder
from recurra.torch.translation.tapes import Refused
from recurra.torch.translation.translator import Outside, Translation

# Keys and results: the call with the stand-ins, each operation, and then what the cell returned.
Entries: TypeAlias = list[tuple[Any, Any]]

# Few widths are either.
_SAMPLE_BATCHES = (13, 11)


class Call(NamedTuple):
    """All that a cell can see of a call, besides the size of the batch."""

    tree: optree.PyTreeSpec  # Of (x, state), or of (x, state, static).
    order: str  # That of its dicts' keys, which trees do not compare.
    arguments: tuple[Argument, ...]
    dtype: DType
    device: torch.device
    differentiates: bool


class Found(NamedTuple):
    translation: Translation
    outputs: optree.PyTreeSpec
    suits_any_batch: bool
    brought: list[Any]

    def operands(self) -> list[Any]:
        return [
            each.of(self.brought[each.index]) if type(each) is Outside else each
            for each in self.translation.operands
        ]


class Pattern(NamedTuple):
    """A cell's runs at two sizes of batch, which gave one translation."""

    first: Entries
    second: Entries

    @property
    def call(self) -> Call:
        return self.first[0][0]  # type: ignore[no-any-return]

    @property
    def keys(self) -> list[Any]:
        return [key for key, _ in self.second]

    def at(self, batch: int) -> Entries:
        """What it does at another size, unless it branches on that: a replay will tell."""
        larger, smaller = _SAMPLE_BATCHES

        def extended(one: Any, other: Any) -> Any:
            if type(one) is type(other) is int:
                return other + (one - other) * (batch - smaller) // (larger - smaller)
            if type(one) is type(other) in (tuple, torch.Size) and len(one) == len(other):
                return type(other)(map(extended, one, other))
            return other

        return list(map(extended, self.first, self.second))


class _Run(NamedTuple):
    entries: Entries
    translation: Translation
    values: list[Any]  # Those of the operands, where they can be had.


def for_any_batch(cell: nn.Module, call: Call) -> Pattern:
    with _watching(cell):
        first, second = (_record(cell, call, size, is_sample=True) for size in _SAMPLE_BATCHES)
        same_length = len(first.entries) == len(second.entries)
        if not (_agree(first, second) and same_length) or second.translation.per_sequence:
            raise unsteady(cell)
    return Pattern(first.entries, second.entries)


def for_one_batch(cell: nn.Module, call: Call, batch: int) -> Entries:
    with _watching(cell):
        first, second = (_record(cell, call, batch, is_sample=False) for _ in range(2))
        if not _agree(first, second):
            raise unsteady(cell)
    return second.entries


def unsteady(cell: nn.Module) -> TraceError:
    return TraceError(
        f"{type(cell).__name__} does not do the same at each step. Keep what changes, such as a "
        "counter, in the state, and draw random numbers with PyTorch. If a parametrisation changes "
        "itself, as spectral_norm does in training, call inside parametrize.cached()."
    )


def _record(cell: nn.Module, call: Call, batch: int, is_sample: bool) -> _Run:
    recorder, name = Recorder(batch, call.dtype, call.device), type(cell).__name__
    with recorder.worker:
        stand_ins = list(map(recorder.stand_in, call.arguments))
        try:
            with recorder:
                result = cell(*call.tree.unflatten(stand_ins))
        except Refused as refusal:
            raise TraceError(*refusal.args).with_traceback(refusal.__traceback__) from None
        key, state_tree = recorder.last_key(result), call.tree.child(1)
        output, states = _split_result(name, result, state_tree)
        outputs, tree = flatten(f"{name}'s output", output)
        if strangers := [each for each in (*outputs, *states) if not isinstance(each, Tensor)]:
            raise TraceError(f"{name} returned a {type(strangers[0]).__name__}, expected tensors.")
        expected = [(batch, *each.shape) for each in call.arguments if each.group == "state"]
        try:
            for index, (state, shape) in enumerate(zip(states, expected, strict=True)):
                if (actual := recorder.shape_of(state)) != shape:
                    which = leaf_name("state", state_tree, index)
                    raise ShapeError(f"{which} has shape {shape}, but {name} returns {actual}.")
            translation = recorder.finish(outputs, states)
        except Untranslatable as problem:
            raise TraceError(f"{name} returned a tensor {problem}") from None
    found = Found(translation, tree, is_sample, recorder.brought)
    entries = [(call, stand_ins), *recorder.entries, (key, found[:-1])]
    return _Run(entries, translation, list(map(_value, found.operands())))


def _split_result(name: str, result: Any, state: optree.PyTreeSpec) -> tuple[Any, list[Any]]:
    """The output, and the leaves of the new state."""
    if leaves := _leaves_like(result, state):
        while isinstance(result, dict | tuple | list):  # optree would sort a dict's keys.
            parts = result.values() if isinstance(result, dict) else result
            result = next(each for each in parts if optree.tree_leaves(each))
        return result, leaves
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair and (leaves := _leaves_like(result[1], state)) is not None:
        return result[0], leaves
    raise TraceError(
        f"{name} returned {describe(optree.tree_structure(result))}, expected the new state, "
        f"{describe(state)}, or a pair (output, state)."
    )


def _leaves_like(value: Any, tree: optree.PyTreeSpec) -> list[Any] | None:
    """Tuples, named tuples and lists may stand for one another."""
    leaves, own = optree.tree_flatten(value)
    return leaves if own.paths() == tree.paths() else None


def _value(operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    return operand.detach().clone() if modes.has_numbers(operand) else None


def _agree(first: _Run, second: _Run) -> bool:
    def same(one: Any, other: Any) -> bool:
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
        return one is other or np.array_equal(one, other, equal_nan=True)

    one, other = (each.translation._replace(operands=len(each.values)) for each in (first, second))  # type: ignore[arg-type]
    return one == other and all(map(same, first.values, second.values))


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def _watching(cell: nn.Module) -> Iterator[None]:
    """Refuse a cell that changes a buffer or draws outside PyTorch, and undo a refused one."""
    for name, module in cell.named_modules(prefix=type(cell).__name__):
        if isinstance(module, torch.jit.ScriptModule):
            raise TraceError(f"{name} is TorchScript, which hides its operations. Use nn.Module.")
    if any(map(nn.parameter.is_lazy, cell.parameters())):
        raise TraceError(f"{type(cell).__name__} has lazy parameters. Call the cell once first.")
    places = [each for module in cell.modules() for each in (vars(module), module._buffers)]
    before, generators = [dict(each) for each in places], _generators()
    buffers = [(each, modes.version(each), _value(each)) for each in cell.buffers()]
    try:
        yield
        if generators != _generators() or any(modes.version(x) != old for x, old, _ in buffers):
            raise unsteady(cell)
    except BaseException:
        for place, contents in zip(places, before, strict=True):
            place.clear()
            place.update(contents)
        for buffer, version, value in buffers:
            if value is not None and modes.version(buffer) != version:
                buffer.detach().copy_(value)
        raise
