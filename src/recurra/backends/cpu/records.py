"""The structures that Python, the runtime and the kernels share.

Every field is a 64-bit integer; sizes, strides and offsets count bytes. A record's class both packs
it in Python and, made from an address, reads and writes it in generated code.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from operator import itemgetter
from typing import Any, ClassVar, Self

from recurra.backends.cpu.ir import WORD, Code, Flag, Index, Integer, Module


class Field:
    def __set_name__(self, owner: type[Record], name: str) -> None:
        self.offset = len(owner.fields) * WORD
        owner.fields = (*owner.fields, name)

    def __get__(self, record: Record, owner: object) -> Integer:
        return record.address.code.load(record.address + self.offset)

    def __set__(self, record: Record, value: Index) -> None:
        record.address.code.store(record.address + self.offset, value)


class Record:
    fields: ClassVar[tuple[str, ...]] = ()

    _layout: ClassVar[struct.Struct]
    _in_order: ClassVar[itemgetter[Any]]

    def __init_subclass__(cls) -> None:
        cls._layout, cls._in_order = struct.Struct(f"{len(cls.fields)}q"), itemgetter(*cls.fields)

    def __init__(self, address: Integer) -> None:
        self.address = address

    @classmethod
    def size(cls) -> int:
        return len(cls.fields) * WORD

    @classmethod
    def pack(cls, **values: int) -> bytes:
        return cls._layout.pack(*cls._in_order(values))

    @classmethod
    def at(cls, table: Integer, index: Index) -> Self:
        return cls(table + index * cls.size())

    @classmethod
    def local(cls, code: Code) -> Self:
        return cls(code.stack(cls.size()))

    @classmethod
    @contextmanager
    def each(cls, table: Integer, count: Index) -> Iterator[Self]:
        with table.code.loop(count) as index:
            yield cls.at(table, index)

    @classmethod
    def define(cls, module: Module, *emitters: Callable[..., None]) -> None:
        """A function for each `_name(code, record, *integers)`, given the record's address."""
        for emit in emitters:
            with module.function(
                emit.__name__.removeprefix("_"), emit.__code__.co_argcount - 1
            ) as code:
                emit(code, cls(code.arguments[0]), *code.arguments[1:])

    def address_of(self, field: str) -> Integer:
        return self.address + self.fields.index(field) * WORD


class Fixed(IntEnum):
    """The arrays that every call starts with. The program's arguments and weights follow."""

    WORKSPACE = 0
    PACKED = 1
    SAVED = 2
    PASSING = 3  # It has no data, since each crew has its own; see `Walk`.
    SLOTS = 4
    LENGTHS = 5  # The `outer` of a vector of integers is the size of an item.
    OFFSETS = 6
    MASK = 7
    RESETS = 8
    STEP_SIZES = 9  # Once the rows are planned, this has the first row of each step.
    ORDER = 10


class Frame(Record):
    """One array of a call. `data` is zero if there is none."""

    data = Field()
    outer = Field()  # From one step, or one layer of a stacked state, to the next.
    inner = Field()  # From one sequence to the next; in a ragged array, from one row.


def place_of_step(frames: Integer, step: Integer) -> Integer:
    """A step's index along the `outer` stride of the caller's per-step arrays."""
    code, starts = step.code, Frame.at(frames, Fixed.STEP_SIZES).data
    place = code.counter(step)
    with code.when(starts != 0):
        place.value = code.load(starts + step * WORD)
    return place.value


class Slot(Record):
    """One sequence. Slots lie in order of their counts, the greatest first."""

    sequence = Field()
    count = Field()  # Its steps, less the masked ones.
    length = Field()
    start = Field()  # Its index along the `inner` stride of the caller's per-step arrays.
    first = Field()  # Its first row in the program's own buffers, which hold only live steps.


class Cursor(Slot):
    """A sequence that is being walked."""

    slot = Field()  # Its place in its group.
    steps = Field()  # Those that it takes in this window,
    ahead = Field()  # and those that are left after it.
    position = Field()  # The next step to look at.
    rank = Field()  # That of its next row among its live steps.
    pending = Field()  # Whether a reset lies between its last row and that step.


class Strides(Record):
    """How a port moves along a sequence. The program's own buffers leave out masked steps."""

    step = Field()
    live_step = Field()


