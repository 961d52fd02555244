"""Reaching a tile of keys and values.

A few rows read them in place, from a list of their blocks, and prefetch later blocks as they multiply. Many
rows, or a layout that the products cannot read, go through a float32 copy of the tile in scratch.
"""

from typing import NamedTuple

from numba import float32, int64, uint8, uint16

from octavo.attention.args import BLOCK, MAX_HEAD_DIM, META_WORDS, Pool, Store
from octavo.attention.cpu.access import locate, meta_at, slot_at
from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.convert import fill, item_size, read_floats
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, prefetch
from octavo.core.cpu.simd import PANEL, load, load_rows_to, store, store_rows, transpose, view
from octavo.core.dtypes import F32, I8

TILE = 256  # keys are cut at multiples of this absolute position, by prefill and decode alike
BLOCKS = TILE // BLOCK
AHEAD = 4  # tokens that staging prefetches: a caller's may lie too far apart for the hardware to follow
AHEAD_BYTES = 16384  # that reading in place prefetches, in whole blocks


class Buffers(NamedTuple):
    """How a task reaches its tiles, and the thread's scratch for one."""

    keys_in_place: bool
    values_in_place: bool
    dim: int
    value_dim: int
    key_step: int  # bytes between keys that are read in place; 0 if they are transposed already
    value_step: int
    ahead: int  # blocks
    keys: Pointer  # (block, dim, 16)
    values: Pointer  # (value_dim / 16, key, 16)
    meta: Pointer  # (META_WORDS, key)
    blocks: Pointer  # addresses of the tile's key blocks, and from 2 * BLOCKS on, of its value blocks
    key_pieces: Pointer  # where each 32 elements of a block begin, in address order
    value_pieces: Pointer
    spare: Pointer  # BLOCK * MAX_HEAD_DIM floats


_LISTS = 8 * BLOCKS + 2 * MAX_HEAD_DIM  # in floats


def buffer_floats(key_width: int, value_width: int) -> int:
    """The scratch that `carve_buffers` takes, for keys and values of these padded widths."""
    return _LISTS + BLOCK * MAX_HEAD_DIM + TILE * (META_WORDS + key_width + value_width)


