"""The calls that are timed, and their seeded arguments."""

from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    steps: int
    batch: int
    input: int
    hidden: int


SHAPES = {"small": Shape(10, 4, 16, 32), "large": Shape(100, 32, 128, 256)}


class Case(NamedTuple):
    dialect: str
    cell: str
    shape: Shape
    gradient: bool = False  # Forward, then backward to every argument.
    single: bool = False  # One step.
    bidirectional: bool = False

    @property
    def name(self) -> str:
        if self.dialect == "tensorflow":
            function = "bidirectional_" * self.bidirectional + "functional_rnn"
            return f"tensorflow.{'vjp of ' * self.gradient}{function}, {self.cell.upper()}Cell"
        step, back = {"paddle": ("_unit", "_grad"), "nd4j": ("_cell", "_bp")}.get(
            self.dialect, ("", "")
        )
        return f"{self.dialect}.{self.cell}{step * self.single}{back * self.gradient}"


def cases(shape: Shape) -> list[Case]:
    trained = [
        Case("paddle", "gru", shape),
        Case("paddle", "gru", shape, single=True),
        Case("paddle", "lstm", shape),
        Case("tensorflow", "gru", shape),
        Case("tensorflow", "lstm", shape),
        Case("tensorflow", "lstm", shape, bidirectional=True),
        Case("nd4j", "gru", shape),
    ]
    return [
        *(case._replace(gradient=gradient) for case in trained for gradient in (False, True)),
        Case("nd4j", "gru", shape, single=True),
        *(Case("onnx", cell, shape) for cell in ("rnn", "gru", "lstm")),
    ]


class Data:
    """Where a dialect has lengths, they are spread evenly from one step to all, and shuffled."""

    def __init__(self, case: Case) -> None:
        from recurra import layouts
        from recurra.sizes import evaluate

        steps, batch, width, hidden = case.shape
        self._random = random = np.random.default_rng(0)
        self.sizes = {"input": width, "hidden": hidden, "output": hidden}
        kind = {"paddle lstm": "peephole_lstm", "nd4j gru": "gru" + "_cell" * case.single}.get(
            f"{case.dialect} {case.cell}", case.cell
        )
        self.layout = getattr(layouts, f"{case.dialect}_{kind}".upper())
        names = self.layout.names("input bias")
        self.weights = [
            {
                name: self._normal(*evaluate(self.layout.arrays[name].shape, self.sizes))
                / (4 * hidden) ** 0.5
                for name in names
            }
            for _ in range(1 + case.bidirectional)
        ]
        self.lengths = None
        if not case.single and case.dialect != "nd4j":
            self.lengths = random.permutation(np.linspace(steps, 1, batch).round().astype(np.int32))
        leading = (batch,) if case.single else (steps, batch)
        if case.dialect == "tensorflow":
            leading = (batch, steps)
        if case.dialect == "paddle":
            width = len(self.layout.projected) * hidden
            if not case.single:
                self.lod = [[0, *self.lengths.cumsum().tolist()]]
                leading = (self.lod[0][-1],)
        self.x = self._normal(*leading, width)
        self.states = [self._normal(batch, hidden) for _ in range(1 + (case.cell == "lstm"))]
        self.cotangent = self._normal(*leading, hidden)

    def _normal(self, *shape: int) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32)
