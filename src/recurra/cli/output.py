"""What the commands print. Names come from files, so all of it is shown as plain text."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import click
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from recurra.arrays import Array

Report: TypeAlias = dict[str, Any]

_MOST_LISTED = 8
_UNWRAPPED = 10_000  # Columns, for a pipe or a file.


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show(report: Report, as_json: bool, describe: Callable[[Report], None]) -> None:
    if as_json:
        click.echo(json.dumps(_finite(report), indent=2, allow_nan=False))
    else:
        describe(report)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say(line: str = "") -> None:
    click.echo(printable(line))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(each, overflow="fold") for each in headings)
    grid = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        grid.add_row(*(Text(printable(str(each))) for each in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        console.print(grid)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def say_left_behind(names: Sequence[str]) -> None:
    say(f"Tensors left behind: {listed(names) or 'none'}.")


def summaries(arrays: Mapping[str, Array]) -> list[Report]:
    return [{"name": k, "dtype": x.dtype.name, "shape": list(x.shape)} for k, x in arrays.items()]


def table_of(records: Sequence[Report], first_heading: str) -> None:
    """One column for each of their keys."""
    table([first_heading, *list(records[0])[1:]], ([*each.values()] for each in records))


@contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """One line on a terminal's stderr. No thread redraws it, since that would disturb timings."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:

        def announce(activity: str) -> None:
            live.update(Text(f"{printable(activity)}..."), refresh=True)

        announce(activity)
        yield announce
