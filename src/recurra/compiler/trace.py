"""Run a cell once on stand-ins, and record what it does."""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optree

from recurra import arrays
from recurra.arrays import Array, DType
from recurra.compiler import graph
from recurra.compiler.graph import Node, Step
from recurra.compiler.values import Row, Value, Weight
from recurra.compiler.views import View
from recurra.errors import ArgumentError, DTypeError, ShapeError, TraceError, blame
from recurra.hosting import Host, host_of, is_jax, is_weak
from recurra.limits import MOST_OPERATIONS, MOST_WIDTH, require_width
from recurra.nests import Layout, describe, flatten, leaf_name

Cell = Callable[..., Any]


class Signature(NamedTuple):
    """All that a cell can see of its arguments, besides the parameters."""

    inputs: Layout
    state: Layout
    static: Layout


class Traced(NamedTuple):
    """A step, the work on parameters that fills each of its weight slots, and its outputs' nest.

    The step's inputs are the leaves of `inputs`, then those of `static`.
    """

    step: Step
    sources: tuple[Node, ...]
    outputs: optree.PyTreeSpec


class Trace:
    """Gathers the run-time operands of one or more cells: parameters, then captured values."""

    def __init__(self, dtype: DType, host: Host | None = None) -> None:
        self.dtype, self._host = dtype, host
        self.operands: list[Array] = []
        self._captured: dict[int, tuple[Array, Weight]] = {}
        self._slots: dict[Node, int] = {}
        self._operations = 0

    def parameter(self, array: Array) -> Weight:
        """Add an operand, to be cast later. One stored by columns is kept as a transposed view."""
        turned = arrays.is_transposed(array)
        stored = array.T if turned else array
        weight = Weight(
            self, graph.leaf("parameter", len(self.operands), tuple(map(int, stored.shape)))
        )
        self.operands.append(stored)
        return weight.T if turned else weight

    def cell(self, cell: Cell, params: Any, signature: Signature) -> Traced:
        """Trace one step. `params` holds weights made by `parameter`."""
        self._slots, self._operations = {}, 0
        inputs = self._rows("input", signature.inputs, 0)
        state = self._rows("state", signature.state, 0)
        static = self._rows("input", signature.static, len(signature.inputs.widths))
        result = _call(cell, params, inputs, state, *([] if static is None else [static]))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TraceError(
                f"{_name(cell)} returned {result!r}, expected a pair (output, state). "
                "If the state is also the output, return it twice."
            )
        outputs, output_tree = flatten("the cell's output", result[0])
        states = self._next_states(cell, result[1], signature.state)
        step = Step(tuple(map(self.row, outputs)), states)
        return Traced(step, self.sources, output_tree)

    @property
    def sources(self) -> tuple[Node, ...]:
        """What fills each weight slot of the latest cell."""
        return tuple(self._slots)

    def _rows(self, kind: str, layout: Layout, first: int) -> Any:
        for width in layout.widths:
            if width > MOST_WIDTH:
                require_width(f"the cell's {kind}", width)
        nodes = (graph.leaf(kind, i, (width,)) for i, width in enumerate(layout.widths, first))
        return layout.tree.unflatten(Row(self, node) for node in nodes)

    def _next_states(self, cell: Cell, returned: Any, layout: Layout) -> tuple[Node, ...]:
        if type(returned) is tuple and layout.tree.type is list:
            returned = list(returned)
        values, tree = flatten("the cell's new state", returned)
        if tree != layout.tree:
            raise TraceError(
                f"{_name(cell)} returned a state shaped {describe(tree)} but was given one shaped "
                f"{describe(layout.tree)}. Return (output, state) with the state's nest unchanged."
            )
        states = []
        for i, (value, width) in enumerate(zip(values, layout.widths, strict=True)):
            node = self.row(value)
            if node.width != width and np.ndim(value) != 0:
                raise ShapeError(
                    f"{leaf_name('state', tree, i)} has width {width}, "
                    f"but {_name(cell)} returns width {node.width} for it."
                )
            states.append(graph.broadcast(node, (width,)))
        return tuple(states)

    def result(self, node: Node) -> Row:
        """Of one more operation on rows. Counting here stops a runaway loop at once."""
        self._operations += 1
        if self._operations > MOST_OPERATIONS or node.shape[0] > MOST_WIDTH:
            raise _too_large(node)
        return Row(self, node)

    def row(self, value: Any) -> Node:
        """Anything that can stand beside a row, as a node of the step."""
        if type(value) is Row and value.trace is self:
            return value.node
        weight = self.weight(value)
        if weight.source.kind == "constant" and weight.ndim == 0:
            return graph.constant(weight.source.value, (1,))
        if math.prod(weight.shape[:-1]) != 1:
            raise ShapeError(
                blame(
                    f"uses an array of shape {weight.shape} as a row. Multiply by a matrix with @; "
                    "pass what differs between sequences as an input or as static."
                )
            )
        shape, strides, offset, _ = weight.view
        flat = View((1, *(shape[-1:] or (1,))), (1, *(strides[-1:] or (1,))), offset)
        return graph.vector(self.kernel_view(Weight(self, weight.source, flat)))

    def weight(self, value: Any) -> Weight:
        """A parameter, a number or a captured array, as a weight."""
        if isinstance(value, Value):
            if value.trace is not self or not isinstance(value, Weight):
                raise TraceError(
                    blame("uses a value from an earlier trace. Carry values in the state instead.")
                )
            return value
        # Any other number may change between calls, and must not cause a compilation when it does.
        if isinstance(value, int) and -1 <= value <= 2:
            return Weight(self, graph.constant(value, ()))
        if isinstance(value, int | float | np.integer | np.floating | np.bool_):
            return self.parameter(np.array(value, np.float64))
        # The cell may change an array between two uses, so each use takes it as it is then.
        array = self._check_captured(value)
        if type(array) is not np.ndarray:
            return self.parameter(arrays.copy_of(array))
        earlier = self._captured.get(id(value))
        if earlier is None or not np.array_equal(earlier[0], array):
            copy = array.copy(order="A")
            self._captured[id(value)] = (copy, self.parameter(copy))
        return self._captured[id(value)][1]

    def _check_captured(self, value: Any) -> Any:
        is_numpy = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if not is_numpy and (self._host is None or host_of(value) != self._host):
            kinds = f"a NumPy array of numbers{f', or {self._host}' * bool(self._host)}"
            plural = "JAX arrays" if is_jax(value) else "tensors"
            cure = f" Pass the inputs as {plural} too." * bool(host_of(value))
            raise TraceError(
                blame(
                    f"uses a {type(value).__name__} where a cell needs a traced value, a number or "
                    f"{kinds}.{cure}"
                )
            )
        array, own = arrays.any_array("a captured array", value)
        if own.kind == "f" and own.itemsize != self.dtype.itemsize and not is_weak(array):
            own_name = self.dtype.name
            cure = (
                host.spell_cast(own_name)
                if (host := host_of(array))
                else f".astype(numpy.{own_name})"
            )
            raise DTypeError(
                blame(f"uses a {own} array in a {self.dtype} cell. Convert it with {cure}.")
            )
        return array

    def kernel_view(self, matrix: Weight) -> View:
        """A matrix as kernels take it: in a slot, and with a stride of one along some axis."""
        if 1 not in matrix.view.strides:
            matrix = Weight(self, matrix.node)
        slot = self._slots.setdefault(matrix.source, len(self._slots))
        return View(matrix.view.shape, matrix.view.strides, matrix.view.offset, slot)


