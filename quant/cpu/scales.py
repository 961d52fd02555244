"""Reading the scales and offsets of a group, for a few panels at once, as float32.

Their types are read at run time. That costs a predicted branch for each group, and saves a kernel for each.
"""

from numba import float32

from octavo.core.cpu.convert import load_floats
from octavo.core.cpu.jit import Const, inline
from octavo.core.cpu.pointers import Pointer
from octavo.core.cpu.simd import PANEL, Tile, fma
from octavo.core.dtypes import BF16, F16, F32, I8, U8
from octavo.quant.args import Scaling

BLOCK_BITS = 8  # log2 of format.BLOCK


@inline
def _floats(plane: Pointer, stride: int, entry: int, dtype: int, cols: Const) -> Tile:
    if dtype == F16:
        return load_floats(plane + entry * 2 * PANEL, stride, cols, F16)
    if dtype == F32:
        return load_floats(plane + entry * 4 * PANEL, stride, cols, F32)
    return load_floats(plane + entry * 2 * PANEL, stride, cols, BF16)


@inline
def _block(plane: Pointer, stride: int, col: int, cols: Const) -> Tile:
    return load_floats(plane + (col >> BLOCK_BITS) * 2 * PANEL, stride, cols, F16)


@inline
def group_scales(s: Scaling, at: Pointer, stride: int, group: int, col: int, cols: Const) -> Tile:
    """Of the group that holds column `col`, for the panels from `at` on, which lie `stride` bytes apart."""
    if s.scale_dtype == I8:
        blocks = _block(at + s.block_scales_at, stride, col, cols)
        return load_floats(at + group * PANEL, stride, cols, I8) * blocks
    return _floats(at, stride, group, s.scale_dtype, cols)


@inline
def group_offsets(s: Scaling, at: Pointer, stride: int, group: int, col: int, cols: Const) -> Tile:
    """Likewise the offsets, or the zero points."""
    if s.offset_dtype != U8:
        return _floats(at + s.offsets_at, stride, group, s.offset_dtype, cols)
    offsets = load_floats(at + (s.offsets_at + group * PANEL), stride, cols, U8)
    if s.block_offsets_at:
        return offsets * _block(at + s.block_offsets_at, stride, col, cols)
    return offsets


@inline
def stored_offsets(
    s: Scaling, scales: Tile, at: Pointer, stride: int, group: int, col: int, cols: Const
) -> Tile:
    """Offsets such that an element is `scale * value + offset` for the stored, signed value."""
    offsets = group_offsets(s, at, stride, group, col, cols)
    shift = float32(s.code_shift)
    return (shift - offsets) * scales if s.zero_points else fma(scales, shift, offsets)
