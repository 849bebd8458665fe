"""Lay out the memory of one call, and write the record that tells the runtime."""

from recurra.arrays import Array, round_up
from recurra.backends.cpu import memory
from recurra.backends.cpu.arenas import window_steps
from recurra.backends.cpu.blueprint import GROUP, LINE
from recurra.backends.cpu.descriptor import Descriptor
from recurra.backends.cpu.door import Launch
from recurra.backends.cpu.records import Call
from recurra.backends.cpu.split import Cost
from recurra.backends.threads import Pool
from recurra.sequences import Extent


def launch(
    descriptor: Descriptor,
    cost: Cost,
    extent: Extent,
    reverse: bool,
    pool: Pool,
    packed: Array | None,
    *,
    longest: int = 0,
    may_skip: bool = False,
) -> Launch:
    """The workspace has the temporary buffers, then the memory of each thread, of each crew and of
    each shard, and last the weights, unless they are `packed` already.

    A launch also serves calls of up to `longest` steps, and if it `may_skip`, of fewer rows. A
    backward call must then be laid out for as many rows as its forward call was.
    """
    (steps, batch, rows), split = extent, cost.split(extent, pool)
    steps = max(steps, longest)
    window, group = window_steps(rows, batch, bool(descriptor.saved.marks)), min(batch, GROUP)
    if split.layers > 1:
        window = min(window, cost.relayed_steps(extent))
    # If each scan runs in one go, all can take turns in the same memory while it is near.
    in_one_go = descriptor.longest_chain == 1 or (steps <= window and batch <= GROUP)
    packs_late = packed is None and in_one_go and split.shards == split.layers == 1

    passing_rows = group * (min(window, steps) if split.layers == 1 else 2 * window)
    passing_packed = round_up(descriptor.passing.size(passing_rows, 0, group), 2 * LINE)
    passing_size = passing_packed + descriptor.largest_packed * packs_late
    per_thread = descriptor.temporary.size(rows, batch)
    passing = per_thread + split.threads * descriptor.thread_size
    private = passing + split.directions * split.shards * passing_size
    end = private + (split.shards - 1) * descriptor.private_size
    workspace = end + descriptor.packed_size * (packed is None and not packs_late)
    call = Call.pack(
        program=descriptor.address,
        steps=steps,
        batch=batch,
        rows=rows,
        reverse=reverse,
        window=window,
        marks=descriptor.saved.size(rows, batch),
        passing_rows=passing_rows,
        passing_marks=descriptor.passing.size(passing_rows, 0),
        passing_packed=passing_packed,
        passing_size=passing_size,
        packs_late=packs_late,
        directions=split.directions,
        shards=split.shards,
        layers=split.layers,
        team=split.team,
        # With so many rows, every shard has some.
        overwrites=descriptor.tiles_gradients
        and not may_skip
        and rows > (split.shards - 1) * steps,
        frozen=0 if packed is None else round_up(packed.ctypes.data, LINE),
        per_thread=per_thread,
        passing=passing,
        private=private,
        packed=end,
        pool_size=pool.size,
        run_in_pool=pool.run,
        thread_number=pool.thread_number,
        thread_count=pool.thread_count,
    )
    saved = descriptor.saved.saved_size(rows, batch)
    return Launch(call, workspace, saved, *memory.shortcuts(workspace))
