"""torch.nn's recurrent layers as one function of tensors."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra import cells, layouts
from recurra.arrays import FLOAT32, FLOAT64
from recurra.backends.interpreter import Interpreter
from recurra.designs import Design, Kind
from recurra.errors import DTypeError, RecurraError, ShapeError
from recurra.hosts.torch import autograd, modes
from recurra.hosts.torch.jobs import Job, job_for
from recurra.hosts.torch.library import HALVES, widened
from recurra.hosts.torch.tensors import check_tensor
from recurra.network import Setting
from recurra.sequences import BATCH_MAJOR, RAGGED, TIME_MAJOR, Axes, Request


class Stack(NamedTuple):
    """The attributes of a layer that decide what it computes."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    bidirectional: bool
    proj_size: int

    @property
    def design(self) -> Design:
        hidden, projected = self.hidden_size, self.proj_size
        if self.mode == "LSTM":
            roles = ("projection",) if projected else ()
            kind = Kind(
                partial(cells.lstm), layouts.TORCH_LSTM, (projected or hidden, hidden), roles
            )
        elif self.mode == "GRU":
            kind = Kind(partial(cells.gru), layouts.TORCH_GRU, hidden)
        else:
            activation = self.mode.removeprefix("RNN_").lower()
            kind = Kind(partial(cells.rnn, activation=activation), layouts.TORCH_RNN, hidden)
        return Design(kind, self.input_size, hidden, self.num_layers, self.bidirectional, self.bias)


class _Prepared(NamedTuple):
    job: Job
    reorder: Callable[[Sequence[Tensor]], tuple[Tensor, ...]]  # From torch.nn's order to the job's.
    layers: int
    widths: tuple[int, ...]


@lru_cache(maxsize=256)
def _prepare(stack: tuple[Any, ...], axes: Axes, double: bool, checkpoint: bool) -> _Prepared:
    design, dtype = Stack(*stack).design, FLOAT64 if double else FLOAT32
    template, names = design.trace(dtype), list(design.shapes())
    setting = Setting(
        Interpreter(), dtype, axes, design.stacked_states, casts=False, checkpoint=checkpoint
    )
    job, reorder = (
        job_for(template.model.network, setting),
        itemgetter(*map(names.index, template.keys)),
    )
    return _Prepared(job, reorder, design.stacked_states, design.state.widths)


class Call(NamedTuple):
    """A call of a layer. It holds only tensors and constants, as a node of a graph may."""

    stack: tuple[Any, ...]  # The fields of a `Stack`.
    batch_first: bool
    dropout: float  # Zero outside training.
    weights: Sequence[Tensor]  # In torch.nn's order.
    x: Tensor
    states: Sequence[Tensor | None]
    lengths: Tensor | None
    mask: Tensor | None
    resets: Tensor | None
    step_sizes: Tensor | None  # These two are a PackedSequence's.
    order: Tensor | None
    checkpoint: bool


def run(*call: Any) -> Sequence[Tensor]:
    """From the fields of a `Call`, the outputs and then the final states."""
    stack, batch_first, dropout, weights, x, states = call[:6]
    lengths, mask, resets, step_sizes, order, checkpoint = call[6:]
    shape, dtype = x.shape, x.dtype
    if len(shape) == 2 and step_sizes is None and shape[-1] == stack[1]:
        return unbatched(Call(*call), run)
    axes = RAGGED if step_sizes is not None else BATCH_MAJOR if batch_first else TIME_MAJOR
    if len(shape) != len(axes) + 1 or shape[-1] != stack[1]:
        raise ShapeError(
            f"input has shape {tuple(shape)}, expected ({', '.join(axes)}, input_size={stack[1]})."
        )
    if step_sizes is None:
        steps, batch = shape[batch_first], shape[not batch_first]
    else:
        steps, batch = None, _packed_batch(step_sizes, order, states[0])
    job, reorder, layers, widths = _prepare(stack, axes, dtype is torch.float64, checkpoint)
    for index, state in enumerate(states):
        if state is not None and state.shape != (layers, batch, widths[index]):
            raise ShapeError(
                f"{_state_name(index, states)} has shape {tuple(state.shape)}, expected "
                f"(layers*directions={layers}, batch={batch}, width={widths[index]})."
                + " batch_first does not apply to the state."
                * batch_first
            )
    try:
        if dtype in HALVES or (modes.autocasts() and _has_halves(*states, *weights)):
            return _widened(Call(*call))
        if dropout:
            return _with_dropout(Call(*call))
        if torch.compiler.is_compiling():  # No kernel will look at a fake tensor.
            check(Call(*call))
        if (axes is BATCH_MAJOR or order is not None) and torch.is_grad_enabled():
            x, states = _copied(x, states, axes)
        request = Request(False, steps, batch, lengths, None, mask, resets, step_sizes, order)
        tensors = (x, *states, *[None] * len(states), *reorder(weights))
        return autograd.run(job, request, tensors, x.device)
    except RecurraError as error:
        problem = error
    # A job knows its arrays only by their numbers.
    check(Call(*call))
    raise problem


