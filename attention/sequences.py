"""From the lengths that a caller gives to the sequence table that the kernels read.

`HostSequences` builds the table on the host, and raises at a bad value. `DeviceSequences` leaves the same
work to a kernel, so that the call can be captured in a CUDA graph; a sequence with a bad value then gives
NaN.

Both have an `extent` that bounds the table, the one for which steps are `planned`, the `positions` that they
need of a rotary table, and whether the plan is `repeatable`. The kernels run between `begin` and `commit`.
"""

import warnings
from typing import NamedTuple, TypeGuard

import numpy as np

from octavo.attention.args import (
    FIELDS,
    NO_INTEGERS,
    NO_PAGE_CHECK,
    Q_POSITION,
    QUERIES,
    START,
    DescribeArgs,
    Extent,
    Integers,
    PageCheck,
    Rope,
    Store,
    integers,
    rounded_keys,
    sequence_table,
)
from octavo.attention.kernels import gpu_kernels_for
from octavo.attention.operands import Inputs, Outputs
from octavo.attention.pages import CallerPages, PagePool
from octavo.attention.rows import MAX_TOKENS, CacheRows, per_row
from octavo.attention.sliding import SlidingPool
from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.core.device import Step
from octavo.core.dispatch import Call, host_integers
from octavo.core.indices import IntegersLike, device_integers, is_on_gpu
from octavo.core.records import Array, heads

MAX_REPEATED_QUERIES = 16  # a longer call hides the cost of its planning, and seldom comes twice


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


def checked_sequences(
    call: Call, inputs: Inputs, lengths: Lengths, bounds: Bounds, cache: CacheRows | None, rotates: bool
) -> "HostSequences | DeviceSequences":
    """A call's sequences, as whichever of the host and the GPU is to read their lengths."""
    _check_combination(call.op, lengths, inputs, cache, rotates)
    kind = DeviceSequences if _stay_on_device(call, lengths, bounds, cache) else HostSequences
    sequences = kind(call, lengths, bounds, inputs, cache, rotates)
    only_one = (lengths.q_lengths is None) != (lengths.kv_lengths is None)
    if cache is None and only_one and inputs.tokens == inputs.given:
        effect = (
            "kv_lengths without q_lengths takes every query to be real, and aligns the last with the last key"
            if lengths.q_lengths is None
            else "q_lengths without kv_lengths attends to every key, padding included"
        )
        warnings.warn(f"{call.op}: {effect}; for right-padded self-attention, pass both", stacklevel=3)
        sequences.repeatable = False
    return sequences


def _check_combination(
    op: str, lengths: Lengths, inputs: Inputs, cache: CacheRows | None, rotates: bool
) -> None:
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
    if inputs.given not in (0, inputs.tokens) and (lengths.q_lengths is not None or rotates):
        raise ValueError(
            f"{op}: q_lengths and rope need as many new keys as queries; "
            f"got {inputs.given} and {inputs.tokens}"
        )
    if lengths.cache_lengths is not None and isinstance(cache.pages, PagePool):
        raise ValueError(
            f"{op}: a cache with a window or a page pool of its own keeps its own lengths; "
            "for cache_lengths, use KVCache.wrap with a block_table"
        )


def _stay_on_device(call: Call, lengths: Lengths, bounds: Bounds, cache: CacheRows | None) -> bool:
    """Whether the GPU is to read the lengths. It must hold them all, and the caller must have asked."""
    given = [value for value in lengths if value is not None]
    if cache is None:
        asked = not given or bounds != (None, None)
    else:
        asked = lengths.cache_lengths is not None
        if isinstance(cache.pages, CallerPages):
            given.append(cache.pages.source)
    return call.device.kind == "cuda" and asked and all(map(is_on_gpu, given))


def _count_sequences(op: str, offsets: Array) -> int:
    if offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError(f"{op}: cu_seqlens must have shape (sequences + 1,); got {offsets.shape}")
    return len(offsets) - 1


