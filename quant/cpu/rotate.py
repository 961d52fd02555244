"""The rotation of rotation.py, as six rounds of butterflies in registers."""

from numba import float32, int64

from octavo.core.cpu.convert import read_row, write_row
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.lanes import swap_lanes
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.simd import Tile, arange, astype, fma, full, load, store, where
from octavo.core.cpu.threads import Step
from octavo.quant.args import RUN, SIGNS, RotateArgs

WINDOW = 4096  # a multiple of RUN


def rotate(args: RotateArgs) -> list[Step]:
    """A task is a row."""
    return [Step(rotate_rows[0], args, args.rows, least=1 + 8192 // args.k)]


@inline
def _butterflies(x: Tile, distance: Const) -> Tile:
    """Lanes a and b, `distance` apart, become a + b and a - b."""
    signs = where(arange(RUN) & distance == 0, full(RUN, 1, float32), -1.0)
    return fma(x, signs, swap_lanes(x, distance))


@inline
def _hadamard(x: Tile) -> Tile:
    x = _butterflies(_butterflies(_butterflies(x, 1), 2), 4)
    return _butterflies(_butterflies(_butterflies(x, 8), 16), 32)


@function
def rotate_runs(values: Pointer, count: int, inverse: int) -> None:
    """Rotate the whole runs among `count` float32 values in place, or rotate them back."""
    signs = where(SIGNS >> astype(arange(RUN), int64) & 1 == 0, full(RUN, 1, float32), -1.0)
    for at in range(0, count - RUN + 1, RUN):
        if inverse:
            store(values + at, _hadamard(load(values + at, RUN) * 0.125) * signs)
        else:
            store(values + at, _hadamard(load(values + at, RUN) * (signs * 0.125)))


@Kernel
def rotate_rows(a: RotateArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    values = cast(scratch, float32)
    for row in range(first, last):
        for start in range(0, a.k, WINDOW):
            count = min(WINDOW, a.k - start)
            read_row(a.x, row, start, count, values)
            rotate_runs(values, count, a.inverse)
            write_row(a.out, row, start, count, values)
