"""The part of the runtime that starts and ends a scan's work on a group of sequences.

That work is one window of their steps. Between two windows a sequence's place and states wait in a
mark. Windows count live steps, from the end that the forward run starts at.
"""

from recurra.backends.cpu.ir import WORD, Code, Flag, Index, Integer, Module
from recurra.backends.cpu.records import (
    CarryRecord,
    Cursor,
    Fixed,
    Frame,
    Job,
    PortRecord,
    ScanRecord,
    Slot,
    Strides,
    Walk,
    place_of_step,
)

# A column of more rows than this, each a sequence apart, can crowd into a few sets of the cache.
_MOST_STREAMS = 16


def emit_groups(module: Module) -> None:
    """Define `open_group(walk)`, `close_group(walk)`, `seek` and `reset`."""
    Walk.define(module, _locate, _seek, _reset, _open_group, _close_group)


def _state(walk: Walk, carry: CarryRecord, slot: Integer, steps_taken: Index) -> Integer:
    """States alternate between two blocks, since a step reads one while it writes the next."""
    parity = walk.address.code.integer(steps_taken) % 2
    block = walk.scratch + parity * ScanRecord(walk.scan).state_size
    return block + carry.offset + slot * carry.stride


def _mark(walk: Walk, cursor: Cursor, window: Integer) -> Integer:
    """Where a sequence waits before a window. Those that are saved have a place for each window.

    No two sequences share one of those, since a window's worth of rows lies before each.
    """
    code, scan, call = window.code, ScanRecord(walk.scan), walk.call
    dense = walk.frame(Fixed.SLOTS).data == 0
    first = code.choose(dense, cursor.sequence * call.steps, cursor.first)
    saved = walk.frame(Fixed.SAVED).data + call.marks
    saved += (first // call.window + window) * scan.mark_stride
    passing = walk.passing + call.passing_marks + cursor.slot * scan.mark_stride
    return code.choose(scan.saves_marks != 0, saved, passing) + scan.mark


def _locate(code: Code, walk: Walk, port_address: Integer, cursor_address: Integer) -> None:
    """A port's address for step zero of a sequence, or zero if there is no such array."""
    port, cursor, call = PortRecord(port_address), Cursor(cursor_address), walk.call
    with code.when(port_address == 0):
        code.leave(0)
    with code.when(port.frame == Fixed.PASSING):
        lowest = cursor.rank - (cursor.steps - 1) * walk.reverse
        # Where layers have a thread each, one fills this half while the next reads the other.
        half = code.choose(Job(walk.job).layers > 1, walk.window % 2 * call.window, 0)
        row = (half - lowest) * walk.group_size + cursor.slot
        start = walk.passing + call.passing_rows * port.rows_before
        code.leave(start + port.column + row * port.row_size)
    frame = walk.frame(port.frame)
    with code.when(frame.data == 0):
        code.leave(0)
    start = frame.data + port.column
    with code.when(port.row_size == 0):
        index = code.choose(port.per_step != 0, cursor.start, cursor.sequence)
        code.leave(start + port.layer * frame.outer + index * frame.inner)
    index = code.choose(port.per_step != 0, cursor.first, cursor.sequence)
    before = call.rows * port.rows_before + call.batch * port.sequences_before
    code.leave(start + before + index * port.row_size)


def _seek(code: Code, walk: Walk, cursor_address: Integer) -> None:
    """Move a cursor to its next unmasked step, or off the end, noting the resets on the way."""
    cursor, mask, resets = (
        Cursor(cursor_address),
        walk.frame(Fixed.MASK),
        walk.frame(Fixed.RESETS),
    )
    length, reverse = cursor.length, walk.reverse
    # resets[0] lies before step zero, so a scan in reverse never meets it, nor does its adjoint.
    lowest = reverse ^ ScanRecord(walk.scan).adjoint

    def is_set(flags: Frame, step: Integer) -> Flag:
        place = place_of_step(Job(walk.job).frames, step)
        return code.load(flags.data + place * flags.outer + cursor.start * flags.inner, 8) != 0

    with code.repeat(lambda: length > 0):
        step = cursor.position
        boundary = step + reverse
        with (
            code.when((resets.data != 0) & (boundary >= lowest) & (boundary < length)),
            code.when(is_set(resets, boundary)),
        ):
            cursor.pending = 1
        with code.when((mask.data == 0) | (step < 0) | (step >= length)):
            code.leave()
        with code.when(is_set(mask, step)):
            code.leave()
        cursor.position = step + 1 - 2 * reverse


def _reset(code: Code, walk: Walk, slot: Integer, steps_taken: Integer) -> None:
    scan, cursor = ScanRecord(walk.scan), Cursor.at(walk.cursors, slot)
    with (
        CarryRecord.each(scan.carries, scan.carry_count) as carry,
        code.when(carry.persistent == 0),
    ):
        state = _state(walk, carry, slot, steps_taken)
        spill = code.call("locate", walk.address, carry.spill, cursor.address)
        with code.when(spill != 0):
            code.call("add_numbers", spill, state, carry.width)
        source = code.call("locate", walk.address, carry.reset, cursor.address)
        code.call("copy_numbers", state, source, carry.width)


def _open_group(code: Code, walk: Walk) -> None:
    """Set up a cursor for each sequence that has a part in the window, and load its states."""
    scan, slots = ScanRecord(walk.scan), walk.frame(Fixed.SLOTS).data
    low, opened = walk.window * walk.window_steps, code.counter(0)
    # The program's own buffers lie sequence by sequence, unless a step has many rows.
    by_step = (slots == 0) & (walk.call.batch > _MOST_STREAMS)
    with code.loop(walk.group_size) as j:
        cursor, index = Cursor.at(walk.cursors, j), walk.group_start + j * walk.group_spacing
        for planned in code.either(slots != 0):
            for name in Slot.fields:
                dense = walk.call.steps if name in ("count", "length") else index
                setattr(cursor, name, getattr(Slot.at(slots, index), name) if planned else dense)
        with code.when((slots == 0) & ~by_step):
            cursor.first = index * walk.call.steps
        with code.when(scan.once != 0):
            cursor.count = cursor.count.at_most(1)
        # An empty sequence passes its state on in the first window.
        with code.when((cursor.count > low) | (low == 0)):
            _open_cursor(code, walk, cursor, j, low)
            opened.value = j + 1
    with code.loop(scan.port_count) as p:
        port = PortRecord.at(scan.ports, p)
        strides, outer = Strides.at(walk.strides, p), walk.frame(port.frame).outer
        apart = code.choose(by_step, walk.call.batch, 1)
        apart = code.choose(port.frame == Fixed.PASSING, walk.group_size, apart)
        strides.live_step = port.row_size * apart * port.per_step
        strides.step = code.choose(port.row_size == 0, outer, 0) * port.per_step
    walk.drops_final = code.choose(Cursor(walk.cursors).ahead == 0, scan.adjoint, 0)
    with code.when(scan.adjoint != 0), CarryRecord.each(scan.carries, scan.carry_count) as carry:
        for place in (carry.final, carry.spill):
            with code.when(code.call("locate", walk.address, place, walk.cursors) != 0):
                walk.drops_final = 0
    walk.active = walk.opened = opened.value
    walk.taken = 0
    walk.wait_for_team()


def _open_cursor(code: Code, walk: Walk, cursor: Cursor, j: Integer, low: Integer) -> None:
    scan, count, reverse = ScanRecord(walk.scan), cursor.count, walk.reverse
    steps = (count - low).at_most(walk.window_steps)
    behind = code.choose(scan.adjoint != 0, count - low - steps, low)
    cursor.slot, cursor.steps, cursor.ahead, cursor.pending = j, steps, count - behind - steps, 0
    cursor.position = (cursor.length - 1) * reverse
    cursor.rank = code.choose(reverse != 0, count - 1 - behind, behind)
    mark = code.counter(0)
    with code.when(behind > 0):
        mark.value = _mark(walk, cursor, walk.window)
        cursor.position = code.load(mark.value)
    with code.loop(scan.port_count) as p:
        port = PortRecord.at(scan.ports, p).address
        origin = code.call("locate", walk.address, port, cursor.address)
        code.store(walk.origins + (j * scan.port_count + p) * WORD, origin)
    with code.when(walk.member == 0), CarryRecord.each(scan.carries, scan.carry_count) as carry:
        initial = code.call("locate", walk.address, carry.initial, cursor.address)
        source = code.choose(behind > 0, mark.value + carry.marked, initial)
        code.call("copy_numbers", _state(walk, carry, j, 0), source, carry.width)


def _close_group(code: Code, walk: Walk) -> None:
    """Mark the sequences that go on. Give the others their last resets, and store their states."""
    scan = ScanRecord(walk.scan)
    # Once threads no longer wait, another may still have to read the marks of this window.
    code.require(~Job(walk.job).is_stopped)
    with code.when((walk.member == 0) & (scan.replays == 0)), code.loop(walk.opened) as j:
        cursor, mark = Cursor.at(walk.cursors, j), code.counter(0)
        goes_on = cursor.ahead > 0
        with code.when(goes_on):
            mark.value = _mark(walk, cursor, walk.window + 1)
            code.store(mark.value, cursor.position)
        with code.when(~goes_on & (walk.frame(Fixed.RESETS).data != 0)):
            code.call("seek", walk.address, cursor.address)
            with code.when(cursor.pending != 0):
                code.call("reset", walk.address, j, cursor.steps)
        with CarryRecord.each(scan.carries, scan.carry_count) as carry:
            final = code.call("locate", walk.address, carry.final, cursor.address)
            place = code.choose(goes_on, mark.value + carry.marked, final)
            with code.when(place != 0):
                code.call("copy_numbers", place, _state(walk, carry, j, cursor.steps), carry.width)
    walk.wait_for_team()
