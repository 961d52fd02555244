"""From the lengths that a caller gives to the sequence table that the kernels read.

`HostSequences` builds the table on the host, and raises at a bad value. `DeviceSequences` leaves the same
work to a kernel, so that the call can be captured in a CUDA graph; a sequence with a bad value then gives
NaN.
"""

from typing import NamedTuple

import numpy as np

from octavo.attention.args import (
    FIELDS,
    NO_INTEGERS,
    NO_PAGE_CHECK,
    Q_POSITION,
    START,
    DescribeArgs,
    Extent,
    Integers,
    PageCheck,
    Rope,
    Store,
    integers,
    sequence_table,
)
from octavo.attention.cache import KVCache
from octavo.attention.pages import CallerPages, PagePool
from octavo.attention.rows import MAX_TOKENS, per_row
from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.core.device import Step, Workspace
from octavo.core.dispatch import Call, host_integers
from octavo.core.indices import IntegersLike, device_integers, is_on_gpu
from octavo.core.records import Array, heads


class Lengths(NamedTuple):
    """The arguments of `fused_attention` that say where its sequences are, as the caller gave them."""

    cu_seqlens: IntegersLike | None
    q_lengths: IntegersLike | None
    kv_lengths: IntegersLike | None
    cache_lengths: IntegersLike | None
    rows: IntegersLike | None


class Bounds(NamedTuple):
    """The caller's `max_q_length` and `max_kv_length`."""

    queries: int | None
    keys: int | None

    @classmethod
    def checked(cls, op: str, max_q_length: int | None, max_kv_length: int | None) -> "Bounds":
        return cls(
            None if max_q_length is None else checks.integer(op, "max_q_length", max_q_length),
            None if max_kv_length is None else checks.integer(op, "max_kv_length", max_kv_length),
        )


class Sizes(NamedTuple):
    """The leading axes of a call's arrays. A packed batch is a single row."""

    batch: int
    tokens: int  # of q
    given: int  # tokens of k and v; 0 without them


def check_combination(op: str, lengths: Lengths, sizes: Sizes, cache: KVCache | None, rotates: bool) -> None:
    """Refuse arguments that have no meaning together."""
    if lengths.cu_seqlens is not None and not (lengths.q_lengths is lengths.kv_lengths is None):
        raise ValueError(f"{op}: q_lengths and kv_lengths are for padded batches, and cu_seqlens for packed")
    if cache is None:
        if lengths.rows is not None:
            raise ValueError(f"{op}: rows picks rows of a cache, and there is none")
        if lengths.cache_lengths is not None:
            raise ValueError(f"{op}: cache_lengths counts the tokens in a cache, and there is none")
        return
    if lengths.kv_lengths is not None:
        raise ValueError(f"{op}: kv_lengths is for calls without a cache; truncate the cache instead")
    if sizes.given not in (0, sizes.tokens) and (lengths.q_lengths is not None or rotates):
        raise ValueError(
            f"{op}: q_lengths and rope need as many new keys as queries; got {sizes.given} and {sizes.tokens}"
        )
    if lengths.cache_lengths is not None and isinstance(cache._pages, PagePool):
        raise ValueError(
            f"{op}: a cache with a page pool of its own keeps its own lengths; "
            "for cache_lengths, use KVCache.wrap with a block_table"
        )


def stay_on_device(call: Call, lengths: Lengths, bounds: Bounds, cache: KVCache | None) -> bool:
    """Whether the GPU is to read the lengths. It must hold them all, and the caller must have asked."""
    given = [value for value in lengths if value is not None]
    if cache is None:
        asked = not given or bounds != (None, None)
    else:
        asked = lengths.cache_lengths is not None
        if isinstance(cache._pages, CallerPages):
            given.append(cache._pages.source)
    return call.device.kind == "cuda" and asked and all(map(is_on_gpu, given))


