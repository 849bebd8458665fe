"""The `recurra` command."""

import click

import recurra
from recurra.cli import bench, convert, inspect, run
from recurra.cli.failures import OneLineGroup


@click.group(
    cls=OneLineGroup,
    commands=[inspect.inspect, run.run, convert.convert, bench.bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(recurra.__version__, message="recurra %(version)s")
def main() -> None:
    """Inspect, run, convert and time the recurrent layers of a model file."""
