"""Editing and rating rows of logits on the device that holds them, so that they never have to leave it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo.core.device import Device, Step
from octavo.core.records import Array
from octavo.transformer.args import EditArgs, RatingArgs
from octavo.transformer.kernels import kernels_for


class Ratings(NamedTuple):
    """For each row, a given token and then the likeliest in order. All are NaN where a row has no softmax."""

    tokens: np.ndarray  # (rows, 1 + top) int32
    logprobs: np.ndarray  # (rows, 1 + top) float64


def packed_edits(rows: Sequence[np.ndarray]) -> np.ndarray:
    """The int32 words that `edit_steps` takes, from an array of EDITs for each row."""
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return np.concatenate([offsets, *(edits.view(np.int32) for edits in rows)])


def edit_steps(device: Device, logits: Array, edits: Array, out: Array) -> list[Step]:
    """The steps that copy contiguous (rows, width) float32 `logits` to `out`, with `packed_edits` applied."""
    return kernels_for(device).edit(EditArgs(logits, out, edits, *logits.shape))


def rating_words(top: int) -> int:
    """Of a row's rating."""
    return 2 * (2 + top)


def rating_steps(device: Device, logits: Array, tokens: Array, top: int, out: Array) -> list[Step]:
    """The steps that rate `tokens`, (rows,) int32, and the `top` likeliest of each row of `logits`.

    They fill `out`, (rows, rating_words(top)) int32, for `read_ratings`.
    """
    rows, width = logits.shape
    return kernels_for(device).rate(RatingArgs(logits, tokens, out, rows, width, top))


def read_ratings(words: np.ndarray) -> Ratings:
    """From a copy, in host memory, of what `rating_steps` wrote."""
    floats = words.view(np.float32)
    peaks = floats[:, :1].astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        logprobs = floats[:, 3::2] - peaks - np.log(floats[:, 1:2], dtype=np.float64)
    return Ratings(words[:, 2::2], np.where(np.isfinite(peaks), logprobs, np.nan))
