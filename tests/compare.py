"""Comparisons that bound every element, and that NaN fails."""

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [np.dtype("float32"), np.dtype("float16"), BF16]


def rounding(dtype):
    """The relative error of rounding to `dtype`. float64 is computed in float32."""
    return max(float(ml_dtypes.finfo(dtype).eps), 2.0**-23) / 2


def assert_within(got, want, bound):
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    with np.errstate(invalid="ignore"):
        good = (np.abs(got - want) <= bound) | (got == want)
    if not good.all():
        at = tuple(map(int, np.argwhere(~good)[0]))
        allowed = np.broadcast_to(bound, got.shape)[at]
        raise AssertionError(
            f"{(~good).sum()} of {good.size} differ; at {at}: {got[at]} vs {want[at]} +- {allowed}"
        )


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert not np.isnan(want.astype(np.float64)).any()
    assert got.tobytes() == want.tobytes(), f"{(got != want).sum()} of {got.size} differ"


def assert_same(backend, got, want, bound):
    """The same bits on the CPU, and within `bound` on CUDA."""
    if backend.exact:
        assert_same_bits(got, want)
    else:
        assert_within(got, want, bound)
