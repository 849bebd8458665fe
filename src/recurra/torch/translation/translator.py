"""Carry out a cell's operations on sample tensors, and build the step that they amount to."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from recurra import language
from recurra.arrays import DType, Shape
from recurra.compiler import graph
from recurra.compiler.graph import Node, Step
from recurra.compiler.trace import Signature, Trace, Traced
from recurra.compiler.values import Row, Weight
from recurra.hosts.torch.library import HALVES, TORCH_TYPES
from recurra.limits import require_width
from recurra.nests import flat_layout
from recurra.network import Network, network_of, stacked
from recurra.torch.translation import operations
from recurra.torch.translation.elements import (
    UNDEFINED,
    Elements,
    Sheet,
    Untranslatable,
    storage_of,
)


class Draw(NamedTuple):
    """Random numbers for each row, from one of a tensor's in-place methods."""

    method: str
    arguments: tuple[Any, ...]
    generator: torch.Generator | None
    width: int
    dtype: torch.dtype


class Outside(NamedTuple):
    """An operand: the `index`th tensor or number that the cell brought in, as it lies in memory."""

    index: int  # type: ignore[assignment]
    order: tuple[int, ...] | None  # Its axes by falling stride, unless they are so already.
    distinct: tuple[slice, ...] | None  # Leaves out what is only broadcast.

    def of(self, value: Any) -> Any:
        value = value if self.distinct is None else value[self.distinct]
        return value if self.order is None else value.permute(self.order)


class Translation(NamedTuple):
    """The network's inputs end with the draws, and its static values with some of the operands."""

    network: Network
    operands: tuple[Any, ...]  # Each is an `Outside` or a constant array.
    draws: tuple[Draw, ...]
    per_sequence: tuple[int, ...]
    shapes: tuple[Shape, ...]  # Of the outputs and then the states, without the batch.


# For each random operation, the method that draws the same numbers and the arguments it passes on.
_RANDOM = {
    "rand": ("uniform_", slice(0)),
    "rand_like": ("uniform_", slice(0)),
    "randn": ("normal_", slice(0)),
    "randn_like": ("normal_", slice(0)),
    **{
        name: (f"{name}_", slice(1, None))
        for name in ("uniform", "exponential", "normal", "bernoulli")
    },
}


