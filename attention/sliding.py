"""The pages of layers that hold only a window. Like `pages`, this is host-side bookkeeping only.

Such layers have a page table like any other, by absolute position, so the kernels and bits are the same.
The pages that fall behind a row's window go back to the pool. Their entries stay in the table, where no query
can see them.
"""

import numpy as np

from octavo.attention.pages import PagePool
from octavo.core.arithmetic import ceil_div

ROLLBACK = 32  # tokens that a row holds before its window, so that as many wrong guesses can be dropped
PAGE_SIZE = 64  # of a cache with windows, unless its maker chooses
SPARE_TOKENS = 512  # the room that a pool keeps after a long call, so that chunks of a prompt do not move it


def window_pages(window: int, page_size: int) -> int:
    """The most pages of one row, while it takes up to ROLLBACK tokens at a time."""
    return ceil_div(window + 2 * ROLLBACK, page_size) + 1


class SlidingPool(PagePool):
    """A pool whose rows let go of their first tokens. `firsts` is then part of the truth.

    A call needs pages for all its new tokens, so the pool grows for a long one, up to `most_pages`, and
    shrinks afterwards. If it `is_managed`, its owner says when rows slide and how large it is.
    """

    def __init__(
        self, rows: int, capacity: int, page_size: int, most_pages: int, window: int, is_managed: bool
    ) -> None:
        self.row_pages = window_pages(window, page_size)
        self.is_managed = is_managed
        super().__init__(
            rows, capacity, page_size, 0 if is_managed else min(rows * self.row_pages, most_pages)
        )
        self.window = window
        self.most_pages = most_pages
        self.table = np.zeros((rows, max(ceil_div(capacity, page_size), 1)), np.int32)
        self._resting_pages = rows * self.row_pages + self.pages_for(SPARE_TOKENS)

    def pages_to_take(self, rows: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> int:
        """The size that it should grow to, if any, before `prepare`."""
        if self.is_managed:
            return self.n_pages
        needed = len(self._fresh_pages(rows, lengths, counts)) + len(
            self._pages_to_copy(rows, lengths, counts)
        )
        return min(self.n_pages + max(needed - self.free, 0), self.most_pages)

    def pages_to_rest(self) -> int:
        """The size that it should shrink to, if any, once its rows have slid."""
        return min(self.n_pages, max(self._resting_pages, self.n_pages - self.blank))

    def slide(self, row: int, length: int) -> None:
        """Let go of all that lies more than ROLLBACK before the window of a row of this length."""
        first = length - self.window - ROLLBACK
        if first > self.firsts[row]:
            start = self._first_page(row)
            self.firsts[row] = first
            if first // self.page_size > start:
                self._let_go(self.table[row, start : first // self.page_size].tolist())

    def shortest(self, row: int) -> int:
        """The least length to which a row can be cut, other than 0."""
        return self.firsts[row] and self.firsts[row] + self.window

    def usable_starts(self, keys: list[bytes]) -> set[int]:
        """The numbers of pages that a row can start with: those whose last window is kept."""
        usable = {0}
        run = 0  # of kept pages, up to here
        for count, key in enumerate(keys, 1):
            run = run + 1 if key in self.kept.by_key else 0
            if run >= min(count, self.pages_for(self.window)):
                usable.add(count)
        return usable

    def start_with(self, row: int, keys: list[bytes]) -> None:
        self.firsts[row] = max(len(keys) * self.page_size - self.window, 0)
        super().start_with(row, keys)
