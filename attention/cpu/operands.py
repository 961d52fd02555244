"""A tile of keys and values as right-hand operands, and the one product that both meet.

A score is a single FMA chain along head_dim, and an output a single chain along the keys of a tile, however
the operand is reached and however many rows share it. A few rows read a cache in place. Many rows, or a
layout that the product cannot read, go through a float32 copy of the tile in the thread's scratch.
"""

from typing import NamedTuple

from numba import float32, int64, uint8

from octavo.attention.args import BLOCK, MAX_HEAD_DIM, META_WORDS, Store
from octavo.attention.cpu.access import locate, meta_at, slot_at
from octavo.core.cpu.convert import fill, item_size, load_floats, read_floats
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, prefetch
from octavo.core.cpu.simd import PANEL, fma, load, load_rows, store, store_rows, transpose, zeros
from octavo.core.cpu.target import LANES, TILE_COLS, TILE_ROWS
from octavo.core.dtypes import F32

TILE = 256  # keys are cut at multiples of this absolute position, by prefill and decode alike
BLOCKS = TILE // BLOCK
SCORES = TILE + PANEL  # floats from one row of scores to the next
FEW_ROWS = 4  # the tallest tile that reads a cache in place
TALL_ROWS = max(TILE_ROWS, FEW_ROWS)


class Buffers(NamedTuple):
    """A thread's scratch for one tile."""

    keys: Pointer  # (block, dim, 16)
    values: Pointer  # (dim / 16, key, 16)
    meta: Pointer  # (META_WORDS, key)
    blocks: Pointer  # addresses of the tile's key blocks, then of its value blocks, for reading in place
    spare: Pointer  # BLOCK * MAX_HEAD_DIM floats


BUFFER_FLOATS = 2 * TILE * MAX_HEAD_DIM + META_WORDS * TILE + 8 * BLOCKS + BLOCK * MAX_HEAD_DIM


@inline
def carve_buffers(memory: Pointer, width: int) -> Buffers:
    meta = memory + (8 * BLOCKS + BLOCK * MAX_HEAD_DIM)
    keys = meta + META_WORDS * TILE
    return Buffers(keys, keys + TILE * width, meta, cast(memory, int64), memory + 8 * BLOCKS)


@inline
def _multiply(
    left: Pointer, left_stride: int, right: Pointer, step: int, panel_stride: int, ahead: int,
    depth: int, width: int, out: Pointer, out_stride: int, fresh: bool, rows: Const, cols: Const, dtype: Const,
) -> None:  # fmt: skip
    """out[:rows, :width] (+)= left[:rows, :depth] @ right, whose rows lie `step` bytes apart."""
    for col in range(0, width, cols):
        at = right + col // PANEL * panel_stride
        sums = zeros(rows, cols, float32) if fresh else load_rows(out + col, out_stride, rows, cols)
        for i in range(depth):
            if rows <= FEW_ROWS:
                prefetch(at + ahead)
            sums = fma(
                load_rows(left + i, left_stride, rows, 1), load_floats(at, panel_stride, cols, dtype), sums
            )
            at = at + step
        store_rows(out + col, out_stride, sums)


@function
def multiply(
    left: Pointer, ls: int, right: Pointer, step: int, panel_stride: int, ahead: int,
    depth: int, width: int, out: Pointer, os: int, fresh: bool, rows: int, dtype: Const,
) -> None:  # fmt: skip
    """`_multiply` for 1 to FEW_ROWS rows or, on float32, up to TALL_ROWS; then spare rows are written too."""
    if dtype == F32:  # noqa: SIM102 (Numba prunes a branch only on a lone constant)
        if rows > FEW_ROWS:
            _multiply(
                left,
                ls,
                right,
                step,
                panel_stride,
                0,
                depth,
                width,
                out,
                os,
                fresh,
                TALL_ROWS,
                TILE_COLS,
                F32,
            )
            return
    if rows == 1:
        _multiply(left, ls, right, step, panel_stride, ahead, depth, width, out, os, fresh, 1, PANEL, dtype)
    elif rows == 2:
        _multiply(left, ls, right, step, panel_stride, ahead, depth, width, out, os, fresh, 2, PANEL, dtype)
    elif rows == 3:
        _multiply(left, ls, right, step, panel_stride, ahead, depth, width, out, os, fresh, 3, PANEL, dtype)
    else:
        _multiply(left, ls, right, step, panel_stride, ahead, depth, width, out, os, fresh, 4, PANEL, dtype)


@inline
def keys_are_blocked(s: Store) -> bool:
    size = item_size(s.k.dtype)
    return s.padded != 0 and s.k.token_stride == size and s.k.dim_stride == BLOCK * size


