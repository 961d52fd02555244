"""`KVCache`: one layer's keys and values."""

from typing import Any, Self

import numpy as np

from octavo.attention.args import MAX_HEAD_DIM, NO_ROPE, AppendArgs, sequence_table
from octavo.attention.pages import CallerPages
from octavo.attention.rows import CacheRows, per_row
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.device import device_named
from octavo.core.dispatch import Call
from octavo.core.records import Array, heads


def key_value_pair(call: Call, k: Any, v: Any) -> tuple[Array, Array]:
    k = call.floats("k", k)
    if k.ndim != 4:
        raise ValueError(f"{call.op}: k must have shape (batch, tokens, n_kv_heads, head_dim); got {k.shape}")
    checks.integer(call.op, "n_kv_heads", k.shape[2], 1)
    checks.integer(call.op, "head_dim", k.shape[3], 1, MAX_HEAD_DIM)
    v = call.floats("v", v, k.shape)
    if v.dtype != k.dtype:
        raise TypeError(f"{call.op}: k and v must have one dtype; got {k.dtype} and {v.dtype}")
    return k, v


class KVCache(CacheRows):
    """Keys and values of one layer, for `batch` rows of up to `capacity` tokens.

    `dtype` is "float32", "float16", "bfloat16" or "int8". With `page_size`, rows draw pages from one pool
    of `n_pages`, which by default can fill every row.
    """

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
        home = device_named("KVCache", device)
        self._allocate("KVCache", home, [(n_kv_heads, head_dim)], batch, capacity, dtype, page_size, n_pages)

    @classmethod
    def wrap(cls, k: Any, v: Any, lengths: Any, *, block_table: Any = None) -> Self:
        """A cache that reads and appends in the caller's arrays, whatever their strides.

        They are (batch, capacity, n_kv_heads, head_dim), or with a (batch, pages) `block_table`,
        (n_pages, page_size, n_kv_heads, head_dim). `lengths` is copied; the table is read by every call.
        """
        op = "KVCache.wrap"
        with Call(op) as call:
            k, v = key_value_pair(call, k, v)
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
            return cache

    def append(self, k: Any, v: Any, *, rows: Any = None, lengths: Any = None) -> None:
        """Store (batch, tokens, n_kv_heads, head_dim) as they are; `lengths` counts right-padded rows."""
        op = "KVCache.append"
        with Call(op) as call:
            k, v = key_value_pair(call, k, v)
            self._accept(call, k.shape[2:], {"k": k, "v": v})
            batch, tokens = k.shape[:2]
            rows = self._select(op, rows, batch)
            counts = per_row(op, "lengths", tokens if lengths is None else lengths, batch, tokens)
            with self._growing(op, rows, counts) as past:
                table = call.device.upload(sequence_table(rows, 0, past + counts, counts, past))
                args = AppendArgs(heads(k), heads(v), self._store(0), table, NO_ROPE, tokens)
                call.device.run(call.device.kernels("attention").append(args, batch))

    def read(self, row: int) -> tuple[Any, Any]:
        """Copies of a row's keys and values, each (length, n_kv_heads, head_dim). int8 comes back as float32."""
        op = "KVCache.read"
        rows = np.array([checks.integer(op, "row", row, 0, len(self._lengths) - 1)])
        with self._home.current(), self._growing(op, rows, np.zeros_like(rows)) as (length,):
            pages = rows if self._pages is None else self._pages.table[row, : -(-length // self._pages.page_size)]
            k, v = self._layers[0].read(self._home, pages.tolist(), int(length))
            return self._home.upload(k), self._home.upload(v)

    def _accept(self, call: Call, shape: tuple[int, ...], arrays: dict[str, Array | None]) -> None:
        """Check that tokens of (n_kv_heads, head_dim) fit, and that writing them cannot change `arrays`."""
        call.on("cache", self._home)
        layer = self._layers[0]
        if shape != layer.k.shape[-2:]:
            raise ValueError(f"{call.op}: the cache holds (n_kv_heads, head_dim) = {layer.k.shape[-2:]}; got {shape}")
        if not layer.padded:  # only a wrapped cache's memory is within the caller's reach
            for name, array in arrays.items():
                if array is not None and any(self._home.overlap(array, own) for own in layer.arrays):
                    raise ValueError(f"{call.op}: {name} overlaps the cache")

    def __repr__(self) -> str:
        k = self._layers[0].k
        return (
            f"KVCache(batch={len(self._lengths)}, n_kv_heads={k.shape[-2]}, head_dim={k.shape[-1]}, "
            f"capacity={self._capacity}, dtype='{k.dtype}', device={self.device!r})"
        )
