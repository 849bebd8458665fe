"""Bad input gets an error that names the argument and the cause."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import recurra as rc

W, X, H = np.ones((3, 5), np.float32), np.ones((4, 8, 3), np.float32), np.ones((8, 5), np.float32)
RAGGED = rc.Ragged(np.ones((5, 3), np.float32), [0, 2, 5])


def cell(p, x, h, *static):
    return h, rc.tanh(x @ p + h)


@pytest.fixture(autouse=True)
def _no_kernel_may_run(monkeypatch):
    monkeypatch.delattr("recurra.runner.Runner.run")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"state": H.T},
            rc.ShapeError,
            r"state has shape \(5, 8\), expected \(batch=8, .*transposed",
        ),
        ({"state": H[:1]}, rc.ShapeError, r"state has shape \(1, 5\), expected \(batch=8"),
        ({"state": H[None]}, rc.ShapeError, r"state has shape \(1, 8, 5\)"),
        ({"state": 0.0}, rc.DTypeError, "state is of type float, expected a NumPy array"),
        ({"state": np.float32(0)}, rc.ShapeError, "state is a scalar"),
        ({"state": np.ones(5)}, rc.DTypeError, "state is float64 but inputs is float32.*astype"),
        ({"params": {"w": np.ones(2)}}, rc.DTypeError, r"params\['w'\] is float64 but inputs"),
        ({"inputs": X[0]}, rc.ShapeError, r"expected \(steps, batch, width\).*x\[:, None\]"),
        ({"inputs": [X[0], X[0]]}, rc.ShapeError, "Ragged.from_list"),
        (
            {"inputs": (X, X[1:])},
            rc.ShapeError,
            r"inputs\[1\] has shape \(3, 8, 3\), expected \(steps=4",
        ),
        ({"inputs": X.astype(np.float16)}, rc.DTypeError, "inputs is float16, but kernels compute"),
        ({"inputs": X.astype(complex)}, rc.DTypeError, "inputs has dtype complex128"),
        ({"inputs": np.ma.array(X)}, rc.DTypeError, "inputs is a masked array"),
        ({"inputs": torch.ones(4, 8, 3).double()}, rc.DTypeError, "but inputs is float64"),
        ({"inputs": None}, rc.ArgumentError, "steps= must say"),
        ({"steps": 5}, rc.ShapeError, "steps is 5, but the inputs have 4"),
        ({"inputs": None, "steps": -1}, rc.ArgumentError, "steps is -1"),
        ({"lengths": [5] + [1] * 7}, rc.ShapeError, r"lengths\[0\] is 5, expected 0 to steps=4"),
        ({"lengths": [1] * 7 + [-1]}, rc.ShapeError, r"lengths\[7\] is -1"),
        ({"lengths": [1] * 4}, rc.ShapeError, "lengths has 4 entries.*batch_first"),
        ({"lengths": [1.5] * 8}, rc.DTypeError, "lengths has dtype float64, expected integers"),
        ({"lengths": [[1] * 8]}, rc.ShapeError, r"lengths has shape \(1, 8\)"),
        ({"mask": np.ones((8, 4))}, rc.ShapeError, r"mask has shape \(8, 4\).*transposed"),
        ({"mask": np.full((4, 8), 0.5)}, rc.ArgumentError, "mask holds 0.5"),
        ({"resets": np.full((4, 8), np.nan)}, rc.ArgumentError, "resets holds nan"),
        ({"reset_state": (H, H)}, rc.DTypeError, "reset_state is of type tuple"),
        ({"reset_state": H[:, 1:]}, rc.ShapeError, r"reset_state has shape \(8, 4\).*width=5"),
        ({"static": H[1:]}, rc.ShapeError, r"static has shape \(7, 5\), expected \(batch=8"),
        ({"reverse": "no"}, rc.DTypeError, "reverse is 'no', expected True or False"),
        ({"length": [1]}, TypeError, "'length' is not a keyword.*lengths"),
        ({"inputs": RAGGED, "lengths": [1, 1]}, rc.ArgumentError, "lengths was given with ragged"),
        ({"inputs": RAGGED}, rc.ShapeError, r"state has shape \(8, 5\), expected \(batch=2"),
        ({"inputs": RAGGED, "mask": np.ones((3, 2))}, rc.ShapeError, r"expected \(total=5\)"),
        ({"inputs": (RAGGED, RAGGED[::-1])}, rc.ShapeError, r"inputs\[1\] has other offsets"),
        (
            {"params": SimpleNamespace(w=W)},
            rc.DTypeError,
            "SimpleNamespace, whose contents would get no",
        ),
        (
            {"cell": lambda p, x, h: (h, h), "static": H},
            rc.TraceError,
            "a fourth exactly when static=",
        ),
        ({"cell": "gru"}, rc.DTypeError, "cell is of type str"),
        ({"wrt": "weights"}, rc.ArgumentError, "wrt is 'weights', expected one or more of"),
    ],
)
def test_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        rc.vjp(**{"cell": cell, "params": W, "inputs": X, "state": H} | changes)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 5], "offsets starts at 1"),
        ([], "offsets is empty"),
        ([0, 4, 2, 5], "offsets falls from 4 to 2 at index 2"),
        ([0, 6], "offsets ends at 6, but values has 5 rows"),
        ([0.0, 5.0], "offsets has dtype float64"),
        ([[0, 5]], r"offsets has shape \(1, 2\)"),
    ],
)
def test_offsets(offsets, message):
    with pytest.raises(rc.RecurraError, match=message):
        rc.Ragged(RAGGED.values, offsets)


def test_offsets_that_were_changed_afterwards():
    ragged = RAGGED[:]
    ragged.offsets.flags.writeable = True
    ragged.offsets[-1] = 10**9
    with pytest.raises(rc.ShapeError, match="offsets ends at 1000000000"):
        rc.scan(cell, W, ragged, H[0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p, x, h: h if x[0] > 0 else -h, r"branches on a traced value. Use recurra.where"),
        (lambda p, x, h: max(h, -h), "branches on a traced value"),
        (lambda p, x, h: math.tanh(h), "needs the number in a traced value"),
        (lambda p, x, h: np.sin(h), "calls sin, which cells lack"),
        (lambda p, x, h: np.cumsum(h), "calls cumsum, which cells lack"),
        (lambda p, x, h: np.array([h, h]), "turns a traced value into a NumPy array"),
        (lambda p, x, h: np.add(h, h, out=H[0]), "calls numpy.add in place"),
        (lambda p, x, h: h.reshape(1, 5), r"uses \.reshape"),
        (lambda p, x, h: h.__setitem__(0, 1), "assigns into a traced value"),
        (lambda p, x, h: h % 2, "uses // or %"),
        (lambda p, x, h: [*h], "unpacks or loops over one row of width 5"),
        (lambda p, x, h: p[x[0]], "Do look-ups outside the cell"),
        (lambda p, x, h: h[::2], "slices a row with a step"),
        (lambda p, x, h: h.shape[1], "one row and no batch"),
        (lambda p, x, h: rc.max(h, h), "use maximum"),
        (lambda p, x, h: np.sum(h, dtype=float), "calls sum with dtype="),
        (lambda p, x, h: h[5], "indexes past the end"),
        (lambda p, x, h: h.mean(axis=0), "one row and no batch"),
        (lambda p, x, h: x + h, "applies add to widths 3 and 5"),
        (
            lambda p, x, h: h @ p,
            r"multiplies shape \(5,\) by shape \(3, 5\). Does the weight need .T",
        ),
        (lambda p, x, h: h * H, r"uses an array of shape \(8, 5\) as a row.*static"),
        (lambda p, x, h: h * np.ones(5), "uses a float64 array in a float32 cell"),
        (lambda p, x, h: h * "2", "uses a str"),
        (lambda p, x, h: rc.split(h, 2), "splits width 5 into 2 equal parts"),
        (lambda p, x, h: rc.split(h, [2, 4]), "must add up to it"),
        (lambda p, x, h: p + p.T, r"applies add to weights of shapes \(3, 5\) and \(5, 3\)"),
    ],
)
def test_what_cannot_be_traced(body, message):
    with pytest.raises(rc.RecurraError, match=message) as caught:
        rc.scan(lambda p, x, h: (body(p, x, h), h), W, X, H)
    place, _, source = str(caught.value).partition("\n")
    assert place.startswith(f"test_errors.py:{body.__code__.co_firstlineno} ")
    assert "lambda p, x, h" in source


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda p, x, h: h, r"\(test_errors.py:\d+\) returned Row.*expected a pair"),
        (
            lambda p, x, h: (h, (h, h)),
            r"returned a state shaped \(\*, \*\) but was given one shaped \*",
        ),
        (lambda p, x, h: (h, x), "state has width 5, but .* returns width 3"),
        (lambda p, x, h: (h, rc.sum(h)), "state has width 5, but .* returns width 1"),
    ],
)
def test_wrong_results(wrong, message):
    with pytest.raises(rc.RecurraError, match=message):
        rc.scan(wrong, W, X, H)


def test_a_value_kept_from_an_earlier_trace():
    kept = []

    def remembering(p, x, h):
        kept.append(h)
        return h + kept[0], h

    rc.explain(remembering, W, X, H)
    with pytest.raises(rc.TraceError, match="from an earlier trace"):
        rc.scan(remembering, W, X, H)


def with_params(**changes):
    layer = rc.GRU(3, 5)
    layer.params |= changes
    return layer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rc.GRU(3, -1), "hidden_size is -1"),
        (lambda: rc.LSTM(3, 2.5), "hidden_size is 2.5"),
        (lambda: rc.LSTM(3, "5"), "hidden_size is '5'"),
        (lambda: rc.GRU(3, 5, 0), "num_layers is 0"),
        (lambda: rc.GRU(3, 5, dtype=np.float16), "dtype is float16"),
        (lambda: rc.RNN(3, 5, activation="Tanh"), "activation is 'Tanh', expected .* tanh"),
        (lambda: rc.LSTM(3, 5, cell_clip=-1), "cell_clip is -1"),
        (lambda: rc.LSTM(3, 5, projection_clip=1), "has no projection"),
        (lambda: rc.GRU(4, 5)(X), "inputs has width 3, but this layer takes 4"),
        (lambda: rc.GRU(4, 5).freeze().step(X[0]), "has width 3, but this layer takes 4"),
        (lambda: rc.GRU(3, 5)(X, static=H), "static was given, but this layer takes none"),
        (lambda: rc.GRU(3, 5)(X, H), r"expected \(layers\*directions=1, batch=8, width=5\)"),
        (lambda: rc.LSTM(3, 5)(X, H[None]), r"state is nested as \*, expected \(\*, \*\)"),
        (lambda: rc.GRU(3, 5)([X[0], H]), r"sequence 1 has shape \(8, 5\) but sequence 0"),
        (lambda: rc.GRU(3, 5).step(X[0, 0]), r"frame has shape \(3,\), expected \(batch, width\)"),
        (lambda: rc.GRU(3, 5).step(X[0], mask=[1]), r"mask has shape \(1,\), expected \(batch=8\)"),
        (lambda: rc.GRU(3, 5, bidirectional=True).step(X[0]), "bidirectional layer cannot step"),
        (lambda: rc.GRU(3, 5).freeze("int4"), "precision is 'int4'"),
        (
            lambda: with_params(weight_ih_l0=np.ones((3, 15)))(X),
            r"expected \(15, 3\). Is it transposed",
        ),
        (lambda: with_params(weight_ih=W)(X), r"should not have \['weight_ih'\]"),
        (
            lambda: rc.scan(rc.cells.rnn, {"weight_ih": W, "weight_hh": W, "bias": W}, X, H),
            "has .*bias,",
        ),
        (
            lambda: rc.scan(rc.cells.gru, {"weight_ih": W.T, "weight_hh": W}, X, H),
            "first axis of 15",
        ),
        (lambda: np.tanh(RAGGED), r"Compute on its \.values"),
        (lambda: rc.set_num_threads(0), "count is 0"),
        (lambda: rc.backend("gpu").__enter__(), "'gpu', which is not a back end"),
    ],
)
def test_layers_and_settings(call, message):
    with pytest.raises(rc.RecurraError, match=message):
        call()


def test_a_keyword_of_another_library():
    with pytest.raises(TypeError, match=r"RNN has no keyword 'nonlinearity'\. Use activation="):
        rc.RNN(3, 5, nonlinearity="relu")


def test_cotangents(monkeypatch):
    monkeypatch.undo()
    (outputs, final), pullback = rc.vjp(cell, W, X, H)
    with pytest.raises(rc.ShapeError, match=r"d_outputs has shape \(8, 5\), expected \(steps=4"):
        pullback(final)
    with pytest.raises(rc.ShapeError, match=r"d_final has shape \(4, 8, 5\)"):
        pullback(None, outputs)
    with pytest.raises(rc.DTypeError, match="d_outputs is float64 but the scan is float32"):
        pullback(np.ones(outputs.shape))
