"""TensorFlow 1's recurrent cells, and the functions that run them."""

from recurra.ops.tensorflow.cells import (
    BasicLSTMCell,
    BasicRNNCell,
    GRUCell,
    LSTMCell,
    LSTMStateTuple,
    MultiRNNCell,
)
from recurra.ops.tensorflow.functions import (
    bidirectional_dynamic_rnn,
    bidirectional_functional_rnn,
    dynamic_rnn,
    functional_rnn,
    vjp,
)
from recurra.ops.tensorflow.protocol import RNNCell
from recurra.ops.tensorflow.runs import Gradients
from recurra.ops.tensorflow.scopes import get_variable

__all__ = [
    "BasicLSTMCell",
    "BasicRNNCell",
    "GRUCell",
    "Gradients",
    "LSTMCell",
    "LSTMStateTuple",
    "MultiRNNCell",
    "RNNCell",
    "bidirectional_dynamic_rnn",
    "bidirectional_functional_rnn",
    "dynamic_rnn",
    "functional_rnn",
    "get_variable",
    "vjp",
]
