"""Paddle's own operators, made beforehand and run on a scope that already holds their tensors."""

import numpy as np
from paddle.base import core

from benchmarks.operators.cases import Data

STATES = {"gru": ["H0"], "gru_unit": ["HiddenPrev"], "lstm": ["H0", "C0"]}
OUTPUTS = {
    "gru": ("Hidden", "BatchGate", "BatchResetHiddenPrev", "BatchHidden"),
    "gru_unit": ("Hidden", "Gate", "ResetHiddenPrev"),
    "lstm": ("Hidden", "Cell", "BatchGate", "BatchCellPreAct"),
}


def settings(case):
    run, read = prepare(case)
    if case.gradient and case.cell == "lstm":
        # In float32 Paddle 3.3.1 gets this wrong if the width is a multiple of 8. That is its fast
        # path, so it is timed all the same, but checked in float64.
        run_exact, read_exact = prepare(case, np.float64)
        yield run, lambda _: read_exact(run_exact()).astype(np.float32)
        return
    yield run, read
    if not case.gradient and not case.single:
        yield prepare(case, is_test=True)


def prepare(case, dtype=np.float32, **attributes):
    data, kind = Data(case), case.cell + "_unit" * case.single
    inputs = {"Input": data.x, **dict(zip(STATES[kind], data.states, strict=True))}
    inputs |= {name.title(): array for name, array in data.weights[0].items()}
    scope, place, program = core.Scope(), core.CPUPlace(), core.ProgramDesc()
    for name, array in (inputs | {"Hidden@GRAD": data.cotangent}).items():
        scope.var(name).get_tensor().set(array.astype(dtype), place)
    if not case.single:
        scope.var("Input").get_tensor().set_lod(data.lod)

    forward = program.block(0).append_op()
    forward.set_type(kind)
    for name in inputs:
        forward.set_input(name, [name])
    for name in OUTPUTS[kind]:
        forward.set_output(name, [name])
    for name, value in attributes.items():
        forward._set_attr(name, value)
    forward.check_attrs()
    steps = [forward, *(core.get_grad_op_desc(forward, set(), [])[0] if case.gradient else ())]
    results = {name: scope.var(name).get_tensor() for x in steps for name in x.output_arg_names()}
    operators = [core.Operator.create(step.serialize_to_string()) for step in steps]

    def run():
        for operator in operators:
            operator.run(scope, place)

    return run, lambda _: np.array(results["Input@GRAD" if case.gradient else "Hidden"])
