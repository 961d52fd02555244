"""Guessing from a request's own text: what followed its last few tokens before is likely to follow again."""

from collections.abc import Sequence
from typing import NamedTuple

# How often a guess is right, by the length of the match behind it, until a request's own record says more.
FIRST_ODDS = (0.0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.7, 0.7, *[0.85] * 8, 0.93)
KINDS = (0, 1, 2, 3, 4, 5, 5, 5, *[6] * 8, 7)  # lengths of one kind share a record
LONGEST = len(KINDS) - 1  # a longer match counts as this long
COPYING = 8  # a match this long is taken for a passage that is being copied
EDIT = 6  # the most tokens that an edit to such a passage puts in, or leaves out
REPEATS = 32  # the most later places that an edit is expected at
LEARNED = 32  # the most tokens that one update learns from; a prompt's others are only searched
LEAST_CHANCE = 0.18  # of a guess that is worth offering
CHARACTERS = 0x110000  # that Python has. A larger token id is guessed wrongly


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if the guesses before it are


class Record:
    """How guesses of one kind have fared lately."""

    TRUST = 4.0  # the guesses that the first odds count for
    FADING = 0.97  # what is left of the record after each guess

    def __init__(self) -> None:
        self._hits = 0.0
        self._tries = 0.0

    def chance(self, first_odds: float) -> float:
        return (self._hits + self.TRUST * first_odds) / (self._tries + self.TRUST)

    def add(self, hit: bool) -> None:
        self.fade(self.FADING)
        self._hits += hit
        self._tries += 1

    def fade(self, left: float) -> None:
        self._hits *= left
        self._tries *= left


class Lookup:
    """Follows one text. Each new token shows whether a guess would have hit, so learning costs no pass."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.added = 0  # tokens, since the prompt
        self._text = _spelled(prompt)  # a character for each token, for `str`'s fast searches
        self._records = [Record() for _ in range(KINDS[-1] + 1)]
        self._source = 0  # where the token to guess lies
        self._matched = 0  # tokens before it that match the end of the text
        self._edit: tuple[int, int] | None = None  # where a copy broke off: in its source, and in the text

    def extend(self, tokens: Sequence[int]) -> None:
        """Take in the text's next tokens."""
        if len(tokens) > LEARNED:
            self._text += _spelled(tokens[:-LEARNED])
            self._matched = 0
        for character in _spelled(tokens[-LEARNED:]):
            self._add(character)
        self.added += len(tokens)

    def guesses(self, most: int) -> list[Guess]:
        """Up to `most` next tokens."""
        following = self._text[self._source : self._source + most]
        guesses = []
        together = 1.0
        for i in range(most if self._matched else 0):
            length = min(self._matched + i, LONGEST)
            chance = self._records[KINDS[length]].chance(FIRST_ODDS[length])
            together *= chance
            if together < LEAST_CHANCE:
                break
            guesses.append(Guess(ord(following[i % len(following)]), chance))  # the text's end repeats
        return guesses

    def _add(self, character: str) -> None:
        hit = self._matched > 0 and self._text[self._source] == character
        if self._matched:
            self._records[KINDS[min(self._matched, LONGEST)]].add(hit)
        if not hit and self._matched >= COPYING:
            self._edit = (self._source, len(self._text))
        self._text += character
        self._source += 1
        self._matched = self._matched + 1 if hit else 0
        if self._matched < COPYING and not self._resume():
            self._search()

    def _resume(self) -> bool:
        """Whether a copied passage has picked up again after an edit. The rest is expected to have it too."""
        text = self._text
        if self._edit is None or len(text) - self._edit[1] > EDIT:
            return False
        source, broke = self._edit
        at = text.find(text[-1], source, min(source + EDIT, broke))
        if at < 0:
            return False
        old = text[source:at]
        new = text[broke:-1]
        if old and new:
            self._text = text[:at] + text[at:broke].replace(old, new, REPEATS) + text[broke:]
        self._source = at + 1
        self._matched = COPYING
        self._edit = None
        return True

    def _search(self) -> None:
        """Find the latest of the longest matches."""
        text = self._text
        for length in range(self._matched + 1, min(LONGEST, len(text) - 1) + 1):
            at = text.rfind(text[-length:], 0, -1)
            if at < 0:
                return
            self._source = at + length
            self._matched = length


def _spelled(tokens: Sequence[int]) -> str:
    return "".join([chr(token % CHARACTERS) for token in tokens])
