"""The argument records that both back ends share. `cuda/args.cuh` mirrors them."""

from typing import NamedTuple

import numpy as np

from octavo.core.records import Floats, Ints, Matrix

COPY, RMS, LAYER = range(3)  # COPY only converts the dtype


class NormArgs(NamedTuple):
    """Each row of `out` is `sections` runs of `width`, normalised one by one, plus any `residual`.

    `out` may be `x`, or `residual`.
    """

    x: Matrix
    out: Matrix
    weight: Matrix
    bias: Matrix
    residual: Matrix
    picks: Ints  # the row of x for each row of out; without it, the same row
    rows: int
    sections: int
    width: int
    kind: int
    eps: float


# How one row's token is chosen. `scale` is 1 / temperature, `top_k` is 1 for a greedy row, and `uniform` is
# the row's random number, from 0 up to 1.
DRAW = np.dtype([("scale", "f4"), ("top_k", "i4"), ("top_p", "f8"), ("min_p", "f8"), ("uniform", "f8")])
DRAW_WORDS = DRAW.itemsize // 4
SEARCHES = 3  # at most, for one row: the edges of top-k and of top-p, and the draw among sorted tokens


class ChoiceArgs(NamedTuple):
    """A token for each row of logits: -1 if the row has NaN, or if its maximum is infinite."""

    logits: Floats  # (rows, width), contiguous
    draws: Ints  # a DRAW for each row; without them every row is greedy
    tokens: Ints
    rows: int
    width: int
    peak_weight: float  # the integer weight of the likeliest token, a power of two


# A change to one token's logit: the bias is added, and then the penalty divides it, or multiplies it if it is
# negative.
EDIT = np.dtype([("token", "i4"), ("bias", "f4"), ("penalty", "f4")])
EDIT_WORDS = EDIT.itemsize // 4


class EditArgs(NamedTuple):
    """`out` becomes a copy of `logits` with each row's edits, which name no token twice."""

    logits: Floats  # (rows, width), contiguous
    out: Floats
    edits: Ints  # rows + 1 offsets that bound each row's EDITs, and then the EDITs
    rows: int
    width: int


class RatingArgs(NamedTuple):
    """What the log-probabilities of a token of each row, and of the row's `top` likeliest, follow from.

    A row of `out` is 2 + top pairs of words: the peak and the sum of exp(logit - peak), and then an id and
    its logit for each of those tokens. The peak is not finite if the row has NaN.
    """

    logits: Floats  # (rows, width), contiguous
    tokens: Ints  # may be -1
    out: Ints
    rows: int
    width: int
    top: int  # at most `width`


class CapArgs(NamedTuple):
    """Each logit x becomes cap * tanh(x / cap), in place."""

    logits: Floats  # contiguous
    size: int
    cap: float


class RouteArgs(NamedTuple):
    """Each token's `top` experts, in the order of their logits, and the softmax of those logits.

    Of equal logits the first wins. Whatever they are, NaN included, a token's experts are valid and distinct.
    """

    logits: Floats  # (tokens, experts), contiguous
    chosen: Ints  # (tokens, top)
    gates: Floats  # (tokens, top)
    tokens: int
    experts: int
    top: int
    renormalise: int  # whether the softmax is over the chosen experts, rather than over all
