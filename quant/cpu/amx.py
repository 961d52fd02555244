"""Many rows against a piece of weights, on Intel's matrix unit.

The unit sums one block for 16 rows and one panel. Vectors then scale those sums in the order that tile.py
describes, so the bits are those of any other tile. The unit multiplies only bytes, so 16-bit activations are
two products, of their high bytes and of their low ones.

Sums reach the vectors through memory, long after they were asked for. So the unit works LEAD blocks ahead, on
into the next panel and the next rows. Half of the scaling comes between its loads and its multiplies: that
is a tenth faster than the next best order. Totals in memory and two sets of registers are slower, and
prefetching x gains nothing.
"""

from typing import NamedTuple

from numba import int8, int16, uint8

from octavo.core.arithmetic import ceil_div
from octavo.core.cpu import amx
from octavo.core.cpu.amx import MATRIX_ROW_BYTES, MATRIX_ROWS, SHAPES_BYTES
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, local, prefetch_to_l2
from octavo.core.cpu.simd import PANEL, Tile, load, load_rows, store, store_rows, view, zeros
from octavo.quant.cpu.codes import STEP, VECTOR, Codes, quads, step_bytes
from octavo.quant.cpu.staging import NOTES, SCALE, SHORTS, SLAB, Staged, notes_at, planes_at
from octavo.quant.cpu.tile import LINE, TOTALS, Ahead, Operands, Piece, add_offsets, scaled
from octavo.quant.layouts import ROW_UNIT

# The unit's registers. A block of 128 columns takes two multiplies, and those named MORE serve its second.
SUMS, LOW_SUMS, X, LOW_X, MORE_X, MORE_LOW_X, CODES, MORE_CODES = range(8)

HALF = MATRIX_ROWS // 2
LEAD = 3
SLOT = 2 * MATRIX_ROWS * PANEL  # the int32 sums of a block, and then those of its low bytes
SLOTS = 4  # blocks take them in turn
SLOTS_BYTES = 4 * SLOTS * SLOT


class Place(NamedTuple):
    """A block of the work."""

    row: int
    panel: int
    col: int
    values: Pointer  # of x
    codes: Pointer


@inline
def shape_registers(x: Staged, before: Pointer) -> None:
    """Fit the registers to x's blocks. Other libraries expect their shapes to last: those go to `before`."""
    amx.save_shapes(before)
    depth = min(1 << x.block_bits, MATRIX_ROW_BYTES)
    shapes = local(uint8, SHAPES_BYTES)
    store(shapes, zeros(1, SHAPES_BYTES, uint8))
    shapes[0] = 1
    widths = cast(shapes + amx.WIDTHS_AT, int16)
    for register in range(8):
        widths[register] = depth if X <= register < CODES else MATRIX_ROW_BYTES
        shapes[amx.HEIGHTS_AT + register] = depth // 4 if register >= CODES else MATRIX_ROWS
    amx.set_shapes(shapes)