@inline
def _list_pieces(pieces: Pointer, columns: int, size: int, step: int) -> None:
    """For a block whose rows have `columns` elements of `size` bytes, and lie `step` bytes apart."""
    at = 0
    column = 0
    for piece in range(columns // 2):
        pieces[piece] = at + column * size
        column += 2 * PANEL
        while column >= columns:
            at += step
            column -= columns


@inline
def carve_buffers(s: Store, few_rows: bool, memory: Pointer, key_width: int) -> Buffers:
    meta = memory + (_LISTS + BLOCK * MAX_HEAD_DIM)
    keys = meta + META_WORDS * TILE
    blocked = keys_are_blocked(s)
    size = item_size(s.v.dtype)
    columns = ceil_div(s.head_dim, PANEL) * PANEL
    value_pieces = cast(memory, int64) + 4 * BLOCKS
    _list_pieces(value_pieces, ceil_div(s.value_dim, PANEL) * PANEL, size, s.v.token_stride)
    key_pieces = value_pieces
    if s.value_dim < s.head_dim:
        key_pieces = value_pieces + MAX_HEAD_DIM // 2
        _list_pieces(key_pieces, columns, size, columns * size if blocked else s.k.token_stride)
    return Buffers(
        keys_in_place=few_rows and (blocked or (_are_rows(s, s.k, s.head_dim) and s.k.dtype != I8)),
        values_in_place=few_rows and _are_rows(s, s.v, s.value_dim),
        dim=s.head_dim,
        value_dim=s.value_dim,
        key_step=0 if blocked else s.k.token_stride,
        value_step=s.v.token_stride,
        ahead=min(ceil_div(AHEAD_BYTES, BLOCK * columns * size), BLOCKS // 2),
        keys=keys,
        values=keys + TILE * key_width,
        meta=meta,
        blocks=cast(memory, int64),
        key_pieces=key_pieces,
        value_pieces=value_pieces,
        spare=memory + _LISTS,
    )


@inline
def heads_interleave(s: Store) -> bool:
    return abs(s.v.head_stride) < abs(s.v.token_stride)


@inline
def keys_are_blocked(s: Store) -> bool:
    size = item_size(s.k.dtype)
    return s.padded != 0 and s.k.token_stride == size and s.k.dim_stride == BLOCK * size


@inline
def _are_rows(s: Store, pool: Pool, dim: int) -> bool:
    whole_blocks = address_of(s.pages) == 0 or s.page_size % BLOCK == 0
    whole_panels = s.padded != 0 or dim % PANEL == 0
    return (
        whole_blocks and whole_panels and pool.dim_stride == item_size(pool.dtype) and pool.token_stride != 0
    )


@function
def _list_blocks(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    """Each block's address at its own index, and after the last those that will be read next."""
    keys = b.blocks
    values = keys + 2 * BLOCKS
    first, stop = max(lo - base, 0) // BLOCK, min(ceil_div(hi - base, BLOCK), BLOCKS)
    for block in range(first, stop):
        page, slot = locate(s, row, base + block * BLOCK)
        keys[block] = address_of(slot_at(s.k, page, head, slot))
        values[block] = address_of(slot_at(s.v, page, head, slot))
    if heads_interleave(s):
        head, token = (head + 1, base) if head + 1 < s.n_kv_heads else (0, base + TILE)
        token = max(token, lo)
    else:
        head, token = (head, base + TILE) if base + TILE < hi else (head + 1, lo)
    for i in range(b.ahead):
        page, slot = locate(s, row, min(token + i * BLOCK, hi - 1) & -BLOCK)
        values[stop + i] = address_of(slot_at(s.k, page, head, slot))
        keys[stop + i] = values[first + i]


@function
def transpose_keys(at: Pointer, step: int, count: int, dim: int, block: Pointer, dtype: Const) -> None:
    """Make a (dim, 16) block, in their own dtype, of `count` keys that lie `step` bytes apart."""
    for group in range(4 if dtype == F32 else 2):
        first = group * (4 if dtype == F32 else 8)
        source, last = at + min(first, count - 1) * step, max(count - 1 - first, 0)
        for d in range(0, dim, PANEL):
            if dtype == F32:
                words = view(load_rows_to(source + 4 * d, step, last, 4, 64), float32)
                store_rows(block + (d * BLOCK + first), BLOCK, transpose(words))
            else:
                halves = view(load_rows_to(source + 2 * d, step, last, 8, 32), uint16)
                store_rows(cast(block, uint16) + (d * BLOCK + first), BLOCK, transpose(halves))


@inline
def prefetch_token(s: Store, pool: Pool, dim: int, row: int, head: int, token: int) -> None:
    page, slot = locate(s, row, token)
    for line in range(0, dim * item_size(pool.dtype), 64):
        prefetch(slot_at(pool, page, head, slot) + line)


@function
def _stage_keys(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    dim = s.head_dim
    padded = ceil_div(dim, PANEL) * PANEL
    for start in range(lo & -BLOCK, hi, BLOCK):
        target = b.keys + start * padded
        if keys_are_blocked(s):
            page, slot = locate(s, row, base + start)
            read_floats(slot_at(s.k, page, head, slot), s.k.dtype, s.k.token_stride, dim * BLOCK, target)
            continue
        for i in range(BLOCK):
            prefetch_token(s, s.k, dim, row, head, base + min(start + i + AHEAD, hi - 1))
            if lo <= start + i < hi:
                page, slot = locate(s, row, base + start + i)
                read_floats(
                    slot_at(s.k, page, head, slot), s.k.dtype, s.k.dim_stride, dim, b.spare + i * padded
                )
            else:
                fill(b.spare + i * padded, padded, float32(0))
        transpose_keys(cast(b.spare, uint8), 4 * padded, BLOCK, dim, target, F32)


@function
def _stage_values(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    for key in range(lo, hi):
        prefetch_token(s, s.v, s.value_dim, row, head, base + min(key + AHEAD, hi - 1))
        page, slot = locate(s, row, base + key)
        read_floats(slot_at(s.v, page, head, slot), s.v.dtype, s.v.dim_stride, s.value_dim, b.spare)
        for d in range(0, s.value_dim, PANEL):
            store(b.values + (d * TILE + key * PANEL), load(b.spare + d, PANEL))


@function
def stage_meta(s: Store, row: int, head: int, base: int, lo: int, hi: int, meta: Pointer) -> None:
    """Copy the words of the tile's keys lo..hi-1 to `meta`, which is (META_WORDS, TILE)."""
    while lo < hi:
        page, slot = locate(s, row, base + lo)
        count = min(hi - lo, s.page_size - slot)
        for word in range(META_WORDS):
            source, target = meta_at(s, page, head, slot) + word * s.page_size, meta + (word * TILE + lo)
            for i in range(count):
                target[i] = source[i]
        lo += count


@inline
def reach_tile(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers, dtype: Const) -> None:
    """Make ready those of the keys lo..hi-1 that are in the tile from `base`."""
    start, stop = max(lo - base, 0), min(hi - base, TILE)
    if b.keys_in_place or b.values_in_place:
        _list_blocks(s, row, head, base, lo, hi, b)
    if not b.keys_in_place:
        _stage_keys(s, row, head, base, start, stop, b)
    if not b.values_in_place:
        _stage_values(s, row, head, base, start, stop, b)
    if dtype == I8:
        stage_meta(s, row, head, base, start, stop, b.meta)
