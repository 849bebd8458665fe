"""ONNX Runtime's own recurrent operators, with weights that it may pack beforehand."""

import onnxruntime

from benchmarks.contenders import onnx_graph

onnxruntime.disable_telemetry_events()


def settings(row, data, threads):
    model, feeds, read = onnx_graph.build(row, data)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    yield lambda: session.run(names, feeds), read

    # Buffers bound once spare each call its conversions, which are much of a single step.
    binding = session.io_binding()
    results = session.run(names, feeds)
    for name, value in feeds.items():
        binding.bind_cpu_input(name, value)
    for name, result in zip(names, results, strict=True):
        result.fill(float("nan"))  # So that the check sees only what the bound call wrote.
        binding.bind_output(name, "cpu", 0, result.dtype, result.shape, result.ctypes.data)

    def run_bound():
        session.run_with_iobinding(binding)
        return results  # This also keeps them alive: the binding holds only their addresses.

    yield run_bound, read
