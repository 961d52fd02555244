"""`KVCache`, which holds one layer's keys and values, and `Cache`, the part that every public cache has."""

from itertools import product
from typing import NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from octavo.attention.allocation import Layout, empty_rows
from octavo.attention.args import MAX_HEAD_DIM
from octavo.attention.loans import Loan
from octavo.attention.pages import CallerPages
from octavo.attention.pairs import key_value_pair
from octavo.attention.rows import CacheRows, per_row
from octavo.attention.storage import HeadShape, Storage
from octavo.core import checks
from octavo.core.device import device_named
from octavo.core.dispatch import Call
from octavo.core.indices import IntegersLike
from octavo.core.records import Array, ArrayLike
from octavo.core.repeat import describe_with


class Cache:
    """Rows of keys and values. One thread uses a cache at a time."""

    _TO_HOLD_ALL = "A cache made without window= holds every token"

    def __init__(self, rows: CacheRows) -> None:
        self._rows = rows

    @property
    def lengths(self) -> np.ndarray:
        """The tokens in each row, as a new NumPy array of int64."""
        return self._rows.lengths.copy()

    @property
    def capacity(self) -> int:
        """The most tokens that a row can hold."""
        return self._rows.capacity

    @property
    def device(self) -> str:
        """Where the keys and values are: "cpu" or "cuda:N"."""
        return self._rows.device.name

    @property
    def free_pages(self) -> int | None:
        """Pages that no row holds; None unless the cache owns a page pool."""
        return self._rows.free_pages()

    def truncate(self, lengths: IntegersLike) -> None:
        """Keep the first `lengths` tokens (an int, or one a row). It is as if the rest had never come.

        A row that holds only a window can be emptied, or go back 32 tokens from the longest that it has been.
        """
        held = self._rows.lengths
        wanted = per_row("truncate", "lengths", lengths, len(held))
        for row in np.flatnonzero(wanted > held)[:1]:
            raise ValueError(f"truncate: row {row} holds {held[row]} tokens; cannot keep {wanted[row]}")
        shorter = np.flatnonzero(wanted < held)
        for pool, row in product(self._rows.sliding_pools, shorter.tolist()):
            if 0 < wanted[row] < pool.shortest(row):
                raise ValueError(
                    f"truncate: row {row} holds only a window of {pool.window}, so it can keep 0 tokens or "
                    f"at least {pool.shortest(row)}; got {wanted[row]}. {self._TO_HOLD_ALL}"
                )
        self._rows.shrink(shorter, wanted[shorter])

    def reset(self) -> None:
        """Empty every row."""
        self.truncate(0)

    def fork(self, src: int, dst: int) -> None:
        """Make row `dst` a copy of row `src`. A paged cache shares the pages until either row writes."""
        rows = self._rows
        src = checks.integer("fork", "src", src, 0, rows.batch - 1)
        dst = checks.integer("fork", "dst", dst, 0, rows.batch - 1)
        if src == dst:
            return
        if isinstance(rows.pages, CallerPages):
            raise ValueError(
                "fork: the pages of a wrapped cache are the caller's; share them in its block_table"
            )
        rows.check_loans("fork", writing=True)
        try:
            rows.copy_row(src, dst)
        except KeyboardInterrupt:
            rows.copy_row(src, dst)  # what `dst` held may be gone, so the only way out is forward
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled; use fork, or read and append")


def rows_of(cache: Cache) -> CacheRows:
    """The library's way into a cache."""
    return cache._rows


