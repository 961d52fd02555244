"""The register tile of the product: a few rows of activations against a few panels of weights.

One summation order serves every tile shape, which is why a row's bits do not depend on its batch. Within a
block, integer products are summed exactly in int32 (128 * 32767 * 128 < 2**31), and floats run one FMA chain
along k. Blocks are then scaled and added to a float32 total, in ascending order. Each block's offset times
its sum of x goes to a second chain, which joins the total at the end of a piece of columns. So the length of
a piece must not depend on the batch either.

Taller tiles spill, or gain nothing and waste more rows: 6 rows on AVX2, and 10 or 12 on AVX-512. Winograd's
inner product is no faster.
"""

from typing import NamedTuple

from numba import float32, int32

from octavo.core.cpu.dot import dot_pairs, dot_quads, whole_sums
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, prefetch, prefetch_to_l2
from octavo.core.cpu.simd import PANEL, Tile, astype, fma, load, load_rows, store_rows, zeros
from octavo.core.cpu.target import AVX512
from octavo.quant.args import Packed
from octavo.quant.cpu.codes import STEP, UNPACKED, Codes, floats, pairs, quads, step_bytes
from octavo.quant.cpu.staging import (
    BYTES,
    FLOATS,
    NOTES,
    SCALE,
    SHORTS,
    SLAB,
    START,
    SUM,
    Staged,
    notes_at,
    words_at,
)
from octavo.quant.layouts import ROW_UNIT

TOTALS = 288  # floats from one row of totals to the next
LONG_TOTALS = 4128  # the same for a few rows, whose runs of panels are long so that their streams are
LINE = 64
AHEAD = 1024  # bytes to prefetch. Non-temporal prefetches, and those into the second level, are no faster


class Operands(NamedTuple):
    x: Staged
    weight: Packed  # a grouped product's weights differ from it only in their addresses
    group_bits: int  # a column shifted by this is its group
    scaling_step: int  # a panel's bytes of scales and offsets for each block of x
    piece_cols: int
    bias: int  # what `quads` adds to each code


class Panels(NamedTuple):
    """An even count of a weight's panels."""

    data: Pointer
    scaling: Pointer
    panels: int


class Piece(NamedTuple):
    """Columns start..stop-1 of a few panels of a weight. `start` is a multiple of SLAB."""

    start: int
    stop: int
    codes: Codes  # of the first step
    scales: Pointer  # (blocks, ROW_UNIT) float32
    offsets: Pointer  # likewise, for the stored codes; null if there are none


class Ahead(NamedTuple):
    """The weights to prefetch meanwhile."""

    at: Pointer
    stride: int  # from one panel to the next
    step: int  # how far to move on in each step


@inline
def add_step(
    sums: Tile, words: Pointer, c: Codes, rows: Const, cols: Const, code: Const, held_as: Const
) -> Tile:
    """`sums` plus the products of one step. LLVM overrates the cost of a dot, and would not unroll them."""
    stride = SLAB >> held_as
    if held_as == FLOATS:
        for col in range(0, STEP, 2):
            left = cast(words, float32) + col
            sums = fma(load_rows(left, stride, rows, 1), floats(c, col, cols, code), sums)
            sums = fma(load_rows(left + 1, stride, rows, 1), floats(c, col | 1, cols, code), sums)
    elif held_as == SHORTS:
        for half in range(2):
            pair = 4 * half
            sums = dot_pairs(words + pair, stride, pairs(c, pair, cols, code), sums)
            sums = dot_pairs(words + (pair | 1), stride, pairs(c, pair | 1, cols, code), sums)
            sums = dot_pairs(words + (pair | 2), stride, pairs(c, pair | 2, cols, code), sums)
            sums = dot_pairs(words + (pair | 3), stride, pairs(c, pair | 3, cols, code), sums)
    elif AVX512:  # there are registers to decode the whole step from one load of each vector
        first, second = quads(c, 0, cols, code), quads(c, 1, cols, code)
        third, fourth = quads(c, 2, cols, code), quads(c, 3, cols, code)
        sums = dot_quads(words + 1, stride, second, dot_quads(words, stride, first, sums))
        sums = dot_quads(words + 3, stride, fourth, dot_quads(words + 2, stride, third, sums))
    else:
        sums = dot_quads(words, stride, quads(c, 0, cols, code), sums)
        sums = dot_quads(words + 1, stride, quads(c, 1, cols, code), sums)
        sums = dot_quads(words + 2, stride, quads(c, 2, cols, code), sums)
        sums = dot_quads(words + 3, stride, quads(c, 3, cols, code), sums)
    return sums


