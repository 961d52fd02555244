"""Moving and decoding elements by the layouts' offset tables."""

import numpy as np
from numba import float32, int8, uint8, uint16, uint32

from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.convert import fill, read_floats, read_row, write_row
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, load, store
from octavo.core.cpu.threads import Step
from octavo.core.dtypes import F32, I4, I8
from octavo.quant.args import DecodeArgs, PermuteArgs
from octavo.quant.layouts import ROW_UNIT, Addressing

COLUMNS = 128  # moved for all of a task's rows at once, so that both sides stay in L1
WINDOW = 4096


def permute(args: PermuteArgs, bits: int) -> list[Step]:
    """A task is ROW_UNIT rows: no layout puts nibbles of two such blocks in one byte."""
    sides = (args.source_at, args.target_at)
    kernels = {
        size: move_elements[size] for size in ((8, 16) if bits == 8 else (bits,))
    }  # whatever the shape
    if bits == 8 and args.k % 2 == 0 and all((np.diff(side.cols)[::2] == 1).all() for side in sides):
        # Both layouts keep the columns in adjacent pairs, which move as one.
        source, target = (Addressing(side.rows // 2, side.cols[::2] // 2, side.biased) for side in sides)
        args = args._replace(source_at=source, target_at=target, k=args.k // 2)
        bits = 16
    return [Step(kernels[bits], args, ceil_div(args.n, ROW_UNIT), least=1 + 512 // (args.k + 1))]


def decode(args: DecodeArgs, code: int) -> list[Step]:
    """A task is a row of the output."""
    return [Step(decode_rows[code], args, args.rows, least=1 + 4096 // (args.weight.k + 1))]


@inline
def _nibble(data: Pointer, position: int) -> int:
    return data[position >> 1] >> (position & 1) * 4 & 15


@Kernel
def move_elements(a: PermuteArgs, first: int, last: int, scratch: Pointer, bits: Const) -> None:
    """Copy elements of `bits` bits from one layout to another. The target starts as zeros."""
    flip = a.source_at.biased ^ a.target_at.biased
    for block in range(first * ROW_UNIT, min(last * ROW_UNIT, a.n), ROW_UNIT):
        for start in range(0, a.k, COLUMNS):
            for row in range(block, min(block + ROW_UNIT, a.n)):
                source_row = a.source_at.rows[row]
                target_row = a.target_at.rows[row]
                for col in range(start, min(start + COLUMNS, a.k)):
                    source = source_row + a.source_at.cols[col]
                    target = target_row + a.target_at.cols[col]
                    if bits == 4:
                        a.target[target >> 1] |= (_nibble(a.source, source) ^ flip * 8) << (target & 1) * 4
                    elif bits == 8:
                        a.target[target] = a.source[source] ^ flip * 0x80
                    elif bits == 16:
                        cast(a.target, uint16)[target] = cast(a.source, uint16)[source] ^ flip * 0x8080
                    else:
                        cast(a.target, uint32)[target] = cast(a.source, uint32)[source]


@inline
def _gather(a: DecodeArgs, row: int, start: int, count: int, values: Pointer, code: Const) -> None:
    data = a.weight.data
    base = a.at.rows[row]
    cols = a.at.cols + start
    if code == I8:
        for i in range(count):
            values[i] = int8(data[base + cols[i]] ^ a.at.biased * 0x80)
    elif code == I4:
        for i in range(count):
            values[i] = (_nibble(data, base + cols[i]) ^ (1 - a.at.biased) * 8) - 8
    elif code == F32:
        for i in range(count):
            values[i] = cast(data, float32)[base + cols[i]]
    else:
        halves = cast(values + WINDOW, uint16)
        for i in range(count):
            halves[i] = cast(data, uint16)[base + cols[i]]
        read_floats(cast(halves, uint8), code, 2, count, values)


@Kernel
def decode_rows(a: DecodeArgs, first: int, last: int, scratch: Pointer, code: Const) -> None:
    """Write, or add to `out`, the weight's rows `ids`, or all its rows. A negative id gives zeros."""
    w = a.weight
    values = cast(scratch, float32)
    for index in range(first, last):
        row = a.ids[index] if address_of(a.ids) else index
        scales = w.scales + (row // PANEL * w.groups * PANEL + row % PANEL)
        for start in range(0, w.k, WINDOW):
            count = min(WINDOW, w.k - start)
            if row < 0:
                fill(values, count, float32(0))
            else:
                _gather(a, row, start, count, values, code)
            if a.scaled and row >= 0:  # a table with no rows has no scales to read
                for i in range(0, count, PANEL):
                    store(values + i, load(values + i, PANEL) * scales[(start + i) // w.group * PANEL])
            if a.add:
                read_row(a.out, index, start, count, values + WINDOW)
                for i in range(0, count, PANEL):
                    store(values + i, load(values + i, PANEL) + load(values + (WINDOW + i), PANEL))
            write_row(a.out, index, start, count, values)
