"""What a frozen layer is made of, as plain nests of numbers, text and arrays, with no machine code.

Pickles and saved files hold this, so a change to it needs a new `FORMAT` and a reader for the old.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import optree

from recurra import description
from recurra.arguments import Expected
from recurra.arrays import numeric_array, switch
from recurra.backends.interpreter import Interpreter
from recurra.compiler.trace import Signature
from recurra.conventions import Conventions
from recurra.errors import ArgumentError
from recurra.nests import Layout, Nest
from recurra.network import Model, Setting, network_of
from recurra.sequences import TIME_MAJOR

FORMAT = 1
_SWITCHES = ("batch_first", "lists_are_ragged", "bidirectional", "reverse", "flips", "repeats")


def write(conventions: Conventions, models: Sequence[Model], title: str) -> dict[str, Any]:
    dtype, _, layers, _ = conventions.expected
    setting = Setting(Interpreter(), dtype, TIME_MAJOR, layers, casts=True)

    def model(each: Model) -> dict[str, Any]:
        trees = (*(layout.tree for layout in each.network.signature), each.outputs)
        return {
            "network": description.write(each.network, setting),
            "nests": [tree.unflatten(range(tree.num_leaves)) for tree in trees],
            "weights": each.weights(dtype),
        }

    return {
        "format": FORMAT,
        "title": title,
        "default_state": conventions.default_state,
        **{name: getattr(conventions, name) for name in _SWITCHES},
        "models": list(map(model, models)),
    }


def read(data: Mapping[str, Any]) -> tuple[Conventions, list[Model], str]:
    """It checks all that kernels assume, since the data may come from a file."""
    if (version := data["format"]) != FORMAT:
        raise ArgumentError(f"a frozen layer has format {version!r}. Upgrade Recurra to run it.")
    models, expectations = zip(*map(_model, data["models"]), strict=True)
    (expected,) = set(expectations)
    state = data["default_state"]
    if state is not None and Nest.of("state", state).layout() != expected.state:
        raise ArgumentError("a frozen layer's state does not fit its network.")
    switches = {name: switch(name, data[name]) for name in _SWITCHES}
    conventions = Conventions(expected, default_state=state, **switches)
    return conventions.snapshot(expected.dtype), list(models), str(data["title"])


def _model(data: Mapping[str, Any]) -> tuple[Model, Expected]:
    flat, setting = description.read(data["network"], Interpreter())
    *trees, outputs = map(optree.tree_structure, data["nests"])
    layouts = (Layout(tree, x.widths) for tree, x in zip(trees, flat.signature, strict=True))
    signature = Signature(*layouts)
    weights = [numeric_array("a weight", each) for each in data["weights"]]
    counts = [*(len(each.widths) for each in signature), len(flat.output_widths)]
    if counts != [each.num_leaves for each in (*trees, outputs)]:
        raise ArgumentError("a frozen layer's nests do not fit its network.")
    if [each.shape for each in weights] != [each.shape for each in flat.weight_formals]:
        raise ArgumentError("a frozen layer's weights do not have the shapes of its network.")
    model = Model(network_of(flat.stacks, signature), weights, Nest.of("params", None), outputs)
    return model, Expected(setting.dtype, signature.state, setting.layers)
