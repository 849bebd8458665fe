"""The random numbers that a translated cell takes as inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.sequences import BATCH_MAJOR, RAGGED, Axes, Request
from recurra.torch.translation.translator import Draw


def draw(draws: Sequence[Draw], axes: Axes, request: Request, like: Tensor) -> list[Tensor]:
    """Step by step where that can be done, so that a seed gives what it gives the Python loop.

    `like` is the first of the call's tensors.
    """
    shape = like.shape[:1] if axes is RAGGED else (request.steps, request.batch)
    wholes = [like.new_empty((*shape, each.width), dtype=each.dtype) for each in draws]
    pieces: list[Any] = [wholes]
    if axes is not RAGGED and type(request.steps) is int and not torch.compiler.is_compiling():
        pieces = list(zip(*(each.unbind() for each in wholes), strict=True))
    for piece in reversed(pieces) if request.reverse else pieces:
        for (method, arguments, generator, *_), rows in zip(draws, piece, strict=True):
            getattr(rows, method)(*arguments, generator=generator)
    return [each.transpose(0, 1) for each in wholes] if axes is BATCH_MAJOR else wholes
