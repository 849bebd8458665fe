"""Time every interface of Recurra against the peers and the machine's limit, on fresh shapes."""

import argparse
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import arguments
from benchmarks.contenders import INTERFACES, can_run
from benchmarks.measure import keep_freed_memory
from benchmarks.sweep import scaling, shapes, tables
from benchmarks.sweep.points import panels
from benchmarks.sweep.run import Run, take
from benchmarks.workloads import WORKLOADS, parse_shape

# The map has a panel for each of these. JAX is timed only when it is asked for by name.
USUAL = [name for name in INTERFACES if name != "jax"]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sweep", description=__doc__, epilog=shapes.BUDGET
    )
    add = parser.add_argument
    add("--seed", type=int, default=0, help="default: 0")
    add("--count", type=int, default=40, help="shapes to draw; default: 40")
    add("--workloads", action="store_true", help="time the main benchmark's rows, and draw none")
    arguments.add_shared(parser)
    through = f"Recurra's callers; default: {','.join(USUAL)}, or numpy with --scaling"
    add("--through", **arguments.names_among(INTERFACES), help=through)
    add("--scaling", action="store_true", help="Recurra on --threads against itself on one")
    add("--json", type=Path, metavar="PATH", help="save the times")
    add("--from", type=Path, metavar="PATH", dest="saved", help="report on saved times")
    add("--map", type=Path, metavar="PATH", help="draw the points to an .svg or .png file")
    return parser


def fresh_run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Run:
    if options.scaling:
        if options.threads < 2 or options.contenders:
            parser.error("--scaling needs --threads 2 or more, and takes no --contenders")
        options.contenders, options.through = [["recurra"]], options.through or [["numpy"]]
    options.through = options.through or [USUAL]
    if options.count < 1:
        parser.error("--count must be at least 1")
    peers = [name for name in arguments.contenders(parser, options) if name != "recurra"]
    interfaces = arguments.chosen(options.through, INTERFACES)
    given = [row for modes in options.shape for row in modes] + WORKLOADS * options.workloads
    drawn = [] if given else shapes.draw(options.seed, options.count)
    rows = dict.fromkeys(given + [row for text in drawn for row in parse_shape(text)])
    rows = [row for row in rows if options.mode in (None, row.mode)]
    rows = [row for row in rows if any(can_run(INTERFACES[name], row) for name in interfaces)]
    if not rows:
        parser.error("no shape can run in this mode through these interfaces")

    if not options.stock_allocator:
        keep_freed_memory()
    run = take(rows, interfaces, peers, options)
    origin = [f"{len(drawn)} shapes from seed {options.seed}.", shapes.BUDGET] if drawn else []
    return replace(run, conditions=origin + run.conditions)


def saved_run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Run:
    reporting = ("saved", "mode", "through", "json", "map")
    for name, value in vars(options).items():
        if name not in reporting and value != parser.get_default(name):
            parser.error(f"--from times nothing, so it takes no --{name.replace('_', '-')}")
    try:
        run = Run.load(options.saved)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--from expects a file that --json wrote: {error}")
    times = {row: each for row, each in run.times.items() if options.mode in (None, row.mode)}
    return replace(run, times=times)


def main():
    parser = make_parser()
    options = parser.parse_args()
    if options.map and options.map.suffix not in (".svg", ".png"):
        parser.error("--map must end in .svg or .png")
    if options.map and not find_spec("matplotlib"):
        parser.error("--map needs matplotlib")
    run = saved_run(parser, options) if options.saved else fresh_run(parser, options)
    interfaces = arguments.chosen(options.through, INTERFACES)
    if not panels(run, interfaces):
        parser.error("the run has no points in this mode through these interfaces")

    if options.json:
        run.save(options.json)
    print((scaling if run.scaling else tables).report(run, interfaces), end="\n\n")
    print("\n".join(run.conditions))
    if options.map:
        from benchmarks.sweep.picture import draw_map  # Matplotlib is slow to import.

        draw_map(run, interfaces, options.map)


if __name__ == "__main__":
    main()