class PortRecord(Record):
    """Where a port lies. An internal buffer's place depends on the size of the call."""

    frame = Field()
    column = Field()
    layer = Field()
    per_step = Field()
    lines = Field()  # About how many cache lines a row touches.
    row_size = Field()  # Zero for the caller's arrays.
    rows_before = Field()  # The offset, for each row of the call,
    sequences_before = Field()  # and for each sequence.


class CarryRecord(Record):
    """One state: its ports, each the address of a record or zero, and its place in scratch."""

    initial = Field()
    final = Field()
    reset = Field()
    spill = Field()
    persistent = Field()
    width = Field()  # In elements.
    offset = Field()
    stride = Field()
    marked = Field()  # Its offset in a mark, which starts with the cursor's position.


class PackRecord(Record):
    """Copy a weight view into panels."""

    slot = Field()
    source = Field()
    depth = Field()  # In elements, as is the width.
    width = Field()
    source_depth_stride = Field()
    source_column_stride = Field()
    destination = Field()
    depth_stride = Field()
    vector_stride = Field()
    panel_vectors = Field()
    panel_stride = Field()


class WeightRecord(Record):
    frame = Field()
    gradient_frame = Field()  # Zero if no gradient is taken.
    private = Field()  # Where shards after the first add up their part of the gradient.
    width = Field()  # In elements.


def row_entry(row: Integer, ports: Index, port: Index = -1) -> Integer:
    """An offset in the row table, where each row has a reset flag, then its ports' addresses."""
    return (row * (ports + 1) + port + 1) * WORD


class Tables(Record):
    """The offset of each of a walk's tables in its thread's part of the workspace."""

    rows = Field()
    weights = Field()
    gradients = Field()
    cursors = Field()
    origins = Field()
    strides = Field()
    sizes = Field()
    queue_start = Field()


class ScanRecord(Record):
    before = Field()  # The three functions of its kernel.
    step = Field()
    after = Field()
    reverse = Field()
    adjoint = Field()
    once = Field()
    replays = Field()
    saves_marks = Field()  # Whether its marks lie among the saved values.
    mark = Field()  # The offset of its own among those of all scans,
    mark_stride = Field()  # and their size.
    ports = Field()  # The inputs, then the outputs.
    port_count = Field()
    prefetched = Field()  # How many of the ports to prefetch.
    carries = Field()
    carry_count = Field()
    packs = Field()
    pack_count = Field()
    pack_parts = Field()
    weights = Field()
    weight_count = Field()
    packed = Field()  # The offset of its packed weights.
    deepest_tile = Field()
    tile = Field()  # The rows of its tallest tile.
    chunk = Field()  # The most rows planned at once.
    state_size = Field()  # From the states of even steps to those of odd steps.
    tables = Field()  # A `Tables` record.
    row_cycles = Field()  # About how long a row takes, and a step however few its rows.
    step_cycles = Field()


class ChainRecord(Record):
    scans = Field()
    scan_count = Field()
    direction = Field()  # Its position among the chains of its block.
    ends_block = Field()
    has_windows = Field()
    unwinds = Field()


class ProgramRecord(Record):
    chains = Field()
    chain_count = Field()
    thread_size = Field()  # Each thread's part of the workspace.
    gradients = Field()  # A `WeightRecord` for each.
    gradient_count = Field()
    private_size = Field()  # Each shard's gradients.
    # What the runtime needs of the process, so that it links against nothing.
    create_thread = Field()
    join_thread = Field()
    yield_thread = Field()


class Sizes(Record):
    """What the shapes of a call's arrays tell. Each is negative while it is unknown."""

    steps = Field()
    batch = Field()
    total = Field()
    bounds = Field()  # The number of offsets.

    @property
    def cells(self) -> Integer:
        """The rows of a per-step array, whether they are taken or not."""
        return self.address.code.choose(self.total >= 0, self.total, self.steps * self.batch)


