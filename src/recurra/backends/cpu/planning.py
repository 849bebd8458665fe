"""The part of the runtime that turns lengths, offsets, masks and resets into slots.

It reads each of the caller's numbers once, and keeps a copy. So whatever another thread does to
those arrays, no kernel goes out of bounds.
"""

from functools import reduce
from operator import or_

from recurra.backends.cpu.ir import WORD, Code, Integer, Module
from recurra.backends.cpu.records import Fixed, Frame, Sizes, Slot, place_of_step
from recurra.sequences import MOST_ROWS

INVALID = -1
_PLANNED = [each for each in Fixed if each >= Fixed.LENGTHS]
_DIGIT_BITS = 4
_DIGITS = 1 << _DIGIT_BITS


def emit_planning(module: Module) -> None:
    """Define `plan_size(sizes, frames)`, and `plan_rows(sizes, frames, block)` for such a block.

    The second returns the number of rows, or INVALID. It sets the frame of the slots, moves those
    of the mask, resets and step sizes to its copies, and finds the sizes that ragged rows imply.
    """
    with module.function("read_integer", 2) as code:
        _read_integer(code, Frame(code.arguments[0]), code.arguments[1])
    with module.function("copy_flags", 4) as code:
        frames, flags, slot, copy = code.arguments
        _copy_flags(code, frames, Frame(flags), Slot(slot), copy)
    with module.function("add_up_steps", 3) as code:
        _add_up_steps(code, Sizes(code.arguments[0]), Frame(code.arguments[1]), code.arguments[2])
    with module.function("sort_slots", 4) as code:
        _sort_slots(code, *code.arguments)
    with module.function("plan_size", 2) as code:
        _plan_size(code, Sizes(code.arguments[0]), code.arguments[1])
    with module.function("plan_rows", 3) as code:
        _plan_rows(code, Sizes(code.arguments[0]), *code.arguments[1:])


def _read_integer(code: Code, vector: Frame, index: Integer) -> None:
    address = vector.data + index * vector.inner
    with code.when(vector.outer == WORD):
        code.leave(code.load(address))
    code.leave(code.load(address, 32))


def _copy_flags(code: Code, frames: Integer, flags: Frame, slot: Slot, copy: Integer) -> None:
    """Copy one sequence's flags, and return how many are set. With none, that is its length."""
    code.require(flags.data != 0, slot.length)
    first, stride, count = flags.data + slot.start * flags.inner, flags.outer, code.counter(0)
    with code.loop(slot.length) as step:
        place = place_of_step(frames, step)
        flag = code.choose(code.load(first + place * stride, 8) != 0, 1, 0)
        code.store(copy + place, flag, 8)
        count.value += flag
    code.leave(count.value)


def _add_up_steps(code: Code, sizes: Sizes, step_sizes: Frame, starts: Integer) -> None:
    """Note each step's first row, and then the total. One if the sizes are those of a batch."""
    total, previous = code.counter(0), code.counter(sizes.batch)
    with code.loop(sizes.steps) as step:
        size = code.call("read_integer", step_sizes.address, step)
        code.require((size == previous.value) | ((step > 0) & (size > 0) & (size < previous.value)))
        code.store(starts + step * WORD, total.value)
        total.value, previous.value = total.value + size, size
        code.require(total.value <= MOST_ROWS)
    code.store(starts + sizes.steps * WORD, total.value)
    code.require((sizes.total < 0) | (sizes.total == total.value))
    sizes.total, step_sizes.data = total.value, starts
    code.leave(1)


def _sort_slots(code: Code, slots: Integer, spare: Integer, batch: Integer, most: Integer) -> None:
    """A radix sort, so stable. Returns whichever of the two tables ends up with the slots."""
    places, shift = code.stack(_DIGITS * WORD), code.counter(0)
    source, destination = code.counter(slots), code.counter(spare)

    def place_of(slot: Slot) -> Integer:
        return places + (_DIGITS - 1 - (slot.count >> shift.value & _DIGITS - 1)) * WORD

    with code.repeat(lambda: (most >> shift.value) > 0):
        with code.loop(_DIGITS * WORD, step=WORD) as offset:
            code.store(places + offset, 0)
        with Slot.each(source.value, batch) as slot:
            place = place_of(slot)
            code.store(place, code.load(place) + Slot.size())
        address = code.counter(destination.value)
        with code.loop(_DIGITS * WORD, step=WORD) as offset:
            size = code.load(places + offset)
            code.store(places + offset, address.value)
            address.value += size
        with Slot.each(source.value, batch) as slot:
            place = place_of(slot)
            moved = Slot(code.load(place))
            for name in Slot.fields:
                setattr(moved, name, getattr(slot, name))
            code.store(place, moved.address + Slot.size())
        source.value, destination.value = destination.value, source.value
        shift.value += _DIGIT_BITS
    code.leave(source.value)


