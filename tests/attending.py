"""What the tests of attention share."""

import numpy as np

import octavo as ov
from tests.compare import DTYPES, rounding

F32, F16 = DTYPES[:2]


def normal(rng, *shape, dtype=F32):
    return rng.standard_normal(shape).astype(dtype)


def put_options(backend, options):
    return {
        name: backend.put(value) if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }


def attention(backend, *arrays, **options):
    result = ov.fused_attention(*map(backend.put, arrays), **put_options(backend, options))
    return tuple(map(backend.get, result)) if isinstance(result, tuple) else backend.get(result)


def tolerance(backend, dtype):
    """For unit-normal operands. Tensor cores also round the rotated query and the softmax terms."""
    return 1e-5 + rounding(dtype) * (4 if backend.exact or dtype == F32 else 10)
