"""Capping, editing and rating rows of logits. A task is a row, or for the cap a panel."""

import math

from numba import float32, float64

from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.pointers import Pointer, cast, local
from octavo.core.cpu.simd import (
    PANEL,
    Tile,
    astype,
    full,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    store,
    where,
)
from octavo.core.cpu.threads import Step
from octavo.core.cpu.vmath import exp, tanh
from octavo.transformer.args import EDIT_WORDS, CapArgs, EditArgs, RatingArgs


def cap(args: CapArgs) -> list[Step]:
    return [Step(cap_panels[0], args, ceil_div(args.size, PANEL), least=512)]


def edit(args: EditArgs) -> list[Step]:
    return [Step(edit_rows[0], args, args.rows)]


def rate(args: RatingArgs) -> list[Step]:
    return [Step(rate_rows[0], args, args.rows)]


@inline
def panel_of(logits: Pointer, width: int, start: int) -> Tile:
    """PANEL logits, and -inf past the row's end. Adding zero makes -0.0 tie with 0.0."""
    if start + PANEL <= width:
        return load(logits + start, PANEL) + 0.0
    padded = local(float32, PANEL)
    store(padded, full(PANEL, -math.inf, float32))
    for i in range(width - start):
        padded[i] = logits[start + i]
    return load(padded, PANEL) + 0.0


@Kernel
def cap_panels(a: CapArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    tail = cast(scratch, float32)
    for start in range(first * PANEL, last * PANEL, PANEL):
        capped = tanh(panel_of(a.logits, a.size, start) / a.cap) * a.cap
        if start + PANEL <= a.size:
            store(a.logits + start, capped)
        else:
            store(tail, capped)
            for i in range(a.size - start):
                a.logits[start + i] = tail[i]


@Kernel
def edit_rows(a: EditArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    for row in range(first, last):
        logits = a.logits + row * a.width
        out = a.out + row * a.width
        for i in range(a.width):
            out[i] = logits[i]
        for index in range(a.edits[row], a.edits[row + 1]):
            words = a.edits + (a.rows + 1 + index * EDIT_WORDS)
            token = words[0]
            reals = cast(words, float32)
            biased = logits[token] + reals[1]
            out[token] = biased * reals[2] if biased < 0 else biased / reals[2]


@function
def keep_likeliest(logits: Pointer, width: int, top: int, pairs: Pointer) -> None:
    """Fill `top` pairs of an id and its logit, in rank order, by insertion."""
    values = cast(pairs, float32) + 1
    kept = 0
    for start in range(0, width, PANEL):
        if kept == top and reduce_max(panel_of(logits, width, start)) <= values[2 * (top - 1)]:
            continue
        for token in range(start, min(start + PANEL, width)):
            place = kept
            while place and logits[token] > values[2 * (place - 1)]:
                place -= 1
            if place == top:
                continue
            kept = min(kept + 1, top)
            for word in range(2 * kept - 1, 2 * place + 1, -1):
                pairs[word] = pairs[word - 2]
            pairs[2 * place] = token
            values[2 * place] = logits[token]


@Kernel
def rate_rows(a: RatingArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    for row in range(first, last):
        logits = a.logits + row * a.width
        peaks = full(PANEL, -math.inf, float32)
        for start in range(0, a.width, PANEL):
            values = panel_of(logits, a.width, start)
            peaks = maximum(peaks, where(values == values, values, math.inf))
        peak = reduce_max(peaks)
        sums = full(PANEL, 0.0, float64)
        for start in range(0, a.width, PANEL):
            sums = sums + astype(exp(panel_of(logits, a.width, start) - peak), float64)
        out = a.out + row * 2 * (2 + a.top)
        reals = cast(out, float32)
        reals[0] = peak
        reals[1] = reduce_sum(sums)
        out[2] = a.tokens[row]
        reals[3] = logits[max(a.tokens[row], 0)]
        if a.top:
            keep_likeliest(logits, a.width, a.top, out + 4)
