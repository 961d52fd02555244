"""Rounding a weight so that its products with sample inputs change the least: GPTQ (Frantar et al., 2022).

With H = X.T @ X of the samples, a row's error e costs e @ H @ e. Write H = R.T @ R, with R upper triangular,
and that is the sum over columns j of R[j, j]**2 * (e[j] + R[j, j + 1:] @ e[j + 1:] / R[j, j])**2. So columns
are rounded from the last to the first, each towards the target that makes its own term zero (the LDLQ form of
Chee et al., 2023). It takes one factorisation and no inverse.

All of this runs on the host, in NumPy's BLAS and one CPU kernel, whichever device the weight is for.
"""

from typing import NamedTuple

import numpy as np

from octavo.core.arithmetic import round_up
from octavo.core.cpu.device import CPU
from octavo.core.dtypes import CODES, FLOAT32, FLOAT64
from octavo.core.forking import LOADING
from octavo.quant.args import OVERSHOOTS
from octavo.quant.packing import Parts
from octavo.quant.rotation import RUN, rotate, unrotate

BLOCK = 128  # columns that get the feedback of all those rounded so far in one matrix product
PANEL = 256  # rows of H that are factorised or reordered together
CHUNK_ROWS = 4096 - 64  # rounded at a time. A power of two would put every column in the same cache sets
LARGEST_EXPONENT = 30  # of the inputs, once scaled: their squares neither overflow nor vanish in float32
# One input can have 1e7 times the power of the rest, whose share of H then drowns in float32's rounding. So
# the diagonal also grows by a fraction of itself: the first of these with which H can be factorised.
SAFETY_MARGINS = (1e-5, 1e-3, 1e-1)
# A group's value of largest magnitude is tried at those of the plain search's overshoots that do not clip.
TRIED_OVERSHOOTS = np.array(OVERSHOOTS[:12], np.float32)


class Feedback(NamedTuple):
    """How the columns of a weight make up for each other's errors. The rest follow `order`."""

    order: np.ndarray  # (k,): the columns, of which the last is rounded first
    spans: list[range]  # the columns that are rounded together: a group, or BLOCK if a row has one scale
    matrix: np.ndarray  # (k, k): R[j, i] / R[j, j]. Nothing below the diagonal is read
    costs: np.ndarray  # (k,): R[j, j]**2


def hessian_of(op: str, x: np.ndarray, overwrite: bool = False) -> np.ndarray:
    """A multiple of x.T @ x that float32 can hold, for (tokens, k) floats of any size."""
    x = x if x.dtype == FLOAT64 else x.astype(FLOAT32, copy=not overwrite)
    largest = max(-x.min(initial=0), x.max(initial=0))
    if not np.isfinite(largest):
        token = np.flatnonzero(~np.isfinite(x).all(axis=1))[0]
        raise ValueError(f"{op}: inputs must be finite; token {token} has NaN or infinity")
    scaled = np.ldexp(x, LARGEST_EXPONENT - np.frexp(largest)[1], out=x if x.dtype == FLOAT32 else None)
    scaled = scaled.astype(FLOAT32, copy=False)
    return scaled.T @ scaled  # NumPy sees the symmetry, and does half the work


def damping_for(k: int, tokens: int | None) -> float:
    """For a weight whose later inputs will be like its samples."""
    return 0.02 + (min(0.1 * k / tokens, 1.0) if tokens else 0.0)


