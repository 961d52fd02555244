"""The product for one or two rows, which is limited by memory.

It reads the panels in turn, as one long stream, or as one through each half of them: a new stream takes about
a microsecond to reach full speed. Any pause slows a stream too, so scales are widened as they are needed, and
fetched a line at a time. The sums are in the order that tile.py describes.
"""

from numba import float32

from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, local, prefetch, prefetch_to_l2
from octavo.core.cpu.simd import PANEL, fma, load_rows, store_rows, zeros
from octavo.core.cpu.target import AVX512, HAS_VNNI, STOPS_AT_PAGES
from octavo.core.dtypes import F16, I8, U8
from octavo.quant.args import Scaling
from octavo.quant.cpu.codes import STEP, Codes, step_bytes
from octavo.quant.cpu.scales import group_scales, stored_offsets
from octavo.quant.cpu.staging import BYTES, FLOATS, NOTES, SCALE, SLAB, STREAMED_ROWS, SUM, notes_at, words_at
from octavo.quant.cpu.tile import (
    AHEAD,
    LINE,
    LONG_TOTALS,
    Operands,
    Panels,
    add_step,
    first_sums,
    prefetch_step,
    scaled,
)

# Sapphire Rapids reads two streams about a tenth faster than one, and Zen 4 no faster.
TWO_STREAMS = STOPS_AT_PAGES and AVX512 and HAS_VNNI
CODES_AHEAD = 2048 if TWO_STREAMS else 4096 if AVX512 or STOPS_AT_PAGES else AHEAD  # bytes to prefetch
# Zen 4 follows whole bytes fastest by itself, but narrower codes leave it too little time.
FOLLOWS_BYTES = AVX512 and not STOPS_AT_PAGES
PAGE = 4096
PAGES_AHEAD = 3  # from 2 to 8 are as fast
TILE_SIZE = STREAMED_ROWS * 2 * PANEL


@function
def stream_rows(
    o: Operands, of: Panels, row: int, totals: Pointer, rows: Const, cols: Const, code: Const, held_as: Const
) -> None:
    """totals[:rows] = the staged rows from `row` on, times the panels, `cols` outputs at a time.

    Asking what the format is takes as many instructions as multiplying a short group. So for one row, each
    of the commonest formats has a copy of the loop, in which the answers are constants. With AVX2's 16
    registers, such copies would spill.
    """
    s = o.weight.scaling
    block = 1 << o.x.block_bits
    if AVX512 and held_as == BYTES and rows == 1 and o.x.k % block == 0:
        if s.scale_dtype == F16 and not s.offsets_at:
            if block == 64:  # Octavo's own
                return _stream(o, _symmetric(s, F16), 64, True, of, row, totals, rows, cols, code, held_as)
            if block == 32:  # Q4_0, Q5_0, Q8_0 and IQ4_NL
                return _stream(o, _symmetric(s, F16), 32, True, of, row, totals, rows, cols, code, held_as)
        elif s.scale_dtype == I8:
            if block == 32 and s.offsets_at and s.block_offsets_at:  # Q4_K and Q5_K
                return _stream(o, _two_levels(s), 32, True, of, row, totals, rows, cols, code, held_as)
            if block == 16 and not s.offsets_at:  # Q3_K and Q6_K
                return _stream(o, _symmetric(s, I8), 16, True, of, row, totals, rows, cols, code, held_as)
    return _stream(o, s, block, False, of, row, totals, rows, cols, code, held_as)


@inline
def _symmetric(s: Scaling, dtype: int) -> Scaling:
    """`s` again, spelled so that the compiler knows its type and that it has no offsets."""
    return Scaling(s.data, s.panel_bytes, dtype, dtype, 0, s.block_scales_at, 0, 0, 0)


@inline
def _two_levels(s: Scaling) -> Scaling:
    """Likewise, for scales and offsets that are bytes times a float16."""
    return Scaling(
        s.data, s.panel_bytes, I8, U8, s.offsets_at, s.block_scales_at, s.block_offsets_at, 0, s.code_shift
    )


@inline
def _prefetch_block(o: Operands, at: Pointer, coming_scaling: Pointer, all_whole: bool) -> None:
    """What a stream fetches once for each block: the next panel's scales, and the start of a coming page."""
    prefetch(coming_scaling)
    if not all_whole and o.scaling_step > LINE:
        prefetch(coming_scaling + LINE)
    if STOPS_AT_PAGES:
        prefetch_to_l2(at + (PAGES_AHEAD * PAGE - (address_of(at) & PAGE - 1)))


@inline
def _stream(
    o: Operands,
    s: Scaling,
    block: int,
    all_whole: bool,
    of: Panels,
    row: int,
    totals: Pointer,
    rows: Const,
    cols: Const,
    code: Const,
    held_as: Const,
) -> None:
    """`block` is the columns of a block of x. The last may be shorter, unless they are `all_whole`."""
    x = o.x
    w = o.weight
    streams = cols // PANEL
    apart = of.panels // streams
    stride = apart * w.panel_bytes
    scaling_stride = apart * s.panel_bytes
    row_totals = local(float32, TILE_SIZE)
    for index in range(apart):
        at = of.data + index * w.panel_bytes
        scaling = of.scaling + index * s.panel_bytes
        total = zeros(rows, cols, float32)
        words = words_at(x, row, 0, held_as)
        notes = notes_at(x, row, 0)
        coming_scaling = scaling + s.panel_bytes
        col = 0
        while col < x.k:
            stop = min(col + o.piece_cols, x.k)
            terms = zeros(rows, cols, float32)
            while col < stop:
                for side in range(streams):
                    _prefetch_block(o, at + side * stride, coming_scaling + side * scaling_stride, all_whole)
                group = col >> o.group_bits
                scales = group_scales(s, scaling, scaling_stride, group, col, cols)
                if s.offsets_at:
                    offsets = stored_offsets(s, scales, scaling, scaling_stride, group, col, cols)
                    terms = fma(offsets, load_rows(notes + SUM, NOTES, rows, 1), terms)
                count = block if all_whole else min(block, stop - col)
                sums = first_sums(notes, rows, cols, held_as)
                step = 0
                while True:
                    if not FOLLOWS_BYTES or step_bytes(code) < PANEL * STEP:
                        prefetch_step(at + CODES_AHEAD, stride, cols, code)
                    odd = (step if block > STEP else col >> 4) & 1
                    codes = Codes(at, stride, odd, w.table_low, w.table_high)
                    # Each step starts from zero, so that its multiplies need not wait for the last step's.
                    if HAS_VNNI and held_as != FLOATS:
                        sums = sums + add_step(sums - sums, words, codes, rows, cols, code, held_as)
                    else:
                        sums = add_step(sums, words, codes, rows, cols, code, held_as)
                    words = words + (STEP >> held_as)
                    at = at + step_bytes(code)
                    step += 1
                    if step * STEP == count:
                        break
                total = scaled(sums, scales, load_rows(notes + SCALE, NOTES, rows, 1), total, held_as)
                col += count
                notes = notes + x.rows * NOTES
                coming_scaling = coming_scaling + o.scaling_step
                if col & SLAB - 1 == 0:
                    words = words + (x.rows - 1) * (SLAB >> held_as)
            if s.offsets_at:
                total = total + terms
        store_rows(row_totals, cols, total)
        for side in range(streams):
            sums_of_side = load_rows(row_totals + side * PANEL, cols, rows, PANEL)
            store_rows(totals + (side * apart + index) * PANEL, LONG_TOTALS, sums_of_side)
