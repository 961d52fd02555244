"""Guessing from a request's own text: what followed its last few tokens before is likely to follow again."""

from collections.abc import Sequence
from typing import NamedTuple

# How often a guess is right, by the length of the match behind it, until a request's own record says more.
FIRST_ODDS = (0.0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.7, 0.7, *[0.85] * 8, 0.93)
KINDS = (0, 1, 2, 3, 4, 5, 5, 5, *[6] * 8, 7)  # lengths of one kind share a record
LONGEST = len(KINDS) - 1  # a longer match counts as this long
COPYING = 8  # a match this long is taken for a passage that is being copied
EDIT = 6  # the most tokens that an edit to such a passage puts in, or leaves out
LEARNED = 32  # the most tokens that one update learns from; a prompt's others are only searched
LEAST_CHANCE = 0.05  # of a guess that is worth offering
CHARACTERS = 0x110000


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
        self.tokens = list(prompt)
        self._text = _spelled(prompt)  # a character for each token, for `str`'s fast searches
        self._records = [Record() for _ in range(KINDS[-1] + 1)]
        self._source = 0  # where the token to guess lies
        self._matched = 0  # tokens before it that match the end of the text
        self._edit = (0, -EDIT)  # where a copied passage broke off: in its source, and in the text

    def extend(self, tokens: Sequence[int]) -> None:
        """Take in the text's next tokens."""
        if len(tokens) > LEARNED:
            self.tokens += tokens[:-LEARNED]
            self._text += _spelled(tokens[:-LEARNED])
            self._matched = 0
        for token in tokens[-LEARNED:]:
            self._add(token)

    def guesses(self, most: int) -> list[Guess]:
        """Up to `most` next tokens."""
        following = self.tokens[self._source : self._source + most]
        guesses = []
        together = 1.0
        for i in range(most if self._matched else 0):
            length = min(self._matched + i, LONGEST)
            chance = self._records[KINDS[length]].chance(FIRST_ODDS[length])
            together *= chance
            if together < LEAST_CHANCE:
                break
            guesses.append(Guess(following[i % len(following)], chance))  # a source at the text's end repeats
        return guesses

    def _add(self, token: int) -> None:
        hit = self._matched > 0 and self.tokens[self._source] == token
        if self._matched:
            self._records[KINDS[min(self._matched, LONGEST)]].add(hit)
        if not hit and self._matched >= COPYING:
            self._edit = (self._source, len(self.tokens))
        self.tokens.append(token)
        self._text += chr(token % CHARACTERS)
        self._source += 1
        self._matched = self._matched + 1 if hit else 0
        if self._matched < COPYING:
            self._search()

    def _search(self) -> None:
        """Find the latest of the longest matches, unless a copied passage has picked up again."""
        text = self._text
        source, broke = self._edit
        if len(text) - broke <= EDIT:
            at = text.find(text[-1], source, min(source + EDIT, len(text) - 1))
            if at >= 0:
                self._source = at + 1
                self._matched = COPYING
                self._edit = (0, -EDIT)
                return
        for length in range(self._matched + 1, min(LONGEST, len(text) - 1) + 1):
            at = text.rfind(text[-length:], 0, -1)
            if at < 0:
                return
            self._source = at + length
            self._matched = length


def _spelled(tokens: Sequence[int]) -> str:
    return "".join([chr(token % CHARACTERS) for token in tokens])
