"""The three layers as ONNX's standard nodes, for both of torch.onnx's exporters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import invert_permutation

from recurra.errors import ArgumentError, DTypeError, ShapeError
from recurra.hosts.torch import modes
from recurra.onnx_attributes import KINDS
from recurra.torch import stacks
from recurra.torch.stacks import Call, Stack


def is_exporting() -> bool:
    """Dynamo takes this to be false, so it must be asked from inside a node of Dynamo's graph."""
    return modes.is_recorded() and torch.onnx.is_in_onnx_export()


def _by_torchscript() -> bool:
    """Which exporter is at work: only the default one goes through torch.export."""
    return not torch.compiler.is_exporting()


def run(*fields: Any) -> Sequence[Tensor]:
    """As `stacks.run`, but this records one node for each layer."""
    call = Call(*fields)
    _refuse_what_onnx_lacks(call)
    with _unrecorded():
        expected = stacks.run(*call)
        # On fake tensors, that has checked only the shapes of the input and the states.
        stacks.check(call)
        if call.lengths is not None:
            _check_lengths(call.lengths, expected[1].shape[1:-1])
    if call.step_sizes is not None:
        return _packed(call)
    results = stacks.unbatched(call, _layers) if call.x.dim() == 2 else _layers(*call)
    if _by_torchscript():
        # A node computes nothing, but the rest of the model may branch on these numbers.
        with _unrecorded():
            for result, numbers in zip(results, expected, strict=True):
                result.data.copy_(numbers)
    return results


def _refuse_what_onnx_lacks(call: Call) -> None:
    causes = {
        "proj_size, since ONNX's LSTM has no projection": Stack(*call.stack).proj_size,
        "mask. If it only marks padding at the end, pass lengths instead": call.mask is not None,
        "resets, since ONNX's nodes never restart a sequence": call.resets is not None,
        "dropout in training mode. Call model.eval() first": call.dropout,
        "a PackedSequence. Pass the padded input and lengths, or export with dynamo=False": (
            call.step_sizes is not None and not _by_torchscript()
        ),
    }
    for cause, applies in causes.items():
        if applies:
            raise ArgumentError(f"a layer cannot be exported to ONNX with {cause}.")


def _check_lengths(lengths: Tensor, batch: torch.Size) -> None:
    if batch and lengths.shape != batch:
        raise ShapeError(f"lengths has shape {tuple(lengths.shape)}, expected (batch={batch[0]},).")
    if lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise DTypeError(f"lengths is {lengths.dtype}, expected integers.")


@contextmanager
def _unrecorded() -> Iterator[None]:
    # This takes long to import, and the exporters have done so by now.
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    tracer = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with disable_proxy_modes_tracing():
            yield
    finally:
        torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]


def _layers(*fields: Any) -> Sequence[Tensor]:
    call = Call(*fields)
    stack = Stack(*call.stack)
    sides, count = 1 + stack.bidirectional, len(call.weights) // stack.num_layers
    # ONNX Runtime lacks layout=1.
    x = call.x.transpose(0, 1) if call.batch_first else call.x
    lengths = None if call.lengths is None else call.lengths.to(torch.int32)
    finals = []
    for layer in range(stack.num_layers):
        weights = _weights(stack, call.weights[layer * count :][:count])
        own = slice(layer * sides, (layer + 1) * sides)
        starts = [None if state is None else state[own] for state in call.states]
        outputs, *final = _node(stack, x, *weights, lengths, *starts)
        x = torch.cat(outputs.unbind(1), 2) if stack.bidirectional else outputs.squeeze(1)
        finals.append(final)
    results = [x.transpose(0, 1) if call.batch_first else x]
    for start, *parts in zip(call.states, *finals, strict=True):
        end = torch.cat(parts)
        if start is not None and call.lengths is not None:
            # ONNX Runtime ends an empty sequence in zeros.
            end = torch.where(call.lengths.unsqueeze(1) == 0, start, end)
        results.append(end)
    return results


