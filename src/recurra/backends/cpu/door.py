"""The runtime's door for Python: it checks a call's arrays, plans its rows, allocates and runs.

In Python that would take far longer than a small call's arithmetic. The door gives no reasons:
it returns None for anything that does not fit, and the caller's own checks then convert or refuse.
"""

from collections.abc import Callable
from typing import NamedTuple

from recurra.arrays import Array
from recurra.backends.cpu import cpython
from recurra.backends.cpu.blueprint import LINE
from recurra.backends.cpu.cpython import Api, ArrayFields, item
from recurra.backends.cpu.exchange import Description
from recurra.backends.cpu.ir import WORD, Code, Index, Integer, Module
from recurra.backends.cpu.planning import INVALID
from recurra.backends.cpu.records import Field, Fixed, Frame, Record, Sight, Sizes, Watch
from recurra.backends.interface import Use
from recurra.sequences import MOST_ROWS, Request

# A routine's arguments. The request's arrays are the first of its formals.
_ARGUMENTS = ("threads", "saved", *Request._fields)
_FIRST_ARRAY = _ARGUMENTS.index("lengths")
_MOST_AXES = 64


class Launch(NamedTuple):
    """How to run a call of some extent. The sizes are in bytes."""

    call: bytes
    workspace: int
    saved: int
    # As `memory.shortcuts` gives them.
    take: Callable[[], Array]
    give_back: Callable[[Array], None]


class FormalRecord(Record):
    frame = Field()
    kind = Field()
    rank = Field()
    shape = Field()  # The address of its sizes. A negative one counts back from the end of `Sizes`.
    outer = Field()  # The axes that give its frame's strides; negative for none.
    inner = Field()
    use = Field()


class RoutineRecord(Record):
    api = Field()
    frame_count = Field()
    steps = Field()  # One for a stream's step, and otherwise unknown.
    ragged = Field()
    saves = Field()
    given = Field()
    given_count = Field()
    made = Field()
    made_count = Field()
    # Python objects.
    dtype = Field()
    launches = Field()  # A mapping from (threads, reverse, steps, batch, rows) to a `Launch`.
    borrow = Field()
    lease = Field()
    leased = Field()  # The subclass of arrays that `memory.lease` may give.
    # Of the `Exchange`.
    first_type = Field()
    second_type = Field()
    describer = Field()


class _Visit(Watch):
    """One call of a routine."""

    routine = Field()
    arguments = Field()
    sizes = Field()
    frames = Field()
    rows = Field()
    thread = Field()  # Python's state of the calling thread, while that has let go of the GIL.
    has_raised = Field()

    @property
    def api(self) -> Api:
        return Api(RoutineRecord(self.routine).api)

    def argument(self, name: str) -> Integer:
        return self.address.code.load(self.arguments + _ARGUMENTS.index(name) * WORD)

    def python(self, function: str, *arguments: Index) -> Integer:
        return self.address.code.call(getattr(self.api, function), *arguments)


def emit_door(module: Module) -> None:
    """Define `enter(bound, arguments, count)`, given `run` and the functions that plan rows."""
    _Visit.define(module, _describe, _place, _accept_array, _accept)
    _Visit.define(module, _make, _place_saved, _choose, _launch, _look)
    with module.function("enter", 3) as code:
        _enter(code, *code.arguments)


def _size(code: Code, visit: _Visit, formal: FormalRecord, axis: Integer) -> Integer:
    """The address of one of a formal's sizes."""
    fixed = formal.shape + axis * WORD
    size = code.load(fixed)
    return code.choose(size < 0, visit.sizes + Sizes.size() + size * WORD, fixed)


def _describe(code: Code, visit: _Visit, array: Integer, description: Integer) -> None:
    """One if the object is an array that the routine takes."""
    routine, kind, described = (
        RoutineRecord(visit.routine),
        cpython.type_of(array),
        Description(description),
    )
    for plain in code.either((kind == visit.api.ndarray) | (kind == routine.leased)):
        if plain:
            described.set_from_numpy(array)
        else:
            code.require((kind == routine.first_type) | (kind == routine.second_type))
            described.set_from_dlpack(array, routine.describer, visit.api.PyErr_Clear)
    code.leave(1)


