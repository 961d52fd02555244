"""Attention on an int8 cache by integer products, which do twice the multiplies of float32 in an instruction.

A query is rounded to int16 by its own largest channel. A row's softmax terms, times the values' scales, are
rounded to int16 by the largest of their tile. Tiles are cut at fixed positions and integer sums are exact, so
the bits depend on nothing but the query and the keys that it sees. The softmax itself stays in float32;
prefetching during it gains under 3%.
"""

import math

from numba import float32, int16, int32

from octavo.attention.args import K_SCALE, KEYS, OUTLIERS, QUERIES, ROW, V_SCALE, AttendArgs
from octavo.attention.cpu.codes import CHANNELS, QUERY_UNIT, Codes, carve_codes, reach_codes, reach_meta
from octavo.attention.cpu.integer_products import STAGED_ROWS, Words, largest_code, score_codes, weigh_codes
from octavo.attention.cpu.operands import TILE
from octavo.attention.cpu.products import FEW_ROWS, SCORES, TALL_ROWS, Rows
from octavo.attention.cpu.softmax import Query, adjust, largest_logit
from octavo.attention.cpu.state import LARGEST, SUM, VALUES, clear, fold
from octavo.attention.cpu.tasks import (
    IN_PLACE_ROWS,
    Block,
    PlanArgs,
    begin_row,
    block_of,
    load_queries,
    part_at,
    span,
    unit_and_split,
    visible,
    write_row,
)
from octavo.core.cpu.convert import fill, largest_magnitude
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.pairs import look_up_pairs
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import (
    PANEL,
    astype,
    fma,
    full,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    scalar,
    store,
    view,
    where,
    zeros,
)
from octavo.core.cpu.vmath import ROUNDER, exp, magnitude_bits

LEAST_PEAK = 2.0**-110  # the largest code over anything less could overflow
WEIGHTS = TILE // 2 + PANEL  # pairs from one row of weights to the next
STEP = SUM + 1  # until a part's values are scaled, this word of it holds what 1 in its weights stands for


@inline
def _round_to_int16(values: Pointer, lo: int, hi: int, peak: float, most: int, codes: Pointer) -> float:
    """Round whole panels, so that their largest magnitude, `peak`, becomes `most`. Return what 1 stands for.

    That is NaN if the peak is not finite. `codes` may be `values` itself.
    """
    if peak < LEAST_PEAK:
        peak = float32(LEAST_PEAK)
    factor = float32(most) / peak
    for i in range(lo & -PANEL, hi, PANEL):
        store(codes + i, astype(view(fma(load(values + i, PANEL), factor, ROUNDER), int32), int16))
    return peak / float32(most) if peak < math.inf else float32(math.nan)


@function
def _round_queries(q: Pointer, stride: int, rows: int, dim: int) -> None:
    """Replace each row with its codes, and put their scale, over QUERY_UNIT, in the row's last float."""
    most = largest_code(dim)
    for r in range(rows):
        row = q + r * stride
        step = _round_to_int16(row, 0, dim, largest_magnitude(row, dim), most, cast(row, int16))
        row[stride - 1] = step / float32(QUERY_UNIT)


@inline
def _restore_keys(scores: Pointer, lo: int, hi: int, q: Pointer, scale: float, c: Codes) -> None:
    """Turn int32 sums over the codes into float32 products with the keys: scale, and add the outliers."""
    for i in range(lo & -PANEL, hi, PANEL):
        meta = c.meta + i
        channels = look_up_pairs(cast(q, int16), c.dim, meta + CHANNELS * TILE)
        s = astype(load(cast(scores + i, int32), PANEL), float32) * load(meta + K_SCALE * TILE, PANEL)
        s = fma(astype(channels << 16 >> 16, float32), load(meta + OUTLIERS * TILE, PANEL), s)
        s = fma(astype(channels >> 16, float32), load(meta + (OUTLIERS + 1) * TILE, PANEL), s)
        store(scores + i, s * scale)


@inline
def _make_weights(scores: Pointer, lo: int, hi: int, c: Codes, weights: Pointer, part: Pointer) -> None:
    """From logits lo..hi-1 to int16 weights for the value codes, and the first words of `part`."""
    largest = largest_logit(scores, lo, hi)
    shift = largest if largest > -math.inf else float32(0)
    sums = zeros(1, PANEL, float32)
    peaks = zeros(1, PANEL, int32)
    for i in range(lo & -PANEL, hi, PANEL):
        logits = load(scores + i, PANEL)
        terms = exp(logits - shift)
        sums = sums + terms
        # The scale of a hidden value may be NaN, and must not spread.
        scaled = where(logits == -math.inf, 0.0, terms * load(c.meta + (V_SCALE * TILE + i), PANEL))
        store(scores + i, scaled)
        peaks = maximum(peaks, magnitude_bits(scaled))
    peak = scalar(view(full(1, reduce_max(peaks), int32), float32))
    part[LARGEST] = largest
    part[SUM] = reduce_sum(sums)
    part[STEP] = _round_to_int16(scores, lo, hi, peak, largest_code(TILE), cast(weights, int16))