class Translator(TorchDispatchMode):
    """Use it on a thread of its own, where none of the caller's modes and transforms are active."""

    def __init__(self, batch: int, dtype: DType) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace, self._dtype = Trace(dtype), TORCH_TYPES[dtype]
        self._sheet = Sheet(self._trace, batch, self._as_static)
        self._leaves: dict[str, list[Node]] = {"input": [], "static": [], "state": []}
        self._outside: dict[int, Outside] = {}
        self._per_sequence: dict[int, Row] = {}
        self.draws: list[Draw] = []
        self._fixed: dict[int, str] = {}  # Why a storage may not be written to.
        self._detached: dict[int, list[Tensor]] = {}
        self._differentiates = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch imports Dynamo, which takes seconds."""
        return False

    def _leaf(self, group: str, width: int) -> Row:
        """Leaves get their real names in `finish`, once all are known."""
        require_width(f"the cell's {group}", width)
        self._leaves[group].append(graph.leaf(f"next {group}", len(self._leaves[group]), (width,)))
        return Row(self._trace, self._leaves[group][-1])

    def _type(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype if dtype in HALVES else dtype

    def argument(self, group: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """The sample of an input, a static value or a state."""
        sample = torch.zeros((self._sheet.batch, *shape), dtype=self._type(dtype))
        elements = self._sheet.per_sequence(self._leaf(group, math.prod(shape)))
        self._sheet.shadow(sample)[...] = elements.reshape(sample.shape)
        if group == "static":
            self._fixed[storage_of(sample)] = "a static value"
        return sample

    def operand(self, index: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        """The sample of a tensor that does not depend on the cell's arguments."""
        sample = torch.empty_strided(shape, strides, dtype=self._type(dtype))
        order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        repeats = [size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)]
        outside = Outside(
            index,
            None if sample.is_contiguous() or any(repeats) else order,
            tuple(slice(1 if each else None) for each in repeats) if any(repeats) else None,
        )
        stored = outside.of(sample).zero_()
        self._outside[len(self._trace.operands)] = outside
        weight = self._trace.parameter(np.broadcast_to(np.float64(0), tuple(stored.shape)))
        self._sheet.shadow(stored)[...] = self._sheet.shared(weight)
        self._fixed[storage_of(sample)] = "a tensor that is not computed from the cell's arguments"
        return sample

    def _as_static(self, weight: Weight) -> Row | None:
        source, batch = weight.source, self._sheet.batch
        if source.kind != "parameter" or source.shape[:1] != (batch,):
            return None
        if source.index not in self._per_sequence:
            self._per_sequence[source.index] = self._leaf("static", weight.size // batch)
        return self._per_sequence[source.index]

    def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, differentiates: bool
    ) -> Any:
        """Unless it `differentiates`, it is as under `torch.no_grad`."""
        self._differentiates = differentiates
        leaves = [*optree.tree_leaves(args), *optree.tree_leaves(kwargs)]
        given = [each for each in leaves if isinstance(each, Tensor)]
        with self:
            result = function(*args, **kwargs)

        def cut_off(made: Any) -> Any:
            is_view = isinstance(made, Tensor) and not any(made is each for each in given)
            is_view = is_view and storage_of(made) in map(storage_of, given)
            return self.detached(made) if is_view else made

        return result if differentiates else optree.tree_map(cut_off, result)

    def detached(self, sample: Tensor) -> Tensor:
        """A copy, since the original's elements still have their gradient."""
        copy, elements = sample.clone(), self._sheet.shadow(sample)
        if (elements != UNDEFINED).all():
            elements = self._sheet.elementwise(language.stop_gradient, elements)
        self._sheet.shadow(copy)[...] = elements
        self._fixed[storage_of(copy)] = "a detached tensor"
        self._detached.setdefault(storage_of(sample), []).append(copy)
        return copy

    def __torch_dispatch__(
        self, operation: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = dict(kwargs or {}), operation._schema
        name = schema.name.removeprefix("aten::").removesuffix("_")
        if name == "_is_all_true":
            raise Untranslatable("to check its numbers. Give a distribution validate_args=False.")
        if torch.Tag.data_dependent_output in operation.tags:
            raise Untranslatable(NEEDS_NUMBERS)
        if torch.Tag.nondeterministic_seeded in operation.tags and name in _RANDOM:
            return self._random(operation, name, args, kwargs)
        if torch.Tag.nondeterministic_seeded in operation.tags:
            raise Untranslatable(_lacks(schema.name))
        result = operation(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        moves = not schema.is_mutable or torch.Tag.inplace_view in operation.tags
        if name == "lift_fresh" or (
            moves and isinstance(first, Tensor) and self._sheet.knows(first)
        ):
            if name == "view" and result.dtype != args[0].dtype:
                raise Untranslatable("to read bits as another type, which a compiled cell cannot.")
            return result
        kwargs.pop("out", None)
        if (elements := self._translate(operation, name, args, kwargs, first)) is not None:
            self._write(first, elements)
        for other in result[1:] if isinstance(result, tuple) else ():
            self._sheet.shadow(other)
        self._sheet.shadow(first)
        return result

    def _elements(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not self._sheet.knows(value):  # It was made from numbers among the arguments.
            return self._sheet.shared(value.double().numpy().astype(self._trace.dtype))
        return self._sheet.shadow(value).copy()

    def _translate(
        self, operation: Any, name: str, args: Any, kwargs: Any, result: Any
    ) -> Elements | None:
        sheet = self._sheet
        if name in operations.FILLING:
            value = self._elements(operations.FILLING[name](*args))
            value = _plain(
                value != 0
                if isinstance(value, int | float) and result.dtype is torch.bool
                else value
            )
            return value if value is None or isinstance(value, np.ndarray) else sheet.shared(value)
        if name in ("copy", "_to_copy"):
            return self._cast(args[name == "copy"], result)
        if name in operations.COPYING:
            moved = optree.tree_map(
                lambda x: torch.from_numpy(self._elements(x)) if isinstance(x, Tensor) else x, args
            )
            return sheet.copied(operation(*moved, **kwargs).numpy())
        if name == "index" and not any(x is not None and sheet.knows(x) for x in args[1]):
            return operation(torch.from_numpy(self._elements(args[0])), args[1]).numpy()  # type: ignore[no-any-return]
        if name == "index_put" and _is_masked_fill(*args, **kwargs):
            name, args = "masked_fill", (args[0], args[1][0], args[2])
        if name in operations.STRUCTURAL:
            found = operations.STRUCTURAL[name](sheet, *map(self._elements, args), **kwargs)
            return found.reshape(result.shape)
        integers = name.startswith("bitwise") and result.dtype is not torch.bool
        if name not in operations.ELEMENTWISE or integers:
            raise Untranslatable(_lacks(operation._schema.name))
        # Booleans saturate where numbers would add up.
        saturates = result.dtype is torch.bool and name == "add"

        def function(*values: Any) -> Any:
            remaining = iter(values)
            filled = [next(remaining) if isinstance(x, Tensor) else _plain(x) for x in args]
            value = operations.ELEMENTWISE[name](*filled, **kwargs)
            return value != 0 if saturates else value

        tensors = [self._elements(each) for each in args if isinstance(each, Tensor)]
        return sheet.elementwise(function, *tensors)

    def _cast(self, source: Tensor, result: Tensor) -> Elements:
        elements: Elements = self._elements(source)
        if result.dtype is torch.bool and source.dtype is not torch.bool:
            return self._sheet.elementwise(lambda x: x != 0, elements)
        if source.is_floating_point() and result.dtype not in TORCH_TYPES.values():
            raise Untranslatable(f"to round to {result.dtype}, which a compiled cell cannot.")
        return elements

    def _write(self, sample: Tensor, elements: Elements) -> None:
        if reason := self._fixed.get(storage_of(sample)):
            raise Untranslatable(f"to write into {reason}. Make a new tensor instead.")
        for copy in self._detached.pop(storage_of(sample), ()):
            self._sheet.shadow(copy)[...] = UNDEFINED
        old = self._sheet.shadow(sample)
        if not self._differentiates:
            # A change in place under no_grad leaves the gradient to the value that it replaces.
            surrogate = np.where(old == UNDEFINED, self._sheet.shared(0), old)
            elements = self._sheet.elementwise(language.straight_through, elements, surrogate)
        old[...] = elements

    def _random(self, operation: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        """No number is drawn, so the generator is left as it was."""
        (method, passed), sheet = _RANDOM[name], self._sheet
        in_place, tensors = operation._schema.is_mutable, [x for x in args if isinstance(x, Tensor)]
        if in_place:
            result: Tensor = args[0]
        else:
            shapes = [each.shape for each in tensors] or [args[2 if name == "normal" else 0]]
            dtype = kwargs.get("dtype") or (tensors[0].dtype if tensors else None)
            result = torch.zeros(np.broadcast_shapes(*shapes), dtype=dtype)
        numbers = args[passed]
        finish: tuple[Any, ...] = ()
        if name == "bernoulli" and isinstance(
            chance := args[-1] if len(args) > in_place else 0.5, Tensor
        ):
            method, numbers, finish = "uniform_", (), (lambda noise, chance: noise < chance, chance)
        elif name == "normal" and not in_place:
            mean, deviation = (*args, 1)[:2]
            numbers, finish = (), (_shifted, mean, deviation)
        if next((size for size in result.shape if size != 1 or sheet.batch == 1), 0) != sheet.batch:
            raise Untranslatable(
                f"to draw random numbers of shape {tuple(result.shape)}, which does not start with "
                "the batch. Draw what all sequences share before the call."
            )
        dtype = args[-1].dtype if name == "bernoulli" and finish else result.dtype
        width = result.numel() // sheet.batch
        self.draws.append(Draw(method, tuple(numbers), kwargs.get("generator"), width, dtype))
        elements = sheet.per_sequence(self._leaf("input", width)).reshape(result.shape)
        if finish:
            operands = [
                self._elements(x) if isinstance(x, Tensor) else sheet.shared(x) for x in finish[1:]
            ]
            elements = sheet.elementwise(finish[0], elements, *operands)
        self._write(result, elements)
        return result

    def finish(self, outputs: Sequence[Tensor], states: Sequence[Tensor]) -> Translation:
        sheet, leaves = self._sheet, self._leaves
        made = (
            tuple(sheet.row(self._elements(each)).node for each in group)
            for group in (outputs, states)
        )
        named = {"input": leaves["input"] + leaves["static"], "state": leaves["state"]}
        step = Step(*made).substitute(  # type: ignore[arg-type]
            {
                x: graph.leaf(kind, i, x.shape)
                for kind, nodes in named.items()
                for i, x in enumerate(nodes)
            }
        )
        layouts = (
            flat_layout([x.width for x in leaves[group]]) for group in ("input", "state", "static")
        )
        traced = Traced(
            step, self._trace.sources, flat_layout([x.width for x in step.outputs]).tree
        )
        return Translation(
            network_of((stacked([[traced]]),), Signature(*layouts)),
            tuple(self._outside.get(i, array) for i, array in enumerate(self._trace.operands)),
            tuple(self.draws),
            tuple(self._per_sequence),
            tuple(tuple(each.shape[1:]) for each in (*outputs, *states)),
        )


NEEDS_NUMBERS = (
    "to read the numbers in a tensor, which has none until the cell is compiled. To branch, use "
    "torch.where(condition, a, b)."
)


def _is_masked_fill(target: Tensor, index: Any, value: Tensor, accumulate: bool = False) -> bool:
    """As in x[x > 0] = 1."""
    is_mask = len(index) == 1 and index[0].dtype is torch.bool and index[0].shape == target.shape
    return is_mask and value.dim() == 0 and not accumulate


def _shifted(noise: Any, mean: Any, deviation: Any) -> Any:
    """torch.normal passes no gradient to either."""
    return language.stop_gradient(noise * deviation + mean)


def _lacks(name: str) -> str:
    return f"({name}), which a compiled cell lacks. Compute it before the call, as an input."


def _plain(number: Any) -> Any:
    """Small whole numbers are compiled in."""
    return int(number) if isinstance(number, float | bool) and number in (-1, 0, 1, 2) else number
