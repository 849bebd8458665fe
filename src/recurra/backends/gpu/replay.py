"""Steps that take several launches each, recorded once as CUDA graphs."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

# A call replays the longest that fit, and may take one step too many, which finds no rows.
_LENGTHS = (32, 8, 2)


@cache
def _recording_stream(beside: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS has scratch memory for each stream, which the graphs recorded on it then share."""
    return torch.cuda.Stream(beside.device)


class Graphs:
    """`take_step(offset, stream)` launches the step that many after the table's first number."""

    def __init__(self, take_step: Callable[[int, int], None], table: Tensor) -> None:
        current = torch.cuda.current_stream()
        stream, self._graphs = _recording_stream(current), {}
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            # Nothing may be compiled or loaded during a capture. A table of zeros has no rows.
            table.zero_()
            take_step(0, stream.cuda_stream)
            for length in _LENGTHS:
                graph = self._graphs[length] = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    for offset in range(length):
                        take_step(offset, stream.cuda_stream)
                    table[0].add_(length)
                finally:
                    graph.capture_end()
        current.wait_stream(stream)

    def replay(self, steps: int) -> None:
        steps += steps % 2
        for length, graph in self._graphs.items():
            count, steps = divmod(steps, length)
            for _ in range(count):
                graph.replay()
