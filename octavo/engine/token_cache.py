"""The paged cache that a scheduler runs on. It grows with its tokens, and keeps prefixes for later rows."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from octavo.attention.allocation import Layout
from octavo.attention.kept import page_keys
from octavo.attention.pages import PagePool
from octavo.attention.sliding import ROLLBACK, SlidingPool
from octavo.core.arithmetic import ceil_div
from octavo.engine.network import Network, Segment
from octavo.engine.shapes import MOST_GUESSES
from octavo.transformer.cache import CacheAccess

FIRST_TOKENS = 1024  # that a growing cache starts with room for
SMALL_TOKENS = 4096  # up to which it doubles even past what its rows have been promised
HEADROOM = 128  # tokens of each answer that a cache makes room for ahead of time, when it grows
KEEPING_GROWTH = 4  # of a cache that grows only to keep prefixes. Each growth costs it its plans,
WORTH_GROWING = 256  # so it waits for a text of this many tokens: shorter ones are as soon computed again
REACH = (
    256  # a later prompt may part from an earlier one this long before its end, and still find its windows
)
assert MOST_GUESSES < ROLLBACK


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
    marks: list[int]  # lengths from which later texts are likely to go on


class TokenCache:
    """A row is opened with a promise of pages for its full length, so none is ever stalled or evicted.

    Pages that no row holds stay, up to `reuse_bytes` of them, until a row needs their room.

    `pool` has the pages of whole texts, and makes the promises. Layers with a window have pools of their own,
    with room for whatever those promises need. A prefix can be reused only if its last window is kept too, so
    they keep the windows near a row's `marks`, and its last.
    """

    def __init__(self, op: str, network: Network, limits: Limits, reuse_bytes: int = 0) -> None:
        self.network = network
        self.limits = limits
        first = min(ceil_div(FIRST_TOKENS, limits.page_size), limits.n_pages)
        n_pages = first if limits.grows else limits.n_pages
        layout = Layout(limits.rows, limits.capacity, limits.page_size, n_pages, is_managed=True)
        self.cache = network.new_cache(op, layout, sliding=True)
        self.access = CacheAccess(self.cache)
        self.pool = self.access.pools[0]
        self._windows = self.access.sliding_pools
        self._page_bytes = {pool: self.access.page_bytes(pool) for pool in self.access.pools}
        self._reuses = reuse_bytes > 0
        share = reuse_bytes // max(sum(size > 0 for size in self._page_bytes.values()), 1)
        for pool, size in self._page_bytes.items():
            pool.most_pages = limits.n_pages
            pool.kept.most_spare = share // max(size, 1)
        for pool in self._windows:
            pool.most_pages = min(self._window_pages(pool, [limits.capacity] * limits.rows), limits.n_pages)
            self.access.resize(pool, min(pool.most_pages, n_pages))
            if limits.grows:  # then it may also grow to keep pages, and to take a draft's prompts
                pool.most_pages = limits.n_pages
        self._rows: dict[int, _Row] = {}
        self._longest = 0  # of the texts that it has kept

    @property
    def nbytes(self) -> int:
        """Of all its pages."""
        return sum(pool.n_pages * size for pool, size in self._page_bytes.items())

    @property
    def spare_bytes(self) -> int:
        """Of the pages that are kept only for reuse."""
        return sum(len(pool.kept.spare) * size for pool, size in self._page_bytes.items())

    def length(self, row: int) -> int:
        """The tokens that a row holds, with those of the passes that are queued."""
        return self.access.length(row)

    def can_open(self, most: int) -> bool:
        """Whether there is a row, and pages for it to reach `most` tokens."""
        return len(self._rows) < self.limits.rows and self.pool.can_reserve(most)

    def open(self, first: int, most: int) -> int:
        """An empty row, for a text of `first` tokens that may grow to `most`."""
        row = next(row for row in range(self.limits.rows) if row not in self._rows)
        self._rows[row] = _Row(first, most, [], [first])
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
        usable = set(range(len(keys) + 1)).intersection(*(pool.usable_starts(keys) for pool in self._windows))
        if (links := self.network.links) is not None:  # their pages differ in size, and so in number
            usable.intersection_update(*links.world.exchange(sorted(usable)))
        if max(usable) < len(keys):  # two texts have parted here, so a third may
            self._rows[row].marks.append(len(keys) * size)
        del keys[max(usable) :]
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
            self.access.keep_pages(self.pool, row, keys, range(start // size, len(keys)))
            for pool, mark in product(self._windows, self._rows[row].marks):
                first = max(mark - REACH - pool.window, start) // size
                self.access.keep_pages(pool, row, keys, range(first, min(mark // size, len(keys))))
            self._longest = max(self._longest, stop)

    def cut(self, row: int, length: int) -> None:
        """Drop a row's wrong guesses. They never reach into a page that is kept."""
        if length < self.length(row):
            self.access.shrink(row, length)

    def close(self, row: int) -> None:
        """Let go of a row and its pages."""
        # Another row's copy of a page may have taken its key, and must not be dropped before what follows it.
        keys = self._rows[row].keys
        for pool in self.access.pools:
            self.access.keep_pages(pool, row, keys, range(len(keys)))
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
        """Grow if the segments would not fit, or would push out kept pages that are within their bound.

        Windows slide only now, when the pages that they leave have had their chance to be kept.
        """
        if self._windows:
            self.access.slide(list(self._rows))
        growing = [pool for pool in self.access.pools if pool.n_pages < pool.most_pages]
        if not growing:
            return
        pages_for = self.pool.pages_for
        ends = {row: self.length(row) + len(ids) for row, ids, _ in segments}
        needed = sum(pages_for(end) - pages_for(self.length(row)) for row, end in ends.items())
        for pool in growing:
            if needed > pool.blank:
                n_pages = self._grown(pool, needed, ends)
                self.access.resize(pool, min(max(n_pages, pool.n_pages), pool.most_pages))

    def trim(self) -> None:
        """Give back the memory of all but the kept pages. No row may be open."""
        for pool in self.access.pools:
            self.access.resize(pool, len(pool.kept.spare))

    def _grown(self, pool: PagePool, needed: int, ends: dict[int, int]) -> int:
        """The pages that a pool should have, when it needs more than are blank to take rows to `ends`."""
        pages_for = pool.pages_for
        held = pool.n_pages - pool.free
        spare = len(pool.kept.spare)
        mosts = [row.most for row in self._rows.values()]
        expected = {
            index: min(max(ends.get(index, self.length(index)), row.first) + HEADROOM, row.most)
            for index, row in self._rows.items()
        }
        if isinstance(pool, SlidingPool):
            soon = max(self._window_pages(pool, expected.values()), held + needed)
            ever = self._window_pages(pool, mosts)
            keeping = soon + min(2 * spare, pool.kept.most_spare)
        else:
            soon = held + sum(pages_for(end) - pages_for(self.length(row)) for row, end in expected.items())
            ever = max(sum(map(pages_for, mosts)), pages_for(SMALL_TOKENS))
            keeping = min(max(soon + spare, KEEPING_GROWTH * pool.n_pages), pool.kept.most_spare)
        n_pages = max(soon, min(2 * pool.n_pages, ever)) if needed > pool.free else 0
        return max(n_pages, keeping) if spare and self._longest >= WORTH_GROWING else n_pages

    def _window_pages(self, pool: SlidingPool, lengths: Iterable[int]) -> int:
        """The most that rows hold of a sliding pool on their way to `lengths`, with a chunk of prompts."""
        pages = [pool.pages_for(length) for length in lengths]
        windows = sum(min(count, pool.row_pages) for count in pages)
        return min(sum(pages), windows + pool.pages_for(self.limits.chunk))
