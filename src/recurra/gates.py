"""A layer's weights gate by gate, which is how they get from one dialect to another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recurra.arrays import Array
from recurra.dialects.variants import Dialect, Variant
from recurra.errors import ConversionError
from recurra.layouts import BLOCKS, Weights, assemble
from recurra.sizes import evaluate

# By role and gate. The update gate is the old state's share, and nothing is added at run time.
Blocks: TypeAlias = dict[tuple[str, str], Array]

_BIASES = ("input bias", "recurrent bias")
_LACKS = {"peephole": "peepholes", "projection": "projection"}


class Gates(NamedTuple):
    """A stack: for each layer, the blocks of one or both directions."""

    variant: Variant  # The one that they were read from.
    layers: list[list[Blocks]]

    @property
    def sizes(self) -> dict[str, int]:
        return _sizes(self.layers[0][0])

    def has(self, role: str, gate: str | None = None) -> bool:
        """Whether such a block would change the function."""
        return any(
            block.any() or role == "projection"
            for layer in self.layers
            for blocks in layer
            for (own, letter), block in blocks.items()
            if own == role and gate in (None, letter)
        )

    def variant_in(self, dialect: Dialect) -> Variant:
        """One that computes the same function."""
        source, title = self.variant, f"{dialect.title}'s {self.variant.cell.upper()}"
        alike = [each for each in dialect.variants if each.cell == source.cell]
        if not alike:
            raise ConversionError(f"{dialect.title} has no operator for the {source.cell.upper()}.")
        if not (alike := [each for each in alike if each.reset_after == source.reset_after]):
            ours, theirs = ("after", "before") if source.reset_after else ("before", "after")
            raise ConversionError(
                f"this GRU resets {ours} its recurrent product, and {title} resets {theirs} it. "
                "No weights make the two compute the same."
            )
        for role in filter(self.has, _LACKS):
            if not (alike := [each for each in alike if role in each.layout.roles]):
                raise ConversionError(f"{title} has no {_LACKS[role]}, which this one needs.")
        inside = source.reset_after and self.has("recurrent bias", "c")
        if inside and not (alike := [x for x in alike if "recurrent bias" in x.layout.roles]):
            raise ConversionError(
                f"this GRU adds a bias inside its reset product, and {title} has none there."
            )
        alike = [each for each in alike if source.coupled or not each.coupled]
        return next((each for each in alike if each.coupled == source.coupled), alike[0])


def read(variant: Variant, arrays: Mapping[str, Array], sizes: Mapping[str, int]) -> Blocks:
    weights = Weights(variant.layout, arrays, sizes)
    blocks = {(role, gate): x for role in BLOCKS for gate, x in weights[role].split().items()}
    if variant.coupled:
        # 1 - sigmoid(a) is sigmoid(-a), for a target that cannot couple its gates.
        blocks |= {(role, "f"): -x for (role, gate), x in blocks.items() if gate == "i"}
    return _adjusted(blocks, variant, 1)


def write(variant: Variant, blocks: Blocks) -> dict[str, Array]:
    layout, sizes, blocks = variant.layout, _sizes(blocks), dict(blocks)
    roles = {role for role, _ in blocks}
    roles |= set(_BIASES) if roles & set(_BIASES) else set()
    dtype, gates = next(iter(blocks.values())).dtype, [g for r, g in blocks if r == "input"]
    for role in (*_BIASES, "peephole"):
        zeros = np.zeros(evaluate(BLOCKS[role], sizes), dtype)
        blocks = {(role, gate): zeros for gate in gates} | blocks
    if "recurrent bias" not in layout.roles:
        for gate in gates:
            blocks["input bias", gate] = blocks["input bias", gate] + blocks["recurrent bias", gate]
    blocks = _adjusted(blocks, variant, -1)
    return {name: assemble(layout.arrays[name], blocks, sizes) for name in layout.names(*roles)}


def _adjusted(blocks: Blocks, variant: Variant, sign: int) -> Blocks:
    """From a variant's own meaning of the blocks, or with a negative `sign`, back to it."""
    changed: dict[tuple[str, str], Any] = {}
    if not variant.update_keeps:
        changed = {(role, gate): -x for (role, gate), x in blocks.items() if gate == "u"}
    if added := variant.attributes.get("forget_bias"):
        changed = {("input bias", "f"): blocks["input bias", "f"] + sign * added}
    return blocks | changed


def _sizes(blocks: Blocks) -> dict[str, int]:
    shapes = {role: block.shape for (role, _), block in blocks.items()}
    (width, hidden), (output, _) = shapes["input"], shapes["recurrent"]
    return {"input": width, "hidden": hidden, "output": output}