class Call(Record):
    program = Field()
    steps = Field()
    batch = Field()
    rows = Field()
    reverse = Field()
    window = Field()  # In steps.
    marks = Field()  # Their offset among the saved values.
    passing_rows = Field()  # A crew's memory has so many for each of its buffers,
    passing_marks = Field()  # then from here a mark for each sequence of a group,
    passing_packed = Field()  # then the weights of one scan if it `packs_late`,
    passing_size = Field()  # and ends here.
    packs_late = Field()  # Whether each scan is packed just before it runs.
    directions = Field()  # Threads share out the chains of a block,
    shards = Field()  # the sequences of a chain,
    layers = Field()  # its scans,
    team = Field()  # or the units of each stage.
    overwrites = Field()  # Whether the first chunks write every gradient whole.
    frozen = Field()  # The address of packed weights that outlive the call, or zero.
    per_thread = Field()  # Offsets in the workspace, which starts with the temporary buffers.
    passing = Field()
    private = Field()
    packed = Field()
    pool_size = Field()  # A `Pool` whose threads to use, or zeros.
    run_in_pool = Field()
    thread_number = Field()
    thread_count = Field()


class Watch(Record):
    """How a long call learns that it should end early."""

    look = Field()  # A function of this record, which any thread may call. It gives a `Sight`.


class Sight(IntEnum):
    NOT_MINE = 0  # Only one thread can tell.
    GO_ON = 1
    STOP = 2


class Job(Record):
    """What the threads of one call share."""

    call = Field()
    frames = Field()
    directions = Field()
    shards = Field()
    layers = Field()
    team = Field()
    threads = Field()  # Zero until all have been started.
    arrived = Field()
    generation = Field()
    mode = Field()  # The caller's floating-point mode.
    watch = Field()  # Zero if the call cannot be stopped.
    is_due = Field()  # Whether some thread has worked for long since the last look at that.
    stopped = Field()

    @property
    def is_stopped(self) -> Flag:
        return self.address.code.observe(self.address_of("stopped")) != 0

    @property
    def planned_threads(self) -> Integer:
        return self.directions * self.shards * self.layers * self.team

    def data(self, frame: Index) -> Integer:
        return Frame.at(self.frames, frame).data

    def gradient(self, slot: WeightRecord, shard: Index) -> Integer:
        """Where a shard adds up its part of a weight's gradient."""
        code, call = self.address.code, Call(self.call)
        private = self.data(Fixed.WORKSPACE) + call.private + slot.private
        private += ProgramRecord(call.program).private_size * (shard - 1)
        return code.choose(code.integer(shard) > 0, private, self.data(slot.gradient_frame))


class Context(Record):
    """What one thread hands to a kernel."""

    scratch = Field()  # Shared by a team,
    own_scratch = Field()  # and laid out alike for each of its members.
    packed = Field()
    rows = Field()  # The row table; see `row_entry`.
    weights = Field()  # The address of each weight slot, and of its gradient.
    gradients = Field()
    overwrites = Field()  # Whether those hold nothing yet, so that this chunk writes them.
    drops_state = Field()  # Whether nothing will read the state after this step.
    member = Field()
    team = Field()
    wait = Field()  # A function of `job` that returns once the whole team has called it.
    job = Field()
    queue = Field()  # The next entry to prefetch; see prefetch.py.
    queue_start = Field()

    def wait_for_team(self) -> None:
        code = self.address.code
        with code.when(self.team > 1):
            code.call(self.wait, self.job)


class Walk(Context):
    """The rest of a thread's state while it runs one scan."""

    layer = Field()  # Its place among the threads that share out a chain's scans.
    passing = Field()  # The memory of its crew: the threads that work on the same sequences.
    group_start = Field()  # Among the slots.
    group_spacing = Field()
    group_size = Field()
    window = Field()
    window_steps = Field()
    scan = Field()
    reverse = Field()
    cursors = Field()
    origins = Field()  # For each cursor, each port's address at step zero.
    strides = Field()  # For each port, a `Strides` record.
    sizes = Field()  # For each planned step, its number of rows.
    drops_final = Field()  # Whether nothing will read the states after this window.
    opened = Field()  # The cursors that have a part in this window,
    active = Field()  # and those that have steps left.
    taken = Field()  # The steps planned so far.
    cycles = Field()  # Those that it has worked since it last asked whether to stop.

    @property
    def call(self) -> Call:
        return Call(Job(self.job).call)

    def frame(self, index: Index) -> Frame:
        return Frame.at(Job(self.job).frames, index)
