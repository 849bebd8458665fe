"""ONNX models, with their recurrent nodes on Recurra's kernels and the rest in ONNX Runtime."""

from recurra.errors import needs_extra

with needs_extra("onnx", "recurra.onnx"):
    from recurra.onnx.feeds import NodeArg
    from recurra.onnx.session import InferenceSession, NodeReport

__all__ = ["InferenceSession", "NodeArg", "NodeReport"]
