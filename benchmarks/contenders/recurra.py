"""Recurra, through its public NumPy calls alone."""

import recurra as rc


def reset_lstm(p, x, state):
    h, c = state
    gates = x @ p["weight_ih_l0"].T + p["bias_ih_l0"] + h @ p["weight_hh_l0"].T + p["bias_hh_l0"]
    i, f, g, o = rc.split(gates, 4)
    c = rc.sigmoid(f) * c + rc.sigmoid(i) * rc.tanh(g)
    h = rc.sigmoid(o) * rc.tanh(c)
    return h, (h, c)


def norm_gru(p, x, h):
    gates = rc.concatenate([x, h]) @ p["weight"].T
    r, z, n = rc.split(rc.layer_norm(gates, p["scale"], p["bias"], epsilon=1e-5), 3)
    h = h + rc.sigmoid(z - 1) * (rc.tanh(rc.sigmoid(r) * n) - h)
    return h, h


def settings(row, data, threads):
    rc.set_num_threads(threads)
    if row.custom:
        cell = reset_lstm if row.cell == "reset-lstm" else norm_gru
        start = as_state([part[0] for part in data.state])
        yield train(
            lambda: rc.vjp(cell, data.weights, data.x, start, resets=data.resets, wrt="params"),
            data.cotangent,
        )
        return

    layer = getattr(rc, row.cell.upper())(
        row.input, row.hidden, num_layers=row.layers, bidirectional=row.bidirectional
    )
    for name, weight in data.weights.items():
        layer.params[name][...] = weight
    if row.training:
        yield train(lambda: layer.vjp(data.x, lengths=data.lengths, wrt="params"), data.cotangent)
        return

    def read(result):
        outputs, final = result
        return outputs[None] if row.streaming else outputs, final if row.cell == "lstm" else [final]

    frozen, frame, state = layer.freeze(), data.x[0], as_state(data.state)
    if row.streaming:
        yield lambda: frozen.step(frame, state), read
    else:
        yield lambda: frozen(data.x, state, lengths=data.lengths), read


def train(forward, cotangent):
    def run():
        (outputs, _), pullback = forward()
        return outputs, pullback(cotangent, None).params

    return run, tuple


def as_state(parts):
    return tuple(parts) if len(parts) == 2 else parts[0]
