"""Time recurra.ops against the unfrozen engine, and against real Paddle and TensorFlow."""

import argparse

from benchmarks.measure import confine, keep_freed_memory
from benchmarks.operators.cases import SHAPES, Case, Shape, cases
from benchmarks.operators.measure import measure
from benchmarks.report import duration, machine, markdown

UPSTREAM = ("paddle", "tensorflow")
# What an operator may cost: this many times the engine, and this many seconds more.
FACTOR, ALLOWANCE = 1.15, 20e-6


def shape(text: str) -> Shape:
    return SHAPES.get(text) or Shape(*map(int, text.split(",")))


def table(times: dict[Case, dict]) -> str:
    def row(case: Case, seconds: dict) -> list[str]:
        ours, engine, theirs = (seconds.get(name) for name in ("operator", "engine", case.dialect))
        share = f"{ours / (FACTOR * engine + ALLOWANCE):.0%}"
        upstream = [duration(theirs), f"{theirs / ours:.2f}x"] if theirs else ["", ""]
        return [case.name, duration(ours), duration(engine), share, *upstream]

    titles = ["Operator", "Time", "Engine", "Share of budget", "Upstream", "Ratio"]
    columns = zip(*(row(*each) for each in times.items()), strict=True)
    return markdown(dict(zip(titles, map(list, columns), strict=True)), left={"Operator"})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add("--shape", type=shape, action="append", help="small, large or STEPS,BATCH,INPUT,HIDDEN")
    add("--only", default="", metavar="TEXT", help="the operators with this in their name")
    add("--no-upstream", action="store_true", help="leave out Paddle and TensorFlow")
    add("--rounds", type=int, default=5, help="default: 5")
    options = parser.parse_args()
    shapes = options.shape or SHAPES.values()
    chosen = [case for each in shapes for case in cases(each) if options.only in case.name]
    if not chosen or options.rounds < 1:
        parser.error("--only must match an operator, and --rounds be at least 1")

    confine(1)
    keep_freed_memory()
    times = measure(chosen, () if options.no_upstream else UPSTREAM, options.rounds)
    for each in shapes:
        print(f"## {each}\n\n{table({x: times[x] for x in chosen if x.shape == each})}\n")
    print(f"{machine(1)}. The budget is {FACTOR}x the engine and {duration(ALLOWANCE)}.")


if __name__ == "__main__":
    main()
