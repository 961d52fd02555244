"""Element types, and the codes by which kernels on both back ends know them."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT64: DType = np.dtype(np.float64)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
FLOATS = frozenset((FLOAT32, FLOAT16, BFLOAT16, FLOAT64))

# "fast" lets a product round its float operand to 16 bits, and "int8" to 8.
PRECISIONS = ("fast", "exact", "int8")

# Mirrored by `enum Code` in cuda/common.cuh. I4, I5 and I6 are a weight's packed signed codes; T4 is stored
# as I4 is, and looked up in a table.
F32, F16, BF16, F64, I8, I4, BOOL, U8, I5, I6, T4 = range(11)
CODES = {FLOAT32: F32, FLOAT16: F16, BFLOAT16: BF16, FLOAT64: F64, INT8: I8, np.dtype(bool): BOOL, UINT8: U8}
BITS = {F32: 32, F16: 16, BF16: 16, I8: 8, I4: 4, I5: 5, I6: 6, T4: 4}


def dtype_of(name: str) -> DType:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def dtype_named(op: str, name: str, value: object, allowed: tuple[str, ...]) -> DType:
    """The dtype that `value` spells, as a string or a NumPy or PyTorch dtype."""
    spelled = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    if spelled not in allowed:
        raise ValueError(f"{op}: {name} must be one of {', '.join(allowed)}; got {value!r}")
    return dtype_of(spelled)
