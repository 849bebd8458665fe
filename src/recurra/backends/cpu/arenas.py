"""Where a program's own buffers lie, and how long the windows are that bound some of them."""

import math
from collections.abc import Iterable
from typing import Any

from recurra.arrays import round_up
from recurra.backends.cpu.blueprint import GROUP, LINE
from recurra.backends.cpu.ir import WORD
from recurra.compiler.program import Buffer, Home

# Each window starts by reading its scans' weights and moving their states, which these rows repay.
_WINDOW_ROWS = 2048
_LEAST_REPLAYED_ROWS = 256


class Arena:
    """Rows for each step, then rows for each sequence, then marks. The call says how many."""

    def __init__(self, buffers: Iterable[Buffer], itemsize: int) -> None:
        self.per_row = self.per_sequence = self.per_mark = 0
        self.places: dict[Buffer, dict[str, int]] = {}
        self.marks: dict[Buffer, int] = {}
        for buffer in dict.fromkeys(buffers):
            if buffer.home is Home.MARKS:
                self.marks[buffer] = self.per_mark
                self.per_mark += round_up(WORD + buffer.width * itemsize, WORD)
                continue
            size = round_up(max(1, buffer.width) * itemsize, LINE)
            self.places[buffer] = {
                "row_size": size,
                "rows_before": self.per_row,
                "sequences_before": self.per_sequence,
            }
            self.per_row += size * buffer.per_step
            self.per_sequence += size * (not buffer.per_step)

    def size(self, rows: Any, batch: Any, marks: Any = 0) -> Any:
        return rows * self.per_row + batch * self.per_sequence + marks * self.per_mark

    def saved_size(self, rows: Any, batch: Any) -> Any:
        """It never falls as the rows rise, and takes a host's symbolic sizes."""
        return self.size(rows, batch, _checkpoints(rows, batch) if self.marks else 0)


def _checkpoints(rows: Any, batch: Any) -> Any:
    """Twice the root of the steps a sequence, since a replayed row is about four states wide."""
    return math.ceil(2 * (rows * batch) ** 0.5) + 1


def window_steps(rows: int, batch: int, has_checkpoints: bool) -> int:
    group = max(1, min(batch, GROUP))
    if has_checkpoints:
        return max(_LEAST_REPLAYED_ROWS // group, int(rows // _checkpoints(rows, batch)) + 1)
    return _WINDOW_ROWS // group
