"""The same arithmetic on the unfrozen engine, with h as its only output.

That is a built-in layer, except for Paddle's projected inputs, which no layer takes. For those it
is a plain cell, traced beforehand so that it costs what a built-in layer does.
"""

from functools import partial

import numpy as np

import recurra as rc
from benchmarks.operators.cases import Data
from recurra.layouts import Weights

TORCH_GATES = {"rnn": "h", "gru": "ruc", "lstm": "ifgo"}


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
    roles = {"weight_ih": "input", "weight_hh": "recurrent"}
    roles |= {"bias_ih": "input bias", "bias_hh": "recurrent bias"}
    for side, arrays in zip(("_l0", "_l0_reverse"), data.weights, strict=False):
        for name, role in roles.items():
            blocks = Weights(data.layout, arrays, data.sizes)[role].split()
            if case.dialect == "tensorflow" and name == "bias_ih" and "f" in blocks:
                blocks["f"] = blocks["f"] + 1
            rows = [blocks[gate].T for gate in TORCH_GATES[case.cell] if blocks]
            layer.params[name + side][...] = np.concatenate(rows) if rows else 0
    states = tuple(each[None] for each in data.states)
    state = None if case.dialect == "tensorflow" else states if len(states) == 2 else states[0]
    if case.single:
        return partial(layer.step, data.x, state), None
    return [partial(call, data.x, state, lengths=data.lengths) for call in (layer, layer.vjp)]


def projected_gru(p, x, state):
    (h,), size = state, len(p["weight"])
    gates, candidate = rc.split(p["weight"].ravel(), [2 * size * size, size * size])
    x = x + p["bias"][0]
    u, r = rc.split(rc.sigmoid(x[: 2 * size] + h @ gates.reshape(size, -1)), 2)
    h = u * rc.tanh(x[2 * size :] + (r * h) @ candidate.reshape(size, size)) + (1 - u) * h
    return h, (h,)


def projected_lstm(p, x, state):
    (h, c), size = state, len(p["weight"])
    bias, *peep = rc.split(p["bias"][0], [4 * size, size, size, size])
    g, i, f, o = rc.split(x + bias + h @ p["weight"], 4)
    c = rc.sigmoid(f + peep[1] * c) * c + rc.sigmoid(i + peep[0] * c) * rc.tanh(g)
    h = rc.sigmoid(o + peep[2] * c) * rc.tanh(c)
    return h, (h, c)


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
    layer = Traced(globals()[f"projected_{case.cell}"], data.weights[0], state)
    if case.single:  # No public call differentiates one frame, so that is a sequence of one step.
        return partial(layer.step, x, state), partial(layer.vjp, x[None], state)
    return partial(layer, x, state), partial(layer.vjp, x, state)
