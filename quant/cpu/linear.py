"""The product's tasks. Each is ROW_UNIT output columns of one block of rows."""

import math
from typing import NamedTuple

from numba import float32, uint8

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cpu.amx import MATRIX_ROWS
from octavo.core.cpu.convert import fill
from octavo.core.cpu.count import get_num_threads
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.target import HAS_AMX
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.device import Workspace
from octavo.core.records import Array, Longs
from octavo.quant.args import SWIGLU, Epilogue, Packed
from octavo.quant.cpu.epilogue import finish_row
from octavo.quant.cpu.panels import ROOM_BYTES, TILE_ROWS, multiply_panels, operands, totals_stride
from octavo.quant.cpu.staging import BYTES, FLOATS, SHORTS, Staged, plan_staging
from octavo.quant.cpu.tile import LONG_TOTALS, TOTALS, Operands, Panels
from octavo.quant.layouts import ROW_UNIT

# Blocks of rows are whole tiles, and at most BLOCK_ROWS. Each reads and unpacks the weights again.
TALLEST_TILE = MATRIX_ROWS if HAS_AMX else TILE_ROWS
BLOCK_ROWS = 256 if HAS_AMX else 120
TOTALS_SIZE = (BLOCK_ROWS + 8) * TOTALS
assert 4 * (2 * TOTALS_SIZE + LONG_TOTALS) + ROOM_BYTES <= SCRATCH_BYTES

# A row block of a grouped product: its rows, and its expert's addresses, which are 0 if it has none.
FIRST_ROW, ROWS, DATA, SCALING = range(4)
BLOCK_FIELDS = 4


class Sorted(NamedTuple):
    """The rows of a grouped product, which are staged expert by expert. A plain product has neither array."""

    blocks: Longs = None  # (row blocks, BLOCK_FIELDS). The last ones may have no rows
    order: Longs = None  # the row of the output that each staged row gives


UNSORTED = Sorted()


class ProductArgs(NamedTuple):
    operands: Operands
    epilogue: Epilogue
    sorted: Sorted
    m: int
    block_rows: int
    units: int


def linear(
    workspace: Workspace, x: Array, weight: Packed, code: int, epilogue: Epilogue, precision: str
) -> list[Step]:
    """Stage the (m, k) activations, then multiply. Float weights are always multiplied exactly."""
    staging, staged = plan_staging(workspace, x, len(x), weight, code, precision)
    return [staging, product_step(staged, weight, code, epilogue, len(x))]


def product_step(
    x: Staged, weight: Packed, code: int, epilogue: Epilogue, m: int, rows: Sorted = UNSORTED
) -> Step:
    units = ceil_div(epilogue.width, ROW_UNIT)
    fewest_blocks = max(ceil_div(m, BLOCK_ROWS), min(2 * get_num_threads() // units, m // (4 * TALLEST_TILE)))
    block_rows = round_up(ceil_div(m, fewest_blocks), TALLEST_TILE)
    row_blocks = ceil_div(m, block_rows) if rows is UNSORTED else len(rows.blocks)
    return Step(
        (product_of_floats, product_of_shorts, product_of_bytes)[x.held_as][code],
        ProductArgs(operands(x, weight, code), epilogue, rows, m, block_rows, units),
        row_blocks * units,
        least=1 + 512 // (m * weight.k + 1),
        stream=weight.data if row_blocks == 1 and rows is UNSORTED else None,
        task_bytes=2 * weight.panel_bytes,
    )


@inline
def _row_block(a: ProductArgs, index: int) -> tuple[int, int, Pointer, Pointer]:
    """Its first row, its count of rows, and its weight's codes and scaling."""
    if address_of(a.sorted.blocks):
        block = a.sorted.blocks + index * BLOCK_FIELDS
        return block[FIRST_ROW], block[ROWS], cast(block[DATA], uint8), cast(block[SCALING], uint8)
    w = a.operands.weight
    row = index * a.block_rows
    return row, min(a.block_rows, a.m - row), w.data, w.scaling.data


@inline
def _product(a: ProductArgs, first: int, last: int, scratch: Pointer, code: Const, held_as: Const) -> None:
    e = a.epilogue
    w = a.operands.weight
    gate = cast(scratch + ROOM_BYTES, float32)
    up = gate + TOTALS_SIZE
    spare = gate + 2 * TOTALS_SIZE
    while first < last:
        row_block, unit = divmod(first, a.units)
        row, rows, data, scaling = _row_block(a, row_block)
        stride = totals_stride(rows)
        # A gate's partner columns may straddle one unit more.
        units = min(last - first, a.units - unit, stride // ROW_UNIT - 1)
        first += units
        if rows == 0:
            continue
        col = unit * ROW_UNIT
        count = min(units * ROW_UNIT, e.width - col)
        for half in range(1 + (e.activation >= SWIGLU)):
            totals = up if half else gate
            begin = half * e.width + col
            panel = begin // ROW_UNIT * 2
            panels = ceil_div(begin + count, ROW_UNIT) * 2 - panel
            of = Panels(data + panel * w.panel_bytes, scaling + panel * w.scaling.panel_bytes, panels)
            if w.k and not address_of(data):
                fill(totals, rows * stride, float32(math.nan))
            else:
                multiply_panels(a.operands, of, row, rows, totals, scratch, code, held_as)
        for r in range(rows):
            target = a.sorted.order[row + r] if address_of(a.sorted.order) else row + r
            finish_row(
                e, target, col, count, gate + r * stride, up + (r * stride + e.width % ROW_UNIT), spare
            )


@Kernel
def product_of_floats(a: ProductArgs, first: int, last: int, scratch: Pointer, code: Const) -> None:
    """Sums in float32 throughout."""
    _product(a, first, last, scratch, code, FLOATS)


@Kernel
def product_of_shorts(a: ProductArgs, first: int, last: int, scratch: Pointer, code: Const) -> None:
    """Sums of int16 activations times codes, scaled block by block."""
    _product(a, first, last, scratch, code, SHORTS)


@Kernel
def product_of_bytes(a: ProductArgs, first: int, last: int, scratch: Pointer, code: Const) -> None:
    """Sums of int8 activations times codes, scaled block by block."""
    _product(a, first, last, scratch, code, BYTES)
