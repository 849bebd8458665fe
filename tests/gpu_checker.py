"""Find in Triton's interpreter what would go wrong only on a card: races, and stray addresses.

The interpreter runs one program at a time, and all its threads at once, so it shows neither.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu_support import DEVICE
from triton.runtime import interpreter

from recurra.backends.gpu import executable, launches
from recurra.backends.gpu.kernels import Kernel


class Checker:
    def __init__(self):
        self.tables, self.arrays = [], []
        self.start_launch()

    def start_launch(self):
        self.accesses, self.barriers = {}, 0

    def barrier(self):
        self.barriers += 1

    def access(self, pointers, mask, writes):
        """Two accesses conflict unless both read, or one program puts a barrier between them, or
        makes both with the same pointers, so that each address stays within one warp."""
        addresses = np.unique(pointers.data[mask.data.astype(bool)])
        inside = np.zeros(len(addresses), bool)
        for storage in (each.untyped_storage() for each in (*self.tables, *self.arrays)):
            inside |= (addresses >= storage.data_ptr()) & (
                addresses < storage.data_ptr() + len(storage)
            )
        assert inside.all(), "an address lies outside the call's arrays"
        own = (
            interpreter.interpreter_builder.grid_idx,
            self.barriers,
            hash(pointers.data.tobytes()),
        )
        conflicts = set()
        for address in addresses.tolist():
            readers, writers = self.accesses.setdefault(address, (set(), set()))
            conflicts |= writers | readers if writes else writers
            (writers if writes else readers).add(own)
        for program, barriers, pattern in conflicts:
            assert program == own[0], "two programs race"
            assert barriers < self.barriers or pattern == own[2], "two threads of a program race"


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """New tensors also start as NaN."""
    checker, builder = Checker(), interpreter.InterpreterBuilder

    def before(owner, name, note):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (note(*given), original(*given))[1])

    def note_arrays(_, call, matrices, stepper):
        checker.arrays = [*call.arrays.values(), *matrices.values(), *(stepper or ())[2:3]]

    def load(own, pointers, mask, other, *rest, original=builder.create_masked_load):
        checker.access(pointers, mask, False)
        values = original(own, pointers, mask, other, *rest)
        if other is None and values.data.dtype.kind == "f":  # On a card these are undefined.
            values.data[~mask.data.astype(bool)] = np.nan
        return values

    def plan_rows(*arguments, original=executable.plan_rows, **options):
        rows, tables = original(*arguments, **options)
        checker.tables = list(tables.values())
        return rows, tables

    if DEVICE.type == "cpu":
        monkeypatch.setattr(builder, "create_masked_load", load)
        before(
            builder,
            "create_masked_store",
            lambda _, at, __, mask, *___: checker.access(at, mask, True),
        )
        before(builder, "create_barrier", lambda _: checker.barrier())
        before(Kernel, "launch", lambda *_: checker.start_launch())
        before(launches.Launcher, "_arguments", note_arrays)
        monkeypatch.setattr(executable, "plan_rows", plan_rows)
        # It would work out whether each sum overflows, and then not look.
        options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    torch.use_deterministic_algorithms(DEVICE.type == "cpu")
    yield checker
    torch.use_deterministic_algorithms(False)
