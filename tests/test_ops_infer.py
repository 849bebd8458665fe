"""`infer` says what a call returns, from arrays or from shapes that are only partly known."""

import inspect
import math

import numpy as np
import optree
import pytest

import recurra as rc
from recurra import layouts
from recurra.ops import Spec, nd4j, onnx, paddle
from recurra.ops import tensorflow as tf
from recurra.sizes import evaluate

SIZES = {"steps": 6, "batch": 2, "rows": 9}
LOD = [[0, 4, 9]]
STACK = tf.MultiRNNCell([tf.LSTMCell(4, num_proj=3), tf.GRUCell(5)])


def spec(*shape):
    return Spec(shape, np.float64)


ND4J = [spec("steps", "batch", 3), spec("batch", 5), spec(3, 15), spec(5, 15), spec(15)]
GRU = [spec("rows", 15), LOD, spec(5, 15), spec(1, 15), spec("batch", 5)]
UNIT = [spec("batch", 15), spec("batch", 5), spec(5, 15)]
LSTM = [spec("rows", 20), LOD, spec(5, 20), spec(1, 35)]
X = spec("batch", "steps", 7)
CALLS = [
    (nd4j.gru, ND4J, {}),
    (nd4j.gru_bp, [*ND4J, spec("steps", "batch", 5)], {}),
    (nd4j.gru_cell, [spec("batch", 3), ND4J[1], spec(8, 10), spec(8, 5), spec(10), spec(5)], {}),
    (paddle.gru, GRU, {}),
    (paddle.gru_grad, GRU, {"hidden_grad": spec("rows", 5)}),
    (paddle.gru_unit, UNIT, {}),
    (paddle.gru_unit_grad, UNIT, {"hidden_grad": spec("batch", 5)}),
    (paddle.lstm, LSTM, {}),
    (paddle.lstm_grad, LSTM, {"hidden_grad": spec("rows", 5)}),
    (onnx.rnn, [ND4J[0], spec(1, 5, 3), spec(1, 5, 5)], {}),
    (onnx.gru, [ND4J[0], spec(2, 15, 3), spec(2, 15, 5)], {"direction": "bidirectional"}),
    (onnx.lstm, [X, spec(1, 20, 7), spec(1, 20, 5)], {"layout": 1}),
    (tf.dynamic_rnn, [STACK, X], {"dtype": float}),
    (tf.functional_rnn, [STACK, spec("steps", "batch", 7)], {"dtype": float, "time_major": True}),
    (tf.bidirectional_dynamic_rnn, [STACK, tf.GRUCell(2), X], {"dtype": float}),
    (tf.bidirectional_functional_rnn, [STACK, STACK, X], {"dtype": float}),
    (tf.vjp, [tf.bidirectional_dynamic_rnn, STACK, tf.GRUCell(2), X], {"dtype": float}),
]


def zeros(value):
    if not isinstance(value, Spec):
        return value
    return np.zeros([SIZES.get(size, size) for size in value.shape], value.dtype)


def described(result):
    """Arrays and Specs alike become shapes and dtypes."""
    if isinstance(result, paddle.GRUResult | paddle.LSTMResult):
        result = [getattr(result, name) for name in dir(result) if not name.startswith("_")]
    return optree.tree_map(lambda x: Spec(x.shape, x.dtype), optree.tree_map(zeros, result))


@pytest.mark.parametrize(
    ("operator", "arguments", "options"), CALLS, ids=[str(x[0]) for x in CALLS]
)
def test_infer_agrees_with_the_call(operator, arguments, options):
    options = options | ({"variables": {}} if "tensorflow" in operator.__module__ else {})
    arrays, keywords = optree.tree_map(zeros, (arguments, options))
    named = operator.infer(*arguments, **options)
    assert not options.get("variables")
    with rc.backend("interpreter"):
        result = operator(*arrays, **keywords)
        result = (result[0], result[1](*result[0])) if operator is tf.vjp else result
    assert described(named) == described(result)
    assert described(operator.infer(*arrays, **keywords)) == described(result)


def test_unknown_sizes_are_found_where_they_can_be():
    found = nd4j.gru_bp.infer(
        Spec((None, -1, None)),
        Spec(("n", None)),
        Spec((3, None)),
        Spec((None, None)),
        Spec((12,)),
        Spec(("t", None, None)),
    )
    assert [each.shape for each in found] == [("t", "n", 3), ("n", 4), (3, 12), (4, 12), (12,)]


def test_sizes_are_given_in_the_caller_s_names():
    found = paddle.gru.infer(Spec((None, None)), Spec((1, None), int), Spec(("d", None)))
    assert (found.hidden, found.batch_gate) == (Spec((None, "d")), Spec((None, "3*d")))
    outputs, final = tf.dynamic_rnn.infer(tf.GRUCell(4), Spec(("n", None, None)), dtype="f4")
    assert (outputs, final) == (Spec(("n", None, 4)), Spec(("n", 4)))


def test_one_name_cannot_stand_for_two_sizes():
    with pytest.raises(rc.ShapeError, match=r"weight has shape \('d', 'd'\), .* 'd' being 5"):
        paddle.gru_unit.infer(Spec((2, 15)), Spec((2, 5)), Spec(("d", "d")))


def test_a_call_refuses_a_spec():
    with pytest.raises(rc.DTypeError, match=r"x is a Spec, which has no data.*\.infer"):
        nd4j.gru(ND4J[0], *map(zeros, ND4J[1:]))


def test_operators_show_their_signatures():
    assert list(inspect.signature(nd4j.gru).parameters) == ["x", "hI", "Wx", "Wh", "b"]
    assert nd4j.gru.__doc__.startswith("The state after each step")


LAYOUTS = {name: x for name, x in vars(layouts).items() if isinstance(x, layouts.WeightLayout)}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_s_parts_fill_its_arrays(layout):
    sizes = {"input": 3, "hidden": 7, "output": 7}
    for stored in layout.arrays.values():
        counts = [math.prod(evaluate(each.shape, sizes)) for each in (stored, *stored.parts)]
        assert counts[0] == sum(counts[1:])
