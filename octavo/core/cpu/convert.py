"""Reading and writing every dtype as float32. 16-bit floats reach Numba as uint16 and widen in registers."""

from numba import float32, float64, int8, int32, uint8, uint16

from octavo.core.cpu.jit import Const, function, inline
from octavo.core.cpu.pointers import Pointer, cast, local
from octavo.core.cpu.simd import (
    PANEL,
    Tile,
    astype,
    convert_half,
    full,
    load,
    load_panels,
    maximum,
    reduce_max,
    scalar,
    store,
    view,
    where,
    zeros,
)
from octavo.core.cpu.target import HAS_HALF
from octavo.core.cpu.vmath import INFINITY_BITS, MAGNITUDE, magnitude_bits
from octavo.core.dtypes import BF16, F16, F32, F64, I8, U8
from octavo.core.records import Matrix

BUFFER_BYTES = 8 * PANEL


@inline
def _widen_half(bits: Tile) -> Tile:
    if HAS_HALF:
        return convert_half(bits)
    wide = astype(bits, int32)
    rest = wide & 0x7FFF
    normal = (rest << 13) + where(rest >= 0x7C00, (rest & 0) + (224 << 23), 112 << 23)
    subnormal = view(astype(rest, float32) * 2.0**-24, int32)
    return view(where(rest < 0x400, subnormal, normal) | ((wide ^ rest) << 16), float32)


@inline
def _narrow_half(x: Tile) -> Tile:
    if HAS_HALF:
        return convert_half(x)
    bits = view(x, int32)
    rest = bits & MAGNITUDE
    normal = (rest - (112 << 23) + 0xFFF + ((rest >> 13) & 1)) >> 13
    subnormal = view(view(rest, float32) + 0.5, int32) - 0x3F000000  # at 0.5 one step is 2**-24
    half = where(rest < (113 << 23), subnormal, where(rest >= (143 << 23), 0x7C00, normal))
    return astype(where(rest > INFINITY_BITS, 0x7E00, half) | ((bits >> 16) & 0x8000), uint16)


