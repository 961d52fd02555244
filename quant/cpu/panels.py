"""Rows of activations against a run of a weight's panels, a piece of two panels at a time.

A few rows are limited by memory, and stream the weights once, unpacking them in registers. Many rows are
limited by arithmetic: a piece stays in L1 while the rows, which stay in L2, pass it. For 8-bit activations it
is unpacked there first. For wider ones that is no faster, since their multiplies leave enough slots free.
Where the chip has AMX, that does the integer products of many rows.
"""

from numba import float32, int32, uint8

from octavo.core.arithmetic import ceil_div
from octavo.core.cpu import target
from octavo.core.cpu.amx import MATRIX_ROWS, SHAPES_BYTES, set_shapes
from octavo.core.cpu.convert import fill
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, local, prefetch
from octavo.core.cpu.simd import load_rows, store, store_rows, zeros
from octavo.core.cpu.target import HAS_AMX, TILE_COLS
from octavo.core.dtypes import BITS
from octavo.quant.args import Packed
from octavo.quant.cpu.amx import SLOTS_BYTES, multiply_piece, shape_registers, unpack_signed
from octavo.quant.cpu.codes import STEP, UNPACKED, VECTOR, Codes, quad_bias, quads, step_bytes
from octavo.quant.cpu.scales import group_scales, stored_offsets
from octavo.quant.cpu.staging import BYTES, FLOATS, SLAB, STREAMED_ROWS, Staged
from octavo.quant.cpu.stream import TWO_STREAMS, stream_rows
from octavo.quant.cpu.tile import AHEAD, LONG_TOTALS, TOTALS, Ahead, Operands, Panels, Piece, multiply_tile
from octavo.quant.layouts import PANEL, ROW_UNIT

# With six rows on AVX2 the product needs all 16 registers, and LLVM spills; five also measured faster.
TILE_ROWS = 5 if (target.TILE_ROWS, target.REGISTERS) == (6, 16) else target.TILE_ROWS
SHORT_ROWS = min(4, TILE_ROWS)  # a second tile height, so that fewer rows are wasted
WIDE_TILE_ROWS = TILE_ROWS if TILE_COLS == ROW_UNIT else 2  # the tallest tile that is two panels wide
PIECE_COLS = 640  # at most: two panels of bytes then take most of a 32 KiB L1
PANEL_BYTES = PIECE_COLS * PANEL  # of a piece, once unpacked
FACTORS = PIECE_COLS // STEP * ROW_UNIT  # the most scales in a piece

# The scratch of a piece: its scales, its offsets, and then its unpacked codes or the totals of one tile.
REST_AT = 8 * FACTORS
SLOTS_AT = REST_AT + 2 * PANEL_BYTES  # for the sums of AMX
ROOM_BYTES = SLOTS_AT + SLOTS_BYTES


