"""What Recurra costs besides arithmetic: importing, compiling, and the Python around a call.

Run as `python -m benchmarks.overheads`. Each start-up figure is the best of five fresh processes.
"""

import os
import subprocess
import sys
import tempfile
from time import perf_counter

ROUNDS = 5
# Every one is given the inputs x, of shape [50, 16, 64], and is new to the cache.
CELLS = ("lstm", "gru", "layer-norm lstm", "stacked bidirectional lstm")


def layer_norm_lstm(p, x, state):
    import recurra as rc

    h, c = state
    gates = rc.layer_norm(x @ p["wx"], p["gx"]) + rc.layer_norm(h @ p["wh"], p["gh"]) + p["b"]
    i, f, g, o = rc.split(gates, 4)
    c = rc.sigmoid(f) * c + rc.sigmoid(i) * rc.tanh(g)
    h = rc.sigmoid(o) * rc.tanh(rc.layer_norm(c, p["gc"], p["bc"]))
    return h, (h, c)


def first_call(name: str, mode: str) -> float:
    """Seconds from having a layer to having its results, in a process that has run nothing."""
    import numpy as np

    import recurra as rc

    if name == "layer-norm lstm":
        shapes = {"wx": (64, 400), "wh": (100, 400), "gx": 400, "gh": 400, "b": 400}
        shapes |= {"gc": 100, "bc": 100}
        params = {key: np.full(shape, 0.1, np.float32) for key, shape in shapes.items()}
        layer = rc.Layer(layer_norm_lstm, params, (np.zeros(100, np.float32),) * 2)
    elif name.startswith("stacked"):
        layer = rc.LSTM(64, 100, 2, bidirectional=True)
    else:
        layer = getattr(rc, name.upper())(64, 100)
    x = np.ones((50, 16, 64), np.float32)
    start = perf_counter()
    if mode == "forward":
        layer(x)
    else:
        (outputs, _), pullback = layer.vjp(x)
        pullback(outputs)
    return perf_counter() - start


def in_new_process(code: str, cache: str) -> float:
    environment = os.environ | {"RECURRA_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def report_start_up() -> None:
    code = "from time import perf_counter as t; s = t(); import recurra; print(t() - s)"
    print(f"import recurra: {min(in_new_process(code, '') for _ in range(ROUNDS)):.2f} s\n")
    print(
        "| First call | Compiling | With its gradient | From the disk cache | With its gradient |"
    )
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in CELLS:
        cold, warm = [], []
        for mode in ("forward", "gradient"):
            code = f"from {__spec__.name} import first_call; print(first_call({name!r}, {mode!r}))"
            pairs = []
            for _ in range(ROUNDS):
                with tempfile.TemporaryDirectory() as cache:
                    pairs.append([in_new_process(code, cache) for _ in range(2)])
            cold.append(f"{min(first for first, _ in pairs):.2f} s")
            warm.append(f"{min(second for _, second in pairs) * 1e3:.0f} ms")
        print(f"| {' | '.join([name, *cold, *warm])} |")


def report_calls() -> None:
    """On a layer so small that its arithmetic hardly counts."""
    import numpy as np

    import recurra as rc
    from benchmarks.measure import best_times

    layer, x, lengths = rc.GRU(4, 4), np.ones((1, 1, 4), np.float32), np.array([1])
    frozen, frame, mask, state = layer.freeze(), x[0], np.array([True]), layer.initial_state(1)
    params = {name.removesuffix("_l0"): array for name, array in layer.params.items()}
    runs = {
        "`frozen.step`": lambda: frozen.step(frame, state),
        "`frozen.step` with a mask": lambda: frozen.step(frame, state, mask),
        "A built-in layer": lambda: layer(x, state),
        "A built-in layer with lengths": lambda: layer(x, state, lengths=lengths),
        "Its `vjp` and pullback": lambda: layer.vjp(x, state)[1](x),
        "`scan`, which traces its cell": lambda: rc.scan(rc.cells.gru, params, x, frame),
    }
    print("\n| Call | Fixed cost |\n| --- | ---: |")
    for name, seconds in best_times(runs, 2 * ROUNDS).items():
        print(f"| {name} | {seconds * 1e6:.1f} µs |")


if __name__ == "__main__":
    report_start_up()
    report_calls()
