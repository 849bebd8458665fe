"""The part of the runtime that walks a chain of scans: it plans rows and calls their kernels.

A thread takes a group of sequences through a window of steps in each scan, a chunk of rows at a
time, and then goes on to the next window. Sequences come longest first, so those still running are
always the first of the group. Each has a cursor that skips its masked steps, in either direction,
and rows are addressed where they lie.
"""

from recurra.backends.cpu import prefetch
from recurra.backends.cpu.blueprint import GROUP
from recurra.backends.cpu.groups import emit_groups
from recurra.backends.cpu.ir import WORD, Code, Flag, Integer, Module
from recurra.backends.cpu.records import (
    ChainRecord,
    Cursor,
    Fixed,
    Job,
    ScanRecord,
    Slot,
    Strides,
    Tables,
    Walk,
    WeightRecord,
    place_of_step,
    row_entry,
)
from recurra.sequences import MOST_ROWS

# About a tenth of a second. A look may wait five milliseconds for the GIL.
_CYCLES_BETWEEN_LOOKS = 300_000_000


def emit_walk(module: Module) -> None:
    """Define `walk_chain(walk, chain, shard)`, for a walk that has its thread's memory."""
    emit_groups(module)
    Walk.define(module, _plan_chunk, _run_chunk, _walk_window, _walk_chain)


def _plan_chunk(code: Code, walk: Walk) -> None:
    """Fill the row table with as many whole steps as fit, and return how many that is."""
    scan = ScanRecord(walk.scan)
    ports, chunk, cursors, sizes = scan.port_count, scan.chunk, walk.cursors, walk.sizes
    origins, strides, direction = walk.origins, walk.strides, 1 - 2 * walk.reverse
    flagged = (walk.frame(Fixed.MASK).data != 0) | (walk.frame(Fixed.RESETS).data != 0)
    taken, active = walk.taken, code.counter(walk.active)
    frames, table, rows = Job(walk.job).frames, walk.rows, code.counter(0)
    with code.loop(chunk + 1) as steps:
        with code.repeat(lambda: Cursor.at(cursors, active.value - 1).steps <= taken + steps):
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


def _run_chunk(code: Code, walk: Walk, steps: Integer) -> None:
    scan, sizes, taken = ScanRecord(walk.scan), walk.sizes, walk.taken
    has_resets, step_function = walk.frame(Fixed.RESETS).data != 0, scan.step
    rows = code.counter(0)
    with code.loop(steps) as s:
        rows.value += code.load(sizes + s * WORD)
    code.call(scan.before, walk.address, 0, rows.value, 0)
    first = code.counter(0)
    # Charged evenly to the steps, so that a short step pays only an addition and a comparison.
    charge = rows.value * scan.row_cycles // steps + scan.step_cycles
    cycles = code.counter(walk.cycles)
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
        walk.drops_state = code.choose((walk.active == 0) & (s == steps - 1), walk.drops_final, 0)
        code.call(step_function, walk.address, first.value, size, (taken + s) % 2)
        first.value += size
        cycles.value += charge
        with code.when(cycles.value > _CYCLES_BETWEEN_LOOKS):
            cycles.value = code.integer(0)
            with code.when(code.call("should_stop", walk.job) != 0):
                walk.active = 0
                code.leave()
    code.call(scan.after, walk.address, 0, rows.value, 0)
    walk.taken, walk.overwrites, walk.cycles = taken + steps, 0, cycles.value


def _walk_window(
    code: Code, walk: Walk, scan_address: Integer, shard: Integer, is_first: Integer
) -> None:
    scan, call = ScanRecord(scan_address), walk.call
    # Threads no longer wait for each other by then, so the marks may hold anything.
    code.require(~Job(walk.job).is_stopped)
    with code.when(call.packs_late == 0):
        walk.packed = walk.frame(Fixed.PACKED).data + scan.packed
    # The team meets when it has opened the group, before any reads these.
    with code.when((call.packs_late & is_first) != 0):
        code.call("pack_scan", walk.job, scan_address, walk.packed, walk.member, walk.team)
    walk.overwrites = call.overwrites & is_first
    walk.scan, walk.reverse = scan_address, scan.reverse ^ call.reverse
    for name in Tables.fields:
        setattr(walk, name, walk.own_scratch + getattr(Tables(scan.tables), name))
    prefetch.open_queue(walk, scan, call.batch)
    with code.loop(scan.weight_count) as i:
        slot = WeightRecord.at(scan.weights, i)
        # Packed weights may be all that the call was given.
        with code.when(call.frozen == 0):
            code.store(walk.weights + i * WORD, walk.frame(slot.frame).data)
        code.store(walk.gradients + i * WORD, Job(walk.job).gradient(slot, shard))
    code.call("open_group", walk.address)
    with code.repeat(lambda: walk.active > 0):
        steps = code.call("plan_chunk", walk.address)
        with code.when(steps > 0):
            code.call("run_chunk", walk.address, steps)
    code.call("close_group", walk.address)


def _walk_group(code: Code, walk: Walk, chain: ChainRecord, shard: Integer, is_first: Flag) -> None:
    """Where layers have a thread each, every one is a window behind the one before it."""
    slots, layers, place = walk.frame(Fixed.SLOTS).data, Job(walk.job).layers, walk.layer
    longest, windows = code.counter(walk.call.steps), code.counter(1)
    with code.when(slots != 0):
        longest.value = Slot.at(slots, walk.group_start).count
    with code.when(longest.value > walk.window_steps):
        windows.value = longest.value.divide_up(walk.window_steps)
    busy = layers.at_most(chain.scan_count)
    start, stop = (chain.scan_count * (place + i).at_most(busy) // busy for i in (0, 1))
    with code.loop(windows.value + layers - 1 - place, start=0 - place) as turn:
        walk.window = code.choose(chain.unwinds != 0, windows.value - 1 - turn, turn)
        with code.when((turn >= 0) & (turn < windows.value)), code.loop(stop, start=start) as i:
            scan, begins = ScanRecord.at(chain.scans, i), code.choose(is_first & (turn == 0), 1, 0)
            code.call("walk_window", walk.address, scan.address, shard, begins)
        with code.when(layers > 1):
            code.call(walk.wait, walk.job)


def _walk_chain(code: Code, walk: Walk, chain_address: Integer, shard: Integer) -> None:
    chain, batch, shards = ChainRecord(chain_address), walk.call.batch, Job(walk.job).shards
    walk.window_steps = code.choose(chain.has_windows != 0, walk.call.window, MOST_ROWS)
    # Sorted sequences are dealt out in turn, to balance the shards. Equal ones go in runs, so that
    # threads do not write to the same cache lines.
    dealt = walk.frame(Fixed.SLOTS).data != 0
    start = code.choose(dealt, shard, batch * shard // shards)
    stop = code.choose(dealt, batch, batch * (shard + 1) // shards)
    spacing = code.choose(dealt, shards, 1)
    with code.when(start >= stop):
        code.leave()
    count = (stop - start).divide_up(spacing)
    even = count.divide_up(count.divide_up(GROUP))
    tile = ScanRecord(chain.scans).tile
    most = (even.divide_up(tile) * tile).at_most(GROUP)
    with code.loop(count, step=most) as first:
        code.require(~Job(walk.job).is_stopped)
        walk.group_start, walk.group_spacing = start + first * spacing, spacing
        walk.group_size = (count - first).at_most(most)
        _walk_group(code, walk, chain, shard, first == 0)
