"""The part of the runtime that moves numbers: packing weights, and copying and adding rows."""

from collections.abc import Iterator

from recurra.backends.cpu.ir import Code, Integer, Module
from recurra.backends.cpu.records import PackRecord
from recurra.backends.cpu.vectors import Vector, transpose


def emit_packing(module: Module) -> None:
    """Define `copy_numbers`, `add_numbers` and `pack_view`."""
    with module.function("copy_numbers", 3) as code:
        _copy_numbers(code, *code.arguments)
    with module.function("add_numbers", 3) as code:
        _add_numbers(code, *code.arguments)
    with module.function("pack_view", 5) as code:
        _pack_view(code, PackRecord(code.arguments[0]), *code.arguments[1:])


def _spans(code: Code, count: Integer) -> Iterator[tuple[Integer, int]]:
    """The byte offset and lanes of each whole vector in `count` numbers, then of each other."""
    lanes, size = code.module.lanes, code.module.itemsize
    whole = count // lanes * lanes * size
    with code.loop(whole, step=lanes * size) as offset:
        yield offset, lanes
    with code.loop(count * size, start=whole, step=size) as offset:
        yield offset, 1


def _read(address: Integer, lanes: int) -> Vector:
    return Vector.broadcast(address) if lanes == 1 else Vector.load(address)


def _copy_numbers(code: Code, destination: Integer, source: Integer, count: Integer) -> None:
    """A source of zero stands for zeros."""
    for given in code.either(source != 0):
        for offset, lanes in _spans(code, count):
            value = _read(source + offset, lanes) if given else Vector.of(code, 0)
            value.store(destination + offset, lanes)


def _add_numbers(code: Code, destination: Integer, source: Integer, count: Integer) -> None:
    for offset, lanes in _spans(code, count):
        total = _read(destination + offset, lanes) + _read(source + offset, lanes)
        total.store(destination + offset, lanes)


def _pack_view(
    code: Code, job: PackRecord, weight: Integer, packed: Integer, part: Integer, parts: Integer
) -> None:
    """Pack one of `parts` shares of the panels. Lanes past the width keep whatever they held."""
    lanes, size = code.module.lanes, code.module.itemsize
    depth, width = job.depth, job.width
    depth_stride, panel_stride = job.depth_stride, job.panel_stride
    vector_stride, panel_vectors = job.vector_stride, job.panel_vectors
    down, across = job.source_depth_stride, job.source_column_stride
    source, destination = weight + job.source, packed + job.destination
    panels = width.divide_up(lanes)
    first, last = panels * part // parts, panels * (part + 1) // parts
    last_whole = last.at_most(width // lanes)

    def old(k: Integer, column: Integer) -> Integer:
        return source + k * down + column * across

    def new(k: Integer, panel: Integer) -> Integer:
        place = panel // panel_vectors * panel_stride + panel % panel_vectors * vector_stride
        return destination + place + k * depth_stride

    # The depth up to which whole panels have been done with vectors.
    done = code.counter(depth)
    for row_major in code.either(across == size):
        if row_major:
            # A few rows at a time, so that both sides are walked in long runs.
            with (
                code.loop(depth, step=8) as top,
                code.loop(last_whole, start=first) as panel,
                code.loop((top + 8).at_most(depth), start=top) as k,
            ):
                Vector.load(old(k, panel * lanes)).store(new(k, panel))
        else:
            done.value = code.choose(depth < lanes, 0, depth)
            with (
                code.loop(last_whole, start=first) as panel,
                code.loop(done.value, step=lanes) as top,
            ):
                # The last block overlaps the one before it.
                k = top.at_most(depth - lanes)
                block = [Vector.load(old(k, panel * lanes + i)) for i in range(lanes)]
                for i, row in enumerate(transpose(block)):
                    row.store(new(k + i, panel))
    with (
        code.loop(last, start=first) as panel,
        code.loop(depth, start=code.choose(panel < last_whole, done.value, 0)) as k,
        code.loop((width - panel * lanes).at_most(lanes)) as lane,
    ):
        Vector.broadcast(old(k, panel * lanes + lane)).store(new(k, panel) + lane * size, 1)
