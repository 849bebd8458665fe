"""How a call's work is shared among threads: by a rough model of its time, in cycles."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from recurra.backends.cpu.blueprint import Blueprint
from recurra.backends.threads import Pool
from recurra.compiler import chains
from recurra.compiler.program import Program, Scan
from recurra.compiler.stages import Phase
from recurra.sequences import Extent

# Starting and joining a thread takes tens of microseconds, so it must get several times that.
_CYCLES_PER_THREAD = 500_000
# Waking a pool takes a few. Training still needs the larger share, as saved values change cores.
_CYCLES_PER_POOLED_THREAD = 60_000
# A barrier takes a few hundred cycles, and fetching what the others wrote before it many more.
_BARRIER = 2_500
# What is left of the arithmetic of threads that hand each other every row.
_EFFICIENCY = 0.88
# Planning a row, and waiting for a stage's last result.
_ROW, _STAGE = 20, 60
# The rows of two shards meet in each step, and their cache lines pass to and fro.
_SHARED_LINES = 400
# The bytes that one core streams in a cycle from its second cache, and from beyond it.
_NEAR, _FAR = 36, 22
# The model is rough, so threads must promise this much.
_LEAST_GAIN = 1.15


class Split(NamedTuple):
    """Threads take different chains of a block, sequences, scans of a chain, or units."""

    directions: int = 1
    shards: int = 1
    layers: int = 1
    team: int = 1

    @property
    def threads(self) -> int:
        return math.prod(self)


_ALONE = Split()


def row_cycles(scan: Blueprint) -> float:
    products = (scan.weight_bytes(*Phase) + scan.gradient_bytes) / scan.vector_bytes / 2
    rest = sum((2 * len(x.nodes) + 1) * -(-x.width // scan.lanes) for x in scan.schedule.stages)
    return products + rest + _ROW


def streaming_cycles(scan: Blueprint) -> int:
    return scan.weight_bytes(Phase.STEP) // _FAR + _STAGE


class Cost(NamedTuple):
    per_row: float
    recurrent: tuple[int, ...]  # The bytes that each scan streams in a step, however few the rows.
    weights: int  # The bytes of all of them, and of their gradients.
    gradients: int
    trains: bool  # Whether it saves values, or reads saved ones.
    cache_share: int
    stages: int
    directions: int
    # The share of the work in each scan that can have a thread, a window behind the one before.
    layers: tuple[float, ...]

    @classmethod
    def of(cls, program: Program, blueprints: Mapping[Scan, Blueprint]) -> "Cost":
        scans, blocks = list(blueprints.values()), chains.blocks(program.layers)
        per_row = [sum(row_cycles(blueprints[scan]) for scan in layer) for layer in program.layers]
        is_plain = len(blocks) == 1 and not any(scan.marks for scan in program.scans)
        return cls(
            per_row=sum(per_row),
            recurrent=tuple(scan.weight_bytes(Phase.STEP) for scan in scans),
            weights=sum(scan.weight_bytes(*Phase) for scan in scans),
            gradients=sum(scan.gradient_bytes for scan in scans),
            trains=bool(program.saved),
            cache_share=scans[0].cache_share,
            stages=sum(x.phase is Phase.STEP for scan in scans for x in scan.schedule.stages),
            directions=max(map(len, program.layers)),
            layers=tuple(each / sum(per_row) for each in per_row) if is_plain else (1,),
        )

    def _cycles(self, extent: Extent, split: Split = _ALONE) -> float:
        (steps, batch, rows), (directions, shards, layers, team) = extent, split
        arithmetic = rows * self.per_row * -(-batch // shards) / max(1, batch)
        per_step = sum(
            x / (_NEAR if x <= self.cache_share * team else _FAR) for x in self.recurrent
        )
        # Shards all fetch the weights, over the same way to memory.
        streaming = max(steps * per_step, shards * (self.weights + self.gradients) / _FAR)
        arithmetic /= _EFFICIENCY if team > 1 else 1
        # The two overlap, but not wholly.
        cycles: float = (arithmetic**3 + streaming**3) ** (1 / 3)
        if team > 1:
            return cycles / team + steps * self.stages * _BARRIER
        cycles += steps * (self.stages * _STAGE + (shards > 1) * _SHARED_LINES)
        if layers > 1:
            cuts = (len(self.layers) * i // layers for i in range(layers + 1))
            cycles *= max(sum(self.layers[start:stop]) for start, stop in pairwise(cuts))
            waiting = (layers - 1) * self.relayed_steps(extent) / max(1, steps)
            return cycles / _EFFICIENCY * (1 + waiting)
        # Each shard but the first has gradients of its own, to be read back and added.
        return cycles / directions + 2 * (shards - 1) / shards * self.gradients / _FAR

    def relayed_steps(self, extent: Extent) -> int:
        """The window for layers on threads of their own. The last waits that long to start."""
        per_window = _BARRIER + (self.weights + self.gradients) / _FAR / len(self.layers)
        return -(-extent.steps // (math.isqrt(int(self._cycles(extent) / per_window)) + 1)) or 1

    def is_small(self, extent: Extent) -> bool:
        """Whether a call would start no thread, however many it may use."""
        return self._cycles(extent) < 2 * _CYCLES_PER_THREAD

    def split(self, extent: Extent, pool: Pool) -> Split:
        if pool.allowed == 1:
            return _ALONE
        cycles, cheap = self._cycles(extent), pool.size and not self.trains
        shares = int(cycles // (_CYCLES_PER_POOLED_THREAD if cheap else _CYCLES_PER_THREAD))
        if shares < 2:
            return _ALONE
        # Starting and meeting take longer with more threads, so they grow as the root of the work.
        ways = self._ways(extent, min(pool.allowed, shares, math.isqrt(8 * shares)), cycles)
        best = min(ways, key=lambda way: self._cycles(extent, way))
        return best if self._cycles(extent, best) * _LEAST_GAIN < cycles else _ALONE

    def _ways(self, extent: Extent, threads: int, cycles: float) -> Iterator[Split]:
        directions = self.directions if threads % self.directions == 0 else 1
        yield Split(directions, shards=max(1, min(threads // directions, extent.batch)))
        yield Split(layers=min(threads, len(self.layers)))
        barriers = max(1, extent.steps * self.stages) * _BARRIER
        yield Split(team=max(1, min(threads, int(cycles // barriers))))
