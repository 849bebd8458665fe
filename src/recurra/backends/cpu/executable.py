"""A program compiled for the CPU. Running it is one native call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recurra.arrays import Array, DType, round_up
from recurra.backends.cpu import explain, launches, libraries, memory
from recurra.backends.cpu.blueprint import LINE, Blueprint, Form, Variant
from recurra.backends.cpu.descriptor import Descriptor, pack_record
from recurra.backends.cpu.door import Launch
from recurra.backends.cpu.exchange import Exchange
from recurra.backends.cpu.split import Cost
from recurra.backends.cpu.target import Target, host_caches
from recurra.backends.interface import Formal, Routine
from recurra.backends.threads import Pool, Threads, get_num_threads
from recurra.compiler.precision import Precision
from recurra.compiler.program import Program, Scan
from recurra.compiler.stages import Phase
from recurra.sequences import Axes, Extent
from recurra.sharing import Recent, lazy

# Packing costs about as much as multiplying this many rows by unpacked weights: by those that stay
# in a core's cache, and by those that would fill it four times.
_ROWS_PER_PACKING, _MOST_ROWS_PER_PACKING = 16, 40
# Steps with this many rows fill a tile, so hoisting would only add stores and loads.
_WIDE_STEP = 8

_RECENT_EXTENTS = 1024
_PACK_VIEW = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 4)


class CpuBackend:
    optimises = declines = True

    def __init__(self, target: Target, exchange: Exchange) -> None:
        self.target, self._exchange = target, exchange

    def compile(self, program: Program, dtype: DType) -> CpuExecutable:
        return CpuExecutable(program, self.target, dtype, Precision.FULL, self._exchange)

    def freeze(
        self, program: Program, dtype: DType, precision: Precision, weights: Sequence[Array]
    ) -> _Frozen:
        return CpuExecutable(program, self.target, dtype, precision, self._exchange).freeze(weights)


class CpuExecutable:
    """Chooses one of the program's forms for each call; each is compiled when first chosen."""

    def __init__(
        self,
        program: Program,
        target: Target,
        dtype: DType,
        precision: Precision,
        exchange: Exchange,
    ) -> None:
        self._unpacked, self._hoisted, self._inline = (
            _Native(program, Variant(target, host_caches(), dtype, form, precision), exchange)
            for form in (Form.UNPACKED, Form.HOISTED, Form.INLINE)
        )
        self.program, self.variant = program, self._hoisted.variant

    @lazy
    def _wide(self) -> _Native:
        """Hoisting still pays if it lets the input weights out of a cache that cannot hold all."""
        inline, hoisted = self._inline.blueprints.values(), self._hoisted.blueprints.values()
        alike = all(x.packs == y.packs for x, y in zip(inline, hoisted, strict=True))
        return self._hoisted if alike or any(each.is_distant for each in inline) else self._inline

    @lazy
    def _rows_per_packing(self) -> int:
        scans = self._unpacked.blueprints.values()
        fills = max(scan.weight_bytes(*Phase) // scan.variant.caches.level2 for scan in scans)
        return _ROWS_PER_PACKING + (_MOST_ROWS_PER_PACKING - _ROWS_PER_PACKING) * fills // 4

    def _packed_form(self, extent: Extent) -> _Native:
        steps, _, rows = extent
        return self._wide if steps == 1 or rows >= _WIDE_STEP * steps else self._hoisted

    def _form(self, extent: Extent) -> _Native:
        is_few = extent.rows <= _MOST_ROWS_PER_PACKING and extent.rows <= self._rows_per_packing
        return self._unpacked if is_few else self._packed_form(extent)

    def routine(self, axes: Axes, formals: Sequence[Formal | None]) -> Routine:
        return self._hoisted.routine(axes, formals, _Launches(self._form, {}))

    def bounded_launch(
        self, extent: Extent, longest: int, may_skip: bool, reverse: bool, threads: int
    ) -> tuple[Launch, Descriptor]:
        """One for rows that are not known yet, and what must live for as long as it is used."""
        form, pool = self._form(extent), Pool(threads)
        found = launches.launch(
            form.descriptor,
            form.cost,
            extent,
            reverse,
            pool,
            None,
            longest=longest,
            may_skip=may_skip,
        )
        return found, form.descriptor

    def freeze(self, weights: Sequence[Array]) -> _Frozen:
        packed = {form: form.pack(weights) for form in {self._hoisted, self._wide}}
        return _Frozen(self._hoisted, _Launches(self._packed_form, packed))

    def explain(self, extent: Extent) -> str:
        form = self._form(extent)
        split = form.cost.split(extent, Pool(get_num_threads()))
        return explain.describe(form.program, form.blueprints, form.variant, split)


@dataclass(frozen=True)
class _Frozen:
    form: _Native
    launches: _Launches

    def routine(self, axes: Axes, formals: Sequence[Formal | None]) -> Routine:
        absent = [None] * len(self.form.program.weights)
        return self.form.routine(axes, [*formals, *absent], self.launches)


class _Launches(Recent[Any, Launch]):
    """What the door asks for. Weights that are not `packed` already get packed on each run."""

    def __init__(
        self, choose: Callable[[Extent], _Native], packed: Mapping[_Native, Array]
    ) -> None:
        super().__init__(_RECENT_EXTENTS)
        self._choose, self._packed = choose, packed

    def __missing__(self, key: tuple[Threads, bool, int, int, int]) -> Launch:
        threads, reverse, extent = key[0], key[1], Extent(*key[2:])
        form = self._choose(extent)
        pool = threads if isinstance(threads, Pool) else Pool(threads or get_num_threads())
        packed = self._packed.get(form)
        launch = launches.launch(form.descriptor, form.cost, extent, reverse, pool, packed)
        # The default number of threads follows the process's cores, which may change.
        if threads or form.cost.is_small(extent):
            self.keep(key, launch)
        return launch


class _Native:
    """One form of a program."""

    def __init__(self, program: Program, variant: Variant, exchange: Exchange) -> None:
        self.program, self.variant, self._exchange = program, variant, exchange

    @lazy
    def blueprints(self) -> dict[Scan, Blueprint]:
        return {
            scan: libraries.blueprint(scan.step, len(scan.inputs), self.variant)
            for scan in self.program.scans
        }

    @lazy
    def cost(self) -> Cost:
        return Cost.of(self.program, self.blueprints)

    @lazy
    def descriptor(self) -> Descriptor:
        return Descriptor(self.program, self.blueprints, self.variant.dtype.itemsize)

    def routine(
        self, axes: Axes, formals: Sequence[Formal | None], launches: Mapping[Any, Launch]
    ) -> Routine:
        """The same for every form, since `launches` chooses among them."""
        door = libraries.runtime(self.variant.target, self.variant.dtype)
        return door.routine(axes, formals, self.program.saves, launches, self._exchange)

    def pack(self, weights: Sequence[Array]) -> Array:
        """As the runtime does for each call, and with the weights rounded first."""
        variant, arrays = self.variant, dict(zip(self.program.weights, weights, strict=True))
        runtime = libraries.runtime(variant.target, variant.dtype).library
        pack_view = _PACK_VIEW(runtime.address("pack_view"))
        packed = memory.lease(self.descriptor.packed_size)
        for scan, offset in self.descriptor.packed_at.items():
            start = round_up(packed.ctypes.data, LINE) + offset
            for pack in self.blueprints[scan].packs:
                view, words = pack.dot.words(pack.view, arrays[scan.weights[pack.view.slot]])
                record = pack_record(pack._replace(view=view), variant.dtype.itemsize)
                pack_view(record, words.ctypes.data, start, 0, 1)
        return packed
