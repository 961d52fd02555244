"""One query's row of scores against a tile of keys, from dot products to softmax terms."""

import math
from typing import NamedTuple

from numba import float32, int32, uint8

from octavo.attention.args import K_SCALE, OUTLIERS, V_SCALE, Scoring
from octavo.attention.cpu.access import head_at, outlier_channel_mask
from octavo.attention.cpu.operands import TILE, Buffers
from octavo.attention.cpu.state import LARGEST, SUM
from octavo.core.cpu.convert import read_floats
from octavo.core.cpu.jit import function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import (
    PANEL,
    arange,
    astype,
    fma,
    full,
    gather,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    store,
    view,
    where,
    zeros,
)
from octavo.core.cpu.vmath import absolute, exp, tanh
from octavo.core.dtypes import BOOL


class Query(NamedTuple):
    sequence: int
    token: int
    head: int
    position: int  # among the keys


@inline
def restore_keys(scores: Pointer, lo: int, hi: int, b: Buffers, q: Pointer) -> None:
    """Turn dot products with int8 codes into those with the keys: scale them and add the outliers."""
    mask = outlier_channel_mask(b.dim)
    for i in range(lo & -PANEL, hi, PANEL):
        s = load(scores + i, PANEL) * load(b.meta + (K_SCALE * TILE + i), PANEL)
        for word in range(OUTLIERS, V_SCALE):
            words = cast(b.meta, int32) + (word * TILE + i)
            if mask == 0xFF:
                channels = gather(q, cast(words, uint8), 4, PANEL)  # by each word's low byte
            else:
                store(cast(b.spare, int32), load(words, PANEL) & mask)
                channels = gather(q, cast(b.spare, int32), 1, PANEL)
            s = fma(channels, view(load(words, PANEL) & ~mask, float32), s)
        store(scores + i, s)


@inline
def scale_for_values(terms: Pointer, lo: int, hi: int, meta: Pointer) -> None:
    for i in range(lo & -PANEL, hi, PANEL):
        store(terms + i, load(terms + i, PANEL) * load(meta + (V_SCALE * TILE + i), PANEL))


@function
def adjust(scores: Pointer, lo: int, hi: int, o: Scoring, query: Query, base: int, spare: Pointer) -> None:
    """Soft cap, ALiBi and mask, for a tile that starts at key `base`."""
    if o.softcap:
        for i in range(lo & -PANEL, hi, PANEL):
            store(scores + i, tanh(load(scores + i, PANEL) / o.softcap) * o.softcap)
    if address_of(o.slopes):
        slope = -o.slopes[query.sequence * o.slopes_stride + query.head]
        for i in range(lo & -PANEL, hi, PANEL):
            distance = absolute(astype(arange(PANEL) + (base + i - query.position), float32))
            store(scores + i, fma(distance, slope, load(scores + i, PANEL)))
    if address_of(o.mask.data):
        start = lo & -PANEL
        at = head_at(o.mask, query.sequence, query.token, query.head) + (base + start) * o.mask.dim_stride
        read_floats(at, o.mask.dtype, o.mask.dim_stride, hi - start, spare + start)
        for i in range(start, hi, PANEL):
            s, term = load(scores + i, PANEL), load(spare + i, PANEL)
            store(scores + i, where(term == 0.0, -math.inf, s) if o.mask.dtype == BOOL else s + term)


@inline
def largest_logit(scores: Pointer, lo: int, hi: int) -> float:
    """The largest of the logits lo..hi-1. The other lanes of their panels become -inf."""
    start = lo & -PANEL
    last = (hi - 1) & -PANEL
    store(scores + start, where(arange(PANEL) < lo - start, -math.inf, load(scores + start, PANEL)))
    store(scores + last, where(arange(PANEL) >= hi - last, -math.inf, load(scores + last, PANEL)))
    peaks = full(PANEL, -math.inf, float32)
    for i in range(start, hi, PANEL):
        peaks = maximum(peaks, load(scores + i, PANEL))
    return reduce_max(peaks)


@function
def exponentiate(scores: Pointer, lo: int, hi: int, part: Pointer) -> None:
    """Replace logits lo..hi-1 with exp(logit - largest), and note the largest and the sum in `part`.

    A key's lane follows from its position and hidden lanes add exact zeros, so the sum has one order.
    """
    largest = largest_logit(scores, lo, hi)
    shift = largest if largest > -math.inf else float32(0)
    sums = zeros(1, PANEL, float32)
    for i in range(lo & -PANEL, hi, PANEL):
        terms = exp(load(scores + i, PANEL) - shift)
        store(scores + i, terms)
        sums = sums + terms
    part[LARGEST], part[SUM] = largest, reduce_sum(sums)
