"""The runtime's door for XLA: a handler that checks a call's buffers, plans its rows and runs.

There is no Python to ask by then, so all that depends on shapes was settled beforehand, in an
`Entry`. The call names its entry by a digest. XLA owns all the memory.
"""

from enum import IntEnum, auto

from recurra.backends.cpu import xla
from recurra.backends.cpu.blueprint import LINE
from recurra.backends.cpu.ir import WORD, Code, Integer, Module
from recurra.backends.cpu.memory import HUGE_PAGE
from recurra.backends.cpu.planning import INVALID
from recurra.backends.cpu.records import Call, Field, Fixed, Frame, Record, Sizes

BUCKETS = 1024
WORKSPACE_ALIGNMENT = 2 * LINE
# The saved values follow a line that says that a forward call wrote them.
STAMP_SIZE, _STAMP = LINE, 0x6172727563657221
_MADV_HUGEPAGE = 14


class Role(IntEnum):
    """What the door does with a buffer, beyond handing it to the runtime."""

    PLAIN = auto()
    FLAGS = auto()  # Each byte must be 0 or 1.
    PADDED = auto()  # Zero at the steps that are not taken.
    SUM = auto()  # It starts at zero.
    SAVED = auto()
    WORKSPACE = auto()


class Place(Record):
    """One buffer of a call."""

    frame = Field()
    role = Field()
    dtype = Field()  # As XLA numbers them.
    elements = Field()  # Those of all samples.
    length = Field()  # The bytes of one sample,
    stride = Field()  # and from one sample to the next: zero if they share the buffer.
    outer = Field()
    inner = Field()
    refusal = Field()  # The message for flags that are neither 0 nor 1.


class Entry(Record):
    """How to run one program on buffers of one shape."""

    following = Field()  # In its bucket.
    digest = Field()
    call = Field()
    samples = Field()  # How many times to run, each on its own part of the buffers.
    steps = Field()  # As in `Sizes`.
    total = Field()
    frame_count = Field()
    arguments = Field()
    argument_count = Field()
    results = Field()
    result_count = Field()
    plan = Field()  # The offset in the workspace of the block for planning rows,
    plan_room = Field()  # and its size.
    refusal = Field()  # The message for wrong lengths or offsets.
    # The runtime's functions.
    plan_size = Field()
    plan_rows = Field()
    run = Field()


class Registry(Record):
    """What the handler needs of the process. Entries are only ever added."""

    buckets = Field()
    missing = Field()  # Messages.
    misfit = Field()
    memset = Field()
    madvise = Field()  # Zero where there are no huge pages to ask for.


class _Visit(Record):
    """One call of the handler."""

    registry = Field()
    call_frame = Field()
    entry = Field()
    frames = Field()
    sample = Field()


def emit_xla_door(module: Module) -> None:
    """Define `handle(call_frame)`, `open(registry)` and `add(entry)`."""
    module.declarations["@registry = internal global i64 0"] = None
    with module.function("open", 1) as code:
        code.store(code.address_of("registry"), code.arguments[0])
    with module.function("add", 1) as code:
        _add(code, Entry(code.arguments[0]))
    _Visit.define(module, _find, _fits, _advise, _place, _clear, _run_sample)
    with module.function("handle", 1) as code:
        _handle(code, xla.CallFrame(code.arguments[0]))


def _registry(code: Code) -> Registry:
    return Registry(code.load(code.address_of("registry")))


def _bucket(registry: Registry, digest: Integer) -> Integer:
    return registry.buckets + digest % BUCKETS * WORD


def _add(code: Code, entry: Entry) -> None:
    """One thread at a time may add, while any number run."""
    bucket = _bucket(_registry(code), entry.digest)
    entry.following = code.load(bucket)
    code.publish(bucket, entry.address)


def _find(code: Code, visit: _Visit) -> None:
    """The call's entry, or zero."""
    attributes = xla.CallFrame(visit.call_frame).attributes
    code.require(attributes.count == 1)
    code.require(code.load(attributes.types, 32) == xla.SCALAR_ATTRIBUTE)
    scalar = xla.Scalar(code.load(attributes.values))
    code.require(xla.low(scalar.dtype) == xla.INT64)
    digest = code.load(scalar.value)
    entry = code.counter(code.observe(_bucket(Registry(visit.registry), digest)))
    with code.repeat(lambda: entry.value != 0):
        with code.when(Entry(entry.value).digest == digest):
            code.leave(entry.value)
        entry.value = Entry(entry.value).following


def _fits(code: Code, visit: _Visit, given: Integer, places: Integer, count: Integer) -> None:
    """One if a list has the buffers that the entry was made for."""
    code.require(xla.List(given).count == count)
    with code.loop(count) as i:
        buffer, place, elements = xla.List(given).buffer(i), Place.at(places, i), code.counter(1)
        with code.loop(buffer.rank) as axis:
            elements.value *= code.load(buffer.dimensions + axis * WORD)
        code.require((xla.low(buffer.dtype) == place.dtype) & (elements.value == place.elements))
    code.leave(1)


