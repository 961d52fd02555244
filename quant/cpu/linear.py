"""The product's outer loops. A task is ROW_UNIT output columns of one block of rows.

A few rows are limited by memory, and stream the weights once. Many rows are limited by arithmetic: a piece
of a panel stays in L1 while the row block, which stays in L2, passes it.
"""

from typing import NamedTuple

import numpy as np
from numba import float32

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cpu import target
from octavo.core.cpu.count import get_num_threads
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.simd import load, store
from octavo.core.cpu.target import TILE_COLS
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.device import Workspace
from octavo.core.dtypes import I4, I8
from octavo.core.records import Array, matrix
from octavo.quant.args import SWIGLU, Epilogue, Packed
from octavo.quant.cpu.epilogue import finish_row
from octavo.quant.cpu.staging import StageArgs, Staged, stage_rows
from octavo.quant.cpu.tile import STEP, TOTALS, Piece, multiply_tile, step_bytes
from octavo.quant.layouts import K_UNIT, PANEL, ROW_UNIT

# With six rows on AVX2 the product needs all 16 registers, and LLVM spills; five also measured faster.
TILE_ROWS = 5 if (target.TILE_ROWS, target.REGISTERS) == (6, 16) else target.TILE_ROWS
MAX_BLOCK = 128
BLOCK_ROWS = 120  # at most; a multiple of every TILE_ROWS
MAX_UNITS = TOTALS // ROW_UNIT - 1  # a gate's partner columns may straddle one unit more
SHORT_ROWS = min(4, TILE_ROWS)  # a second tile height, so that fewer rows are wasted
PIECE_BYTES = 16384  # half of a 32 KiB L1
STREAM_ROWS = TILE_ROWS if TILE_COLS == ROW_UNIT else 2  # the tallest tile that is two panels wide
AHEAD = 1024  # bytes to prefetch
NEAR = 256 if target.AVX512 else AHEAD  # for one or two rows: the fastest on Zen 4, and on Zen 3
TOTALS_SIZE = (BLOCK_ROWS + 8) * TOTALS
assert 4 * (2 * TOTALS_SIZE + 2 * TOTALS) <= SCRATCH_BYTES


class ProductArgs(NamedTuple):
    x: Staged
    weight: Packed
    epilogue: Epilogue
    m: int
    block_rows: int
    units: int


