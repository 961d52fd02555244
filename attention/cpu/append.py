"""Rotating, encoding and storing new keys and values. A task is one token, with all its heads."""

import math

from numba import float32, int32

from octavo.attention.args import (
    FIELDS,
    K_POSITION,
    K_SCALE,
    KEYS,
    NEW,
    OUTLIERS,
    ROW,
    START,
    V_SCALE,
    AppendArgs,
)
from octavo.attention.cpu.access import head_at, locate, meta_at, outlier_channel_mask, read_rotated, slot_at
from octavo.core.cpu.convert import largest_magnitude, read_floats, write_floats
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, load, maximum, minimum, store, where
from octavo.core.cpu.threads import Step
from octavo.core.cpu.vmath import MAGNITUDE, ROUNDER
from octavo.core.dtypes import BF16, F16, I8

F16_OVERFLOW = 65520.0  # the least magnitudes that round to infinity
BF16_OVERFLOW = float.fromhex("0x1.ffp127")


def append(args: AppendArgs, batch: int) -> list[Step]:
    store = args.store
    least = 1 + 4096 // (store.n_kv_heads * store.head_dim)
    return [Step(append_tokens[int(store.k.dtype == I8)], args, batch * args.tokens, least)]


@inline
def _mark_overflow(key: Pointer, count: int, dtype: int) -> None:
    """Make NaN of what would round to infinity: an infinite key could score -inf, and silently drop out."""
    overflow = F16_OVERFLOW if dtype == F16 else BF16_OVERFLOW if dtype == BF16 else math.inf
    if not largest_magnitude(key, count) < overflow:
        for i in range(count):
            if abs(key[i]) >= overflow:
                key[i] = math.nan


@inline
def _take_outlier(values: Pointer, count: int) -> int:
    """Zero the channel of largest magnitude, the first of a tie, and return its word."""
    bits = cast(values, int32)
    best = 0
    for i in range(1, count):
        if bits[i] & MAGNITUDE > bits[best] & MAGNITUDE:
            best = i
    word = bits[best] & ~outlier_channel_mask(count) | best
    bits[best] = 0
    return word


@function
def _round_to_codes(values: Pointer, count: int) -> float:
    """Replace values with int8 codes, and return their scale: NaN if any is not finite."""
    largest = largest_magnitude(values, count)
    scale = largest / float32(127) if largest < math.inf else float32(math.nan)
    for i in range(0, count, PANEL):
        ratio = load(values + i, PANEL) / scale
        ratio = where(ratio == ratio, ratio, 0.0)
        store(values + i, minimum(maximum(ratio, -127.0), 127.0) + ROUNDER - ROUNDER)
    return scale


@Kernel
def append_tokens(a: AppendArgs, first: int, last: int, scratch: Pointer, int8: Const) -> None:
    s = a.store
    values = cast(scratch, float32)
    for task in range(first, last):
        index, token = divmod(task, a.tokens)
        sequence = a.sequences + index * FIELDS
        if token >= sequence[NEW]:
            continue
        page, slot = locate(s, sequence[ROW] + 0, sequence[KEYS] - sequence[NEW] + token)
        for head in range(s.n_kv_heads):
            meta = meta_at(s, page, head, slot)
            at = head_at(a.k, index, sequence[START] + token, head)
            read_rotated(a.k, at, s.head_dim, a.rope, sequence[K_POSITION] + token, values)
            _mark_overflow(values, s.head_dim, s.k.dtype)
            if int8:
                for word in range(OUTLIERS, V_SCALE):
                    cast(meta, int32)[word * s.page_size] = _take_outlier(values, s.head_dim)
                meta[K_SCALE * s.page_size] = _round_to_codes(values, s.head_dim)
            write_floats(slot_at(s.k, page, head, slot), s.k.dtype, s.k.dim_stride, s.head_dim, values)
            if address_of(a.v.data):
                at = head_at(a.v, index, sequence[START] + token, head)
                read_floats(at, a.v.dtype, a.v.dim_stride, s.value_dim, values)
                if int8:
                    meta[V_SCALE * s.page_size] = _round_to_codes(values, s.value_dim)
                write_floats(slot_at(s.v, page, head, slot), s.v.dtype, s.v.dim_stride, s.value_dim, values)


def append_before(appending: list[Step], attending: list[Step]) -> list[Step]:
    """An append, and the attention that reads its keys."""
    return appending + attending
