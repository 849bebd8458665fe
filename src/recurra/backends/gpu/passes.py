"""Kernels that take their rows once: those between two of cuBLAS's products."""

from collections.abc import Iterable, Sequence

from recurra.backends.gpu.blueprint import Blueprint
from recurra.backends.gpu.body import WIDEST_TILE, Body
from recurra.backends.gpu.kernels import Kernel, kernel_of
from recurra.backends.gpu.rows import Cursor
from recurra.backends.gpu.source import Source
from recurra.backends.gpu.tiling import VECTOR, WARP, power_of_two
from recurra.compiler.stages import Stage

_MOST_WARPS = 16


def _warps(widths: Iterable[int], numbers_a_thread: int) -> int:
    lanes = min(power_of_two(max(widths, default=1)), WIDEST_TILE)
    return max(1, min(lanes // (numbers_a_thread * WARP), _MOST_WARPS))


def _emit(source: Source, blueprint: Blueprint, stages: Sequence[Stage]) -> None:
    body = Body(source, blueprint)
    for stage in stages:
        body.stage(stage)


def emit_cells(blueprint: Blueprint, stages: Sequence[Stage]) -> Kernel:
    """Stages before or after the steps. Programs along the second axis take turns at the cells."""
    source = Source("take_cells", blueprint.parameters)
    cursor = Cursor(source)
    source.line("step = tl.program_id(1)")
    if blueprint.scan.once:
        source.line("live = step < 0")
        with source.block("while (step < length) & ~live"):
            source.line(f"live = {cursor.is_live('step', source.let(cursor.cell('step')))}")
            source.line("step += 1")
        source.line("cell = sequence")
        _emit(source, blueprint, stages)
    else:
        with source.block("while step < extent"):
            source.line(f"cell = {cursor.cell('step')}")
            source.line(f"live = {cursor.is_live('step', 'cell')}")
            _emit(source, blueprint, stages)
            source.line("step += tl.num_programs(1)")
    return kernel_of(source, _warps((each.width for each in stages), VECTOR))


def emit_beginning(blueprint: Blueprint) -> Kernel:
    """It loads the states for `emit_step`'s kernels, and notes the call's arguments for them."""
    source = Source("begin_steps", blueprint.parameters)
    cursor = Cursor(source)
    source.fill_table()
    Body(source, blueprint).begin(cursor)
    return kernel_of(source, _warps((each.width for each in blueprint.scan.step.states), VECTOR))


def emit_step(
    blueprint: Blueprint, stages: Sequence[Stage], left_over: Sequence[Stage] = ()
) -> Kernel:
    """Stages of one step, after those that are `left_over` from the step before it.

    There are few rows, so each gets as many threads as it can use.
    """
    source, adjoint = Source("take_step", blueprint.parameters, True), blueprint.scan.adjoint
    cursor = Cursor(source)
    now = source.let(source.replayed_step())
    for lag, part in ((1, left_over), (0, stages)) if left_over else ((0, stages),):
        source.line(f"step = {now} - {lag}")
        with source.block("if (step >= 0) & (step < extent)"):
            source.line(f"parity = (offset.to(tl.int32) + {lag}) & 1")
            source.line(f"cell = {cursor.cell('step')}")
            source.line(f"following = {cursor.cell('step + 1')}")
            source.line(f"live = {cursor.is_live('step', 'cell')}")
            reset = cursor.flag_of_reset("step", "cell", "following", adjoint)
            source.line(f"is_reset = {reset} != 0")
            source.line("is_last = step == length - 1")
            _emit(source, blueprint, part)
        if lag:
            source.line("tl.debug_barrier()")
    return kernel_of(source, _warps((each.width for each in (*left_over, *stages)), 1))
