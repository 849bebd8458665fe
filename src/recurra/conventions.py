"""How a layer takes its arguments. A layer and its frozen copies share these rules."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import optree

from recurra import arrays
from recurra.arguments import Arguments, Expected, Options
from recurra.arrays import DType
from recurra.compiler.trace import Signature
from recurra.errors import ArgumentError, DTypeError, ShapeError
from recurra.nests import NO_ROWS, Nest, shared_dtype
from recurra.ragged import Ragged


class Conventions(NamedTuple):
    expected: Expected
    batch_first: bool
    default_state: Any = None  # None stands for zeros.
    lists_are_ragged: bool = False
    bidirectional: bool = False
    reverse: bool = False  # The default of that keyword.
    # Keras's ways, for layers whose output is their h.
    flips: bool = False
    repeats: bool = False

    @classmethod
    def of_cell(cls, params: Nest, state: Any, batch_first: bool) -> Conventions:
        nest = Nest.of("state", state)
        expected = Expected(shared_dtype([params, nest]), nest.layout())
        return cls(expected, arrays.switch("batch_first", batch_first), state)

    def snapshot(self, dtype: DType) -> Conventions:
        state = optree.tree_map(lambda leaf: np.array(leaf, dtype), self.default_state)
        return self._replace(expected=self.expected._replace(dtype=dtype), default_state=state)

    def initial_state(self, batch: int) -> Any:
        dtype, (tree, widths), layers, _ = self.expected
        leading = (*([layers] if layers else []), arrays.whole_number("batch", batch))
        state = [np.zeros((*leading, width), dtype) for width in widths]
        for array, default in zip(state, optree.tree_leaves(self.default_state), strict=False):
            if default.shape not in (array.shape, array.shape[-1:]):
                raise ShapeError(
                    f"batch is {batch}, but the layer's state has shape {default.shape}."
                )
            array[...] = default
        return tree.unflatten(state)

    def arguments(self, inputs: Any, state: Any, options: Options, single: bool) -> Arguments:
        if single and (self.bidirectional or self.reverse):
            kind = "bidirectional" if self.bidirectional else "reverse"
            raise ArgumentError(
                f"a {kind} layer cannot step, since it needs the end of the sequence first. "
                "Call the layer on the sequence instead."
            )
        if self.lists_are_ragged and isinstance(inputs, list) and not single:
            inputs = Ragged.from_list(inputs)
        arguments = Arguments(
            inputs,
            self.default_state if state is None else state,
            {"batch_first": self.batch_first, "reverse": self.reverse, **options},
            self.expected,
            single,
        )
        if host := arguments.setting.host:
            raise DTypeError(
                f"an argument is {host}, but this layer takes NumPy arrays. For tensors use "
                "recurra.torch or recurra.scan, and for JAX arrays recurra.scan."
            )
        return arguments

    def rearranges(self, options: Options) -> bool:
        """Whether a call's outputs are not as the kernels leave them."""
        return self.flips or (
            self.repeats and not (options.get("mask") is options.get("lengths") is None)
        )


def unsupported(given: Signature, known: list[Signature]) -> ShapeError:
    """The error for inputs or static values of other widths than a layer takes."""
    for name in ("inputs", "static"):
        layouts = dict.fromkeys(getattr(signature, name) for signature in known)
        if getattr(given, name) not in layouts:
            break
    if list(layouts) == [NO_ROWS]:
        return ShapeError(f"{name} was given, but this layer takes none.")
    expected = " or ".join(map(str, layouts))
    return ShapeError(f"{name} has width {getattr(given, name)}, but this layer takes {expected}.")