def _too_large(node: Node) -> ArgumentError:
    if node.width > MOST_WIDTH:
        return ShapeError(blame(f"makes a row of width {node.width:,}, over {MOST_WIDTH:,}."))
    return ArgumentError(
        blame(
            f"takes the cell over {MOST_OPERATIONS:,} operations, too many to compile. A loop is "
            "unrolled, so work on whole rows, and leave the loop over steps to scan."
        )
    )


def _call(cell: Cell, *arguments: Any) -> Any:
    try:
        return cell(*arguments)
    except TypeError as error:
        if refusal := _refusal_of_jax(error):
            raise refusal from error
        # With no frame of the cell in the traceback, it was the call itself that failed.
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise TraceError(
            f"{_name(cell)} cannot be called with {len(arguments)} arguments: {error}. A cell "
            "takes (params, input, state), and a fourth exactly when static= is given."
        ) from None


def _refusal_of_jax(error: TypeError) -> TraceError | None:
    """JAX asks no stand-in for its consent, so its own complaint about one has to be recognised."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [each for each in frames if not each[0].f_globals.get("__name__", "").startswith("jax.")]
    # It may have hidden its frames.
    is_from_jax = own != frames or "JAX" in str(error)
    if isinstance(error, TraceError) or not is_from_jax or Value.__module__ not in str(error):
        return None
    frame, line = own[-1]
    return TraceError(
        f"{os.path.basename(frame.f_code.co_filename)}:{line} calls JAX on a traced value. Use the "
        "functions of the cell language, such as recurra.tanh, or call JAX before the scan."
    )


def _name(cell: Cell) -> str:
    """The cell and where it is defined, for errors found after it has returned."""
    function = getattr(cell, "func", cell)
    code = getattr(function, "__code__", None)
    place = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    return f"the cell {getattr(function, '__name__', type(function).__name__)}{place}"
