"""Moving elements from one layout to another, by the layouts' offset tables."""

from typing import NamedTuple

import numpy as np
from numba import int64, uint8, uint16, uint32

from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.lanes import zip_halves
from octavo.core.cpu.pointers import Pointer, cast, local
from octavo.core.cpu.simd import load, store
from octavo.core.cpu.threads import Step
from octavo.quant.args import PermuteArgs
from octavo.quant.cpu.codes import EVERY_BYTE
from octavo.quant.layouts import ROW_UNIT, Addressing

COLUMNS = 128  # moved for all of a task's rows at once, so that both sides stay in L1
RUN = 32  # columns packed at once: all that a word of high bits can serve


def permute(args: PermuteArgs, bits: int) -> list[Step]:
    """A task is ROW_UNIT rows: no layout puts nibbles of two such blocks in one byte."""
    sides = (args.source_at, args.target_at)
    sizes = (8, 16) if bits == 8 else (4,) if bits < 8 else (bits,)
    kernels = {size: move_elements[size] for size in sizes}  # whatever the shape
    if bits == 8 and args.k % 2 == 0 and all((np.diff(side.cols)[::2] == 1).all() for side in sides):
        # Both layouts keep the columns in adjacent pairs, which move as one.
        source, target = (Addressing(side.rows // 2, side.cols[::2] // 2, side.biased) for side in sides)
        args = args._replace(source_at=source, target_at=target, k=args.k // 2)
        bits = 16
    return [_step(kernels[4 if bits < 8 else bits], args, bits)]


def pack(args: PermuteArgs, bits: int) -> list[Step]:
    """Narrow codes are packed a word at a time, which is ten times as fast as moving each."""
    return permute(args, bits) if bits == 8 else [_step(pack_words[0], args, bits)]


class MoveArgs(NamedTuple):
    move: PermuteArgs
    bits: int


def _step(kernel: int, args: PermuteArgs, bits: int) -> Step:
    return Step(kernel, MoveArgs(args, bits), ceil_div(args.n, ROW_UNIT), least=1 + 512 // (args.k + 1))


@inline
def narrow_code(data: Pointer, at: Addressing, row: int, col: int, bits: int) -> int:
    """The stored bits of a code of fewer than 8."""
    position = at.rows[row] + at.cols[col]
    code = data[position >> 1] >> (position & 1) * 4 & 15
    if bits > 4:
        position = at.high_rows[row] + at.high_cols[col]
        code |= (data[position >> 3] >> (position & 7) & (1 << bits - 4) - 1) << 4
    return code


@Kernel
def move_elements(a: MoveArgs, first: int, last: int, scratch: Pointer, size: Const) -> None:
    """Copy elements of `size` bits, where 4 stands for any narrow code. The target starts as zeros."""
    move = a.move
    flip = move.source_at.biased ^ move.target_at.biased
    for block in range(first * ROW_UNIT, min(last * ROW_UNIT, move.n), ROW_UNIT):
        for start in range(0, move.k, COLUMNS):
            for row in range(block, min(block + ROW_UNIT, move.n)):
                source_row = move.source_at.rows[row]
                target_row = move.target_at.rows[row]
                for col in range(start, min(start + COLUMNS, move.k)):
                    source = source_row + move.source_at.cols[col]
                    target = target_row + move.target_at.cols[col]
                    if size == 4:
                        code = narrow_code(move.source, move.source_at, row, col, a.bits) ^ flip << a.bits - 1
                        move.target[target >> 1] |= (code & 15) << (target & 1) * 4
                        if a.bits > 4:
                            high = move.target_at.high_rows[row] + move.target_at.high_cols[col]
                            move.target[high >> 3] |= code >> 4 << (high & 7)
                    elif size == 8:
                        move.target[target] = move.source[source] ^ flip * 0x80
                    elif size == 16:
                        cast(move.target, uint16)[target] = cast(move.source, uint16)[source] ^ flip * 0x8080
                    else:
                        cast(move.target, uint32)[target] = cast(move.source, uint32)[source]


@Kernel
def pack_words(a: MoveArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """From a code in each byte to the "cpu" layout, whose words are the quads of codes.py, overlaid."""
    move = a.move
    to = move.target_at
    words = cast(move.target, uint32)
    run = local(uint8, RUN)
    quads = cast(run, uint32)
    extra = a.bits - 4
    for row in range(first * ROW_UNIT, min(last * ROW_UNIT, move.n)):
        for start in range(0, move.k, RUN):
            source = move.source + (row * move.k + start)
            count = min(RUN, move.k - start)
            if count < RUN:
                for i in range(RUN):
                    run[i] = source[i] if i < count else 0
                source = run
            store(run, zip_halves(load(source, RUN), 8) ^ to.biased << a.bits - 1)
            for col in range(0, count, 8):
                low = int64(quads[col >> 2])
                high = int64(quads[(col >> 2) + 1])
                nibbles = low & 15 * EVERY_BYTE | (high & 15 * EVERY_BYTE) << 4
                words[to.rows[row] + to.cols[start + col] >> 3] = nibbles
                if extra:
                    mask = ((1 << extra) - 1) * EVERY_BYTE
                    place = to.high_rows[row] + to.high_cols[start + col]
                    words[place >> 5] |= (low >> 4 & mask | (high >> 4 & mask) << extra) << (place & 7)
