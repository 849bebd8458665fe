"""The three layers as ONNX's standard nodes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.hosts.torch import modes


def is_exporting() -> bool:
    return (modes.is_recorded()) and torch.onnx.is_in_onnx_export()


def run(*call: Any) -> Sequence[Tensor]:
    raise NotImplementedError