@function
def _soften(a: AttendArgs, b: Block, base: int, q: Rows, scores: Pointer, parts: Rows, c: Codes) -> None:
    """Turn the sums of a register tile of rows, `b`, into their weights, which follow `scores` in scratch."""
    o = a.scoring
    token, member = divmod(b.first, a.group)
    for r in range(b.rows):
        row = scores + r * SCORES
        weights = scores + (TALL_ROWS * SCORES + r * WEIGHTS)
        part = parts.at + r * parts.stride
        lo, hi = visible(a, b, token)
        lo = max(lo - base, 0)
        hi = min(hi - base, TILE)
        clear(part, parts.stride - VALUES)
        if hi - lo < TILE:
            fill(weights, TILE // 2, float32(0))
        if lo < hi:
            _restore_keys(row, lo, hi, q.at + r * q.stride, q.at[(r + 1) * q.stride - 1], c)
            if o.softcap or address_of(o.slopes) or address_of(o.mask.data):
                position = b.sequence[KEYS] - b.sequence[QUERIES] + token
                adjust(
                    row, lo, hi, o, Query(b.number, token, b.head * a.group + member, position), base, c.spare
                )
            _make_weights(row, lo, hi, c, weights, part)
        token, member = (token + 1, 0) if member + 1 == a.group else (token, member + 1)


@inline
def _scale_values(part: Pointer, width: int) -> None:
    step = part[STEP]
    for i in range(VALUES, VALUES + width, PANEL):
        store(part + i, astype(load(cast(part + i, int32), PANEL), float32) * step)


@Kernel
def attend_integers(a: PlanArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    call = a.call
    stride = VALUES + a.width
    q_stride = VALUES + a.key_width
    scores = cast(scratch, float32)
    weights = Words(cast(scores + TALL_ROWS * SCORES, int32), WEIGHTS)
    parts = scores + TALL_ROWS * (SCORES + WEIGHTS)
    q = parts + TALL_ROWS * stride
    states = q + (a.block_rows + TALL_ROWS) * q_stride
    loaded = -1
    for task in range(first, last):
        unit, split = unit_and_split(a, task)
        b = block_of(a, unit)
        if b.rows <= 0:
            continue
        codes = carve_codes(call.store, b.rows <= IN_PLACE_ROWS, states + a.block_rows * stride)
        tallest = FEW_ROWS if codes.in_place else STAGED_ROWS
        if unit != loaded:
            load_queries(call, b, q, q_stride)
            _round_queries(q, q_stride, b.rows, codes.dim)
            loaded = unit
        row = b.sequence[ROW] + 0
        lo, hi = span(call, b)
        start = (lo // TILE + split) * TILE
        for r in range(0 if a.splits else b.rows):
            begin_row(call, b, r, states + r * stride, a.width)
        for base in range(start, min(start + TILE, hi) if a.splits else hi, TILE):
            reach_codes(call.store, row, b.head, base, lo, hi, codes)
            r = 0
            while r < b.rows:
                rows = Block(b.number, b.sequence, b.head, b.first + r, min(tallest, b.rows - r))
                seen_lo, seen_hi = span(call, rows)
                seen_lo = max(seen_lo - base, 0)
                seen_hi = min(seen_hi - base, TILE)
                queries = q + r * q_stride
                if seen_lo < seen_hi:
                    sums = Words(cast(scores, int32), SCORES)
                    pairs = Words(cast(queries, int32), q_stride)
                    score_codes(pairs, rows.rows, seen_lo, seen_hi, sums, codes)
                if r == 0:  # only now, so that their prefetch has had time
                    reach_meta(call.store, row, b.head, base, lo, hi, codes)
                _soften(call, rows, base, Rows(queries, q_stride), scores, Rows(parts, stride), codes)
                if seen_lo < seen_hi:
                    sums = Words(cast(parts + VALUES, int32), stride)
                    weigh_codes(weights, rows.rows, seen_lo, seen_hi, sums, codes)
                for i in range(rows.rows):
                    part = parts + i * stride
                    _scale_values(part, a.width)
                    if a.splits:
                        for j in range(0, stride, PANEL):
                            store(part_at(a, unit, split, r + i) + j, load(part + j, PANEL))
                    else:
                        fold(states + (r + i) * stride, part, a.width)
                r += rows.rows
        for r in range(0 if a.splits else b.rows):
            write_row(call, b, r, states + r * stride)