def linear(
    workspace: Workspace, x: Array, weight: Packed, code: int, epilogue: Epilogue, exact: bool
) -> list[Step]:
    """Stage the (m, k) activations, then multiply. Float weights are always multiplied exactly."""
    m, k = x.shape
    exact = exact or code not in (I8, I4)
    padded = round_up(k, K_UNIT["cpu"])
    block = min(weight.group, MAX_BLOCK)
    blocks = ceil_div(padded, block)
    stride = (padded if exact else padded // 2) + PANEL  # a spare line keeps rows in different sets
    slack = m + 8  # a tile may read, and waste, rows past the last
    words = workspace.array("staged", (slack, stride), np.int32)
    scales = workspace.array("staged scales", (slack, blocks), np.float32)
    staged = Staged(words, scales, stride, blocks, block.bit_length() - 1, padded)

    units = ceil_div(epilogue.width, ROW_UNIT)
    threads = get_num_threads()
    row_blocks = max(ceil_div(m, BLOCK_ROWS), min(2 * threads // units, m // (4 * TILE_ROWS)))
    block_rows = round_up(ceil_div(m, row_blocks), TILE_ROWS)
    args = ProductArgs(staged, weight, epilogue, m, block_rows, units)
    kernel = product_exact if exact else product_fast
    tasks = ceil_div(m, block_rows) * units
    least = 1 + 512 // (m * k + 1)
    stream = weight.data if tasks == units else None
    return [
        Step(stage_rows[int(exact)], StageArgs(matrix(x), k, staged), m, least=1 + 8192 // (k + 1)),
        Step(kernel[code], args, tasks, least, stream=stream, task_bytes=2 * weight.panel_bytes),
    ]


@inline
def _stream(
    a: ProductArgs, row: int, rows: int, panel: int, panels: int, totals: Pointer, code: Const, exact: Const
) -> None:
    """One tile of rows against two panels at a time, one from each half of the run.

    That makes two long streams. Neighbouring panels would start a new one for every tile, which costs a
    weight of 576 columns up to a quarter of its speed.
    """
    x = a.x
    w = a.weight
    half = panels // 2
    pair = totals + STREAM_ROWS * TOTALS
    for p in range(half):
        piece = Piece(row, panel + p, half, 1, 0, x.k, NEAR if rows <= 2 else AHEAD, step_bytes(code))
        if rows == 1:
            multiply_tile(x, w, piece, pair, 1, ROW_UNIT, code, exact)
        elif rows == 2:
            multiply_tile(x, w, piece, pair, 2, ROW_UNIT, code, exact)
        elif rows <= SHORT_ROWS:
            multiply_tile(x, w, piece, pair, SHORT_ROWS, TILE_COLS, code, exact)
        else:
            multiply_tile(x, w, piece, pair, TILE_ROWS, TILE_COLS, code, exact)
        for r in range(0, rows * TOTALS, TOTALS):
            store(totals + (r + p * PANEL), load(pair + r, PANEL))
            store(totals + (r + (half + p) * PANEL), load(pair + (r + PANEL), PANEL))


@inline
def _reuse(
    a: ProductArgs, row: int, rows: int, panel: int, panels: int, totals: Pointer, code: Const, exact: Const
) -> None:
    """Every row tile against a piece of a panel that stays in L1; each fetches a share of the next."""
    x = a.x
    w = a.weight
    tiles = ceil_div(rows, TILE_ROWS)
    step = step_bytes(code)
    across = TILE_COLS // PANEL
    chunk = x.k if tiles == 1 else max(PIECE_BYTES // (across * step) * STEP, MAX_BLOCK)
    for start in range(0, max(x.k, 1), max(chunk, 1)):
        stop = min(start + chunk, x.k)
        size = (stop - start) // STEP * step
        for p in range(0, panels, across):
            following = across * w.panel_bytes if p + across < panels else size - p * w.panel_bytes
            r = 0
            for tile in range(tiles):
                ahead = AHEAD if tiles == 1 else following + tile * size // tiles
                piece = Piece(row + r, panel + p, 1, across, start, stop, ahead, ceil_div(step, tiles))
                at = totals + (r * TOTALS + p * PANEL)
                if rows - r <= (tiles - tile - 1) * TILE_ROWS + SHORT_ROWS:
                    multiply_tile(x, w, piece, at, SHORT_ROWS, TILE_COLS, code, exact)
                    r += SHORT_ROWS
                else:
                    multiply_tile(x, w, piece, at, TILE_ROWS, TILE_COLS, code, exact)
                    r += TILE_ROWS


@inline
def _product(a: ProductArgs, first: int, last: int, scratch: Pointer, code: Const, exact: Const) -> None:
    e = a.epilogue
    gate = cast(scratch, float32)
    up = gate + TOTALS_SIZE
    spare = gate + 2 * TOTALS_SIZE
    while first < last:
        row_block, unit = divmod(first, a.units)
        units = min(last - first, a.units - unit, MAX_UNITS)
        row = row_block * a.block_rows
        col = unit * ROW_UNIT
        rows = min(a.block_rows, a.m - row)
        count = min(units * ROW_UNIT, e.width - col)
        for half in range(1 + (e.activation >= SWIGLU)):
            totals = up if half else gate
            begin = half * e.width + col
            panel = begin // ROW_UNIT * 2
            panels = ceil_div(begin + count, ROW_UNIT) * 2 - panel
            if rows <= STREAM_ROWS:
                _stream(a, row, rows, panel, panels, totals, code, exact)
            else:
                _reuse(a, row, rows, panel, panels, totals, code, exact)
        for r in range(rows):
            finish_row(
                e, row + r, col, count, gate + r * TOTALS, up + (r * TOTALS + e.width % ROW_UNIT), spare
            )
        first += units


@Kernel
def product_fast(a: ProductArgs, first: int, last: int, scratch: Pointer, code: Const) -> None:
    """Sums of int16 activations times int8 or int4 codes, scaled block by block."""
    _product(a, first, last, scratch, code, 0)


@Kernel
def product_exact(a: ProductArgs, first: int, last: int, scratch: Pointer, code: Const) -> None:
    """Sums in float32 throughout."""
    _product(a, first, last, scratch, code, 1)
