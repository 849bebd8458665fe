"""Time Recurra against ONNX Runtime, OpenVINO, PyTorch and JAX, on the same weights and data."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from benchmarks import report
from benchmarks.contenders import INTERFACES, TITLES, can_run
from benchmarks.measure import REFERENCE, keep_freed_memory, measure
from benchmarks.workloads import GATES, WORKLOADS, parse_shape

SHAPE = "lstm,steps=50,batch=7,input=33,hidden=77,layers=2,bidirectional,ragged"


def names_among(known):
    def parse(text):
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is not one of {', '.join(known)}")
        return text.split(",")

    return {"type": parse, "nargs": "+", "metavar": "NAME,NAME", "default": []}


def shape(text):
    try:
        return parse_shape(text)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"expected a shape like {SHAPE}, with one of the cells {', '.join(GATES)}; "
            "the last two take only steps, batch, input and hidden"
        ) from None


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", **names_among({row.name: row for row in WORKLOADS}), help="workloads to time")
    add("--shape", type=shape, action="append", default=[], help=f"such as {SHAPE}; repeatable")
    add("--mode", choices=["inference", "training"], help="default: both")
    add("--contenders", **names_among(TITLES), help=f"default: {','.join(TITLES)}")
    add("--through", choices=INTERFACES, default="numpy", help="Recurra's caller; default: numpy")
    add("--rounds", type=int, default=5, help="default: 5")
    add("--threads", type=int, default=1, help="default: 1")
    add("--stock-allocator", action="store_true", help="let malloc unmap freed buffers, as usual")
    add("--chart", type=Path, metavar="PATH", help="draw the ratios to an .svg or .png file")
    options = parser.parse_args()

    if options.through == "onnx":
        if options.mode == "training":
            parser.error("an ONNX model cannot be trained")
        options.mode = "inference"
    chosen = {name for names in options.contenders for name in names} or TITLES
    contenders = [name for name in TITLES if name in chosen]
    only = {name for names in options.only for name in names}
    rows = [row for row in WORKLOADS if row.name in only or not (only or options.shape)]
    rows += [row for modes in options.shape for row in modes]
    rows = [row for row in rows if options.mode != ("inference" if row.training else "training")]
    rows = [row for row in rows if any(can_run(name, row) for name in contenders)]
    rows.sort(key=lambda row: (row.training, row.custom))

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if missing := [name for name in {REFERENCE, *contenders} if not find_spec(name)]:
        parser.error(f"install {', '.join(missing)}, or narrow --contenders (torch is required)")
    if not rows:
        parser.error("no workload has this mode and these contenders")
    if options.rounds < 1 or not 1 <= options.threads <= cores:
        parser.error(f"--rounds must be at least 1, and --threads between 1 and {cores}")
    if options.chart and options.chart.suffix not in (".svg", ".png"):
        parser.error("--chart must end in .svg or .png")
    compared = any(can_run(name, row) for name in contenders[1:] for row in rows)
    if options.chart and not ("recurra" in contenders and compared):
        parser.error("--chart draws ratios, so it needs recurra and a peer")

    if not options.stock_allocator:
        keep_freed_memory()
    times, peak = measure(rows, contenders, options.rounds, options.threads, options.through)
    report.print_report(times, peak, contenders, options)
    if options.chart:
        report.draw_chart(times, options.chart, options.threads)


if __name__ == "__main__":
    main()