def _operator(stack: Stack) -> str:
    return stack.mode.partition("_")[0]


def _weights(stack: Stack, weights: Sequence[Tensor]) -> list[Tensor | None]:
    """A layer's W, R and B, by slicing and joining alone, which both exporters can fold."""
    layout, hidden = stack.design.kind.layout, stack.hidden_size
    names = layout.names("input bias", "recurrent bias") if stack.bias else layout.names()
    parts = [layout.arrays[name].parts[0] for name in names]
    sides = [
        {
            (part.role, gate): weight[index * hidden : (index + 1) * hidden]
            for part, weight in zip(parts, weights[first:], strict=False)
            for index, gate in enumerate(part.gates)
        }
        for first in range(0, len(weights), len(parts))
    ]

    def joined(name: str) -> Tensor:
        stored = KINDS[_operator(stack)].layout.arrays[name]
        keys = [(part.role, gate) for part in stored.parts for gate in part.gates]
        return torch.cat([torch.cat([side[key] for key in keys]).unsqueeze(0) for side in sides])

    return [joined("W"), joined("R"), joined("B") if stack.bias else None]


def _node(stack: Stack, x: Tensor, *others: Tensor | None) -> Sequence[Tensor]:
    """Y, then the final states."""
    if _by_torchscript():
        return _TracedNode.apply(stack, x, *others)  # type: ignore[no-any-return, no-untyped-call]
    shapes = _result_shapes(stack, x)
    dtypes = [x.dtype] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(
        _operator(stack), (x, *others), _attributes(stack), dtypes=dtypes, shapes=shapes
    )


def _attributes(stack: Stack) -> dict[str, Any]:
    direction = "bidirectional" if stack.bidirectional else "forward"
    attributes: dict[str, Any] = {"hidden_size": stack.hidden_size, "direction": direction}
    if stack.mode == "GRU":
        attributes["linear_before_reset"] = 1
    elif stack.mode == "RNN_RELU":
        attributes["activations"] = ["Relu"] * len(stack.design.sides)
    return attributes


def _result_shapes(stack: Stack, x: Tensor) -> list[tuple[int, ...]]:
    state = (len(stack.design.sides), x.shape[1], stack.hidden_size)
    return [(x.shape[0], *state), *[state] * len(stack.design.state.widths)]


class _TracedNode(torch.autograd.Function):
    """What `symbolic_multi_out` is to the default exporter, this is to TorchScript's."""

    @staticmethod
    def forward(context: Any, stack: Stack, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        return tuple(map(x.new_zeros, _result_shapes(stack, x)))

    @staticmethod
    def symbolic(graph: Any, stack: Stack, *inputs: Any) -> Any:
        typed = {
            f"{name}_{'i' if isinstance(value, int) else 's'}": value
            for name, value in _attributes(stack).items()
        }
        absent = graph.op("prim::Constant")
        absent.setType(torch._C.OptionalType.ofTensor())
        given = [absent if each is None else each for each in inputs]
        return graph.op(
            _operator(stack), *given, outputs=1 + len(stack.design.state.widths), **typed
        )


def _packed(call: Call) -> Sequence[Tensor]:
    """As torch.nn does it: only its own operator does the exporter merge with the packing."""
    stack, order = Stack(*call.stack), call.order
    assert call.step_sizes is not None
    # Left as a tensor, the batch stays free.
    shape: Any = (stack.design.stacked_states, call.step_sizes[0], stack.hidden_size)
    starts = [
        call.x.new_zeros(shape) if state is None else _taken(state, order) for state in call.states
    ]
    options = (stack.bias, stack.num_layers, 0.0, False, stack.bidirectional)
    outputs, *finals = getattr(torch, stack.mode.lower())(
        call.x, call.step_sizes, starts if len(starts) > 1 else starts[0], call.weights, *options
    )
    return [outputs, *[_taken(final, invert_permutation(order)) for final in finals]]


def _taken(state: Tensor, order: Tensor | None) -> Tensor:
    return state if order is None else state.index_select(1, order)
