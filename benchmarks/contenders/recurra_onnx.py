"""Recurra's InferenceSession, on the very model that ONNX Runtime gets."""

import onnxruntime

from benchmarks.contenders import onnx_graph
from recurra.onnx import InferenceSession


def settings(row, data, threads):
    model, feeds, read = onnx_graph.build(row, data)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    yield lambda: session.run(names, feeds), read
