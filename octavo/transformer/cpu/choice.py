"""A token for each row of logits, by the method that `transformer/choice.py` describes. A task is a row."""

import math
from typing import NamedTuple

from numba import float32, float64, int32, int64

from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.pointers import Pointer, cast, local
from octavo.core.cpu.pool import SCRATCH_BYTES
from octavo.core.cpu.simd import (
    PANEL,
    Tile,
    arange,
    astype,
    full,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    store,
    view,
    where,
)
from octavo.core.cpu.threads import Step
from octavo.core.cpu.vmath import MAGNITUDE, exp
from octavo.core.device import Workspace
from octavo.transformer.args import DRAW_WORDS, ChoiceArgs
from octavo.transformer.cpu.logits import panel_of

DIGIT_BITS = 11
BINS = 1 << DIGIT_BITS
LOWEST_KEY, HIGHEST_KEY = -(2**31), 2**31 - 1
HIGHEST_WEIGHT = 2**63 - 1
SHORTLIST = 16384  # tokens, at most; it follows the two histograms in a thread's scratch
SHORTLIST_DEPTHS = (7.0, 11.0, 16.0)  # how far below the peak it may reach, in nats; each is tried in turn
assert 4 * BINS * 8 + SHORTLIST * 8 <= SCRATCH_BYTES


class Row(NamedTuple):
    logits: Pointer
    width: int
    peak: float
    scale: float
    peak_weight: float
    floor: float  # a token with less than this share of the peak's weight has none


class Edge(NamedTuple):
    """A place in the ranking. Before it come the keys above `high`, and the first `ties` from `low` up."""

    low: int
    high: int
    ties: int
    tie_weight: int
    weight: int  # of all that comes before it


def choose(workspace: Workspace, args: ChoiceArgs, searches: int) -> list[Step]:
    steps = [Step(find_maxima[0], args, args.rows)]
    return steps if args.draws is None else [*steps, Step(draw_tokens[0], args, args.rows)]


