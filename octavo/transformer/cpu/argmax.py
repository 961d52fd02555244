"""The greedy token of each row of logits. A task is a row."""

import math

from numba import float32, int32

from octavo.core.cpu.jit import Const, Kernel
from octavo.core.cpu.pointers import Pointer
from octavo.core.cpu.simd import PANEL, arange, full, load, maximum, reduce_max, where
from octavo.core.cpu.threads import Step
from octavo.transformer.args import ArgmaxArgs


def argmax(args: ArgmaxArgs) -> list[Step]:
    return [Step(find_maxima[0], args, args.rows)]


@Kernel
def find_maxima(a: ArgmaxArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    for row in range(first, last):
        x, whole = a.x + row * a.width, a.width // PANEL * PANEL
        peaks, starts = full(PANEL, -math.inf, float32), full(PANEL, 0, int32)
        for i in range(0, whole, PANEL):
            values = load(x + i, PANEL)
            values = where(values == values, values, math.inf)
            starts, peaks = where(values > peaks, full(PANEL, i, int32), starts), maximum(peaks, values)
        best = reduce_max(peaks)
        index = -reduce_max(where(peaks == best, 0 - starts - arange(PANEL), -a.width))
        for i in range(whole, a.width):
            value = x[i] if x[i] == x[i] else float32(math.inf)
            if value > best:
                best, index = value, i
        a.out[row] = index if abs(best) < math.inf else -1
