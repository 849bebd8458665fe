"""What a live stream needs besides speed: flat memory, no slow silence, and a short tail.

Run as `python -m benchmarks.streams`. Everything is on the vad-step row, with one thread.
"""

import argparse
import itertools
import os
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter, perf_counter_ns

import numpy as np
from tqdm import tqdm

import recurra as rc
from benchmarks import measure
from benchmarks.workloads import WORKLOADS, make_data

ROW = next(row for row in WORKLOADS if row.name == "vad-step")
ROUNDS = 10
FRAMES = 64  # Silence and speech each go round this many, so that they load the caches alike.
WARM_UP = 100  # Untimed calls in each turn, since the other contenders have emptied the caches.
# Each has a process of its own, and a title for each of its settings.
CONTENDERS = {
    "recurra": ["`frozen.step`"],
    "recurra_onnx": ["`recurra.onnx.InferenceSession.run`"],
    "onnxruntime": ["ONNX Runtime, `run`", "ONNX Runtime, `run_with_iobinding`"],
}


def frozen_layer(bias: bool):
    weights = {name: x for name, x in make_data(ROW).weights.items() if bias or "bias" not in name}
    rc.set_num_threads(1)
    return rc.LSTM(ROW.input, ROW.hidden, bias=bias, params=weights).freeze()


def sound(loudness: float) -> list[np.ndarray]:
    noise = np.random.default_rng(0).standard_normal((FRAMES, ROW.batch, ROW.input), np.float32)
    return list(loudness * noise)


def advance(frozen, frames, state, steps: int):
    for frame in itertools.islice(itertools.cycle(frames), steps):
        _, state = frozen.step(frame, state)
    return state


def resident_bytes() -> int:
    if (pages := Path("/proc/self/statm")).exists():
        return int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def memory(steps: int) -> list[int]:
    """Resident bytes after the first step, and after each further `steps`."""
    frozen, speech, state, sizes = frozen_layer(bias=True), sound(1), make_data(ROW).state, []
    for count in [1, *[steps] * ROUNDS]:
        state = advance(frozen, speech, state, count)
        sizes.append(resident_bytes())
    return sizes


def silence_and_speech(bias: bool, steps: int) -> tuple[float, float]:
    """Their median seconds a step. Without biases, silence fades the state to nothing.

    Each is one long stream, timed in stretches that alternate with those of the other.
    """
    frozen, sounds = frozen_layer(bias), [sound(0), sound(1)]
    states, seconds = [make_data(ROW).state] * 2, [[], []]
    for index in [0, 1] * ROUNDS:
        start = perf_counter()
        states[index] = advance(frozen, sounds[index], states[index], steps)
        seconds[index].append((perf_counter() - start) / steps)
    return tuple(np.median(seconds, axis=1))


def fading() -> tuple[float, float]:
    """Seconds a step of silence and of speech, from a state that is all denormal numbers.

    A fading state passes through those within some tens of steps, which a long run would hide.
    """
    frozen, state = frozen_layer(bias=False), make_data(ROW).state
    faded = tuple(part * np.float32(1e-39) for part in state)
    runs = {
        "silence": partial(frozen.step, sound(0)[0], faded),
        "speech": partial(frozen.step, sound(1)[0], state),
    }
    return tuple(measure.best_times(runs, ROUNDS).values())


def single_calls(calls: int) -> np.ndarray:
    """The seconds of each call, for each setting. They include one reading of the clock."""
    nanoseconds = np.zeros((len(measure.prepared[ROW]), WARM_UP + calls))
    for times, run in zip(nanoseconds, measure.prepared[ROW], strict=True):
        for index in range(len(times)):
            start = perf_counter_ns()
            run()
            times[index] = perf_counter_ns() - start
    return nanoseconds[:, WARM_UP:] * 1e-9


def report_memory(steps: int) -> None:
    with measure.worker() as call:
        sizes = call(memory, steps)
    print("| Steps | Resident memory | Growth |\n| ---: | ---: | ---: |")
    for index, size in enumerate(sizes):
        print(f"| {index * steps:,} | {size / 2**20:.2f} MiB | {(size - sizes[0]) >> 10} KiB |")


def report_silence(steps: int) -> None:
    print("\n| Stream | Silence | Speech | Ratio |\n| --- | ---: | ---: | ---: |")
    with measure.worker() as call:
        rows = {
            "With biases": call(silence_and_speech, True, steps),
            "Without biases": call(silence_and_speech, False, steps),
            "Without biases, one step from a denormal state": call(fading),
        }
    for title, (silence, speech) in rows.items():
        times = f"{silence * 1e6:.2f} µs | {speech * 1e6:.2f} µs"
        print(f"| {title} | {times} | {silence / speech:.2f} |")


def report_latency(calls: int) -> None:
    with ExitStack() as stack:
        workers = {name: stack.enter_context(measure.worker()) for name in CONTENDERS}
        results = {name: call(measure.prepare, name, ROW, 1) for name, call in workers.items()}
        for name, titles in CONTENDERS.items():
            for title, result in zip(titles, results[name], strict=True):
                measure.check(result, results["onnxruntime"][0], title, "ONNX Runtime")
        turns = [
            np.concatenate([call(single_calls, calls) for call in workers.values()])
            for _ in tqdm(range(ROUNDS), "Timing", leave=False, disable=None)
        ]
    medians, tails = np.percentile(np.hstack(turns), [50, 99], axis=1) * 1e6
    peer = medians[-len(CONTENDERS["onnxruntime"]) :].min()
    print("\n| Single calls | Median | 99th percentile | That over ONNX Runtime's best median |")
    print("| --- | ---: | ---: | ---: |")
    titles = itertools.chain(*CONTENDERS.values())
    for title, median, tail in zip(titles, medians, tails, strict=True):
        print(f"| {title} | {median:.1f} µs | {tail:.1f} µs | {tail / peer:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps",
        type=int,
        default=1_000_000,
        help="the length of the stream whose memory is watched; each timed one takes a tenth of "
        "that (default: 1000000)",
    )
    steps = parser.parse_args().steps
    if steps < 10 * ROUNDS:
        parser.error(f"--steps must be at least {10 * ROUNDS}")
    measure.confine(1)
    report_memory(steps // ROUNDS)
    report_silence(steps // (10 * ROUNDS))
    report_latency(steps // (10 * ROUNDS))


if __name__ == "__main__":
    main()