def _advise(code: Code, visit: _Visit) -> None:
    """Ask for huge pages, since the first touch of small ones can cost more than the arithmetic."""
    entry, madvise = Entry(visit.entry), Registry(visit.registry).madvise
    code.require(madvise != 0)
    with code.loop(entry.result_count) as i:
        place, data = Place.at(entry.results, i), _results(visit).buffer(i).data
        start = data.divide_up(HUGE_PAGE) * HUGE_PAGE
        stop = (data + place.length + place.stride * (entry.samples - 1)) // HUGE_PAGE * HUGE_PAGE
        with code.when(start < stop):
            code.call(madvise, start, stop - start, _MADV_HUGEPAGE)


def _results(visit: _Visit) -> xla.List:
    return xla.CallFrame(visit.call_frame).results


def _place(code: Code, visit: _Visit, given: Integer, places: Integer) -> None:
    """Set the frames of one sample. Returns a message if it has bad flags."""
    with code.loop(xla.List(given).count) as i:
        place = Place.at(places, i)
        frame = Frame.at(visit.frames, place.frame)
        data = xla.List(given).buffer(i).data + visit.sample * place.stride
        aligned = data.divide_up(WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        data = code.choose(place.role == Role.WORKSPACE, aligned, data)
        frame.data = data + code.choose(place.role == Role.SAVED, STAMP_SIZE, 0)
        frame.outer, frame.inner = place.outer, place.inner
        with code.when(place.role == Role.FLAGS), code.loop(place.length) as offset:
            code.require(code.load(data + offset, 8) >> 1 == 0, place.refusal)


def _clear(code: Code, visit: _Visit, role: Integer, byte: Integer) -> None:
    """Fill one sample of the results that have some role."""
    entry = Entry(visit.entry)
    with Place.each(entry.results, entry.result_count) as place, code.when(place.role == role):
        data = Frame.at(visit.frames, place.frame).data
        code.call(Registry(visit.registry).memset, data, byte, place.length)


def _run_sample(code: Code, visit: _Visit) -> None:
    """Zero, or a message."""
    entry, frames, given = Entry(visit.entry), visit.frames, xla.CallFrame(visit.call_frame)
    call, sizes = Call(entry.call), Sizes.local(code)
    with Frame.each(frames, entry.frame_count) as frame:
        frame.data = frame.outer = frame.inner = 0
    code.call("place", visit.address, given.results.address, entry.results)
    saved = Frame.at(frames, Fixed.SAVED)
    with code.when(saved.data != 0):
        code.store(saved.data - STAMP_SIZE, _STAMP)
    refusal = code.call("place", visit.address, given.arguments.address, entry.arguments)
    code.require(refusal == 0, refusal)
    # Under vmap both branches of a cond run backward, one of them on zeros for its saved values.
    # Those hold positions, so no kernel may read them. The results, here NaN, are discarded.
    with code.when(saved.data != 0), code.when(code.load(saved.data - STAMP_SIZE) != _STAMP):
        for role in (Role.PLAIN, Role.PADDED, Role.SUM):
            code.call("clear", visit.address, role.value, 0xFF)
        code.leave(0)
    sizes.steps, sizes.batch, sizes.total = entry.steps, call.batch, entry.total
    size = code.call(entry.plan_size, sizes.address, frames)
    code.require(size <= entry.plan_room, Registry(visit.registry).misfit)
    block = code.choose(size != 0, Frame.at(frames, Fixed.WORKSPACE).data + entry.plan, 0)
    rows = code.call(entry.plan_rows, sizes.address, frames, block)
    code.require((rows != INVALID) & (sizes.steps <= call.steps), entry.refusal)
    code.call("clear", visit.address, Role.SUM.value, 0)
    with code.when(rows < sizes.cells):
        code.call("clear", visit.address, Role.PADDED.value, 0)
    code.call(entry.run, call.address, frames, 0)


def _handle(code: Code, frame: xla.CallFrame) -> None:
    """Zero, or an error of XLA's."""
    extension = xla.Extension(frame.extension)
    with (
        code.when(extension.address != 0),
        code.when(xla.low(extension.kind) == xla.METADATA_EXTENSION),
    ):
        metadata = xla.Metadata(extension.metadata)
        metadata.version = xla.MAJOR | xla.MINOR << 32
        code.store(metadata.address_of("traits"), 0, 32)
        code.leave(0)
    registry, visit = _registry(code), _Visit.local(code)
    visit.registry, visit.call_frame = registry.address, frame.address
    entry = Entry(code.call("find", visit.address))
    with code.when(entry.address == 0):
        code.leave(xla.error(code, frame, registry.missing, xla.NOT_FOUND))
    for given, places, count in (
        (frame.arguments, entry.arguments, entry.argument_count),
        (frame.results, entry.results, entry.result_count),
    ):
        with code.when(code.call("fits", visit.address, given.address, places, count) == 0):
            code.leave(xla.error(code, frame, registry.misfit, xla.INVALID_ARGUMENT))
    visit.entry, visit.frames = entry.address, code.stack(entry.frame_count * Frame.size())
    code.call("advise", visit.address)
    with code.loop(entry.samples) as sample:
        visit.sample = sample
        refusal = code.call("run_sample", visit.address)
        with code.when(refusal != 0):
            code.leave(xla.error(code, frame, refusal, xla.INVALID_ARGUMENT))
