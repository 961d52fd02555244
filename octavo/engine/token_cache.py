"""The paged cache that a scheduler runs on. It grows with its tokens, and keeps prefixes for later rows."""

from collections.abc import Sequence
from typing import NamedTuple

from octavo.attention.kept import page_keys
from octavo.core.arithmetic import ceil_div
from octavo.engine.network import Network, Segment
from octavo.transformer.cache import CacheAccess

FIRST_TOKENS = 1024  # that a growing cache starts with room for
HEADROOM = 128  # tokens of each answer that a cache makes room for ahead of time, when it grows
KEEPING_GROWTH = 4  # of a cache that grows only to keep prefixes. Each growth costs it its plans,
WORTH_GROWING = 256  # so it waits for a text of this many tokens: shorter ones are as soon computed again


class Limits(NamedTuple):
    rows: int  # requests that run at once
    capacity: int  # tokens of one request
    page_size: int
    n_pages: int
    chunk: int  # prompt tokens in a pass
    grows: bool  # whether the pages are allocated as tokens come, rather than at once


class _Row(NamedTuple):
    first: int  # the tokens that it starts with
    most: int  # and that it may come to hold
    keys: list[bytes]  # of its full pages, as far as they are kept


class TokenCache:
    """A row is opened with a promise of pages for its full length, so none is ever stalled or evicted.

    Pages that no row holds stay, up to `reuse_bytes` of them, until a row needs their room.
    """

    def __init__(self, op: str, network: Network, limits: Limits, reuse_bytes: int = 0) -> None:
        self.network = network
        self.limits = limits
        first = min(ceil_div(FIRST_TOKENS, limits.page_size), limits.n_pages)
        n_pages = first if limits.grows else limits.n_pages
        self.cache = network.new_cache(op, limits.rows, limits.capacity, limits.page_size, n_pages)
        self.access = CacheAccess(self.cache)
        assert self.access.pool is not None
        self.pool = self.access.pool
        self.pool.most_pages = limits.n_pages
        self._page_bytes = max(self.access.nbytes // n_pages, 1)
        self._reuses = reuse_bytes > 0
        self.pool.kept.most_spare = reuse_bytes // self._page_bytes
        self._rows: dict[int, _Row] = {}
        self._longest = 0  # of the texts that it has kept

    @property
    def nbytes(self) -> int:
        """Of all its pages."""
        return self.pool.n_pages * self._page_bytes

    @property
    def spare_bytes(self) -> int:
        """Of the pages that are kept only for reuse."""
        return len(self.pool.kept.spare) * self._page_bytes

    def length(self, row: int) -> int:
        """The tokens that a row holds, with those of the passes that are queued."""
        return self.access.length(row)

    def can_open(self, most: int) -> bool:
        """Whether there is a row, and pages for it to reach `most` tokens."""
        return len(self._rows) < self.limits.rows and self.pool.can_reserve(most)

    def open(self, first: int, most: int) -> int:
        """An empty row, for a text of `first` tokens that may grow to `most`."""
        row = next(row for row in range(self.limits.rows) if row not in self._rows)
        self._rows[row] = _Row(first, most, [])
        self.pool.reserve(row, most)
        return row

    def reuse(self, row: int, text: Sequence[int]) -> int:
        """Start an empty row with the kept pages that `text` starts with, and return their tokens.

        The last token is always left to compute, since its logits are not kept.
        """
        size = self.limits.page_size
        if not self._reuses or len(text) <= size:
            return 0
        keys = []
        for key in page_keys(text[:-1], size):
            if key not in self.pool.kept.by_key:
                break
            keys.append(key)
        if (links := self.network.links) is not None:  # their pages differ in size, and so in number
            del keys[min(links.world.exchange(len(keys))) :]
        self.access.start_row(row, keys)
        self._rows[row].keys.extend(keys)
        return len(keys) * size

    def keep(self, row: int, prompt: list[int], answer: list[int]) -> None:
        """Offer a row's full pages to later rows. It must hold this text, but perhaps for the last token."""
        size = self.limits.page_size
        keys = self._rows[row].keys
        start = len(keys) * size
        stop = min(self.length(row), len(prompt) + len(answer) - 1)
        if self._reuses and stop >= start + size:
            keys += page_keys((prompt + answer)[start:stop], size, keys[-1] if keys else b"")
            self.access.keep_pages(row, keys, start // size)
            self._longest = max(self._longest, stop)

    def cut(self, row: int, length: int) -> None:
        """Drop a row's wrong guesses. They never reach into a page that is kept."""
        if length < self.length(row):
            self.access.shrink(row, length)

    def close(self, row: int) -> None:
        """Let go of a row and its pages."""
        # Another row's copy of a page may have taken its key, and must not be dropped before what follows it.
        self.access.keep_pages(row, self._rows[row].keys, 0)
        self.access.shrink(row, 0)
        self.pool.release(row)
        del self._rows[row]

    def close_all(self) -> None:
        """This also puts right whatever an unfinished change left behind."""
        self.cache.reset()
        for row in range(self.limits.rows):
            self.pool.release(row)
        self._rows.clear()

    def make_room(self, segments: Sequence[Segment]) -> None:
        """Grow if the segments would not fit, or would push out kept pages that are within their bound."""
        pool = self.pool
        if pool.n_pages == pool.most_pages:
            return
        pages_for = pool.pages_for
        ends = {row: self.length(row) + len(ids) for row, ids, _ in segments}
        needed = sum(pages_for(end) - pages_for(self.length(row)) for row, end in ends.items())
        if needed <= pool.blank:
            return
        soon = pool.n_pages - pool.free
        for row, (first, most, _) in self._rows.items():
            end = max(ends.get(row, self.length(row)), first)
            soon += pages_for(min(end + HEADROOM, most)) - pages_for(self.length(row))
        n_pages = max(soon, 2 * pool.n_pages) if needed > pool.free else 0
        if (spare := len(pool.kept.spare)) and self._longest >= WORTH_GROWING:
            keeping = max(soon + spare, KEEPING_GROWTH * pool.n_pages)
            n_pages = max(n_pages, min(keeping, pool.kept.most_spare))
        if n_pages > pool.n_pages:
            self._resize(min(n_pages, pool.most_pages))

    def trim(self) -> None:
        """Give back the memory of all but the kept pages, of which there must be some. No row may be open."""
        self._resize(len(self.pool.kept.spare))

    def _resize(self, n_pages: int) -> None:
        self.network.planner.forget(self.cache)
        self.access.resize(n_pages)
