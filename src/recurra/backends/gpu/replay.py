"""Steps that take several launches each, recorded once as CUDA graphs."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

# A call replays the longest that fit, and may take one step too many, which finds no rows.
_LENGTHS = (32, 8, 2)
# Calls on one stream share the graphs' memory, so one at a time may record or launch them.
lock = threading.Lock()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_record(device: torch.device) -> bool:
    """Launches that are made during the user's own capture become part of that graph."""
    return device.type == "cuda" and not is_capturing(device)


@cache
def _recorder(beside: torch.cuda.Stream) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """Graphs hold the address of cuBLAS's scratch for the stream that they were recorded on.

    PyTorch frees that when it sees fit, so it lies in a pool that never gives memory back. The
    stream has a priority, since the plain ones are handed out in turn and may be the user's too.
    """
    return torch.cuda.Stream(beside.device, priority=-1), torch.cuda.MemPool()


def record(works: Sequence[Callable[[int], None]]) -> list[Callable[[], None]]:
    """For each function of a stream, one that repeats its launches. The last is run once first,
    since cuBLAS cannot set itself up during a capture."""
    current, graphs = torch.cuda.current_stream(), []
    stream, pool = _recorder(current)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        with torch.cuda.use_mem_pool(pool):
            works[-1](stream.cuda_stream)
        for work in works:
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool.id, capture_error_mode="thread_local")  # type: ignore[arg-type]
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
        self._replays = record([partial(take_steps, count) for count in _LENGTHS])

    def replay(self, steps: int) -> None:
        steps += steps % 2
        for length, replay in zip(_LENGTHS, self._replays, strict=True):
            count, steps = divmod(steps, length)
            for _ in range(count):
                replay()
