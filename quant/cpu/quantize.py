"""Choosing scales and codes. A task is a row.

The arithmetic is the CUDA kernel's, operation for operation, and the same on every CPU: sums run in 16
lanes and are then halved, and nothing is fused.
"""

import math

from numba import float32, int8, int32, uint8

from octavo.core.cpu.convert import fill, narrow, read_row, widen
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.simd import (
    PANEL,
    Tile,
    astype,
    full,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    scalar,
    store,
    view,
    where,
    zeros,
)
from octavo.core.cpu.threads import Step
from octavo.core.cpu.vmath import INFINITY_BITS, ROUNDER, magnitude_bits, nearest_away
from octavo.core.dtypes import BF16, F16
from octavo.quant.args import PADDLE, SEARCH, QuantizeArgs

WINDOW = 16384  # values held at once; a longer group is read again for each pass


def quantize(args: QuantizeArgs) -> list[Step]:
    return [Step(quantize_rows[0], args, args.n, least=1 + 16384 // (args.k + 1))]


@inline
def _window(a: QuantizeArgs, row: int, at: int, start: int, stop: int, values: Pointer) -> int:
    """Make the window from `at` current, in a pass after the first, and return its length."""
    count = min(WINDOW, stop - at)
    if stop - start > WINDOW:
        read_row(a.w, row, at, count, values)
    return count


@inline
def _extreme(a: QuantizeArgs, row: int, start: int, stop: int, values: Pointer) -> float:
    """The value of largest magnitude, the positive one of a tie; NaN if any is not finite."""
    largest = zeros(1, PANEL, int32)
    highest = zeros(1, PANEL, float32)
    for at in range(start, stop, WINDOW):
        count = min(WINDOW, stop - at)
        read_row(a.w, row, at, count, values)
        for i in range(0, count, PANEL):
            w = load(values + i, PANEL)
            largest = maximum(largest, magnitude_bits(w))
            highest = maximum(highest, w)
    bits = reduce_max(largest)
    if bits >= INFINITY_BITS:
        return float32(math.nan)
    magnitude = scalar(view(full(1, bits, int32), float32))
    return magnitude if reduce_max(highest) == magnitude else -magnitude


@inline
def _search(a: QuantizeArgs, row: int, start: int, stop: int, values: Pointer, extreme: float) -> float:
    """The least-squares scale of the trial codes q that fit best: those with the largest (u.q)^2 / q.q."""
    top = float32((1 << a.bits - 1) - 1)
    units = values + WINDOW
    sums = values + 2 * WINDOW
    fill(sums, a.n_trials * 2 * PANEL, float32(0))
    for at in range(start, stop, WINDOW):
        count = _window(a, row, at, start, stop, values)
        for i in range(0, count, PANEL):
            store(units + i, load(values + i, PANEL) / extreme)
        for trial in range(a.n_trials):
            kept = sums + trial * 2 * PANEL
            uq = load(kept, PANEL)
            qq = load(kept + PANEL, PANEL)
            for i in range(0, count, PANEL):
                u = load(units + i, PANEL)
                q = minimum(maximum(u * a.trials[trial], -top - 1), top) + ROUNDER - ROUNDER
                uq = uq + u * q
                qq = qq + q * q
            store(kept, uq)
            store(kept + PANEL, qq)
    best = fit = float32(0)
    for trial in range(a.n_trials):
        dot = reduce_sum(load(sums + trial * 2 * PANEL, PANEL))
        ratio = dot / reduce_sum(load(sums + (trial * 2 + 1) * PANEL, PANEL))
        if dot * ratio > fit:
            best = ratio
            fit = dot * ratio
    return extreme * best


@inline
def _rounded(scale: float, dtype: int) -> float:
    if dtype == F16:
        return scalar(widen(narrow(full(PANEL, scale, float32), F16), F16))
    if dtype == BF16:
        return scalar(widen(narrow(full(PANEL, scale, float32), BF16), BF16))
    return scale


@inline
def _codes(w: Tile, scale: float, top: float, rule: int) -> Tile:
    if abs(scale) > 0:
        ratio = minimum(maximum(w / scale, -top - float32(rule == SEARCH)), top)
    elif rule == PADDLE:
        ratio = where(w < 0.0, -top, full(PANEL, top if top == 127 else -top, float32))
    else:
        ratio = zeros(1, PANEL, float32)
    return astype(nearest_away(ratio), int8)


@Kernel
def quantize_rows(a: QuantizeArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """Write each row's scales, and its codes, one to a byte."""
    spare = scratch
    values = cast(scratch, float32) + PANEL
    top = float32((1 << a.bits - 1) - 1)
    for row in range(first, last):
        for start in range(0, a.k, max(a.group, 1)):
            stop = min(start + a.group, a.k)
            extreme = _extreme(a, row, start, stop, values)
            scale = abs(extreme) / top
            if a.rule == SEARCH and abs(extreme) > 0:
                scale = _search(a, row, start, stop, values, extreme)
            scale = a.scales[row * a.groups + start // a.group] = _rounded(scale, a.scale_dtype)
            if not abs(scale) < math.inf:
                continue  # the caller raises
            for at in range(start, stop, WINDOW):
                count = _window(a, row, at, start, stop, values)
                for i in range(0, count, PANEL):
                    target = a.codes + (row * a.k + at + i)
                    whole = i + PANEL <= count
                    codes = _codes(load(values + i, PANEL), scale, top, a.rule)
                    store(target if whole else spare, view(codes, uint8))
                    if not whole:
                        for byte in range(count - i):
                            target[byte] = spare[byte]
