"""The JAX example learns. Its times are printed, never asserted."""

import sys

import pytest

from examples import optax_training


def test_optax_solves_the_adding_problem(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["optax_training.py", "--steps", "400"])
    optax_training.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["100", "200", "300", "400"]
    assert float(rows[-1][1]) == pytest.approx(0, abs=0.01)  # A constant answer gets 0.167.
