"""torch.nn's RNN, GRU and LSTM, on Recurra's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any, TypeAlias

import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from recurra.arrays import switch
from recurra.errors import ArgumentError, DTypeError
from recurra.hosting import uncompiled
from recurra.hosts.torch import devices
from recurra.hosts.torch.host import as_tensor
from recurra.sequences import BATCH_MAJOR, TIME_MAJOR, Request, RowPlan
from recurra.torch import admission, onnx_export, stacks

Rows: TypeAlias = Tensor | PackedSequence | npt.ArrayLike | None


class _Layer(nn.RNNBase):
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        lengths: Rows = None,
        mask: Rows = None,
        resets: Rows = None,
        # The TorchScript exporter would pass a default of False as a tensor.
        checkpoint: bool | None = None,
    ) -> tuple[Any, Any]:
        """`(output, final state)`, as from torch.nn.

        The keywords are those of `recurra.scan`. `mask` and `resets` have the input's leading axes.
        """
        packed = isinstance(input, PackedSequence)
        parts: Any = input[:3] if packed else (input, None, None)
        x, step_sizes, order = parts
        if type(input) is not Tensor:
            _check_kind(x, input)
        states = _states(self, hx)
        if lengths is not None or mask is not None or resets is not None:
            lengths = as_tensor("lengths", [lengths] if type(lengths) is int else lengths)
            mask, resets = flags_of("mask", mask, input), flags_of("resets", resets, input)
        rows = (lengths, mask, resets, step_sizes, order)
        dropout = self.dropout if self.training and self.num_layers > 1 else 0
        is_ours = (x.is_cpu or _has_kernels(x.device)) and not x.dtype.is_complex
        checkpoint = checkpoint is not None and switch("checkpoint", checkpoint)
        is_plain = mask is None and resets is None and not checkpoint
        if not is_ours and is_plain and _suits_torch(self, x, lengths):
            stacks.check_states(x, states)
            return by_torch(self, input, hx, lengths)
        stack: tuple[Any, ...] = (self.mode, self.input_size, self.hidden_size, self.num_layers)
        stack += (self.bias, self.bidirectional, self.proj_size)
        call = (stack, self.batch_first, dropout, _weights(self), x, states, *rows, checkpoint)
        if torch.compiler.is_dynamo_compiling() and is_ours:
            from recurra.hosts.torch import dynamo

            results = dynamo.in_graph(_run, *call)
        else:
            results = _run(*call)
        output = PackedSequence(results[0], *input[1:]) if packed else results[0]
        return output, (results[1] if len(results) == 2 else (results[1], results[2]))


admission.admit(_Layer)


# These are not methods, since a user's subclass may have its own of any name.
def _check_kind(x: object, input: Any) -> None:
    if not isinstance(x, Tensor):
        raise DTypeError(f"input is of type {type(x).__name__}, expected a tensor.")
    if x.is_nested:
        raise DTypeError("input is a nested tensor. Pack it, or pad it and give lengths.")
    if x is not input and input.sorted_indices is None and input.unsorted_indices is not None:
        raise ArgumentError("input has unsorted_indices, but no sorted_indices.")


def _has_kernels(device: torch.device) -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return devices.has_kernels(device)
    from recurra.hosts.torch import dynamo

    return dynamo.has_kernels(device)  # type: ignore[no-any-return]


def _states(layer: nn.RNNBase, hx: Any) -> Sequence[Tensor | None]:
    if layer.mode != "LSTM":
        if hx is not None and not isinstance(hx, Tensor):
            raise DTypeError(f"hx is of type {type(hx).__name__}, expected a tensor.")
        return (hx,)
    if hx is None:
        return (None, None)
    # torch.nn indexes hx, so it also takes a list, or both stacked in one tensor.
    is_sequence = isinstance(hx, (tuple, list)) or (isinstance(hx, Tensor) and hx.dim() > 2)
    if is_sequence and len(hx) == 2 and isinstance(hx[0], Tensor) and isinstance(hx[1], Tensor):
        return (hx[0], hx[1])
    raise DTypeError(f"hx is of type {type(hx).__name__}, expected a pair of tensors (h, c).")


def _weights(layer: Any) -> list[Any]:
    names, own = layer._flat_weights_names, layer._parameters
    if not torch.compiler.is_compiling():
        weights = [*map(own.get, names, names)]
        if layer.__dict__.keys().isdisjoint(names) and all(map(is_, weights, layer._flat_weights)):
            return weights
        # Meta-learning code puts its own weights straight into torch.nn's list of them.
        if all(name in own for name in names) and not layer._weights_have_changed():
            return list(layer._flat_weights)
        # From here on that list is out of date, whatever is put back.
        layer._flat_weight_refs = [lambda: None] * len(names)
    # This sees parametrisations, and is ten times as slow.
    return [getattr(layer, name) for name in names]


def _suits_torch(layer: nn.RNNBase, x: Tensor, lengths: Any) -> bool:
    """Its kernels refuse an empty sequence."""
    if lengths is None:
        return x.numel() > 0
    if x.dim() != 3 or x.is_meta:
        return False
    axes = BATCH_MAJOR if layer.batch_first else TIME_MAJOR
    sizes = dict(zip(axes, x.shape, strict=False))
    plan = RowPlan.of(axes, Request(lengths=lengths.tolist(), **sizes))
    return x.numel() > 0 and plan.lengths is not None and bool(plan.lengths.all())


def by_torch(layer: _Layer, input: Any, hx: Any, lengths: Any) -> tuple[Any, Any]:
    forward: Any = super(_Layer, layer).forward
    if lengths is None:
        return forward(input, hx)  # type: ignore[no-any-return]
    first, steps = layer.batch_first, input.shape[layer.batch_first]
    packed = pack_padded_sequence(input, lengths.cpu(), first, enforce_sorted=False)
    output, final = forward(packed, hx)
    return pad_packed_sequence(output, first, total_length=steps)[0], final


@uncompiled
def _run(*call: Any) -> Sequence[Tensor]:
    return onnx_export.run(*call) if onnx_export.is_exporting() else stacks.run(*call)


def flags_of(name: str, flags: Rows, input: Tensor | PackedSequence) -> Tensor | None:
    if not isinstance(flags, PackedSequence):
        return as_tensor(name, flags)
    if not isinstance(input, PackedSequence) or not all(map(_same, flags[1:3], input[1:3])):
        raise ArgumentError(f"{name} is packed, but not with the lengths and order of input.")
    return flags.data


def _same(x: Tensor | None, y: Tensor | None) -> bool:
    return x is y or (x is not None and y is not None and x.tolist() == y.tolist())


class RNN(_Layer, nn.RNN):
    """`torch.nn.RNN`, whose `forward` also takes `lengths`, `mask`, `resets` and `checkpoint`."""


class GRU(_Layer, nn.GRU):
    """`torch.nn.GRU`, whose `forward` also takes `lengths`, `mask`, `resets` and `checkpoint`."""


class LSTM(_Layer, nn.LSTM):
    """`torch.nn.LSTM`, whose `forward` also takes `lengths`, `mask`, `resets` and `checkpoint`."""
