"""All that is decided about a step's kernel before any code is emitted: tiles and memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from recurra.arrays import DType, round_up
from recurra.backends.cpu.dots import Dot, RoundingDot, dot_of
from recurra.backends.cpu.target import Caches, Target
from recurra.backends.cpu.tiles import BUSY_SUMS, Tile, choose_tile
from recurra.compiler.graph import Node, Step
from recurra.compiler.precision import Precision
from recurra.compiler.stages import Limits, Phase, Stage, schedule
from recurra.compiler.views import View

LINE = 64
# The most sequences that are walked together.
GROUP = 64
# Tiles may load whole vectors from past the end of a row, and never use them.
_OVERRUN = 16 * LINE
# Copying an input costs about as much as multiplying it into half a vector of columns.
_UNCOPIED_VECTORS = 16
# More terms could overflow a sum. Fewer are never cut up, since each part would be scaled apart.
_DEEPEST_INT8 = 1 << 16


class Form(Enum):
    """The few kernels of one step. The last two give the same bits."""

    UNPACKED = auto()  # Products read the caller's weights where they lie.
    HOISTED = auto()  # Input products run before the steps, over many rows at once.
    INLINE = auto()  # They run in the step's own tile, which spares storing their sums.


class Variant(NamedTuple):
    """What a kernel is compiled for, besides its step."""

    target: Target
    caches: Caches
    dtype: DType
    form: Form
    precision: Precision = Precision.FULL


class Segment(NamedTuple):
    """One left operand of a stage, and the (sum, weight) pairs that it is multiplied into."""

    factor: Node
    terms: list[tuple[int, View]]
    dot: Dot

    @property
    def depth(self) -> int:
        return self.dot.depth(self.factor.width)


@dataclass
class Panels:
    """A stage's packed weights and the tiles that read them.

    A panel holds what one tile reads, in the order that it does: segment by segment, then along the
    depth, then vector by vector, then sum by sum. If it has two `parts`, each segment has half the
    sums and then the other half, so that a few rows more than a tile's can go as one taller tile.
    """

    segments: list[Segment]
    offset: int
    tile: Tile
    vector_bytes: int
    parts: int = 1
    abreast: int = 1  # How many panels a lone row takes at once.

    def vector_stride(self, segment: Segment) -> int:
        return len(segment.terms) // self.parts * self.vector_bytes

    def depth_stride(self, segment: Segment) -> int:
        return self.tile.vectors * self.vector_stride(segment)

    def start(self, segment: Segment, term: int) -> int:
        """Where a term's weights begin in its segment."""
        part, place = divmod(term, len(segment.terms) // self.parts)
        return part * self.size_of(segment) // self.parts + place * self.vector_bytes

    def size_of(self, segment: Segment) -> int:
        return self.parts * segment.depth * self.depth_stride(segment)

    @property
    def size(self) -> int:
        return sum(map(self.size_of, self.segments))


class Pack(NamedTuple):
    """Where a view goes. Its vectors of columns fill one panel after the other."""

    view: View
    dot: Dot
    offset: int
    depth_stride: int
    vector_stride: int
    panel_vectors: int
    panel_stride: int


class Rows(NamedTuple):
    """A block of scratch memory."""

    offset: int
    stride: int


def _segments(stage: Stage, dot: Callable[[int], Dot]) -> list[Segment]:
    """Group terms by left operand, keeping each sum's order, so that all forms round alike."""
    queues = [deque(zip(node.operands[1:], node.views, strict=True)) for node in stage.sums]
    segments = []
    while heads := [queue[0][0] for queue in queues if queue]:
        later = {factor for queue in queues for factor, _ in list(queue)[1:]}
        factor = next((head for head in heads if head not in later), heads[0])
        ready = [i for i, queue in enumerate(queues) if queue and queue[0][0] is factor]
        terms = [(i, queues[i].popleft()[1]) for i in ready]
        segments.append(Segment(factor, terms, dot(factor.width)))
    return segments


class Blueprint:
    def __init__(self, step: Step, inputs: int, variant: Variant) -> None:
        self.step, self.inputs, self.variant = step, inputs, variant
        self.itemsize = variant.dtype.itemsize
        self.vector_bytes = variant.target.vector_bytes
        self.lanes = self.vector_bytes // self.itemsize
        # Weights up to this size stay in the second cache beside everything else.
        self.cache_share = variant.caches.level2 * 3 // 4
        self.schedule = schedule(step, self._limits())

        self.is_distant = self.weight_bytes(*Phase) > self.cache_share

        # Every height up to the tallest is emitted, so a cell of many stages would compile slowly.
        fused = sum(bool(stage.sums and stage.nodes) for stage in self.schedule.stages)
        self._tallest_tile = 8 if fused <= 6 else 4

        self.packs: list[Pack] = []
        self.packed_size = 0
        self.panels = {
            stage: self._plan_panels(stage)
            for stage in self.schedule.stages
            if stage.sums and variant.form is not Form.UNPACKED
        }
        self.vectors = [self._plan_vector(view) for view in self.schedule.vectors]
        self.packed_size = round_up(self.packed_size, LINE) + _OVERRUN

        self.tile_rows = max(
            (each.tile.rows for stage, each in self.panels.items() if stage.phase is Phase.STEP),
            default=1,
        )
        # Short chunks keep their scratch close, but each reads all the weights, which matters when
        # those are distant. A chunk must hold at least one step of a whole group.
        resident = self.weight_bytes(*Phase) + self.gradient_bytes <= self.cache_share
        self.chunk = GROUP * 3 // 2 if resident else GROUP * 2
        self.scratch_size = 0
        self.states = [self._allocate(node.width, GROUP) for node in step.states]
        self.state_size = self.scratch_size
        self.scratch_size *= 2
        self.scratch = [
            self._allocate(each.width, self.chunk if each.whole_chunk else GROUP)
            for each in self.schedule.scratch
        ]
        # Each thread rounds a stage's left operands for itself, which spares a team a barrier.
        self.rounded = {
            (stage, factor): self._allocate(
                factor.width, GROUP if stage.phase is Phase.STEP else self.chunk
            )
            for stage in self.panels
            for factor in stage.factors
            if isinstance(self.dot(factor.width), RoundingDot)
        }
        self.scratch_size += _OVERRUN

    def dot(self, terms: int) -> Dot:
        return dot_of(self.variant.precision.at(terms), self.variant.target)

    def weight_bytes(self, *phases: Phase) -> int:
        """The size of the weights that the products of some phases read."""
        stages = (stage for stage in self.schedule.stages if stage.phase in phases)
        shapes = (view.shape for stage in stages for node in stage.sums for view in node.views)
        return self.itemsize * sum(self.dot(terms).depth(terms) * width for terms, width in shapes)

    @property
    def gradient_bytes(self) -> int:
        return self.itemsize * sum(
            view.shape[0] * view.shape[1] for *_, view in self.schedule.outers
        )

    @property
    def pack_parts(self) -> int:
        """Views share the lines of their panels, so all are packed a cache's worth at a time.

        That is unless they are read along their rows, which would then come in short runs.
        """
        if any(pack.view.is_row_major and pack.view.shape[0] > 1 for pack in self.packs):
            return 1
        return 1 + self.packed_size // (self.variant.caches.level2 // 4)

    @property
    def deepest_tile(self) -> int:
        """The most steps that one tile's loops take."""
        panels = self.panels.values()
        return max((sum(s.depth for s in each.segments) for each in panels), default=0)

    def _limits(self) -> Limits:
        if self.variant.form is Form.UNPACKED:
            return Limits(
                sums=1, fused_nodes=-1, depth=1 << 62, unhoisted_depth=0, uncopied_width=0
            )
        cramped, precision = self.variant.target.has_few_registers, self.variant.precision
        # A panel of four vectors and the one being fetched should leave half the cache free.
        depth = max(256, self.variant.caches.level2 // (16 * self.vector_bytes))
        return Limits(
            sums=4 if cramped else 6,
            # A tile's arithmetic is emitted for each of its rows, so a long cell compiles slowly.
            # With few registers the gates spill, and are faster in a pass of their own.
            fused_nodes=4 if cramped else 32,
            depth=_DEEPEST_INT8 if precision is Precision.INT8 else depth,
            # Storing and loading a hoisted sum costs about as much as this many terms.
            unhoisted_depth=1 << 62 if self.variant.form is Form.INLINE else 4,
            # Rounding reads whole vectors, which only scratch has room for.
            uncopied_width=_UNCOPIED_VECTORS * self.lanes if precision is Precision.FULL else 0,
        )

    def _plan_panels(self, stage: Stage) -> Panels:
        segments = _segments(stage, self.dot)
        shapes = [(each.depth, len(each.terms)) for each in segments]
        spare = max(each.dot.spare for each in segments)
        vectors = -(-stage.width // self.lanes)
        # Hoisting is for narrow batches, and for distant weights whatever the batch.
        is_hoisted = self.variant.form is Form.HOISTED and stage.phase is Phase.STEP
        few_rows = (2 if self.is_distant else 1) if is_hoisted else None
        tile = choose_tile(
            self.variant.target,
            shapes,
            len(stage.sums),
            vectors,
            self._tallest_tile,
            few_rows,
            spare,
        )
        panels = Panels(segments, self.packed_size, tile, self.vector_bytes)
        count = -(-vectors // tile.vectors)
        finishes = any(node not in stage.sums for node, _ in stage.stores)
        # Two short tiles would each read the panel, and the second cache cannot feed them.
        shortest = (tile.rows + 1) // 2 * len(stage.sums) * tile.vectors
        is_even = len(stage.sums) % 2 == 0 and all(n == len(stage.sums) for _, n in shapes)
        panels.parts = 1 + (is_even and not finishes and shortest <= BUSY_SUMS and tile.rows > 2)
        panels.abreast = self._abreast(panels, count, tile.vectors * len(stage.sums), finishes)
        offset = self.packed_size
        for segment in segments:
            strides = (panels.depth_stride(segment), panels.vector_stride(segment))
            for term, (_, view) in enumerate(segment.terms):
                start = offset + panels.start(segment, term)
                self.packs.append(
                    Pack(view, segment.dot, start, *strides, tile.vectors, panels.size)
                )
            offset += panels.size_of(segment)
        self.packed_size += panels.size * round_up(count, panels.abreast)
        return panels

    def _abreast(self, panels: Panels, count: int, columns: int, finishes: bool) -> int:
        """How many of a stage's panels a lone row takes at once."""
        caches, chain = self.variant.caches, max(each.dot.chain for each in panels.segments)
        # Gates that are finished in the tile need half the registers.
        free = self.variant.target.registers // (2 if finishes else 1) - 2 - 2 * chain
        most = max(1, free // columns)
        # It has too few sums to hide latency. But reading several panels at once defeats the
        # hardware's prefetcher, so that pays only for weights that stay in the first cache.
        if count * panels.size < caches.level1 * 3 // 4:
            return -(-count // -(-count // most))  # The fewest passes, made equally wide.
        # Main memory gives a fifth more to several streams than to one.
        if count * panels.size > 8 * caches.level2:
            return min(most, 3)
        # Otherwise it takes just enough to keep up with the weights as they come.
        return min(most, count, -(-BUSY_SUMS // 2 * chain // columns))

    def _plan_vector(self, view: View) -> int:
        self.packs.append(Pack(view, self.dot(1), self.packed_size, 0, 0, 1, self.vector_bytes))
        self.packed_size += round_up(view.shape[1], self.lanes) * self.itemsize
        return self.packs[-1].offset

    def _allocate(self, width: int, rows: int) -> Rows:
        stride = round_up(width, self.lanes) * self.itemsize
        # Long rows get an odd number of lines, or a column of them would share a few cache sets.
        if stride >= 8 * LINE:
            stride = (-(-stride // LINE) | 1) * LINE
        block = Rows(self.scratch_size, stride)
        self.scratch_size += round_up(rows * stride, LINE) + 5 * LINE
        return block
