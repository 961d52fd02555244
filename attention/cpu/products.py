"""Queries times keys, and softmax terms times values: one register tile serves both.

A score is a single FMA chain along head_dim, and an output a single chain along the keys of a tile, however
the operand is reached and however many rows share it.

A few rows prefetch the cache into the second level. On Zen 4, prefetching it into the first is a fifth
slower, and so is scoring 32 keys at once.
"""

from typing import NamedTuple

from numba import float32, uint8

from octavo.attention.args import BLOCK
from octavo.attention.cpu.operands import BLOCKS, TILE, Buffers, transpose_keys
from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.convert import item_size, load_floats
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, prefetch_to_l2
from octavo.core.cpu.simd import PANEL, fma, load_rows, store_rows, zeros
from octavo.core.cpu.target import TILE_COLS, TILE_ROWS
from octavo.core.dtypes import F32, I8

SCORES = TILE + PANEL  # floats from one row of scores to the next
FEW_ROWS = 4  # the tallest tile that reads a cache in place
TALL_ROWS = max(TILE_ROWS, FEW_ROWS)


class Rows(NamedTuple):
    """float32 in a thread's scratch."""

    at: Pointer
    stride: int


class Right(NamedTuple):
    """A (depth, width) operand in panels of 16 columns. Strides are in bytes."""

    at: Pointer
    step: int
    panel_stride: int
    depth: int
    width: int
    coming: Pointer  # a later block, which is prefetched meanwhile
    pieces: Pointer  # its offsets, one for each two steps of a panel
    pieces_step: int  # 0 if there is no such block


@inline
def _tile(left: Rows, right: Right, out: Rows, fresh: bool, rows: Const, cols: Const, dtype: Const) -> None:
    piece = right.pieces
    end = address_of(left.at + (right.depth & -2))
    for col in range(0, right.width, cols):
        terms = left.at
        at = right.at + col // PANEL * right.panel_stride
        sums = zeros(rows, cols, float32) if fresh else load_rows(out.at + col, out.stride, rows, cols)
        while address_of(terms) != end:
            if rows <= FEW_ROWS:
                prefetch_to_l2(right.coming + piece[0])
                if dtype == F32:
                    prefetch_to_l2(right.coming + (piece[0] + 64))
            first = load_floats(at, right.panel_stride, cols, dtype)
            sums = fma(load_rows(terms, left.stride, rows, 1), first, sums)
            second = load_floats(at + right.step, right.panel_stride, cols, dtype)
            sums = fma(load_rows(terms + 1, left.stride, rows, 1), second, sums)
            terms = terms + 2
            at = at + 2 * right.step
            piece = piece + right.pieces_step
        if right.depth & 1:
            last = load_floats(at, right.panel_stride, cols, dtype)
            sums = fma(load_rows(terms, left.stride, rows, 1), last, sums)
        store_rows(out.at + col, out.stride, sums)


@inline
def _coming(block: Pointer, ahead: int, dim: int, step: int, dtype: Const) -> Pointer:
    """The block to prefetch while this one of the list is read. Rows that lie apart may end in a line that
    no piece begins in, so those are fetched here.
    """
    at = cast(block[ahead], uint8)
    size = dim * item_size(dtype)
    if step > size + 64:
        for key in range(BLOCK):
            prefetch_to_l2(at + (key * step + size - 1))
    return at


@function
def _multiply(left: Rows, right: Right, out: Rows, fresh: bool, rows: int, dtype: Const) -> None:
    """out (+)= left @ right, for up to FEW_ROWS rows or, on float32, TALL_ROWS, spare rows included."""
    if dtype == F32:  # noqa: SIM102 (Numba prunes a branch only on a lone constant)
        if rows > FEW_ROWS:
            _tile(left, right, out, fresh, TALL_ROWS, TILE_COLS, F32)
            return
    if rows == 1:
        _tile(left, right, out, fresh, 1, PANEL, dtype)
    elif rows == 2:
        _tile(left, right, out, fresh, 2, PANEL, dtype)
    elif rows == 3:
        _tile(left, right, out, fresh, 3, PANEL, dtype)
    else:
        _tile(left, right, out, fresh, 4, PANEL, dtype)


@function
def score(q: Rows, rows: int, lo: int, hi: int, scores: Pointer, b: Buffers, dtype: Const) -> None:
    """scores[:rows, lo:hi] = q @ keys.T, and garbage in the rest of the blocks that this touches."""
    if b.keys_in_place:
        for block in range(lo // BLOCK, ceil_div(hi, BLOCK)):
            at = cast(b.blocks[block], uint8)
            coming = _coming(b.blocks + block, b.ahead, b.dim, b.key_step, dtype)
            if dtype != I8:  # noqa: SIM102
                if b.key_step:
                    transpose_keys(at, b.key_step, hi - block * BLOCK, b.dim, b.spare, dtype)
                    at = cast(b.spare, uint8)
            keys = Right(at, BLOCK * item_size(dtype), 0, b.dim, BLOCK, coming, b.key_pieces, 1)
            _multiply(q, keys, Rows(scores + block * BLOCK, SCORES), True, rows, dtype)
    else:
        start = lo & -TILE_COLS
        padded = ceil_div(b.dim, PANEL) * PANEL
        at = cast(b.keys + start * padded, uint8)
        keys = Right(at, 4 * BLOCK, 4 * BLOCK * padded, b.dim, hi - start, at, b.key_pieces, 0)
        _multiply(q, keys, Rows(scores + start, SCORES), True, rows, F32)


@function
def weigh(terms: Pointer, rows: int, lo: int, hi: int, out: Rows, b: Buffers, dtype: Const) -> None:
    """out[:rows] += terms[:rows, lo:hi] @ values[lo:hi]."""
    if b.values_in_place:
        blocks = b.blocks + 2 * BLOCKS
        while lo < hi:
            block, offset = divmod(lo, BLOCK)
            at = cast(blocks[block], uint8) + offset * b.value_step
            depth = min(BLOCK - offset, hi - lo)
            coming = _coming(blocks + block, b.ahead, b.value_dim, b.value_step, dtype)
            panel = PANEL * item_size(dtype)
            values = Right(at, b.value_step, panel, depth, b.value_dim, coming, b.value_pieces, 1)
            _multiply(Rows(terms + lo, SCORES), values, out, False, rows, dtype)
            lo += values.depth
    elif lo < hi:
        at = cast(b.values + lo * PANEL, uint8)
        values = Right(at, 4 * PANEL, 4 * PANEL * TILE, hi - lo, b.value_dim, at, b.value_pieces, 0)
        _multiply(Rows(terms + lo, SCORES), values, out, False, rows, F32)
