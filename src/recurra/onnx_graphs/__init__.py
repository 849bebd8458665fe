"""ONNX models as graphs: what `recurra.load` and `recurra.onnx` both need to know of them."""
