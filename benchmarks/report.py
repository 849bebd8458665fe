"""Times as Markdown tables and as a chart. A ratio is the fastest peer's time over Recurra's."""

import platform
import re
from argparse import Namespace
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import geometric_mean

import llvmlite.binding as llvm

from benchmarks.contenders import TITLES
from benchmarks.limit import Rates, limit
from benchmarks.measure import Measured, Times


def sections(times: Times) -> dict[str, Times]:
    grouped = {}
    for row, seconds in times.items():
        kind = "Custom cells, training" if row.custom else "Training"
        grouped.setdefault(kind if row.training else "Inference", {})[row] = seconds
    return grouped


def fastest_peer(seconds: dict[str, float]) -> str | None:
    return min(seconds.keys() - {"recurra"}, key=seconds.get, default=None)


def ratio(seconds: dict[str, float]) -> float | None:
    peer = fastest_peer(seconds)
    return seconds[peer] / seconds["recurra"] if peer and "recurra" in seconds else None


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def with_mean(values: list[float], form: str) -> list[str]:
    return [form.format(value) for value in [*values, geometric_mean(values)]]


def table(times: Times, rates: Rates, threads: int, through: str) -> str:
    # A peer that failed the check on a row has no time there.
    present = [name for name in TITLES if any(name in each for each in times.values())]
    columns = {"Workload": [row.name for row in times]}
    for name in present:
        cells = [duration(each[name]) if name in each else "" for each in times.values()]
        columns[TITLES[name]] = cells
    if all(map(fastest_peer, times.values())):
        columns["Fastest peer"] = [TITLES[fastest_peer(each)] for each in times.values()]
    if all(map(ratio, times.values())):
        columns["Ratio"] = with_mean([ratio(each) for each in times.values()], "{:.2f}x")
    if through == "torch" and "recurra" in present:
        for peer in ["torch", "jax"] if next(iter(times)).custom else ["torch"]:
            if all(peer in each for each in times.values()):
                ratios = [each[peer] / each["recurra"] for each in times.values()]
                columns[f"Ratio to {TITLES[peer]}"] = with_mean(ratios, "{:.2f}x")
    if "recurra" in present:
        pairs = [(limit(row, rates, threads), each["recurra"]) for row, each in times.items()]
        of_peak = [floors.arithmetic / ours for floors, ours in pairs]
        of_limit = [floors.seconds / ours for floors, ours in pairs]
        columns["Share of peak"] = with_mean(of_peak, "{:.0%}")
        columns["Share of limit"] = with_mean(of_limit, "{:.0%}")
        columns["Bound by"] = [floors.bound_by for floors, _ in pairs]
        columns["Workload"].append("Geometric mean")
    return markdown(columns, left={"Workload", "Fastest peer", "Bound by"})


def markdown(columns: dict[str, list[str]], left: set[str]) -> str:
    """Columns are aligned to the right, except those in `left`."""
    padded, rows = [], max(map(len, columns.values()))
    for title, cells in columns.items():
        width = max(map(len, [title, *cells]))
        cells = cells + [""] * (rows - len(cells))
        text = title in left
        rule, align = ("-" * width, str.ljust) if text else (":".rjust(width, "-"), str.rjust)
        padded.append([align(cell, width) for cell in [title, rule, *cells]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def machine(threads: int) -> str:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    count = "1 thread" if threads == 1 else f"{threads} threads"
    return f"{processor} ({llvm.get_host_cpu_name()}), {platform.system()}, float32, {count}"


def conditions(measured: Measured, contenders: list[str], options: Namespace) -> list[str]:
    """What a reader needs to know about a run, a sentence to a line."""
    versions = [f"Python {platform.python_version()}"]
    for package in [*contenders, "numpy", "llvmlite"]:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    rates = measured.rates
    sizes = {"16 KB": 2**14, "256 KB": 2**18, "4 MB": 2**22, "256 MB": 2**28}
    reads = [f"{rates.bandwidth(size) / 1e9:.0f} GB/s from {name}" for name, size in sizes.items()]
    allocator = "the stock allocator" if options.stock_allocator else "malloc keeping freed memory"
    lines = [
        f"{machine(options.threads)}. Peak: {2 * rates.peak / 1e9:.0f} GFLOP/s a core.",
        f"A core reads {', '.join(reads)}.",
        f"Best of {options.rounds} alternating rounds, with {allocator}.",
    ]
    if options.avx2:
        lines.append("Held to AVX2. ONNX Runtime has no switch for that, and is left out.")
        if "jax" in contenders:
            lines.append("XLA's switch holds the code it generates, but maybe not its libraries.")
    return [*lines, f"{', '.join(versions)}.", *measured.notes]


def print_report(measured: Measured, contenders: list[str], options: Namespace):
    for title, section in sections(measured.times).items():
        print(f"## {title}\n\n{table(section, measured.rates, options.threads, options.through)}\n")
    print("\n".join(conditions(measured, contenders, options)))
    if options.through == "torch":
        print("Recurra is called through `recurra.torch`, exactly as PyTorch is.")
    if options.through == "ops":
        print("Recurra is called through `recurra.ops.onnx`: on arrays, or on tensors to train.")
    if options.through == "onnx":
        print("Recurra is called through `recurra.onnx.InferenceSession`.")
    if options.through == "jax":
        print("Recurra is called through `recurra.scan` under `jax.jit`, exactly as lax.scan is.")


def draw_chart(times: Times, path: Path, threads: int) -> None:
    from matplotlib import pyplot, ticker  # Slow to import, and only the chart needs it.

    groups = sections({row: seconds for row, seconds in times.items() if ratio(seconds)})
    sizes = [len(section) for section in groups.values()]
    pyplot.rcParams |= {"svg.hashsalt": "recurra", "font.size": 9}
    size = (7.5, 0.6 + 0.25 * sum(sizes) + 0.35 * len(sizes))
    figure = pyplot.figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(sizes), sharex=True, squeeze=False, height_ratios=sizes)[:, 0]
    for axes, (title, section) in zip(panels, groups.items(), strict=True):
        ratios = [ratio(seconds) for seconds in section.values()]
        peers = [TITLES[fastest_peer(seconds)] for seconds in section.values()]
        colours = ["#2f6db5" if value >= 1 else "#c8553d" for value in ratios]
        axes.barh([row.name for row in section], ratios, height=0.7, color=colours)
        for place, (value, peer) in enumerate(zip(ratios, peers, strict=True)):
            axes.text(max(value, 1), place, f"  {value:.2f}x  {peer}", va="center")
        axes.axvline(1, color="#222222", linewidth=0.9, linestyle="--")
        heading = f"{title}: geometric mean {geometric_mean(ratios):.2f}x"
        axes.set_title(heading, loc="left", fontsize=10, fontweight="bold")
        axes.set_ylim(len(section) - 0.5, -0.5)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    axes.set_xlim(0, 1.25 * max(1, axes.get_xlim()[1]))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel(f"Recurra's speed over the fastest peer's\n{machine(threads)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150, metadata={"Date": None})
