"""Which pages each row of a paged cache holds. This is host-side bookkeeping only."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from octavo.attention.kept import KeptPages
from octavo.core.arithmetic import ceil_div
from octavo.core.dispatch import Call, host_integers
from octavo.core.indices import IntegersLike, device_integers
from octavo.core.records import Array

CopyPage: TypeAlias = Callable[[int, int, int, int], None]  # (source page, target page, slots, their window)


class PagePool:
    """Pages that we hand out. They are counted, so rows share a prefix and copy a page only to write it.

    The table, the rows' lengths and the keys of the kept pages are the truth, and agree at every moment. The
    counts follow from them.
    A change lies between `begin` and `end`; if it was cut short, as by Ctrl-C, the next `begin` counts anew.
    """

    window = 0  # of its layers, if they hold only that

    def __init__(self, rows: int, capacity: int, page_size: int, n_pages: int) -> None:
        self.page_size = page_size
        self.n_pages = n_pages
        self.most_pages = n_pages  # that may be promised; more than there are, if the owner will `grow`
        self._row_pages = ceil_div(capacity, page_size)
        self._promised = [0] * rows
        self.table = np.zeros((rows, max(min(self._row_pages, n_pages), 1)), np.int32)
        self.version = 0  # changes with the table
        self.kept = KeptPages()
        self.firsts = [0] * rows  # the first token that each row holds: 0 unless it slides
        self._held = [0] * rows  # the number of the page after each row's last
        self._users = [0] * n_pages
        self._free = list(range(n_pages))[::-1]
        self._changing = False

    @property
    def free(self) -> int:
        """Pages that no row holds."""
        return len(self._free) + len(self.kept.spare)

    @property
    def blank(self) -> int:
        """Those of them that are not kept either."""
        return len(self._free)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    def can_reserve(self, tokens: int) -> bool:
        """Whether one more row could reach `tokens`, beside all that the others have been promised."""
        return sum(self._promised) + self.pages_for(tokens) <= self.most_pages

    def reserve(self, row: int, tokens: int) -> None:
        """Promise a row pages for `tokens`. It takes them only as it grows."""
        self._promised[row] = self.pages_for(tokens)

    def release(self, row: int) -> None:
        """Take back a row's promise."""
        self._promised[row] = 0

    def gather(self, n_pages: int, copy_page: CopyPage) -> None:
        """Move what is held or kept into the first `n_pages`. The counts wait for the next `begin`."""
        sources = sorted(set(range(n_pages, self.n_pages)) - set(self._free))
        targets = sorted(page for page in self._free if page < n_pages)[: len(sources)]
        moves = dict(zip(sources, targets, strict=True))
        self._changing = True
        for source, target in moves.items():
            copy_page(source, target, self.page_size, self.window)
        renumbered = np.arange(self.n_pages, dtype=np.int32)
        renumbered[n_pages:] = 0
        renumbered[sources] = targets
        self.table = renumbered[self.table]
        self.kept.move(moves)

    def resize(self, n_pages: int) -> None:
        """Have as many pages as the storage now has. The counts wait for the next `begin`."""
        self._changing = True
        missing = min(self._row_pages, n_pages) - self.table.shape[1]
        self.table = np.pad(self.table, ((0, 0), (0, max(missing, 0))))
        self.n_pages = n_pages

    def begin(self, lengths: np.ndarray) -> None:
        """Start a change. `lengths` has the tokens of every row."""
        if self._changing:
            held = (lengths + self.page_size - 1) // self.page_size
            firsts = np.where(lengths > 0, self.firsts, 0)
            numbers = np.arange(self.table.shape[1])
            in_use = self.table[(firsts[:, None] // self.page_size <= numbers) & (numbers < held[:, None])]
            self.firsts = firsts.tolist()
            users = np.bincount(in_use, minlength=self.n_pages)
            self._held = held.tolist()
            self._users = users.tolist()
            self.kept.recount(self._users)
            users[list(self.kept.spare)] = 1
            self._free = np.flatnonzero(users == 0)[::-1].tolist()
            self.version += 1
        self._changing = True

    def end(self) -> None:
        """Finish a change, once the rows' lengths have taken it in."""
        self._changing = False

    def recount(self, lengths: np.ndarray) -> None:
        """Put the counts right, if a change was left unfinished."""
        self.begin(lengths)
        self.end()

    def prepare(
        self, op: str, rows: np.ndarray, lengths: np.ndarray, counts: np.ndarray, copy_page: CopyPage
    ) -> None:
        """Give each row room of its own for `counts` more tokens, or raise and change nothing."""
        fresh = self._fresh_pages(rows, lengths, counts)
        shared = self._pages_to_copy(rows, lengths, counts)
        if len(shared) + len(fresh) > self.free:
            raise ValueError(
                f"{op}: the page pool is exhausted: this needs {len(shared) + len(fresh)} more pages "
                f"and {self.free} of {self.n_pages} are free"
            )
        while len(self._free) < len(shared) + len(fresh):
            self._free.append(self.kept.drop_oldest())
        for row, index, slots in shared:
            source = self.table.item(row, index)
            copy_page(source, self._free[-1], slots, self.window)  # before the table names the copy
            self._take(row, index)
            self._users[source] -= 1
        for row in fresh:
            self._take(row, self._held[row])
            self._held[row] += 1

    def _fresh_pages(self, rows: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> list[int]:
        """A row, once for each page that it lacks."""
        size = self.page_size
        held = self._held
        fresh = []
        for row, length in zip(rows.tolist(), (lengths + counts).tolist(), strict=True):
            if length > held[row] * size:
                fresh += [row] * (ceil_div(length, size) - held[row])
        return fresh

    def _pages_to_copy(
        self, rows: np.ndarray, lengths: np.ndarray, counts: np.ndarray
    ) -> list[tuple[int, int, int]]:
        """(row, index in its table, slots in use) for each shared page that a row is about to write."""
        passed = sum(first // self.page_size for first in self.firsts) if self.window else 0
        if sum(self._held) - passed + self.free == self.n_pages:  # no page has two users
            return []
        shared = []
        leaving: dict[int, int] = {}  # for a page, how many of its users are about to copy it
        for row, length, count in zip(rows.tolist(), lengths.tolist(), counts.tolist(), strict=True):
            index, slots = divmod(length, self.page_size)
            if count and slots:
                page = self.table.item(row, index)
                if self._users[page] - leaving.get(page, 0) > 1:
                    leaving[page] = leaving.get(page, 0) + 1
                    shared.append((row, index, slots))
        return shared

    def _take(self, row: int, index: int) -> None:
        page = self._free.pop()
        self.table[row, index] = page
        self._users[page] = 1
        self.version += 1

    def shrink(self, row: int, length: int) -> None:
        """Let go of the row's pages beyond its first `length` tokens."""
        keep = ceil_div(length, self.page_size)
        pages = self.table[row, max(keep, self._first_page(row)) : self._held[row]]
        self._let_go(pages[::-1].tolist())  # a text's last page first, so that its start outlasts its end
        self._held[row] = keep
        if not length:
            self.firsts[row] = 0

    def _first_page(self, row: int) -> int:
        return self.firsts[row] // self.page_size

    def _let_go(self, pages: list[int]) -> None:
        kept = self.kept
        for page in pages:
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in kept.key_of:
                kept.spare[page] = None
            else:
                self._free.append(page)
        while len(kept.spare) > kept.most_spare:
            self._free.append(kept.drop_oldest())

    def keep(self, row: int, keys: list[bytes], numbers: range) -> None:
        """Keep those of these full pages that a row still holds. It must never again write to them."""
        span = slice(max(numbers.start, self._first_page(row)), numbers.stop)
        for key, page in zip(keys[span], self.table[row, span].tolist(), strict=True):
            if self.kept.by_key.get(key) != page and (replaced := self.kept.add(key, page)) is not None:
                self._free.append(replaced)

    def start_with(self, row: int, keys: list[bytes]) -> None:
        """Make an empty row hold kept pages."""
        first = self._first_page(row)
        pages = [self.kept.by_key[key] for key in keys[first:]]
        self.table[row, first : len(keys)] = pages
        self._held[row] = len(keys)
        self.version += 1
        for page in pages:
            self._users[page] += 1
            self.kept.spare.pop(page, None)

    def share(self, source: int, target: int) -> None:
        """Make row `target`, which must be empty, hold the pages of row `source`."""
        self._held[target] = self._held[source]
        self.firsts[target] = self.firsts[source]
        self.table[target] = self.table[source]
        self.version += 1
        for page in self.table[source, self._first_page(source) : self._held[source]].tolist():
            self._users[page] += 1


class CallerPages:
    """The caller's block table. It is read by every call, so the caller may fill it in as rows grow."""

    window = 0

    def __init__(self, op: str, source: IntegersLike, page_size: int, n_pages: int) -> None:
        self.page_size = page_size
        self.n_pages = n_pages
        self.version = 0
        self.source = source
        self.table = host_integers(op, "block_table", source, -(2**31)).astype(np.int32)
        if self.table.ndim != 2:
            raise ValueError(f"{op}: block_table must have shape (batch, pages); got {self.table.shape}")

    def begin(self, lengths: np.ndarray) -> None:
        """There are no counts to keep."""

    def end(self) -> None:
        """There are no counts to keep."""

    def prepare(
        self,
        op: str,
        rows: np.ndarray,
        lengths: np.ndarray,
        counts: np.ndarray,
        copy_page: CopyPage | None = None,
    ) -> None:
        """Read the table, and check that each row has room of its own for `counts` more tokens."""
        table = host_integers(op, "block_table", self.source, -(2**31))
        self._check_shape(op, table)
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
        self.version += 1
        self.table[...] = table

    def on_device(self, call: Call) -> Array:
        """The table as it lies on the call's GPU, for a kernel to check."""
        table = device_integers(call, "block_table", self.source)
        self._check_shape(call.op, table)
        return table

    def _check_shape(self, op: str, table: Array) -> None:
        if table.shape != self.table.shape:
            raise ValueError(f"{op}: block_table changed shape from {self.table.shape} to {table.shape}")
