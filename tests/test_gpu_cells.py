"""Every kind of cell in Triton, in both forms."""

import numpy as np
import pytest
from gpu_checker import checked  # noqa: F401
from gpu_support import check_on_triton, each_form  # noqa: F401
from support import normal, soaked
from test_cells import CELLS, draw
from test_random_cells import random_cell


@pytest.mark.usefixtures("each_form")
@pytest.mark.parametrize("name", CELLS)
def test_cells(name):
    cell, _, *arguments = draw(name, np.float32, 4, 2)
    resets = np.array([[0, 0], [0, 1], [1, 0], [0, 0]], bool)
    check_on_triton(cell, *arguments, infers=False, lengths=np.array([4, 2]), resets=resets)


@pytest.mark.usefixtures("each_form")
@pytest.mark.parametrize("seed", [0, 1, *soaked(range(2, 40))])
def test_random_cells(seed):
    random, steps, batch = np.random.default_rng([seed, 3]), 4, 2

    def rows(*leading):
        return normal(random, (*leading, random.integers(1, 36)))

    check_on_triton(
        random_cell(seed),
        normal(random, 8000, scale=0.3),
        (rows(steps, batch), rows(steps, batch)),
        (rows(batch), rows()),
        tolerance=1e-10,
        infers=False,
        static=rows(batch),
        mask=random.random((steps, batch)) < 0.8 if seed % 2 else None,
        resets=random.random((steps, batch)) < 0.3 if seed % 3 else None,
        reverse=seed % 4 == 1,
    )