@inline
def values_are_rows(s: Store) -> bool:
    whole_blocks = address_of(s.pages) == 0 or s.page_size % BLOCK == 0
    whole_panels = s.padded != 0 or s.head_dim % PANEL == 0
    return whole_blocks and whole_panels and s.v.dim_stride == item_size(s.v.dtype)


@function
def list_blocks(
    s: Store, row: int, head: int, base: int, lo: int, hi: int, keys: int, blocks: Pointer
) -> None:
    """Each block's address at its own index, and after the last the address that will be read next."""
    first, stop = lo // BLOCK, -(-hi // BLOCK)
    for block in range(first, stop):
        page, slot = locate(s, row, base + block * BLOCK)
        blocks[block] = address_of(slot_at(s.k, page, head, slot))
        blocks[2 * BLOCKS + block] = address_of(slot_at(s.v, page, head, slot))
    page, slot = locate(s, row, base + TILE if base + TILE < keys else base + lo)
    blocks[stop], blocks[2 * BLOCKS + stop] = (
        blocks[2 * BLOCKS + first],
        address_of(slot_at(s.k, page, head, slot)),
    )


@function
def stage_keys(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    dim = s.head_dim
    padded = -(-dim // PANEL) * PANEL
    for start in range(lo & -BLOCK, hi, BLOCK):
        target = b.keys + start * padded
        if keys_are_blocked(s):
            page, slot = locate(s, row, base + start)
            read_floats(slot_at(s.k, page, head, slot), s.k.dtype, s.k.token_stride, dim * BLOCK, target)
            continue
        for i in range(BLOCK):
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
def stage_values(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    for key in range(lo, hi):
        page, slot = locate(s, row, base + key)
        read_floats(slot_at(s.v, page, head, slot), s.v.dtype, s.v.dim_stride, s.head_dim, b.spare)
        for d in range(0, s.head_dim, PANEL):
            store(b.values + (d * TILE + key * PANEL), load(b.spare + d, PANEL))


@function
def stage_meta(s: Store, row: int, head: int, base: int, lo: int, hi: int, b: Buffers) -> None:
    while lo < hi:
        page, slot = locate(s, row, base + lo)
        count = min(hi - lo, s.page_size - slot)
        for word in range(META_WORDS):
            source, target = meta_at(s, page, head, slot) + word * s.page_size, b.meta + (word * TILE + lo)
            for i in range(count):
                target[i] = source[i]
        lo += count


@function
def score(
    q: Pointer,
    stride: int,
    rows: int,
    dim: int,
    lo: int,
    hi: int,
    scores: Pointer,
    b: Buffers,
    in_place: bool,
    dtype: Const,
) -> None:
    """scores[:rows, lo:hi] = q @ keys.T, and garbage in the rest of the blocks that this touches."""
    if in_place:
        for block in range(lo // BLOCK, -(-hi // BLOCK)):
            at, ahead = cast(b.blocks[block], uint8), b.blocks[block + 1] - b.blocks[block]
            multiply(
                q,
                stride,
                at,
                BLOCK * item_size(dtype),
                0,
                ahead,
                dim,
                BLOCK,
                scores + block * BLOCK,
                SCORES,
                True,
                rows,
                dtype,
            )
    else:
        start, padded = lo & -TILE_COLS, -(-dim // PANEL) * PANEL
        at = cast(b.keys + start * padded, uint8)
        multiply(
            q,
            stride,
            at,
            4 * BLOCK,
            4 * BLOCK * padded,
            0,
            dim,
            hi - start,
            scores + start,
            SCORES,
            True,
            rows,
            F32,
        )


@function
def weigh(
    terms: Pointer,
    rows: int,
    dim: int,
    lo: int,
    hi: int,
    out: Pointer,
    stride: int,
    b: Buffers,
    step: int,
    in_place: bool,
    dtype: Const,
) -> None:
    """out[:rows] += terms[:rows, lo:hi] @ values[lo:hi]. In place, values lie `step` bytes apart."""
    if in_place:
        blocks = b.blocks + 2 * BLOCKS
        while lo < hi:
            block, offset = divmod(lo, BLOCK)
            count = min(BLOCK - offset, hi - lo)
            at, ahead = cast(blocks[block], uint8) + offset * step, blocks[block + 1] - blocks[block]
            multiply(
                terms + lo,
                SCORES,
                at,
                step,
                PANEL * item_size(dtype),
                ahead,
                count,
                dim,
                out,
                stride,
                False,
                rows,
                dtype,
            )
            lo += count
    elif lo < hi:
        at = cast(b.values + lo * PANEL, uint8)
        multiply(
            terms + lo,
            SCORES,
            at,
            4 * PANEL,
            4 * PANEL * TILE,
            0,
            hi - lo,
            dim,
            out,
            stride,
            False,
            rows,
            F32,
        )
