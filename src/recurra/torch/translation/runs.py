"""Find the translation of what a cell does now, and the operands that it now has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import optree
import torch
from torch import Tensor, nn

from recurra.arrays import DType
from recurra.errors import ShapeError, TraceError
from recurra.hosts.torch import modes
from recurra.nests import describe, leaf_name
from recurra.torch.translation.elements import Untranslatable
from recurra.torch.translation.tapes import Argument, Recording, Refused, Replay, Strayed, Tape
from recurra.torch.translation.translator import Outside, Translation

# A cell that translates alike for these two sizes of batch is taken to do so for any. Few widths
# are either.
_SAMPLE_BATCHES = (13, 11)
_MOST_TAPES = 128


class Call(NamedTuple):
    """All that a cell can see of a call, besides the size of the batch."""

    tree: optree.PyTreeSpec  # Of (x, state), or of (x, state, static).
    arguments: tuple[Argument, ...]
    dtype: DType
    device: torch.device
    differentiates: bool


class Found(NamedTuple):
    translation: Translation
    outputs: optree.PyTreeSpec
    brought: list[Any]

    def operands(self) -> list[Any]:
        pairs = self.translation.operands
        return [
            each.of(self.brought[each.index]) if type(each) is Outside else each for each in pairs
        ]


class _Tapes:
    """One cell's, by the call and the batch that they are for."""

    def __init__(self) -> None:
        self.roots: Tape = {}
        self._count = 0

    def add(self, entries: list[tuple[Any, Any]]) -> None:
        if self._count >= _MOST_TAPES:
            self.roots, self._count = {}, 0
        tape, self._count = self.roots, self._count + 1
        for key, result in entries:
            tape = tape.setdefault(key, (result, {}))[1]


_tapes: WeakKeyDictionary[nn.Module, _Tapes] = WeakKeyDictionary()


def find(cell: nn.Module, call: Call, batch: Any) -> Found:
    """`batch` may be symbolic. It is fixed only if the cell depends on it."""
    is_fixed = type(batch) is int
    # An exporter loses its place among the modules if an exception passes through one.
    is_exporting = torch.compiler.is_exporting()
    if (tapes := _tapes.get(cell)) and not is_exporting:
        for size in (None, max(1, batch)) if is_fixed else (None,):
            if (root := tapes.roots.get((call, size))) and (found := _replay(cell, call, *root)):
                return found
    if not (is_exporting and is_fixed):
        with contextlib.suppress(Exception):  # A real mistake comes up again, with its real sizes.
            return _record(cell, call, None)
    return _record(cell, call, max(1, int(batch)))


def _replay(cell: nn.Module, call: Call, stand_ins: list[Tensor], tape: Tape) -> Found | None:
    replay = Replay(tape)
    try:
        with replay:
            result = cell(*call.tree.unflatten(stand_ins))
    except Strayed:
        return None
    end = replay.tape.get(_last_key(replay, result))
    return Found(end[0][0], end[0][1], replay.brought) if end else None


def _last_key(replay: Replay, result: Any) -> Any:
    leaves, tree = optree.tree_flatten(result)
    return tree, *map(replay.encode, leaves)


class _Run(NamedTuple):
    found: Found
    entries: list[tuple[Any, Any]]
    values: list[Any]  # Those of the operands, where they can be had.


def _record(cell: nn.Module, call: Call, batch: int | None) -> Found:
    """Run it twice, as a loop's first two steps would."""
    with _undone_on_failure(cell):
        first, second = (_record_once(cell, call, batch, batch or size) for size in _SAMPLE_BATCHES)
        one, other = first.found.translation, second.found.translation
        alike = one._replace(operands=()) == other._replace(operands=())
        alike = alike and len(first.values) == len(second.values)
        if not (alike and all(map(_same, first.values, second.values))) or (
            other.per_sequence and not batch
        ):
            raise TraceError(
                f"{type(cell).__name__} does not do the same at each step. Keep what changes, "
                "such as a counter, in the state. If a parametrisation changes itself, as "
                "spectral_norm does in training, call inside parametrize.cached()."
            )
    _tapes.setdefault(cell, _Tapes()).add(second.entries)
    return second.found


def _record_once(cell: nn.Module, call: Call, batch: int | None, size: int) -> _Run:
    recording = Recording(size, call.dtype, call.device)
    with recording.worker:
        stand_ins = list(map(recording.stand_in, call.arguments))
        try:
            with recording:
                result = cell(*call.tree.unflatten(stand_ins))
        except Refused as refusal:
            raise TraceError(*refusal.args).with_traceback(refusal.__traceback__) from None
        key, name = _last_key(recording, result), type(cell).__name__
        output, states = split_result(name, result, call.tree.child(1))
        outputs, tree = optree.tree_flatten(output)
        if strangers := [each for each in (*outputs, *states) if not isinstance(each, Tensor)]:
            raise TraceError(f"{name} returned a {type(strangers[0]).__name__}, expected tensors.")
        expected = [(size, *each.shape) for each in call.arguments if each.group == "state"]
        for index, (state, shape) in enumerate(zip(states, expected, strict=True)):
            if (actual := recording.shape_of(state)) != shape:
                which = leaf_name("state", call.tree.child(1), index)
                raise ShapeError(f"{which} has shape {shape}, but {name} returns {actual} for it.")
        try:
            translation = recording.finish(outputs, states)
        except Untranslatable as problem:
            raise TraceError(f"{name} returned a tensor {problem}") from None
    found = Found(translation, tree, recording.brought)
    entries = [((call, batch), stand_ins), *recording.entries, (key, (translation, tree))]
    return _Run(found, entries, list(map(_value, found.operands())))


def split_result(name: str, result: Any, state: optree.PyTreeSpec) -> tuple[Any, list[Any]]:
    """The output, and the leaves of the new state."""
    if (leaves := _leaves_like(result, state)) is not None and leaves:
        return leaves[0], leaves
    if (
        isinstance(result, tuple | list)
        and len(result) == 2
        and (leaves := _leaves_like(result[1], state)) is not None
    ):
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
    readable = modes.is_unobserved([operand]) and not modes.transforms() and not operand.is_meta
    return operand.detach().clone() if readable else None


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
    return one is other or np.array_equal(one, other, equal_nan=True)


@contextlib.contextmanager
def _undone_on_failure(cell: nn.Module) -> Iterator[None]:
    """A cell that keeps tensors as attributes must not be left holding stand-ins."""
    places = [each for module in cell.modules() for each in (vars(module), module._buffers)]
    before = [dict(each) for each in places]
    try:
        yield
    except BaseException:
        for place, contents in zip(places, before, strict=True):
            place.clear()
            place.update(contents)
        raise