def _count_sequences(op: str, offsets: Array) -> int:
    if offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError(f"{op}: cu_seqlens must have shape (sequences + 1,); got {offsets.shape}")
    return len(offsets) - 1


class HostSequences:
    """A sequence table that was built and checked on the host."""

    bounded = False  # `positions`, the rows that it needs of a rotary table, is exact

    def __init__(
        self, call: Call, lengths: Lengths, bounds: Bounds, sizes: Sizes, cache: KVCache | None, rotates: bool
    ) -> None:
        op = call.op
        call.device.refuse_capture(
            op, "its lengths are read on the host; pass cache_lengths or a bound, and every length on the GPU"
        )
        if lengths.cu_seqlens is None:
            starts = np.zeros(sizes.batch, np.int64)
            queries = _lengths_or_all(op, "q_lengths", lengths.q_lengths, sizes.batch, sizes.tokens)
        else:
            offsets = _host_offsets(op, lengths.cu_seqlens, sizes.tokens, bounds.queries is not None)
            starts = offsets[:-1]
            queries = np.diff(offsets)
        batch = len(queries)

        if cache is not None:
            self.rows = cache._select(op, lengths.rows, batch, distinct=sizes.given > 0)
            if lengths.cache_lengths is None:
                self.past = cache._lengths[self.rows]
            else:
                self.past = per_row(op, "cache_lengths", lengths.cache_lengths, batch, cache.capacity)
            self.new = queries if sizes.given == sizes.tokens else np.full(batch, sizes.given)
            self.table = sequence_table(self.rows, queries, self.past + self.new, self.new, self.past)
        else:
            if lengths.cu_seqlens is None:
                rows = np.arange(batch)
                keys = _lengths_or_all(op, "kv_lengths", lengths.kv_lengths, batch, sizes.given)
            else:
                rows = starts  # see `Store.packed`
                keys = queries
            new = keys if rotates else 0  # rotated keys go to a copy
            self.table = sequence_table(rows, queries, keys, new, 0)
            self.table[:, Q_POSITION] = keys - queries
        self.table[:, START] = starts

        self.extent = Extent.of(self.table)
        self.has_padding = int(queries.sum()) < sizes.batch * sizes.tokens
        first = self.table[:, Q_POSITION]  # negative where more queries than keys align with the last key
        self.positions = int(np.maximum(first + queries, 1 - first).max(initial=0))
        for name, bound, longest in (
            ("max_q_length", bounds.queries, self.extent.queries),
            ("max_kv_length", bounds.keys, self.extent.keys),
        ):
            if bound is not None and longest > bound:
                raise ValueError(f"{op}: {name} is {bound}, but a sequence has {longest} tokens")


def _lengths_or_all(op: str, name: str, lengths: IntegersLike | None, batch: int, tokens: int) -> np.ndarray:
    return np.full(batch, tokens) if lengths is None else per_row(op, name, lengths, batch, tokens)


def _host_offsets(op: str, cu_seqlens: IntegersLike, tokens: int, may_end_early: bool) -> np.ndarray:
    offsets = host_integers(op, "cu_seqlens", cu_seqlens, 0, tokens)
    _count_sequences(op, offsets)
    if offsets[0] != 0:
        raise ValueError(f"{op}: cu_seqlens must start at 0; got {offsets[0]}")
    for i in np.flatnonzero(np.diff(offsets) < 0)[:1]:
        raise ValueError(f"{op}: cu_seqlens must not decrease; got {offsets[i + 1]} after {offsets[i]}")
    if offsets[-1] != tokens and not may_end_early:
        raise ValueError(f"{op}: cu_seqlens must end at the number of tokens, {tokens}; got {offsets[-1]}")
    return offsets


