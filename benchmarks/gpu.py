"""Recurra's Triton kernels against cuDNN, and for custom cells against a PyTorch loop too.

All share one process and one stream, in alternating rounds. A time is that of a run of calls with
one wait at its end, so it counts Python wherever the card has to wait for it.
"""

import argparse
from dataclasses import replace
from statistics import geometric_mean
from time import perf_counter

import optree
import torch

import recurra as rc
from benchmarks.arguments import SHAPE, shape
from benchmarks.contenders import recurra_torch
from benchmarks.contenders import torch as driver
from benchmarks.workloads import WORKLOADS, make_data

TURN_SECONDS = 0.03
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "bfloat16": 5e-2}  # Of an array's largest value.
NARROW = 128


def contenders(row):
    """The `(run, read)` of each."""
    data = make_data(row)
    ours = next(recurra_torch.settings(row, data, 1, "cuda"))
    theirs = next(driver.settings(row, data, 1, device="cuda"))
    if not row.custom:
        return {"recurra": ours, "cudnn": theirs}
    plain = replace(row, cell="lstm")
    cudnn = next(driver.settings(plain, make_data(plain), 1, device="cuda"))
    return {"recurra": ours, "cudnn": cudnn, "loop": theirs}


def check(row, calls, tolerance):
    found, expected = (
        optree.tree_leaves(read(run()))
        for run, read in (calls["recurra"], calls["loop" if row.custom else "cudnn"])
    )
    for got, wanted in zip(found, expected, strict=True):
        error = float((got - wanted).abs().max() / wanted.abs().max())
        if not error <= tolerance:
            raise SystemExit(f"Recurra is {error:.1e} from PyTorch on {row.name} in {row.mode}.")


def seconds_a_call(run, count):
    torch.cuda.synchronize()
    start = perf_counter()
    for _ in range(count):
        run()
    torch.cuda.synchronize()
    return (perf_counter() - start) / count


def measure(row, precision, rounds):
    calls = contenders(row)
    check(row, calls, TOLERANCES[precision])
    runs = {name: run for name, (run, _) in calls.items()}
    best = {name: min(seconds_a_call(run, 1) for _ in range(2)) for name, run in runs.items()}
    for _ in range(rounds):
        for name, run in runs.items():
            count = max(1, round(TURN_SECONDS / best[name]))
            best[name] = min(best[name], seconds_a_call(run, count))
    return best


def group_of(row):
    if row.custom:
        return "custom cells"
    if row.shortest:
        return "ragged batches"
    return f"widths up to {NARROW}" if row.hidden <= NARROW else "wider"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--shape", type=shape, action="append", default=[], help=f"such as {SHAPE}; repeatable")
    add("--precision", choices=TOLERANCES, default="float32", help="for all; default: float32")
    add("--rounds", type=int, default=5, help="default: 5")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    products = "tf32" if options.precision == "tf32" else "ieee"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = products
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {options.precision}\n")
    print("| Workload | Mode | Recurra, µs | cuDNN, µs | Ratio | PyTorch loop, µs | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|")
    ratios = {}
    with (
        rc.backend("triton"),
        torch.autocast("cuda", torch.bfloat16, enabled=options.precision == "bfloat16"),
    ):
        for row in [row for rows in options.shape for row in rows] or WORKLOADS:
            best = measure(row, options.precision, options.rounds)
            cells = [row.name, row.mode, f"{best['recurra'] * 1e6:.0f}"]
            for name in ("cudnn", "loop"):
                peer = best.get(name)
                cells += (
                    [f"{peer * 1e6:.0f}", f"{peer / best['recurra']:.2f}x"] if peer else ["", ""]
                )
            print(f"| {' | '.join(cells)} |", flush=True)
            ratios.setdefault(group_of(row), []).append(best["cudnn"] / best["recurra"])
    print("\nGeometric means against cuDNN. For a custom cell, that is its LSTM of the same size.")
    for group, each in ratios.items():
        print(f"  {group}: {geometric_mean(each):.2f}x, lowest {min(each):.2f}x")


if __name__ == "__main__":
    main()
