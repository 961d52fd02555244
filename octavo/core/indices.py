"""Lengths, positions and ids that stay on a GPU, so that a call can be captured in a CUDA graph."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from octavo.core.dispatch import DLPACK_CUDA, DLPACK_MANAGED, Call
from octavo.core.records import Array

IntegersLike: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]] | Array


def is_on_gpu(value: object) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def device_integers(call: Call, name: str, value: Array) -> Array:
    """`value` as int32 or int64 on the call's device. Nothing reads it here, so kernels must check it."""
    array = call.array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{call.op}: {name} must hold integers; got {array.dtype}")
    return array if array.dtype in (np.int32, np.int64) else array.astype(np.int64)