def _place(code: Code, visit: _Visit, formal_address: Integer, description: Integer) -> None:
    formal, array = FormalRecord(formal_address), Description(description)
    frame = Frame.at(visit.frames, formal.frame)
    frame.data = array.data
    with code.when((formal.inner >= 0) & (array.rank == formal.rank)):
        frame.outer, frame.inner = array.stride(formal.outer), array.stride(formal.inner)
    with code.when(formal.kind == ord("i")):
        frame.outer = array.itemsize


def _accept_array(code: Code, visit: _Visit, formal_address: Integer, given: Integer) -> None:
    """One if it fits the formal and the sizes known so far, to which it adds its own."""
    formal, use = FormalRecord(formal_address), FormalRecord(formal_address).use
    array = Description.local(code)
    with code.when(given == visit.api.none):
        code.leave(code.choose(use == Use.OPTIONAL.value, 1, 0))
    code.require(code.call("describe", visit.address, given, array.address) != 0)
    code.require(array.kind == formal.kind)
    rank, itemsize, floats = array.rank, array.itemsize, formal.kind == ord("f")
    may_be_row = floats & ((use == Use.ROWS.value) | (use == Use.OPTIONAL.value))
    code.require((rank == formal.rank) | (may_be_row & (rank == 1)))
    with code.loop(rank) as axis:
        expected = _size(code, visit, formal, axis + formal.rank - rank)
        with code.when(code.load(expected) < 0):
            code.store(expected, array.length(axis))
        code.require(code.load(expected) == array.length(axis))
    with code.when(formal.kind == ord("i")):
        code.require((itemsize == 4) | (itemsize == WORD))
    code.require(~floats | (itemsize == code.module.itemsize))
    array.require_readable(
        code, code.choose(use == Use.WEIGHT.value, rank, code.choose(floats, 1, 0))
    )
    code.call("place", visit.address, formal_address, array.address)
    code.leave(1)


def _accept(code: Code, visit: _Visit, count: Integer) -> None:
    """One if all the arguments fit."""
    routine, sizes, api = RoutineRecord(visit.routine), Sizes(visit.sizes), visit.api
    code.require(count == _FIRST_ARRAY + routine.given_count)
    code.require((visit.argument("reverse") == api.true) | (visit.argument("reverse") == api.false))
    sizes.steps, sizes.batch, sizes.total, sizes.bounds = routine.steps, -1, -1, -1
    overflow = code.stack(WORD)
    for name in ("steps", "batch"):
        with code.when(visit.argument(name) != api.none):
            code.require(cpython.type_of(visit.argument(name)) == api.integer)
            size = visit.python("PyLong_AsLongLongAndOverflow", visit.argument(name), overflow)
            code.require(size >= 0)
            setattr(sizes, name, size)
    with code.loop(routine.given_count) as i:
        array = code.load(visit.arguments + (_FIRST_ARRAY + i) * WORD)
        formal = FormalRecord.at(routine.given, i).address
        code.require(code.call("accept_array", visit.address, formal, array) != 0)
    offsets, step_sizes, order = (
        Frame.at(visit.frames, each) for each in (Fixed.OFFSETS, Fixed.STEP_SIZES, Fixed.ORDER)
    )
    ragged, packed = offsets.data != 0, step_sizes.data != 0
    code.require(code.choose(ragged, 1, 0) + code.choose(packed, 1, 0) == routine.ragged)
    code.require((routine.ragged == 0) | (visit.argument("lengths") == api.none))
    code.require(packed | (order.data == 0))
    with code.when(ragged):
        code.require((sizes.batch < 0) | (sizes.batch == sizes.bounds - 1))
        sizes.batch = sizes.bounds - 1
        code.require(sizes.batch >= 0)
        with code.when(sizes.total < 0):  # A pullback may have no array with rows.
            sizes.total = code.call("read_integer", offsets.address, sizes.batch)
        code.require(sizes.total >= 0)
    with code.when(packed):
        code.require(sizes.steps > 0)
        with code.when(sizes.batch < 0):
            sizes.batch = code.call("read_integer", step_sizes.address, 0)
        code.require((sizes.batch > 0) & ((sizes.total < 0) | (sizes.batch <= sizes.total)))
    with code.when(~ragged):
        most = code.integer(MOST_ROWS) // code.choose(sizes.batch > 1, sizes.batch, 1)
        code.require((sizes.steps >= 0) & (sizes.steps <= most))
    code.leave(code.choose((sizes.batch >= 0) & (sizes.batch <= MOST_ROWS), 1, 0))


