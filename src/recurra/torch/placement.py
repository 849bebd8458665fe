"""Whether a plain layer on a GPU runs on our kernels, or on cuDNN."""

from torch import Tensor, nn

from recurra.backends import selection


def is_ours(layer: nn.RNNBase, x: Tensor, step_sizes: Tensor | None, lengths: object) -> bool:
    return selection.chosen.get() == "triton"