class HostSequences:
    """A sequence table that was built and checked on the host."""

    bounded = False  # `positions`, the rows that it needs of a rotary table, is exact

    def __init__(
        self,
        call: Call,
        lengths: Lengths,
        bounds: Bounds,
        inputs: Inputs,
        cache: CacheRows | None,
        rotates: bool,
    ) -> None:
        op = call.op
        call.device.refuse_capture(
            op, "its lengths are read on the host; pass cache_lengths or a bound, and every length on the GPU"
        )
        if lengths.cu_seqlens is None:
            starts = np.zeros(inputs.batch, np.int64)
            queries = _lengths_or_all(op, "q_lengths", lengths.q_lengths, inputs.batch, inputs.tokens)
        else:
            offsets = _host_offsets(op, lengths.cu_seqlens, inputs.tokens, bounds.queries is not None)
            starts = offsets[:-1]
            queries = np.diff(offsets)
        batch = len(queries)

        if cache is not None:
            self.rows = cache.select(op, lengths.rows, batch, distinct=inputs.given > 0)
            if lengths.cache_lengths is None:
                self.past = cache.lengths[self.rows]
            else:
                self.past = per_row(op, "cache_lengths", lengths.cache_lengths, batch, cache.capacity)
            self.new = queries if inputs.given == inputs.tokens else np.full(batch, inputs.given)
            self.table = sequence_table(self.rows, queries, self.past + self.new, self.new, self.past)
        else:
            if lengths.cu_seqlens is None:
                rows = np.arange(batch)
                keys = _lengths_or_all(op, "kv_lengths", lengths.kv_lengths, batch, inputs.given)
            else:
                rows = starts  # see `Store.packed`
                keys = queries
            new = keys if rotates else 0  # rotated keys go to a copy
            self.table = sequence_table(rows, queries, keys, new, 0)
            self.table[:, Q_POSITION] = keys - queries
        self.table[:, START] = starts

        self.extent = Extent.of(self.table)
        self._has_padding = int(queries.sum()) < inputs.batch * inputs.tokens
        self._cache = cache
        self._advances = lengths.cache_lengths is None
        self.planned = self.extent
        self.repeatable = 0 < self.extent.queries <= MAX_REPEATED_QUERIES and not self._has_padding
        if cache is not None and self.repeatable:
            keys_allowed = _within(cache.capacity, bounds.keys)
            self.planned = self.extent._replace(keys=min(rounded_keys(self.extent.keys), keys_allowed))
            # A replay reads `cache_lengths` anew only from an array like this.
            given = lengths.cache_lengths
            self.repeatable = given is None or is_plain_vector(given)
        first = self.table[:, Q_POSITION]  # negative where more queries than keys align with the last key
        self.positions = int(np.maximum(first + queries, 1 - first).max(initial=0))
        for name, bound, longest in (
            ("max_q_length", bounds.queries, self.extent.queries),
            ("max_kv_length", bounds.keys, self.extent.keys),
        ):
            if bound is not None and longest > bound:
                raise ValueError(f"{op}: {name} is {bound}, but a sequence has {longest} tokens")

    def check_reach(self, op: str, pool: SlidingPool, window: int) -> None:
        """Refuse queries that are older than the new keys, if they would see keys that are no longer held."""
        queries = self.table[:, QUERIES]
        older = queries - self.new
        if older.max(initial=0) <= 1:  # a row always holds the window of its last token
            return
        self.repeatable = False
        oldest = np.maximum(self.past - older + 1 - window, 0)
        firsts = np.array(pool.firsts)[self.rows]
        for i in np.flatnonzero((oldest < firsts) & (queries > 0))[:1]:
            raise ValueError(
                f"{op}: {queries[i]} queries reach back to key {oldest[i]} of row {self.rows[i]}, "
                f"which holds only a window, from key {firsts[i]}"
            )

    def begin(
        self, call: Call, outputs: Outputs, store: Store, rope: Rope
    ) -> tuple[list[Step], Array, Store]:
        """Make room in the cache. Returns no steps, the table on the device, and the store."""
        if self._cache is not None:
            self._cache.make_room(call.op, self.rows, self.new, self.past)
            self._cache.send_tables(call.device.write)
            store = self._cache.store(0)  # which making room may have moved
        if self._has_padding:
            outputs.clear()
        return [], call.device.upload(self.table), store

    def commit(self) -> None:
        """Advance the cache's lengths, unless the caller keeps them."""
        if self._cache is not None and self._advances:
            self._cache.commit(self.rows, self.past + self.new)


