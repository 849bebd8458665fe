"""Find the translation of what a cell does now, and the operands that it now has."""

from __future__ import annotations

import contextlib
from collections import deque
from itertools import chain
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from recurra.hosts.torch import modes
from recurra.torch.translation import recordings
from recurra.torch.translation.recordings import Call, Entries, Found, Pattern
from recurra.torch.translation.tapes import Replay, Strayed, Tape

_MOST_TAPES, _MOST_PATTERNS = 256, 16


class _Tapes:
    """One cell's, by the call and the size of batch that they are for."""

    def __init__(self) -> None:
        self.roots: Tape = {}
        self.attributes: list[dict[str, Any]] = []  # Those of each of its modules.
        self._patterns: deque[Pattern] = deque(maxlen=_MOST_PATTERNS)
        self._count = 0

    def root(self, call: Call, batch: int) -> tuple[list[Tensor], Tape] | None:
        if (found := self.roots.get((call, batch))) is None:
            if self._count >= _MOST_TAPES:
                self.roots, self._count = {}, 0
            for pattern in self._patterns.copy():
                if pattern.call == call:
                    self.add(call, batch, pattern.at(batch))
            found = self.roots.get((call, batch))
        return found

    def add(self, call: Call, batch: int, entries: Entries) -> None:
        (_, stand_ins), *rest = entries
        tape, self._count = (
            self.roots.setdefault((call, batch), (stand_ins, {}))[1],
            self._count + 1,
        )
        for key, result in rest:
            tape = tape.setdefault(key, (result, {}))[1]

    def add_pattern(self, pattern: Pattern) -> None:
        if all(pattern.keys != each.keys for each in self._patterns.copy()):
            self._patterns.append(pattern)
            self.roots, self._count = {}, 0


_tapes: WeakKeyDictionary[nn.Module, _Tapes] = WeakKeyDictionary()


def find(cell: nn.Module, call: Call, steps: Any, batch: Any) -> Found:
    """The sizes may be symbolic. The batch is then fixed only if the cell depends on it."""
    tapes, size = _tapes.get(cell) or _tapes.setdefault(cell, _Tapes()), max(1, modes.hint(batch))
    with modes.without_autocast(), modes.without_saved_tensor_hooks():
        # An exporter loses its place among the modules if an exception passes through one.
        found = None if torch.compiler.is_exporting() else _run(cell, tapes, call, steps, size)
        found = found or _translate(cell, tapes, call, steps, batch)
    if not found.suits_any_batch:
        int(batch)  # This is what makes a compiler fix a symbolic size.
    return found


def _translate(cell: nn.Module, tapes: _Tapes, call: Call, steps: Any, batch: Any) -> Found:
    size = max(1, modes.hint(batch))
    tapes.attributes = list(map(vars, cell.modules()))
    if not (torch.compiler.is_exporting() and type(batch) is int):
        pattern = None
        with contextlib.suppress(Exception):  # A real mistake comes up again, with its real sizes.
            pattern = recordings.for_any_batch(cell, call)
        if pattern:
            tapes.add_pattern(pattern)
            if found := _run(cell, tapes, call, steps, size):
                return found
    tapes.add(call, size, recordings.for_one_batch(cell, call, size))
    if (found := _run(cell, tapes, call, steps, size)) is None:
        raise recordings.unsteady(cell)
    return found


def _run(cell: nn.Module, tapes: _Tapes, call: Call, steps: Any, batch: int) -> Found | None:
    if (root := tapes.root(call, batch)) is None:
        return None
    before = _values(tapes)
    found = _replay(cell, call, *root)
    if found and not all(map(is_, before, _values(tapes))):
        # It sets an attribute, such as a counter. Only the remaining steps tell if that matters.
        for _ in range(modes.hint(steps) - 1):
            again = _replay(cell, call, *root)
            if (
                not again
                or again.translation is not found.translation
                or _numbers(again) != _numbers(found)
            ):
                raise recordings.unsteady(cell)
    return found


def _values(tapes: _Tapes) -> list[Any]:
    return [*chain.from_iterable(map(dict.values, tapes.attributes))]


def _numbers(found: Found) -> list[float]:
    return [each for each in found.brought if isinstance(each, float)]


def _replay(cell: nn.Module, call: Call, stand_ins: list[Tensor], tape: Tape) -> Found | None:
    replay = Replay(tape)
    try:
        with replay:
            result = cell(*call.tree.unflatten(stand_ins))
    except Strayed:
        return None
    end = replay.tape.get(replay.last_key(result))
    return Found(*end[0], brought=replay.brought) if end else None  # type: ignore[misc]
