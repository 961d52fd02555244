"""Reaching a tile of keys and values.

A few rows read a cache in place, from a list of its blocks. Many rows, or a layout that the products cannot
read, go through a float32 copy of the tile in the thread's scratch.
"""

from typing import NamedTuple

from numba import float32, int64

from octavo.attention.args import BLOCK, MAX_HEAD_DIM, META_WORDS, Pool, Store
from octavo.attention.cpu.access import locate, meta_at, slot_at
from octavo.core.cpu.convert import fill, item_size, read_floats
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, prefetch
from octavo.core.cpu.simd import PANEL, load, load_rows, store, store_rows, transpose
from octavo.core.cpu.target import LANES
from octavo.core.dtypes import I8

TILE = 256  # keys are cut at multiples of this absolute position, by prefill and decode alike
BLOCKS = TILE // BLOCK
AHEAD = 4  # tokens that staging prefetches: a caller's may lie too far apart for the hardware to follow


class Buffers(NamedTuple):
    """How a task reaches its tiles, and the thread's scratch for one."""

    keys_in_place: bool
    values_in_place: bool
    dim: int
    value_step: int  # bytes between values that are read in place
    keys: Pointer  # (block, dim, 16)
    values: Pointer  # (dim / 16, key, 16)
    meta: Pointer  # (META_WORDS, key)
    blocks: Pointer  # addresses of the tile's key blocks, then of its value blocks, for reading in place
    spare: Pointer  # BLOCK * MAX_HEAD_DIM floats


BUFFER_FLOATS = 2 * TILE * MAX_HEAD_DIM + META_WORDS * TILE + 8 * BLOCKS + BLOCK * MAX_HEAD_DIM


@inline
def carve_buffers(s: Store, few_rows: bool, memory: Pointer, width: int) -> Buffers:
    meta = memory + (8 * BLOCKS + BLOCK * MAX_HEAD_DIM)
    keys = meta + META_WORDS * TILE
    return Buffers(
        keys_in_place=few_rows and _keys_are_blocked(s),
        values_in_place=few_rows and _values_are_rows(s),
        dim=s.head_dim,
        value_step=s.v.token_stride,
        keys=keys,
        values=keys + TILE * width,
        meta=meta,
        blocks=cast(memory, int64),
        spare=memory + 8 * BLOCKS,
    )


@inline
def _keys_are_blocked(s: Store) -> bool:
    size = item_size(s.k.dtype)
    return s.padded != 0 and s.k.token_stride == size and s.k.dim_stride == BLOCK * size


@inline
def _values_are_rows(s: Store) -> bool:
    whole_blocks = address_of(s.pages) == 0 or s.page_size % BLOCK == 0
    whole_panels = s.padded != 0 or s.head_dim % PANEL == 0
    return whole_blocks and whole_panels and s.v.dim_stride == item_size(s.v.dtype)


@function
def _list_blocks(
    s: Store, row: int, head: int, base: int, lo: int, hi: int, keys: int, blocks: Pointer
) -> None:
    """Each block's address at its own index, and after the last the address that will be read next."""
    first, stop = lo // BLOCK, -(-hi // BLOCK)
    for block in range(first, stop):
        page, slot = locate(s, row, base + block * BLOCK)
        blocks[block] = address_of(slot_at(s.k, page, head, slot))
        blocks[2 * BLOCKS + block] = address_of(slot_at(s.v, page, head, slot))
    page, slot = locate(s, row, base + TILE if base + TILE < keys else base + lo)
    blocks[stop] = blocks[2 * BLOCKS + first]
    blocks[2 * BLOCKS + stop] = address_of(slot_at(s.k, page, head, slot))


@inline
def _prefetch_token(s: Store, pool: Pool, row: int, head: int, token: int) -> None:
    page, slot = locate(s, row, token)
    for line in range(0, s.head_dim * item_size(pool.dtype), 64):
        prefetch(slot_at(pool, page, head, slot) + line)


@function
def _stage_keys(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    dim = s.head_dim
    padded = -(-dim // PANEL) * PANEL
    for start in range(lo & -BLOCK, hi, BLOCK):
        target = b.keys + start * padded
        if _keys_are_blocked(s):
            page, slot = locate(s, row, base + start)
            read_floats(slot_at(s.k, page, head, slot), s.k.dtype, s.k.token_stride, dim * BLOCK, target)
            continue
        for i in range(BLOCK):
            _prefetch_token(s, s.k, row, head, base + min(start + i + AHEAD, hi - 1))
            if lo <= start + i < hi:
                page, slot = locate(s, row, base + start + i)
                read_floats(
                    slot_at(s.k, page, head, slot), s.k.dtype, s.k.dim_stride, dim, b.spare + i * padded
                )
            else:
                fill(b.spare + i * padded, padded, float32(0))
        for i in range(0, BLOCK, LANES):
            for d in range(0, padded, LANES):
                square = load_rows(b.spare + (i * padded + d), padded, LANES, LANES)
                store_rows(target + (d * BLOCK + i), BLOCK, transpose(square))


@function
def _stage_values(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    for key in range(lo, hi):
        _prefetch_token(s, s.v, row, head, base + min(key + AHEAD, hi - 1))
        page, slot = locate(s, row, base + key)
        read_floats(slot_at(s.v, page, head, slot), s.v.dtype, s.v.dim_stride, s.head_dim, b.spare)
        for d in range(0, s.head_dim, PANEL):
            store(b.values + (d * TILE + key * PANEL), load(b.spare + d, PANEL))


@function
def _stage_meta(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    while lo < hi:
        page, slot = locate(s, row, base + lo)
        count = min(hi - lo, s.page_size - slot)
        for word in range(META_WORDS):
            source, target = meta_at(s, page, head, slot) + word * s.page_size, b.meta + (word * TILE + lo)
            for i in range(count):
                target[i] = source[i]
        lo += count


@inline
def reach_tile(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers, dtype: Const) -> None:
    """Make ready those of the keys lo..hi-1 that are in the tile from `base`."""
    start, stop = max(lo - base, 0), min(hi - base, TILE)
    if b.keys_in_place or b.values_in_place:
        _list_blocks(s, row, head, base, start, stop, hi, b.blocks)
    if not b.keys_in_place:
        _stage_keys(s, row, head, base, start, stop, b)
    if not b.values_in_place:
        _stage_values(s, row, head, base, start, stop, b)
    if dtype == I8:
        _stage_meta(s, row, head, base, start, stop, b)
