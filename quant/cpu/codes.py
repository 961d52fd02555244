"""The decoders: a step of a few panels' packed codes, in registers, as each kind of product multiplies them.

A step is 16 columns. Every result is one row of 32-bit lanes, a lane for each row of the weight. Quads,
pairs and floats are all made from one decoder for each kind of code, in `_biased_bytes`.
"""

from typing import NamedTuple

from numba import float32, int8, int16, int32, int64

from octavo.core.cpu.convert import load_floats
from octavo.core.cpu.jit import Const, inline
from octavo.core.cpu.lanes import look_up_bytes, zip_halves
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.simd import PANEL, Tile, arange, astype, full, load_panels, view, where
from octavo.core.cpu.target import HAS_SDOT
from octavo.core.dtypes import BF16, BITS, F32, I4, I5, I6, I8, T4

STEP = 16
VECTOR = 4 * PANEL  # the bytes of a word for each row of a panel
PANEL_SHORTS = 2 * PANEL  # the int16 in such a vector
EVERY_BYTE = 0x01010101
UNPACKED = 64  # a code that no weight has: the results of `quads`, a vector after a vector


class Codes(NamedTuple):
    """Where a step's codes are."""

    at: Pointer  # in the first panel: `step_bytes` times the step's number
    stride: int  # bytes from one panel to the next
    odd: int  # whether the step's number is
    table_low: int
    table_high: int


def quad_bias(code: int) -> int:
    """What `quads` adds to each value, since x86 multiplies signed bytes only by unsigned ones."""
    if code in (I8, T4):
        return 0 if HAS_SDOT else 128
    return 1 << (BITS[code] - 1)


@inline
def step_bytes(code: Const) -> int:
    """The size of a step of a panel."""
    if code <= BF16:
        bits = 32 if code == F32 else 16
    else:
        bits = 8 if code == I8 or code == UNPACKED else 5 if code == I5 else 6 if code == I6 else 4  # noqa: SIM109
    return bits * (PANEL * STEP // 8)


@inline
def _words(c: Codes, offset: int, cols: Const) -> Tile:
    return load_panels(cast(c.at + offset, int32), c.stride >> 2, cols)


@inline
def _nibbles(words: Tile, quad: int) -> Tile:
    return words >> 4 * (quad & 1) & 0x0F * EVERY_BYTE


@inline
def _signed_bytes(c: Codes, quad: int, cols: Const) -> Tile:
    """Four 8-bit codes, which lie in pairs."""
    return view(zip_halves(view(_words(c, quad * VECTOR, cols), int16), PANEL_SHORTS), int32)


@inline
def _biased_bytes(c: Codes, quad: int, cols: Const, code: Const) -> Tile:
    """Four values of a step as unsigned bytes, each plus half the range of its type.

    At 8 bits, quad q is the columns from 4q on. Otherwise the quads of each 8 columns are (0, 4, 1, 5) and
    (2, 6, 3, 7), which is how the nibbles lie, and staging puts x in the same order.
    """
    if code == I8:
        return view(view(_signed_bytes(c, quad, cols), int8) ^ -128, int32)
    if code == I5:  # a vector of high bits lies between the two steps that it serves
        low = _words(c, c.odd * (VECTOR // 2) + (quad >> 1) * VECTOR, cols)
        high = _words(c, 2 * VECTOR - c.odd * step_bytes(code), cols) >> 4 * c.odd
        return _nibbles(low, quad) | high << 4 - quad & 0x10 * EVERY_BYTE
    words = _words(c, (quad >> 1) * VECTOR, cols)
    if code == I6:
        high = _words(c, 2 * VECTOR, cols) >> 2 * quad
        return _nibbles(words, quad) | high << 4 & 0x30 * EVERY_BYTE
    nibbles = _nibbles(words, quad) ^ 8 * EVERY_BYTE
    if code == T4:
        table = view(where(arange(2) == 0, full(2, c.table_low, int64), c.table_high), int8)
        return view(look_up_bytes(table ^ -128, view(nibbles, int8)), int32)
    return nibbles


@inline
def quads(c: Codes, quad: int, cols: Const, code: Const) -> Tile:
    """Four values of a step, each plus `quad_bias`, as `dot_quads` takes them."""
    if code == UNPACKED:
        return _words(c, quad * VECTOR, cols)
    if HAS_SDOT and code == I8:
        return _signed_bytes(c, quad, cols)
    biased = _biased_bytes(c, quad, cols, code)
    if HAS_SDOT and code == T4:
        return view(view(biased, int8) ^ -128, int32)
    return biased


@inline
def pairs(c: Codes, pair: int, cols: Const, code: Const) -> Tile:
    """Columns 2 * pair and 2 * pair + 1 of a step, as two int16."""
    if code == I8:
        codes = view(load_panels(cast(c.at, int16) + pair * PANEL, c.stride >> 1, cols), int8)
        return view(astype(codes, int16), int32)
    if code == I4:
        words = view(_words(c, (pair >> 2) * VECTOR, cols), int16)
        return view(words << 12 - 4 * (pair & 3) >> 12, int32)
    words = view(_biased_bytes(c, (pair >> 2) * 2 + (pair & 1), cols, code), int16)
    return view((words >> 4 * (pair & 2) & 0xFF) - (128 if code == T4 else 16 if code == I5 else 32), int32)


@inline
def floats(c: Codes, col: int, cols: Const, code: Const) -> Tile:
    """Column `col` of a step, as float32."""
    if code <= BF16:
        return load_floats(c.at + col * (step_bytes(code) // STEP), c.stride, cols, code)
    return astype(pairs(c, col >> 1, cols, code) << 16 - 16 * (col & 1) >> 16, float32)
