"""Take the gradients of a run that saved what they need."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count
from typing import Any, NamedTuple, cast

import numpy as np
import optree

from recurra.arguments import Converter
from recurra.arrays import Array
from recurra.backends import threads
from recurra.backends.interface import Routine
from recurra.compiler.prologue import PrologueGradient
from recurra.errors import ArgumentError
from recurra.nests import NOTHING, Nest, leaves_up_to
from recurra.network import Model, Operand, Setting, Wanted
from recurra.ragged import Ragged
from recurra.sequences import BATCH_MAJOR, FRAME, RAGGED, TIME_MAJOR, Request, RowPlan


class Gradients(NamedTuple):
    """Each is nested and shaped like its argument, or None if it was not asked for.

    An array of integers has no gradient, and is None too. So is a `static` or `reset_state` that
    was not given.
    """

    params: Any
    inputs: Any
    state: Any
    static: Any
    reset_state: Any


EVERYTHING = frozenset(Gradients._fields)


def parse_wrt(
    wrt: str | Iterable[str] | None, fields: tuple[str, ...] = Gradients._fields
) -> frozenset[str]:
    if wrt is None:
        return frozenset(fields)
    names = frozenset([wrt] if isinstance(wrt, str) or not isinstance(wrt, Iterable) else wrt)
    if not names or not names.issubset(fields):
        raise ArgumentError(f"wrt is {wrt!r}, expected one or more of {fields}.")
    return names


def _checksum(array: Array) -> int:
    checksum, access = 0, cast("Any", [["readonly", "contig"]])
    pieces: Any = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], access)
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return checksum


class _Recipe(NamedTuple):
    """How to run backward for one set of cotangents, and where that leaves each gradient."""

    routine: Routine
    prologue: PrologueGradient
    derived: list[Operand]  # The params whose gradient the routine does not make as it stands.
    places: list[int]  # Of each leaf of `Gradients`, among those made, then those, then None.


class Derivative:
    """All that pullbacks of one kind share: which gradients they make, and how those are nested."""

    def __init__(
        self,
        model: Model,
        setting: Setting,
        wrt: frozenset[str],
        floats: tuple[bool, ...],
        resets: bool,
    ) -> None:
        self.model, self.setting = model, setting
        inputs, state, static = model.network.signature
        wrt = wrt if resets else wrt - {"reset_state"}
        trees = {"inputs": inputs.tree, "static": static.tree}
        trees |= {"state": state.tree, "reset_state": state.tree}
        fields = [name for name, tree in trees.items() for _ in range(tree.num_leaves)]
        made = [name in wrt and (not floats or floats[i]) for i, name in enumerate(fields)]
        # For each of the given arrays that gets a gradient, where that is among those made.
        self.made = {index: place for place, index in enumerate(compress(count(), made))}
        # The given arrays that `Gradients` has a leaf for, in its order.
        self.order = [
            i
            for name in Gradients._fields
            for i, each in enumerate(fields)
            if each == name and name in wrt
        ]
        self.params = model.params.leaves if "params" in wrt else []
        self.operands = frozenset([each.position for each in self.params if each])
        self.gradient = model.network.gradient(setting, Wanted(tuple(made), self.operands))
        # A copy of the inputs would grow with the steps, which checkpoints are there to avoid.
        self.borrowed = sum(self.gradient.arguments_read[: len(inputs.widths)]) * setting.checkpoint
        trees["params"] = model.params.tree
        self.tree = optree.treespec_namedtuple(
            Gradients(*[trees[name] if name in wrt else NOTHING for name in Gradients._fields])
        )
        self.results = optree.treespec_tuple([model.outputs, state.tree])
        self.nothing = self.results.unflatten([None] * self.results.num_leaves)
        self._recipes: dict[tuple[bool, ...], _Recipe] = {}

    def recipe(self, absent: tuple[bool, ...]) -> _Recipe:
        if (found := self._recipes.get(absent)) is not None:
            return found
        routine, prologue = self.gradient.backward(absent)
        derived: list[Operand] = []
        places, first = [], len(self.made)
        for each in self.params:
            if each is None:
                places.append(-1)
            elif each.position in prologue.direct and not each.transposed:
                places.append(first + prologue.direct[each.position])
            else:
                places.append(first + len(prologue.shapes) + len(derived))
                derived.append(each)
        places += [self.made.get(index, -1) for index in self.order]
        return self._recipes.setdefault(absent, _Recipe(routine, prologue, derived, places))


class Pullback:
    """Call it with the cotangents of (outputs, final state) to get `Gradients`.

    It owns a copy of every value that it needs, so it may be called late, and more than once.
    With checkpoints it borrows the inputs instead, and refuses to run if they have changed.
    """

    _checksums: Sequence[int] = ()
    _total: int | None = None  # Of ragged rows, which traced offsets do not tell.

    def __init__(
        self,
        derivative: Derivative,
        request: Request,
        given: Sequence[Array | None],
        weights: Sequence[Array],
        saved: object,
        ragged: Ragged | None,
        lasting: bool,
    ) -> None:
        self._derivative, self._saved, self._ragged = derivative, saved, ragged
        gradient, axes = derivative.gradient, derivative.setting.axes
        self._request = request
        # Cotangents must have the sizes of the forward run, which its inputs gave if nothing else.
        if request.batch is None and axes is not RAGGED:
            first: Any = given[0]
            steps = 1 if axes is FRAME else first.shape[axes is BATCH_MAJOR]
            self._request = request.with_sizes(steps, first.shape[axes is TIME_MAJOR])
        self._rows = [i for i in derivative.made if (x := given[i]) is not None and x.ndim == 1]
        self._kept: list[Any] = list(compress(given, gradient.arguments_read))
        self._weights, self._operands = list(compress(weights, gradient.weights_read)), {}
        for index in gradient.operands_read:
            self._operands[index] = derivative.model.operands[index].copy()
        if lasting:
            if borrowed := derivative.borrowed:
                self._checksums = list(map(_checksum, self._kept[:borrowed]))
            self._kept[borrowed:] = [x if x is None else x.copy() for x in self._kept[borrowed:]]
            self._weights = [each.copy() for each in self._weights]

    def __call__(self, d_outputs: Any = None, d_final: Any = None) -> Gradients:
        """None, for a whole cotangent or one of its arrays, means that the loss does not use it."""
        seeds = self._unchecked(d_outputs, d_final)
        return (seeds is not None and self.attempt(seeds)) or self._checked(d_outputs, d_final)

    def of_leaves(self, seeds: list[Any]) -> Gradients:
        """The same, from the leaves of both cotangents."""
        return self.attempt(seeds) or self._checked(*self._derivative.results.unflatten(seeds))

    def attempt(self, seeds: list[Any]) -> Gradients | None:
        """None, and no error, for leaves that would first need checking."""
        return self._run(seeds) if self._derivative.setting.backend.declines else None

    def _run(self, seeds: list[Any]) -> Gradients | None:
        derivative, absent, given = self._derivative, [], self._kept.copy()
        if self._checksums and self._checksums != [*map(_checksum, given[: derivative.borrowed])]:
            raise ArgumentError(
                "inputs has changed since vjp, and with checkpoint=True the pullback reads it "
                "again. Pass vjp a copy."
            )
        for seed in seeds:
            absent.append(seed is None)
            if seed is not None:
                given.append(seed)
        routine, prologue, derived, places = derivative.recipe(tuple(absent))
        made = routine(threads.chosen, self._saved, *self._request, *given, *self._weights)
        if made is None:
            return None
        found = [*made, *(self._derive(derived, prologue, made) if derived else ()), None]
        # The gradient of a row that was broadcast is the sum over the batch.
        for place in map(derivative.made.__getitem__, self._rows):
            with np.errstate(all="ignore"):
                found[place] = made[place].sum(axis=tuple(range(made[place].ndim - 1)))
        if self._ragged is not None:
            for index, place in derivative.made.items():
                if index < len(derivative.model.network.signature.inputs.widths):
                    found[place] = self._ragged.with_values(made[place])
        gradients: Any = derivative.tree.unflatten(map(found.__getitem__, places))
        return gradients  # type: ignore[no-any-return]

    def _unchecked(self, d_outputs: Any, d_final: Any) -> list[Any] | None:
        derivative, ragged = self._derivative, self._ragged
        if ragged is not None and type(d_outputs) is Ragged and d_outputs.offsets is ragged.offsets:
            d_outputs = d_outputs.values
        no_outputs, no_final = derivative.nothing
        both = (
            no_outputs if d_outputs is None else d_outputs,
            no_final if d_final is None else d_final,
        )
        return leaves_up_to(derivative.results, both)

    def _checked(self, d_outputs: Any, d_final: Any) -> Gradients:
        model, setting = self._derivative.model, self._derivative.setting
        sizes = self._request._replace(lengths=None, mask=None, resets=None)
        state, plan = model.network.signature.state, RowPlan.of(setting.axes, sizes, self._total)
        if model.outputs.is_leaf() and type(d_outputs) is tuple:
            raise ArgumentError(
                "d_outputs is a tuple. Pass two arguments: pullback(d_outputs, d_final)."
            )
        if model.outputs.is_leaf() and type(d_outputs) is list and plan.offsets is not None:
            d_outputs = Ragged.from_list(d_outputs)
        converter = Converter(plan, setting)
        outputs = Nest.like("d_outputs", d_outputs, model.outputs)
        seeds = converter.per_step(outputs, model.network.output_widths)
        seeds += converter.states(Nest.like("d_final", d_final, state.tree), state.widths)
        found = self._run(seeds)
        assert found is not None
        return found

    def _derive(
        self, params: list[Operand], prologue: PrologueGradient, made: Sequence[Array]
    ) -> Iterator[Array]:
        derivative, dtype = self._derivative, self._derivative.setting.dtype
        weights = made[len(derivative.made) :]
        found = prologue.run(self._operands, weights, dtype)
        found |= {position: weights[index] for position, index in prologue.direct.items()}
        for position, transposed in params:
            if (array := found.get(position)) is None:
                array = np.zeros_like(derivative.model.operands[position], dtype)
            yield array.T if transposed else array