@inline
def first_sums(notes: Pointer, rows: Const, cols: Const, held_as: Const) -> Tile:
    if held_as == FLOATS:
        return zeros(rows, cols, float32)
    if held_as == SHORTS:
        return zeros(rows, cols, int32)
    return load_rows(cast(notes, int32) + START, NOTES, rows, 1) + zeros(rows, cols, int32)


@inline
def scaled(sums: Tile, scales: Tile, x_scales: Tile, totals: Tile, held_as: Const) -> Tile:
    """`totals` plus a block's sums times their scales."""
    if held_as == FLOATS:
        return fma(sums, scales, totals)
    if held_as == BYTES:
        sums = whole_sums(sums)
    return fma(astype(sums, float32) * scales, x_scales, totals)


@inline
def prefetch_step(at: Pointer, stride: int, cols: Const, code: Const) -> None:
    for panel in range(cols // PANEL):
        if code == UNPACKED:  # the first level is full, and two tiles at least share the work
            prefetch_to_l2(at + panel * stride)
            prefetch_to_l2(at + (panel * stride + LINE))
        else:
            for line in range(0, step_bytes(code), LINE):
                prefetch(at + (panel * stride + line))


@inline
def add_offsets(x: Staged, row: int, piece: Piece, totals: Pointer, rows: Const, cols: Const) -> None:
    """Add each block's offsets, times its sum of x, to totals[:rows, :cols]."""
    start, stop, _, _, offsets = piece
    terms = zeros(rows, cols, float32)
    while start < stop:
        terms = fma(load(offsets, cols), load_rows(notes_at(x, row, start) + SUM, NOTES, rows, 1), terms)
        offsets = offsets + ROW_UNIT
        start += 1 << x.block_bits
    store_rows(totals, TOTALS, load_rows(totals, TOTALS, rows, cols) + terms)


@function
def multiply_tile(
    x: Staged,
    row: int,
    piece: Piece,
    ahead: Ahead,
    totals: Pointer,
    rows: Const,
    cols: Const,
    code: Const,
    held_as: Const,
) -> None:
    """Add the product of a piece with the activations from `row` on to totals[:rows, :cols]."""
    start, stop, c, scales, offsets = piece
    notes = notes_at(x, row, start)
    at = c.at
    coming = ahead.at
    col = start
    while col < stop:
        end = min(col + (1 << x.block_bits), stop)
        words = words_at(x, row, col, held_as)
        sums = first_sums(notes, rows, cols, held_as)
        while True:
            prefetch_step(coming, ahead.stride, cols, code)
            step = Codes(at, c.stride, col >> 4 & 1, c.table_low, c.table_high)
            sums = add_step(sums, words, step, rows, cols, code, held_as)
            words = words + (STEP >> held_as)
            at = at + step_bytes(code)
            coming = coming + ahead.step
            col += STEP
            if col == end:
                break
        x_scales = load_rows(notes + SCALE, NOTES, rows, 1)
        before = load_rows(totals, TOTALS, rows, cols)
        store_rows(totals, TOTALS, scaled(sums, load(scales, cols), x_scales, before, held_as))
        notes = notes + x.rows * NOTES
        scales = scales + ROW_UNIT
    if address_of(offsets):
        add_offsets(x, row, piece, totals, rows, cols)
