"""The part of the runtime that walks one scan: it plans rows and calls the scan's kernel.

A thread takes a group of sequences through all their steps, a chunk of rows at a time. Sequences
come longest first, so those still running are always the first of the group. Each has a cursor that
skips its masked steps, in either direction, and rows are addressed where they lie.
"""

from recurra.backends.cpu import prefetch
from recurra.backends.cpu.blueprint import GROUP
from recurra.backends.cpu.ir import WORD, Code, Flag, Index, Integer, Module
from recurra.backends.cpu.records import (
    Call,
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
    row_entry,
)


def emit_walk(module: Module) -> None:
    """Define `walk_scan(walk, shard)`, for a walk whose context and tables are set."""
    for emit, arguments in (
        (_locate, 3),
        (_seek, 2),
        (_open_group, 4),
        (_plan_chunk, 1),
        (_reset, 3),
        (_run_chunk, 2),
        (_close_group, 2),
        (_walk_scan, 2),
    ):
        with module.function(emit.__name__.removeprefix("_"), arguments) as code:
            emit(code, Walk(code.arguments[0]), *code.arguments[1:])


def _call(walk: Walk) -> Call:
    return Call(Job(walk.job).call)


def _frame(walk: Walk, index: Index) -> Frame:
    return Frame.at(Job(walk.job).frames, index)


def _state(walk: Walk, carry: CarryRecord, slot: Integer, steps_taken: Index) -> Integer:
    """States alternate between two blocks, since a step reads one while it writes the next."""
    parity = walk.address.code.integer(steps_taken) % 2
    block = walk.scratch + parity * ScanRecord(walk.scan).state_size
    return block + carry.offset + slot * carry.stride


def _locate(code: Code, walk: Walk, port_address: Integer, cursor_address: Integer) -> None:
    """A port's address for step zero of a sequence, or zero if there is no such array."""
    port, cursor, call = PortRecord(port_address), Cursor(cursor_address), _call(walk)
    with code.when(port_address == 0):
        code.leave(0)
    frame = _frame(walk, port.frame)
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
        _frame(walk, Fixed.MASK),
        _frame(walk, Fixed.RESETS),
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


def _open_group(code: Code, walk: Walk, first: Integer, spacing: Integer, size: Integer) -> None:
    """Set up the cursors for some slots of the plan, and load their initial states."""
    scan, call, slots = ScanRecord(walk.scan), _call(walk), _frame(walk, Fixed.SLOTS).data
    with code.loop(size) as j:
        cursor, index = Cursor.at(walk.cursors, j), first + j * spacing
        for planned in code.either(slots != 0):
            for name in Slot.fields:
                dense = call.steps if name in ("count", "length") else index
                setattr(cursor, name, getattr(Slot.at(slots, index), name) if planned else dense)
        with code.when(scan.once != 0):
            cursor.count = cursor.count.at_most(1)
        cursor.position = (cursor.length - 1) * walk.reverse
        cursor.rank = (cursor.count - 1) * walk.reverse
        cursor.pending = 0
        with code.loop(scan.port_count) as p:
            origin = code.call(
                "locate", walk.address, PortRecord.at(scan.ports, p).address, cursor.address
            )
            code.store(walk.origins + (j * scan.port_count + p) * WORD, origin)
        with code.when(walk.member == 0), CarryRecord.each(scan.carries, scan.carry_count) as carry:
            initial = code.call("locate", walk.address, carry.initial, cursor.address)
            code.call("copy_numbers", _state(walk, carry, j, 0), initial, carry.width)
    with code.loop(scan.port_count) as p:
        port = PortRecord.at(scan.ports, p)
        # A dense call keeps its own buffers step by step, any other sequence by sequence.
        strides, outer = Strides.at(walk.strides, p), _frame(walk, port.frame).outer
        strides.live_step = port.row_size * code.choose(slots == 0, call.batch, 1) * port.per_step
        strides.step = code.choose(port.row_size == 0, outer, 0) * port.per_step
    walk.active = size
    walk.taken = 0
    walk.wait_for_team()