class DeviceSequences:
    """Lengths that only the GPU reads. The host checks their shapes and dtypes, and plans by bounds."""

    def __init__(
        self, call: Call, lengths: Lengths, bounds: Bounds, sizes: Sizes, cache: KVCache | None, rotates: bool
    ) -> None:
        op = call.op
        self._sizes = sizes
        self._cache = cache
        self._may_end_early = bounds.queries is not None
        self.arrays = {
            name: device_integers(call, name, value)
            for name, value in lengths._asdict().items()
            if value is not None
        }
        self.bounded = bool(self.arrays)  # whether `positions` is only a bound
        packed = lengths.cu_seqlens is not None
        batch = _count_sequences(op, self.arrays["cu_seqlens"]) if packed else sizes.batch
        if packed and batch == 0 and sizes.tokens:
            raise ValueError(f"{op}: cu_seqlens names no sequence, but there are {sizes.tokens} tokens")
        for name, array in self.arrays.items():
            if name != "cu_seqlens" and array.shape not in ((), (batch,)):
                raise ValueError(f"{op}: {name} must have shape ({batch},); got {array.shape}")
        if cache is not None and lengths.rows is None:
            cache._select(op, None, batch)
        if cache is not None and isinstance(cache._pages, CallerPages):
            self.arrays["block_table"] = cache._pages.on_device(call)

        queries = _within(sizes.tokens, bounds.queries)
        if cache is None:
            keys = _within(queries if packed else sizes.given, bounds.keys)
            new = keys if rotates else 0
            self.positions = max(keys, 1 + queries - (0 if self.bounded else keys))
        else:
            keys = _within(min(cache.capacity, MAX_TOKENS), bounds.keys)
            new = queries if sizes.given == sizes.tokens else sizes.given
            self.positions = keys if sizes.given else keys + queries
        self.extent = Extent(batch, queries, new, keys)
        # A size that no array on the GPU can change is checked at once.
        if not packed and lengths.q_lengths is None and queries < sizes.tokens:
            raise ValueError(f"{op}: max_q_length is {queries}, but a sequence has {sizes.tokens} tokens")
        if not packed and cache is None and lengths.kv_lengths is None and keys < sizes.given:
            raise ValueError(f"{op}: max_kv_length is {keys}, but a sequence has {sizes.given} tokens")

    def describe(
        self, workspace: Workspace, out: Array, lse: Array | None, store: Store, rope: Rope
    ) -> tuple[list[Step], Array, Store]:
        """The steps that build the sequence table, that table, and the store through which to follow it."""
        extent = self.extent
        table = workspace.array("sequence table", (extent.batch, FIELDS), np.int32)
        pages = NO_PAGE_CHECK
        if self._cache is not None and isinstance(self._cache._pages, CallerPages):
            source = self.arrays["block_table"]
            width = max(ceil_div(extent.keys, store.page_size), 1)
            copy = workspace.array("checked pages", (extent.batch, width), np.int32)
            ids = Integers(source, source.dtype.itemsize, source.strides[1])
            pages = PageCheck(
                ids, source.strides[0], store.page_size, self._cache._pages.n_pages, copy, width
            )
            store = store._replace(pages=copy, pages_stride=width)
        args = DescribeArgs(
            *(
                integers(self.arrays[name]) if name in self.arrays else NO_INTEGERS
                for name in Lengths._fields
            ),
            pages=pages,
            sequences=table,
            out=heads(out),
            lse=heads(None if lse is None else lse[..., None]),
            n_heads=out.shape[2],
            head_dim=out.shape[3],
            batch=extent.batch,
            tokens=self._sizes.tokens,
            given=self._sizes.given,
            cache_rows=0 if self._cache is None else len(self._cache._lengths),
            max_queries=extent.queries,
            max_keys=extent.keys,
            positions=0 if rope.table is None else len(rope.table),
            rotates=rope.dim > 0,
            may_end_early=self._may_end_early,
        )
        return workspace.device.kernels("attention").describe(args), table, store


def _within(size: int, bound: int | None) -> int:
    return size if bound is None else min(size, bound)
