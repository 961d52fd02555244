"""Reaching a tile of an int8 cache's codes, for integer products.

The products take pairs of int16: two channels of a key, or one channel of two neighbouring values. A few rows
pair the codes up in registers as they read them in place. Many rows, or a layout that cannot be read so, go
through a copy of the tile in scratch that is paired up already.
"""

from typing import NamedTuple

from numba import float32, int8, int16, int32, int64, uint8

from octavo.attention.args import BLOCK, K_SCALE, MAX_HEAD_DIM, META_WORDS, OUTLIERS, V_SCALE, Store
from octavo.attention.cpu.access import locate, meta_at, outlier_channel_mask, slot_at
from octavo.attention.cpu.operands import (
    BLOCKS,
    TILE,
    keys_are_blocked,
    prefetch_token,
    stage_meta,
    transpose_keys,
)
from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pairs import WORDS, pair_up
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, Tile, astype, load, store, view
from octavo.core.dtypes import F32

AHEAD = BLOCKS // 2  # blocks that reading in place prefetches
CHANNELS = META_WORDS  # one more row of `Codes.meta`: the channels of a key's two outliers, as a pair
QUERY_UNIT = 2.0**-15  # taken out of the keys' scales, so that a query's code counts as less than 1


class Codes(NamedTuple):
    """How a task reaches its tiles, and the thread's scratch for one."""

    in_place: bool
    dim: int
    value_dim: int
    value_step: int  # bytes between values in the cache
    word_step: int  # floats between the words of a token in the cache
    key_pairs: int  # of channels, padded, in `keys`
    blocks: Pointer  # addresses of the tile's key blocks, and from 2 * BLOCKS on, of its value blocks
    words: Pointer  # addresses of the blocks' scales and outliers
    meta: Pointer  # (META_WORDS + 1, key)
    keys: Pointer  # (block, pair of channels, 16 keys)
    values: Pointer  # (value_dim / 16, pair of keys, 16 channels)
    spare: Pointer  # BLOCK * MAX_HEAD_DIM floats


_LISTS = 12 * BLOCKS  # in floats: three lists of 2 * BLOCKS addresses
_META = (META_WORDS + 1) * TILE


def codes_floats(key_width: int, value_width: int) -> int:
    """The scratch that `carve_codes` takes, for keys and values of these padded widths."""
    return _LISTS + _META + BLOCK * MAX_HEAD_DIM + TILE * (round_up(key_width, WORDS) + value_width) // 2


@inline
def carve_codes(s: Store, few_rows: bool, memory: Pointer) -> Codes:
    spare = memory + (_LISTS + _META)
    keys = cast(spare + BLOCK * MAX_HEAD_DIM, int32)
    key_pairs = ceil_div(s.head_dim, WORDS) * PANEL
    return Codes(
        in_place=few_rows and keys_are_blocked(s) and s.head_dim % 4 == 0,
        dim=s.head_dim,
        value_dim=s.value_dim,
        value_step=s.v.token_stride,
        word_step=s.page_size,
        key_pairs=key_pairs,
        blocks=cast(memory, int64),
        words=cast(memory, int64) + 4 * BLOCKS,
        meta=memory + _LISTS,
        keys=keys,
        values=keys + TILE * key_pairs,
        spare=spare,
    )


@inline
def load_codes(at: Pointer, cols: Const) -> Tile:
    return astype(load(cast(at, int8), cols), int16)


@inline
def _list_run(
    s: Store, row: int, head: int, token: int, count: int, keys: Pointer, values: Pointer, words: Pointer
) -> None:
    """The addresses of `count` blocks from `token` on. It walks the pages, to save a division for each."""
    index, slot = divmod(token, s.page_size)
    for i in range(count):
        page = s.pages[row * s.pages_stride + index] + 0 if address_of(s.pages) else row
        keys[i] = address_of(slot_at(s.k, page, head, slot))
        values[i] = address_of(slot_at(s.v, page, head, slot))
        words[i] = address_of(meta_at(s, page, head, slot))
        slot += BLOCK
        if slot == s.page_size:
            index += 1
            slot = 0


