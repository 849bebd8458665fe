"""A built-in layer as a standard ONNX model: one node for each of its layers."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, checker, helper, numpy_helper

from recurra import onnx_attributes
from recurra.arrays import Array
from recurra.conversion import LayerData
from recurra.errors import ArgumentError, ConversionError
from recurra.naming import Place

_OPSET = 17
_BEFORE_THE_START = np.iinfo(np.int64).min


def serialised(layer: LayerData, state: bool, lengths: bool) -> bytes:
    """The inputs are x, h0, c0 and lengths, and the outputs y, hn and cn, shaped as the layer's."""
    options, operator = layer.options, layer.cell.upper()
    _refuse_what_onnx_lacks(options, lengths)
    if sum(each.nbytes for each in layer.params.values()) > 0.99 * checker.MAXIMUM_PROTOBUF:
        raise ConversionError("an ONNX file holds under 2 GiB. Save this layer as .safetensors.")
    weights = layer.converted("onnx")
    attributes = weights.attributes | _attributes(operator, options)
    graph, depth, hidden = _Graph(), options["num_layers"], options["hidden_size"]
    sides, parts = 1 + options["bidirectional"], "hc"[: 1 + (operator == "LSTM")]
    # ONNX Runtime lacks layout=1.
    x = graph.add("Transpose", "x", perm=[1, 0, 2]) if options["batch_first"] else "x"
    finals = []
    for index in range(depth):
        keys = (Place(name, index).spelled(depth > 1) for name in "WRBP")
        *given, peepholes = (graph.constant(weights[x], x) if x in weights else "" for x in keys)
        rows = [index * sides], [(index + 1) * sides], [0]
        starts = [graph.add("Slice", f"{part}0", *rows) if state else "" for part in parts]
        inputs = [x, *given, "lengths" * lengths, *starts, *[peepholes] * (operator == "LSTM")]
        y, *final = (f"{name}_l{index}" for name in ("Y", *(f"Y_{part}" for part in parts)))
        name = f"{layer.cell}_l{index}"
        graph.nodes.append(helper.make_node(operator, inputs, [y, *final], name, **attributes))
        x = graph.add("Transpose", y, perm=[0, 2, 1, 3])
        x = graph.add("Reshape", x, [0, 0, sides * hidden])
        finals.append(final)
    x = (
        graph.add("Slice", x, [-1], [_BEFORE_THE_START], [0], [-1])
        if options["go_backwards"]
        else x
    )
    results = {"y": graph.add("Transpose", x, perm=[1, 0, 2]) if options["batch_first"] else x}
    for part, layers in zip(parts, zip(*finals, strict=True), strict=True):
        end = graph.add("Concat", *layers, axis=0)
        if state and lengths:  # ONNX Runtime ends an empty sequence in zeros.
            taken = graph.add("Cast", graph.add("Unsqueeze", "lengths", [1]), to=TensorProto.BOOL)
            end = graph.add("Where", taken, end, f"{part}0")
        results[f"{part}n"] = end
    graph.nodes += (helper.make_node("Identity", [x], [name]) for name, x in results.items())
    declared = _declared(options, parts, state, lengths)
    whole = helper.make_graph(graph.nodes, layer.cell, *declared, graph.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model_gen_version(whole, opset_imports=opsets, producer_name="recurra")
    return model.SerializeToString()  # type: ignore[no-any-return]


def _refuse_what_onnx_lacks(options: dict[str, Any], lengths: bool) -> None:
    if options.get("cell_clip") is not None:
        raise ConversionError("ONNX's LSTM has no cell_clip, which this one needs.")
    if options["gate_clip"] == 0:
        raise ConversionError("gate_clip is 0, and ONNX's clip must be above that.")
    if lengths and options["masked_outputs"] == "repeat":
        raise ArgumentError(
            "lengths was asked for, but ONNX writes zeros past a length, and this layer repeats "
            "its last output. To load or construct one that does not, pass masked_outputs='zero'."
        )


def _attributes(operator: str, options: dict[str, Any]) -> dict[str, Any]:
    sides, backwards = 1 + options["bidirectional"], options["reverse"] or options["go_backwards"]
    return {
        "hidden_size": options["hidden_size"],
        "direction": "bidirectional" if sides == 2 else "reverse" if backwards else "forward",
        "clip": options["gate_clip"] and float(options["gate_clip"]),
        **onnx_attributes.activation_attributes(operator, options, sides),
    }


def _declared(
    options: dict[str, Any], parts: str, state: bool, lengths: bool
) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
    number = helper.np_dtype_to_tensor_dtype(np.dtype(options["dtype"]))
    sides, hidden = 1 + options["bidirectional"], options["hidden_size"]
    axes = ("batch", "steps") if options["batch_first"] else ("steps", "batch")
    states = (options["num_layers"] * sides, "batch", hidden)
    declare = helper.make_tensor_value_info
    inputs = [declare("x", number, (*axes, options["input_size"]))]
    inputs += [declare(f"{part}0", number, states) for part in parts if state]
    inputs += [declare("lengths", TensorProto.INT32, ["batch"])] * lengths
    outputs = [declare("y", number, (*axes, sides * hidden))]
    return inputs, outputs + [declare(f"{part}n", number, states) for part in parts]


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, array: Array, name: str) -> str:
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def add(self, operator: str, *inputs: str | list[int], **attributes: Any) -> str:
        """The name of its output. A list stands for a constant."""
        name = f"{operator}_{len(self.nodes)}"
        names = [
            x if isinstance(x, str) else self.constant(np.array(x, np.int64), f"{name}_{index}")
            for index, x in enumerate(inputs)
        ]
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        return name
