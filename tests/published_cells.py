"""Cells from papers, as ordinary PyTorch modules. None knows of Recurra."""

import torch
from torch import nn
from torch.nn import functional


class LayerNormLSTM(nn.Module):
    """Ba, Kiros and Hinton (2016), "Layer Normalization"."""

    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w_x = nn.Linear(inputs, 4 * hidden, bias=False)
        self.w_h = nn.Linear(hidden, 4 * hidden, bias=False)
        self.b = nn.Parameter(torch.zeros(4 * hidden))
        self.norm_x, self.norm_h = nn.LayerNorm(4 * hidden), nn.LayerNorm(4 * hidden)
        self.norm_c = nn.LayerNorm(hidden)

    def forward(self, x, state):
        h, c = state
        f, i, o, g = (self.norm_h(self.w_h(h)) + self.norm_x(self.w_x(x)) + self.b).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(self.norm_c(c)), c


class MinimalGRU(nn.Module):
    """Feng et al. (2024), "Were RNNs All We Needed?": no gate sees the state."""

    states = 1

    def __init__(self, inputs, hidden):
        super().__init__()
        self.gate, self.candidate = nn.Linear(inputs, hidden), nn.Linear(inputs, hidden)

    def forward(self, x, h):
        z = torch.sigmoid(self.gate(x))
        return (1 - z) * h + z * self.candidate(x)


class MinimalGatedUnit(nn.Module):
    """Zhou et al. (2016), "Minimal Gated Unit for Recurrent Neural Networks"."""

    states = 1

    def __init__(self, inputs, hidden):
        super().__init__()
        self.forget = nn.Sequential(nn.Linear(hidden + inputs, hidden), nn.Sigmoid())
        self.candidate = nn.Sequential(nn.Linear(hidden + inputs, hidden), nn.Tanh())

    def forward(self, x, h):
        f = self.forget(torch.cat([h, x], dim=-1))
        return torch.lerp(h, self.candidate(torch.cat([f * h, x], dim=-1)), f)


class IndRNN(nn.Module):
    """Li et al. (2018), "Independently Recurrent Neural Network", with its bound on u."""

    states = 1

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w, self.u = nn.Linear(inputs, hidden), nn.Parameter(torch.rand(hidden))

    def forward(self, x, h):
        self.u.data.clamp_(-0.6, 0.6)
        return functional.relu(self.w(x) + self.u * h)


class EntityAwareLSTM(nn.Module):
    """Kratzert et al. (2019), on learning hydrology from large samples: static values gate."""

    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w_i = nn.Linear(inputs, hidden)
        self.w = nn.Parameter(torch.randn(inputs, 3 * hidden))
        self.u = nn.Parameter(torch.randn(hidden, 3 * hidden))
        self.b = nn.Parameter(torch.zeros(3 * hidden))

    def forward(self, x, state, static):
        h, c = state
        i = torch.sigmoid(self.w_i(static))
        bias = self.b.unsqueeze(0).expand(h.size(0), *self.b.size())
        f, o, g = (torch.addmm(bias, h, self.u) + torch.mm(x, self.w)).chunk(3, 1)
        c = torch.sigmoid(f) * c + i * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h, (h, c)


class StabilisedSLSTM(nn.Module):
    """Beck et al. (2024), "xLSTM": exponential gates, and block-diagonal recurrent weights."""

    states, heads = 4, 2

    def __init__(self, inputs, hidden):
        super().__init__()
        size = hidden // self.heads
        self.w = nn.Linear(inputs, 4 * hidden)
        self.r = nn.Parameter(torch.randn(4, self.heads, size, size))

    def forward(self, x, state):
        h, c, n, m = state
        recalled = torch.einsum("bhi,ghoi->bgho", h.view(len(h), self.heads, -1), self.r)
        z, i, f, o = (self.w(x).view(len(x), 4, -1) + recalled.flatten(2)).unbind(1)
        log_f = functional.logsigmoid(f)
        new_m = torch.max(log_f + m, i)
        i, f = torch.exp(i - new_m), torch.exp(log_f + m - new_m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n, c, n, new_m


class ZoneoutLSTM(nn.Module):
    """Krueger et al. (2017), "Zoneout": each unit may keep its previous value."""

    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.lstm, self.rates = nn.LSTMCell(inputs, hidden), [0.3, 0.5]

    def zoneout(self, old, new, rate):
        kept = torch.empty_like(old).bernoulli_(rate) if self.training else rate
        return kept * old + (1 - kept) * new

    def forward(self, x, state):
        return tuple(map(self.zoneout, state, self.lstm(x, state), self.rates))
