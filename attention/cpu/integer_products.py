"""int16 queries times a cache's key codes, and int16 weights times its value codes, summed in int32.

The sums are exact, since no term exceeds `largest_code` times 127. So their order is free, and a key that a
row does not see can be multiplied by a weight of 0, whatever its codes are.
"""

from typing import NamedTuple

from numba import float32, int32, uint8

from octavo.attention.args import BLOCK, META_WORDS
from octavo.attention.cpu.codes import AHEAD, Codes, load_codes
from octavo.attention.cpu.operands import BLOCKS, TILE
from octavo.attention.cpu.products import FEW_ROWS, TALL_ROWS
from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.dot import dot_pairs
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pairs import WORDS, pair_halves, pair_up
from octavo.core.cpu.pointers import Pointer, cast, prefetch_to_l2
from octavo.core.cpu.simd import PANEL, load_panels, load_rows, store_rows, zeros
from octavo.core.cpu.target import AVX512, TILE_COLS

STAGED_ROWS = TALL_ROWS if AVX512 else FEW_ROWS  # AVX2 needs registers for the products before their sums
VALUE_COLS = 4 * PANEL if AVX512 else PANEL  # channels of the values that are read in place at once


class Words(NamedTuple):
    """Rows of int32 in a thread's scratch: sums, or pairs of int16."""

    at: Pointer
    stride: int


@inline
def largest_code(terms: int) -> int:
    """For the left operand of a sum of so many terms: all of int16, unless more than 516 could overflow."""
    return min(2**15 - 1, (2**31 - 1) // (127 * terms))


@inline
def _staged_tile(
    left: Words, right: Pointer, panel_stride: int, depth: int, width: int, out: Words, rows: Const
) -> None:
    for col in range(0, width, TILE_COLS):
        panels = right + col // PANEL * panel_stride
        sums = zeros(rows, TILE_COLS, int32)
        for i in range(depth):
            pairs = load_panels(panels + i * PANEL, panel_stride, TILE_COLS)
            sums = dot_pairs(left.at + i, left.stride, pairs, sums)
        store_rows(out.at + col, out.stride, sums)


@function
def _multiply_staged(
    left: Words, right: Pointer, panel_stride: int, depth: int, width: int, out: Words, rows: int
) -> None:
    """out = left @ right, where `right` is (panel, depth, 16) pairs. Spare rows get garbage."""
    if rows > FEW_ROWS:
        _staged_tile(left, right, panel_stride, depth, width, out, STAGED_ROWS)
    else:
        _staged_tile(left, right, panel_stride, depth, width, out, FEW_ROWS)


@inline
def _score_in_place(q: Words, lo: int, hi: int, out: Words, c: Codes, rows: Const) -> None:
    """A cache line holds four channels of 16 keys. Its two pairs have sums of their own, to hide latency."""
    for block in range(lo // BLOCK, ceil_div(hi, BLOCK)):
        at = cast(c.blocks[block], uint8)
        coming = cast(c.blocks[block + AHEAD], uint8)
        for word in range(META_WORDS):
            prefetch_to_l2(cast(c.words[block + AHEAD], float32) + word * c.word_step)
        even = zeros(rows, BLOCK, int32)
        odd = zeros(rows, BLOCK, int32)
        for pair in range(0, c.dim // 2, 2):
            prefetch_to_l2(coming + pair * WORDS)
            line = at + pair * WORDS
            even = dot_pairs(q.at + pair, q.stride, pair_halves(load_codes(line, WORDS)), even)
            odd = dot_pairs(q.at + (pair + 1), q.stride, pair_halves(load_codes(line + WORDS, WORDS)), odd)
        store_rows(out.at + block * BLOCK, out.stride, even + odd)


@inline
def _weigh_block(
    weights: Words, at: Pointer, step: int, coming: Pointer, out: Words, rows: Const, cols: Const
) -> None:
    sums = load_rows(out.at, out.stride, rows, cols)
    for pair in range(BLOCK // 2):
        for line in range(0, 2 * cols, 64):
            prefetch_to_l2(coming + (2 * pair * cols + line))
        first = at + 2 * pair * step
        pairs = pair_up(load_codes(first, cols), load_codes(first + step, cols))
        sums = dot_pairs(weights.at + pair, weights.stride, pairs, sums)
    store_rows(out.at, out.stride, sums)


@inline
def _weigh_in_place(weights: Words, lo: int, hi: int, out: Words, c: Codes, rows: Const) -> None:
    blocks = c.blocks + 2 * BLOCKS
    wide = c.value_dim & -VALUE_COLS
    for block in range(lo // BLOCK, ceil_div(hi, BLOCK)):
        at = cast(blocks[block], uint8)
        coming = cast(blocks[block + AHEAD], uint8)
        left = Words(weights.at + block * (BLOCK // 2), weights.stride)
        for col in range(0, wide, VALUE_COLS):
            sums = Words(out.at + col, out.stride)
            _weigh_block(left, at + col, c.value_step, coming + col * BLOCK, sums, rows, VALUE_COLS)
        for col in range(wide, c.value_dim, PANEL):
            sums = Words(out.at + col, out.stride)
            _weigh_block(left, at + col, c.value_step, coming + col * BLOCK, sums, rows, PANEL)


@function
def score_codes(q: Words, rows: int, lo: int, hi: int, out: Words, c: Codes) -> None:
    """out[:rows, lo:hi] = q @ keys.T, and garbage in the rest of the blocks that this touches."""
    if not c.in_place:
        start = lo & -TILE_COLS
        keys = c.keys + start * c.key_pairs
        sums = Words(out.at + start, out.stride)
        _multiply_staged(q, keys, BLOCK * c.key_pairs, ceil_div(c.dim, 2), hi - start, sums, rows)
    elif rows == 1:
        _score_in_place(q, lo, hi, out, c, 1)
    elif rows == 2:
        _score_in_place(q, lo, hi, out, c, 2)
    elif rows == 3:
        _score_in_place(q, lo, hi, out, c, 3)
    else:
        _score_in_place(q, lo, hi, out, c, 4)


@function
def weigh_codes(weights: Words, rows: int, lo: int, hi: int, out: Words, c: Codes) -> None:
    """out[:rows] = weights[:rows, lo:hi] @ values[lo:hi].

    `out` must be 0 beforehand, and so must the other weights of the blocks that this touches.
    """
    if not c.in_place:
        first = lo // 2
        left = Words(weights.at + first, weights.stride)
        values = c.values + first * PANEL
        _multiply_staged(left, values, PANEL * TILE // 2, ceil_div(hi, 2) - first, c.value_dim, out, rows)
    elif rows == 1:
        _weigh_in_place(weights, lo, hi, out, c, 1)
    elif rows == 2:
        _weigh_in_place(weights, lo, hi, out, c, 2)
    elif rows == 3:
        _weigh_in_place(weights, lo, hi, out, c, 3)
    else:
        _weigh_in_place(weights, lo, hi, out, c, 4)
