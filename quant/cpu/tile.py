"""The register tile of the product: a few rows of activations against a few panels of weights.

One summation order serves every tile shape, which is why a row's bits do not depend on its batch. Within a
block, "fast" sums int16 products exactly in int32 (128 * 32767 * 128 < 2**31) and "exact" runs one float32
FMA chain along k. Blocks are then scaled and added to a float32 total, in ascending order.

Weights are always unpacked in registers. On Zen 3, widening a panel into L1 first, once for many rows, was
no faster: the unpacking fits in the slots that the multiplies leave free.
"""

from typing import NamedTuple

from numba import float32, int8, int16, int32

from octavo.core.cpu.convert import load_floats
from octavo.core.cpu.dot import dot_pairs
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, prefetch
from octavo.core.cpu.simd import (
    PANEL,
    Tile,
    astype,
    fma,
    load_panels,
    load_rows,
    store_rows,
    view,
    zeros,
)
from octavo.core.dtypes import F32, I4, I8
from octavo.quant.args import Packed
from octavo.quant.cpu.staging import Staged

STEP = 8  # columns of k in one turn of the inner loop: what a vector of int4 words holds
TOTALS = 288  # floats from one row of totals to the next


@inline
def step_bytes(code: Const) -> int:
    """The size of STEP columns of a panel."""
    return PANEL * (4 if code == I4 else 8 if code == I8 else 32 if code == F32 else 16)


@inline
def _pairs(at: Pointer, stride: int, pair: int, cols: Const, code: Const) -> Tile:
    """Codes 2 * pair and 2 * pair + 1 of a step, as two int16 in each output's lane."""
    if code == I8:
        codes = view(load_panels(cast(at, int16) + pair * PANEL, stride >> 1, cols), int8)
        return view(astype(codes, int16), int32)
    words = view(load_panels(cast(at, int32), stride >> 2, cols), int16)
    return view(words << 12 - 4 * pair >> 12, int32)


@inline
def _floats(at: Pointer, stride: int, col: int, cols: Const, code: Const) -> Tile:
    """Column `col` of a step, as float32."""
    if code == I8:
        words = astype(load_panels(cast(at, int16) + (col >> 1) * PANEL, stride >> 1, cols), int32)
        return astype(words << 24 - 8 * (col & 1) >> 24, float32)
    if code == I4:
        words = load_panels(cast(at, int32), stride >> 2, cols)
        return astype(words << 28 - 16 * (col & 1) - 4 * (col >> 1) >> 28, float32)
    return load_floats(at + col * (step_bytes(code) // STEP), stride, cols, code)


class Piece(NamedTuple):
    """Columns start..stop-1 of the activations from `row` on, and of the weights from `panel` on."""

    row: int
    panel: int
    apart: int  # panels from one of a tile's to the next
    onward: int  # and from this tile to the next
    start: int
    stop: int
    ahead: int  # bytes past its first weight from which to prefetch meanwhile
    ahead_step: int  # and how far to move on in each step


@function
def multiply_tile(
    x: Staged, w: Packed, piece: Piece, totals: Pointer, rows: Const, cols: Const, code: Const, exact: Const
) -> None:
    """Add the product of a piece to totals[:rows, :cols], which a piece that starts at 0 clears first."""
    row, panel, apart, onward, start, stop, ahead, ahead_step = piece
    panel_scales = w.groups * PANEL
    stride = apart * w.panel_bytes
    scales_stride = apart * panel_scales
    at = w.data + (panel * w.panel_bytes + start // STEP * step_bytes(code))
    coming = at + ahead
    panel_end = address_of(w.data) + (panel + 1) * w.panel_bytes
    scales = w.scales + (panel * panel_scales + (start >> x.block_bits) * PANEL * (w.groups > 1))
    words = x.words + (row * x.stride + (start if exact else start >> 1))
    x_scales = x.scales + (row * x.blocks + (start >> x.block_bits))
    if start == 0:
        store_rows(totals, TOTALS, zeros(rows, cols, float32))
    while start < stop:
        end = min(start + (1 << x.block_bits), stop)
        if exact:  # noqa: SIM108 (the branches differ in type)
            sums = zeros(rows, cols, float32)
        else:
            sums = zeros(rows, cols, int32)
        for _ in range((end - start) >> 3):
            for p in range(cols // PANEL):
                for line in range(0, step_bytes(code), 64):
                    prefetch(coming + (p * stride + line))
            if exact:
                for col in range(0, STEP, 2):
                    left = cast(words, float32) + col
                    sums = fma(load_rows(left, x.stride, rows, 1), _floats(at, stride, col, cols, code), sums)
                    sums = fma(
                        load_rows(left + 1, x.stride, rows, 1), _floats(at, stride, col | 1, cols, code), sums
                    )
                words = words + STEP
            else:  # written out: LLVM overrates the cost of this body, and would not unroll it
                sums = dot_pairs(words, x.stride, _pairs(at, stride, 0, cols, code), sums)
                sums = dot_pairs(words + 1, x.stride, _pairs(at, stride, 1, cols, code), sums)
                sums = dot_pairs(words + 2, x.stride, _pairs(at, stride, 2, cols, code), sums)
                sums = dot_pairs(words + 3, x.stride, _pairs(at, stride, 3, cols, code), sums)
                words = words + STEP // 2
            at = at + step_bytes(code)
            coming = coming + ahead_step
            if cols > PANEL and address_of(coming) == panel_end:
                coming = coming + (onward - 1) * w.panel_bytes
        for p in range(cols // PANEL):
            prefetch(scales + (p * scales_stride + onward * panel_scales))
        w_scales = load_panels(scales, scales_stride, cols)
        before = load_rows(totals, TOTALS, rows, cols)
        if exact:
            after = fma(sums, w_scales, before)
        else:
            after = fma(astype(sums, float32) * w_scales, load_rows(x_scales, x.blocks, rows, 1), before)
        store_rows(totals, TOTALS, after)
        start = end
        scales = scales + PANEL * (w.groups > 1)
        x_scales = x_scales + 1
