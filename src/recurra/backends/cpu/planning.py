"""The part of the runtime that turns lengths, offsets, masks and resets into slots.

It reads each of the caller's numbers once, and keeps a copy. So whatever another thread does to
those arrays, no kernel goes out of bounds.
"""

from recurra.backends.cpu.ir import WORD, Code, Integer, Module
from recurra.backends.cpu.records import Fixed, Frame, Sizes, Slot

INVALID = -1
_DIGIT_BITS = 4
_DIGITS = 1 << _DIGIT_BITS


def emit_planning(module: Module) -> None:
    """Define `plan_size(sizes, frames)`, and `plan_rows(sizes, frames, block)` for such a block.

    The second returns the number of rows, or INVALID. It sets the frame of the slots, moves those
    of the mask and resets to its copies, and for offsets sets the steps.
    """
    with module.function("read_integer", 2) as code:
        _read_integer(code, Frame(code.arguments[0]), code.arguments[1])
    with module.function("copy_flags", 3) as code:
        _copy_flags(code, Frame(code.arguments[0]), Slot(code.arguments[1]), code.arguments[2])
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


def _copy_flags(code: Code, flags: Frame, slot: Slot, copy: Integer) -> None:
    """Copy one sequence's flags, and return how many are set. With none, that is its length."""
    code.require(flags.data != 0, slot.length)
    first, stride, count = flags.data + slot.start * flags.inner, flags.outer, code.counter(0)
    with code.loop(slot.length) as step:
        flag = code.choose(code.load(first + step * stride, 8) != 0, 1, 0)
        code.store(copy + step, flag, 8)
        count.value += flag
    code.leave(count.value)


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


def _plan_size(code: Code, sizes: Sizes, frames: Integer) -> None:
    """Zero if there is nothing to plan."""
    lengths, offsets, mask, resets = (
        Frame.at(frames, each).data != 0
        for each in (Fixed.LENGTHS, Fixed.OFFSETS, Fixed.MASK, Fixed.RESETS)
    )
    code.require(lengths | offsets | mask | resets)
    flags = [_flag_bytes(code, sizes, frames, each) for each in (Fixed.MASK, Fixed.RESETS)]
    code.leave(2 * Slot.size() * sizes.batch + flags[0] + flags[1] + 1)


def _plan_rows(code: Code, sizes: Sizes, frames: Integer, block: Integer) -> None:
    code.require(block != 0, sizes.steps * sizes.batch)
    lengths, offsets, mask, resets = (
        Frame.at(frames, each) for each in (Fixed.LENGTHS, Fixed.OFFSETS, Fixed.MASK, Fixed.RESETS)
    )
    batch, steps, ragged = sizes.batch, sizes.steps, offsets.data != 0
    spare = block + batch * Slot.size()
    mask_copy = spare + batch * Slot.size()
    resets_copy = mask_copy + _flag_bytes(code, sizes, frames, Fixed.MASK)
    spacing = code.choose(ragged, 1, steps)
    rows, longest, end = (code.counter(0) for _ in range(3))
    with code.when(ragged):
        code.require(code.call("read_integer", offsets.address, 0) == 0, INVALID)
    with code.loop(batch) as sequence:
        slot = Slot.at(block, sequence)
        slot.sequence, slot.start, slot.length = sequence, sequence, steps
        with code.when(lengths.data != 0):
            slot.length = code.call("read_integer", lengths.address, sequence)
            code.require((slot.length >= 0) & (slot.length <= steps), INVALID)
        with code.when(ragged):
            start, end.value = end.value, code.call("read_integer", offsets.address, sequence + 1)
            code.require((end.value >= start) & (end.value <= sizes.total), INVALID)
            slot.start, slot.length = start, end.value - start
        cell = slot.start * spacing
        slot.count = code.call("copy_flags", mask.address, slot.address, mask_copy + cell)
        code.call("copy_flags", resets.address, slot.address, resets_copy + cell)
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
    with code.when(ragged | (rows.value < steps * batch)):
        table = code.call("sort_slots", block, spare, batch, longest.value)
        Frame.at(frames, Fixed.SLOTS).data = table
    code.leave(rows.value)