def _plan_chunk(code: Code, walk: Walk) -> None:
    """Fill the row table with as many whole steps as fit, and return how many that is."""
    scan = ScanRecord(walk.scan)
    ports, chunk, cursors, sizes = scan.port_count, scan.chunk, walk.cursors, walk.sizes
    origins, strides, direction = walk.origins, walk.strides, 1 - 2 * walk.reverse
    flagged = (_frame(walk, Fixed.MASK).data != 0) | (_frame(walk, Fixed.RESETS).data != 0)
    taken, active = walk.taken, code.counter(walk.active)
    frames, table, rows = Job(walk.job).frames, walk.rows, code.counter(0)
    with code.loop(chunk + 1) as steps:
        with code.repeat(lambda: Cursor.at(cursors, active.value - 1).count <= taken + steps):
            active.value -= 1
            with code.when(active.value == 0):
                walk.active = 0
                code.leave(steps)
        first = rows.value
        rows.value += active.value
        with code.when(rows.value > chunk):
            walk.active = active.value
            code.leave(steps)
        code.store(sizes + steps * WORD, active.value)
        with code.loop(active.value) as j:
            cursor = Cursor.at(cursors, j)
            with code.when(flagged):
                code.call("seek", walk.address, cursor.address)
                code.store(table + row_entry(first + j, ports), cursor.pending)
                cursor.pending = 0
            step, rank = cursor.position, cursor.rank
            cursor.position, cursor.rank = step + direction, rank + direction
            place = place_of_step(frames, step)
            with code.loop(ports) as p:
                origin, by = code.load(origins + (j * ports + p) * WORD), Strides.at(strides, p)
                address = origin + place * by.step + rank * by.live_step
                code.store(table + row_entry(first + j, ports, p), address)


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


def _run_chunk(code: Code, walk: Walk, steps: Integer) -> None:
    scan, sizes, taken = ScanRecord(walk.scan), walk.sizes, walk.taken
    has_resets, step_function = _frame(walk, Fixed.RESETS).data != 0, scan.step
    rows = code.counter(0)
    with code.loop(steps) as s:
        rows.value += code.load(sizes + s * WORD)
    code.call(scan.before, walk.address, 0, rows.value, 0)
    first = code.counter(0)
    with code.loop(steps) as s:
        size = code.load(sizes + s * WORD)
        with code.when(has_resets):
            with code.when(walk.member == 0), code.loop(size) as j:
                entry = walk.rows + row_entry(first.value + j, scan.port_count)
                with code.when(code.load(entry) != 0):
                    code.call("reset", walk.address, j, taken + s)
            walk.wait_for_team()
        with code.when(size > 1):
            prefetch.fill_queue(walk, first.value, size)
        code.call(step_function, walk.address, first.value, size, (taken + s) % 2)
        first.value += size
    code.call(scan.after, walk.address, 0, rows.value, 0)
    walk.taken = taken + steps


def _close_group(code: Code, walk: Walk, size: Integer) -> None:
    """Apply the resets that lie beyond each sequence's last row, and store the final states."""
    scan = ScanRecord(walk.scan)
    with code.when(walk.member == 0), code.loop(size) as j:
        cursor = Cursor.at(walk.cursors, j)
        with code.when(_frame(walk, Fixed.RESETS).data != 0):
            code.call("seek", walk.address, cursor.address)
            with code.when(cursor.pending != 0):
                code.call("reset", walk.address, j, cursor.count)
        with CarryRecord.each(scan.carries, scan.carry_count) as carry:
            final = code.call("locate", walk.address, carry.final, cursor.address)
            with code.when(final != 0):
                code.call("copy_numbers", final, _state(walk, carry, j, cursor.count), carry.width)


def _walk_scan(code: Code, walk: Walk, shard: Integer) -> None:
    scan, batch, shards = ScanRecord(walk.scan), _call(walk).batch, Job(walk.job).shards
    # Sorted sequences are dealt out in turn, to balance the shards. Equal ones go in runs, so that
    # threads do not write to the same cache lines.
    dealt = _frame(walk, Fixed.SLOTS).data != 0
    start = code.choose(dealt, shard, batch * shard // shards)
    stop = code.choose(dealt, batch, batch * (shard + 1) // shards)
    spacing = code.choose(dealt, shards, 1)
    with code.when(start >= stop):
        code.leave()
    count = (stop - start).divide_up(spacing)
    even = count.divide_up(count.divide_up(GROUP))
    most = (even.divide_up(scan.tile) * scan.tile).at_most(GROUP)
    with code.loop(count, step=most) as first:
        size = (count - first).at_most(most)
        code.call("open_group", walk.address, start + first * spacing, spacing, size)
        with code.repeat(lambda: walk.active > 0):
            steps = code.call("plan_chunk", walk.address)
            with code.when(steps > 0):
                code.call("run_chunk", walk.address, steps)
        code.call("close_group", walk.address, size)
