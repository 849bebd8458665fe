"""Steps that take several launches each, recorded once as CUDA graphs."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

# A call replays the longest that fit, and may take one step too many, which finds no rows.
_LENGTHS = (32, 8, 2)
# A stream records one graph at a time.
_lock = threading.Lock()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_record(device: torch.device) -> bool:
    """Launches that are made during the user's own capture become part of that graph."""
    return device.type == "cuda" and not is_capturing(device)


@cache
def _recording_stream(beside: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS has scratch memory for each stream, which the graphs recorded on it then share."""
    return torch.cuda.Stream(beside.device)


def record(works: Sequence[Callable[[int], None]]) -> list[Callable[[], None]]:
    """For each function of a stream, one that repeats its launches. The last is run once first,
    since cuBLAS cannot set itself up during a capture."""
    current, graphs = torch.cuda.current_stream(), []
    stream = _recording_stream(current)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        works[-1](stream.cuda_stream)
        for work in works:
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work(stream.cuda_stream)
            finally:
                graph.capture_end()
    current.wait_stream(stream)
    return [each.replay for each in graphs]


class Graphs:
    """`take_step(offset, stream)` launches the step that many after the table's first number."""

    def __init__(self, take_step: Callable[[int, int], None], table: Tensor) -> None:
        def take_steps(count: int, stream: int) -> None:
            for offset in range(count):
                take_step(offset, stream)
            table[0].add_(count)

        table.zero_()  # So that the steps find no rows until a call has filled it.
        with _lock:
            self._replays = record([partial(take_steps, count) for count in _LENGTHS])

    def replay(self, steps: int) -> None:
        steps += steps % 2
        for length, replay in zip(_LENGTHS, self._replays, strict=True):
            count, steps = divmod(steps, length)
            for _ in range(count):
                replay()
