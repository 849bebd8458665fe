"""The runtime's entry: start the threads, pack the weights, run each scan.

It knows nothing of any cell, so it is compiled once for a target and float type. Unless a call
borrows a host's threads, it starts its own and joins them: none idles, and a fork finds none.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from recurra.backends.cpu.door import emit_door
from recurra.backends.cpu.ir import WORD, Code, Index, Integer, Module
from recurra.backends.cpu.packing import emit_packing
from recurra.backends.cpu.planning import emit_planning
from recurra.backends.cpu.records import (
    Call,
    ChainRecord,
    Field,
    Fixed,
    Frame,
    Job,
    ProgramRecord,
    Record,
    ScanRecord,
    Sight,
    Walk,
    Watch,
    WeightRecord,
)
from recurra.backends.cpu.split import Split
from recurra.backends.cpu.walk import emit_walk

# About 10 microseconds of spinning, after which a waiting thread offers its core to others.
_SPINS = 500
# Flush denormals and round to nearest, with every exception masked.
_KERNEL_MODES = {"x86_64": 0x9FC0, "aarch64": 1 << 24}


class _Thread(Record):
    job = Field()
    index = Field()
    handle = Field()


def emit_runtime(module: Module) -> None:
    """Define `run(call, frames, watch)`, and the door through which Python reaches it."""
    emit_planning(module)
    emit_packing(module)
    emit_walk(module)
    Job.define(module, _wait, _should_stop, _work, _pool_main)
    _Thread.define(module, _thread_main)
    Call.define(module, _run)
    emit_door(module)


def _run(code: Code, call: Call, frames: Integer, watch: Integer) -> None:
    program, job = ProgramRecord(call.program), Job.local(code)
    job.call, job.frames, job.watch = call.address, frames, watch
    job.mode = _get_mode(code)
    for name in Split._fields:
        setattr(job, name, getattr(call, name))
    job.threads = job.arrived = job.generation = job.is_due = job.stopped = 0
    fresh = job.data(Fixed.WORKSPACE) + call.packed
    Frame.at(frames, Fixed.PACKED).data = code.choose(call.frozen != 0, call.frozen, fresh)
    wanted = job.planned_threads
    with code.when((wanted > 1) & (call.run_in_pool != 0)):
        code.call(call.run_in_pool, code.address_of("pool_main"), job.address, call.pool_size, 0)
        code.leave()
    threads = code.stack(wanted * _Thread.size())
    started = code.counter(1)
    with code.loop(wanted) as i:
        thread = _Thread.at(threads, i)
        thread.job, thread.index = job.address, i
        with code.when((i == started.value) & (program.create_thread != 0)):
            main, handle = code.address_of("thread_main"), thread.address_of("handle")
            error = code.call(program.create_thread, handle, 0, main, thread.address) % (1 << 32)
            started.value += code.choose(error == 0, 1, 0)
    _release(code, job, started.value)
    code.call("thread_main", threads)
    with code.loop(started.value, start=1) as i:
        code.call(program.join_thread, _Thread.at(threads, i).handle, 0)


def _pool_main(code: Code, job: Job) -> None:
    call, thread = Call(job.call), _Thread.local(code)
    thread.job, thread.index = job.address, code.call(call.thread_number) % (1 << 32)
    with code.when(thread.index == 0):
        _release(code, job, code.call(call.thread_count) % (1 << 32))
    code.call("thread_main", thread.address)


def _release(code: Code, job: Job, present: Integer) -> None:
    """Let the threads begin. If the system gave too few, the first does all the work."""
    with code.when(present < job.planned_threads):
        job.directions = job.shards = job.layers = job.team = 1
    code.publish(job.address_of("threads"), job.planned_threads)


def _thread_main(code: Code, thread: _Thread) -> None:
    """Work with denormals flushed, since they can slow arithmetic thirtyfold."""
    job = Job(thread.job)
    _spin_while_equal(code, job, job.address_of("threads"), 0)
    with code.when(thread.index >= job.threads):
        code.leave()
    # The work is a function of its own, so LLVM cannot move arithmetic past the change of mode.
    before = _get_mode(code)
    _set_mode(code, _KERNEL_MODES[code.module.target.architecture])
    code.call("work", job.address, thread.index)
    _set_mode(code, before)


def _get_mode(code: Code) -> Integer:
    if code.module.target.architecture == "aarch64":
        return Integer(code, code.intrinsic("i64", "aarch64.get.fpcr"))
    slot = code.stack(WORD)
    code.intrinsic("void", "x86.sse.stmxcsr", ("ptr", code.pointer(slot)))
    return code.load(slot, 32)


def _set_mode(code: Code, mode: Index) -> None:
    if code.module.target.architecture == "aarch64":
        code.intrinsic("void", "aarch64.set.fpcr", ("i64", mode))
    else:
        code.store(slot := code.stack(WORD), mode)
        code.intrinsic("void", "x86.sse.ldmxcsr", ("ptr", code.pointer(slot)))


def _should_stop(code: Code, job: Job) -> None:
    """One if the call is to end early. A look may run the user's signal handlers."""
    with code.when((job.watch != 0) & ~job.is_stopped):
        during = _get_mode(code)
        _set_mode(code, job.mode)
        sight = code.call(Watch(job.watch).look, job.watch)
        _set_mode(code, during)
        code.publish(job.address_of("is_due"), code.choose(sight == Sight.NOT_MINE, 1, 0))
        with code.when(sight == Sight.STOP):
            code.publish(job.address_of("stopped"), 1)
    code.leave(code.choose(job.is_stopped, 1, 0))


