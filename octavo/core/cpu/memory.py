"""Host memory for kernels: aligned, and in huge pages where the system has them.

Streaming a small model's weights through 4 KiB pages misses the TLB every few hundred nanoseconds.
"""

import ctypes
import mmap
import sys
import threading
import weakref
from contextlib import suppress
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from octavo.core.arithmetic import round_up

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
SLAB = 32 * HUGE_PAGE
SLAB_SIZES = range(16 << 10, SLAB // 8)
DATA_FIELD = object.__basicsize__  # an array's data pointer follows the object header (NumPy's C ABI)
_read_pointer = ctypes.c_size_t.from_address


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, in a tenth of the time."""
    return _read_pointer(id(array) + DATA_FIELD).value


def check_object_layout(data_field: int = DATA_FIELD) -> None:
    """Raise unless an array's data pointer is where `address` reads it."""
    arrays = (np.zeros(4), np.zeros(4)[1:])
    if not (
        sys.implementation.name == "cpython"  # elsewhere `id` is no address
        and ctypes.sizeof(ctypes.c_void_p) == 8
        and all(_read_pointer(id(a) + data_field).value == a.ctypes.data for a in arrays)
    ):
        raise ImportError(
            "Octavo needs the object layout of NumPy 2 on a 64-bit CPython, which NumPy "
            f"{np.__version__} on {sys.implementation.name} {sys.version.split()[0]} does not have"
        )


check_object_layout()


def _huge_pages(size: int) -> tuple[mmap.mmap, int]:
    """A mapping, and the offset in it of `size` aligned bytes, which take memory only once touched."""
    try:
        pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    start = -address(np.frombuffer(pages, np.uint8)) % HUGE_PAGE
    with suppress(OSError):  # a kernel without transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
    return pages, start


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size >= HUGE_PAGE and HAS_HUGE_PAGES:
        pages, start = _huge_pages(size)
        return np.frombuffer(pages, np.uint8, size, start).view(dtype).reshape(shape)
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % CACHE_LINE)


class _Slabs(threading.local):
    """Middling arrays side by side in huge pages. Addresses are not reused, but each array's memory goes back
    to the system with it, so a survivor holds on to no more than its own.
    """

    _pages: mmap.mmap
    _next = _end = 0

    def take(self, size: int) -> np.ndarray:
        rounded = round_up(size, mmap.PAGESIZE)
        if self._next + rounded > self._end:
            self._pages, self._next = _huge_pages(SLAB)
            self._end = self._next + SLAB
        raw = np.frombuffer(self._pages, np.uint8, size, self._next)
        weakref.finalize(raw, self._pages.madvise, mmap.MADV_DONTNEED, self._next, rounded).atexit = False
        self._next += rounded
        return raw


_slabs = _Slabs()


def lasting_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """For weights and caches. A short-lived neighbour would split their huge page when it went."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size in SLAB_SIZES and HAS_HUGE_PAGES:
        return _slabs.take(size).view(dtype).reshape(shape)
    return aligned_zeros(shape, dtype)
