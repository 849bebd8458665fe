"""All that is decided about a step's kernel before any code is emitted: tiles and memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from recurra.arrays import DType
from recurra.backends.cpu.target import Caches, Target
from recurra.backends.cpu.tiles import Tile, choose_tile
from recurra.compiler.graph import Node, Step
from recurra.compiler.stages import Limits, Phase, Stage, schedule
from recurra.compiler.views import View

LINE = 64
# Tiles may load whole vectors from past the end of a row, and never use them.
_OVERRUN = 16 * LINE


class Variant(NamedTuple):
    """What a kernel is compiled for, besides its step."""

    target: Target
    caches: Caches
    dtype: DType
    packed: bool  # Otherwise products read the caller's weights where they lie.


class Segment(NamedTuple):
    """One left operand of a stage, and the (sum, weight) pairs that it is multiplied into."""

    factor: Node
    terms: list[tuple[int, View]]


@dataclass
class Panels:
    """A stage's packed weights and the tiles that read them.

    A panel holds one vector of columns of every sum: segment by segment, then along the depth.
    """

    segments: list[Segment]
    offset: int
    size: int
    count: int
    tile: Tile
    single_row: Tile


class Pack(NamedTuple):
    view: View
    offset: int
    depth_stride: int
    panel_stride: int


class Rows(NamedTuple):
    """A block of scratch memory."""

    offset: int
    stride: int


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Blueprint:
    def __init__(self, step: Step, inputs: int, variant: Variant) -> None:
        self.step, self.inputs, self.variant = step, inputs, variant
        self.itemsize = variant.dtype.itemsize
        self.vector_bytes = variant.target.vector_bytes
        self.lanes = self.vector_bytes // self.itemsize
        # Weights up to this size stay in the second cache beside everything else.
        self.cache_share = variant.caches.level2 * 3 // 4
        self.schedule = schedule(step, self._limits())

        self.packs: list[Pack] = []
        self.packed_size = 0
        self.panels = {
            stage: self._plan_panels(stage)
            for stage in self.schedule.stages
            if stage.sums and variant.packed
        }
        self.vectors = [self._plan_vector(view) for view in self.schedule.vectors]
        self.packed_size = round_up(self.packed_size, LINE) + _OVERRUN

        self.tile_rows = max(
            (each.tile.rows for stage, each in self.panels.items() if stage.phase is Phase.STEP),
            default=1,
        )
        self.group, self.chunk = self._row_counts()
        self.outer_depth = 128
        self.scratch_size = 0
        self.states = [self._allocate(node.width, self.group) for node in step.states]
        self.state_size = self.scratch_size
        self.scratch_size *= 2
        self.scratch = [
            self._allocate(each.width, self.chunk if each.whole_chunk else self.group)
            for each in self.schedule.scratch
        ]
        self.scratch_size += _OVERRUN

    def weight_bytes(self, *phases: Phase) -> int:
        """The size of the weights that the products of some phases read."""
        stages = (stage for stage in self.schedule.stages if stage.phase in phases)
        views = (view for stage in stages for node in stage.sums for view in node.views)
        return self.itemsize * sum(view.shape[0] * view.shape[1] for view in views)

    @property
    def gradient_bytes(self) -> int:
        return self.itemsize * sum(
            view.shape[0] * view.shape[1] for *_, view in self.schedule.outers
        )

    def _limits(self) -> Limits:
        if not self.variant.packed:
            return Limits(sums=1, fused_nodes=-1, depth=1 << 62, unhoisted_depth=0)
        return Limits(
            sums=6 if self.variant.target.registers > 16 else 4,
            # A tile's arithmetic is emitted for each of its rows, so a long cell compiles slowly.
            fused_nodes=32,
            # A tile's four panels and the four being fetched should leave most of the cache free.
            depth=max(256, self.variant.caches.level2 // (16 * self.vector_bytes)),
            # Storing and loading a hoisted sum costs about as much as this many terms.
            unhoisted_depth=4,
        )

    def _plan_panels(self, stage: Stage) -> Panels:
        terms: dict[Node, list[tuple[int, View]]] = defaultdict(list)
        for index, node in enumerate(stage.sums):
            for factor, view in zip(node.operands[1:], node.views, strict=True):
                terms[factor].append((index, view))
        segments = [Segment(*item) for item in terms.items()]
        shapes = [(factor.width, len(each)) for factor, each in segments]
        vectors = -(-stage.width // self.lanes)
        tile, single_row = (
            choose_tile(self.variant.target, shapes, len(stage.sums), vectors, rows)
            for rows in (8, 1)
        )
        size = sum(depth * count for depth, count in shapes) * self.vector_bytes
        count = max(round_up(vectors, each.vectors) for each in (tile, single_row))
        offset = self.packed_size
        for factor, each in segments:
            stride = len(each) * self.vector_bytes
            for column, (_, view) in enumerate(each):
                self.packs.append(Pack(view, offset + column * self.vector_bytes, stride, size))
            offset += factor.width * stride
        panels = Panels(segments, self.packed_size, size, count, tile, single_row)
        self.packed_size += size * count
        return panels

    def _plan_vector(self, view: View) -> int:
        self.packs.append(Pack(view, self.packed_size, 0, self.vector_bytes))
        self.packed_size += round_up(view.shape[1], self.lanes) * self.itemsize
        return self.packs[-1].offset

    def _row_counts(self) -> tuple[int, int]:
        """How many sequences to walk together, and how many rows to take in one chunk."""
        level2 = self.variant.caches.level2
        widths = sum(each.width for each in self.schedule.scratch if each.whole_chunk)
        row_bytes = max(LINE, widths * self.itemsize)
        resident = self.weight_bytes(*Phase) + self.gradient_bytes
        if resident > self.cache_share:
            # Each chunk reads the weights from beyond the cache, so chunks should be few.
            chunk = max(64, min(384, (16 * level2) // row_bytes))
        else:
            chunk = max(64, min(256, (level2 - resident) // 2 // row_bytes))
        return 64, chunk

    def _allocate(self, width: int, rows: int) -> Rows:
        stride = round_up(width, self.lanes) * self.itemsize
        # Long rows get an odd number of lines, or a column of them would share a few cache sets.
        if stride >= 8 * LINE:
            stride = (-(-stride // LINE) | 1) * LINE
        block = Rows(self.scratch_size, stride)
        self.scratch_size += round_up(rows * stride, LINE) + 5 * LINE
        return block
