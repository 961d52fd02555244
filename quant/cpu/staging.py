"""Putting activations in the form that the product reads. A task is a row.

A row is gathered into the weight's order of columns and rotated, if the weight needs either. It then becomes
a run of 32-bit words, each one float32, two int16 or four int8. Integers are rounded block by block against
the block's own maximum, so a value errs by at most that maximum over 65534, or over 254.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import float32, int8, int16, int32

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cpu.amx import MATRIX_ROWS
from octavo.core.cpu.convert import fill, largest_magnitude, read_row
from octavo.core.cpu.dot import SPLIT_SUMS
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.lanes import zip_halves
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, Tile, arange, astype, load, reduce_sum, store, where, zeros
from octavo.core.cpu.target import HAS_AMX, TILE_ROWS
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.cpu.vmath import nearest_even
from octavo.core.device import Workspace
from octavo.core.dtypes import BITS, I8, T4
from octavo.core.records import Array, Floats, Ints, Longs, Matrix, matrix
from octavo.quant.args import MAX_REORDERED, Packed
from octavo.quant.cpu.codes import STEP, quad_bias
from octavo.quant.cpu.rotate import rotate_runs

FLOATS, SHORTS, BYTES = range(3)  # what a row is held as. A word has 1 << that many columns

# What is noted about each block: its scale; the sum of its values, for a weight with offsets; and for BYTES,
# the int32 from which sums start, so that the bias of the weight's bytes cancels.
SCALE, SUM, START = range(3)
NOTES = 3

# Rows are kept in slabs of this many columns, which no block exceeds. So the rows of a tile lie a constant
# distance apart, and the product needs one address for them all.
SLAB_BITS = 7
SLAB = 1 << SLAB_BITS
STREAMED_ROWS = 2  # at most, for stream.py, which reads no row past the last
SPARE_ROWS = MATRIX_ROWS if HAS_AMX else 8  # the height of the tallest tile
WINDOW = 4096  # a multiple of every block
SMALLEST_NORMAL = 2.0**-126
SMALLEST = 2.0**-149
assert 4 * (WINDOW + MAX_REORDERED + 2 * PANEL) <= SCRATCH_BYTES


class Staged(NamedTuple):
    """Activations as the product reads them."""

    words: Ints  # (slabs, rows, the words of a slab)
    notes: Floats  # (blocks, rows, NOTES)
    rows: int  # with some to spare: a tile may read, and waste, rows past the last
    block_bits: int  # log2 of the columns that share a scale
    k: int  # padded with zeros
    held_as: int
    planes: Ints  # only for AMX and SHORTS: `words` again, with a slab's high bytes and then its low ones


class StageArgs(NamedTuple):
    x: Matrix
    width: int  # of x
    staged: Staged
    k: int  # the weight's stored columns
    rotated: int
    wants_sums: int
    bias: int  # of the weight's bytes
    in_order: int  # whether those come in the order of their columns
    columns: Ints
    sources: Longs  # for a grouped product, (rows, 2): each row's place in x, and its weight's `columns`


def plan_staging(
    workspace: Workspace,
    x: Array,
    rows: int,
    weight: Packed,
    code: int,
    precision: str,
    sources: Array = None,
) -> tuple[Step, Staged]:
    """The step that stages `rows` rows, and where it puts them."""
    if precision == "exact" or BITS[code] > 8:
        held_as = FLOATS
    elif precision == "fast" or (SPLIT_SUMS and code in (I8, T4)):  # whole bytes would saturate vpmaddubsw
        held_as = SHORTS
    else:
        held_as = BYTES
    block = min(weight.group, SLAB)
    if held_as == BYTES and SPLIT_SUMS:
        block = min(block, 1024 >> BITS[code])  # so that half of a block's products fit in an int16
    padded = round_up(weight.k, STEP)
    # An odd count keeps the slabs in different sets of the cache. Streamed rows take no spare ones, which
    # would put each block's notes in a line of their own, for the weights to push out of L1.
    slack = rows if rows <= STREAMED_ROWS else rows + SPARE_ROWS | 1
    words = workspace.array("staged", (ceil_div(padded, SLAB), slack, SLAB >> held_as), np.int32)
    notes = workspace.array("staged notes", (ceil_div(padded, block), slack, NOTES), np.float32)
    needs_planes = HAS_AMX and held_as == SHORTS and rows > TILE_ROWS  # one tile is left to vectors
    planes = workspace.array("staged planes", words.shape, np.int32) if needs_planes else None
    args = StageArgs(
        matrix(x),
        x.shape[1],
        Staged(words, notes, slack, block.bit_length() - 1, padded, held_as, planes),
        weight.k,
        weight.rotated,
        weight.scaling.offsets_at > 0,
        quad_bias(code) if held_as == BYTES else 0,
        code == I8,
        weight.columns,
        sources,
    )
    return Step(stage_rows[0], args, rows, least=1 + 8192 // (weight.k + 1)), args.staged


@inline
def words_at(x: Staged, row: int, col: int, held_as: int) -> Pointer:
    return x.words + (((col >> SLAB_BITS) * x.rows + row << SLAB_BITS) + (col & SLAB - 1) >> held_as)


@inline
def planes_at(x: Staged, row: int, col: int, held_as: int) -> Pointer:
    """A column's only byte, or its high one, which the low one follows by SLAB."""
    slab = ((col >> SLAB_BITS) * x.rows + row << SLAB_BITS) >> held_as
    return cast((x.planes if held_as == SHORTS else x.words) + slab, int8) + (col & SLAB - 1)


