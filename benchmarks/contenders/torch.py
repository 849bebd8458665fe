"""PyTorch: torch.nn's layers, and a Python loop for custom cells. It is also the reference."""

from functools import partial

import torch
from torch.nn.functional import layer_norm, linear
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def reset_lstm(p, x, state, resets):
    h, c = state
    gates = linear(x, p["weight_ih_l0"], p["bias_ih_l0"] + p["bias_hh_l0"])
    recurrent = p["weight_hh_l0"].T
    for hoisted, keep in zip(gates, (~resets).float()[..., None], strict=True):
        i, f, g, o = torch.addmm(hoisted, h * keep, recurrent).chunk(4, 1)
        c = f.sigmoid() * (c * keep) + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        yield h


def norm_gru(p, x, state, _):
    (h,) = state
    input_weight, recurrent = p["weight"].T.split([x.shape[-1], h.shape[-1]])
    for hoisted in x @ input_weight:
        gates = torch.addmm(hoisted, h, recurrent)
        r, z, n = layer_norm(gates, gates.shape[1:], p["scale"], p["bias"]).chunk(3, 1)
        h = torch.lerp(h, (r.sigmoid() * n).tanh(), (z - 1).sigmoid())
        yield h


def python_loop(row, weights, x, state, resets):
    """A custom row's forward call, and the tensors that it reads its weights from."""
    loop = reset_lstm if row.cell == "reset-lstm" else norm_gru
    weights = {name: value.requires_grad_() for name, value in weights.items()}
    return lambda: (torch.stack([*loop(weights, x, state, resets)]), None), weights


def settings(row, data, threads, library=torch.nn, custom=python_loop, device="cpu"):
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    tensor = partial(torch.tensor, device=device)
    x, cotangent, state = tensor(data.x), tensor(data.cotangent), tuple(map(tensor, data.state))
    weights = {name: tensor(value) for name, value in data.weights.items()}
    ragged = data.lengths is not None
    if ragged:  # Packing and unpacking are not timed: a model can stay packed throughout.
        x, cotangent = (
            pack_padded_sequence(padded, data.lengths.tolist(), enforce_sorted=False)
            for padded in (x, cotangent)
        )

    if row.custom:
        resets = None if data.resets is None else tensor(data.resets)
        forward, weights = custom(row, weights, x, tuple(part[0] for part in state), resets)
    else:
        layer = getattr(library, row.cell.upper())(
            row.input, row.hidden, row.layers, bidirectional=row.bidirectional
        ).to(state[0])
        layer.load_state_dict(weights)
        weights = dict(layer.train(row.training).named_parameters())
        start = state if row.cell == "lstm" else state[0]

        def forward():
            return layer(x, start)

    def train():
        outputs, _ = forward()
        pair = (outputs.data, cotangent.data) if ragged else (outputs, cotangent)
        gradients = torch.autograd.grad(pair[0], [*weights.values()], pair[1])
        return outputs, dict(zip(weights, gradients, strict=True))

    def read(result):
        outputs, rest = result
        outputs = pad_packed_sequence(outputs)[0] if ragged else outputs
        return outputs.detach(), [rest] if torch.is_tensor(rest) else rest

    def using(onednn):
        def run():
            torch.backends.mkldnn.enabled = onednn
            with torch.inference_mode(not row.training):
                return train() if row.training else forward()

        return run

    yield using(onednn=True), read
    if row.cell == "lstm" and not ragged:  # oneDNN's LSTM repacks its weights on every call.
        yield using(onednn=False), read
