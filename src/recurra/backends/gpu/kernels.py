"""The only place that drives Triton: text to a kernel, and that onto a stream."""

import linecache
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

from recurra.backends.gpu.source import Source
from recurra.compiler.primitives import ELEMENTWISE

Grid = tuple[int, int, int]

# Triton reads TRITON_INTERPRET as it is imported.
IS_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


class _InterpretedLibrary:
    """Triton's interpreter has no libdevice."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        meaning = ELEMENTWISE["power" if name == "pow" else name].meaning

        def call(*operands: Any) -> Any:
            operands = operands if len(operands) == 1 else tl.broadcast(*operands)
            like = operands[0]
            values = meaning(*(each.handle.data for each in operands))
            return tl.tensor(TensorHandle(values, like.dtype), like.type)

        return call


class Kernel:
    """It must be loaded on a device before it is launched there. Triton keeps it on disk."""

    def __init__(self, name: str, text: str, warps: int) -> None:
        self.name, self.text, self.warps = name, text, warps
        # Triton wants the source of a function, which Python looks up by the name of its file.
        file = f"<recurra {id(self)}>"
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        weakref.finalize(self, linecache.cache.pop, file, None)
        library = _InterpretedLibrary() if IS_INTERPRETED else libdevice
        names = {"__name__": "recurra", "tl": tl, "libdevice": library}
        exec(compile(text, file, "exec"), names)
        self._function = triton.jit(names[name])
        self._loaded: dict[int, Any] = {}

    def compile(self, target: Any = None) -> Any:
        """By default for the current device."""
        source = ASTSource(self._function, dict.fromkeys(self._function.arg_names, "i64"))
        # A gradient recomputes values and compares them with saved ones, as a maximum's does. They
        # must round alike, so the compiler may not choose what to fuse.
        options = {"num_warps": self.warps, "num_stages": 1, "enable_fp_fusion": False}
        return triton.compile(source, target, options)

    def launch(self, grid: Grid, arguments: Sequence[int], device: int, stream: int) -> None:
        """The device must be the current one."""
        if IS_INTERPRETED:
            with np.errstate(all="ignore"):
                self._function[grid](*arguments)
        else:
            self._loaded[device][grid](*arguments, stream=stream)

    def load(self, device: int) -> None:
        if device not in self._loaded:
            with torch.cuda.device(device):
                compiled = self.compile()
                compiled[1, 1, 1]  # This builds its launcher, and loads it.
            self._loaded[device] = compiled


def load_all(kernels: Iterable[Kernel], device: torch.device) -> None:
    """Side by side, since each takes a second or more, mostly outside Python."""
    if not IS_INTERPRETED:
        triton.runtime.driver.active.get_current_target()  # The first use sets Triton up.
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kernel: kernel.load(device.index), set(kernels)))


_shared = lru_cache(maxsize=1024)(Kernel)


def kernel_of(source: Source, warps: int) -> Kernel:
    return _shared(source.name, str(source), warps)
