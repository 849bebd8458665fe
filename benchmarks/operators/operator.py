"""Recurra's operators, called as a user would, with their default outputs."""

from functools import partial

import numpy as np

from benchmarks.operators.cases import Data
from recurra import ops
from recurra.ops import tensorflow as tf


def settings(case):
    data = Data(case)
    if case.dialect == "tensorflow":
        yield tensorflow(case, data)
        return
    dialect, name = case.name.split(".")
    function, (weights,) = getattr(getattr(ops, dialect), name), data.weights
    if dialect == "onnx":
        stacked = [each[None] for each in (*weights.values(), *data.states)]
        arguments = (data.x, *stacked[:3], data.lengths, *stacked[3:])
        yield partial(function, *arguments), lambda result: result.Y[:, 0]
    elif dialect == "nd4j":
        more = {"dLdh": data.cotangent} if case.gradient else {}
        read = first if case.gradient else (lambda result: result.h) if case.single else np.asarray
        yield partial(function, data.x, *data.states, **weights, **more), read
    else:
        more = {"hidden_grad": data.cotangent} if case.gradient else {}
        arguments = (
            (*data.states, *weights.values())
            if case.single
            else (data.lod, *weights.values(), *data.states)
        )
        read = first if case.gradient else lambda result: result.hidden
        yield partial(function, data.x, *arguments, **more), read


def first(results):
    return results[0]


def tensorflow(case, data):
    sides = ["bidirectional_rnn/fw", "bidirectional_rnn/bw"] if case.bidirectional else ["rnn"]
    cells = [getattr(tf, f"{case.cell.upper()}Cell")(case.shape.hidden) for _ in sides]
    variables = {
        f"{side}/{case.cell}_cell/{name}": array
        for side, weights in zip(sides, data.weights, strict=True)
        for name, array in weights.items()
    }
    function = tf.bidirectional_functional_rnn if case.bidirectional else tf.functional_rnn
    options = {"sequence_length": data.lengths, "dtype": np.float32, "variables": variables}
    if not case.gradient:
        join = partial(np.concatenate, axis=-1) if case.bidirectional else np.asarray
        return partial(function, *cells, data.x, **options), lambda results: join(results[0])
    seed = (data.cotangent,) * 2 if case.bidirectional else data.cotangent
    return lambda: tf.vjp(function, *cells, data.x, **options)[1](seed), lambda found: found.inputs
