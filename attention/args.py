"""The argument records that both back ends share. `cuda/args.cuh` mirrors them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from octavo.core.records import NO_HEADS, Array, Bytes, Floats, Heads, Ints

MAX_HEAD_DIM = 576
BLOCK = 16  # tokens that a cache keeps together


class Line(NamedTuple):
    """A call describes its batch with a table of int32, which has one of these for each sequence."""

    row: int  # of the cache, or of the caller's keys
    start: int  # where its tokens begin in q, k, v and out: not 0 when sequences are packed end to end
    queries: int
    keys: int  # with the new ones
    new: int  # keys to append
    q_position: int  # of the first query, in the rotary table
    k_position: int  # of the first new key


ROW, START, QUERIES, KEYS, NEW, Q_POSITION, K_POSITION = range(FIELDS := len(Line._fields))

# An int8 cache keeps four 32-bit words for each token and head. An outlier is a float32 whose low bits are
# replaced by its channel; that channel's code is 0.
K_SCALE = 0
OUTLIERS = 1
V_SCALE = 3
META_WORDS = 4


def channel_mask(head_dim: int) -> int:
    """The bits of an outlier that hold its channel."""
    return 0xFF if head_dim <= 256 else 0x3FF


Column: TypeAlias = int | Sequence[int] | np.ndarray  # a value for each sequence, or one for all


def sequence_table(
    row: Column, queries: Column, keys: np.ndarray, new: Column, position: Column
) -> np.ndarray:
    """A `Line` for each of `keys`, as (sequences, FIELDS). Each starts at token 0."""
    table = np.zeros((len(keys), FIELDS), np.int32)
    table[:, ROW] = row
    table[:, QUERIES] = queries
    table[:, KEYS] = keys
    table[:, NEW] = new
    table[:, Q_POSITION] = table[:, K_POSITION] = position
    return table


def rounded_keys(keys: int) -> int:
    """A bound for an extent that is to serve many decode steps."""
    return max(1 << (keys - 1).bit_length(), 256)


class Extent(NamedTuple):
    """Upper bounds on a sequence table. Steps built for an extent serve any table within it."""

    batch: int
    queries: int
    new: int
    keys: int

    @classmethod
    def of(cls, table: np.ndarray) -> "Extent":
        most = table.max(axis=0, initial=0).tolist()
        return cls(len(table), most[QUERIES], most[NEW], most[KEYS])


class Pool(NamedTuple):
    """Keys or values. Slot s of a page is in block s // BLOCK. Strides are in bytes."""

    data: Bytes
    dtype: int
    page_stride: int
    head_stride: int
    block_stride: int
    token_stride: int
    dim_stride: int


class Store(NamedTuple):
    """Where a layer's keys and values are. Without a page table, a row is one page."""

    k: Pool
    v: Pool
    meta: Floats  # (page, head, META_WORDS, slot), for int8
    pages: Ints  # (row, pages_stride)
    pages_stride: int
    page_size: int
    n_kv_heads: int
    head_dim: int  # of a key
    value_dim: int  # no more than that
    padded: int  # whether rows of the pools can be read up to a multiple of 16 elements, as zeros

    def packed(self) -> "Store":
        """For sequences that lie end to end in one row: a line's `row` is then its first token."""
        return self._replace(
            k=self.k._replace(page_stride=self.k.token_stride),
            v=self.v._replace(page_stride=self.v.token_stride),
        )


class Rope(NamedTuple):
    """Channel j is paired with j + half, in runs of 2 * half, up to `dim`."""

    table: Floats  # (position, cos or sin, dim)
    dim: int
    half: int


NO_ROPE = Rope(None, 0, 0)


class Scoring(NamedTuple):
    """From a dot product to a logit, in this order."""

    scale: float
    softcap: float = 0.0
    slopes: Floats = None  # (batch or 1, n_heads)
    slopes_stride: int = 0
    mask: Heads = NO_HEADS  # (batch, query, head, key)
    causal: int = 0
    window: int = 0
    sinks: Floats = None


class AppendArgs(NamedTuple):
    k: Heads
    v: Heads  # may be absent, to only rotate
    store: Store
    sequences: Ints
    rope: Rope
    tokens: int  # the most that a sequence appends


class AttendArgs(NamedTuple):
    q: Heads
    out: Heads
    lse: Heads  # float32 with a last axis of 1; may be absent
    store: Store
    sequences: Ints
    rope: Rope
    scoring: Scoring
    group: int  # query heads that share a key head


class Integers(NamedTuple):
    """A caller's int32 or int64 values, unchecked. `size` and `stride` are in bytes."""

    data: Bytes
    size: int
    stride: int


NO_INTEGERS = Integers(None, 0, 0)


def integers(array: Array) -> Integers:
    """A 1-D array as it is, or a 0-D array repeated."""
    return Integers(array, array.dtype.itemsize, array.strides[0] if array.ndim else 0)


class RotateArgs(NamedTuple):
    """x and out have a batch axis of 1. A position outside the table's first `table_rows` gives NaN."""

    x: Heads
    out: Heads
    positions: Integers
    rope: Rope
    table_rows: int
    tokens: int
    n_heads: int
    head_dim: int


class PageCheck(NamedTuple):
    """A caller's block table, and where the ids that pass go: a row for each sequence of the batch."""

    ids: Integers
    row_stride: int
    page_size: int
    n_pages: int
    copy: Ints
    copy_stride: int


NO_PAGE_CHECK = PageCheck(NO_INTEGERS, 0, 0, 0, None, 0)


class DescribeArgs(NamedTuple):
    """What a GPU needs to fill in `sequences`. There is a cache if there are `cache_lengths`."""

    cu_seqlens: Integers
    q_lengths: Integers
    kv_lengths: Integers
    cache_lengths: Integers
    rows: Integers
    pages: PageCheck
    sequences: Ints
    out: Heads  # takes zeros for padding, and NaN for a sequence with a bad value
    lse: Heads
    n_heads: int
    head_dim: int
    batch: int
    tokens: int  # of q, in a row or packed
    given: int  # of k
    cache_rows: int
    max_queries: int
    max_keys: int
    positions: int  # rows of the rotary table
    rotates: int
    may_end_early: int  # whether packed tokens may end in padding


class MergeArgs(NamedTuple):
    """Two results over disjoint keys. All are contiguous, with `rows` rows."""

    o1: Bytes
    o2: Bytes
    out: Bytes
    lse1: Floats
    lse2: Floats
    lse: Floats
    dtype: int
    rows: int
    head_dim: int
