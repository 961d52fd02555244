"""`StackCache`: the keys and values of every layer. The functions after it are the library's way in."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from octavo.attention.args import BLOCK
from octavo.attention.cache import Cache, rows_of
from octavo.attention.pages import PagePool
from octavo.attention.rows import CacheRows
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.arithmetic import round_up
from octavo.core.device import Device
from octavo.core.dtypes import FLOAT32, FLOAT64, DType
from octavo.core.indices import IntegersLike
from octavo.core.records import Array, ArrayLike
from octavo.transformer.blocks import Blocks


class StackCache(Cache):
    """Made by `new_cache`. It has a KVCache's `lengths`, `truncate`, `reset` and `fork`, for all layers."""

    def append(
        self,
        keys: Sequence[ArrayLike],
        values: Sequence[ArrayLike],
        *,
        rows: IntegersLike | None = None,
        lengths: IntegersLike | None = None,
    ) -> None:
        """Store a prefix: for each layer, rotated keys and values as (batch, tokens, heads, dim) floats.

        They go after what `rows` hold. `lengths` counts each right-padded row's tokens.
        """
        layers = len(self._rows.layers)
        if not len(keys) == len(values) == layers:
            raise ValueError(
                f"append: keys and values need {layers} layers; got {len(keys)} and {len(values)}"
            )
        self._rows.append("append", list(zip(keys, values, strict=True)), rows, lengths)

    def read(self, layer: int, row: int) -> tuple[Array, Array]:
        """Copies of one layer's keys and values for a row, each (length, n_kv_heads, head_dim)."""
        layer = checks.integer("read", "layer", layer, 0, len(self._rows.layers) - 1)
        return self._rows.read("read", layer, row)


def new_stack_cache(
    op: str,
    home: Device,
    blocks: Blocks,
    batch: int,
    capacity: int,
    dtype: DTypeLike,
    page_size: int | None = None,
    n_pages: int | None = None,
) -> StackCache:
    """A cache for all the layers of `blocks`. The other arguments are `KVCache`'s, and are checked."""
    shapes = [(blocks.n_kv_heads, blocks.head_dim)] * len(blocks.layers)
    return StackCache(CacheRows.allocate(op, home, shapes, batch, capacity, dtype, page_size, n_pages))


def scratch_storage(home: Device, blocks: Blocks, x: Array) -> list[Storage]:
    """For a pass over x, (batch, tokens, width), with no cache: one layer's storage serves each in turn."""
    batch, tokens, _ = x.shape
    dtype = FLOAT32 if x.dtype == FLOAT64 or home.kind == "cpu" else x.dtype
    storage = Storage.allocate(
        home, batch, round_up(tokens, BLOCK), blocks.n_kv_heads, blocks.head_dim, dtype
    )
    return [storage] * len(blocks.layers)


def scratch_cache(home: Device, blocks: Blocks, x: Array) -> StackCache:
    """`scratch_storage` as a cache."""
    return StackCache(
        CacheRows(home, scratch_storage(home, blocks, x), np.zeros(len(x), np.int64), x.shape[1])
    )


class CacheAccess:
    """What passes and the scheduler do with a StackCache, beyond its public methods."""

    __slots__ = ("_rows", "cache")

    def __init__(self, cache: StackCache) -> None:
        self.cache = cache
        self._rows = rows_of(cache)

    @property
    def layers(self) -> list[Storage]:
        return self._rows.layers

    @property
    def dtype(self) -> DType:
        return self.layers[0].k.dtype

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for layer in self.layers for array in layer.arrays)

    @property
    def pool(self) -> PagePool | None:
        """None unless the cache is paged."""
        pages = self._rows.pages
        return pages if isinstance(pages, PagePool) else None

    def check_fits(self, op: str, home: Device, blocks: Blocks) -> None:
        mine = (len(self.layers), *self.layers[0].k.shape[-2:], self.cache.device)
        wanted = (len(blocks.layers), blocks.n_kv_heads, blocks.head_dim, home.name)
        if mine != wanted:
            raise ValueError(
                f"{op}: the cache must have (layers, n_kv_heads, head_dim, device) = {wanted}; got {mine}"
            )

    def select(self, op: str, rows: IntegersLike | None, batch: int) -> np.ndarray:
        """The rows that a batch appends to, checked."""
        return self._rows.select(op, rows, batch)

    def make_room(self, op: str, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Prepare `rows` for `counts` more tokens, and return their lengths, which only `commit` changes."""
        return self._rows.make_room(op, rows, counts)

    def commit(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        self._rows.commit(rows, lengths)

    def length(self, row: int) -> int:
        return self._rows.lengths.item(row)

    def shrink(self, row: int, length: int) -> None:
        self._rows.shrink(row, length)

    def resize(self, n_pages: int) -> None:
        """Move a paged cache into `n_pages` pages, a layer at a time. Its plans must be dropped first."""
        self._rows.resize_pool(n_pages)

    def keep_pages(self, row: int, keys: list[bytes], start: int) -> None:
        """Keep a row's full pages under their keys, from number `start` on."""
        pool = self._changing_pool()
        pool.keep(row, keys, start)
        pool.end()

    def start_row(self, row: int, keys: list[bytes]) -> None:
        """Make an empty row hold the pages that are kept under these keys."""
        pool = self._changing_pool()
        pool.start_with(row, keys)
        self._rows.lengths[row] = len(keys) * pool.page_size
        pool.end()

    def _changing_pool(self) -> PagePool:
        pool = self.pool
        assert pool is not None
        pool.begin(self._rows.lengths)
        return pool
