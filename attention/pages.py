"""Which pages each row of a paged cache holds. This is host-side bookkeeping only."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from octavo.core.dispatch import host_integers


class PageCopy(NamedTuple):
    source: int
    target: int
    slots: int


class PagePool:
    """Pages that we hand out. They are counted, so rows share a prefix and copy a page only to write it."""

    def __init__(self, rows: int, capacity: int, page_size: int, n_pages: int) -> None:
        self.page_size, self.n_pages = page_size, n_pages
        self.table = np.zeros((rows, max(min(-(-capacity // page_size), n_pages), 1)), np.int32)
        self.version = 0  # changes with the table
        self._held = [0] * rows
        self._users = [0] * n_pages
        self._free = list(range(n_pages))[::-1]

    @property
    def free(self) -> int:
        return len(self._free)

    def prepare(self, op: str, rows: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> list[PageCopy]:
        """Give each row room of its own for `counts` more tokens, or raise and change nothing."""
        shared, fresh, left = [], [], Counter[int]()
        for row, length, count in zip(rows.tolist(), lengths.tolist(), counts.tolist(), strict=True):
            index, slots = divmod(length, self.page_size)
            if count and slots and self._users[page := int(self.table[row, index])] - left[page] > 1:
                left[page] += 1
                shared.append((row, index, slots))
            fresh += [row] * (-(-(length + count) // self.page_size) - self._held[row])
        if len(shared) + len(fresh) > self.free:
            raise ValueError(
                f"{op}: the page pool is exhausted: this needs {len(shared) + len(fresh)} more pages "
                f"and {self.free} of {self.n_pages} are free"
            )
        copies = []
        for row, index, slots in shared:
            source = int(self.table[row, index])
            self._users[source] -= 1
            copies.append(PageCopy(source, self._take(row, index), slots))
        for row in fresh:
            self._take(row, self._held[row])
            self._held[row] += 1
        return copies

    def _take(self, row: int, index: int) -> int:
        self.table[row, index] = page = self._free.pop()
        self._users[page] = 1
        self.version += 1
        return page

    def shrink(self, row: int, length: int) -> None:
        keep = -(-length // self.page_size)
        for page in self.table[row, keep : self._held[row]][::-1].tolist():
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
        self._held[row] = keep

    def share(self, op: str, source: int, target: int) -> None:
        self.shrink(target, 0)
        self._held[target] = held = self._held[source]
        self.table[target] = self.table[source]
        self.version += 1
        for page in self.table[source, :held].tolist():
            self._users[page] += 1


class CallerPages:
    """The caller's block table. It is read by every call, so the caller may fill it in as rows grow."""

    free = None

    def __init__(self, op: str, source: Any, page_size: int, n_pages: int) -> None:
        self.page_size, self.n_pages = page_size, n_pages
        self.version = 0
        self._source = source
        self.table = host_integers(op, "block_table", source, -(2**31)).astype(np.int32)
        if self.table.ndim != 2:
            raise ValueError(f"{op}: block_table must have shape (batch, pages); got {self.table.shape}")

    def prepare(self, op: str, rows: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> list[PageCopy]:
        table = host_integers(op, "block_table", self._source, -(2**31))
        if table.shape != self.table.shape:
            raise ValueError(f"{op}: block_table changed shape from {self.table.shape} to {table.shape}")
        first = np.arange(table.shape[1]) * self.page_size
        used = first < (lengths + counts)[:, None]
        pages = table[rows][used]
        if (outside := (pages < 0) | (pages >= self.n_pages)).any():
            raise ValueError(f"{op}: block_table has page id {pages[outside][0]} in a pool of {self.n_pages}")
        written = table[rows][used & (first + self.page_size > lengths[:, None]) & (counts > 0)[:, None]]
        if (clashes := written[np.bincount(pages, minlength=self.n_pages)[written] > 1]).size:
            raise ValueError(
                f"{op}: block_table uses page {clashes[0]} twice, and new tokens would go into it"
            )
        self.table[...] = table
        self.version += 1
        return []

    def shrink(self, row: int, length: int) -> None:
        """The pages are the caller's to free."""

    def share(self, op: str, source: int, target: int) -> None:
        raise ValueError(
            f"{op}: the pages of a wrapped cache are the caller's; share them in its block_table"
        )
