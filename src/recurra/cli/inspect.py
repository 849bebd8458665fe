"""`recurra inspect`: what a model file holds."""

from collections.abc import Mapping
from typing import Any

import click
import optree

from recurra import loading
from recurra.cli import onnx_sessions, output
from recurra.cli.failures import alternatives, argument, explained
from recurra.cli.options import Source, json_flag, takes_source
from recurra.cli.output import Report, say
from recurra.errors import ChoiceError, ConversionError, RecurraError
from recurra.files import reading
from recurra.files.contents import CellData, Contents, Found
from recurra.layer_options import DEFAULTS, SIZES, unusual
from recurra.stacks import BuiltIn


@click.command()
@takes_source
@json_flag
def inspect(source: Source, as_json: bool) -> None:
    """List the recurrent layers of MODEL, and the tensors beside them."""
    path = source.path
    with output.progress(f"Reading {path.name}"):
        with reading.opened(path, source.dialect) as contents:
            layers = contents.layers
            if source.name is not None or (source.keywords and not layers):
                layers = [loading.chosen(contents, source.name, path.name)]
            taken = {name for found in layers for name in found.tensors}
            report: Report = {
                "file": str(path),
                "format": contents.format,
                "layers": [_entry(source, contents, each, len(layers) == 1) for each in layers],
                "left_behind": [name for name in contents.tensors if name not in taken],
            }
        if reading.format_of(path) is reading.ONNX:
            report |= _session(source)
    output.show(report, as_json, _describe)


def _session(source: Source) -> Report:
    """A model that ONNX Runtime refuses may still have layers to show."""
    try:
        return {"nodes": onnx_sessions.nodes(onnx_sessions.ours(source.path)), "refusal": None}
    except Exception as error:
        if (refusal := explained(error)) is None:
            raise
        return {"nodes": [], "refusal": " ".join(refusal.split())}


def _entry(source: Source, contents: Contents, found: Found, is_alone: bool) -> Report:
    entry: Report = {"name": found.name, "dialect": found.dialect}
    entry |= dict.fromkeys(("cell", *SIZES, "parameters", "reason")) | {"options": {}}
    needs: list[ChoiceError] = []
    try:
        entry |= _guessing(source, contents, found, needs)
    except RecurraError as error:
        if is_alone and not isinstance(error, ConversionError):
            raise
        entry["reason"] = explained(error)
    entry["needs"] = [
        {"keyword": x.keyword, "choices": x.choices, "cause": x.cause, "pass": alternatives(x)}
        for x in needs
    ]
    if needs:  # What followed from a guess is not the file's word.
        guessed = {each.keyword for each in needs} | {"reset_after"}
        entry["options"] = {k: v for k, v in entry["options"].items() if k not in guessed}
        entry["cell"] = None if "cell" in guessed else entry["cell"]
    return entry


def _guessing(source: Source, contents: Contents, found: Found, needs: list[ChoiceError]) -> Report:
    """Take the first of each choice, to learn the sizes and whatever else is needed."""
    try:
        return _facts(contents, found, source.keywords)
    except ChoiceError as error:
        if error.keyword in source.keywords or any(x.keyword == error.keyword for x in needs):
            raise
        needs.append(error)
        if error.keyword != "dialect":
            keywords = source.keywords | {error.keyword: error.choices[0]}
            return _guessing(source._replace(keywords=keywords), contents, found, needs)
    with source._replace(name=found.name, dialect=found.dialect).opened() as reopened:
        return _guessing(source, *reopened, needs)


def _facts(contents: Contents, found: Found, keywords: Mapping[str, Any]) -> Report:
    layer = loading.layer_of(contents, found, keywords)
    if isinstance(layer, BuiltIn):
        options = layer.options
        sizes = {name: options.pop(name) for name in SIZES}
        facts = {"cell": type(layer).__name__, **sizes, "options": options}
        return facts | {"parameters": sum(each.size for each in layer.params.values())}
    data = found.read(keywords)
    assert isinstance(data, CellData)
    return {
        "cell": "custom",
        "options": {"batch_first": data.batch_first, "dtype": layer.dtype.name},
        "parameters": sum(getattr(each, "size", 0) for each in optree.tree_leaves(data.params)),
    }


def _describe(report: Report) -> None:
    layers = report["layers"]
    count = f"{len(layers) or 'no'} recurrent layer{'s' * (len(layers) != 1)}"
    say(f"{report['file']}: {report['format']}, {count}")
    if layers:
        say()
        headings = ["name", "dialect", "cell", "input", "hidden", "layers", "parameters", "options"]
        output.table(headings, map(_row, layers))
    say()
    for layer in layers:
        title = layer["name"] or "The layer"
        for need in layer["needs"]:
            say(f"{title} needs {need['pass']}: {need['cause']}.")
        if layer["reason"]:
            say(f"{title} cannot be loaded: {layer['reason']}")
    if len(layers) > 1:
        say(f"Pick one as in: {argument('name', layers[0]['name'])}")
    output.say_left_behind(report["left_behind"])
    if report.get("nodes"):
        say()
        onnx_sessions.show_nodes(report["nodes"])
    if report.get("refusal"):
        say(f"The whole model cannot run. {report['refusal']}")


def _row(layer: Report) -> list[object]:
    cell, given = str(layer["cell"]).lower(), layer["options"]
    shown = unusual(cell, given) if cell in DEFAULTS else {k: v for k, v in given.items() if v}
    options = [name if value is True else f"{name}={value}" for name, value in shown.items()]
    count = layer["parameters"] and f"{layer['parameters']:,}"
    facts = [layer[each] for each in ("name", "dialect", "cell", *SIZES)]
    return [*("-" if each in (None, "") else each for each in (*facts, count)), ", ".join(options)]
