"""The same arithmetic on the unfrozen engine, with h as its only output.

That is a built-in layer, except for Paddle's projected inputs, which no layer takes. For those it
is a plain cell, traced beforehand so that it costs what a built-in layer does.
"""

from functools import partial

import numpy as np

import recurra as rc
from benchmarks.operators.cases import Data
from recurra import equations, layouts
from recurra.layouts import Weights


def settings(case):
    data = Data(case)
    forward, vjp = (projected if case.dialect == "paddle" else built_in)(case, data)
    seed = np.concatenate([data.cotangent] * len(data.weights), axis=-1)
    if case.gradient:
        seed = seed[None] if case.single else seed
        yield lambda: vjp()[1](seed), lambda found: values(found.inputs).reshape(data.x.shape)
    else:
        yield forward, lambda results: values(results[0])


def values(array):
    return array.values if isinstance(array, rc.Ragged) else array


def built_in(case, data):
    options = (
        {"reset_after": case.dialect == "nd4j" and not case.single} if case.cell == "gru" else {}
    )
    layer = getattr(rc, case.cell.upper())(
        case.shape.input,
        case.shape.hidden,
        bidirectional=case.bidirectional,
        batch_first=case.dialect == "tensorflow",
        **options,
    )
    layout = getattr(layouts, f"TORCH_{case.cell.upper()}")
    for side, arrays in zip(("_l0", "_l0_reverse"), data.weights, strict=False):
        for name in layout.names("input bias", "recurrent bias"):
            ((role, gates, _),) = layout.arrays[name].parts
            blocks = Weights(data.layout, arrays, data.sizes)[role].split()
            if case.dialect == "tensorflow" and name == "bias_ih" and "f" in blocks:
                blocks["f"] = blocks["f"] + 1
            rows = [blocks[gate].T for gate in gates if blocks]
            layer.params[name + side][...] = np.concatenate(rows) if rows else 0
    states = tuple(each[None] for each in data.states)
    state = None if case.dialect == "tensorflow" else states if len(states) == 2 else states[0]
    if case.single:
        return partial(layer.step, data.x, state), None
    return [partial(call, data.x, state, lengths=data.lengths) for call in (layer, layer.vjp)]


def projected_cell(case, data):
    def cell(p, x, state):
        weights = Weights(data.layout, p, data.sizes)
        if case.cell == "gru":
            found = equations.gru(weights, x, *state, reset_after=False, update_keeps=False)
        else:
            found = equations.lstm(weights, x, *state)
        return found["h"], tuple(found[name] for name in "hc"[: len(state)])

    return cell


class Traced(rc.Layer):
    """A layer that traces once, as the built-in ones do."""

    _weights = None

    def _prepare(self, arguments):
        runner, self._weights = super()._prepare(arguments)
        self._keep(runner)
        return runner, self._weights

    def _unchecked_weights(self):
        return self._weights


def projected(case, data):
    x, state = data.x if case.single else rc.Ragged(data.x, data.lod[0]), tuple(data.states)
    layer = Traced(projected_cell(case, data), data.weights[0], state)
    if case.single:  # No public call differentiates one frame, so that is a sequence of one step.
        return partial(layer.step, x, state), partial(layer.vjp, x[None], state)
    return partial(layer, x, state), partial(layer.vjp, x, state)
