"""Where each layout keeps the element (row, col) of an (n, k) weight.

Every layout is a permutation of digits, so a position is `rows[row] + cols[col]`, counted in elements
(nibbles for int4, the low one first). A code of 5 or 6 bits has its low four bits in such a nibble, and a
second pair of tables gives the position of the rest, counted in bits. The kernels that permute and decode
weights know only these tables.
"""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.device import Device
from octavo.core.records import Longs

LAYOUTS = ("plain", "cpu", "cuda", "paddle-sm70", "paddle-sm80")  # and, within Octavo, "bytes": int8 (n, k)
PANEL = 16  # rows kept side by side by the "cpu" and "cuda" layouts, and by the scales of every layout
ROW_UNIT = 2 * PANEL  # n is padded to this, so that a product needs no tail along n
K_UNIT = {"cpu": 32, "cuda": 64}

Tables: TypeAlias = tuple[np.ndarray, ...]  # for the rows and the columns; then for their high bits, if any


class Addressing(NamedTuple):
    """A layout as kernels see it: a table for the rows and one for the columns."""

    rows: Longs
    cols: Longs
    biased: int  # whether a code is stored with its top bit flipped: as q + 2**(bits - 1)
    high_rows: Longs = None
    high_cols: Longs = None


def check_holds(op: str, layout: str, n: int, k: int, bits: int) -> None:
    """Raise unless `layout` can hold an (n, k) weight."""
    if layout.startswith("paddle") and bits not in (4, 8):
        raise ValueError(f"{op}: the {layout} layout holds 4 or 8 bits; got {bits}")
    n_unit, k_unit = {"paddle-sm70": (32 // bits, 1), "paddle-sm80": (16 // bits, 64)}.get(layout, (1, 1))
    if n % n_unit or k % k_unit:
        rule = f"n a multiple of {n_unit}" + (f" and k a multiple of {k_unit}" if k_unit > 1 else "")
        raise ValueError(f"{op}: the {layout} layout of int{bits} needs {rule}; got (n, k) = ({n}, {k})")


def storage_bytes(layout: str, n: int, k: int, bits: int) -> int:
    """The size of an (n, k) weight's elements in `layout`, padding included."""
    if layout in K_UNIT:
        return round_up(n, ROW_UNIT) * round_up(k, K_UNIT[layout]) * bits // 8
    if layout == "bytes":
        return n * k
    return n * plain_row_bytes(k, bits) if layout == "plain" else n * k * bits // 8


def plain_row_bytes(k: int, bits: int) -> int:
    if bits in (5, 6):
        return ceil_div(k, 2) + ceil_div(k * (bits - 4), 8)
    return ceil_div(k * bits, 8)


def _plain(r: np.ndarray, c: np.ndarray, bits: int) -> Tables:
    """Row by row. At 5 or 6 bits a row's nibbles come first, and its high bits start on the next byte."""
    row_bits = r * plain_row_bytes(len(c), bits) * 8
    if bits in (5, 6):
        return row_bits // 4, c, row_bits, ceil_div(len(c), 2) * 8 + c * (bits - 4)
    return row_bits // bits, c


def _bytes(r: np.ndarray, c: np.ndarray, bits: int) -> Tables:
    """A code in the low bits of each byte, row by row."""
    if bits == 8:
        return r * len(c), c
    return r * len(c) * 2, c * 2, r * len(c) * 8, c * 8 + 4


def _cpu(r: np.ndarray, c: np.ndarray, bits: int) -> Tables:
    """Panels of 16 rows. A step along k reads a vector with a 32-bit lane for each row, once widened.

    int8: (k/2, row, 2), the pairs that vpmaddwd takes. int4: (k/8, row, 2, 4), where shifting nibble j of
    every 16-bit word into place leaves the j-th such pair. Floats: (k, row).

    5 and 6 bits have int4's vectors, with a vector of high bits after the first two of each 32 or 16 columns.
    Each of its bytes serves the nibbles in the same byte of those vectors, in their order.
    """
    panel = r // PANEL * PANEL * round_up(len(c), K_UNIT["cpu"])
    if bits == 8:
        return panel + r % PANEL * 2, c // 2 * 2 * PANEL + c % 2
    if bits > 8:
        return panel + r % PANEL, c * PANEL
    rows = panel * bits // 4 + r % PANEL * 8
    nibble = c % 2 * 4 + c % 8 // 2
    if bits == 4:
        return rows, c // 8 * 8 * PANEL + nibble
    served = 4 // (bits - 4)  # vectors of nibbles for each vector of high bits
    run, octet = np.divmod(c // 8, served)
    first = run * (served + 1)
    cols = (first + octet + octet // 2) * 8 * PANEL + nibble
    high_cols = (first + 2) * 32 * PANEL + nibble // 2 * 8 + (2 * octet + nibble % 2) * (bits - 4)
    return rows, cols, rows * 4, high_cols


def _cuda(r: np.ndarray, c: np.ndarray, bits: int) -> Tables:
    """Tiles of 16 rows x 64 columns as (vector, lane, 16 bytes): a warp's load is one contiguous run.

    Lane 4g + t holds rows g and g + 8 and, of each 32 columns, the eight from 8t: the A fragments of two
    `mma`, whose B fragments are then 16 contiguous bytes of x. Its 32 elements run (half of k, row, 8).
    int4 puts the two codes of a pair 16 bits apart, so that one mask extracts both.

    5 and 6 bits have one vector of nibbles, and then a word or two of high bits for each lane. Byte i of any
    word serves column i of each four, so a shift and two masks make four whole codes.
    """
    high_bits = bits % 4
    per_vector = 128 // (bits - high_bits)
    tile = PANEL * K_UNIT["cuda"] * bits // (bits - high_bits)  # in elements, or nibbles

    def spread(element: np.ndarray) -> np.ndarray:
        return element // per_vector * 32 * per_vector + element % per_vector

    strips = r // PANEL * ceil_div(len(c), K_UNIT["cuda"]) * tile
    tiles = c // K_UNIT["cuda"] * tile
    row = r % PANEL // 8
    half = c % 64 // 32
    within = c % 8
    if bits < 8:
        within = c % 4 * 2 + c % 8 // 4 if high_bits else c % 2 * 4 + c % 8 // 2
    rows = strips + r % 8 * 4 * per_vector + spread(row * 8)
    cols = tiles + c % 32 // 8 * per_vector + spread(half * 16 + within)
    if not high_bits:
        return rows, cols
    lane_bits = 32 * high_bits
    word, bit = np.divmod((4 * half + c % 8 // 4) * high_bits, 8)
    high_rows = 4 * strips + r % 8 * 4 * lane_bits + 2 * row * high_bits
    high_cols = 4 * (tiles + 32 * per_vector) + c % 32 // 8 * lane_bits + 32 * word + c % 4 * 8 + bit
    return rows, cols, high_rows, high_cols


def _paddle_sm70(r: np.ndarray, c: np.ndarray, bits: int) -> Tables:
    """(k, n), with the even rows of each 32-bit word before the odd ones."""
    word = 32 // bits
    return r // word * word + r % 2 * (word // 2) + r % word // 2, c * len(r)


def _paddle_sm80(r: np.ndarray, c: np.ndarray, bits: int) -> Tables:
    """128-byte tiles, each with 64 columns of 2 or 4 rows, in the order of CUTLASS's fragments."""
    tile = 16 // bits
    if bits == 8:
        within = c % 64 // 16 * 16 + c % 8 * 2 + c % 16 // 8
    else:
        within = c % 64 // 32 * 32 + c % 8 // 2 * 8 + c % 2 * 4 + c % 32 // 8
    return r // tile * tile * len(c) + r % tile * 64, c // 64 * 64 * tile + within


_PLACES = {
    "plain": _plain,
    "bytes": _bytes,
    "cpu": _cpu,
    "cuda": _cuda,
    "paddle-sm70": _paddle_sm70,
    "paddle-sm80": _paddle_sm80,
}


@lru_cache(maxsize=64)
def addressing(device: Device, layout: str, n: int, k: int, bits: int) -> Addressing:
    """The tables of an (n, k) weight in `layout`, on `device`."""
    tables = _PLACES[layout](np.arange(n, dtype=np.int64), np.arange(k, dtype=np.int64), bits)
    rows, cols, *high = map(device.upload, tables)
    device.synchronize()  # later calls may come on other streams
    biased = bits in (5, 6) if layout == "cpu" else bits <= 8 and layout not in ("plain", "bytes")
    return Addressing(rows, cols, biased, *high)
