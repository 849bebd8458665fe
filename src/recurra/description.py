"""A network as JSON, for graphs that outlive the process, such as PyTorch's exported programs.

Reading checks all that kernels assume, since the text may come from a file. PyTorch's host
adds the key "triton", as "full" or "bfloat16", to a call that takes those kernels.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

from recurra import limits
from recurra.arrays import Shape, float_dtype, switch
from recurra.backends.interface import Backend
from recurra.compiler import graph
from recurra.compiler.graph import Node, Step
from recurra.compiler.primitives import ELEMENTWISE
from recurra.compiler.trace import Signature, Traced
from recurra.compiler.views import View
from recurra.errors import ArgumentError
from recurra.nests import flat_layout
from recurra.network import Network, Placed, Setting, StatePlace, network_of
from recurra.sequences import BATCH_MAJOR, FRAME, RAGGED, TIME_MAJOR

FORMAT = 1
_AXES = {axes: axes for axes in (TIME_MAJOR, BATCH_MAJOR, FRAME, RAGGED)}
_OPERATIONS = {*ELEMENTWISE, "product", "concatenate", "sum", "max"}


def write(network: Network, setting: Setting) -> str:
    """Work on parameters is left out: the network that is read takes its weights as they come."""
    weights = {node: number for number, node in enumerate(network.sources.values())}

    def cell(placed: Placed) -> dict[str, Any]:
        step = placed.cell.step
        numbers = {node: number for number, node in enumerate(graph.topological(step.roots))}
        return {
            "nodes": [
                [x.kind, [numbers[y] for y in x.operands], x.width, x.index, x.value, x.views]
                for x in numbers
            ],
            "outputs": [numbers[node] for node in step.outputs],
            "states": [numbers[node] for node in step.states],
            "weights": [weights[node] for node in placed.cell.sources],
            "places": placed.states,
            "reverse": placed.reverse,
        }

    whole = {
        "format": FORMAT,
        "dtype": setting.dtype.name,
        "axes": setting.axes,
        "layers": setting.layers,
        "checkpoint": setting.checkpoint,
        "widths": [layout.widths for layout in network.signature],
        "weights": [node.shape for node in weights],
        "stacks": [[list(map(cell, layer)) for layer in stack] for stack in network.stacks],
    }
    return json.dumps(whole, separators=(",", ":"))


def read(text: str, backend: Backend) -> tuple[Network, Setting]:
    try:
        whole = json.loads(text)
        if (version := whole["format"]) == FORMAT:
            return _network(whole, backend)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ArgumentError(f"the description of a network is damaged: {error!r}") from None
    raise ArgumentError(f"a network is described in format {version!r}. Upgrade Recurra to run it.")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} does not fit")


def _sizes(values: list[Any]) -> Shape:
    _require(all(type(each) is int and each >= 0 for each in values), f"the list {values}")
    return tuple(values)


def _network(whole: dict[str, Any], backend: Backend) -> tuple[Network, Setting]:
    signature = Signature(*(flat_layout(_sizes(widths)) for widths in whole["widths"]))
    for _, widths in signature:
        _require(len(widths) <= limits.MOST_LEAVES, f"a nest of {len(widths):,} leaves")
        limits.require_width("an argument", max(widths, default=0))
    weights = [graph.leaf("parameter", i, _sizes(x)) for i, x in enumerate(whole["weights"])]
    stacks = tuple(tuple(_stack(each, signature, weights)) for each in whole["stacks"])
    layers = None if whole["layers"] is None else _sizes([whole["layers"]])[0]
    # Each number of the state belongs to exactly one cell.
    cells = [each for stack in stacks for layer in stack for each in layer]
    ends: dict[tuple[int, int], int] = {}
    for (leaf, layer, column), width in sorted(
        (place, node.width)
        for placed in cells
        for place, node in zip(placed.states, placed.cell.step.states, strict=True)
    ):
        _require(column == ends.get((leaf, layer), 0) and layer < (layers or 1), "a state")
        ends[leaf, layer] = column + width
    widths = signature.state.widths
    filled = all(end == widths[leaf] for (leaf, _), end in ends.items())
    _require(layers != 0 and filled and len(ends) == len(widths) * (layers or 1), "the state")
    network = network_of(stacks, signature)
    _require(list(network.sources.values()) == weights, "the order of the weights")
    dtype = float_dtype("dtype", whole["dtype"])
    axes, checkpoint = (
        _AXES[tuple(whole["axes"])],
        switch("checkpoint", whole.get("checkpoint", False)),
    )
    return network, Setting(backend, dtype, axes, layers, casts=False, checkpoint=checkpoint)


def _stack(layers: list[Any], signature: Signature, weights: list[Node]) -> Iterator[Any]:
    limits.require_layers(len(layers))
    below = signature.inputs.widths
    for layer in layers:
        cells = [_cell(each, (*below, *signature.static.widths), weights) for each in layer]
        (widths,) = {tuple(node.width for node in each.cell.step.outputs) for each in cells}
        below = tuple(width * len(cells) for width in widths)
        yield tuple(cells)


def _cell(cell: dict[str, Any], inputs: Shape, weights: list[Node]) -> Placed:
    sources = tuple(weights[number] for number in cell["weights"])
    leaves = {"input": inputs, "state": tuple(cell["nodes"][i][2] for i in cell["states"])}
    operations = sum(kind in _OPERATIONS for kind, *_ in cell["nodes"])
    _require(operations <= limits.MOST_OPERATIONS, f"a cell of {operations:,} operations")
    nodes: list[Node] = []
    for kind, numbers, width, index, value, views in cell["nodes"]:
        operands, (width, index) = tuple(nodes[i] for i in numbers), _sizes([width, index])
        limits.require_width(f"node {len(nodes)}", width)
        views = tuple(_view(*view, sources=sources) for view in views)
        widths = [each.width for each in operands]
        fits = _fits(kind, widths, width, index, [view.shape for view in views], leaves)
        _require(fits, f"node {len(nodes)}")
        nodes.append(graph.make(kind, operands, (width,), index, float(value), views))
    step = Step(*(tuple(nodes[i] for i in cell[name]) for name in ("outputs", "states")))
    places = tuple(StatePlace(*_sizes(place)) for place in cell["places"])
    outputs = flat_layout([node.width for node in step.outputs]).tree
    return Placed(Traced(step, sources, outputs), places, bool(cell["reverse"]))


def _view(shape: Any, strides: Any, offset: Any, slot: Any, *, sources: tuple[Node, ...]) -> View:
    (rows, columns), (down, across), (offset, slot) = _sizes(shape), strides, _sizes([offset, slot])
    corners = [offset + i * down + j * across for i in (0, rows - 1) for j in (0, columns - 1)]
    inside = max(_sizes(corners)) < math.prod(sources[slot].shape)
    _require(inside and 1 in strides, "a view of a weight")
    return View((rows, columns), (down, across), offset, slot)


def _fits(
    kind: str,
    widths: list[int],
    width: int,
    index: int,
    views: list[Shape],
    leaves: dict[str, Shape],
) -> bool:
    match kind, widths, views:
        case "input" | "state", [], []:
            return leaves[kind][index] == width
        case "constant", [], []:
            return True
        case "vector", [], [shape]:
            return shape == (1, width)
        case "product", [depth], [shape]:
            return shape == (depth, width)
        case "slice", [whole], []:
            return index + width <= whole
        case "concatenate", _, []:
            return sum(widths) == width
        case "broadcast", [1], []:
            return True
        case "sum" | "max", [whole], []:
            return width == 1 and whole > 0
    return kind in ELEMENTWISE and not views and widths == [width] * ELEMENTWISE[kind].arity
