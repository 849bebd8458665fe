"""The method: a process for each contender, a check against PyTorch, then alternating rounds."""

import math
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from multiprocessing import get_context
from time import perf_counter
from timeit import timeit

import numpy as np
from tqdm import tqdm

from benchmarks import peak
from benchmarks.contenders import INTERFACES, TITLES, can_run
from benchmarks.workloads import Workload, make_data

Times = dict[Workload, dict[str, float]]  # Best seconds a call, by row and contender.

REFERENCE = "torch"
TOLERANCE = 1e-4  # Of an array's largest value. Float32 passes and bfloat16 does not.
TURN_SECONDS = 0.1  # What a setting gets in each round.
SAMPLE_SECONDS = 0.002  # Short calls are averaged over this long, to drown the clock's own cost.

prepared = {}  # In a worker: each row's calls, one for each setting.


def measure(rows: list[Workload], contenders: list[str], rounds: int, threads: int, through: str):
    """The best times, and the peak rate of one core in multiply-adds a second."""
    confine(threads)
    times = {row: {name: math.inf for name in contenders if can_run(name, row)} for row in rows}
    modules = {name: name for name in TITLES} | {"recurra": INTERFACES[through]}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(worker()) for name in {REFERENCE, *contenders}}
        for row in tqdm(rows, "Compiling and checking", leave=False, disable=None):
            results = {
                name: workers[name](prepare, modules[name], row, threads)
                for name in {REFERENCE, *times[row]}
            }
            for name, settings in results.items():
                for result in settings:
                    check(result, results[REFERENCE][0], f"{TITLES[name]} on {row.name}", "PyTorch")

        # Every round visits every row, so that a slow spell of the machine spoils no row outright.
        loop, multiply_adds = peak.compile_loop()
        loop_seconds = math.inf
        for row in tqdm(rows * rounds, "Timing", leave=False, disable=None):
            loop_seconds = min(loop_seconds, best_time(loop, TURN_SECONDS / 4))
            for name, best in times[row].items():
                times[row][name] = min(best, workers[name](take_turn, row))
    return times, multiply_adds / loop_seconds


def confine(threads: int) -> None:
    """Give the workers, which inherit this, the same cores and no more threads than those."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NPROC"):
        os.environ[name] = str(threads)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # These can force slower kernels.
        os.environ.pop(name, None)


def keep_freed_memory() -> None:
    """Stop glibc in the workers from returning large buffers to the system after every call.

    Faulting them in again doubles PyTorch's and JAX's times on the larger training rows, by an
    amount that depends on which rows ran before.
    """
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**34), MALLOC_ARENA_MAX="1")


@contextmanager
def worker():
    """Calls functions in a process that is stopped in between, so that its pools cannot spin."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leave no stopped worker behind.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        process = pool.submit(os.getpid).result()

        def call(function, *arguments):
            os.kill(process, signal.SIGCONT)
            result = pool.submit(function, *arguments).result()
            os.kill(process, signal.SIGSTOP)
            return result

        try:
            yield call
        finally:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


def prepare(contender: str, row: Workload, threads: int) -> list[dict[str, np.ndarray]]:
    """Compile a row in a worker. Returns what each of the contender's settings computes."""
    module = import_module(f"benchmarks.contenders.{contender}")
    prepared[row], results = [], []
    for run, read in module.settings(row, make_data(row), threads):
        prepared[row].append(run)
        outputs, rest = read(run())
        named = rest if row.training else dict(zip(("final h", "final c"), rest, strict=False))
        arrays = {"outputs": outputs, **named}
        results.append({name: np.asarray(array).copy() for name, array in arrays.items()})
    return results


def check(
    result: dict[str, np.ndarray], reference: dict[str, np.ndarray], who: str, whom: str
) -> None:
    for name, expected in reference.items():
        tolerance = TOLERANCE * np.abs(expected).max()
        message = f"{who} disagrees with {whom} about {name}"
        np.testing.assert_allclose(
            result[name], expected, rtol=0, atol=tolerance, err_msg=message, strict=True
        )


def take_turn(row: Workload) -> float:
    return min(best_time(run, TURN_SECONDS) for run in prepared[row])


def best_times(runs: dict, rounds: int) -> dict:
    """For calls that can share a process: the best time of each, over alternating rounds."""
    turns = [
        {key: best_time(run, TURN_SECONDS / 2) for key, run in runs.items()} for _ in range(rounds)
    ]
    return {key: min(turn[key] for turn in turns) for key in runs}


def best_time(run, seconds: float) -> float:
    deadline = perf_counter() + seconds
    best = timeit(run, number=1)  # Caches are cold, so at least one more sample follows.
    while True:
        calls = math.ceil(SAMPLE_SECONDS / best)
        best = min(best, timeit(run, number=calls) / calls)
        if perf_counter() > deadline:
            return best
