"""The ONNX operators as classes for `onnx.reference.ReferenceEvaluator(new_ops=...)`."""

from typing import Any, ClassVar

from recurra.errors import needs_extra
from recurra.ops import onnx as operators
from recurra.ops.operators import Operator

with needs_extra("onnx", "An operator class"):
    from onnx.reference.op_run import OpRun


class _Node(OpRun):
    operator: ClassVar[Operator[..., Any]]

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        # Version 1 has this attribute to say whether Y is optional. The node's outputs say so too.
        attributes.pop("output_sequence", None)
        return tuple(self.operator(*inputs, **attributes))


class RNN(_Node):
    operator = operators.rnn


class GRU(_Node):
    operator = operators.gru


class LSTM(_Node):
    operator = operators.lstm
