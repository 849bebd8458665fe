"""The one entry point: run, differentiate or explain a cell over a batch of sequences."""

import inspect
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import partial
from typing import Any, Unpack

import numpy as np

from recurra.arguments import Arguments, Options
from recurra.arrays import Array, DType, any_array, is_transposed, plain_array
from recurra.compiler.trace import Cell, Signature, Trace
from recurra.errors import ArgumentError, DTypeError
from recurra.hosting import Host, host_of, uncompiled
from recurra.nests import Nest
from recurra.network import Model, Operand, Setting, network_of, stacked
from recurra.pullback import Pullback, parse_wrt
from recurra.runner import Results, Runner
from recurra.sequences import RowPlan

_SETTINGS = (int, str, Enum, slice, partial, np.integer, np.bool_, np.dtype, np.ufunc)


@uncompiled
def scan(
    cell: Cell, params: Any, inputs: Any, state: Any, **options: Unpack[Options]
) -> tuple[Any, Any]:
    """Run `cell(params, input, state) -> (output, state)` along each sequence.

    `inputs` is `[steps, batch, width]` or a `Ragged`, and `state` is `[batch, width]` or `[width]`.
    Each argument may be a nest of tuples and dicts. Returns the outputs, laid out like the inputs,
    and the final state. If any floats are PyTorch tensors or JAX arrays, so are they, and that
    framework differentiates them.

    Keywords:
        lengths: the steps of each sequence. Past them outputs are zero and the state is kept.
        mask: false at the steps to skip, with the same effect.
        resets: true at each episode's first step. Between it and the step before, the state
            becomes `reset_state`, which defaults to zeros.
        static: per-sequence values, passed as the cell's fourth argument.
        steps: how many steps to run when `inputs` is None. With offsets that JAX traces, the most
            that a sequence may have.
        reverse: start at each sequence's own end. Outputs stay in input order.
        batch_first: inputs, outputs, `mask` and `resets` are `[batch, steps, ...]`.
        checkpoint: the gradient runs forward a second time, and a scan saves values only for the
            square root of its steps. It is for `vjp`, tensors and JAX arrays.
    """
    return run(*_prepare(cell, params, inputs, state, options))


@uncompiled
def vjp(
    cell: Cell,
    params: Any,
    inputs: Any,
    state: Any,
    *,
    wrt: str | Iterable[str] | None = None,
    **options: Unpack[Options],
) -> tuple[tuple[Any, Any], Pullback]:
    """As `scan`, and also return a function from the results' cotangents to `Gradients`.

    `wrt` names the fields of `Gradients` to compute, such as "params"; by default, all.
    """
    return differentiate(*_prepare(cell, params, inputs, state, options), parse_wrt(wrt))


def explain(
    cell: Cell,
    params: Any,
    inputs: Any,
    state: Any,
    *,
    wrt: str | Iterable[str] | None = None,
    **options: Unpack[Options],
) -> str:
    """Say how `scan` would run this call, or with `wrt`, how `vjp` would. Nothing is compiled."""
    runner, _, arguments = _prepare(cell, params, inputs, state, options)
    return describe(runner, arguments, wrt)


def _prepare(
    cell: Cell, params: Any, inputs: Any, state: Any, options: Options
) -> tuple[Runner, list[Array], Arguments]:
    nest = Nest.of("params", params)
    arguments = Arguments(inputs, state, options, nest)
    host = arguments.setting.host
    model = trace_model(cell, nest, arguments.signature, arguments.dtype, host)
    return Runner(model, arguments.setting), model.weights(arguments.dtype, host), arguments


def trace_model(
    cell: Cell, params: Nest, signature: Signature, dtype: DType, host: Host | None = None
) -> Model:
    """Arrays and floats among the params are traced. Settings reach the cell as they are."""
    require_cell(cell)
    trace, leaves, places = Trace(dtype, host), [], []
    for index, leaf in enumerate(params.leaves):
        place = None
        if not isinstance(leaf, _SETTINGS) and not inspect.isroutine(leaf):
            array, own = _parameter(params, index, host)
            if own.kind == "f":
                place = Operand(len(trace.operands), is_transposed(array))
            leaf = trace.parameter(array)
        leaves.append(leaf)
        places.append(place)
    traced = trace.cell(cell, params.tree.unflatten(leaves), signature)
    network = network_of((stacked([[traced]]),), signature)
    return Model(network, trace.operands, Nest(params.name, places, params.tree), traced.outputs)


def require_cell(cell: object) -> None:
    if not callable(cell):
        raise DTypeError(f"cell is of type {type(cell).__name__}, expected a function.")


def _parameter(params: Nest, index: int, host: Host | None) -> tuple[Any, DType]:
    """Arrays inside any other object would pass for constants, and never be trained."""
    leaf = params.leaves[index]
    leaf = np.array(leaf) if isinstance(leaf, float) else leaf
    kind = type(leaf)
    if kind is np.ndarray and leaf.dtype.kind == "f":
        return leaf, leaf.dtype
    if host and (own := host_of(leaf)):  # Spelling a name takes microseconds.
        return leaf, own.dtype(leaf, partial(params.name_of, index))
    if not hasattr(kind, "__array__"):
        raise DTypeError(
            f"{params.name_of(index)} is of type {kind.__name__}, whose contents would get no "
            "gradient. Keep arrays in plain dicts, tuples, named tuples or lists. With "
            "PyTorch or JAX, the cell may also capture them."
        )
    name = params.name_of(index)
    return any_array(name, leaf if host else plain_array(name, leaf))


def _refuse_idle_checkpoint(setting: Setting) -> None:
    if setting.checkpoint and not setting.host:
        raise ArgumentError(
            "checkpoint is True, but this call takes no gradient. Use vjp, or give explain a wrt."
        )


def run(runner: Runner, weights: Sequence[Array], arguments: Arguments) -> Results:
    _refuse_idle_checkpoint(arguments.setting)
    results = runner.run(arguments.plan.request, arguments.given, weights, arguments.ragged)
    assert results is not None
    return results


def differentiate(
    runner: Runner, weights: Sequence[Array], arguments: Arguments, wrt: frozenset[str]
) -> tuple[Results, Pullback]:
    call = (arguments.plan.request, arguments.given, weights, arguments.ragged)
    results = runner.vjp(*call, wrt=wrt, floats=arguments.floats)
    assert results is not None
    return results


def describe(runner: Runner, arguments: Arguments, wrt: str | Iterable[str] | None) -> str:
    setting = arguments.setting
    plan, heading = arguments.plan, ""
    if setting.host:
        heading, extent = setting.host.foresee(setting, plan.request, arguments.given)
    else:
        extent = RowPlan.of(setting.axes, plan.request).extent
    if wrt is None:
        _refuse_idle_checkpoint(setting)
        executable = runner.model.network.executable(setting.backend, setting.dtype)
        return heading + executable.explain(extent)
    derivative = runner.derivative(arguments.given, parse_wrt(wrt), arguments.floats)
    return heading + derivative.gradient.explain(extent)
