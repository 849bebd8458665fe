"""TensorFlow's dynamic_rnn, which has outlived functional_rnn: in a session, a function or XLA."""

import os
import warnings

import numpy as np

from benchmarks.operators.cases import Data

os.environ.update(TF_USE_LEGACY_KERAS="1", TF_CPP_MIN_LOG_LEVEL="3")
import tensorflow as tf

warnings.simplefilter("ignore")  # The cells are deprecated, which is why they are here.
tf.get_logger().setLevel("ERROR")
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
tf1 = tf.compat.v1


def settings(case):
    data = Data(case)

    def read(results):
        return np.concatenate(tf.nest.flatten(results[0]), axis=-1)

    with tf.Graph().as_default():
        feeds = [tf1.placeholder(each.dtype, each.shape) for each in (data.x, data.lengths)]
        compute, assignments = build(case, data)
        results = compute(*feeds)
        # A negative count runs each operation on the calling thread.
        session = tf1.Session(config=tf1.ConfigProto(inter_op_parallelism_threads=-1))
        session.run(assignments)
        call = session.make_callable(results, feeds)
    yield lambda: call(data.x, data.lengths), read

    tensors = tf.constant(data.x), tf.constant(data.lengths)
    compute, _ = build(case, data)
    for jit_compile in (False, True):
        function = tf.function(compute, jit_compile=jit_compile).get_concrete_function(*tensors)
        yield lambda function=function: function(*tensors), read


def build(case, data):
    make = getattr(tf1.nn.rnn_cell, f"{case.cell.upper()}Cell")
    cells = [make(case.shape.hidden) for _ in data.weights]
    for cell in cells:
        cell(tf.zeros([1, case.shape.input]), cell.zero_state(1, tf.float32))  # Makes variables.
    assignments = [
        variable.assign(array)
        for cell, weights in zip(cells, data.weights, strict=True)
        for variable, array in zip(cell.variables, weights.values(), strict=True)
    ]
    function = tf1.nn.bidirectional_dynamic_rnn if case.bidirectional else tf1.nn.dynamic_rnn

    def compute(x, lengths):
        outputs, final = function(*cells, x, lengths, dtype=tf.float32)
        if not case.gradient:
            return outputs, final
        sources = [x, *(variable for cell in cells for variable in cell.variables)]
        return tf.gradients(tf.nest.flatten(outputs), sources, [data.cotangent] * len(cells))

    return compute, assignments
