"""Putting activations in the form that the product reads. A task is a row.

"fast" rounds each block to int16 against its own maximum, so a value errs by at most that maximum / 65534.
"exact" keeps float32. Either way a row is a run of 32-bit words: a pair of int16, or one float32.
"""

import math
from typing import NamedTuple

from numba import float32, int16

from octavo.core.cpu.convert import fill, largest_magnitude, read_row
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.simd import PANEL, astype, load, store, zeros
from octavo.core.cpu.vmath import nearest_even
from octavo.core.records import Floats, Ints, Matrix

WINDOW = 4096  # a multiple of every block
SMALLEST_NORMAL = 2.0**-126
SMALLEST = 2.0**-149


class Staged(NamedTuple):
    """Activations as the product reads them."""

    words: Ints  # (rows, stride)
    scales: Floats  # (rows, blocks)
    stride: int
    blocks: int
    block_bits: int  # log2 of the columns that share a scale: a weight group, or 128 of a whole row
    k: int  # padded with zeros


class StageArgs(NamedTuple):
    x: Matrix
    k: int
    staged: Staged


@inline
def _round_block(values: Pointer, count: int, codes: Pointer) -> float:
    """Write the int16 codes of a block, and return its scale: NaN if any value is not finite."""
    largest = largest_magnitude(values, count)
    if not 0 < largest < math.inf:
        for i in range(0, count, PANEL):
            store(codes + i, zeros(1, PANEL, int16))
        return float32(0 if largest == 0 else math.nan)
    scale = largest * float32(1 / 32767)
    boost = float32(1)
    if scale < SMALLEST_NORMAL:  # round a coarse scale up, and keep its reciprocal finite
        scale = scale + float32(SMALLEST)
        boost = float32(2.0**64)
    inverse = float32(1) / (scale * boost)
    for i in range(0, count, PANEL):
        store(codes + i, astype(nearest_even(load(values + i, PANEL) * boost * inverse), int16))
    return scale


@Kernel
def stage_rows(a: StageArgs, first: int, last: int, scratch: Pointer, exact: Const) -> None:
    """Fill the rows first..last-1 of `staged` from those of x."""
    s = a.staged
    block = 1 << a.staged.block_bits
    for row in range(first, last):
        words = s.words + row * s.stride
        for start in range(0, s.k, WINDOW):
            count = min(WINDOW, s.k - start)
            values = cast(words, float32) + start if exact else cast(scratch, float32)
            fill(values + (count - PANEL), PANEL, float32(0))  # k is padded by less than two panels
            read_row(a.x, row, start, min(count, a.k - start), values)
            if not exact:
                scales = s.scales + (row * s.blocks + start // block)
                for i, at in enumerate(range(0, count, max(block, 1))):
                    scales[i] = _round_block(
                        values + at, min(block, count - at), cast(words, int16) + (start + at)
                    )
