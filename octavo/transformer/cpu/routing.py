"""Choosing each token's experts. A task is a token, so its bits cannot depend on its batch."""

import math

from numba import float32, float64, int32

from octavo.core.cpu.jit import Const, Kernel
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.simd import PANEL, astype, full, reduce_sum
from octavo.core.cpu.threads import Step
from octavo.core.cpu.vmath import exp
from octavo.transformer.args import RouteArgs
from octavo.transformer.cpu.logits import keep_likeliest, panel_of


def route(args: RouteArgs) -> list[Step]:
    return [Step(route_tokens[0], args, args.tokens, least=8)]


@Kernel
def route_tokens(a: RouteArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    pairs = cast(scratch, int32)  # an expert and its logit, for each place in the ranking
    ranked = cast(scratch, float32) + 1
    for token in range(first, last):
        logits = a.logits + token * a.experts
        keep_likeliest(logits, a.experts, a.top, pairs)
        peak = ranked[0]
        total = 0.0
        if a.renormalise:
            for place in range(a.top):
                total += math.exp(float64(ranked[2 * place] - peak))
        else:
            sums = full(PANEL, 0.0, float64)
            for start in range(0, a.experts, PANEL):
                sums = sums + astype(exp(panel_of(logits, a.experts, start) - peak), float64)
            total = reduce_sum(sums)
        for place in range(a.top):
            a.chosen[token * a.top + place] = pairs[2 * place]
            a.gates[token * a.top + place] = math.exp(float64(ranked[2 * place] - peak)) / total