def _work(code: Code, job: Job, thread: Integer) -> None:
    call, walk = Call(job.call), Walk.local(code)
    program, workspace = ProgramRecord(call.program), job.data(Fixed.WORKSPACE)
    with code.when(call.frozen == 0):
        with code.when(call.packs_late == 0):
            _pack(code, job, thread)
        with (
            code.when(call.overwrites == 0),
            code.loop(job.shards) as each,
            _gradient_parts(job, thread) as (slot, offset, count),
        ):
            code.call("copy_numbers", job.gradient(slot, each) + offset, 0, count)
        code.call("wait", job.address)
    crew = thread // (job.team * job.layers)
    direction, shard = crew % job.directions, crew // job.directions
    walk.member, walk.team, walk.layer = (
        thread % job.team,
        job.team,
        thread // job.team % job.layers,
    )
    walk.own_scratch = workspace + call.per_thread + thread * program.thread_size
    walk.scratch = walk.own_scratch - walk.member * program.thread_size
    walk.passing = workspace + call.passing + crew * call.passing_size
    walk.packed = walk.passing + call.passing_packed
    walk.wait, walk.job, walk.cycles = code.address_of("wait"), job.address, 0
    with ChainRecord.each(program.chains, program.chain_count) as chain:
        with code.when(chain.direction % job.directions == direction):
            code.call("walk_chain", walk.address, chain.address, shard)
        with code.when(chain.ends_block != 0):
            code.call("wait", job.address)
    # Shards are added in a fixed order, so that the same call gives the same bits.
    with (
        code.loop(job.shards, start=1) as other,
        _gradient_parts(job, thread) as (slot, offset, count),
    ):
        code.call("add_numbers", *(job.gradient(slot, each) + offset for each in (0, other)), count)


def _pack(code: Code, job: Job, thread: Integer) -> None:
    program, packed = ProgramRecord(Call(job.call).program), job.data(Fixed.PACKED)
    with (
        ChainRecord.each(program.chains, program.chain_count) as chain,
        ScanRecord.each(chain.scans, chain.scan_count) as scan,
    ):
        code.call("pack_scan", job.address, scan.address, packed + scan.packed, thread, job.threads)


@contextmanager
def _gradient_parts(job: Job, thread: Integer) -> Iterator[tuple[WeightRecord, Integer, Integer]]:
    """Each gradient, with the offset and the number of a thread's elements."""
    program = ProgramRecord(Call(job.call).program)
    with WeightRecord.each(program.gradients, program.gradient_count) as slot:
        start, stop = (slot.width * (thread + i) // job.threads for i in (0, 1))
        yield slot, start * thread.code.module.itemsize, stop - start


def _wait(code: Code, job: Job) -> None:
    """A barrier for all the threads of a call."""
    with code.when((job.threads == 1) | job.is_stopped):
        code.leave()
    generation = code.observe(job.address_of("generation"))
    arrived = code.pointer(job.address_of("arrived"))
    earlier = Integer(code, code.effect(f"atomicrmw add ptr {arrived}, i64 1 acq_rel"))
    for last in code.either(earlier + 1 == job.threads):
        if last:
            code.publish(job.address_of("arrived"), 0)
            code.publish(job.address_of("generation"), generation + 1)
        else:
            _spin_while_equal(code, job, job.address_of("generation"), generation)


def _spin_while_equal(code: Code, job: Job, address: Integer, value: Index) -> None:
    spins = code.counter(0)
    with code.repeat(lambda: code.observe(address) == value):
        spins.value += 1
        for patient in code.either(spins.value < _SPINS):
            if not patient:
                code.call(ProgramRecord(Call(job.call).program).yield_thread)
                # The thread that can look may be the one that has nothing left to do.
                with code.when(code.observe(job.address_of("is_due")) != 0):
                    code.call("should_stop", job.address)
                code.require(~job.is_stopped)
            elif code.module.target.architecture == "x86_64":
                code.intrinsic("void", "x86.sse2.pause")
