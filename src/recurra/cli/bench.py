"""`recurra bench`: a model under Recurra, beside ONNX Runtime alone."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from recurra.arrays import Shape
from recurra.cli import array_files, made_up, measuring, onnx_sessions, options, output
from recurra.cli.options import FILE, Source, json_flag, takes_source
from recurra.cli.output import Report, say
from recurra.errors import ConversionError
from recurra.onnx_attributes import KINDS
from recurra.stacks import LSTM, BuiltIn

_MOST_PROFILED_RUNS = 20


@click.command()
@takes_source
@click.option("--inputs", type=FILE, help="An npy or npz file. Without one, inputs are made up.")
@click.option("--dim", "axes", multiple=True, metavar="AXIS=SIZE", help="An open axis's size.")
@click.option("--shape", "shapes", multiple=True, metavar="INPUT=1,2,3", help="An input's shape.")
@click.option(
    "--threads", type=click.IntRange(1, 1024), default=1, show_default=True, help="For each side."
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=3.0,
    show_default=True,
    help="Roughly how long to spend timing.",
)
@json_flag
def bench(
    source: Source,
    inputs: Path | None,
    axes: Sequence[str],
    shapes: Sequence[str],
    threads: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Time MODEL under Recurra and under ONNX Runtime alone.

    An ONNX model runs whole. Of any other file, or with --name, the recurrent layer is compared.
    """
    if inputs and (axes or shapes):
        raise click.UsageError("--dim and --shape are for made-up inputs, but --inputs was given.")
    if not math.isfinite(seconds):
        raise click.UsageError(f"--seconds is {seconds}, expected a finite number.")
    sizes = made_up.Sizes(
        {name: _size("--dim", text) for name, text in options.pairs("--dim", axes).items()},
        {name: _shape(text) for name, text in options.pairs("--shape", shapes).items()},
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        output.progress(f"Loading {source.path.name}") as announce,
    ):
        if source.is_whole_onnx_model():
            model, layer = source.path, None
        else:
            layer = _export(source, inputs, model := Path(folder, "layer.onnx"))
        report = _compare(model, inputs or sizes, threads, seconds, announce)
    output.show({"file": str(source.path), "layer": layer, **report}, as_json, _describe)


def _size(option: str, text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**31:
        raise click.UsageError(f"{option} has {text!r}, expected a size from 1 to {2**31 - 1}.")
    return int(text)


def _shape(text: str) -> Shape:
    return tuple(_size("--shape", each) for each in text.split(",")) if text else ()


def _export(source: Source, inputs: Path | None, model: Path) -> str:
    layer = source.layer()
    if not isinstance(layer, BuiltIn):
        raise ConversionError("ONNX Runtime has no node for a cell of your own to be timed beside.")
    if layer.dtype != "float32":
        raise ConversionError(
            f"ONNX Runtime has no recurrent nodes in {layer.dtype}. Pass --set dtype=float32."
        )
    optional = ["h0", *["c0"] * isinstance(layer, LSTM), "lengths"]
    given = array_files.read(inputs, ["x"], optional) if inputs else {}
    try:
        layer.save(model, state="h0" in given or "c0" in given, lengths="lengths" in given)
    except ConversionError as error:
        raise ConversionError(f"ONNX Runtime cannot run this layer: {error}") from None
    return repr(layer)


def _compare(
    model: Path,
    inputs: Path | made_up.Sizes,
    threads: int,
    seconds: float,
    announce: Callable[[str], None],
) -> Report:
    ours, theirs = onnx_sessions.ours(model, threads), onnx_sessions.plain(model, threads)
    profile = partial(measuring.profile, model, threads)
    if isinstance(inputs, Path):
        feed = onnx_sessions.feed(inputs, theirs)
        values = dict.fromkeys(feed, f"from {inputs.name}")
    else:
        announce("Making up inputs")
        feed, values = made_up.inputs(theirs.get_inputs(), inputs, partial(profile, runs=1))
    announce("Comparing outputs")
    expected = onnx_sessions.outputs(theirs, feed)
    difference = measuring.largest_difference(onnx_sessions.outputs(ours, feed), expected)
    calls = [partial(session.run, None, feed) for session in (ours, theirs)]
    our_time, their_time = measuring.median_seconds(calls, seconds, threads, announce)
    announce("Profiling ONNX Runtime")
    seen = profile(feed, max(2, min(_MOST_PROFILED_RUNS, int(seconds / 4 / their_time))))
    return {
        "threads": threads,
        "inputs": [each | {"values": values[each["name"]]} for each in output.summaries(feed)],
        "steps": seen.steps or None,
        "batch": seen.batch or None,
        "nodes": onnx_sessions.nodes(ours),
        "uses_kernels": ours.uses_kernels(feed),
        "largest_difference": difference,
        "onnx_runtime_seconds": their_time,
        "recurra_seconds": our_time,
        "speed_up": their_time / our_time,
        "recurrent_share": seen.share,
        "ceiling": 1 / (1 - seen.share) if seen.share < 1 else math.inf,
    }


def _describe(report: Report) -> None:
    threads, ceiling = report["threads"], report["ceiling"]
    subject = f"only its layer {report['layer']}" if report["layer"] else "the whole model"
    say(f"{report['file']}: {subject}, on {threads} thread{'s' * (threads > 1)}")
    if report["inputs"]:
        say()
        output.table_of(report["inputs"], "input")
    if report["nodes"]:
        say()
        onnx_sessions.show_nodes(report["nodes"])
    say()
    rows = [
        ("Largest difference", f"{report['largest_difference']:.2g}"),
        ("ONNX Runtime", _duration(report["onnx_runtime_seconds"])),
        ("Recurra", _duration(report["recurra_seconds"])),
        ("Speed-up", f"{report['speed_up']:.2f}x"),
        ("Recurrent share", f"{report['recurrent_share']:.0%} of ONNX Runtime's time"),
        ("Ceiling", f"{ceiling:.2f}x if that took no time" if ceiling < math.inf else "none"),
    ]
    if report["steps"]:
        rows.insert(0, ("Sequence", f"length {report['steps']}, batch {report['batch']}"))
    output.table(["", ""], rows)
    if not any(node["taken"] for node in report["nodes"]):
        say("Recurra takes no node of this model, so both times are ONNX Runtime's.")
    elif not report["uses_kernels"]:
        say("Calls of this size are too small to gain, so they go whole to ONNX Runtime.")
    if any(node["operator"] not in KINDS for node in report["nodes"]):
        say("The share counts only RNN, GRU and LSTM nodes.")


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
