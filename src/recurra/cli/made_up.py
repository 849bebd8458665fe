"""Inputs for a model, made up from the shapes that it declares."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from recurra.arrays import Array, Shape
from recurra.cli.failures import explained, is_from_onnx_runtime
from recurra.cli.measuring import Profile
from recurra.cli.onnx_sessions import dtype_of
from recurra.cli.output import listed
from recurra.errors import ArgumentError

_LENGTHS = (100, 512)  # The second is for models of raw audio, which need a whole window.
_SAMPLE_RATE = 16_000
_BATCH = re.compile(r"batch|^[bn]$", re.IGNORECASE)
_LONG = re.compile(r"seq|time|step|len|frame|sample|token|width|height|^t$", re.IGNORECASE)


class MadeUp(NamedTuple):
    feed: dict[str, Array]
    values: dict[str, str]  # What each array holds, in words.


class Sizes(NamedTuple):
    """What the user gave."""

    axes: Mapping[str, int]
    shapes: Mapping[str, Shape]


def inputs(
    declared: Sequence[Any], given: Sizes, probe: Callable[[Mapping[str, Array]], Profile]
) -> MadeUp:
    """Names such as "s27" do not say which axis is time, so `probe` tries each guess."""
    _check(declared, given)
    failure = None
    for length in _LENGTHS:
        working = []
        for shapes in dict.fromkeys(_guesses(declared, given, length)):
            candidate = _filled(declared, shapes)
            try:
                seen = probe(candidate.feed)
            except Exception as error:
                if not is_from_onnx_runtime(error):
                    raise
                failure = failure or (candidate, error)
            else:
                working.append(((seen.batch, -seen.steps), candidate))
        if working:
            return min(working, key=lambda each: each[0])[1]
    assert failure is not None
    tried = ", ".join(f"{name} {list(x.shape)}" for name, x in failure[0].feed.items())
    raise ArgumentError(
        f"the model does not run on made-up inputs ({tried}). Pass --dim, --shape or --inputs. "
        f"{explained(failure[1])}"
    )


def _check(declared: Sequence[Any], given: Sizes) -> None:
    names = [each.name for each in declared]
    if strangers := [name for name in given.shapes if name not in names]:
        raise ArgumentError(f"--shape has {listed(strangers)}, but the inputs are {listed(names)}.")
    others = [each.shape for each in declared if each.name not in given.shapes]
    axes = list(dict.fromkeys(axis for shape in others for axis in shape if isinstance(axis, str)))
    if strangers := [name for name in given.axes if name not in axes]:
        raise ArgumentError(
            f"--dim has {listed(strangers)}, but the open axes are: {listed(axes) or 'none'}."
        )


def _guesses(declared: Sequence[Any], given: Sizes, length: int) -> Iterator[tuple[Shape, ...]]:
    """In each, one axis of the main input is long, and axes that say nothing are the batch."""
    known = dict(given.axes)
    for each in declared:
        pairs = zip(each.shape, given.shapes.get(each.name, ()), strict=False)
        known |= {axis: size for axis, size in pairs if isinstance(axis, str)}
    if not declared:
        yield ()
        return
    main = _main(declared)
    leading = given.shapes.get(main.name) or [known.get(axis, axis) for axis in main.shape]
    batches = [1, *(size for size in leading[:2] if isinstance(size, int))]
    for long, batch in product([1, 0, *range(2, len(main.shape)), None], batches):
        sizes, shapes = dict(known), {}
        for each in sorted(declared, key=lambda each: each is not main):
            is_sequence = each is main or sum(not isinstance(x, int) for x in each.shape) > 1
            shape = []
            for index, axis in enumerate(each.shape):
                name = axis if isinstance(axis, str) else ""
                is_long = _LONG.search(name) or (is_sequence and index == long)
                size = length if is_long and not _BATCH.search(name) else batch
                size = 1 if each is main and size != length else size
                shape.append(sizes.setdefault(name, size) if name else axis or size)
            shapes[each.name] = given.shapes.get(each.name, tuple(shape))
        yield tuple(shapes[each.name] for each in declared)


def _main(declared: Sequence[Any]) -> Any:
    """The input that holds the sequence. Exporters put it before the state."""
    return next((each for each in declared if len(each.shape) > 1), declared[0])


def _filled(declared: Sequence[Any], shapes: Sequence[Shape]) -> MadeUp:
    random, made = np.random.default_rng(0), MadeUp({}, {})
    for each, shape in zip(declared, shapes, strict=True):
        dtype, main = dtype_of(each), _main(declared)
        is_count = dtype.kind in "iu" and each is not main and len(shape) == 1
        # 1 is a token of any vocabulary, seldom its padding, and true in a mask.
        value = None if dtype.kind == "f" and "mask" not in each.name.lower() else 1
        if len(shape) < 2 and re.search(r"^sr$|sampl\w*rate", each.name, re.IGNORECASE):
            value = _SAMPLE_RATE
        elif is_count and (each.name.lower() == "l" or "len" in each.name.lower()):
            value = _steps(shapes[declared.index(main)], shape[0])
        array = random.uniform(-1, 1, shape) if value is None else np.full(shape, value)
        made.feed[each.name] = array.astype(dtype)
        made.values[each.name] = "random, -1 to 1" if value is None else f"all {value}"
    return made


def _steps(sequence: Shape, batch: int) -> int:
    """Of the first two axes, the one that is not the batch."""
    return sequence[1] if len(sequence) > 1 and sequence[0] == batch else sequence[0]
