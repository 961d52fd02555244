"""Validation of the options that turn a dot product into a logit."""

import numpy as np

from octavo.attention.args import Scoring
from octavo.core import checks
from octavo.core.dispatch import Call
from octavo.core.dtypes import FLOATS
from octavo.core.records import NO_HEADS, Array, ArrayLike, Heads, heads


def plain_scoring(
    op: str, head_dim: int, scale: float | None, softcap: float | None, causal: bool, window: int | None
) -> Scoring:
    """The options that are numbers or flags, checked."""
    causal = checks.flag(op, "causal", causal)
    if window is not None and not causal:
        raise ValueError(f"{op}: window needs causal=True")
    return Scoring(
        scale=head_dim**-0.5 if scale is None else checks.real(op, "scale", scale),
        softcap=0.0 if softcap is None else checks.real(op, "softcap", softcap, 0),
        causal=causal,
        window=0 if window is None else checks.integer(op, "window", window, 1),
    )


def within_held_window(op: str, scoring: Scoring, held: int) -> Scoring:
    """`scoring` for a cache that holds only a window, which is then the default."""
    if not scoring.causal:
        raise ValueError(f"{op}: the cache holds only a window of {held}, which needs causal=True")
    if scoring.window > held:
        raise ValueError(f"{op}: the cache holds only a window of {held}; got window={scoring.window}")
    return scoring._replace(window=scoring.window or held)


def with_head_terms(
    call: Call,
    scoring: Scoring,
    batch: int,
    n_heads: int,
    alibi_slopes: ArrayLike | None,
    sinks: ArrayLike | None,
) -> Scoring:
    """`scoring` with the arrays that have a term for each head, as contiguous float32."""
    if alibi_slopes is not None:
        slopes = call.floats("alibi_slopes", alibi_slopes)
        if slopes.shape not in ((n_heads,), (batch, n_heads)):
            raise ValueError(
                f"{call.op}: alibi_slopes must have shape {(n_heads,)} or {(batch, n_heads)}; "
                f"got {slopes.shape}"
            )
        scoring = scoring._replace(slopes=_float32(slopes), slopes_stride=n_heads * (slopes.ndim - 1))
    if sinks is not None:
        scoring = scoring._replace(sinks=_float32(call.floats("sinks", sinks, (n_heads,))))
    return scoring


def _float32(array: Array) -> Array:
    return array.astype(np.float32, order="C", copy=False)


def checked_mask(
    call: Call, mask: ArrayLike | None, shape: tuple[int, int, int, int], wider: bool = False
) -> Heads:
    """A mask that broadcasts to (batch, n_heads, queries, keys); if `wider`, it may have spare keys."""
    if mask is None:
        return NO_HEADS
    mask = call.array("mask", mask)
    if mask.dtype != bool and mask.dtype not in FLOATS:
        raise TypeError(f"{call.op}: mask must be bool or float; got {mask.dtype}")
    given = (1,) * (4 - mask.ndim) + mask.shape
    wanted = (*shape[:3], max(shape[3], given[-1]) if wider else shape[3])
    if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(given, wanted, strict=True)):
        raise ValueError(
            f"{call.op}: mask must broadcast to (batch, n_heads, queries, keys) = {shape}; got {mask.shape}"
        )
    return heads(mask.reshape(given).transpose(0, 2, 1, 3))
