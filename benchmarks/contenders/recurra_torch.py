"""Recurra through `recurra.torch`, timed by the very calls that time PyTorch."""

import torch
from torch import nn

import recurra.torch
from benchmarks.contenders import torch as driver
from benchmarks.workloads import WEIGHT_NAMES


class NormGRU(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.linear = nn.Linear(input_size + hidden_size, 3 * hidden_size, bias=False)
        self.norm = nn.LayerNorm(3 * hidden_size)

    def forward(self, x, h):
        r, z, n = self.norm(self.linear(torch.cat([x, h], -1))).chunk(3, -1)
        return torch.lerp(h, (r.sigmoid() * n).tanh(), (z - 1).sigmoid())


# Each module, and its own names for the workload's weights.
CELLS = {
    "reset-lstm": (nn.LSTMCell, {f"{name}_l0": name for name in WEIGHT_NAMES}),
    "norm-gru": (NormGRU, {"weight": "linear.weight", "scale": "norm.weight", "bias": "norm.bias"}),
}


def recurrent(row, weights, x, state, resets):
    module, names = CELLS[row.cell]
    cell = module(row.input, row.hidden).to(x)
    cell.load_state_dict({names[name]: value for name, value in weights.items()})
    layer, start = recurra.torch.Recurrent(cell), state if len(state) == 2 else state[0]
    parameters = {name: cell.get_parameter(names[name]) for name in weights}
    return lambda: layer(x, start, resets=resets), parameters


def settings(row, data, threads, device="cpu"):
    """One is enough: the others only switch oneDNN off, which Recurra does not use."""
    yield next(driver.settings(row, data, threads, recurra.torch, recurrent, device))
