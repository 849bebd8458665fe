"""Whole ONNX models in Recurra's InferenceSession and in ONNX Runtime's, from one step to many.

Run as `python -m benchmarks.models`. Each side has a process of its own.
"""

import argparse
import math
import tempfile
import warnings
import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks import measure, report

ROOT = Path(__file__).parents[1]
SIDES = ("recurra", "onnxruntime")
# Each model, with the (steps, batch) that it is timed at.
SIZES = {
    "silero": [(1, 1), (16, 1), (512, 1)],
    "ddddocr": [(64, 1), (256, 1)],
    "resemblyzer": [(160, 1), (160, 16)],
    "denoiser": [(1, 1), (1, 16), (1, 200), (100, 1)],
    "tagger": [(1, 1), (8, 1), (40, 1), (40, 32)],
    "forecaster": [(1, 1), (24, 1), (24, 8), (168, 64)],
    "keras3_stacked": [(1, 1), (30, 4), (1000, 32)],
    "keras3_mixed": [(1, 1), (30, 4), (1000, 32)],
}

runs = {}  # In a worker.


def member(wheel: str, name: str, folder: Path) -> Path:
    with zipfile.ZipFile(next((ROOT / ".data").glob(f"{wheel}-*.whl"))) as archive:
        return Path(archive.extract(name, folder))


def exported(name: str, folder: Path) -> Path:
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, before, recurrent, after, last_only):
            super().__init__()
            self.before, self.recurrent, self.after = before, recurrent, after
            self.last_only = last_only

        def forward(self, x, h=None):
            y, state = self.recurrent(self.before(x), h)
            if self.last_only:
                return self.after(state[0][-1] if isinstance(state, tuple) else state[-1])
            return self.after(y) if h is None else (self.after(y), state)

    torch.manual_seed(0)
    nothing, lstm = nn.Identity(), nn.LSTM(40, 256, 3, batch_first=True)
    parts, arguments = {
        "resemblyzer": ((nothing, lstm, head(256, 256, nn.ReLU()), True), [(2, 3, 40)]),
        "denoiser": (
            (head(42, 96, nn.Tanh()), nn.GRU(96, 96, 2), head(96, 22, nn.Sigmoid()), False),
            [(2, 3, 42), (2, 3, 96)],
        ),
        "tagger": (
            (
                nn.Embedding(5000, 100),
                nn.LSTM(100, 128, bidirectional=True),
                nn.Linear(256, 17),
                False,
            ),
            [(2, 3)],
        ),
        "forecaster": ((nn.LayerNorm(16), nn.GRU(16, 64, 2), nn.Linear(64, 1), True), [(2, 3, 16)]),
    }[name]
    inputs = tuple(torch.ones(x, dtype=torch.long if len(x) == 2 else None) for x in arguments)
    axes = ["batch", "steps"] if name == "resemblyzer" else ["steps", "batch"]
    free = dict([("x", dict(enumerate(axes))), ("h", {1: "batch"})][: len(inputs)])
    path = folder / f"{name}.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Model(*parts), inputs, path, input_names=[*free], dynamic_axes=free, dynamo=False
        )
    return path


def head(inputs: int, outputs: int, activation):
    from torch import nn

    return nn.Sequential(nn.Linear(inputs, outputs), activation)


def model_file(name: str, folder: Path) -> Path:
    if name == "silero":
        return member("silero_vad", "silero_vad/data/silero_vad_16k_sequence.onnx", folder)
    if name == "ddddocr":
        return member("ddddocr", "ddddocr/common.onnx", folder)
    if name.startswith("keras"):
        return ROOT / "tests" / "models" / f"{name}.onnx"
    return exported(name, folder)


def feed_for(name: str, inputs, steps: int, batch: int) -> dict[str, np.ndarray]:
    random, feed = np.random.default_rng(0), {}
    for each in inputs:
        free = iter([batch, steps] if name.startswith("keras") else [steps])
        named = {"steps": steps, "batch": batch}
        shape = [x if isinstance(x, int) else named.get(x) or next(free) for x in each.shape]
        is_float = each.type == "tensor(float)"
        feed[each.name] = (
            random.random(shape, np.float32) if is_float else random.integers(99, size=shape)
        )
    return feed


def prepare(side: str, name: str, path: Path, threads: int):
    """Each size's results, and whether Recurra's kernels computed them."""
    import onnxruntime

    import recurra.onnx

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = (recurra.onnx if side == "recurra" else onnxruntime).InferenceSession(path, options)
    runs.clear()  # Or the threads of the last model's session would stay.
    found = []
    for size in SIZES[name]:
        feed = feed_for(name, session.get_inputs(), *size)
        runs[size] = lambda feed=feed: session.run(None, feed)
        found.append((runs[size](), side == "recurra" and session.uses_kernels(feed)))
    return found


def take_turn(size) -> float:
    return measure.best_time(runs[size], measure.TURN_SECONDS)


def rows_of(name: str, path: Path, workers, options):
    ours, theirs = (workers[side](prepare, side, name, path, options.threads) for side in SIDES)
    for size, (results, on_kernels), (expected, _) in zip(SIZES[name], ours, theirs, strict=True):
        best = dict.fromkeys(SIDES, math.inf)
        for side in SIDES * options.rounds:
            best[side] = min(best[side], workers[side](take_turn, size))
        difference = max(np.abs(x - y).max() for x, y in zip(results, expected, strict=True))
        yield {
            "Model": name,
            "Steps": str(size[0]),
            "Batch": str(size[1]),
            "Recurra": report.duration(best["recurra"]),
            "ONNX Runtime": report.duration(best["onnxruntime"]),
            "Ratio": f"{best['onnxruntime'] / best['recurra']:.2f}x",
            "On kernels": "yes" if on_kernels else "no",
            "Largest difference": f"{difference:.0e}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=[*SIZES])
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    options, rows = parser.parse_args(), []
    measure.confine(options.threads)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {side: stack.enter_context(measure.worker()) for side in SIDES}
        for name in tqdm(options.only, "Timing", leave=False, disable=None):
            rows += rows_of(name, model_file(name, folder), workers, options)
    columns = {title: [row[title] for row in rows] for title in rows[0]}
    print(report.markdown(columns, left={"Model", "On kernels"}))
    print(f"\n{report.machine(options.threads)}.")


if __name__ == "__main__":
    main()
