"""RMS and layer norm. A task is one section of a row.

Statistics are summed in float64, so squares cannot overflow, and the variance is taken about the mean.
"""

import math

from numba import float32, float64

from octavo.core.cpu.convert import read_row, write_row
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, arange, astype, load, reduce_sum, store, where, zeros
from octavo.core.cpu.threads import Step
from octavo.core.records import Matrix
from octavo.transformer.args import COPY, LAYER, NormArgs

WINDOW = 16384  # values held at once; a longer row is read again for each pass


def norm(args: NormArgs) -> list[Step]:
    return [Step(normalise[0], args, args.rows * args.sections, least=1 + 8192 // args.width)]


@inline
def _window(a: NormArgs, row: int, col: int, start: int, values: Pointer) -> int:
    count = min(WINDOW, a.width - start)
    if a.width > WINDOW:
        read_row(a.x, row, col + start, count, values)
    return count


@inline
def _mean(a: NormArgs, row: int, col: int, values: Pointer, centre: float, squared: bool) -> float:
    sums = zeros(1, PANEL, float64)
    for start in range(0, a.width, WINDOW):
        count = _window(a, row, col, start, values)
        for i in range(0, count, PANEL):
            x = load(values + i, PANEL) - centre
            if i + PANEL > count:
                x = where(arange(PANEL) < count - i, x, 0.0)
            wide = astype(x, float64)
            sums = sums + (wide * wide if squared else wide)
    return reduce_sum(sums) / a.width


@function
def normalise_section(a: NormArgs, task: int, out: Matrix, scratch: Pointer) -> None:
    """Do a task, with `out` in place of the arguments' own. It uses two windows of scratch."""
    values = cast(scratch, float32)
    terms = values + WINDOW
    target, section = divmod(task, a.sections)
    row, col = a.picks[target] if address_of(a.picks) else target, section * a.width
    if a.width <= WINDOW:
        read_row(a.x, row, col, a.width, values)
    centre, gain = float32(0), float32(1)
    if a.kind == LAYER:
        centre = float32(_mean(a, row, col, values, centre, False))
    if a.kind != COPY:
        spread = _mean(a, row, col, values, centre, True) + a.eps
        gain = float32(0 if spread == 0 else 1 / math.sqrt(spread))
    for start in range(0, a.width, WINDOW):
        count = _window(a, row, col, start, values)
        for i in range(0, count, PANEL):
            store(values + i, (load(values + i, PANEL) - centre) * gain)
        if address_of(a.weight.data):
            read_row(a.weight, 0, start, count, terms)
            for i in range(0, count, PANEL):
                store(values + i, load(values + i, PANEL) * load(terms + i, PANEL))
        if address_of(a.bias.data):
            read_row(a.bias, 0, start, count, terms)
            for i in range(0, count, PANEL):
                store(values + i, load(values + i, PANEL) + load(terms + i, PANEL))
        if address_of(a.residual.data):
            read_row(a.residual, target, col + start, count, terms)
            for i in range(0, count, PANEL):
                store(values + i, load(values + i, PANEL) + load(terms + i, PANEL))
        write_row(out, target, col + start, count, values)


@Kernel
def normalise(a: NormArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    for task in range(first, last):
        normalise_section(a, task, a.out, scratch)
