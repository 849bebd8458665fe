"""`recurra convert`: a file's recurrent layer in another format."""

from pathlib import Path

import click

from recurra import loading
from recurra.cli import array_files, options, output
from recurra.cli.bare_weights import bare_weights
from recurra.cli.options import FILE, Source, json_flag, takes_source
from recurra.cli.output import Report, say
from recurra.dialects import DIALECTS
from recurra.errors import ArgumentError, ConversionError
from recurra.files.writing import suffix_among
from recurra.stacks import BuiltIn

# Under PyTorch's names, our own variants would load as PyTorch's.
_TARGETS = [name for name in DIALECTS if name != "recurra"]


@click.command()
@takes_source
@click.argument("out", type=FILE)
@click.option("--to", "target", type=click.Choice(_TARGETS), help="The layout of an .npz.")
@click.option("--state", is_flag=True, help="Give an .onnx the inputs h0 and, for an LSTM, c0.")
@click.option("--lengths", is_flag=True, help="Give an .onnx the input lengths.")
@json_flag
def convert(
    source: Source, out: Path, target: str | None, state: bool, lengths: bool, as_json: bool
) -> None:
    """Write the recurrent layer of MODEL in another format.

    OUT ends in .safetensors, .onnx or .npz. Nothing else of the model is kept.
    """
    suffix = suffix_among("OUT", out, ".safetensors", ".onnx", ".npz")
    if suffix == ".npz" and target is None:
        raise click.UsageError(f"an .npz needs --to, with one of: {', '.join(_TARGETS)}.")
    if suffix != ".npz" and target is not None:
        raise click.UsageError(f"--to is for an .npz. A {suffix} file has a layout of its own.")
    if suffix != ".onnx" and (state or lengths):
        raise click.UsageError("--state and --lengths add inputs to an .onnx file only.")
    path, attributes, notes = source.path, {}, list[str]()
    with output.progress(f"Converting {path.name}"):
        with source.opened() as (contents, found):
            layer = loading.layer_of(contents, found, source.keywords)
        if not isinstance(layer, BuiltIn):
            raise ConversionError(f"{path.name} holds a cell of your own, which has no other form.")
        if options.is_same_file(out, path):
            raise ArgumentError(
                f"OUT is {path.name} itself, which would lose all but its recurrent layer. "
                "Choose another OUT."
            )
        notes += source.notes()
        if target is None:
            layer.save(out, state=state, lengths=lengths)
        else:
            weights, differences = bare_weights(layer, target)
            attributes, notes = weights.attributes, notes + differences
            array_files.write_npz(out, weights)
    report = {
        "file": str(out),
        "name": found.name,
        "layer": repr(layer),
        "dialect": target,
        "attributes": attributes,
        "left_behind": layer.left_behind,
        "notes": notes,
    }
    output.show(report, as_json, _describe)


def _describe(report: Report) -> None:
    say(f"Wrote {report['file']}: {report['layer']}")
    if told := ", ".join(f"{name}={value!r}" for name, value in report["attributes"].items()):
        say(f"{DIALECTS[report['dialect']].title} must be told: {told}")
    for note in report["notes"]:
        say(note)
    output.say_left_behind(report["left_behind"])
