"""Any cell that is written as a PyTorch module, as a layer."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from recurra.arguments import Options
from recurra.errors import ArgumentError, DTypeError
from recurra.hosting import uncompiled
from recurra.torch import cell_arguments, noise
from recurra.torch.translation import runs


class Recurrent(nn.Module):
    """Runs `cell` along each sequence, in fused kernels.

    `cell(x, state)` takes `[batch, ...]` tensors and returns the new state, whose first tensor is
    then the output, or else `(output, state)`. With `static=`, that is its third argument.
    """

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise DTypeError(
                f"cell is of type {type(cell).__name__}, expected a torch.nn.Module. For a plain "
                "function use recurra.scan."
            )
        self.cell = cell

    def forward(self, x: Any, state: Any = None, **options: Unpack[Options]) -> tuple[Any, Any]:
        """`(outputs, final state)`. The keywords are those of `recurra.scan`.

        `x` is `[steps, batch, width]`, a nest of such, a PackedSequence or a `Ragged`. The state
        may be left out for torch.nn's own cells.
        """
        state = self._zero_state() if state is None else state
        if torch.compiler.is_dynamo_compiling():
            from recurra.torch import compiling

            return compiling.run_cell(run, self.cell, x, state, options)  # type: ignore[no-any-return]
        return run(self.cell, x, state, options)

    def _zero_state(self) -> Any:
        if not isinstance(self.cell, nn.RNNCellBase):
            raise ArgumentError(
                f"state is None, but only {type(self.cell).__name__} knows its widths. Pass the "
                "initial state, such as torch.zeros(width)."
            )
        zeros = next(self.cell.parameters()).new_zeros(self.cell.hidden_size)
        return (zeros, zeros) if isinstance(self.cell, nn.LSTMCell) else zeros


@uncompiled
def run(cell: nn.Module, x: Any, state: Any, options: Options) -> tuple[Any, Any]:
    form, given = cell_arguments.read(x, state, options)
    call, setting, library, request, inputs, static, state_tree, ragged = form
    found = runs.find(cell, call, request.steps, request.batch)
    network, _, draws, per_sequence, shapes = found.translation
    operands = found.operands()
    given[inputs + static : inputs + static] = [
        operands[index].reshape(len(operands[index]), -1) for index in per_sequence
    ]
    if draws:
        given[inputs:inputs] = noise.draw(draws, setting.axes, request, given[0])
    weights = network.prologue.run(operands, library)
    made: Any = network.routine(setting, None)(None, None, *request, *given, *weights)
    results = [
        each if len(shape) == 1 else each.view(*each.shape[:-1], *shape)
        for each, shape in zip(made, shapes, strict=True)
    ]
    count = len(results) - state_tree.num_leaves
    outputs = results[:count]
    if isinstance(x, PackedSequence):
        outputs = [PackedSequence(each, *x[1:]) for each in outputs]
    elif ragged is not None:
        outputs = list(map(ragged.with_values, outputs))
    return found.outputs.unflatten(outputs), state_tree.unflatten(results[count:])
