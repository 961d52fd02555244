"""Rounding a group of columns in turn, each making up for the errors of those before it.

The rows of a weight do not affect each other, so the arrays are transposed and a row is a lane of a vector.
A task is LANES rows. It rounds the whole group once for each trial scale, and keeps the scale whose errors
cost the least. Almost all of its time goes on the feedback's multiplications, whose operands stay in L1.
"""

from typing import NamedTuple

from numba import float32, int8, uint8

from octavo.core.cpu.convert import narrow, widen
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.simd import Tile, astype, fma, full, load, maximum, minimum, store, view, where, zeros
from octavo.core.cpu.threads import Step
from octavo.core.cpu.vmath import ROUNDER, absolute, nearest_even
from octavo.core.dtypes import BF16, F16
from octavo.core.records import Bytes, Floats

LANES = 64  # the errors of 128 columns then take 32 KiB
SMALLEST_UNIT = 1e-30  # errors are measured in units of their group's largest value, but no smaller than this


class FeedbackArgs(NamedTuple):
    """Columns are rounded from the last to the first."""

    weights: Floats  # (cols, rows)
    targets: Floats  # (cols, rows): the weights, plus the feedback from the groups that are already rounded
    feedback: Floats  # (cols, cols): [j, i] is how much of column i's error column j takes on, for i > j
    costs: Floats  # (cols,): of a squared distance from the target
    trials: Floats  # what the value of largest magnitude may become; with none, `scales` are given
    scales: Floats  # (rows,)
    codes: Bytes  # (cols, rows), int8
    errors: Floats  # (cols, rows): each weight less what its code means
    n_trials: int
    cols: int
    rows: int  # a multiple of LANES
    bits: int
    scale_dtype: int


def round_with_feedback(args: FeedbackArgs) -> list[Step]:
    """This runs on the calling thread alone: it takes turns with the BLAS, whose threads spin meanwhile."""
    tasks = args.rows // LANES
    return [Step(feedback_rows[0], args, tasks, least=tasks)]


@inline
def _representable(scales: Tile, dtype: int) -> Tile:
    if dtype == F16:
        return widen(narrow(scales, F16), F16)
    if dtype == BF16:
        return widen(narrow(scales, BF16), BF16)
    return scales


@inline
def _round_group(a: FeedbackArgs, held: Pointer, scales: Tile, unit: Tile) -> Tile:
    """Leave the group's errors and codes in `held`, after its weights and targets. Returns their cost."""
    size = a.cols * LANES
    errors = held + 2 * size
    top = float32(1 << (a.bits - 1))
    cost = zeros(1, LANES, float32)
    for j in range(a.cols - 1, -1, -1):
        target = load(held + size + j * LANES, LANES)
        for i in range(a.cols - 1, j, -1):
            target = fma(load(errors + i * LANES, LANES), a.feedback[j * a.cols + i], target)
        ratio = where(absolute(scales) > 0.0, target / scales, 0.0)
        code = minimum(maximum(ratio, -top), top - float32(1)) + ROUNDER - ROUNDER
        store(errors + j * LANES, load(held + j * LANES, LANES) - code * scales)
        store(errors + size + j * LANES, code)
        miss = (target - code * scales) * unit
        cost = fma(miss * miss, a.costs[j], cost)
    return cost


@Kernel
def feedback_rows(a: FeedbackArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """Write the rows' scales, codes and errors."""
    held = cast(scratch, float32)
    size = a.cols * LANES
    for task in range(first, last):
        row = task * LANES
        extreme = zeros(1, LANES, float32)
        for j in range(a.cols):
            target = load(a.targets + j * a.rows + row, LANES)
            store(held + j * LANES, load(a.weights + j * a.rows + row, LANES))
            store(held + size + j * LANES, target)
            extreme = where(absolute(target) > absolute(extreme), target, extreme)
        unit = 1.0 / maximum(absolute(extreme), SMALLEST_UNIT)

        best = load(a.scales + row, LANES)
        least = full(LANES, 0, float32)
        for trial in range(a.n_trials + 1):  # the last round repeats the best, to leave its results
            scales = best
            if trial < a.n_trials:
                scales = _representable(extreme / a.trials[trial], a.scale_dtype)
            cost = _round_group(a, held, scales, unit)
            if trial == 0:
                least = cost
                best = scales
            best = where(cost < least, scales, best)
            least = minimum(least, cost)

        store(a.scales + row, best)
        for j in range(a.cols):
            store(a.errors + j * a.rows + row, load(held + 2 * size + j * LANES, LANES))
            codes = astype(nearest_even(load(held + 3 * size + j * LANES, LANES)), int8)
            store(a.codes + j * a.rows + row, view(codes, uint8))
