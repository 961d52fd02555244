"""The text that a model is calibrated on: its own, written from a fixed seed, or the user's."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TypeAlias

import numpy as np

from octavo.checkpoints.text import Vocabulary
from octavo.core.arithmetic import ceil_div
from octavo.engine.engine import Engine
from octavo.engine.progress import with_progress
from octavo.engine.request import Options
from octavo.models.architecture import Architecture

Texts: TypeAlias = list[list[int]]  # token ids

SEED = 0
WRITTEN_TEXTS = 32
WRITTEN_LENGTH = 256
CHAT_EVERY = 4  # one text in this many starts as a user's turn, if the model has a chat template
CACHE_BYTES = 256 << 20  # of the texts that are written at once; or a third of the weights, if that is more
PROBES = 2  # texts that tell how much each matrix matters; or more, if they are short
PROBE_LENGTH = 128
GIVEN_LENGTH = 512  # of the pieces that the user's texts are cut into
GIVEN_TOKENS = 16384  # at most; a layer's inputs for all of them are in memory at once


def checked_calibration(op: str, calibration: object) -> list[str] | str | None:
    """ "auto", None, or a list of texts."""
    if calibration is None or (isinstance(calibration, str) and calibration == "auto"):
        return calibration
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Sequence):
        raise TypeError(f"{op}: calibration must be 'auto', None or a list of texts; got {calibration!r:.80}")
    for index, text in enumerate(calibration):
        if not isinstance(text, str):
            raise TypeError(f"{op}: calibration[{index}] must be a str; got {type(text).__name__}")
    if not any(calibration):
        raise ValueError(f"{op}: calibration has no text; pass None for plain rounding")
    return list(calibration)


def given_samples(op: str, texts: list[str], architecture: Architecture, vocabulary: Vocabulary) -> Texts:
    """The texts in pieces. If they are too many, some are taken at random, from a fixed seed."""
    opening = _opening(op, vocabulary)
    room = max(min(GIVEN_LENGTH, architecture.context) - len(opening), 1)
    pieces = []
    for text in texts:
        ids = vocabulary.encode(op, text)[len(opening) :]
        if max(ids, default=0) >= architecture.vocab:
            raise ValueError(f"{op}: calibration has the token {max(ids)}, which the model lacks")
        pieces += [opening + ids[start : start + room] for start in range(0, len(ids), room)]
    if not pieces:
        raise ValueError(f"{op}: calibration has no tokens; pass None for plain rounding")
    shuffled = [pieces[index] for index in np.random.default_rng(SEED).permutation(len(pieces))]
    return _first(shuffled, GIVEN_TOKENS)


def probes_among(samples: Texts) -> Texts:
    return _first([text[:PROBE_LENGTH] for text in samples], PROBES * PROBE_LENGTH)


def written_samples(op: str, writer: Engine, probes_only: bool, progress: bool) -> Texts:
    """What `writer` says at temperature 1, after a random token or at the start of a user's turn."""
    a = writer.architecture
    opening = _opening(op, writer.vocabulary)
    chat = _chat_opening(op, writer.vocabulary)
    count = PROBES if probes_only else WRITTEN_TEXTS
    length = min(PROBE_LENGTH if probes_only else WRITTEN_LENGTH, a.context)
    requests = []
    for index, token in enumerate(np.random.default_rng(SEED).integers(a.vocab, size=count).tolist()):
        in_chat = index % CHAT_EVERY == 0 and 0 < len(chat) < length // 2
        prompt = chat if in_chat else [*opening, token][-length:]
        options = Options(
            length - len(prompt), temperature=1.0, seed=SEED + index, stop_at_eos=False, speculate=False
        )
        requests += writer.order(op, prompt, options).requests

    token_bytes = 2 * a.n_layers * a.n_kv_heads * a.head_dim * writer.network.kv_dtype.itemsize
    rounds = ceil_div(count * length * token_bytes, max(CACHE_BYTES, writer.nbytes // 3))
    batches = [requests[first::rounds] for first in range(min(rounds, count))]
    for batch in with_progress(batches, "writing samples", progress, "batches"):
        writer.finish(op, batch)
    return [[*request.prompt, *request.tokens] for request in requests]


def _first(pieces: Texts, tokens: int) -> Texts:
    """As many of them as have no more than `tokens` in all."""
    return pieces[: np.searchsorted(np.cumsum(list(map(len, pieces))), tokens, side="right")]


def _opening(op: str, vocabulary: Vocabulary) -> list[int]:
    """What the tokenizer puts before every text."""
    if not vocabulary.has_tokenizer:
        return []
    return _shared_start(*(vocabulary.encode(op, text) for text in ("", "a")))


def _chat_opening(op: str, vocabulary: Vocabulary) -> list[int]:
    """What comes before the words of a user's first message."""
    try:
        return _shared_start(*(vocabulary.encode(op, text, chat=True) for text in ("a", "1")))
    except ValueError:  # there is no tokenizer, or no template that takes a lone message
        return []


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
