"""How a kernel that takes all the steps spreads a row over its threads, and when that pays."""

from __future__ import annotations

from typing import NamedTuple

from recurra.compiler import graph
from recurra.compiler.graph import Step
from recurra.compiler.stages import Phase, Schedule

WARP = 32
# A thread loads this many neighbouring numbers with one instruction.
VECTOR = 4
_REGISTERS, _MOST_REGISTERS_A_THREAD = 65536, 255


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


class Tiling(NamedTuple):
    """A tile has `lanes` columns, and `split` neighbouring threads share the sum of each."""

    lanes: int
    split: int
    resident: int  # The weights that each thread keeps in registers. The rest stay in its cache.
    vector: int = VECTOR

    @property
    def threads(self) -> int:
        return self.lanes * self.split

    @property
    def run(self) -> int:
        """The terms of a sum whose weights lie together."""
        return self.split * self.vector


def step_weights(schedule: Schedule) -> int:
    stages = (stage for stage in schedule.stages if stage.phase is Phase.STEP)
    return sum(x.width * view.shape[0] for each in stages for x in each.sums for view in x.views)


def choose_tiling(step: Step, schedule: Schedule, itemsize: int) -> Tiling | None:
    """None if the step does not fit on one multiprocessor."""
    stages = [stage for stage in schedule.stages if stage.phase is Phase.STEP]
    weights = step_weights(schedule)
    widest = max((part.width for x in step.states for _, part in graph.pieces(x)), default=1)
    if not stages or weights * itemsize > 400 << 10:
        return None
    lanes = max(16, min(power_of_two(widest), 128 if weights else 512))
    split = max(WARP // lanes, 2 if weights else 1)
    while lanes * split < 256 and weights > 32 * lanes * split and split < 8:
        split *= 2
    values = sum(-(-x.width // lanes) * (len(x.loads) + len(x.sums)) for x in stages)
    words = itemsize // 4
    spare = min(_REGISTERS // (lanes * split), _MOST_REGISTERS_A_THREAD) - 70 - 2 * values * words
    return Tiling(lanes, split, spare // words, VECTOR // words) if spare >= 0 else None


def is_resident(tiling: Tiling, weight_bytes: int, sequences: int) -> bool:
    return weight_bytes * sequences <= 200_000_000
