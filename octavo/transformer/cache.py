"""`StackCache`: the keys and values of every layer. The functions after it are the library's way in."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from octavo.attention.allocation import Layout, empty_rows
from octavo.attention.args import BLOCK
from octavo.attention.cache import Cache, rows_of
from octavo.attention.pages import PagePool
from octavo.attention.rows import MAX_TOKENS, CacheRows
from octavo.attention.sliding import SlidingPool
from octavo.attention.storage import HeadShape, Storage
from octavo.core import checks
from octavo.core.arithmetic import round_up
from octavo.core.device import Device
from octavo.core.dtypes import FLOAT32, FLOAT64, DType
from octavo.core.indices import IntegersLike
from octavo.core.records import Array, ArrayLike
from octavo.transformer.blocks import Blocks


class StackCache(Cache):
    """Made by `new_cache`. It has a KVCache's `lengths`, `truncate`, `reset` and `fork`, for all layers."""

    _TO_HOLD_ALL = "A cache made with sliding=False holds every token"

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
        """Copies of one layer's keys and values for a row, each (length, n_kv_heads, head_dim).

        A layer that holds only its window gives only that.
        """
        layer = checks.integer("read", "layer", layer, 0, len(self._rows.layers) - 1)
        return self._rows.read("read", layer, row)


def _head_shape(blocks: Blocks) -> HeadShape:
    return HeadShape(blocks.n_kv_heads, blocks.head_dim, blocks.head_dim)


def new_stack_cache(
    op: str, home: Device, blocks: Blocks, dtype: DTypeLike, layout: Layout, sliding: bool
) -> StackCache:
    """A cache for all the layers of `blocks`. If `sliding`, those with a window hold only that."""
    capacity = checks.integer(op, "capacity", layout.capacity, 0, MAX_TOKENS)
    sliding = checks.flag(op, "sliding", sliding)
    windows = [scoring.window if sliding and scoring.window < capacity else 0 for scoring in blocks.scorings]
    return StackCache(empty_rows(op, home, _head_shape(blocks), windows, dtype, layout))


def scratch_storage(home: Device, blocks: Blocks, x: Array) -> list[Storage]:
    """For a pass over x, (batch, tokens, width), with no cache: one layer's storage serves each in turn."""
    batch, tokens, _ = x.shape
    dtype = FLOAT32 if x.dtype == FLOAT64 or home.kind == "cpu" else x.dtype
    storage = Storage.allocate(home, batch, round_up(tokens, BLOCK), _head_shape(blocks), dtype)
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
    def pools(self) -> list[PagePool]:
        """One for each window that layers hold, those that hold most first; none if it is not paged."""
        return self._rows.pools

    @property
    def sliding_pools(self) -> list[SlidingPool]:
        return self._rows.sliding_pools

    def page_bytes(self, pool: PagePool) -> int:
        return sum(layer.page_bytes for layer in self.layers if layer.window == pool.window)

    def check_fits(self, op: str, home: Device, blocks: Blocks) -> None:
        mine = (len(self.layers), *self.layers[0].k.shape[-2:], self.cache.device)
        wanted = (len(blocks.layers), blocks.n_kv_heads, blocks.head_dim, home.name)
        if mine != wanted:
            raise ValueError(
                f"{op}: the cache must have (layers, n_kv_heads, head_dim, device) = {wanted}; got {mine}"
            )
        for index, layer in enumerate(self.layers if self.sliding_pools else ()):
            if layer.window and not 0 < blocks.scorings[index].window <= layer.window:
                raise ValueError(
                    f"{op}: layer {index} sees more than the window of {layer.window} that the cache holds"
                )

    def select(self, op: str, rows: IntegersLike | None, batch: int) -> np.ndarray:
        """The rows that a batch appends to, checked."""
        return self._rows.select(op, rows, batch)

    def make_room(self, op: str, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Prepare `rows` for `counts` more tokens, and return their lengths, which only `commit` changes.

        Plan afterwards, since this may move the storage.
        """
        return self._rows.make_room(op, rows, counts)

    def commit(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        self._rows.commit(rows, lengths)

    def length(self, row: int) -> int:
        return self._rows.lengths.item(row)

    def shrink(self, row: int, length: int) -> None:
        self._rows.shrink(row, length)

    def slide(self, rows: list[int]) -> None:
        self._rows.slide(rows)

    def resize(self, pool: PagePool, n_pages: int) -> None:
        """Move a pool's layers into `n_pages` pages, one at a time. The cache loses its plans."""
        self._rows.resize_pool(pool, n_pages)

    def keep_pages(self, pool: PagePool, row: int, keys: list[bytes], numbers: range) -> None:
        """Keep a row's full pages with these numbers under their keys."""
        pool.begin(self._rows.lengths)
        pool.keep(row, keys, numbers)
        pool.end()

    def start_row(self, row: int, keys: list[bytes]) -> None:
        """Make an empty row hold the pages that are kept under these keys."""
        with self._rows.changing_pools():
            for pool in self.pools:
                pool.start_with(row, keys)
            self._rows.lengths[row] = len(keys) * self.pools[0].page_size
