"""Where each layout keeps the element (row, col) of an (n, k) weight.

Every layout is a permutation of digits, so a position is `rows[row] + cols[col]`, counted in elements
(nibbles for int4, the low one first). The kernels that permute and decode weights know only these tables.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.device import Device
from octavo.core.records import Array, Longs

LAYOUTS = ("plain", "cpu", "cuda", "paddle-sm70", "paddle-sm80")
PANEL = 16  # rows kept side by side by the "cpu" and "cuda" layouts, and by the scales of every layout
ROW_UNIT = 2 * PANEL  # n is padded to this, so that a product needs no tail along n
K_UNIT = {"cpu": 32, "cuda": 64}


class Addressing(NamedTuple):
    """A layout as kernels see it: a table for the rows and one for the columns."""

    rows: Longs
    cols: Longs
    biased: int  # whether a code is stored with its top bit flipped: as q + 128, or q + 8


def check_holds(op: str, layout: str, n: int, k: int, bits: int) -> None:
    """Raise unless `layout` can hold an (n, k) weight."""
    n_unit, k_unit = {"paddle-sm70": (32 // bits, 1), "paddle-sm80": (16 // bits, 64)}.get(layout, (1, 1))
    if n % n_unit or k % k_unit:
        rule = f"n a multiple of {n_unit}" + (f" and k a multiple of {k_unit}" if k_unit > 1 else "")
        raise ValueError(f"{op}: the {layout} layout of int{bits} needs {rule}; got (n, k) = ({n}, {k})")


def storage_bytes(layout: str, n: int, k: int, bits: int) -> int:
    """The size of an (n, k) weight's elements in `layout`, padding included."""
    if layout in K_UNIT:
        return round_up(n, ROW_UNIT) * round_up(k, K_UNIT[layout]) * bits // 8
    return n * ceil_div(k * bits, 8) if layout == "plain" else n * k * bits // 8


def _cpu(r: np.ndarray, c: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Panels of 16 rows. A step along k reads a vector with a 32-bit lane for each row, once widened.

    int8: (k/2, row, 2), the pairs that vpmaddwd takes. int4: (k/8, row, 2, 4), where shifting nibble j of
    every 16-bit word into place leaves the j-th such pair. Floats: (k, row).
    """
    panel = r // PANEL * PANEL * round_up(len(c), K_UNIT["cpu"])
    if bits == 8:
        return panel + r % PANEL * 2, c // 2 * 2 * PANEL + c % 2
    if bits == 4:
        return panel + r % PANEL * 8, c // 8 * 8 * PANEL + c % 2 * 4 + c % 8 // 2
    return panel + r % PANEL, c * PANEL


def _cuda(r: np.ndarray, c: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Tiles of 16 rows x 64 columns as (vector, lane, 16 bytes): a warp's load is one contiguous run.

    Lane 4g + t holds rows g and g + 8 and, of each 32 columns, the eight from 8t: the A fragments of two
    `mma`, whose B fragments are then 16 contiguous bytes of x. Its 32 elements run (half of k, row, 8).
    int4 puts the two codes of a pair 16 bits apart, so that one mask extracts both.
    """
    per_vector = 128 // bits

    def spread(element: np.ndarray) -> np.ndarray:
        return element // per_vector * 32 * per_vector + element % per_vector

    strip = r // PANEL * PANEL * round_up(len(c), K_UNIT["cuda"])
    octet = c % 2 * 4 + c % 8 // 2 if bits == 4 else c % 8
    return (
        strip + r % 8 * 4 * per_vector + spread(r % PANEL // 8 * 8),
        c // 64 * 64 * PANEL + c % 32 // 8 * per_vector + spread(c % 64 // 32 * 16 + octet),
    )


def _paddle_sm70(r: np.ndarray, c: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """(k, n), with the even rows of each 32-bit word before the odd ones."""
    word = 32 // bits
    return r // word * word + r % 2 * (word // 2) + r % word // 2, c * len(r)


def _paddle_sm80(r: np.ndarray, c: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """128-byte tiles, each with 64 columns of 2 or 4 rows, in the order of CUTLASS's fragments."""
    tile = 16 // bits
    if bits == 8:
        within = c % 64 // 16 * 16 + c % 8 * 2 + c % 16 // 8
    else:
        within = c % 64 // 32 * 32 + c % 8 // 2 * 8 + c % 2 * 4 + c % 32 // 8
    return r // tile * tile * len(c) + r % tile * 64, c // 64 * 64 * tile + within


@lru_cache(maxsize=64)
def addressing(device: Device, layout: str, n: int, k: int, bits: int) -> Addressing:
    """The tables of an (n, k) weight in `layout`, on `device`."""
    r = np.arange(n, dtype=np.int64)
    c = np.arange(k, dtype=np.int64)
    if layout == "plain":
        rows = r * round_up(k, 2 if bits == 4 else 1)
        cols = c
    else:
        place = {"cpu": _cpu, "cuda": _cuda, "paddle-sm70": _paddle_sm70, "paddle-sm80": _paddle_sm80}[layout]
        rows, cols = place(r, c, bits)
    tables = Addressing(
        device.upload(rows), device.upload(cols), bits <= 8 and layout not in ("plain", "cpu")
    )
    device.synchronize()  # later calls may come on other streams
    return tables


def pack_scales(device: Device, scales: Array) -> Array:
    """(n, groups) to float32 (panel, group, row): the scales of one step of a product are one vector."""
    n, groups = scales.shape
    packed = device.lasting((round_up(n, ROW_UNIT) // PANEL, groups, PANEL), np.float32)
    by_row = packed.transpose(0, 2, 1)
    whole = n // PANEL
    by_row[:whole] = scales[: whole * PANEL].reshape(whole, PANEL, groups)
    if n % PANEL:
        by_row[whole, : n % PANEL] = scales[whole * PANEL :]
    return packed


def unpack_scales(packed: Array, n: int) -> Array:
    """The inverse of `pack_scales`, as a new (n, groups) array."""
    panels, groups, _ = packed.shape
    return packed.transpose(0, 2, 1).copy().reshape(panels * PANEL, groups)[:n]
