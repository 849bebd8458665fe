"""`Recurrent` while torch.compile's front end traces it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map

from recurra.hosts.torch import dynamo

# Those that every module has.
_OWN = frozenset(vars(nn.Module()))


def _holds_tensors(value: object) -> bool:
    """A tensor in a list has no name by which a fake one could take its place."""
    is_nest = isinstance(value, (list, tuple, dict))
    return is_nest and any(isinstance(each, Tensor) for each in tree_leaves(value))


def run_cell(run: Callable[..., Any], cell: nn.Module, x: Any, state: Any, options: Any) -> Any:
    """Calling `run` itself breaks the graph."""
    given = tree_leaves((x, state))
    if isinstance(x, PackedSequence) or not all(
        each is None or (isinstance(each, Tensor) and dynamo.has_kernels(each.device))
        for each in given
    ):
        return run(cell, x, state, options)
    tensors = {}
    for prefix, module in cell.named_modules():
        for place in (module._parameters, module._buffers, module.__dict__):
            for name, value in place.items():
                if isinstance(value, Tensor):
                    tensors[f"{prefix}.{name}" if prefix else name] = value
                elif isinstance(value, float):
                    guard_scalar(value)
                elif name not in _OWN and _holds_tensors(value):
                    return run(cell, x, state, options)
    _guard(cell, x, state, options)
    numbers = (dynamo.number_of(run), dynamo.number_of(cell))
    return dynamo.in_graph(_run_with, *numbers, tensors, x, state, options)


def _guard(cell: nn.Module, x: Any, state: Any, options: Any) -> None:
    """Show Dynamo one step, so that it watches all that the cell reads. The result is dead code."""
    inputs = [each for each in tree_leaves(x) if each is not None]
    batch = inputs[0].shape[0 if options.get("batch_first") else 1] if inputs else None
    extra = [] if options.get("static") is None else [options["static"]]
    for each in tree_leaves((state, extra)):
        batch = each.shape[0] if batch is None and each.dim() > 1 else batch
    batch = 1 if batch is None else batch
    frame = tree_map(
        lambda each: each if each is None else each.new_zeros(batch, each.shape[-1]), x
    )
    rest = tree_map(
        lambda each: each.new_zeros(batch, *each.shape[each.dim() > 1 :]), [state, *extra]
    )
    cell(frame, *rest)


class _Running(nn.Module):
    def __init__(self, run: Callable[..., Any], cell: nn.Module) -> None:
        super().__init__()
        self.run, self.cell = run, cell

    def forward(self, *arguments: Any) -> Any:
        return self.run(self.cell, *arguments)


def _run_with(run: int, cell: int, tensors: dict[str, Tensor], *arguments: Any) -> Any:
    running = _Running(dynamo.known[run], dynamo.known[cell])
    named = {f"cell.{name}": tensor for name, tensor in tensors.items()}
    return torch.func.functional_call(running, named, arguments, tie_weights=False)