@inline
def notes_at(x: Staged, row: int, col: int) -> Pointer:
    return x.notes + ((col >> x.block_bits) * x.rows + row) * NOTES


@inline
def _scale_of(values: Pointer, count: int, top: Const) -> tuple[float, float, float]:
    """A block's scale, which is NaN if any value is not finite, and two factors that make its reciprocal."""
    largest = largest_magnitude(values, count)
    if not 0 < largest < math.inf:
        return float32(0 if largest == 0 else math.nan), float32(0), float32(0)
    scale = largest * float32(1 / top)
    boost = float32(1)
    if scale < SMALLEST_NORMAL:  # round a coarse scale up, and keep its reciprocal finite
        scale = scale + float32(SMALLEST)
        boost = float32(2.0**64)
    return scale, boost, float32(1) / (scale * boost)


@inline
def _round_to_shorts(a: StageArgs, values: Pointer, count: int, codes: Pointer, notes: Pointer) -> None:
    scale, boost, inverse = _scale_of(values, count, 32767)
    sums = zeros(1, PANEL, int32)
    for i in range(0, count, PANEL):
        rounded = nearest_even(load(values + i, PANEL) * boost * inverse)
        store(codes + i, astype(rounded, int16))
        sums = sums + rounded
    notes[SCALE] = scale
    if a.wants_sums:
        notes[SUM] = float32(reduce_sum(sums)) * scale


@inline
def _split_shorts(a: StageArgs, codes: Pointer, count: int, high: Pointer) -> None:
    """Both planes have their columns in the order of the weight's bytes."""
    for i in range(0, count, PANEL):
        shorts = load(codes + i, PANEL)
        if not a.in_order:
            shorts = zip_halves(shorts, 8)
        store(high + i, astype(shorts >> 8, int8))
        store(high + (SLAB + i), astype(shorts, int8))


@inline
def _start(sums: Tile, total: int, bias: int) -> int:
    """Minus `bias` times the codes that each part of a lane of sums will have multiplied."""
    if SPLIT_SUMS:
        high = reduce_sum(where(arange(PANEL) & 2 == 0, 0, sums))
        return -bias * (total - high) & 0xFFFF | -bias * high << 16
    return -bias * total


@inline
def _round_to_bytes(a: StageArgs, values: Pointer, count: int, codes: Pointer, notes: Pointer) -> None:
    scale, boost, inverse = _scale_of(values, count, 127)
    sums = zeros(1, PANEL, int32)
    for i in range(0, count, PANEL):
        rounded = nearest_even(load(values + i, PANEL) * boost * inverse)
        if not a.in_order:
            rounded = zip_halves(rounded, 8)
        store(codes + i, astype(rounded, int8))
        sums = sums + rounded
    total = reduce_sum(sums)
    notes[SCALE] = scale
    notes[SUM] = float32(total) * scale
    cast(notes, int32)[START] = _start(sums, total, a.bias)


@inline
def _copy_floats(values: Pointer, count: int, words: Pointer, notes: Pointer) -> None:
    sums = zeros(1, PANEL, float32)
    for i in range(0, count, PANEL):
        store(words + i, load(values + i, PANEL))
        sums = sums + load(values + i, PANEL)
    notes[SUM] = reduce_sum(sums)


@function
def stage_row(a: StageArgs, x: Matrix, source: int, columns: Pointer, row: int, scratch: Pointer) -> None:
    """Fill a row of `a.staged` from row `source` of x."""
    s = a.staged
    block = 1 << s.block_bits
    values = cast(scratch, float32)
    whole_row = values + (WINDOW + PANEL)
    if address_of(columns):
        whole_row[-1] = 0  # for the stored columns that meet none of x
        read_row(x, source, 0, a.width, whole_row)
    for start in range(0, s.k, WINDOW):
        count = min(WINDOW, s.k - start)
        real = min(count, a.k - start)
        fill(values + (count - STEP), STEP, float32(0))
        if address_of(columns):
            for i in range(real):
                values[i] = whole_row[columns[start + i]]
        else:
            read_row(x, source, start, real, values)
        if a.rotated:
            rotate_runs(values, real, 0)
        for at in range(0, count, max(block, 1)):
            size = min(block, count - at)
            words = words_at(s, row, start + at, s.held_as)
            notes = notes_at(s, row, start + at)
            if s.held_as == BYTES:
                _round_to_bytes(a, values + at, size, cast(words, int8), notes)
            elif s.held_as == SHORTS:
                _round_to_shorts(a, values + at, size, cast(words, int16), notes)
                if HAS_AMX and address_of(s.planes):
                    _split_shorts(a, cast(words, int16), size, planes_at(s, row, start + at, SHORTS))
            else:
                _copy_floats(values + at, size, cast(words, float32), notes)


@Kernel
def stage_rows(a: StageArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """Fill the rows first..last-1 of `staged`."""
    for row in range(first, last):
        source = row
        columns = a.columns
        if address_of(a.sources):
            source = a.sources[2 * row]
            columns = cast(a.sources[2 * row + 1], int32)
        stage_row(a, a.x, source, columns, row, scratch)
