"""A program compiled for the CPU. Running it is one native call."""

from __future__ import annotations

from collections.abc import Sequence

from recurra.arrays import Array, DType
from recurra.backends.cpu import cpython, explain, libraries, memory
from recurra.backends.cpu.blueprint import Blueprint, Form, Variant
from recurra.backends.cpu.descriptor import Arena, Descriptor
from recurra.backends.cpu.records import Call, Fixed
from recurra.backends.cpu.split import Cost
from recurra.backends.cpu.target import Target, host_caches
from recurra.backends.interface import Bound, Launch, Repeater
from recurra.compiler.program import Program, Scan
from recurra.sequences import BATCH_MAJOR, TIME_MAJOR, RowPlan
from recurra.sharing import lazy

# Packing costs about as much as multiplying this many rows by unpacked weights.
_MOST_UNPACKED_ROWS = 4
# Steps with this many rows fill a tile, so hoisting would only add stores and loads.
_WIDE_STEP = 8

_NO_ROWS = RowPlan(TIME_MAJOR, 0, 0)


class CpuBackend:
    optimises = True

    def __init__(self, target: Target) -> None:
        self.target = target

    def compile(self, program: Program, dtype: DType) -> CpuExecutable:
        return CpuExecutable(program, self.target, dtype)


class CpuExecutable:
    """Chooses one of the program's forms for each call; each is compiled when first chosen."""

    def __init__(self, program: Program, target: Target, dtype: DType) -> None:
        self._saved = Arena(program.saved, dtype.itemsize)
        self._unpacked, self._hoisted, self._inline = (
            _Native(program, Variant(target, host_caches(), dtype, form))
            for form in (Form.UNPACKED, Form.HOISTED, Form.INLINE)
        )

    @lazy
    def _wide(self) -> _Native:
        """Hoisting still pays if it lets the input weights out of a cache that cannot hold all."""
        inline, hoisted = self._inline.blueprints.values(), self._hoisted.blueprints.values()
        alike = all(x.packs == y.packs for x, y in zip(inline, hoisted, strict=True))
        return self._hoisted if alike or any(each.is_distant for each in inline) else self._inline

    def _packed_form(self, plan: RowPlan) -> _Native:
        return (
            self._wide if plan.steps == 1 or plan.rows >= _WIDE_STEP * plan.steps else self._hoisted
        )

    def _form(self, plan: RowPlan) -> _Native:
        return self._unpacked if plan.rows <= _MOST_UNPACKED_ROWS else self._packed_form(plan)

    def new_saved(self, plan: RowPlan) -> memory.Lease:
        return memory.Lease(self._saved.size(plan.rows, plan.batch))

    def launch(self, weights: Sequence[Array], plan: RowPlan, saved: memory.Lease | None) -> Launch:
        return _Launch(self._form(plan), weights, None, plan, saved)

    def freeze(self, weights: Sequence[Array]) -> Bound:
        packed = {form: form.pack(weights) for form in {self._hoisted, self._wide}}

        def launch(plan: RowPlan) -> Launch:
            form = self._packed_form(plan)
            return _Launch(form, (), packed[form], plan, None)

        return launch

    def explain(self, plan: RowPlan) -> str:
        form = self._form(plan)
        return explain.describe(form.program, form.blueprints, form.variant, form.cost.split(plan))


class _Native:
    """One form of a program."""

    def __init__(self, program: Program, variant: Variant) -> None:
        self.program, self.variant = program, variant

    @lazy
    def blueprints(self) -> dict[Scan, Blueprint]:
        return {
            scan: libraries.blueprint(scan.step, len(scan.inputs), self.variant)
            for scan in self.program.scans
        }

    @lazy
    def cost(self) -> Cost:
        return Cost.of([[self.blueprints[scan] for scan in layer] for layer in self.program.layers])

    @lazy
    def descriptor(self) -> Descriptor:
        return Descriptor(self.program, self.blueprints, self.variant.dtype.itemsize)

    @lazy
    def doors(self) -> cpython.Doors:
        return libraries.runtime(self.variant.target, self.variant.dtype)

    def pack(self, weights: Sequence[Array]) -> memory.Lease:
        """A call with no sequences only packs."""
        packed = memory.Lease(self.descriptor.packed_size)
        _Launch(self, weights, packed, _NO_ROWS, None)([None] * len(self.program.arguments))
        return packed


class _Launch:
    """Any `weights` are packed on each run, into `packed` or else into the workspace."""

    __slots__ = ("_call", "_fixed", "_form", "_leases", "_plan", "_size", "_weights")

    def __init__(
        self,
        form: _Native,
        weights: Sequence[Array],
        packed: memory.Lease | None,
        plan: RowPlan,
        saved: memory.Lease | None,
    ) -> None:
        self._form, self._weights, self._plan, self._leases = form, weights, plan, (packed, saved)
        descriptor, split = form.descriptor, form.cost.split(plan)
        threads = descriptor.temporary.size(plan.rows, plan.batch)
        private = threads + split.threads * descriptor.thread_size
        end = private + (split.shards - 1) * descriptor.private_size
        self._size = end if packed else end + descriptor.packed_size
        self._call = Call.pack(
            program=descriptor.address,
            steps=plan.steps,
            batch=plan.batch,
            rows=plan.rows,
            reverse=plan.reverse,
            directions=split.directions,
            shards=split.shards,
            team=split.team,
            pack_weights=bool(weights),
            per_thread=threads,
            private=private,
            packed=end,
        )
        # After the workspace, in the order of records.Fixed.
        blocks = (packed.block if packed else None, saved.block if saved else None)
        self._fixed = (*blocks, plan.slots(), plan.mask, plan.resets)

    def __call__(self, arguments: Sequence[Array | None]) -> None:
        workspace = memory.borrow(self._size)
        self._form.doors.run(
            self._call, (workspace, *self._fixed, *arguments, *self._weights), None
        )
        memory.give_back(workspace)

    def repeater(
        self, given: Sequence[Array], others: Sequence[Array | None], results: Sequence[Array]
    ) -> Repeater | None:
        if self._size > memory.HUGE_PAGE:
            return None
        buffers, turned = self._form.program.arguments, self._plan.axes is BATCH_MAJOR

        def placed(arrays: Sequence[Array], first: int) -> list[cpython.Placed]:
            numbered = enumerate(arrays, first)
            return [(len(Fixed) + i, turned and buffers[i].per_step, each) for i, each in numbered]

        arguments = (*[None] * len(given), *others, *[None] * len(results))
        return self._form.doors.repeater(
            self._call,
            (None, *self._fixed, *arguments, *self._weights),
            placed(given, 0),
            placed(results, len(given) + len(others)),
            owner=self,
        )