def _make(code: Code, visit: _Visit, formal_address: Integer) -> None:
    """A new array, or zero for an error."""
    formal, sizes, api = FormalRecord(formal_address), Sizes(visit.sizes), visit.api
    shape = code.stack(_MOST_AXES * WORD)
    with code.loop(formal.rank) as axis:
        code.store(shape + axis * WORD, code.load(_size(code, visit, formal, axis)))
    padded = visit.rows < sizes.cells
    zeroed = (formal.use == Use.SUM.value) | ((formal.use == Use.OUTPUT.value) & padded)
    dtype = visit.python("Py_NewRef", RoutineRecord(visit.routine).dtype)
    allocate = code.choose(zeroed, api.PyArray_Zeros, api.PyArray_Empty)
    array = code.call(allocate, formal.rank, shape, dtype, 0)
    code.require(array != 0)
    description = Description.local(code)
    description.set_from_numpy(array)
    code.call("place", visit.address, formal_address, description.address)
    code.leave(array)


def _place_saved(code: Code, visit: _Visit, saved: Integer, size: Integer) -> None:
    """One if the object has room for the saved values, which start on a whole line."""
    needed = visit.python("PyLong_AsLongLongAndOverflow", size, code.stack(WORD))
    with code.when(saved == visit.api.none):
        code.leave(code.choose((needed == 0) | (RoutineRecord(visit.routine).saves != 0), 1, 0))
    block = Description.local(code)
    code.require(code.call("describe", visit.address, saved, block.address) != 0)
    code.require((block.kind == ord("u")) & (block.rank == 1))
    block.require_readable(code, 1)
    start = block.data.divide_up(LINE) * LINE
    code.require((needed == 0) | (start + needed <= block.data + block.length(0)))
    Frame.at(visit.frames, Fixed.SAVED).data = start
    code.leave(1)


def _launch(code: Code, visit: _Visit, launch: Integer, results: Integer) -> None:
    """Fill the tuple of results. Zero for an error."""
    routine = RoutineRecord(visit.routine)
    call, workspace_size, saved_size, take, give_back = (
        code.load(item(launch, i)) for i in range(len(Launch._fields))
    )
    with code.loop(routine.made_count) as i:
        array = code.call("make", visit.address, FormalRecord.at(routine.made, i).address)
        code.require(array != 0)
        code.store(item(results, i), array)
    with code.when(routine.saves != 0):
        saved = code.counter(visit.argument("saved"))
        for lent in code.either(saved.value != visit.api.none):
            if lent:
                visit.python("Py_NewRef", saved.value)
            else:
                saved.value = visit.python("PyObject_CallOneArg", routine.lease, saved_size)
                code.require(saved.value != 0)
                code.call("place_saved", visit.address, saved.value, saved_size)
        code.store(item(results, routine.made_count), saved.value)
    taken = code.counter(visit.python("PyObject_CallNoArgs", take))
    with code.when(taken.value == 0):
        code.require(visit.python("PyErr_ExceptionMatches", visit.api.index_error) % (1 << 32) != 0)
        visit.python("PyErr_Clear")
        taken.value = visit.python("PyObject_CallOneArg", routine.borrow, workspace_size)
    workspace = taken.value
    code.require(workspace != 0)
    Frame.at(visit.frames, Fixed.WORKSPACE).data = ArrayFields(workspace).data
    visit.look, visit.has_raised = code.address_of("look"), 0
    visit.thread = visit.python("PyEval_SaveThread")
    code.call("run", cpython.contents(call), visit.frames, visit.address)
    visit.python("PyEval_RestoreThread", visit.thread)
    with code.when(visit.has_raised != 0):
        visit.python("Py_DecRef", workspace)
        code.leave(0)
    returned = visit.python("PyObject_CallOneArg", give_back, workspace)
    for each in (workspace, returned):
        visit.python("Py_DecRef", each)
    code.leave(returned)