@inline
def unpack_signed(o: Operands, piece: Piece, unpacked: Codes, coming: Pointer, code: Const) -> Piece:
    """The piece with its codes as signed bytes in `unpacked`. Meanwhile, fetch one panel from `coming` on.

    The unit multiplies whole blocks, so a short one is filled up with zeros.
    """
    start, stop, c, scales, offsets = piece
    for panel in range(2):
        source = c.at + panel * c.stride
        target = cast(unpacked.at + panel * unpacked.stride, int8)
        for step in range((stop - start) // STEP):
            for line in range(0, step_bytes(code) // 2, LINE):
                prefetch_to_l2(coming + line)
            codes = Codes(source, 0, step & 1, c.table_low, c.table_high)
            for quad in range(4):
                store(target + quad * VECTOR, view(quads(codes, quad, PANEL, code), int8) - o.bias)
            coming = coming + step_bytes(code) // 2
            source = source + step_bytes(code)
            target = target + 4 * VECTOR
        missing_cols = -stop & (1 << o.x.block_bits) - 1
        for quad in range(missing_cols // 4):
            store(target + quad * VECTOR, zeros(1, VECTOR, int8))
    return Piece(start, stop, unpacked, scales, offsets)


@inline
def _load(x: Staged, at: Place, held_as: Const) -> None:
    stride = 4 * SLAB >> held_as
    amx.load_matrix(X, at.values, stride)
    amx.load_matrix(CODES, at.codes, VECTOR)
    if held_as == SHORTS:
        amx.load_matrix(LOW_X, at.values + SLAB, stride)
    if 1 << x.block_bits > MATRIX_ROW_BYTES:
        amx.load_matrix(MORE_X, at.values + MATRIX_ROW_BYTES, stride)
        amx.load_matrix(MORE_CODES, at.codes + MATRIX_ROW_BYTES * PANEL, VECTOR)
        if held_as == SHORTS:
            amx.load_matrix(MORE_LOW_X, at.values + (SLAB + MATRIX_ROW_BYTES), stride)


@inline
def _multiply(x: Staged, last_sums: Pointer, held_as: Const) -> None:
    """Store the sums of the last block, and start on those of the block that is loaded."""
    amx.store_matrix(SUMS, last_sums, VECTOR)
    if held_as == SHORTS:
        amx.store_matrix(LOW_SUMS, last_sums + SLOT // 2, VECTOR)
    amx.clear_matrix(SUMS)
    amx.add_signed_product(SUMS, X, CODES)
    if held_as == SHORTS:
        amx.clear_matrix(LOW_SUMS)
        amx.add_unsigned_product(LOW_SUMS, LOW_X, CODES)
    if 1 << x.block_bits > MATRIX_ROW_BYTES:
        amx.add_signed_product(SUMS, MORE_X, MORE_CODES)
        if held_as == SHORTS:
            amx.add_unsigned_product(LOW_SUMS, MORE_LOW_X, MORE_CODES)


@inline
def _first_block(x: Staged, piece: Piece, row: int, panel: int, held_as: Const) -> Place:
    codes = piece.codes.at + panel * piece.codes.stride
    return Place(row, panel, piece.start, planes_at(x, row, piece.start, held_as), codes)


@inline
def _after(x: Staged, piece: Piece, at: Place, last_row: int, held_as: Const) -> Place:
    """Past the end of the work, the unit does the last rows again, and nothing reads those sums."""
    block = 1 << x.block_bits
    col = at.col + block
    if col >= piece.stop:
        return _first_block(x, piece, min(at.row + at.panel * MATRIX_ROWS, last_row), 1 - at.panel, held_as)
    step = block if col & SLAB - 1 else x.rows * (4 * SLAB >> held_as) - SLAB + block
    return Place(at.row, at.panel, col, at.values + step, at.codes + block * PANEL)


@inline
def _add_half(totals: Tile, slot: Pointer, scales: Tile, notes: Pointer, held_as: Const) -> Tile:
    sums = load_rows(slot, PANEL, HALF, PANEL)
    if held_as == SHORTS:
        sums = (sums << 8) + load_rows(slot + SLOT // 2, PANEL, HALF, PANEL)
    return scaled(sums, scales, load_rows(notes + SCALE, NOTES, HALF, 1), totals, held_as)


@inline
def _prefetch_bytes(at: Pointer, size: int) -> None:
    """Most shares are one line, and skip the many tests with which LLVM starts an unrolled loop."""
    prefetch_to_l2(at)
    if size > LINE:
        for line in range(LINE, size, LINE):
            prefetch_to_l2(at + line)


@function
def multiply_piece(
    x: Staged,
    row: int,
    rows: int,
    piece: Piece,
    ahead: Ahead,
    totals: Pointer,
    slots: Pointer,
    held_as: Const,
) -> None:
    """Add the product of two panels with the activations from `row` on to totals[:rows, :ROW_UNIT].

    The piece is from `unpack_signed`. One panel of `ahead` is fetched, a share with each block.
    """
    block = 1 << x.block_bits
    tiles = ceil_div(rows, MATRIX_ROWS)
    last_row = row + (tiles - 1) * MATRIX_ROWS
    share = ceil_div(ahead.step * (block // STEP), 2 * tiles)
    blocks = ceil_div(piece.stop - piece.start, block)
    leading = _first_block(x, piece, row, 0, held_as)
    for turn in range(LEAD):
        _load(x, leading, held_as)
        _multiply(x, slots + (turn - 1 & SLOTS - 1) * SLOT, held_as)
        leading = _after(x, piece, leading, last_row, held_as)
    turn = 0
    coming = ahead.at
    for tile in range(tiles):
        first = row + tile * MATRIX_ROWS
        for panel in range(2):
            out = totals + (tile * MATRIX_ROWS * TOTALS + panel * PANEL)
            upper = load_rows(out, TOTALS, HALF, PANEL)
            lower = load_rows(out + HALF * TOTALS, TOTALS, HALF, PANEL)
            notes = notes_at(x, first, piece.start)
            for index in range(blocks):
                slot = slots + (turn & SLOTS - 1) * SLOT
                scales = load(piece.scales + (index * ROW_UNIT + panel * PANEL), PANEL)
                _load(x, leading, held_as)
                upper = _add_half(upper, slot, scales, notes, held_as)
                _multiply(x, slots + (turn + LEAD - 1 & SLOTS - 1) * SLOT, held_as)
                lower = _add_half(lower, slot + HALF * PANEL, scales, notes + HALF * NOTES, held_as)
                _prefetch_bytes(coming, share)
                coming = coming + share
                notes = notes + x.rows * NOTES
                leading = _after(x, piece, leading, last_row, held_as)
                turn += 1
            store_rows(out, TOTALS, upper)
            store_rows(out + HALF * TOTALS, TOTALS, lower)
        if address_of(piece.offsets):
            for r in range(tile * MATRIX_ROWS, (tile + 1) * MATRIX_ROWS, HALF):
                add_offsets(x, row + r, piece, totals + r * TOTALS, HALF, ROW_UNIT)
