"""A request's answer as its tokens come: text or ids, less whatever is or may become a stop string."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from octavo.checkpoints.detokenizer import Detokenizer

Answer: TypeAlias = str | list[int]  # ids for a prompt of ids, and otherwise text


@dataclass(frozen=True)
class Completion:
    """An answer, with all that is known about it.

    text: without the stop string and what follows it. None if the model has no tokenizer.
    ids: every new token, those that spell a stop string too, but not the end-of-sequence token.
    finish_reason: "stop" at the end-of-sequence token or a stop string, and "length" at `max_new_tokens`.
    prompt_tokens: how many the prompt has.
    cached_tokens: how many of those were taken from earlier requests rather than computed.
    logprobs: the natural logarithm of the probability of each of `ids`, or None unless they were asked for.
        They are the model's own, before any penalty, bias, processor or temperature.
    top_logprobs: for each of `ids`, those of the likeliest tokens by their id, the likeliest first; or None.
    """

    text: str | None
    ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None


def checked_stops(op: str, stop: str | Sequence[str] | None) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) for text in stops):
        raise TypeError(f"{op}: stop must be a string or a list of strings; got {stop!r:.80}")
    if "" in stops:
        raise ValueError(f"{op}: a stop string cannot be empty")
    return list(stops)


class Transcript:
    """Text is released once no stop string can begin in it, and a token once all its text has been."""

    def __init__(self, detokenizer: Detokenizer, stops: list[str]) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._pieces: list[str] = []
        self._released = 0  # characters
        self._held = ""
        self._unspelled: list[int] = []  # tokens that have made no text yet
        self._spelled: deque[tuple[int, int]] = deque()  # tokens that are held, and where their text ends
        self.stopped = False

    @property
    def text(self) -> str:
        """All that has been released."""
        return "".join(self._pieces)

    def add(self, token: int | None, last: bool) -> tuple[str, list[int]]:
        """Take the next token, if there is one, and return the text and the tokens that are now released."""
        new = ""
        if token is not None:
            self._unspelled.append(token)
            new = self._detokenizer.add(token)
        if last:
            new += self._detokenizer.flush()
        self._held += new
        if new or last:
            end = self._released + len(self._held)
            self._spelled.extend((unspelled, end) for unspelled in self._unspelled)
            self._unspelled.clear()

        found = [start for stop in self._stops if (start := self._held.find(stop)) >= 0]
        self.stopped = bool(found)
        count = min(found) if found else len(self._held) if last else self._safe_length()
        piece = self._held[:count]
        self._held = self._held[count:]
        self._pieces.append(piece)
        self._released += count
        tokens = []
        while self._spelled and self._spelled[0][1] <= self._released:
            tokens.append(self._spelled.popleft()[0])
        return piece, tokens

    def _safe_length(self) -> int:
        """Of the held text, up to where a stop string may have begun."""
        held = self._held
        starts = (i for i in range(len(held)) for stop in self._stops if stop.startswith(held[i:]))
        return next(starts, len(held))