def _flag_bytes(code: Code, sizes: Sizes, frames: Integer, flags: Fixed) -> Integer:
    return code.choose(Frame.at(frames, flags).data != 0, sizes.cells, 0)


def _start_bytes(code: Code, sizes: Sizes, frames: Integer) -> Integer:
    return code.choose(Frame.at(frames, Fixed.STEP_SIZES).data != 0, (sizes.steps + 1) * WORD, 0)


def most_plan_bytes(batch: int, cells: int) -> int:
    """A bound on `plan_size`, for rows that are not laid out step by step."""
    return 2 * Slot.size() * batch + 2 * cells + 1


def _plan_size(code: Code, sizes: Sizes, frames: Integer) -> None:
    """Zero if there is nothing to plan."""
    code.require(reduce(or_, (Frame.at(frames, each).data != 0 for each in _PLANNED)))
    flags = [_flag_bytes(code, sizes, frames, each) for each in (Fixed.MASK, Fixed.RESETS)]
    tables = 2 * Slot.size() * sizes.batch + _start_bytes(code, sizes, frames)
    code.leave(tables + flags[0] + flags[1] + 1)


def _plan_rows(code: Code, sizes: Sizes, frames: Integer, block: Integer) -> None:
    code.require(block != 0, sizes.steps * sizes.batch)
    lengths, offsets, mask, resets, step_sizes, order = (Frame.at(frames, x) for x in _PLANNED)
    batch, steps, ragged, packed = sizes.batch, sizes.steps, offsets.data != 0, step_sizes.data != 0
    spare = block + batch * Slot.size()
    starts = spare + batch * Slot.size()
    mask_copy = starts + _start_bytes(code, sizes, frames)
    resets_copy = mask_copy + _flag_bytes(code, sizes, frames, Fixed.MASK)
    spacing = code.choose(ragged | packed, 1, steps)
    rows, longest, end, reach = (code.counter(start) for start in (0, 0, 0, steps))
    with code.when(ragged):
        code.require(code.call("read_integer", offsets.address, 0) == 0, INVALID)
    with code.when(packed):
        valid = code.call("add_up_steps", sizes.address, step_sizes.address, starts)
        code.require(valid != 0, INVALID)
        # Until the sort, the spare table says which sequences have been named.
        with Slot.each(spare, batch) as mark:
            mark.count = 0

    def size_of(step: Integer) -> Integer:
        return code.load(starts + (step + 1) * WORD) - code.load(starts + step * WORD)

    with code.loop(batch) as index:
        slot = Slot.at(block, index)
        slot.sequence, slot.start, slot.length = index, index, steps
        with code.when(lengths.data != 0):
            slot.length = code.call("read_integer", lengths.address, index)
            code.require((slot.length >= 0) & (slot.length <= steps), INVALID)
        with code.when(ragged):
            start, end.value = end.value, code.call("read_integer", offsets.address, index + 1)
            code.require((end.value >= start) & (end.value <= sizes.total), INVALID)
            slot.start, slot.length = start, end.value - start
        with code.when(packed):
            with code.repeat(lambda: size_of(reach.value - 1) <= index):
                reach.value -= 1
            slot.length = reach.value
            with code.when(order.data != 0):
                slot.sequence = code.call("read_integer", order.address, index)
                code.require((slot.sequence >= 0) & (slot.sequence < batch), INVALID)
                code.require(Slot.at(spare, slot.sequence).count == 0, INVALID)
                Slot.at(spare, slot.sequence).count = 1
        cell = slot.start * spacing
        slot.count = code.call("copy_flags", frames, mask.address, slot.address, mask_copy + cell)
        code.call("copy_flags", frames, resets.address, slot.address, resets_copy + cell)
        slot.first = rows.value
        rows.value += slot.count
        longest.value = code.choose(slot.length > longest.value, slot.length, longest.value)
    for flags, copy in ((mask, mask_copy), (resets, resets_copy)):
        with code.when(flags.data != 0):
            flags.data, flags.outer, flags.inner = copy, 1, spacing
    with code.when(ragged):
        code.require((end.value == sizes.total) & ((steps < 0) | (steps == longest.value)), INVALID)
        sizes.steps = longest.value
    # A dense batch that leaves nothing out needs no slots.
    with code.when(ragged | (rows.value < steps * batch) | (order.data != 0)):
        table = code.call("sort_slots", block, spare, batch, longest.value)
        Frame.at(frames, Fixed.SLOTS).data = table
    code.leave(rows.value)
