"""The main benchmark's method: check the contenders, then time them in alternating rounds."""

import math
from contextlib import ExitStack
from importlib import import_module

import numpy as np
from tqdm import tqdm

from benchmarks.measure import check, prepared, take_turn, worker
from benchmarks.operators.cases import Case


def prepare(contender: str, case: Case) -> list[np.ndarray]:
    """Compile a case in a worker. Returns what each of the contender's settings computes."""
    settings = list(import_module(f"benchmarks.operators.{contender}").settings(case))
    prepared[contender, case] = [run for run, _ in settings]
    return [read(run()) for run, read in settings]


def measure(chosen: list[Case], peers: tuple[str, ...], rounds: int) -> dict[Case, dict]:
    times = {
        case: dict.fromkeys(["operator", "engine", *{case.dialect}.intersection(peers)], math.inf)
        for case in chosen
    }
    with ExitStack() as stack:
        workers = {name: stack.enter_context(worker()) for name in ("operator", *peers)}
        # One process for both, so that they differ in nothing but the call.
        workers["engine"] = workers["operator"]
        for case in tqdm(chosen, "Compiling and checking", leave=False, disable=None):
            results = [
                (name, x) for name in times[case] for x in workers[name](prepare, name, case)
            ]
            (_, ours), *others = results
            for name, theirs in others:
                check({"result": ours}, {"result": theirs}, case.name, name)
        for case in tqdm(chosen * rounds, "Timing", leave=False, disable=None):
            for name, best in times[case].items():
                times[case][name] = min(best, workers[name](take_turn, (name, case)))
    return times
