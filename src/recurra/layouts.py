"""How a cell's weights are stored, as data. The built-in cells store theirs as PyTorch does.

Every dialect's array, read flat, is one or more parts laid end to end, and each part holds a block
for each of some gates. A GRU's gates are r, u and c (reset, update, candidate), an LSTM's are i, f,
g and o (input, forget, candidate, output), and a plain RNN has only h.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from recurra.language import concatenate, split
from recurra.sizes import HIDDEN, INPUT, OUTPUT, Sizes, evaluate

# The shape of one gate's block in each role. A matrix is [in, out].
BLOCKS: dict[str, Sizes] = {
    "input": (INPUT, HIDDEN),
    "recurrent": (OUTPUT, HIDDEN),
    "input bias": (HIDDEN,),
    "recurrent bias": (HIDDEN,),
    "peephole": (HIDDEN,),
    "projection": (HIDDEN, OUTPUT),
}


class Part(NamedTuple):
    """Some gates' blocks side by side; if it is `transposed`, that matrix is stored [out, in]."""

    role: str
    gates: str
    transposed: bool = False

    @property
    def shape(self) -> Sizes:
        *depth, width = BLOCKS[self.role]
        shape = (*depth, len(self.gates) * width)
        return shape[::-1] if self.transposed else shape


class Stored(NamedTuple):
    shape: Sizes
    parts: tuple[Part, ...]
    optional: bool = False


@dataclass(frozen=True, eq=False)
class WeightLayout:
    """Arrays by name. If inputs come `projected` already, that is the order of their gates."""

    arrays: Mapping[str, Stored]
    projected: str = ""

    def names(self, *roles: str) -> list[str]:
        """Those of the required arrays, and of the optional ones that have one of these roles."""
        return [
            name
            for name, stored in self.arrays.items()
            if not stored.optional or stored.parts[0].role in roles
        ]

    @property
    def roles(self) -> set[str]:
        return {part.role for stored in self.arrays.values() for part in stored.parts}

    def without(self, role: str) -> WeightLayout:
        kept = {name: each for name, each in self.arrays.items() if each.parts[0].role != role}
        return WeightLayout(kept, self.projected)

    def with_projection(self, bias: bool) -> WeightLayout:
        """With the weights of the layer that projects the inputs."""
        arrays = {"input_weight": stored_alone("input", self.projected), **self.arrays}
        # The operator's own bias is the input's. With these cells, both add up to the same.
        biases = {"input_bias": stored_alone("recurrent bias", self.projected)} if bias else {}
        return WeightLayout(arrays | biases)


def stored_alone(
    role: str, gates: str, *, transposed: bool = False, optional: bool = False
) -> Stored:
    part = Part(role, gates, transposed)
    return Stored(part.shape, (part,), optional)


def both_biases(gates: str) -> tuple[Part, Part]:
    return Part("input bias", gates), Part("recurrent bias", gates)


def _torch(gates: str, **more: Stored) -> WeightLayout:
    return WeightLayout(
        {
            "weight_ih": stored_alone("input", gates, transposed=True),
            "weight_hh": stored_alone("recurrent", gates, transposed=True),
            "bias_ih": stored_alone("input bias", gates, optional=True),
            "bias_hh": stored_alone("recurrent bias", gates, optional=True),
            **more,
        }
    )


def _torch_lstm(gates: str) -> WeightLayout:
    """Peepholes and coupled gates are Recurra's additions."""
    return _torch(
        gates,
        weight_hr=stored_alone("projection", "h", transposed=True, optional=True),
        **{
            f"peephole_{g}": stored_alone("peephole", g, optional=True)
            for g in gates.replace("g", "")
        },
    )


TORCH_RNN, TORCH_GRU = _torch("h"), _torch("ruc")
TORCH_LSTM, TORCH_COUPLED_LSTM = _torch_lstm("ifgo"), _torch_lstm("igo")


class Gated:
    """A block for each of some gates, in as few pieces as they came in, which traces faster."""

    def __init__(self, pieces: dict[str, Any]) -> None:
        self.pieces = pieces  # By their gates.

    def __add__(self, other: Gated) -> Gated:
        mine, theirs = self.pieces, other.pieces
        if not theirs.keys() <= mine.keys():
            mine, theirs = self.split(), other.split()
        return Gated(mine | {gates: mine[gates] + piece for gates, piece in theirs.items()})

    def split(self) -> dict[str, Any]:
        return {
            gate: block
            for gates, piece in self.pieces.items()
            for gate, block in zip(gates, split(piece, len(gates)), strict=True)
        }


class Weights:
    """Arrays in some layout, traced or not, seen by role and gate. Nothing is copied."""

    def __init__(
        self, layout: WeightLayout, arrays: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> None:
        self._projected = layout.projected
        self._roles: dict[str, dict[str, Any]] = {role: {} for role in BLOCKS}
        for name, stored in layout.arrays.items():
            if (array := arrays.get(name)) is not None:
                for part, piece in zip(stored.parts, _cut(stored, array, sizes), strict=True):
                    self._roles[part.role][part.gates] = piece.T if part.transposed else piece

    def __getitem__(self, role: str) -> Gated:
        return Gated(self._roles[role])

    def linear(self, role: str, row: Any) -> Gated:
        """A row times the "input" or "recurrent" weights, plus their bias."""
        if role == "input" and self._projected:
            products = {self._projected: row}
        else:
            products = {gates: row @ matrix for gates, matrix in self._roles[role].items()}
        return Gated(products) + self[f"{role} bias"]


def _cut(stored: Stored, array: Any, sizes: Mapping[str, int]) -> list[Any]:
    if len(stored.parts) == 1 and len(stored.shape) == len(BLOCKS[stored.parts[0].role]):
        return [array]
    shapes = [evaluate(part.shape, sizes) for part in stored.parts]
    flat = split(array.ravel(), [math.prod(shape) for shape in shapes])
    return [piece.reshape(shape) for piece, shape in zip(flat, shapes, strict=True)]


def assemble(
    stored: Stored, blocks: Mapping[tuple[str, str], Any], sizes: Mapping[str, int]
) -> Any:
    """A new array, from blocks by role and gate."""
    pieces = [
        concatenate([blocks[part.role, gate].T for gate in part.gates], 0)
        if part.transposed
        else concatenate([blocks[part.role, gate] for gate in part.gates])
        for part in stored.parts
    ]
    return concatenate([each.ravel() for each in pieces]).reshape(evaluate(stored.shape, sizes))
