"""`StackCache`: the keys and values of every layer, and the passes that have been planned over them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from octavo.attention.args import Extent, Line, rounded_keys
from octavo.attention.rotary import rope_table
from octavo.attention.rows import CacheRows
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.device import Device, Workspace
from octavo.core.records import NO_HEADS, Array, Heads
from octavo.transformer.blocks import Batch, Blocks

T = TypeVar("T")

MAX_PLANS = 24


class StackCache(CacheRows):
    """Made by `new_cache`. It has a KVCache's `lengths`, `truncate`, `reset` and `fork`, for all layers."""

    def __init__(self, home: Device) -> None:
        self._workspace = Workspace(home)
        self._plans: dict[Hashable, Any] = {}
        self._planned_for: object = None

    @classmethod
    def _for(
        cls,
        op: str,
        home: Device,
        blocks: Blocks,
        batch: int,
        capacity: int,
        dtype: Any,
        page_size: int | None,
        n_pages: int | None,
    ) -> "StackCache":
        cache = cls(home)
        shapes = [(blocks.n_kv_heads, blocks.head_dim)] * len(blocks.layers)
        cache._allocate(op, home, shapes, batch, capacity, dtype, page_size, n_pages)
        return cache

    @classmethod
    def _over(cls, home: Device, layers: list[Storage], lengths: np.ndarray, capacity: int) -> "StackCache":
        cache = cls(home)
        cache._adopt(home, layers, lengths, capacity, None)
        return cache

    def append(
        self, keys: Sequence[Any], values: Sequence[Any], *, rows: Any = None, lengths: Any = None
    ) -> None:
        """Store a prefix: for each layer, rotated keys and values as (batch, tokens, heads, dim)."""
        if not len(keys) == len(values) == len(self._layers):
            raise ValueError(
                f"append: keys and values need {len(self._layers)} layers; got {len(keys)} and {len(values)}"
            )
        self._append("append", list(zip(keys, values, strict=True)), rows, lengths)

    def read(self, layer: int, row: int) -> tuple[Any, Any]:
        """Copies of one layer's keys and values for a row, each (length, n_kv_heads, head_dim)."""
        return self._read("read", checks.integer("read", "layer", layer, 0, len(self._layers) - 1), row)

    def _check_fits(self, op: str, home: Device, blocks: Blocks) -> None:
        mine = (len(self._layers), *self._layers[0].k.shape[-2:], self._home.name)
        wanted = (len(blocks.layers), blocks.n_kv_heads, blocks.head_dim, home.name)
        if mine != wanted:
            raise ValueError(
                f"{op}: the cache must have (layers, n_kv_heads, head_dim, device) = {wanted}; got {mine}"
            )

    def _pack(self, rows: list[int], past: list[int], counts: list[int]) -> tuple[list[int], Extent]:
        """The flat sequence table of a pass that appends tokens packed end to end, and an extent for it."""
        table: list[int] = []
        start = keys = 0
        for row, position, count in zip(rows, past, counts, strict=True):
            table += Line(row, start, count, position + count, count, position, position)
            start, keys = start + count, max(keys, position + count)
        keys = min(rounded_keys(keys), self._capacity)
        return table, Extent(len(rows), max(counts), max(counts), keys)

    def _batch(
        self,
        op: str,
        blocks: Blocks,
        sequences: Array,
        extent: Extent,
        causal: bool = True,
        mask: Heads = NO_HEADS,
    ) -> Batch:
        stores = [self._store(layer) for layer in range(len(self._layers))]
        rope = rope_table(op, blocks.rope, self._home, blocks.head_dim, extent.keys, spare=True)
        return Batch(stores, sequences, extent, rope, causal, mask, self._layers[0].k.dtype)

    def _plan(self, owner: object, key: Hashable, build: Callable[[], T]) -> T:
        """A recent plan of `owner`'s, or a new one. Plans hold this cache's addresses, so they live here."""
        if owner is not self._planned_for:
            self._plans, self._planned_for = {}, owner
        plan = self._plans.pop(key, None) or build()
        self._plans[key] = plan
        if len(self._plans) > MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan
