"""Recurra through `recurra.scan` under `jax.jit`, timed by the very calls that time lax.scan."""

from functools import partial

import jax

import recurra as rc
from benchmarks.contenders import jax as driver
from benchmarks.contenders.recurra import as_state, norm_gru
from benchmarks.workloads import WEIGHT_NAMES

CELLS = {"rnn": rc.cells.rnn, "gru": rc.cells.gru, "lstm": rc.cells.lstm}
CELLS |= {"reset-lstm": rc.cells.lstm, "norm-gru": norm_gru}


def scan(row, p, x, state, lengths, resets, reverse):
    def cell(p, x, state):
        # The driver stores weights [in, out]. Inside a cell, a transpose is only a view.
        return CELLS[row.cell]({name: weight.T for name, weight in p.items()}, x, state)

    own = p if row.cell == "norm-gru" else {name: p[name] for name in WEIGHT_NAMES}
    options = {"lengths": lengths, "resets": resets, "reverse": bool(reverse)}
    outputs, final = rc.scan(cell, own, x, as_state(state), **options)
    return jax.tree.leaves(final), outputs


def settings(row, data, threads):
    rc.set_num_threads(threads)
    yield driver.setting(row, data, partial(scan, row))
