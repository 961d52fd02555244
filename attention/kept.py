"""The full pages that a pool keeps after their rows have let go, for later rows that start alike."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b

import numpy as np


def page_keys(tokens: Sequence[int], page_size: int, before: bytes = b"") -> Iterator[bytes]:
    """A key for each full page of `tokens`, which follow the page whose key is `before`.

    A key stands for all the tokens up to its page's end, since the keys and values there depend on them all.
    """
    words = np.array(tokens, np.int32)
    for stop in range(page_size, len(words) + 1, page_size):
        before = blake2b(before + words[stop - page_size : stop].tobytes(), digest_size=16).digest()
        yield before


class KeptPages:
    """Pages by their keys. Those that no row holds are *spare*, and the pool may take them back.

    `by_key` is the truth, and names only pages that hold what their keys say. The rest follows from it.
    """

    def __init__(self) -> None:
        self.most_spare = 0
        self.by_key: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.spare: dict[int, None] = {}  # the least recently used first

    def add(self, key: bytes, page: int) -> int | None:
        """Keep a page that a row holds. If it replaces a spare page, return that one."""
        old = self.by_key.get(key)
        was_spare = old in self.spare
        if old is not None:
            self.forget(old)
        self.by_key[key] = page
        self.key_of[page] = key
        return old if was_spare else None

    def forget(self, page: int) -> None:
        del self.by_key[self.key_of.pop(page)]
        self.spare.pop(page, None)

    def drop_oldest(self) -> int:
        """Forget the least recently used spare page, and return it."""
        page = next(iter(self.spare))
        self.forget(page)
        return page

    def move(self, moves: dict[int, int]) -> None:
        """Follow spare pages that have been copied to other places."""
        self.by_key = {key: moves.get(page, page) for key, page in self.by_key.items()}
        self.spare = {moves.get(page, page): None for page in self.spare}

    def recount(self, users: list[int]) -> None:
        """Work the rest out from `by_key`, and from the number of rows that hold each page."""
        self.key_of = {page: key for key, page in self.by_key.items()}
        in_order = [*self.spare, *reversed(self.key_of)]
        self.spare = {page: None for page in in_order if page in self.key_of and not users[page]}
