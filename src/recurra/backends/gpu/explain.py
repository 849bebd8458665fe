"""The GPU back end's decisions about a program, in words."""

from collections.abc import Iterator, Sequence

from recurra.arrays import DType
from recurra.backends.gpu.blueprint import Product
from recurra.backends.gpu.launches import Launcher
from recurra.backends.gpu.tiling import step_weights
from recurra.compiler.stages import Phase

_WHEN = {Phase.BEFORE: "before the steps", Phase.STEP: "in each step", Phase.AFTER: "after them"}


def describe(launchers: Sequence[Launcher], dtype: DType) -> str:
    lines, first = [f"back end: triton, {dtype}"], 0
    for launcher in launchers:
        count = len(launcher.blueprint.scans)
        numbers = " and ".join(map(str, range(first, first := first + count)))
        lines.append(f"scan {numbers}{', side by side' * (count > 1)}: {_form(launcher)}")
        lines += _actions(launcher)
    return "\n".join(lines)


def _form(launcher: Launcher) -> str:
    blueprint = launcher.blueprint
    weights = step_weights(blueprint.schedule)
    if tiling := blueprint.tiling:
        return (
            f"one launch for all steps, with {tiling.threads} threads for each sequence and "
            f"{weights} weights on the chip, {min(weights, tiling.resident * tiling.threads)} "
            "at most in registers"
        )
    if launcher.kernels.beginning:
        return (
            f"launches for each step, replayed as a CUDA graph, since a step with {weights} "
            "weights is too large for one multiprocessor at this batch size"
        )
    return "once for each sequence" if blueprint.scan.once else "all steps at once, with no state"


def _actions(launcher: Launcher) -> Iterator[str]:
    for phase, actions in launcher.blueprint.actions.items():
        if actions:
            parts = (
                f"cuBLAS product with {[each.depth, each.weights.width]}"
                if isinstance(each, Product)
                else f"kernel with stages of width {', '.join(str(x.width) for x in each)}"
                for each in actions
            )
            yield f"  {_WHEN[phase]}: {'; '.join(parts)}"
    if outers := launcher.blueprint.outers:
        shapes = ", ".join(str([each.left.width, each.right.width]) for each in outers)
        yield f"  weight gradients, by cuBLAS: {shapes}"
