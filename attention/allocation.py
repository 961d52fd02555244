"""Making the storage and the page pools of a new cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from octavo.attention.args import BLOCK
from octavo.attention.pages import PagePool
from octavo.attention.rows import CACHE_DTYPES, MAX_TOKENS, CacheRows
from octavo.attention.sliding import PAGE_SIZE, SlidingPool
from octavo.attention.storage import HeadShape, Storage
from octavo.core import checks
from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.device import Device
from octavo.core.dtypes import dtype_named


class Layout(NamedTuple):
    """The rows and pages of a cache, as `KVCache` takes them, unchecked."""

    batch: int
    capacity: int
    page_size: int | None = None
    n_pages: int | None = None
    # Whether a scheduler slides the windows and sizes their pools. It admits and finds texts by a pool of
    # whole texts, which such a cache has even if no layer is stored in it.
    is_managed: bool = False


def empty_rows(
    op: str, device: Device, shape: HeadShape, windows: Sequence[int], dtype: DTypeLike, layout: Layout
) -> CacheRows:
    """Rows with storage of their own, for a layer with each of `windows`. One with 0 holds every token."""
    batch = checks.integer(op, "batch", layout.batch)
    capacity = checks.integer(op, "capacity", layout.capacity, 0, MAX_TOKENS)
    element = dtype_named(op, "dtype", dtype, CACHE_DTYPES)
    if layout.page_size is None and layout.n_pages is not None:
        raise ValueError(f"{op}: n_pages needs a page_size")
    pools: list[PagePool] = []
    if layout.page_size is None and not any(windows):
        slots = round_up(capacity, BLOCK)
        counts = {0: batch}
    else:
        page_size = PAGE_SIZE if layout.page_size is None else layout.page_size
        slots = checks.integer(op, "page_size", page_size, 1, MAX_TOKENS)
        n_pages = batch * ceil_div(capacity, slots) if layout.n_pages is None else layout.n_pages
        n_pages = checks.integer(op, "n_pages", n_pages)
        if 0 in windows or layout.is_managed:
            pools.append(PagePool(batch, capacity, slots, n_pages))
        for window in sorted(set(windows) - {0}, reverse=True):
            pools.append(SlidingPool(batch, capacity, slots, n_pages, window, layout.is_managed))
        counts = {pool.window: pool.n_pages for pool in pools}
    with device.current():
        layers = [
            Storage.allocate(device, counts[window], slots, shape, element, window) for window in windows
        ]
        rows = CacheRows(device, layers, np.zeros(batch, np.int64), capacity, pools)
        device.synchronize()  # appends may come on other streams
    return rows
