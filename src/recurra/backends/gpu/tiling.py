"""How a kernel that takes all the steps spreads a row over its threads, and when that pays."""

from __future__ import annotations

from typing import NamedTuple

from recurra.arrays import round_up
from recurra.compiler import graph
from recurra.compiler.graph import Step
from recurra.compiler.stages import Phase, Schedule

WARP = 32
# A thread loads this many neighbouring numbers with one instruction.
VECTOR = 4
_REGISTERS, _MOST_REGISTERS_A_THREAD = 65536, 255
# With no more threads than this, each can have all the registers that it can name.
_THREADS = 256
# Addresses, flags and partial results. With fewer, an LSTM of 128 units spills for sm_90.
_WORKING_REGISTERS = 70
# An H100's multiprocessor has 256 KiB of registers and as much first cache.
_ON_CHIP = 400 << 10
_MOST_UNROLLED = 640
# Not timed. About six rounds of an H100's multiprocessors, for an LSTM of 128 units.
_MOST_BYTES_A_STEP = 200_000_000


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


class Tiling(NamedTuple):
    """A tile has `lanes` columns, and `split` neighbouring threads share the sum of each."""

    lanes: int
    split: int
    resident: int  # The weights that each thread keeps in registers. The rest stay in its cache.
    vector: int  # The numbers in one load: half as many in float64.

    @property
    def threads(self) -> int:
        return self.lanes * self.split

    @property
    def run(self) -> int:
        """The terms of a sum whose weights lie together."""
        return self.split * self.vector


def step_weights(schedule: Schedule, lanes: int = 1) -> int:
    """With the columns of each product rounded up to whole tiles."""
    sums = (x for stage in schedule.stages if stage.phase is Phase.STEP for x in stage.sums)
    return sum(round_up(x.width, lanes) * view.shape[0] for x in sums for view in x.views)


def choose_tiling(step: Step, schedule: Schedule, itemsize: int) -> Tiling | None:
    """None if the step does not fit on one multiprocessor."""
    stages = [stage for stage in schedule.stages if stage.phase is Phase.STEP]
    weights, words = step_weights(schedule), itemsize // 4
    widest = max((part.width for x in step.states for _, part in graph.pieces(x)), default=1)
    lanes = max(16, min(power_of_two(widest), 128 if weights else 512))
    if weights and round_up(widest, 64) < round_up(widest, lanes):
        lanes = 64
    split = max(WARP // lanes, 2 if weights else 1)
    while lanes * split < _THREADS and weights > 32 * lanes * split and split < 8:
        split *= 2
    values = sum(-(-x.width // lanes) * (len(x.loads) + len(x.sums)) for x in stages)
    registers = min(_REGISTERS // (lanes * split), _MOST_REGISTERS_A_THREAD)
    spare = (registers - _WORKING_REGISTERS) // words - 2 * values
    # Each thread has an instruction for every weight of its columns, used or not.
    unrolled = step_weights(schedule, lanes) // (lanes * split)
    fits = weights * itemsize <= _ON_CHIP and spare >= 0 and unrolled <= _MOST_UNROLLED
    return Tiling(lanes, split, spare, VECTOR // words) if stages and fits else None


def is_resident(weight_bytes: int, sequences: int) -> bool:
    """Each sequence goes through the weights by itself, where cuBLAS shares them among rows."""
    return weight_bytes * sequences <= _MOST_BYTES_A_STEP
