"""Guessing with a smaller model, on a cache that is borrowed from it."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from octavo.engine.costs import Workload
from octavo.engine.lookup import Guess, Record
from octavo.engine.network import Network, Segment
from octavo.engine.ranks import Links
from octavo.engine.token_cache import TokenCache

LEVELS = 8  # of a draft's confidence, each with a record of its own
FIRST_HOPE = 0.65  # that a draft's next guess is right, until a request's own record says more
RECOVERY = 0.995  # what is left of that record after each pass, so that a draft that missed is tried again


class Draft(Protocol):
    """The engine of a draft model."""

    network: Network

    def lend_cache(self, op: str) -> TokenCache | None: ...

    def take_back(self, cache: TokenCache) -> None: ...


@dataclass(eq=False)
class Drafted:
    """One request's dealings with its draft."""

    prompt: list[int]
    answer: list[int]  # the request's own list, which grows
    most: int  # tokens that the text may reach
    row: int | None = None  # in the draft's cache
    start: int = 0  # the length of the text that `guessed` follow
    guessed: list[tuple[int, int]] = field(default_factory=list)  # each token, and its level of confidence
    overall: Record = field(default_factory=Record)
    by_level: list[Record] = field(default_factory=lambda: [Record() for _ in range(LEVELS)])

    @property
    def length(self) -> int:
        """Of the text."""
        return len(self.prompt) + len(self.answer)

    def renewed_hope(self) -> float:
        """The chance of a guess that has yet to be made. Each time that it is asked for, the record fades."""
        self.overall.fade(RECOVERY)
        return self.overall.chance(FIRST_HOPE)

    def text_from(self, start: int) -> list[int]:
        return self.prompt[start:] + self.answer[max(start - len(self.prompt), 0) :]


class Drafter:
    """One draft model at work for one scheduler. It always guesses its likeliest token."""

    def __init__(self, draft: Draft, cache: TokenCache, links: Links | None) -> None:
        """`links` are the main model's."""
        self._draft = draft
        self._cache = cache
        self._links = links
        self.workload = Workload(cache.network)

    def can_guess(self, drafted: Drafted) -> bool:
        """Whether the draft is still on its device, and has room for the text and its guesses."""
        cache = self._cache
        if self._draft.network is not cache.network:
            return False
        fits = drafted.length + len(drafted.guessed) <= cache.limits.capacity
        return fits and (drafted.row is not None or cache.can_open(self._most(drafted)))

    def settle(self, drafted: Drafted) -> None:
        """Learn from the tokens that have come since the last guesses, and drop the wrong ones."""
        if drafted.row is None or not drafted.guessed:
            return
        right = drafted.start
        for (guess, level), token in zip(drafted.guessed, drafted.text_from(right), strict=False):
            drafted.overall.add(guess == token)
            drafted.by_level[level].add(guess == token)
            if guess != token:
                break
            right += 1
        drafted.guessed.clear()
        self._cache.cut(drafted.row, min(right, drafted.length - 1))
        self._cache.keep(drafted.row, drafted.prompt, drafted.answer)

    def guess(self, op: str, texts: dict[int, Drafted]) -> dict[int, Guess]:
        """One more token for each text that has room, in one pass of the draft."""
        cache = self._cache
        segments = {key: self._segment(op, text) for key, text in texts.items() if self.can_guess(text)}
        if not segments:
            return {}
        cache.make_room(list(segments.values()))
        found = [_likeliest(row) for row in cache.network.logits(op, cache.cache, list(segments.values()))]
        if self._links is not None:  # ranks must guess alike, even if their own drafts round differently
            found = self._links.world.exchange(found)[0]
        guesses = {}
        for key, (token, level) in zip(segments, found, strict=True):
            texts[key].guessed.append((token, level))
            guesses[key] = Guess(token, texts[key].by_level[level].chance(_first_odds(level)))
        return guesses

    def release(self, drafted: Drafted) -> None:
        """Let go of a request's row."""
        if drafted.row is not None:
            self.settle(drafted)
            self._cache.close(drafted.row)

    def close(self) -> None:
        """Give the cache back, once every request has been released."""
        self._draft.take_back(self._cache)

    def _most(self, drafted: Drafted) -> int:
        return min(drafted.most, self._cache.limits.capacity)

    def _segment(self, op: str, drafted: Drafted) -> Segment:
        """What the draft has not seen: its own last guess, or else the last chunk of the text."""
        cache = self._cache
        if drafted.row is None:
            drafted.row = cache.open(drafted.length, self._most(drafted))
            cache.reuse(drafted.row, drafted.text_from(0))
        if drafted.guessed:
            return Segment(drafted.row, [drafted.guessed[-1][0]], 1)
        drafted.start = drafted.length
        rest = drafted.text_from(cache.length(drafted.row))
        chunk = cache.limits.chunk
        ahead = (len(rest) - 1) // chunk * chunk
        for start in range(0, ahead, chunk):  # in chunks, since a window needs room for all of a segment
            segments = [Segment(drafted.row, rest[start : start + chunk], 0)]
            cache.make_room(segments)
            cache.network.logits(op, cache.cache, segments)
            cache.keep(drafted.row, drafted.prompt, drafted.answer)
        return Segment(drafted.row, rest[ahead:], 1)


def _likeliest(logits: np.ndarray) -> tuple[int, int]:
    """The token, and the level of its probability."""
    token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        return token, 0
    return token, min(int(LEVELS / np.exp(logits - logits[token]).sum()), LEVELS - 1)


def _first_odds(level: int) -> float:
    """A large model agrees with a small one somewhat more often than the small one expects."""
    return 0.2 + 0.8 * (level + 0.5) / LEVELS
