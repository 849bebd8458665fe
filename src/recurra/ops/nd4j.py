"""libnd4j's gru, gru_bp and gruCell."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from recurra import equations
from recurra.contracts import Contract
from recurra.dialects import nd4j
from recurra.ops.calls import Call, Recurrence, weight_shapes
from recurra.ops.operators import Either, Operator, Pending, Tensor
from recurra.sequences import FRAME, TIME_MAJOR
from recurra.sizes import BATCH, HIDDEN, INPUT, STEPS

__all__ = ["GRUCellResult", "GRUGradients", "gru", "gru_bp", "gru_cell"]


class GRUGradients(NamedTuple):
    dLdx: Any
    dLdhI: Any
    dLdWx: Any
    dLdWh: Any
    dLdb: Any


class GRUCellResult(NamedTuple):
    r: Any
    u: Any
    c: Any
    h: Any


_GRU = Recurrence(
    Contract(
        {
            "x": (STEPS, BATCH, INPUT),
            "hI": (BATCH, HIDDEN),
            "dLdh": (STEPS, BATCH, HIDDEN),
            **weight_shapes(nd4j.GRU),
        },
        untyped=("x", "dLdh"),
    ),
    nd4j.GRU,
    (partial(equations.gru, reset_after=True),),
    inputs="x",
    states=("hI",),
    axes=TIME_MAJOR,
)

_GRU_CELL = Recurrence(
    Contract(
        {"x": (BATCH, INPUT), "hLast": (BATCH, HIDDEN), **weight_shapes(nd4j.GRU_CELL)},
        untyped=("x",),
    ),
    nd4j.GRU_CELL,
    (partial(equations.gru, reset_after=False),),
    inputs="x",
    states=("hLast",),
    outputs=lambda values, _: (values["r"], values["u"], values["c"]),
    axes=FRAME,
)


@Operator
def gru(x: Tensor, hI: Tensor, Wx: Tensor, Wh: Tensor, b: Tensor) -> Pending[Any]:
    """The state after each step, `[steps, batch, hidden]`, in the float type of hI.

    x is `[steps, batch, input]`, of any numeric type, and hI is `[batch, hidden]`. Wx
    `[input, 3*hidden]`, Wh `[hidden, 3*hidden]` and b `[3*hidden]` have the column blocks reset,
    update, candidate. The reset gate scales the recurrent product.
    """
    call = Call(_GRU, {"x": x, "hI": hI, "Wx": Wx, "Wh": Wh, "b": b})
    return Either(infer=lambda: call.checked.spec(STEPS, BATCH, HIDDEN), run=lambda: call.run()[0])


@Operator
def gru_bp(
    x: Tensor, hI: Tensor, Wx: Tensor, Wh: Tensor, b: Tensor, dLdh: Tensor
) -> Pending[GRUGradients]:
    """The gradients of `gru`'s five arguments, in the float type of dLdh.

    They are the true ones. libnd4j's own are not: see the manual's page on dialects.
    """
    call = Call(_GRU, {"x": x, "hI": hI, "Wx": Wx, "Wh": Wh, "b": b, "dLdh": dLdh})
    return call.gradients("dLdh", GRUGradients, "x", "hI", "Wx", "Wh", "b")


@Operator
def gru_cell(
    x: Tensor, hLast: Tensor, Wru: Tensor, Wc: Tensor, bru: Tensor, bc: Tensor
) -> Pending[GRUCellResult]:
    """One step: `(r, u, c, h)`, each `[batch, hidden]`.

    Wru `[input+hidden, 2*hidden]` and Wc `[input+hidden, hidden]` multiply x and the state joined.
    The reset gate scales the state before that product, so a loop over this is not `gru`.
    """
    call = Call(_GRU_CELL, {"x": x, "hLast": hLast, "Wru": Wru, "Wc": Wc, "bru": bru, "bc": bc})

    def run() -> GRUCellResult:
        gates, state = call.run()
        return GRUCellResult(*gates, *state)

    return Either(infer=lambda: GRUCellResult(*[call.checked.spec(BATCH, HIDDEN)] * 4), run=run)
