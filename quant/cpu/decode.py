"""Rows of a weight, in any layout, as floats: `dequantize` and `embedding`. A task is a row of the output."""

from typing import NamedTuple

from numba import float32, int8, int64, uint8, uint16

from octavo.core.cpu.convert import fill, read_floats, read_row, write_row
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast, local
from octavo.core.cpu.simd import PANEL, load, store
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.dtypes import BF16, BITS, F32, I8, T4
from octavo.quant.args import MAX_REORDERED, DecodeArgs, Packed
from octavo.quant.cpu.epilogue import add_terms
from octavo.quant.cpu.permute import narrow_code
from octavo.quant.cpu.rotate import rotate_runs
from octavo.quant.cpu.scales import group_offsets, group_scales

WINDOW = 4096
assert 4 * (2 * WINDOW + MAX_REORDERED + 2 * PANEL) <= SCRATCH_BYTES


class RowsArgs(NamedTuple):
    decode: DecodeArgs
    code: int
    bits: int


def decode(args: DecodeArgs, code: int) -> list[Step]:
    least = 1 + 4096 // (args.weight.k + 1)
    return [Step(decode_rows[0], RowsArgs(args, code, BITS[code]), args.rows, least)]


@inline
def _gather(a: RowsArgs, row: int, start: int, count: int, values: Pointer) -> None:
    """The stored elements, with their signs."""
    data = a.decode.weight.data
    at = a.decode.at
    base = at.rows[row]
    cols = at.cols + start
    if a.code == F32:
        for i in range(count):
            values[i] = cast(data, float32)[base + cols[i]]
    elif a.code <= BF16:
        halves = cast(values + WINDOW, uint16)
        for i in range(count):
            halves[i] = cast(data, uint16)[base + cols[i]]
        read_floats(cast(halves, uint8), a.code, 2, count, values)
    elif a.code == I8:
        for i in range(count):
            values[i] = int8(data[base + cols[i]] ^ at.biased * 0x80)
    else:
        top = 1 << a.bits - 1
        for i in range(count):
            values[i] = (narrow_code(data, at, row, start + i, a.bits) ^ (1 - at.biased) * top) - top


@inline
def _look_up(w: Packed, count: int, values: Pointer) -> None:
    table = local(int64, 2)
    table[0] = w.table_low
    table[1] = w.table_high
    for i in range(count):
        values[i] = cast(table, int8)[int64(values[i]) + 8]


@inline
def _scale(w: Packed, row: int, start: int, count: int, values: Pointer) -> None:
    s = w.scaling
    at = s.data + row // PANEL * s.panel_bytes
    by_row = local(float32, PANEL)
    for i in range(0, count, PANEL):
        col = start + i
        store(by_row, group_scales(s, at, 0, col // w.group, col, PANEL))
        scale = by_row[row % PANEL]
        if s.offsets_at:
            store(by_row, group_offsets(s, at, 0, col // w.group, col, PANEL))
            offset = by_row[row % PANEL]
            value = load(values + i, PANEL) + float32(s.code_shift)
            store(values + i, (value - offset) * scale if s.zero_points else value * scale + offset)
        else:
            store(values + i, load(values + i, PANEL) * scale)


@inline
def _write(d: DecodeArgs, index: int, start: int, count: int, values: Pointer, spare: Pointer) -> None:
    if d.add:
        read_row(d.out, index, start, count, spare)
        add_terms(values, spare, count)
    write_row(d.out, index, start, count, values)


@Kernel
def decode_rows(a: RowsArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """Write, or add to `out`, the weight's rows `ids`, or all its rows. A negative id gives zeros."""
    d = a.decode
    w = d.weight
    values = cast(scratch, float32)
    spare = values + WINDOW
    whole_row = spare + (WINDOW + PANEL)  # entry -1 takes the stored columns that meet none of x
    reordered = d.scaled and address_of(w.columns)
    for index in range(first, last):
        row = d.ids[index] if address_of(d.ids) else index
        width = 0
        for start in range(0, w.k, WINDOW):
            count = min(WINDOW, w.k - start)
            if row < 0:
                fill(values, count, float32(0))
            else:
                _gather(a, row, start, count, values)
            if d.scaled and row >= 0:  # a table with no rows has no scales to read
                if a.code == T4:
                    _look_up(w, count, values)
                _scale(w, row, start, count, values)
                if w.rotated:
                    rotate_runs(values, count, 1)
            if reordered:
                for i in range(count):
                    whole_row[w.columns[start + i]] = values[i]
                    width += w.columns[start + i] >= 0
            else:
                _write(d, index, start, count, values, spare)
        for start in range(0, width, WINDOW):
            _write(d, index, start, min(WINDOW, width - start), whole_row + start, spare)
