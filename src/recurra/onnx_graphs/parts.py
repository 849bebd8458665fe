"""Some of a graph's nodes as a model of their own, and the constants that such a part computes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnxruntime
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper
from onnx.shape_inference import InferenceError, infer_shapes
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from recurra.arrays import Array, DType
from recurra.errors import FileError
from recurra.onnx_graphs.graph import Graph, Node

CPU = "CPUExecutionProvider"
# They have no base class in common.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(x for x in vars(errors).values() if isinstance(x, type) and issubclass(x, Exception)),
)
INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_FATAL = 4
# Shape inference reads the numbers of a tensor only if they are sizes or axes.
_MOST_SIZES = 64


def session_of(
    graph: Graph,
    nodes: Sequence[Node],
    inputs: Iterable[ValueInfoProto],
    outputs: Iterable[str],
    options: Any,
) -> Any:
    """Each part gets its own copy of the constants that it reads."""
    outputs = list(outputs)
    read = [*outputs, *(name for node in nodes for name in node.reads)]
    nodes = [*graph.behind(name for name in read if name in graph.constant), *nodes]
    model = _model(graph, nodes, inputs, map(helper.make_empty_tensor_value_info, outputs))
    read += (name for node in nodes for name in node.reads)
    kept, whole = set(read), graph.model.graph
    model.graph.initializer.extend(each for each in whole.initializer if each.name in kept)
    model.graph.sparse_initializer.extend(
        each for each in whole.sparse_initializer if each.values.name in kept
    )
    return onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU])


def stub_of(graph: Graph, options: Any) -> Any:
    """A session with the model's metadata, and none of its work."""
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [])
    model, whole = _model(graph, [], [value], [value]), graph.model
    for name in ("producer_name", "domain", "model_version", "doc_string"):
        setattr(model, name, getattr(whole, name))
    model.graph.name, model.graph.doc_string = whole.graph.name, whole.graph.doc_string
    model.metadata_props.extend(whole.metadata_props)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU])


def bare_run(session: Any) -> Callable[..., list[Any]]:
    """`run` without the checks in Python, which take as long as a small model does."""
    return session._sess.run  # type: ignore[no-any-return]


def copy_of_options(graph: Graph) -> Any:
    """For a part. Only a session can copy options."""
    options = onnxruntime.SessionOptions()
    if graph.options:
        options = stub_of(graph, graph.options).get_session_options()
    if graph.path:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(graph.path.parent))
    return options


def _model(
    graph: Graph,
    nodes: Iterable[Node],
    inputs: Iterable[ValueInfoProto],
    outputs: Iterable[ValueInfoProto],
) -> ModelProto:
    whole = graph.model
    # Before version 4, an initializer had to be an input too.
    model = ModelProto(ir_version=max(4, whole.ir_version), opset_import=whole.opset_import)
    model.functions.extend(whole.functions)
    model.graph.name = "part"
    model.graph.node.extend(node.proto for node in nodes)
    model.graph.input.extend(inputs)
    model.graph.output.extend(outputs)
    return model


def inferred_types(graph: Graph, known: Mapping[Node, DType]) -> dict[str, TypeProto]:
    """The shapes follow from the inputs alone, since exporters leave stale ones on the rest.

    `known` has the type of some nodes' outputs, from which inference can go on.
    """
    whole = graph.model.graph
    large = [x for x in whole.initializer if x.ByteSize() > 16 * _MOST_SIZES or x.external_data]
    declared = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large]
    model, names = (
        _model(graph, graph.nodes, [*graph.inputs, *declared], []),
        {x.name for x in large},
    )
    model.graph.initializer.extend(each for each in whole.initializer if each.name not in names)
    numbers = {x.name: x.type.tensor_type.elem_type for x in (*whole.value_info, *whole.output)}
    for node, dtype in known.items():
        numbers |= dict.fromkeys(node.outputs, helper.np_dtype_to_tensor_dtype(dtype))
    for name, number in numbers.items():
        if number and name in graph.producers:
            model.graph.value_info.append(helper.make_tensor_value_info(name, number, None))
    try:
        found = infer_shapes(model, data_prop=True).graph
    except InferenceError:  # ONNX Runtime infers for itself, and says what is wrong.
        found = model.graph
    types = {x.name: helper.make_tensor_type_proto(x.data_type, x.dims) for x in whole.initializer}
    return types | {each.name: each.type for each in (*found.input, *found.value_info)}


def constants(graph: Graph, names: Iterable[str]) -> dict[str, Array]:
    """What is not stored as it stands is computed, or read from its file, by ONNX Runtime."""
    tensors = {name: stored(graph, name) for name in names}
    replaceable = graph.initializers if graph.options else {}
    inside = {
        name: each
        for name, each in tensors.items()
        if each
        and not each.external_data
        and (name not in replaceable or each.data_type in INTEGERS)
    }
    try:
        values = {name: numpy_helper.to_array(each) for name, each in inside.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise FileError(f"{graph.title} has a damaged tensor in {[*inside]}: {error}") from None
    if computed := [name for name in tensors if name not in values]:
        options = copy_of_options(graph)
        options.intra_op_num_threads, options.log_severity_level = 1, _FATAL
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        try:
            results = session_of(graph, [], [], computed, options).run(None, {})
        except RUNTIME_ERRORS as error:
            raise FileError(f"{graph.title}'s {computed[0]!r} cannot be read: {error}") from None
        values.update(zip(computed, results, strict=True))
    return values


def stored(graph: Graph, name: str) -> TensorProto | None:
    """The tensor that a value is, if no node computes it."""
    if (node := graph.producers.get(name)) and node.operator == "Constant":
        return node.attributes.get("value")
    return graph.initializers.get(name)
