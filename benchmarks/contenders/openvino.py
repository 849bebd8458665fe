"""OpenVINO on static shapes, held to float32: by default it drops to bfloat16 where it can."""

import sys

from benchmarks.contenders import onnx_graph

# With its telemetry package unimportable, OpenVINO uses a stub that sends nothing.
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402


def settings(row, data, threads):
    model, feeds, read = onnx_graph.build(row, data)
    core = openvino.Core()
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    for name, value in feeds.items():
        request.get_tensor(name).data[...] = value

    def read_tensors(_):
        return read([tensor.data for tensor in request.output_tensors])

    yield lambda: request.infer(share_outputs=True), read_tensors