def operands(x: Staged, weight: Packed, code: int) -> Operands:
    """The pieces are as even as they can be, since a short one costs almost as much as the rest."""
    longest = max(PIECE_COLS * 8 // max(BITS[code], 8) // SLAB, 1)
    slabs = max(ceil_div(x.k, SLAB), 1)
    return Operands(
        x,
        weight,
        weight.group.bit_length() - 1 if weight.group <= SLAB else 62,
        ceil_div(weight.scaling.panel_bytes, max(len(x.notes), 1)),
        ceil_div(slabs, ceil_div(slabs, longest)) * SLAB,
        quad_bias(code) if BITS[code] <= 8 else 0,
    )


@function
def _piece(
    o: Operands, of: Panels, panel: int, apart: int, onward: int, start: int, room: Pointer, size: int
) -> Piece:
    """Of two panels that are `apart`, with steps of `size` bytes. The next is `onward` panels further."""
    w = o.weight
    s = w.scaling
    stop = min(start + o.piece_cols, o.x.k)
    at = of.scaling + panel * s.panel_bytes
    stride = apart * s.panel_bytes
    scales = cast(room, float32)
    out = scales
    col = start
    while col < stop:
        coming = at + (onward * s.panel_bytes + (col >> o.x.block_bits) * o.scaling_step)
        prefetch(coming)
        prefetch(coming + stride)
        factors = group_scales(s, at, stride, col >> o.group_bits, col, ROW_UNIT)
        store(out, factors)
        if s.offsets_at:
            store(out + FACTORS, stored_offsets(s, factors, at, stride, col >> o.group_bits, col, ROW_UNIT))
        out = out + ROW_UNIT
        col += 1 << o.x.block_bits
    first = of.data + (panel * w.panel_bytes + start // STEP * size)
    codes = Codes(first, apart * w.panel_bytes, 0, w.table_low, w.table_high)
    return Piece(start, stop, codes, scales, scales + FACTORS if s.offsets_at else cast(0, float32))


@inline
def _unpacked(piece: Piece, room: Pointer, code: Const) -> Piece:
    start, stop, c, scales, offsets = piece
    unpacked = room + REST_AT
    for panel in range(2):
        for step in range((stop - start) // STEP):
            at = c.at + (panel * c.stride + step * step_bytes(code))
            codes = Codes(at, 0, step & 1, c.table_low, c.table_high)
            target = unpacked + (panel * PANEL_BYTES + step * 4 * VECTOR)
            for quad in range(4):
                store(cast(target + quad * VECTOR, int32), quads(codes, quad, PANEL, code))
    return Piece(start, stop, Codes(unpacked, PANEL_BYTES, 0, 0, 0), scales, offsets)


@inline
def _from_panel(piece: Piece, panel: int) -> Piece:
    start, stop, c, scales, offsets = piece
    codes = Codes(c.at + panel * c.stride, c.stride, 0, c.table_low, c.table_high)
    if address_of(offsets):
        offsets = offsets + panel * PANEL
    return Piece(start, stop, codes, scales + panel * PANEL, offsets)


@inline
def _stream(
    o: Operands, of: Panels, row: int, rows: int, totals: Pointer, room: Pointer, code: Const, held_as: Const
) -> None:
    """One tile of rows against two panels at a time, one from each half of the run: two long streams."""
    half = of.panels // 2
    tile = cast(room + REST_AT, float32)
    for p in range(half):
        store_rows(tile, TOTALS, zeros(WIDE_TILE_ROWS, ROW_UNIT, float32))
        for start in range(0, o.x.k, max(o.piece_cols, 1)):
            piece = _piece(o, of, p, half, 1, start, room, step_bytes(code))
            ahead = Ahead(piece.codes.at + AHEAD, piece.codes.stride, step_bytes(code))
            _tall_tile(o.x, row, rows <= SHORT_ROWS, piece, ahead, tile, code, held_as)
        for side in range(2):
            sums = load_rows(tile + side * PANEL, TOTALS, WIDE_TILE_ROWS, PANEL)
            store_rows(totals + (side * half + p) * PANEL, LONG_TOTALS, sums)


@inline
def _tall_tile(
    x: Staged, row: int, short: bool, piece: Piece, ahead: Ahead, totals: Pointer, code: Const, held_as: Const
) -> None:
    if short:
        multiply_tile(x, row, piece, ahead, totals, SHORT_ROWS, TILE_COLS, code, held_as)
    else:
        multiply_tile(x, row, piece, ahead, totals, TILE_ROWS, TILE_COLS, code, held_as)


@inline
def _following(o: Operands, of: Panels, panel: int, piece: Piece, code: Const) -> Pointer:
    """The codes of the next piece: the same columns of the next panels, or else the next of the first."""
    stride = o.weight.panel_bytes
    size = (piece.stop - piece.start) // STEP * step_bytes(code)
    return piece.codes.at + (2 * stride if panel + 2 < of.panels else size - panel * stride)


@inline
def _reuse(
    o: Operands, of: Panels, row: int, rows: int, totals: Pointer, room: Pointer, code: Const, held_as: Const
) -> None:
    """Every row tile against a piece that stays in L1; each fetches a share of the next."""
    stride = o.weight.panel_bytes
    tiles = ceil_div(rows, TILE_ROWS)
    for r in range(rows):
        fill(totals + r * TOTALS, of.panels * PANEL, float32(0))
    for start in range(0, o.x.k, max(o.piece_cols, 1)):
        for p in range(0, of.panels, 2):
            piece = _piece(o, of, p, 1, 2, start, room, step_bytes(code))
            size = (piece.stop - start) // STEP * step_bytes(code)
            following = _following(o, of, p, piece, code)
            if held_as == BYTES:
                piece = _unpacked(piece, room, code)
            for panel in range(0, 2, TILE_COLS // PANEL):
                part = _from_panel(piece, panel)
                r = 0
                for tile in range(tiles):
                    share = following + (panel * stride + tile * size // tiles)
                    ahead = Ahead(share, stride, ceil_div(step_bytes(code), tiles))
                    at = totals + (r * TOTALS + (p + panel) * PANEL)
                    short = rows - r <= (tiles - tile - 1) * TILE_ROWS + SHORT_ROWS
                    if held_as == BYTES:
                        _tall_tile(o.x, row + r, short, part, ahead, at, UNPACKED, held_as)
                    else:
                        _tall_tile(o.x, row + r, short, part, ahead, at, code, held_as)
                    r += SHORT_ROWS if short else TILE_ROWS


@inline
def _reuse_on_amx(
    o: Operands, of: Panels, row: int, rows: int, totals: Pointer, room: Pointer, code: Const, held_as: Const
) -> None:
    """As `_reuse`. Unpacking takes as long as multiplying a few rows, so each fetches a panel of the next."""
    shapes_before = local(uint8, SHAPES_BYTES)
    shape_registers(o.x, shapes_before)
    unpacked = Codes(room + REST_AT, PANEL_BYTES, 0, 0, 0)
    slots = cast(room + SLOTS_AT, int32)
    for r in range(ceil_div(rows, MATRIX_ROWS) * MATRIX_ROWS):
        fill(totals + r * TOTALS, of.panels * PANEL, float32(0))
    for start in range(0, o.x.k, max(o.piece_cols, 1)):
        for p in range(0, of.panels, 2):
            piece = _piece(o, of, p, 1, 2, start, room, step_bytes(code))
            following = _following(o, of, p, piece, code)
            piece = unpack_signed(o, piece, unpacked, following, code)
            ahead = Ahead(following + o.weight.panel_bytes, 0, step_bytes(code))
            multiply_piece(o.x, row, rows, piece, ahead, totals + p * PANEL, slots, held_as)
    set_shapes(shapes_before)


@inline
def _few_rows(
    o: Operands, of: Panels, row: int, rows: int, totals: Pointer, cols: Const, code: Const, held_as: Const
) -> None:
    if rows == 1:
        stream_rows(o, of, row, totals, 1, cols, code, held_as)
    else:
        stream_rows(o, of, row, totals, 2, cols, code, held_as)


@inline
def multiply_panels(
    o: Operands, of: Panels, row: int, rows: int, totals: Pointer, room: Pointer, code: Const, held_as: Const
) -> None:
    """totals[:rows] = the staged rows from `row` on, times the panels. `room` is ROOM_BYTES of scratch."""
    if rows <= STREAMED_ROWS:
        if TWO_STREAMS or held_as == FLOATS:  # one panel's chain of float additions would wait for itself
            _few_rows(o, of, row, rows, totals, ROW_UNIT, code, held_as)
        else:
            _few_rows(o, of, row, rows, totals, PANEL, code, held_as)
    elif rows <= WIDE_TILE_ROWS:
        _stream(o, of, row, rows, totals, room, code, held_as)
    elif HAS_AMX and held_as != FLOATS:
        _reuse_on_amx(o, of, row, rows, totals, room, code, held_as)
    else:
        _reuse(o, of, row, rows, totals, room, code, held_as)


@inline
def totals_stride(rows: int) -> int:
    """The floats from one row of totals to the next, which bound the columns of a run."""
    return LONG_TOTALS if rows <= WIDE_TILE_ROWS else TOTALS
