"""Steps as straight-line Python, since a loop over them would take longer than a small layer does.

The source holds numbers alone. A model's names reach it as values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from types import TracebackType
from typing import Any, NoReturn, TypeAlias

from recurra.errors import RecurraError, ShapeError
from recurra.onnx.steps import OPTIONS, Step

# From an input feed and run options to the outputs.
Route: TypeAlias = Callable[[Mapping[str, Any], Any], list[Any]]

_FIRST_STEP_LINE = 4


def route_of(
    inputs: Sequence[str],
    constants: Mapping[str, Any],
    steps: Sequence[Step],
    outputs: Sequence[str],
) -> Route:
    numbers = count()
    variables = defaultdict(lambda: f"v{next(numbers)}", {"": "None", OPTIONS: "options"})
    scope = {variables[name]: value for name, value in constants.items()}
    scope |= {f"name{i}": name for i, name in enumerate(inputs)}
    scope |= {f"step{i}": step.function for i, step in enumerate(steps)}
    last = {name: i for i, step in enumerate(steps) for name in step.inputs}
    kept = {"", OPTIONS, *constants, *inputs, *outputs}

    def listed(names: Sequence[str]) -> str:
        return ", ".join(variables[name] for name in names)

    def line(index: int, step: Step) -> str:
        if isinstance(step.outputs, str):
            target = variables[step.outputs]
        else:
            target = "".join(f"{variables[name] if name else '_'}, " for name in step.outputs)
        dead = [name for name in dict.fromkeys(step.inputs) if last[name] == index]
        freed = "".join(f"; del {variables[name]}" for name in dead if name not in kept)
        return f"        {target} = step{index}({listed(step.inputs)}){freed}"

    def blame(error: Exception, traceback: TracebackType) -> NoReturn:
        if (node := steps[traceback.tb_lineno - _FIRST_STEP_LINE].node) is None:
            raise error
        kind = type(error) if isinstance(error, RecurraError) else ShapeError
        raise kind(f"at {node.title}, {error}") from None

    source = [
        "def route(feed, options):",
        f"    {'; '.join(f'{variables[x]} = feed[name{i}]' for i, x in enumerate(inputs))}",
        "    try:",
        *(line(*each) for each in enumerate(steps)),
        "    except blamed as error:",
        "        blame(error, error.__traceback__)",
        f"    return [{listed(outputs)}]",
    ]
    scope |= {"blame": blame, "blamed": (IndexError, ValueError, RecurraError)}
    exec(compile("\n".join(source), "<recurra.onnx>", "exec"), scope)
    # Taken out of its own globals, it frees the weights as soon as it is dropped.
    return scope.pop("route")  # type: ignore[no-any-return]
