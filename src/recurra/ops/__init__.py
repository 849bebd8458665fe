"""Other frameworks' recurrent operators, with their own conventions, on Recurra's kernels."""

from recurra.contracts import Spec
from recurra.ops import nd4j, onnx, paddle, tensorflow

__all__ = ["Spec", "nd4j", "onnx", "paddle", "tensorflow"]