@Kernel
def find_maxima(a: ChoiceArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    for row in range(first, last):
        x = a.logits + row * a.width
        whole = a.width // PANEL * PANEL
        peaks = full(PANEL, -math.inf, float32)
        starts = full(PANEL, 0, int32)
        for i in range(0, whole, PANEL):
            values = load(x + i, PANEL)
            values = where(values == values, values, math.inf)
            starts = where(values > peaks, full(PANEL, i, int32), starts)
            peaks = maximum(peaks, values)
        best = reduce_max(peaks)
        index = -reduce_max(where(peaks == best, 0 - starts - arange(PANEL), -a.width))
        for i in range(whole, a.width):
            value = x[i] if x[i] == x[i] else float32(math.inf)
            if value > best:
                best, index = value, i
        a.tokens[row] = index if abs(best) < math.inf else -1


@inline
def _panel(row: Row, start: int) -> Tile:
    return panel_of(row.logits, row.width, start)


@inline
def _keys(logits: Tile) -> Tile:
    """Integers that order as the floats do."""
    bits = view(logits, int32)
    return bits ^ (bits >> 31 & MAGNITUDE)


@inline
def _weights(row: Row, logits: Tile) -> Tile:
    shares = exp((logits - row.peak) * row.scale)
    return astype(where(shares >= row.floor, shares, 0.0) * row.peak_weight, int64)


@function
def _histogram(row: Row, low: int, high: int, shift: int, counts: Pointer, weights: Pointer) -> None:
    """Count and weigh the tokens whose keys are from `low` to `high`, in bins of 2**shift keys."""
    for i in range(BINS):
        counts[i] = 0
        weights[i] = 0
    lane_keys = local(int32, PANEL)
    lane_weights = local(int64, PANEL)
    for start in range(0, row.width, PANEL):
        logits = _panel(row, start)
        keys = _keys(logits)
        if reduce_max(where(keys <= high, keys, LOWEST_KEY)) < low:
            continue
        store(lane_keys, keys)
        store(lane_weights, _weights(row, logits))
        for lane in range(PANEL):
            if lane_weights[lane] and low <= lane_keys[lane] <= high:
                index = (lane_keys[lane] - low) >> shift
                counts[index] += 1
                weights[index] += lane_weights[lane]


@function
def _search(row: Row, target: int, by_count: bool, histograms: Pointer) -> Edge:
    """The place just after the token with which the running count, or weight, comes to exceed `target`.

    `histograms` starts with the counts and weights of the whole row, and has room for finer ones after them.
    """
    counts = histograms
    low = LOWEST_KEY + 0
    shift = 32 - DIGIT_BITS
    before = 0
    while True:
        weights = counts + BINS
        measures = counts if by_count else weights
        index = BINS - 1
        while index > 0 and target >= measures[index]:
            target -= measures[index]
            before += weights[index]
            index -= 1
        low += index << shift
        high = low + (1 << shift) - 1
        if shift == 0 or counts[index] <= 1:  # the bin's tokens are alike
            each = max(weights[index] // max(counts[index], 1), 1)
            ties = (target if by_count else target // each) + 1
            return Edge(low, high, ties, each, before + ties * each)
        shift = max(shift - DIGIT_BITS, 0)
        counts = histograms + 2 * BINS
        _histogram(row, low, high, shift, counts, counts + BINS)


@function
def _weight_of(row: Row) -> int:
    total = 0
    for start in range(0, row.width, PANEL):
        total += reduce_sum(_weights(row, _panel(row, start)))
    return total


@function
def _walk(row: Row, edge: Edge, target: int, only_ties: bool) -> int:
    """The token with which the weight before `edge`, in the vocabulary's order, comes to exceed `target`."""
    lane_keys = local(int32, PANEL)
    lane_weights = local(int64, PANEL)
    ties = edge.ties
    for start in range(0, row.width, PANEL):
        logits = _panel(row, start)
        keys = _keys(logits)
        if reduce_max(keys) < edge.low:
            continue
        store(lane_keys, keys)
        store(lane_weights, _weights(row, logits))
        for lane in range(PANEL):
            if lane_keys[lane] > edge.high:
                target -= 0 if only_ties else lane_weights[lane]
            elif lane_keys[lane] >= edge.low and lane_weights[lane] and ties:
                target -= edge.tie_weight
                ties -= 1
            if target < 0:
                return start + lane
    return -1


@inline
def _point(uniform: float, weight: int) -> int:
    return min(int(uniform * weight), weight - 1)


@inline
def _changed(row: Row, logits: Pointer, width: int, floor: float) -> Row:
    return Row(logits, width, row.peak, row.scale, row.peak_weight, float32(floor))


@inline
def _share(top_p: float, weight: int) -> int:
    return min(max(math.ceil(top_p * weight), 1), weight)


@function
def _collect(row: Row, least: float, logits: Pointer, tokens: Pointer) -> int:
    """List the tokens whose logits are at least `least`, in order. Gives their count, or 0 if too many."""
    count = 0
    for start in range(0, row.width, PANEL):
        if reduce_max(_panel(row, start)) < least:
            continue
        if count + PANEL > SHORTLIST:
            return 0
        for token in range(start, min(start + PANEL, row.width)):
            logits[count] = row.logits[token]
            tokens[count] = token
            count += row.logits[token] >= least
    return count


@function
def _draw_ranked(row: Row, top_k: int, top_p: float, needed: int, uniform: float, histograms: Pointer) -> int:
    """`needed` is the weight that top-p must reach, or 0 if there is a top-k, which then decides that."""
    most = HIGHEST_WEIGHT + 0
    if top_p < 1 and row.floor > 0:  # top-p weighs the tokens that min-p then drops
        most = _weight_of(row)
        row = _changed(row, row.logits, row.width, 0.0)
    _histogram(row, LOWEST_KEY, HIGHEST_KEY, 32 - DIGIT_BITS, histograms, histograms + BINS)
    if not needed:
        count = 0
        for i in range(BINS):
            count += histograms[i]
        edge = _search(row, min(top_k, count) - 1, True, histograms)
        if top_p >= 1:
            return _walk(row, edge, _point(uniform, edge.weight), False)
        needed = _share(top_p, edge.weight)
    weight = min(_search(row, needed - 1, False, histograms).weight, most)
    edge = _search(row, _point(uniform, weight), False, histograms)
    return _walk(row, edge, (edge.ties - 1) * edge.tie_weight, True)


@function
def _draw(row: Row, top_k: int, top_p: float, uniform: float, histograms: Pointer) -> int:
    """Histograms are scalar work, so they are made of only the likeliest tokens, if those are enough."""
    if top_k >= row.width and top_p >= 1:
        everything = Edge(LOWEST_KEY + 0, LOWEST_KEY + 0, 0, 0, _weight_of(row))
        return _walk(row, everything, _point(uniform, everything.weight), False)
    needed = 0 if top_k < row.width else _share(top_p, _weight_of(_changed(row, row.logits, row.width, 0.0)))
    logits = cast(histograms + 4 * BINS, float32)
    tokens = cast(logits + SHORTLIST, int32)
    for depth in SHORTLIST_DEPTHS:
        count = _collect(row, row.peak - depth / row.scale, logits, tokens)
        if not count:
            break
        if _weight_of(_changed(row, logits, count, 0.0)) >= needed if needed else count >= top_k:
            shortlist = _changed(row, logits, count, row.floor)
            return tokens[_draw_ranked(shortlist, top_k, top_p, needed, uniform, histograms)]
    return _draw_ranked(row, top_k, top_p, needed, uniform, histograms)


@Kernel
def draw_tokens(a: ChoiceArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """`a.tokens` comes in with each row's maximum."""
    for index in range(first, last):
        draw = a.draws + index * DRAW_WORDS
        top_k = draw[1] + 0
        if top_k > 1 and a.tokens[index] >= 0:
            logits = a.logits + index * a.width
            peak = logits[a.tokens[index]]
            reals = cast(draw, float64)
            row = Row(logits, a.width, peak, cast(draw, float32)[0], a.peak_weight, float32(reals[2]))
            a.tokens[index] = _draw(row, top_k, reals[1], reals[3], cast(scratch, int64))
