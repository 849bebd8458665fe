"""Other frameworks' recurrent operators, with their own conventions, on Recurra's kernels."""

from recurra.ops import nd4j, onnx, paddle, tensorflow
from recurra.ops.contracts import Spec

__all__ = ["Spec", "nd4j", "onnx", "paddle", "tensorflow"]