def calibrated(op: str, w: np.ndarray, plain: Parts, hessian: np.ndarray, damping: float) -> Parts:
    """`w` rounded again, to the format of `plain`, which is its plain rounding.

    `damping` times the median input's power is added to every input's. That keeps H from being singular, and
    says how far later inputs may stray from the samples.
    """
    format = plain.format
    if not np.isfinite(hessian).all():
        raise ValueError(f"{op}: the products of the inputs must be finite in float32; got NaN or infinity")
    if not w.size or not hessian.diagonal().max() > 0:
        return plain
    feedback = _feedback(op, hessian, damping, format.group_size, format.rotated)
    codes = np.empty_like(plain.codes)
    scales = np.empty_like(plain.scales)
    for start in range(0, len(w), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        floats = rotate(w[rows]) if format.rotated else w[rows]
        with np.errstate(over="ignore", invalid="ignore"):
            codes[rows], scales[rows] = _round_rows(floats, feedback, _rows_of(plain, rows))
    return _mixed(np.isfinite(scales).all(axis=1), Parts(format, codes, scales), plain)


def better_rows(w: np.ndarray, hessian: np.ndarray, ours: Parts, plain: Parts) -> Parts:
    """Each row from the rounding whose outputs are closer on the samples. A tie goes to `plain`."""
    better = np.zeros(len(w), bool)
    for start in range(0, len(w), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        with np.errstate(over="ignore", invalid="ignore"):  # a cost that is NaN is not the lower
            errors = np.stack([w[rows].astype(FLOAT32) - _values(_rows_of(p, rows)) for p in (ours, plain)])
            errors /= np.abs(errors).max(axis=(0, 2), keepdims=True, initial=0)
            costs = np.sum(errors @ hessian * errors, axis=2, dtype=FLOAT64)
        better[rows] = costs[0] < costs[1]
    return _mixed(better, ours, plain)


def _rows_of(parts: Parts, rows: slice) -> Parts:
    return Parts(parts.format, parts.codes[rows], parts.scales[rows])


def _mixed(chosen: np.ndarray, ours: Parts, plain: Parts) -> Parts:
    """`ours`, in which the rows that are not `chosen` have been overwritten with those of `plain`."""
    ours.codes[~chosen] = plain.codes[~chosen]
    ours.scales[~chosen] = plain.scales[~chosen]
    return ours


def _values(parts: Parts) -> np.ndarray:
    k = parts.codes.shape[1]
    values = parts.codes * parts.scales.astype(FLOAT32).repeat(parts.format.group_size or k, axis=1)[:, :k]
    return unrotate(values) if parts.format.rotated else values


def _feedback(op: str, hessian: np.ndarray, damping: float, group: int | None, rotated: bool) -> Feedback:
    power = hessian.diagonal()
    floor = damping * np.median(power[power > 0])  # dead inputs may be the majority
    for margin in SAFETY_MARGINS:
        h = _rotated_both_ways(hessian) if rotated else hessian.astype(FLOAT32, order="C")
        np.fill_diagonal(h, h.diagonal() * (1 + margin) + floor)
        order, spans = _ordered(h.diagonal(), group)
        _reorder(h, order)
        try:
            _cholesky(h)
        except np.linalg.LinAlgError:
            continue
        pivots = h.diagonal().copy()
        h /= pivots[:, None]
        return Feedback(order, spans, h, np.square(pivots / pivots.max()))
    raise ValueError(f"{op}: the Hessian of the inputs is far from positive semidefinite")


def _rotated_both_ways(hessian: np.ndarray) -> np.ndarray:
    """The Hessian of the rotated inputs, with no second copy."""
    h = rotate(hessian)
    turn = rotate(np.eye(RUN, dtype=FLOAT32)).T
    for start in range(0, len(h) - RUN + 1, RUN):
        h[start : start + RUN] = turn @ h[start : start + RUN]
    return h


def _ordered(power: np.ndarray, group_size: int | None) -> tuple[np.ndarray, list[range]]:
    """Columns by rising power. A group's stay together, so that its scale is chosen with the feedback in."""
    k = len(power)
    if group_size is None:
        return np.argsort(power, kind="stable"), [range(at, min(at + BLOCK, k)) for at in range(0, k, BLOCK)]
    groups = [at + np.argsort(power[at : at + group_size], kind="stable") for at in range(0, k, group_size)]
    groups.sort(key=lambda columns: power[columns].mean())
    stops = np.cumsum([len(columns) for columns in groups]).tolist()
    return np.concatenate(groups), list(map(range, [0, *stops], stops))


def _reorder(h: np.ndarray, order: np.ndarray) -> None:
    """Put both the rows and the columns in `order`, in place."""
    panels = [slice(start, start + PANEL) for start in range(0, len(h), PANEL)]
    for panel in panels:
        h[panel] = h[panel].take(order, axis=1)
    for panel in panels:
        h[:, panel] = h[order, panel]


def _cholesky(h: np.ndarray) -> None:
    """Overwrite the upper triangle of `h` with R. NumPy's own would work on two copies in float64."""
    for start in range(0, len(h), PANEL):
        stop = start + PANEL
        rows = h[start:stop, start:]
        rows -= h[:start, start:stop].T @ h[:start, start:]
        corner = np.linalg.cholesky(rows[:, :PANEL].astype(FLOAT64))
        rows[:, PANEL:] = np.linalg.inv(corner).astype(FLOAT32) @ rows[:, PANEL:]
        rows[:, :PANEL] = corner.T


def _round_rows(w: np.ndarray, feedback: Feedback, plain: Parts) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the scales of some rows. A scale for a whole row stays as `plain` has it."""
    with LOADING:
        from octavo.quant.cpu.feedback import LANES, FeedbackArgs, round_with_feedback

    order, spans, matrix, costs = feedback
    format = plain.format
    n, k = w.shape
    lanes = round_up(n, LANES) | LANES  # an odd number of tasks, for the same reason as CHUNK_ROWS
    weights = np.zeros((k, lanes), FLOAT32)
    for start in range(0, n, LANES):  # in strips, which stay in the cache as they are transposed
        weights[:, start : min(start + LANES, n)] = w[start : start + LANES].take(order, axis=1).T
    errors = np.zeros_like(weights)
    codes = np.zeros((k, lanes), np.uint8)
    scales = np.zeros((plain.scales.shape[1], lanes), FLOAT32)
    scales[:, :n] = plain.scales.T
    trials = -(1 << (format.bits - 1)) - TRIED_OVERSHOOTS
    n_trials = len(trials) if format.group_size else 0
    scale_code = CODES[plain.scales.dtype]

    per_block = BLOCK // (format.group_size or BLOCK)
    for first in reversed(range(0, len(spans), per_block)):
        block = spans[first : first + per_block]
        start = block[0].start
        stop = block[-1].stop
        targets = matrix[start:stop, stop:] @ errors[stop:]
        targets += weights[start:stop]
        for span in reversed(block):
            own = slice(span.start, span.stop)
            target = targets[span.start - start : span.stop - start]
            target += matrix[own, span.stop : stop] @ errors[span.stop : stop]
            args = FeedbackArgs(
                weights[own], target, matrix[own, own].copy(), costs[own], trials,
                scales[order[span.start] // (format.group_size or k)], codes[own], errors[own],
                n_trials, len(span), lanes, format.bits, scale_code,
            )  # fmt: skip
            CPU.run(round_with_feedback(args))
    scales[0, ~np.isfinite(errors).all(axis=0)] = np.nan  # the feedback overflowed
    return codes[np.argsort(order), :n].T.view(np.int8), scales[:, :n].T
