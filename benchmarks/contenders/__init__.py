"""One module for each contender, named after its package and imported only by its own process.

Each has `settings(row, data, threads)`, which yields a `(run, read)` pair for every setting that
may be its fastest. Only `run()` is timed. `read(run())` converts what it returned to torch.nn's
layouts for the check: the outputs, then the state's parts or, in training, a dict of gradients.
"""

from benchmarks.workloads import Workload

TITLES = {
    "recurra": "Recurra",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
    "jax": "JAX",
}
# The module that stands for Recurra, by the interface that it is called through.
INTERFACES = {
    "numpy": "recurra",
    "torch": "recurra_torch",
    "ops": "recurra_ops",
    "onnx": "recurra_onnx",
    "jax": "recurra_jax",
}
INTERFACE_TITLES = {
    "numpy": "NumPy",
    "torch": "recurra.torch",
    "ops": "recurra.ops",
    "onnx": "InferenceSession",
    "jax": "recurra.scan under jax.jit",
}


def can_run(contender: str, row: Workload) -> bool:
    if contender in ("onnxruntime", "openvino", "recurra_onnx"):
        return not row.training
    return not (row.custom and contender == "recurra_ops")
