"""The rows of a cache: their lengths and pages, which any number of layers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from octavo.attention.args import BLOCK, MAX_HEAD_DIM, NO_ROPE, AppendArgs, Store, sequence_table
from octavo.attention.kernels import kernels_for
from octavo.attention.pages import CallerPages, PagePool
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.device import Device
from octavo.core.dispatch import Call, host_integers
from octavo.core.dtypes import dtype_named
from octavo.core.records import Array, heads

CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8")
MAX_TOKENS = 2**30


def per_row(op: str, name: str, value: Any, rows: int, most: int = MAX_TOKENS) -> np.ndarray:
    """One integer for each row, from an array, a list, or one int for all."""
    array = host_integers(op, name, value, 0, most)
    if array.shape not in ((), (rows,)):
        raise ValueError(f"{op}: {name} must have shape ({rows},); got {array.shape}")
    return array if array.ndim else np.full(rows, array)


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


class CacheRows:
    """One thread uses a cache at a time."""

    def _allocate(
        self,
        op: str,
        home: Device,
        shapes: list[tuple[int, int]],
        batch: int,
        capacity: int,
        dtype: Any,
        page_size: int | None,
        n_pages: int | None,
    ) -> None:
        """Own storage for layers with the given (n_kv_heads, head_dim)."""
        batch, capacity = (
            checks.integer(op, "batch", batch),
            checks.integer(op, "capacity", capacity, 0, MAX_TOKENS),
        )
        dtype = dtype_named(op, "dtype", dtype, CACHE_DTYPES)
        if page_size is None:
            if n_pages is not None:
                raise ValueError(f"{op}: n_pages needs a page_size")
            count, slots = batch, -(-capacity // BLOCK) * BLOCK
        else:
            slots = checks.integer(op, "page_size", page_size, 1, MAX_TOKENS)
            count = (
                batch * -(-capacity // slots) if n_pages is None else checks.integer(op, "n_pages", n_pages)
            )
        with home.current():
            layers = [Storage.allocate(home, count, slots, *shape, dtype) for shape in shapes]
            pages = None if page_size is None else PagePool(batch, capacity, slots, count)
            self._adopt(home, layers, np.zeros(batch, np.int64), capacity, pages)
            home.synchronize()  # appends may come on other streams

    def _adopt(
        self,
        home: Device,
        layers: list[Storage],
        lengths: np.ndarray,
        capacity: int,
        pages: PagePool | CallerPages | None,
    ) -> None:
        self._home, self._layers, self._lengths, self._capacity, self._pages = (
            home,
            layers,
            lengths,
            capacity,
            pages,
        )
        self._table = None if pages is None else home.upload(pages.table)
        self._table_version = 0

    @property
    def lengths(self) -> np.ndarray:
        """The tokens in each row, as a new NumPy array."""
        return self._lengths.copy()

    @property
    def capacity(self) -> int:
        """The most tokens that a row can hold."""
        return self._capacity

    @property
    def device(self) -> str:
        """Where the keys and values are: "cpu" or "cuda:N"."""
        return self._home.name

    @property
    def free_pages(self) -> int | None:
        """Pages that no row holds; None unless the cache owns a page pool."""
        if self._pages is None:
            return None
        self._pages.begin(self._lengths)
        self._pages.end()
        return self._pages.free

    def truncate(self, lengths: Any) -> None:
        """Keep the first `lengths` tokens (an int, or one a row). It is as if the rest had never come."""
        wanted = per_row("truncate", "lengths", lengths, len(self._lengths))
        for row in np.flatnonzero(wanted > self._lengths)[:1]:
            raise ValueError(
                f"truncate: row {row} holds {self._lengths[row]} tokens; cannot keep {wanted[row]}"
            )
        rows = np.flatnonzero(wanted < self._lengths)
        self._shrink(rows, wanted[rows])

    def reset(self) -> None:
        """Empty every row."""
        self.truncate(0)

    def fork(self, src: int, dst: int) -> None:
        """Make row `dst` a copy of row `src`. A paged cache shares the pages until either row writes."""
        src = checks.integer("fork", "src", src, 0, len(self._lengths) - 1)
        dst = checks.integer("fork", "dst", dst, 0, len(self._lengths) - 1)
        if src == dst:
            return
        if isinstance(self._pages, CallerPages):
            raise ValueError(
                "fork: the pages of a wrapped cache are the caller's; share them in its block_table"
            )
        try:
            self._copy_row(src, dst)
        except KeyboardInterrupt:
            self._copy_row(src, dst)  # what `dst` held may be gone, so the only way out is forward
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled; use fork, or read and append")

    def _copy_row(self, source: int, target: int) -> None:
        self._shrink(target, 0)
        if isinstance(self._pages, PagePool):
            self._pages.begin(self._lengths)
            self._pages.share(source, target)
            self._lengths[target] = self._lengths[source]
            self._pages.end()
        else:
            self._copy_page(source, target, int(self._lengths[source]))
            self._lengths[target] = self._lengths[source]

    def _shrink(self, rows: int | np.ndarray, lengths: int | np.ndarray) -> None:
        """Cut one row, or several at once, to `lengths`."""
        if self._pages is None:
            self._lengths[rows] = lengths
            return
        self._pages.begin(self._lengths)
        self._lengths[rows] = lengths
        for row in np.atleast_1d(rows).tolist():
            self._pages.shrink(row, self._lengths.item(row))
        self._pages.end()

    def _copy_page(self, source: int, target: int, slots: int) -> None:
        with self._home.current():
            for layer in self._layers:
                self._home.uses(layer.arrays)
                layer.copy_page(source, target, slots)

    def _store(self, layer: int) -> Store:
        return self._layers[layer].store(self._table)

    def _select(self, op: str, rows: Any, batch: int, distinct: bool = True) -> np.ndarray:
        """The cache rows of a batch."""
        if rows is None:
            if batch != len(self._lengths):
                raise ValueError(
                    f"{op}: the batch has {batch} rows and the cache {len(self._lengths)}; pass rows="
                )
            return np.arange(batch)
        chosen = per_row(op, "rows", rows, batch, len(self._lengths) - 1)
        if distinct and len(set(chosen.tolist())) < batch:
            raise ValueError(f"{op}: rows must differ when appending; got {chosen.tolist()}")
        return chosen

    def _append(self, op: str, pairs: list[tuple[Any, Any]], rows: Any, lengths: Any) -> None:
        """Store a (k, v) in each layer."""
        with Call(op) as call:
            pairs = [key_value_pair(call, k, v) for k, v in pairs]
            batch, tokens = pairs[0][0].shape[:2]
            for layer, (k, v) in enumerate(pairs):
                self._accept(call, k.shape[2:], {"k": k, "v": v}, layer)
                if k.shape[:2] != (batch, tokens):
                    raise ValueError(
                        f"{op}: every layer needs (batch, tokens) = {(batch, tokens)}; got {k.shape[:2]}"
                    )
            rows = self._select(op, rows, batch)
            counts = per_row(op, "lengths", tokens if lengths is None else lengths, batch, tokens)
            with self._growing(op, rows, counts) as past:
                table = self._home.upload(sequence_table(rows, 0, past + counts, counts, past))
                steps = []
                for layer, (k, v) in enumerate(pairs):
                    args = AppendArgs(heads(k), heads(v), self._store(layer), table, NO_ROPE, tokens)
                    steps += kernels_for(self._home).append(args, batch)
                self._home.run(steps)

    def _read(self, op: str, layer: int, row: int) -> tuple[Array, Array]:
        rows = np.array([checks.integer(op, "row", row, 0, len(self._lengths) - 1)])
        with self._home.current(), self._growing(op, rows, np.zeros_like(rows)) as (length,):
            pages = (
                rows if self._pages is None else self._pages.table[row, : -(-length // self._pages.page_size)]
            )
            k, v = self._layers[layer].read(self._home, pages.tolist(), int(length))
            return self._home.upload(k), self._home.upload(v)

    def _accept(
        self, call: Call, shape: tuple[int, ...], arrays: dict[str, Array | None], index: int = 0
    ) -> None:
        """Check that tokens of (n_kv_heads, head_dim) fit, and that writing them cannot change `arrays`."""
        call.on("cache", self._home)
        layer = self._layers[index]
        if shape != layer.k.shape[-2:]:
            raise ValueError(
                f"{call.op}: the cache holds (n_kv_heads, head_dim) = {layer.k.shape[-2:]}; got {shape}"
            )
        if not layer.padded:  # only a wrapped cache's memory is within the caller's reach
            for name, array in arrays.items():
                if array is not None and any(self._home.overlap(array, own) for own in layer.arrays):
                    raise ValueError(f"{call.op}: {name} overlaps the cache")

    def _make_room(
        self, op: str, rows: np.ndarray, counts: np.ndarray, past: np.ndarray | None = None
    ) -> np.ndarray:
        """Prepare `rows` for `counts` more tokens, and return their lengths so far.

        The cache still reads as before. It stays so unless `_commit` follows, so a failure needs no undoing.
        `past` stands in for the lengths where the caller keeps them.
        """
        if past is None:
            past = self._lengths[rows]
        after = past + counts
        if max(after.tolist(), default=0) > self._capacity:
            i = after.argmax()
            raise ValueError(
                f"{op}: {counts[i]} new tokens at position {past[i]} overflow a cache of {self._capacity}"
            )
        self._home.refuse_capture(op, "a cache keeps its lengths on the host")
        if self._pages is not None:
            self._pages.begin(self._lengths)
            self._pages.prepare(op, rows, past, counts, self._copy_page)
            self._send_table()
        return past

    def _send_table(self) -> None:
        """Bring the device's copy of the page table up to date."""
        if self._pages is not None and self._table_version != self._pages.version:
            self._home.write(self._table, self._pages.table)
            self._table_version = self._pages.version

    def _commit(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Take in the tokens that were written since `_make_room`."""
        self._lengths[rows] = lengths
        if self._pages is not None:
            self._pages.end()

    @contextmanager
    def _growing(self, op: str, rows: np.ndarray, counts: np.ndarray) -> Iterator[np.ndarray]:
        """Make room, and yield the rows' lengths so far. They grow only if the body succeeds."""
        past = self._make_room(op, rows, counts)
        yield past
        self._commit(rows, past + counts)
