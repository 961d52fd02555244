"""Making the operands of `dot_pairs`, in which each int32 holds two int16."""

from typing import Any

from numba import int16, int32, types, uint16

from octavo.core.cpu.jit import inline
from octavo.core.cpu.pointers import Definition, Pointer, call_llvm, cast, primitive
from octavo.core.cpu.simd import PANEL, Tile, TileType, gather, load, pick_lanes, view, where
from octavo.core.cpu.target import AVX512

WORDS = 2 * PANEL  # int16 in a panel of pairs


@primitive
def pair_up(low: Any, high: Any) -> Definition:
    """A row of pairs from two rows of int16."""
    result = TileType(types.int32, 1, low.cols)
    lanes = [i // 2 + i % 2 * low.cols for i in range(2 * low.cols)]

    def emit(builder: Any, first: Any, second: Any) -> Any:
        zipped = pick_lanes(builder, low.split(builder, first)[0], lanes, high.split(builder, second)[0])
        return result.join(builder, [builder.bitcast(zipped, result.vector)])

    return result, emit


@primitive
def pair_halves(row: Any) -> Definition:
    """A row of pairs from the two halves of one row of int16."""
    result = TileType(types.int32, 1, row.cols // 2)
    lanes = [i // 2 + i % 2 * result.cols for i in range(row.cols)]

    def emit(builder: Any, value: Any) -> Any:
        zipped = pick_lanes(builder, row.split(builder, value)[0], lanes)
        return result.join(builder, [builder.bitcast(zipped, result.vector)])

    return result, emit


@primitive
def _permute(low: Any, high: Any, indices: Any) -> Definition:
    """AVX-512's choice among the 64 int16 of two registers, by the low six bits of each index."""

    def emit(builder: Any, *values: Any) -> Any:
        first, second, chosen = (builder.extract_value(value, 0) for value in values)
        name = "llvm.x86.avx512.vpermi2var.hi.512"
        return low.join(builder, [call_llvm(builder, name, low.vector, first, chosen, second)])

    return low, emit


@inline
def look_up_pairs(table: Pointer, size: int, indices: Pointer) -> Tile:
    """A panel of pairs of the int16 in `table`, at a panel of pairs of `indices` below `size`.

    The table must be readable up to a multiple of 64 entries.
    """
    if not AVX512:
        return view(gather(table, cast(indices, uint16), 1, WORDS), int32)
    chosen = load(cast(indices, int16), WORDS)
    found = _permute(load(table, WORDS), load(table + WORDS, WORDS), chosen)
    for start in range(2 * WORDS, size, 2 * WORDS):
        later = _permute(load(table + start, WORDS), load(table + (start + WORDS), WORDS), chosen)
        found = where(chosen >= start, later, found)
    return view(found, int32)