@inline
def _list_blocks(s: Store, row: int, head: int, base: int, lo: int, hi: int, c: Codes) -> None:
    """Each block's addresses at its own index, and after the last, the AHEAD that will be read next."""
    keys = c.blocks
    values = c.blocks + 2 * BLOCKS
    first = max(lo - base, 0) // BLOCK
    stop = min(ceil_div(hi - base, BLOCK), BLOCKS)
    _list_run(s, row, head, base + first * BLOCK, stop - first, keys + first, values + first, c.words + first)
    head, token = (head, base + TILE) if base + TILE < hi else (head + 1, lo & -BLOCK)
    count = min(ceil_div(hi - token, BLOCK), AHEAD)
    _list_run(s, row, head, token, count, values + stop, cast(c.spare, int64), c.words + stop)
    for i in range(count, AHEAD):
        values[stop + i] = values[stop]
        c.words[stop + i] = c.words[stop]
    for i in range(AHEAD):
        keys[stop + i] = values[first + i]


@function
def _stage_keys(s: Store, row: int, head: int, base: int, lo: int, hi: int, c: Codes) -> None:
    for start in range(lo & -BLOCK, hi, BLOCK):
        target = c.keys + start * c.key_pairs
        if keys_are_blocked(s):
            page, slot = locate(s, row, base + start)
            at = slot_at(s.k, page, head, slot)
            for d in range(0, c.dim, 2):
                following = min(d + 1, c.dim - 1)  # past an odd head_dim, a query's code is 0
                pairs = pair_up(load_codes(at + d * BLOCK, BLOCK), load_codes(at + following * BLOCK, BLOCK))
                store(target + d // 2 * BLOCK, pairs)
            continue
        for i in range(BLOCK):
            prefetch_token(s, s.k, c.dim, row, head, base + min(start + i + BLOCK, hi - 1))
            page, slot = locate(s, row, base + min(max(start + i, lo), hi - 1))
            at = slot_at(s.k, page, head, slot)
            for d in range(0, c.dim, PANEL):
                store(cast(c.spare + i * c.key_pairs, int16) + d, load_codes(at + d, PANEL))
        transpose_keys(cast(c.spare, uint8), 4 * c.key_pairs, BLOCK, c.key_pairs, cast(target, float32), F32)


@function
def _stage_values(s: Store, row: int, head: int, base: int, lo: int, hi: int, c: Codes) -> None:
    """A pair that is half outside lo..hi-1 has its other value twice; the half outside has a weight of 0."""
    for key in range(lo & -2, hi, 2):
        page, slot = locate(s, row, base + max(key, lo))
        first = slot_at(s.v, page, head, slot)
        page, slot = locate(s, row, base + min(key + 1, hi - 1))
        second = slot_at(s.v, page, head, slot)
        for d in range(0, c.value_dim, PANEL):
            pairs = pair_up(load_codes(first + d, PANEL), load_codes(second + d, PANEL))
            store(c.values + (d * TILE + key * PANEL) // 2, pairs)


@inline
def reach_codes(s: Store, row: int, head: int, base: int, lo: int, hi: int, c: Codes) -> None:
    """Make ready the codes of those keys lo..hi-1 that are in the tile from `base`."""
    if c.in_place:
        _list_blocks(s, row, head, base, lo, hi, c)
    else:
        start = max(lo - base, 0)
        stop = min(hi - base, TILE)
        _stage_keys(s, row, head, base, start, stop, c)
        _stage_values(s, row, head, base, start, stop, c)


@function
def reach_meta(s: Store, row: int, head: int, base: int, lo: int, hi: int, c: Codes) -> None:
    """Unpack the same keys' scales and outliers into `c.meta`, once for all the rows."""
    start = max(lo - base, 0)
    stop = min(hi - base, TILE)
    if not c.in_place:
        stage_meta(s, row, head, base, start, stop, c.meta)
    step = c.word_step if c.in_place else TILE
    mask = outlier_channel_mask(c.dim)
    for key in range(start & -BLOCK, stop, BLOCK):
        target = c.meta + key
        source = cast(c.words[key // BLOCK], float32) if c.in_place else target
        first = view(load(source + OUTLIERS * step, BLOCK), int32)
        second = view(load(source + (OUTLIERS + 1) * step, BLOCK), int32)
        store(target + K_SCALE * TILE, load(source + K_SCALE * step, BLOCK) * QUERY_UNIT)
        store(target + OUTLIERS * TILE, view(first & ~mask, float32) * QUERY_UNIT)
        store(target + (OUTLIERS + 1) * TILE, view(second & ~mask, float32) * QUERY_UNIT)
        store(target + V_SCALE * TILE, load(source + V_SCALE * step, BLOCK))
        store(target + CHANNELS * TILE, view(first & mask | (second & mask) << 16, float32))
