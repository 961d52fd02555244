"""`KVCache`: one layer's keys and values."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Self

import numpy as np

from octavo.attention.args import MAX_HEAD_DIM
from octavo.attention.loans import Loan
from octavo.attention.pages import CallerPages, CopyPage
from octavo.attention.rows import CacheRows, key_value_pair, per_row
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.device import device_named
from octavo.core.dispatch import Call
from octavo.core.indices import IntegersLike
from octavo.core.libraries import ALIGNMENT
from octavo.core.records import Array
from octavo.core.repeat import describe_with


class KVCache(CacheRows):
    """Keys and values of one layer, for `batch` rows of up to `capacity` tokens.

    `dtype` is "float32", "float16", "bfloat16" or "int8". With `page_size`, rows draw pages from one pool
    of `n_pages`, which by default can fill every row.
    """

    _loans: tuple[Loan, ...] = ()  # the caller's arrays, if the cache wraps them

    def __init__(
        self,
        batch: int,
        n_kv_heads: int,
        head_dim: int,
        capacity: int,
        *,
        dtype: Any = "float16",
        page_size: int | None = None,
        n_pages: int | None = None,
        device: str = "cpu",
    ) -> None:
        op = "KVCache"
        shape = (
            checks.integer(op, "n_kv_heads", n_kv_heads, 1),
            checks.integer(op, "head_dim", head_dim, 1, MAX_HEAD_DIM),
        )
        self._allocate(op, device_named(op, device), [shape], batch, capacity, dtype, page_size, n_pages)

    @classmethod
    def wrap(
        cls, k: Array, v: Array, lengths: IntegersLike, *, block_table: IntegersLike | None = None
    ) -> Self:
        """A cache that reads and appends in the caller's arrays, whatever their strides.

        They are (batch, capacity, n_kv_heads, head_dim), or with a (batch, pages) `block_table`,
        (n_pages, page_size, n_kv_heads, head_dim). `lengths` is copied; the table is read by every call.
        The arrays must keep their memory: after one is resized, the cache refuses to work.
        """
        op = "KVCache.wrap"
        with Call(op) as call:
            sources = {"k": k, "v": v}
            k, v = (array[...] for array in key_value_pair(call, k, v))  # views, which only we can reshape
            call.writable("k", k)
            call.writable("v", v)
            if call.device.overlap(k, v):
                raise ValueError(f"{op}: k overlaps v")
            batch, capacity, pages = len(k), k.shape[1], None
            if block_table is not None:
                page_size = checks.integer(op, "the page size", k.shape[1], 1)
                pages = CallerPages(op, block_table, page_size, len(k))
                batch, capacity = len(pages.table), pages.table.shape[1] * page_size
            lengths = per_row(op, "lengths", lengths, batch, capacity)
            if pages is not None:
                pages.prepare(op, np.arange(batch), lengths, np.zeros_like(lengths))
            cache = cls.__new__(cls)
            cache._adopt(call.device, [Storage(k, v)], lengths, capacity, pages)
            cache._loans = tuple(Loan(name, source) for name, source in sources.items())
            return cache

    def append(
        self, k: Array, v: Array, *, rows: IntegersLike | None = None, lengths: IntegersLike | None = None
    ) -> None:
        """Store floats of shape (batch, tokens, n_kv_heads, head_dim) as they are, and advance the `rows`.

        `lengths` counts the tokens of right-padded rows.
        """
        self._check_memory("KVCache.append", writing=True)
        self._append("KVCache.append", [(k, v)], rows, lengths)

    def read(self, row: int) -> tuple[Array, Array]:
        """Copies of a row's keys and values, each (length, n_kv_heads, head_dim); int8 as float32."""
        self._check_memory("KVCache.read", writing=False)
        return self._read("KVCache.read", 0, row)

    def fork(self, src: int, dst: int) -> None:
        """Make row `dst` a copy of row `src`. A paged cache shares the pages until either row writes."""
        self._check_memory("fork", writing=True)
        super().fork(src, dst)

    @property
    def _borrowed(self) -> list[Array]:
        """The arrays of this cache that a caller's other arrays could overlap."""
        return self._layers[0].arrays if self._loans else []

    @cached_property
    def _description(self) -> tuple[Hashable, list[Array]]:
        """All that a plan may assume of this cache, and the arrays that it may point at. Neither changes."""
        arrays = self._layers[0].arrays + ([] if self._table is None else [self._table])
        layouts = [(a.shape, a.strides, a.dtype, self._home.address(a) % ALIGNMENT) for a in arrays]
        kind = (self._home.name, type(self._pages), bool(self._loans), len(self._lengths), self._capacity)
        return repr((kind, layouts)), arrays  # a string remembers its hash

    def _prepare_pages(
        self,
        op: str,
        rows: np.ndarray,
        past: np.ndarray,
        counts: np.ndarray,
        copy_page: CopyPage,
        write: Callable[[Array, np.ndarray], None],
    ) -> None:
        """The paging of `_make_room`, for a replay, which has its own ways to reach the device."""
        pages = self._pages
        assert pages is not None
        pages.begin(self._lengths)
        pages.prepare(op, rows, past, counts, copy_page)
        if self._table_version != pages.version:
            write(self._table, pages.table)
            self._table_version = pages.version

    def _check_memory(self, op: str, writing: bool) -> None:
        for loan in self._loans:
            loan.check(op, writing)

    def __repr__(self) -> str:
        k = self._layers[0].k
        return (
            f"KVCache(batch={len(self._lengths)}, n_kv_heads={k.shape[-2]}, head_dim={k.shape[-1]}, "
            f"capacity={self._capacity}, dtype='{k.dtype}', device={self.device!r})"
        )


describe_with(KVCache, lambda cache: cache._description)