def _look(code: Code, visit: _Visit) -> None:
    """Run the handlers of the signals that have come, which only Python's main thread can."""
    # An unsigned long, which has 32 bits on Windows.
    own = visit.python("PyThread_get_thread_ident") & cpython.LONG_BITS
    code.require(own == code.load(visit.api.main_thread), Sight.NOT_MINE)
    visit.python("PyEval_RestoreThread", visit.thread)
    visit.has_raised = visit.python("PyErr_CheckSignals") % (1 << 32)
    visit.thread = visit.python("PyEval_SaveThread")
    code.leave(code.choose(visit.has_raised != 0, Sight.STOP, Sight.GO_ON))


def _choose(code: Code, visit: _Visit) -> None:
    """A new reference to this call's `Launch`, or zero for an error."""
    sizes, key = Sizes(visit.sizes), visit.python("PyTuple_New", 5)
    code.require(key != 0)
    for index, name in enumerate(("threads", "reverse")):
        code.store(item(key, index), visit.python("Py_NewRef", visit.argument(name)))
    for index, size in enumerate((sizes.steps, sizes.batch, visit.rows), 2):
        number = visit.python("PyLong_FromLongLong", size)
        code.store(item(key, index), number)
        with code.when(number == 0):
            visit.python("Py_DecRef", key)
            code.leave(0)
    launch = visit.python("PyObject_GetItem", RoutineRecord(visit.routine).launches, key)
    visit.python("Py_DecRef", key)
    code.leave(launch)


def _enter(code: Code, bound: Integer, arguments: Integer, count: Integer) -> None:
    """A tuple of the results, None, or zero for an error."""
    routine, visit = RoutineRecord(cpython.contents(code.load(item(bound, 0)))), _Visit.local(code)
    visit.routine, visit.arguments = routine.address, arguments
    visit.sizes = Sizes.local(code).address
    visit.frames = code.stack(routine.frame_count * Frame.size())
    with Frame.each(visit.frames, routine.frame_count) as frame:
        frame.data = frame.outer = frame.inner = 0
    with code.when(code.call("accept", visit.address, count) == 0):
        code.leave(visit.python("Py_NewRef", visit.api.none))
    size, plan = code.call("plan_size", visit.sizes, visit.frames), code.counter(0)
    with code.when(size != 0):
        plan.value = visit.python("PyMem_Malloc", size)
        with code.when(plan.value == 0):
            code.leave(visit.python("PyErr_NoMemory"))

    def leave(result: Index, *references: Integer) -> None:
        for each in references:
            visit.python("Py_DecRef", each)
        visit.python("PyMem_Free", plan.value)
        code.leave(result)

    visit.rows = code.call("plan_rows", visit.sizes, visit.frames, plan.value)
    with code.when(visit.rows == INVALID):
        leave(visit.python("Py_NewRef", visit.api.none))
    launch = code.call("choose", visit.address)
    with code.when(launch == 0):
        leave(0)
    saved_size = code.load(item(launch, Launch._fields.index("saved")))
    with code.when(
        code.call("place_saved", visit.address, visit.argument("saved"), saved_size) == 0
    ):
        leave(visit.python("Py_NewRef", visit.api.none), launch)
    results = visit.python("PyTuple_New", routine.made_count + routine.saves)
    with (
        code.when(results != 0),
        code.when(code.call("launch", visit.address, launch, results) != 0),
    ):
        leave(results, launch)
    leave(0, launch, results)
