"""How well a model predicts a text, and how far its predictions are from another model's."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octavo.checkpoints.text import Vocabulary
from octavo.core import checks
from octavo.engine.model import Model, engine_of
from octavo.models.architecture import Architecture

DEFAULT_WINDOW = 512
PASS_TOKENS = 128  # whose logits are in memory at a time
BYTE_ORDER_MARKS = (  # UTF-32's first: one of them starts with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class Scores(NamedTuple):
    """Means over the predicted tokens. KL is in nats, of the model from the reference."""

    predicted: int
    perplexity: float
    reference_perplexity: float | None = None
    mean_kl: float | None = None
    same_top_token: float | None = None


class Outline(NamedTuple):
    """What is known of a model before its weights are read."""

    vocabulary: Vocabulary
    architecture: Architecture


def read_text(op: str, path: Path) -> str:
    """UTF-8, or what a byte-order mark says. Line ends become \\n, so that a score is the same anywhere."""
    data = path.read_bytes()
    encoding = next((name for marks, name in BYTE_ORDER_MARKS if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{op}: {path}, line {line}, is not {encoding.upper()}; save it as UTF-8") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")  # DOS's end-of-file mark
    if "\0" in text:
        raise ValueError(f"{op}: {path} has NUL bytes, so it is not plain text; save it as UTF-8")
    return text


def checked_text(
    op: str, models: Sequence[Outline], text: str, max_tokens: int | None, window: int | None
) -> tuple[list[int], int]:
    """The ids to score and the length of a window, which must suit all the models."""
    ids, *others = (model.vocabulary.encode(op, text) for model in models)
    if len({model.architecture.vocab for model in models}) > 1 or any(other != ids for other in others):
        raise ValueError(f"{op}: the two models have different vocabularies, so they cannot be compared")
    ids = ids[: None if max_tokens is None else checks.integer(op, "the number of tokens", max_tokens, 2)]
    if len(ids) < 2:
        raise ValueError(f"{op}: the text must have at least 2 tokens; got {len(ids)}")
    context = min(model.architecture.context for model in models)
    window = min(DEFAULT_WINDOW, context) if window is None else window
    return ids, checks.integer(op, "the window", window, 2, context)


def evaluate(
    op: str, model: Model, reference: Model | None, text: str, max_tokens: int | None, window: int | None
) -> Scores:
    """Predict each token but the first, in windows that do not overlap. Each starts with the BOS, if any."""
    engines = [engine_of(one) for one in (model, reference) if one is not None]
    outlines = [Outline(engine.vocabulary, engine.architecture) for engine in engines]
    ids, window = checked_text(op, outlines, text, max_tokens, window)
    bos = ids[:1] if model.encode("")[:1] == ids[:1] else []

    ours = _log_probabilities(op, model, ids[:-1], bos, window)
    theirs = None if reference is None else _log_probabilities(op, reference, ids[:-1], bos, window)
    loss = reference_loss = kl = same = 0.0
    for target in ids[1:]:
        log_q = next(ours)
        loss -= log_q[target]
        if theirs is not None:
            log_p = next(theirs)
            reference_loss -= log_p[target]
            kl += np.sum(np.exp(log_p) * (log_p - log_q))
            same += log_p.argmax() == log_q.argmax()
    n = len(ids) - 1
    with np.errstate(over="ignore"):
        perplexity, reference_perplexity = np.exp([loss / n, reference_loss / n]).tolist()
    return Scores(n, perplexity, reference_perplexity, kl / n, same / n) if theirs else Scores(n, perplexity)


def _log_probabilities(
    op: str, model: Model, ids: list[int], bos: list[int], window: int
) -> Iterator[np.ndarray]:
    """For each of `ids`, of the token after it, in float64."""
    cache, start = model.new_cache(window, sliding=False), 0
    while start < len(ids):
        if cache.lengths[0] == window:
            cache.truncate(len(bos))
        stop = start + min(PASS_TOKENS, window - int(cache.lengths[0]))
        for position, logits in enumerate(model.logits(ids[start:stop], cache=cache), start):
            if not np.isfinite(logits).all():
                raise FloatingPointError(
                    f"{op}: the logits after token {position} are NaN or infinite; try a float32 cache"
                )
            shifted = logits.astype(np.float64) - logits.max()
            yield shifted - np.log(np.exp(shifted).sum())
        start = stop