class KVCache(Cache):
    """Keys and values of one layer, for `batch` rows of up to `capacity` tokens.

    `dtype` is "float32", "float16", "bfloat16" or "int8". With `page_size`, rows draw pages from one pool
    of `n_pages`, which by default can fill every row. `value_dim` is for values narrower than `head_dim`.

    With a `window`, a row holds only that many of its last tokens, and a few more for `truncate`. `capacity`
    still bounds its length, and attention takes the window from the cache.
    """

    def __init__(
        self,
        batch: int,
        n_kv_heads: int,
        head_dim: int,
        capacity: int,
        *,
        dtype: DTypeLike = "float16",
        page_size: int | None = None,
        n_pages: int | None = None,
        device: str = "cpu",
        value_dim: int | None = None,
        window: int | None = None,
    ) -> None:
        op = "KVCache"
        n_kv_heads = checks.integer(op, "n_kv_heads", n_kv_heads, 1)
        head_dim = checks.integer(op, "head_dim", head_dim, 1, MAX_HEAD_DIM)
        value_dim = head_dim if value_dim is None else checks.integer(op, "value_dim", value_dim, 1, head_dim)
        shape = HeadShape(n_kv_heads, head_dim, value_dim)
        windows = [0 if window is None else checks.integer(op, "window", window, 1)]
        layout = Layout(batch, capacity, page_size, n_pages)
        super().__init__(empty_rows(op, device_named(op, device), shape, windows, dtype, layout))

    @classmethod
    def wrap(
        cls, k: ArrayLike, v: ArrayLike, lengths: IntegersLike, *, block_table: IntegersLike | None = None
    ) -> Self:
        """A cache that reads and appends in the caller's float arrays, whatever their strides.

        They are (batch, capacity, n_kv_heads, head_dim), or with a (batch, pages) `block_table`,
        (n_pages, page_size, n_kv_heads, head_dim); `v` may be narrower. `lengths` is copied, and the table is
        read by every call. The arrays must keep their memory: after one is resized, the cache refuses
        to work.
        """
        op = "KVCache.wrap"
        with Call(op) as call:
            keys, values = key_value_pair(call, k, v)
            call.writable("k", keys)
            call.writable("v", values)
            if call.device.overlap(keys, values):
                raise ValueError(f"{op}: k overlaps v")
            batch, capacity = keys.shape[:2]
            pages = None
            if block_table is not None:
                page_size = checks.integer(op, "the page size", keys.shape[1], 1)
                pages = CallerPages(op, block_table, page_size, len(keys))
                batch = len(pages.table)
                capacity = pages.table.shape[1] * page_size
            held = per_row(op, "lengths", lengths, batch, capacity)
            if pages is not None:
                pages.prepare(op, np.arange(batch), held, np.zeros_like(held))
            storage = Storage(keys[...], values[...])  # new views, whose shapes the caller cannot set
            cache = cls.__new__(cls)
            loans = (Loan("k", k), Loan("v", v))
            cache._rows = CacheRows(call.device, [storage], held, capacity, [pages] if pages else [], loans)
            return cache

    def append(
        self,
        k: ArrayLike,
        v: ArrayLike,
        *,
        rows: IntegersLike | None = None,
        lengths: IntegersLike | None = None,
    ) -> None:
        """Store floats of shape (batch, tokens, n_kv_heads, head_dim) as they are, and advance the `rows`.

        `lengths` counts the tokens of right-padded rows.
        """
        self._rows.append("KVCache.append", [(k, v)], rows, lengths)

    def read(self, row: int) -> tuple[Array, Array]:
        """Copies of a row's keys and values, each (length, n_kv_heads, its width); int8 as float32.

        With a window, they are only those of the window.
        """
        return self._rows.read("KVCache.read", 0, row)

    def __repr__(self) -> str:
        storage = self._rows.layers[0]
        n_kv_heads, head_dim, value_dim = storage.shape
        more = f", value_dim={value_dim}" if value_dim < head_dim else ""
        more += f", window={storage.window}" if storage.window else ""
        return (
            f"KVCache(batch={self._rows.batch}, n_kv_heads={n_kv_heads}, head_dim={head_dim}, "
            f"capacity={self.capacity}, dtype='{storage.k.dtype}', device={self.device!r}{more})"
        )


describe_with(KVCache, lambda cache: rows_of(cache).description)
