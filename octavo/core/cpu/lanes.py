"""Moving values between the lanes of a row of a tile."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from octavo.core.cpu.dot import pinned
from octavo.core.cpu.pointers import I8, Definition, call_llvm, primitive
from octavo.core.cpu.simd import TileType, concatenate, pick_lanes
from octavo.core.cpu.target import ARM, LANES

_SHUFFLE_BYTES = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}


def _rearranged(tile: TileType, lanes: Iterable[int]) -> Definition:
    def emit(builder: Any, value: Any, *_: Any) -> Any:
        return tile.join(builder, [pick_lanes(builder, tile.split(builder, value)[0], lanes)])

    return tile, emit


@primitive
def swap_lanes(tile: Any, distance: Any) -> Definition:
    """Lane i takes the value of lane i ^ distance."""
    return _rearranged(tile, [lane ^ distance.literal_value for lane in range(tile.cols)])


@primitive
def zip_halves(tile: Any, run: Any) -> Definition:
    """Interleave the two halves of each run of lanes: with runs of 4, lanes 0, 2, 1, 3, 4, 6, 5, 7."""
    size = run.literal_value
    lanes = [i // size * size + i % size // 2 + i % 2 * (size // 2) for i in range(tile.cols)]
    width = 32 * LANES // tile.dtype.bitwidth

    def by_register(builder: Any, value: Any, *_: Any) -> Any:
        """On Arm, LLVM would take a long interleaving through the stack."""
        (row,) = tile.split(builder, value)
        parts = [pick_lanes(builder, row, lanes[i : i + width]) for i in range(0, tile.cols, width)]
        return tile.join(builder, [concatenate(builder, [pinned(builder, part) for part in parts])])

    return (tile, by_register) if ARM else _rearranged(tile, lanes)


@primitive
def look_up_bytes(table: Any, indices: Any) -> Definition:
    """table[indices], for a row of 16 bytes and a row of bytes from 0 to 15."""
    width = 4 * LANES
    register = ir.VectorType(I8, width)

    def in_register(builder: Any, entries: Any, chosen: Any) -> Any:
        if LANES in _SHUFFLE_BYTES:
            repeated = pick_lanes(builder, entries, [lane % 16 for lane in range(width)])
            return call_llvm(builder, _SHUFFLE_BYTES[LANES], register, repeated, chosen)
        if ARM:
            return call_llvm(builder, "llvm.aarch64.neon.tbl1.v16i8", register, entries, chosen)
        found = register(None)
        for index in range(16):
            matches = builder.icmp_signed("==", chosen, register([index] * width))
            found = builder.select(matches, pick_lanes(builder, entries, [index] * width), found)
        return found

    def emit(builder: Any, entries: Any, chosen: Any) -> Any:
        (entries,) = table.split(builder, entries)
        (chosen,) = indices.split(builder, chosen)
        registers = (pick_lanes(builder, chosen, range(i, i + width)) for i in range(0, indices.cols, width))
        return indices.join(
            builder, [concatenate(builder, [in_register(builder, entries, r) for r in registers])]
        )

    return indices, emit