@inline
def narrow(x: Tile, dtype: Const) -> Tile:
    """float32 to the bits of F16 or BF16, rounded to nearest even."""
    if dtype == F16:
        return _narrow_half(x)
    bits = view(x, int32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return astype(where((bits & MAGNITUDE) > INFINITY_BITS, bits | 0x400000, rounded) >> 16, uint16)


@inline
def widen(bits: Tile, dtype: Const) -> Tile:
    """float32, from the uint16 bits of F16 or BF16 values."""
    if dtype == F16:
        return _widen_half(bits)
    return view(astype(bits, int32) << 16, float32)


@inline
def load_floats(at: Pointer, stride: int, cols: Const, dtype: Const) -> Tile:
    """`cols` values as float32, from panels that lie `stride` bytes apart."""
    if dtype == F32:
        return load_panels(cast(at, float32), stride >> 2, cols)
    if dtype == F64:
        return astype(load_panels(cast(at, float64), stride >> 3, cols), float32)
    if dtype == I8:
        return astype(astype(load_panels(cast(at, int8), stride, cols), int32), float32)
    if dtype == U8:
        return astype(astype(load_panels(cast(at, uint8), stride, cols), int32), float32)
    return widen(load_panels(cast(at, uint16), stride >> 1, cols), dtype)


@inline
def item_size(dtype: int) -> int:
    return 4 if dtype == F32 else 8 if dtype == F64 else 2 if dtype <= BF16 else 1


@inline
def _copy_strided(source: Pointer, step: int, target: Pointer, stride: int, count: int, size: Const) -> None:
    for i in range(count):
        store(target + i * stride, load(source + i * step, size))


@function
def copy_items(source: Pointer, step: int, target: Pointer, stride: int, count: int, size: int) -> None:
    """Copy `count` items of `size` bytes, which lie `step` bytes apart, to `stride` bytes apart."""
    if size == 2:
        _copy_strided(source, step, target, stride, count, 2)
    elif size == 4:
        _copy_strided(source, step, target, stride, count, 4)
    elif size == 8:
        _copy_strided(source, step, target, stride, count, 8)
    else:
        _copy_strided(source, step, target, stride, count, 1)


@function
def _read_panels(at: Pointer, dtype: int, panels: int, values: Pointer) -> None:
    size = item_size(dtype)
    for panel in range(panels):
        source = at + panel * PANEL * size
        target = values + panel * PANEL
        if dtype == F32:
            store(target, load_floats(source, 0, PANEL, F32))
        elif dtype == F16:
            store(target, load_floats(source, 0, PANEL, F16))
        elif dtype == BF16:
            store(target, load_floats(source, 0, PANEL, BF16))
        elif dtype == F64:
            store(target, load_floats(source, 0, PANEL, F64))
        else:
            store(target, load_floats(source, 0, PANEL, I8))


@function
def _write_panels(at: Pointer, dtype: int, panels: int, values: Pointer) -> None:
    size = item_size(dtype)
    for panel in range(panels):
        x = load(values + panel * PANEL, PANEL)
        target = at + panel * PANEL * size
        if dtype == F32:
            store(cast(target, float32), x)
        elif dtype == F16:
            store(cast(target, uint16), narrow(x, F16))
        elif dtype == BF16:
            store(cast(target, uint16), narrow(x, BF16))
        elif dtype == F64:
            store(cast(target, float64), astype(x, float64))
        else:
            store(cast(target, int8), astype(astype(x, int32), int8))


@function
def read_floats(at: Pointer, dtype: int, stride: int, count: int, values: Pointer) -> None:
    """Read `count` items, `stride` bytes apart, into `values`, and fill its last panel with zeros."""
    size = item_size(dtype)
    whole = count // PANEL if stride == size else 0
    _read_panels(at, dtype, whole, values)
    buffer = local(uint8, BUFFER_BYTES)
    for i in range(whole * PANEL, count, PANEL):
        store(buffer, full(BUFFER_BYTES, 0, uint8))
        copy_items(at + i * stride, stride, buffer, size, min(PANEL, count - i), size)
        _read_panels(buffer, dtype, 1, values + i)


@function
def write_floats(at: Pointer, dtype: int, stride: int, count: int, values: Pointer) -> None:
    """Write `count` items, `stride` bytes apart. `values` is read in whole panels."""
    size = item_size(dtype)
    whole = count // PANEL if stride == size else 0
    _write_panels(at, dtype, whole, values)
    buffer = local(uint8, BUFFER_BYTES)
    for i in range(whole * PANEL, count, PANEL):
        _write_panels(buffer, dtype, 1, values + i)
        copy_items(buffer, size, at + i * stride, stride, min(PANEL, count - i), size)


@inline
def read_row(matrix: Matrix, row: int, col: int, count: int, values: Pointer) -> None:
    """`read_floats` of matrix[row, col : col + count]."""
    at = matrix.data + (row * matrix.row_stride + col * matrix.col_stride)
    read_floats(at, matrix.dtype, matrix.col_stride, count, values)


@inline
def write_row(matrix: Matrix, row: int, col: int, count: int, values: Pointer) -> None:
    """`write_floats` to matrix[row, col : col + count]."""
    at = matrix.data + (row * matrix.row_stride + col * matrix.col_stride)
    write_floats(at, matrix.dtype, matrix.col_stride, count, values)


@inline
def largest_magnitude(values: Pointer, count: int) -> float:
    """Of whole panels. It is taken on the integer bits, so NaN wins."""
    largest = zeros(1, PANEL, int32)
    for i in range(0, count, PANEL):
        largest = maximum(largest, magnitude_bits(load(values + i, PANEL)))
    return scalar(view(full(1, reduce_max(largest), int32), float32))


@inline
def fill(values: Pointer, count: int, value: float) -> None:
    """Fill whole panels."""
    for i in range(0, count, PANEL):
        store(values + i, full(PANEL, value, float32))
