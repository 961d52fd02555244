"""Queries times keys, and softmax terms times values: one register tile serves both.

A score is a single FMA chain along head_dim, and an output a single chain along the keys of a tile, however
the operand is reached and however many rows share it.
"""

from typing import NamedTuple

from numba import float32, uint8

from octavo.attention.args import BLOCK
from octavo.attention.cpu.operands import BLOCKS, TILE, Buffers
from octavo.core.cpu.convert import item_size, load_floats
from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, cast, prefetch
from octavo.core.cpu.simd import PANEL, fma, load_rows, store_rows, zeros
from octavo.core.cpu.target import TILE_COLS, TILE_ROWS
from octavo.core.dtypes import F32

SCORES = TILE + PANEL  # floats from one row of scores to the next
FEW_ROWS = 4  # the tallest tile that reads a cache in place
TALL_ROWS = max(TILE_ROWS, FEW_ROWS)


class Rows(NamedTuple):
    """float32 in a thread's scratch."""

    at: Pointer
    stride: int


class Right(NamedTuple):
    """A (depth, width) operand in panels of 16 columns. Strides are in bytes."""

    at: Pointer
    step: int
    panel_stride: int
    depth: int
    width: int
    coming: Pointer  # the next operand of this shape, which is prefetched meanwhile


@inline
def _tile(left: Rows, right: Right, out: Rows, fresh: bool, rows: Const, cols: Const, dtype: Const) -> None:
    piece = PANEL * item_size(dtype)
    dense = right.step <= right.width * item_size(dtype) + piece  # then it is fetched in address order
    coming_step, coming_panel = (piece, right.depth * piece) if dense else (right.step, right.panel_stride)
    for col in range(0, right.width, cols):
        at, coming = right.at + col // PANEL * right.panel_stride, right.coming + col // PANEL * coming_panel
        if (
            not dense and dtype != F32
        ):  # panels that share cache lines fetch the even and the odd rows in turn
            coming = coming + col // PANEL % 2 * right.step
        sums = zeros(rows, cols, float32) if fresh else load_rows(out.at + col, out.stride, rows, cols)
        for i in range(0, right.depth - 1, 2):
            if rows <= FEW_ROWS:
                prefetch(coming)
                if dtype == F32:
                    prefetch(coming + coming_step)
            first = load_floats(at, right.panel_stride, cols, dtype)
            sums = fma(load_rows(left.at + i, left.stride, rows, 1), first, sums)
            second = load_floats(at + right.step, right.panel_stride, cols, dtype)
            sums = fma(load_rows(left.at + (i + 1), left.stride, rows, 1), second, sums)
            at, coming = at + 2 * right.step, coming + 2 * coming_step
        if right.depth & 1:
            last = load_floats(at, right.panel_stride, cols, dtype)
            sums = fma(load_rows(left.at + (right.depth - 1), left.stride, rows, 1), last, sums)
        store_rows(out.at + col, out.stride, sums)


@function
def _multiply(left: Rows, right: Right, out: Rows, fresh: bool, rows: int, dtype: Const) -> None:
    """out (+)= left @ right, for up to FEW_ROWS rows or, on float32, TALL_ROWS, spare rows included."""
    if dtype == F32:  # noqa: SIM102 (Numba prunes a branch only on a lone constant)
        if rows > FEW_ROWS:
            _tile(left, right, out, fresh, TALL_ROWS, TILE_COLS, F32)
            return
    if rows == 1:
        _tile(left, right, out, fresh, 1, PANEL, dtype)
    elif rows == 2:
        _tile(left, right, out, fresh, 2, PANEL, dtype)
    elif rows == 3:
        _tile(left, right, out, fresh, 3, PANEL, dtype)
    else:
        _tile(left, right, out, fresh, 4, PANEL, dtype)


@function
def score(q: Rows, rows: int, lo: int, hi: int, scores: Pointer, b: Buffers, dtype: Const) -> None:
    """scores[:rows, lo:hi] = q @ keys.T, and garbage in the rest of the blocks that this touches."""
    if b.keys_in_place:
        for block in range(lo // BLOCK, -(-hi // BLOCK)):
            at, coming = cast(b.blocks[block], uint8), cast(b.blocks[block + 1], uint8)
            keys = Right(at, BLOCK * item_size(dtype), 0, b.dim, BLOCK, coming)
            _multiply(q, keys, Rows(scores + block * BLOCK, SCORES), True, rows, dtype)
    else:
        start, padded = lo & -TILE_COLS, -(-b.dim // PANEL) * PANEL
        at = cast(b.keys + start * padded, uint8)
        keys = Right(at, 4 * BLOCK, 4 * BLOCK * padded, b.dim, hi - start, at)
        _multiply(q, keys, Rows(scores + start, SCORES), True, rows, F32)


@function
def weigh(terms: Pointer, rows: int, lo: int, hi: int, out: Rows, b: Buffers, dtype: Const) -> None:
    """out[:rows] += terms[:rows, lo:hi] @ values[lo:hi]."""
    if b.values_in_place:
        blocks = b.blocks + 2 * BLOCKS
        while lo < hi:
            block, offset = divmod(lo, BLOCK)
            at, coming = cast(blocks[block], uint8) + offset * b.value_step, cast(blocks[block + 1], uint8)
            values = Right(
                at, b.value_step, PANEL * item_size(dtype), min(BLOCK - offset, hi - lo), b.dim, coming
            )
            _multiply(Rows(terms + lo, SCORES), values, out, False, rows, dtype)
            lo += values.depth
    elif lo < hi:
        at = cast(b.values + lo * PANEL, uint8)
        values = Right(at, 4 * PANEL, 4 * PANEL * TILE, hi - lo, b.dim, at)
        _multiply(Rows(terms + lo, SCORES), values, out, False, rows, F32)
