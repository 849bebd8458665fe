"""The functions that run TensorFlow cells over sequences, and their gradients.

Besides TensorFlow's arguments each takes `variables`, a dict of arrays by their checkpoint names.
An empty one is filled by the cells' initialisers, with random numbers from `seed`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy.typing as npt

from recurra.arrays import switch
from recurra.contracts import Spec
from recurra.errors import ArgumentError, DTypeError
from recurra.ops.operators import Either, Operator, Pending
from recurra.ops.tensorflow.protocol import RNNCell, require_cell
from recurra.ops.tensorflow.runs import Gradients, Run
from recurra.ops.tensorflow.scopes import check_name
from recurra.ops.tensorflow.variables import FloatType, Seed
from recurra.pullback import parse_wrt
from recurra.runner import Results
from recurra.sequences import BATCH_MAJOR, TIME_MAJOR

Lengths: TypeAlias = npt.ArrayLike | Spec | None
Variables: TypeAlias = Mapping[str, Any] | None


@Operator
def dynamic_rnn(
    cell: RNNCell,
    inputs: Any,
    sequence_length: Lengths = None,
    initial_state: Any = None,
    dtype: FloatType = None,
    parallel_iterations: None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: str | None = None,
    *,
    variables: Variables = None,
    seed: Seed = None,
) -> Pending[Results]:
    """`(outputs, final state)` of a cell over `[batch, steps, width]` inputs.

    Past a sequence's length its outputs are zero and its state is kept. Lengths are limited to
    between zero and the steps. With no `initial_state` it is zeros, and `dtype` is required.
    """
    _refuse_loop_options(parallel_iterations, swap_memory)
    return functional_rnn.read(
        cell,
        inputs,
        sequence_length,
        initial_state,
        dtype,
        time_major,
        scope,
        variables=variables,
        seed=seed,
    )


@Operator
def functional_rnn(
    cell: RNNCell,
    inputs: Any,
    sequence_length: Lengths = None,
    initial_state: Any = None,
    dtype: FloatType = None,
    time_major: bool = False,
    scope: str | None = None,
    use_tpu: bool = False,
    reverse: bool = False,
    *,
    variables: Variables = None,
    seed: Seed = None,
) -> Pending[Results]:
    """The same as `dynamic_rnn`. With `reverse`, each sequence is run from its own end."""
    _refuse("use_tpu", use_tpu)
    return Run(
        (require_cell("cell", cell),),
        check_name("scope", scope),
        inputs,
        (initial_state,),
        _axes(time_major),
        sequence_length=sequence_length,
        dtype=dtype,
        reverse=switch("reverse", reverse),
        variables=variables,
        seed=seed,
    )


@Operator
def bidirectional_dynamic_rnn(
    cell_fw: RNNCell,
    cell_bw: RNNCell,
    inputs: Any,
    sequence_length: Lengths = None,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: FloatType = None,
    parallel_iterations: None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: str | None = None,
    *,
    variables: Variables = None,
    seed: Seed = None,
) -> Pending[Results]:
    """`((output_fw, output_bw), (state_fw, state_bw))`, each half as from `dynamic_rnn`.

    If both cells are one object, both directions use its variables, which lie under "fw".
    """
    _refuse_loop_options(parallel_iterations, swap_memory)
    return Run(
        (require_cell("cell_fw", cell_fw), require_cell("cell_bw", cell_bw)),
        check_name("scope", scope),
        inputs,
        (initial_state_fw, initial_state_bw),
        _axes(time_major),
        sequence_length=sequence_length,
        dtype=dtype,
        variables=variables,
        seed=seed,
    )


@Operator
def bidirectional_functional_rnn(
    cell_fw: RNNCell,
    cell_bw: RNNCell,
    inputs: Any,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: FloatType = None,
    sequence_length: Lengths = None,
    time_major: bool = False,
    use_tpu: bool = False,
    fast_reverse: bool = False,
    scope: str | None = None,
    *,
    variables: Variables = None,
    seed: Seed = None,
) -> Pending[Results]:
    """The same as `bidirectional_dynamic_rnn`, with the arguments in another order.

    `fast_reverse` asks for sequences to be walked backwards where they lie, not flipped first. They
    always are, each from its own end, so both values give the same.
    """
    _refuse("use_tpu", use_tpu)
    switch("fast_reverse", fast_reverse)
    return bidirectional_dynamic_rnn.read(
        cell_fw,
        cell_bw,
        inputs,
        sequence_length,
        initial_state_fw,
        initial_state_bw,
        dtype,
        time_major=time_major,
        scope=scope,
        variables=variables,
        seed=seed,
    )


_FUNCTIONS = (dynamic_rnn, functional_rnn, bidirectional_dynamic_rnn, bidirectional_functional_rnn)


@Operator
def vjp(
    function: Operator[..., Results],
    /,
    *args: Any,
    wrt: str | Iterable[str] | None = None,
    **kwargs: Any,
) -> Pending[tuple[Results, Any]]:
    """The results of `function(*args, **kwargs)`, and their `pullback(d_outputs, d_final)`.

    None may stand for any part of either. That gives `Gradients`, of which `wrt` names the fields
    to compute; by default, all. `vjp.infer` returns those in the place of the pullback.
    """
    if function not in _FUNCTIONS:
        names = ", ".join(each.__name__ for each in _FUNCTIONS)
        raise DTypeError(f"function is {function!r}, expected one of {names}.")
    fields, run = parse_wrt(wrt, Gradients._fields), function.read(*args, **kwargs)
    assert isinstance(run, Run)
    return Either(infer=lambda: run.infer_vjp(fields), run=lambda: run.vjp(fields))


def _axes(time_major: bool) -> tuple[str, ...]:
    return TIME_MAJOR if switch("time_major", time_major) else BATCH_MAJOR


def _refuse(name: str, value: bool) -> None:
    if switch(name, value):
        raise ArgumentError(f"{name} is true, but it means nothing here. Leave it out.")


def _refuse_loop_options(parallel_iterations: object, swap_memory: bool) -> None:
    _refuse("swap_memory", swap_memory)
    if parallel_iterations is not None:
        raise ArgumentError(
            f"parallel_iterations is {parallel_iterations!r}, but it means nothing here. Leave it "
            "out; recurra.set_num_threads bounds the threads."
        )