def is_plain_vector(value: object) -> TypeGuard[np.ndarray]:
    return type(value) is np.ndarray and value.dtype.kind == "i" and value.ndim == 1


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
        self,
        call: Call,
        lengths: Lengths,
        bounds: Bounds,
        inputs: Inputs,
        cache: CacheRows | None,
        rotates: bool,
    ) -> None:
        op = call.op
        self._inputs = inputs
        self._cache = cache
        self._may_end_early = bounds.queries is not None
        self.arrays = {
            name: device_integers(call, name, value)
            for name, value in lengths._asdict().items()
            if value is not None
        }
        self.bounded = bool(self.arrays)  # whether `positions` is only a bound
        packed = lengths.cu_seqlens is not None
        batch = _count_sequences(op, self.arrays["cu_seqlens"]) if packed else inputs.batch
        if packed and batch == 0 and inputs.tokens:
            raise ValueError(f"{op}: cu_seqlens names no sequence, but there are {inputs.tokens} tokens")
        for name, array in self.arrays.items():
            if name != "cu_seqlens" and array.shape not in ((), (batch,)):
                raise ValueError(f"{op}: {name} must have shape ({batch},); got {array.shape}")
        if cache is not None and lengths.rows is None:
            cache.select(op, None, batch)
        if cache is not None and isinstance(cache.pages, CallerPages):
            self.arrays["block_table"] = cache.pages.on_device(call)

        queries = _within(inputs.tokens, bounds.queries)
        if cache is None:
            keys = _within(queries if packed else inputs.given, bounds.keys)
            new = keys if rotates else 0
            self.positions = max(keys, 1 + queries - (0 if self.bounded else keys))
        else:
            keys = _within(min(cache.capacity, MAX_TOKENS), bounds.keys)
            new = queries if inputs.given == inputs.tokens else inputs.given
            self.positions = keys if inputs.given else keys + queries
        self.extent = Extent(batch, queries, new, keys)
        self.planned = self.extent
        self.repeatable = True
        # A size that no array on the GPU can change is checked at once.
        if not packed and lengths.q_lengths is None and queries < inputs.tokens:
            raise ValueError(f"{op}: max_q_length is {queries}, but a sequence has {inputs.tokens} tokens")
        if not packed and cache is None and lengths.kv_lengths is None and keys < inputs.given:
            raise ValueError(f"{op}: max_kv_length is {keys}, but a sequence has {inputs.given} tokens")

    def begin(
        self, call: Call, outputs: Outputs, store: Store, rope: Rope
    ) -> tuple[list[Step], Array, Store]:
        """The steps that build the sequence table, that table, and the store through which to follow it."""
        workspace = call.workspace
        out, lse = outputs.by_row()
        extent = self.extent
        table = workspace.array("sequence table", (extent.batch, FIELDS), np.int32)
        pages = NO_PAGE_CHECK
        if self._cache is not None and isinstance(self._cache.pages, CallerPages):
            source = self.arrays["block_table"]
            width = max(ceil_div(extent.keys, store.page_size), 1)
            copy = workspace.array("checked pages", (extent.batch, width), np.int32)
            ids = Integers(source, source.dtype.itemsize, source.strides[1])
            pages = PageCheck(ids, source.strides[0], store.page_size, self._cache.pages.n_pages, copy, width)
            store = store._replace(pages=copy, pages_stride=width)
        given = {
            name: integers(self.arrays[name]) if name in self.arrays else NO_INTEGERS
            for name in Lengths._fields
        }
        args = DescribeArgs(
            **given,
            pages=pages,
            sequences=table,
            out=heads(out),
            lse=heads(None if lse is None else lse[..., None]),
            n_heads=out.shape[2],
            head_dim=out.shape[3],
            batch=extent.batch,
            tokens=self._inputs.tokens,
            given=self._inputs.given,
            cache_rows=0 if self._cache is None else self._cache.batch,
            max_queries=extent.queries,
            max_keys=extent.keys,
            positions=0 if rope.table is None else len(rope.table),
            rotates=rope.dim > 0,
            may_end_early=self._may_end_early,
        )
        return gpu_kernels_for(call.device).describe(args), table, store

    def commit(self) -> None:
        """The lengths are the caller's to advance."""


def _within(size: int, bound: int | None) -> int:
    return size if bound is None else min(size, bound)