def _copied(x: Tensor, states: Sequence[Any], axes: Axes) -> tuple[Tensor, Sequence[Any]]:
    """torch.nn copies what it must reorder, so models change that in place, as in x += layer(x)."""
    if axes is BATCH_MAJOR:
        return x.clone(), states
    return x, [state if state is None else state.clone() for state in states]


def _state_name(index: int, states: Sequence[Tensor | None]) -> str:
    return "hx" if len(states) == 1 else f"hx[{index}]"


def _packed_batch(step_sizes: Tensor, order: Tensor | None, state: Tensor | None) -> Any:
    if step_sizes.dim() != 1 or step_sizes.shape[0] == 0:
        raise ShapeError(f"batch_sizes has shape {tuple(step_sizes.shape)}, expected (steps,).")
    if order is not None:
        return order.shape[0]
    # A compiler has no numbers to read, and leaves it to the kernels to compare the two.
    if torch.compiler.is_compiling() and state is not None and state.dim() == 3:
        return state.shape[1]
    return step_sizes[0].item()


def check(call: Call) -> None:
    """All must have the type and the device of the first weight."""
    first = next((each for each in call.weights if isinstance(each, Tensor)), call.x)
    if not first.is_floating_point():
        raise DTypeError(f"the layer's weights are {first.dtype}, expected real floats.")
    shapes = Stack(*call.stack).design.shapes()
    named = dict(zip(shapes, call.weights, strict=True)) | {"input": call.x}
    named |= {_state_name(i, call.states): h for i, h in enumerate(call.states) if h is not None}
    for name, tensor in named.items():
        check_tensor(name, tensor, shapes.get(name) or tensor.shape, first.dtype, first.device)


def check_states(x: Tensor, states: Sequence[Tensor | None]) -> None:
    """What PyTorch's kernels for other devices do not check."""
    for index, state in enumerate(states):
        if state is not None and not modes.autocasts():
            check_tensor(_state_name(index, states), state, state.shape, x.dtype, x.device)


def unbatched(call: Call, batched: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
    """Run one sequence as a batch of one."""
    for index, state in enumerate(call.states):
        if state is not None and state.dim() != 2:
            raise ShapeError(
                f"{_state_name(index, call.states)} has shape {tuple(state.shape)}, but input has "
                "no batch axis, so expected (layers*directions, width)."
            )
    x, *states = (each if each is None else each.unsqueeze(1) for each in (call.x, *call.states))
    mask, resets = (each if each is None else each[..., None] for each in (call.mask, call.resets))
    lengths = call.lengths if call.lengths is None else call.lengths.reshape(-1)
    changes: Any = {"x": x, "states": states, "lengths": lengths, "mask": mask, "resets": resets}
    return [each.squeeze(1) for each in batched(*call._replace(batch_first=False, **changes))]


def _has_halves(*tensors: Tensor | None) -> bool:
    return any(each is not None and each.dtype in HALVES for each in tensors)


def _widened(call: Call) -> Sequence[Tensor]:
    """Compute in float32, and give results of the input's type. Only autocast may mix types."""
    if not modes.autocasts():
        check(call)
    weights, states = [*map(widened, call.weights)], [*map(widened, call.states)]
    wide = call._replace(weights=weights, x=widened(call.x), states=states)
    return [each.to(call.x.dtype) for each in run(*wide)]


def _with_dropout(call: Call) -> Sequence[Tensor]:
    """Layer by layer, so that a seed gives the masks that it gives torch.nn."""
    stack, x, finals = Stack(*call.stack), call.x, []
    depth, sides = stack.num_layers, 1 + stack.bidirectional
    count, turned = len(call.weights) // depth, call.batch_first and call.step_sizes is None
    starts = [[None] * depth if state is None else state.split(sides) for state in call.states]
    for layer in range(depth):
        if layer:
            stack = stack._replace(input_size=sides * (stack.proj_size or stack.hidden_size))
            # Its masks are time-major.
            ones = x.new_ones(x.transpose(0, 1).shape if turned else x.shape)
            kept = torch.dropout(ones, call.dropout, train=True)
            x = x * (kept.transpose(0, 1) if turned else kept)
        weights, states = call.weights[layer * count :][:count], [each[layer] for each in starts]
        one = stack._replace(num_layers=1)
        x, *final = run(*call._replace(stack=one, dropout=0, weights=weights, x=x, states=states))
        finals.append(final)
    return [x, *map(torch.cat, zip(*finals, strict=True))]
