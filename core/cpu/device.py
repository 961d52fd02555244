"""The CPU as a device. Importing this does not import Numba."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from math import prod
from typing import Any

import numpy as np

from octavo.core.device import Device, Program, Shape, Step

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
_DATA_FIELD = object.__basicsize__  # an array's data pointer follows the object header (NumPy's C ABI)
_read_pointer = ctypes.c_size_t.from_address


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, in a tenth of the time."""
    return _read_pointer(id(array) + _DATA_FIELD).value


def aligned_zeros(shape: Shape, dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line. Large ones take memory only once touched, in huge pages if it can."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        alignment = HUGE_PAGE
        try:
            pages = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size} bytes for an array of shape {shape}") from error
        raw = np.frombuffer(pages, np.uint8)
        with suppress(OSError):  # a kernel without transparent huge pages
            pages.madvise(mmap.MADV_HUGEPAGE, -address(raw) % alignment, size // HUGE_PAGE * HUGE_PAGE)
    else:
        alignment = CACHE_LINE
        raw = np.zeros(size + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % alignment)


@cache
def _step_table() -> Any:
    from octavo.core.cpu.threads import StepTable

    return StepTable


class Cpu(Device):
    name = kind = "cpu"

    def empty(self, shape: Shape, dtype: Any) -> np.ndarray:
        return np.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> np.ndarray:
        return aligned_zeros(shape, dtype)

    def upload(self, host: np.ndarray) -> np.ndarray:
        return np.asarray(host, order="C")

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def write(self, array: np.ndarray, host: np.ndarray) -> None:
        array[...] = host

    def address(self, array: np.ndarray) -> int:
        return address(array)

    def overlap(self, a: np.ndarray, b: np.ndarray) -> bool:
        try:
            return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def program(self, steps: Sequence[Step]) -> Program:
        return _step_table()(steps)


CPU = Cpu()
