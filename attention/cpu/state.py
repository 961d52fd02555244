"""The running softmax of one query, and the one rule that merges two.

A state is a run of floats: the largest logit, the sum of exp(logit - largest), and from VALUES on the values
weighted by those terms. Tiles of keys, splits of a decode and `merge_attention` all meet in `fold`.
"""

import math

from numba import float32

from octavo.attention.args import MAX_HEAD_DIM, MergeArgs
from octavo.core.cpu.convert import fill, item_size, read_floats, write_floats
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.simd import PANEL, fma, full, load, scalar, store
from octavo.core.cpu.threads import Step
from octavo.core.cpu.vmath import exp

LARGEST = 0
SUM = 1
VALUES = PANEL


@inline
def clear(state: Pointer, width: int) -> None:
    fill(state, VALUES + width, float32(0))
    state[LARGEST] = -math.inf


@function
def fold(state: Pointer, part: Pointer, width: int) -> None:
    """Merge `part` into `state`. A part with no visible key changes no bit."""
    if part[SUM] == 0:
        return
    rises = part[LARGEST] > state[LARGEST]
    decay = scalar(exp(full(4, -abs(part[LARGEST] - state[LARGEST]), float32)))
    old, new = (decay, float32(1)) if rises else (float32(1), decay)
    if rises:
        state[LARGEST] = part[LARGEST]
    state[SUM] = state[SUM] * old + part[SUM] * new
    for i in range(VALUES, VALUES + width, PANEL):
        store(state + i, fma(load(part + i, PANEL), new, load(state + i, PANEL) * old))


@function
def finish(state: Pointer, head_dim: int, out: Pointer, dtype: int, stride: int) -> float:
    """Write the normalised values, and return the log-sum-exp."""
    total = state[SUM]
    if total != 0:
        for i in range(VALUES, VALUES + head_dim, PANEL):
            store(state + i, load(state + i, PANEL) / total)
    write_floats(out, dtype, stride, head_dim, state + VALUES)
    return state[LARGEST] + math.log(total)


def merge(args: MergeArgs) -> list[Step]:
    return [Step(merge_rows[0], args, args.rows, least=256)]


@Kernel
def merge_rows(a: MergeArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    state = cast(scratch, float32)
    size = item_size(a.dtype)
    part = state + (VALUES + MAX_HEAD_DIM)
    for row in range(first, last):
        at = row * a.head_dim * size
        clear(state, a.head_dim)
        for o, lse in ((a.o1, a.lse1), (a.o2, a.lse2)):
            part[LARGEST] = lse[row]
            part[SUM] = lse[row] != -math.inf
            read_floats(o + at, a.dtype, size, a.head_dim, part + VALUES)
            fold(state, part, a.head_dim)
        a.lse[row] = finish(state, a.head_dim, a.out + at, a.dtype, size)
