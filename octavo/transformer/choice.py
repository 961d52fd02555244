"""Choosing a token from each row of logits, on the device that holds them.

A token's weight is exp((logit - peak) / temperature), held as an integer, so that sums are exact and their
order cannot matter. Tokens are ranked by logit, and then by index. Top-k keeps the first k, and top-p the
fewest of those that reach p of their weight. Min-p then drops those that weigh less than its share of the
first. The row's random number picks a point on the kept weights, laid end to end: in rank order under top-p,
and otherwise in the order of the vocabulary.

Nothing is sorted. Top-k, top-p and the draw each ask where in the ranking a running sum passes a target. A
radix search answers that: a histogram of the logits' leading bits finds the bin, and finer ones follow.
"""

import numpy as np

from octavo.core.device import Step, Workspace
from octavo.core.records import Array
from octavo.transformer.args import ChoiceArgs
from octavo.transformer.kernels import kernels_for

WEIGHT_BITS = 40  # a token less likely than 2**-40 of the likeliest is never drawn
NO_TOP_K = 2**31 - 1
GREEDY = (1.0, 1, 1.0, 0.0, 0.0)  # as a DRAW


def searches_for(top_k: int, top_p: float) -> int:
    """The radix searches that a row with these settings takes."""
    return 0 if top_k == 1 else (top_k != NO_TOP_K) + 2 * (top_p < 1)


def scale_for(temperature: float) -> float:
    """1 / temperature, kept a normal float32 so that it makes no NaN of zero or infinity."""
    limits = np.finfo(np.float32)
    return min(max(1 / temperature, float(limits.tiny)), float(limits.max))


def choice_steps(
    workspace: Workspace, logits: Array, tokens: Array, draws: Array | None = None, searches: int = 0
) -> list[Step]:
    """The steps that fill `tokens`, (rows,) int32, from contiguous (rows, width) float32 `logits`.

    `draws` is the int32 view of a DRAW for each row, aligned to 8 bytes, and is read when the steps run. No
    row of it may take more than `searches` searches. Without it, every row gets its first maximum.
    """
    rows, width = logits.shape
    bits = min(WEIGHT_BITS, 62 - width.bit_length())  # a row's sum must fit 63 bits
    args = ChoiceArgs(logits, draws, tokens, rows, width, 2.0**bits)
    return kernels_for(workspace.device).choose(workspace, args, searches)
