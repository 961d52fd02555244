"""A `QuantizedWeight` in the hands of a NumPy user."""

import numpy as np
import pytest

import octavo as ov
from octavo.quant.habits import Operations
from tests.attending import normal
from tests.compare import assert_same_bits, assert_within


@pytest.fixture
def dense(rng):
    """A matrix that quantizes to itself."""
    return rng.integers(-127, 128, (40, 64)).astype(np.float32) / 64


@pytest.fixture
def qw(dense):
    return ov.QuantizedWeight.from_codes((dense * 64).astype(np.int8), np.full(40, 1 / 64, np.float32))


def test_it_describes_itself_as_a_matrix(qw):
    assert (qw.ndim, len(qw), qw.size, qw.dtype) == (2, 40, 2560, np.float32)
    assert (qw.T.ndim, len(qw.T), qw.T.shape, qw.T.T) == (2, 64, (64, 40), qw)
    assert (np.shape(qw), np.ndim(qw), np.size(qw), np.transpose(qw).shape) == ((40, 64), 2, 2560, (64, 40))


def test_an_array_of_it_is_the_dense_matrix(qw, dense):
    assert_same_bits(np.asarray(qw), dense)
    assert_same_bits(np.array(qw.T, np.float64), dense.T.astype(np.float64))
    assert_same_bits(np.array([qw, qw]), np.array([dense, dense]))
    with pytest.raises(ValueError, match="must be a copy"):
        np.asarray(qw, copy=False)


@pytest.mark.parametrize("shape", [(64,), (3, 64), (2, 3, 64)])
def test_products_run_the_kernel(backend, rng, qw, dense, shape, monkeypatch):
    monkeypatch.setattr(Operations, "dequantize", None)
    qw, rows = qw.to(backend.device), normal(rng, *shape)
    columns = rows if rows.ndim == 1 else rows.swapaxes(-1, -2).copy()
    x, y = backend.put(rows), backend.put(columns)
    for got in (x @ qw.T, np.matmul(x, qw.T), np.dot(x, qw.T)):
        assert_within(backend.get(got), rows @ dense.T, 2e-3)
    for got in (qw @ y, np.matmul(qw, y), *([np.dot(qw, y)] if y.ndim < 3 else [])):
        assert_within(backend.get(got), dense @ columns, 2e-3)


def test_a_product_writes_to_out(rng, qw):
    x, out, turned = normal(rng, 3, 64), np.empty((3, 40), np.float32), np.empty((40, 3), np.float32)
    assert np.matmul(x, qw.T, out=out) is out
    assert np.dot(qw, x.T, turned) is turned
    assert_same_bits(out, ov.linear(x, qw))
    assert_same_bits(turned.T, out)


@pytest.mark.parametrize(
    "index",
    [np.s_[:32], np.s_[5:9, :], np.s_[::-3, ...], np.s_[9:9], [3, -1, 3], np.arange(40) % 3 == 0],
    ids=str,
)
def test_rows_are_a_weight(qw, dense, index):
    rows = qw[index]
    assert (type(rows), rows.format) == (ov.QuantizedWeight, qw.format)
    assert_same_bits(np.asarray(rows), dense[index])


def test_one_row_is_floats(qw, dense):
    assert_same_bits(qw[-2], dense[-2])
    assert_same_bits(np.stack(list(qw)), dense)
    with pytest.raises(IndexError, match="40"):
        qw[40]


@pytest.mark.parametrize(
    "habit",
    [
        lambda qw: np.ones(40) @ qw,
        lambda qw: qw.T @ np.ones(40),
        lambda qw: qw @ qw.T,
        lambda qw: np.dot(qw, np.ones((2, 64, 3))),
        lambda qw: np.matmul(np.ones(64), qw.T, dtype=np.float32),
        lambda qw: np.ones(64) + qw,
        lambda qw: qw * 2,
        lambda qw: -qw.T,
        lambda qw: qw > 0,
        lambda qw: np.abs(qw),
        lambda qw: np.mean(qw),
        lambda qw: np.concatenate([qw, qw]),
        lambda qw: qw[:, :3],
        lambda qw: qw.T[0],
    ],
)
def test_anything_else_says_what_to_call(qw, habit):
    with pytest.raises(TypeError, match=r"octavo\.dequantize"):
        habit(qw)


def test_it_does_not_leave_a_gpu_unasked(cuda, qw):
    with pytest.raises(TypeError, match=r'qw\.to\("cpu"\)'):
        np.asarray(qw.to(cuda.device))
