"""The inside of a cache: the lengths and pages of its rows, which any number of layers share."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import product

import numpy as np

from octavo.attention.args import NO_ROPE, AppendArgs, Store, sequence_table
from octavo.attention.kernels import kernels_for
from octavo.attention.loans import Loan
from octavo.attention.pages import CallerPages, CopyPage, PagePool
from octavo.attention.pairs import key_value_pair
from octavo.attention.sliding import SlidingPool
from octavo.attention.storage import HeadShape, Storage
from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.core.device import Device
from octavo.core.dispatch import Call, host_integers
from octavo.core.indices import IntegersLike
from octavo.core.libraries import ALIGNMENT
from octavo.core.records import Array, ArrayLike, heads

CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8")
MAX_TOKENS = 2**30


def per_row(op: str, name: str, value: IntegersLike, rows: int, most: int = MAX_TOKENS) -> np.ndarray:
    """One integer for each row, from an array, a list, or one int for all."""
    array = host_integers(op, name, value, 0, most)
    if array.shape not in ((), (rows,)):
        raise ValueError(f"{op}: {name} must have shape ({rows},); got {array.shape}")
    return array if array.ndim else np.full(rows, array)


class Placement:
    """Stands for the addresses of a cache's storage. Plans that hold those go when it does."""


class CacheRows:
    """What lies behind a public cache. One thread uses it at a time.

    Tokens come in by `make_room`, then the kernels, then `commit`. Until the last of those, the rows read as
    they did before, so an error or an interrupt leaves nothing to undo. Both may move a sliding pool.
    """

    def __init__(
        self,
        device: Device,
        layers: list[Storage],
        lengths: np.ndarray,
        capacity: int,
        paging: Sequence[PagePool | CallerPages] = (),
        loans: tuple[Loan, ...] = (),
    ) -> None:
        """`paging` has the pages of each window that the layers have, those that hold most first."""
        self.device = device
        self.layers = layers
        self.lengths = lengths
        self.capacity = capacity
        self.pages = paging[0] if paging else None
        self.pools = [pages for pages in paging if isinstance(pages, PagePool)]
        self.sliding_pools = [pages for pages in paging if isinstance(pages, SlidingPool)]
        self.loans = loans  # the caller's arrays, if the layers are views of them
        self.placement = Placement()
        self._paging = paging
        self._tables = {pages.window: device.upload(pages.table) for pages in paging}
        self._table_versions = dict.fromkeys(self._tables, 0)

    @property
    def batch(self) -> int:
        return len(self.lengths)

    def free_pages(self) -> int | None:
        """A sliding pool also counts those that it has yet to allocate."""
        if not self.pools:
            return None
        pool = self.pools[0]
        pool.recount(self.lengths)
        return pool.free + (pool.most_pages - pool.n_pages if pool.window else 0)

    def store(self, layer: int) -> Store:
        """A layer as kernels see it. Its page table is as new as the last `send_tables`."""
        storage = self.layers[layer]
        return storage.store(self._tables.get(storage.window))

    @cached_property
    def description(self) -> tuple[Hashable, list[Array]]:
        """All that a plan may assume of a cache of one layer, and the arrays that it may point at."""
        (layer,) = self.layers
        arrays = [*layer.arrays, *self._tables.values()]
        layouts = [(a.shape, a.strides, a.dtype, self.device.address(a) % ALIGNMENT) for a in arrays]
        kind = (self.device.name, type(self.pages), bool(self.loans), self.batch, self.capacity, layer.window)
        return repr((kind, layouts)), arrays  # a string remembers its hash

    # Checks.

    def select(self, op: str, rows: IntegersLike | None, batch: int, distinct: bool = True) -> np.ndarray:
        """The rows that a batch names."""
        if rows is None:
            if batch != self.batch:
                raise ValueError(f"{op}: the batch has {batch} rows and the cache {self.batch}; pass rows=")
            return np.arange(batch)
        chosen = per_row(op, "rows", rows, batch, self.batch - 1)
        if distinct and len(set(chosen.tolist())) < batch:
            raise ValueError(f"{op}: rows must differ when appending; got {chosen.tolist()}")
        return chosen

    def check_loans(self, op: str, writing: bool) -> None:
        for loan in self.loans:
            loan.check(op, writing)

    def check_fits(self, call: Call, shape: HeadShape, arrays: dict[str, Array], layer: int = 0) -> None:
        """Check that tokens of this shape fit, and that writing them cannot change `arrays`."""
        call.on("cache", self.device)
        storage = self.layers[layer]
        if shape != storage.shape:
            raise ValueError(
                f"{call.op}: the cache holds (n_kv_heads, head_dim, value_dim) = {tuple(storage.shape)}; "
                f"got {tuple(shape)}"
            )
        for name, array in arrays.items():
            if self.loans and any(self.device.overlap(array, own) for own in storage.arrays):
                raise ValueError(f"{call.op}: {name} overlaps the cache")

    # Growing.

    def make_room(
        self, op: str, rows: np.ndarray, counts: np.ndarray, past: np.ndarray | None = None
    ) -> np.ndarray:
        """Prepare `rows` for `counts` more tokens, and return their lengths so far.

        `past` stands in for those lengths where the caller keeps them.
        """
        if past is None:
            past = self.lengths[rows]
        after = past + counts
        if max(after.tolist(), default=0) > self.capacity:
            i = after.argmax()
            raise ValueError(
                f"{op}: {counts[i]} new tokens at position {past[i]} overflow a cache of {self.capacity}"
            )
        self.device.refuse_capture(op, "a cache keeps its lengths on the host")
        for pool, n_pages in self.growth_for(rows, past, counts):
            self.resize_pool(pool, n_pages)
        self.take_pages(op, rows, past, counts, self.copy_page)
        return past

    def growth_for(
        self, rows: np.ndarray, past: np.ndarray, counts: np.ndarray
    ) -> list[tuple[PagePool, int]]:
        """The sliding pools that must grow before they can take these tokens, and their new sizes."""
        growth: list[tuple[PagePool, int]] = []
        for pool in self.sliding_pools:
            pool.recount(self.lengths)
            if (n_pages := pool.pages_to_take(rows, past, counts)) > pool.n_pages:
                growth.append((pool, n_pages))
        return growth

    def take_pages(
        self, op: str, rows: np.ndarray, past: np.ndarray, counts: np.ndarray, copy_page: CopyPage
    ) -> None:
        """The rest of `make_room`, for tokens that are known to be within the capacity and the pools."""
        for pages in self._paging:
            pages.begin(self.lengths)
            pages.prepare(op, rows, past, counts, copy_page)

    def send_tables(self, write: Callable[[Array, np.ndarray], None]) -> None:
        """Bring the device's copies of the page tables up to date."""
        for pages in self._paging:
            if self._table_versions[pages.window] != pages.version:
                write(self._tables[pages.window], pages.table)
                self._table_versions[pages.window] = pages.version

    def commit(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Take in the tokens that were written since `make_room`."""
        self.lengths[rows] = lengths
        for pool in self.pools:
            pool.end()
        if self.sliding_pools and not self.sliding_pools[0].is_managed:
            self.slide(rows.tolist())
            for pool in self.sliding_pools:
                self.resize_pool(pool, pool.pages_to_rest())

    def slide(self, rows: list[int]) -> None:
        """Give back the pages that have fallen behind these rows' windows."""
        for pool in self.sliding_pools:
            pool.begin(self.lengths)
            for row in rows:
                pool.slide(row, self.lengths.item(row))
            pool.end()

    def append(
        self,
        op: str,
        pairs: list[tuple[ArrayLike, ArrayLike]],
        rows: IntegersLike | None,
        lengths: IntegersLike | None,
    ) -> None:
        """Store a (k, v) in each layer."""
        self.check_loans(op, writing=True)
        with Call(op) as call:
            pairs = [key_value_pair(call, k, v) for k, v in pairs]
            batch, tokens = pairs[0][0].shape[:2]
            for layer, (k, v) in enumerate(pairs):
                self.check_fits(call, HeadShape.of(k, v), {"k": k, "v": v}, layer)
                if k.shape[:2] != (batch, tokens):
                    raise ValueError(
                        f"{op}: every layer needs (batch, tokens) = {(batch, tokens)}; got {k.shape[:2]}"
                    )
            chosen = self.select(op, rows, batch)
            counts = per_row(op, "lengths", tokens if lengths is None else lengths, batch, tokens)
            past = self.make_room(op, chosen, counts)
            self.send_tables(self.device.write)
            table = self.device.upload(sequence_table(chosen, 0, past + counts, counts, past))
            steps = []
            for layer, (k, v) in enumerate(pairs):
                args = AppendArgs(heads(k), heads(v), self.store(layer), table, NO_ROPE, tokens)
                steps += kernels_for(self.device).append(args, batch)
            self.device.run(steps)
            self.commit(chosen, past + counts)

    def resize_pool(self, pool: PagePool, n_pages: int) -> None:
        """Move a pool's layers into `n_pages`, one at a time. What is held and kept must fit.

        At no moment does the pool count more pages than a layer has.
        """
        if n_pages == pool.n_pages:
            return
        self.placement = Placement()
        vars(self).pop("description", None)
        pool.recount(self.lengths)
        kept = 0 if pool.blank == pool.n_pages else min(pool.n_pages, n_pages)
        if n_pages < pool.n_pages:
            pool.gather(n_pages, self.copy_page)
            pool.resize(n_pages)
        with self.device.current():
            for index, layer in enumerate(self.layers):
                if layer.window == pool.window:
                    self.layers[index] = layer.resized(self.device, n_pages, kept)
            pool.resize(n_pages)
            self._tables[pool.window] = self.device.upload(pool.table)
        pool.recount(self.lengths)

    # Reading, cutting and copying.

    def read(self, op: str, layer: int, row: int) -> tuple[Array, Array]:
        """Copies of one layer's keys and values for a row: all of them, or its window."""
        row = checks.integer(op, "row", row, 0, self.batch - 1)
        self.check_loans(op, writing=False)
        storage = self.layers[layer]
        length = self.lengths.item(row)
        pages = [row]
        with self.device.current():
            self.device.refuse_capture(op, "a cache keeps its lengths on the host")
            if isinstance(self.pages, CallerPages):
                self.pages.prepare(op, np.array([row]), np.array([length]), np.array([0]))
            for paging in (paging for paging in self._paging if paging.window == storage.window):
                passed = max(length - storage.window, 0) // paging.page_size if storage.window else 0
                pages = paging.table[row, passed : ceil_div(length, paging.page_size)].tolist()
                length -= passed * paging.page_size
            k, v = storage.read(self.device, pages, length)
            return self.device.upload(k[-storage.window :]), self.device.upload(v[-storage.window :])

    def shrink(self, rows: int | np.ndarray, lengths: int | np.ndarray) -> None:
        """Cut one row, or several at once, to `lengths`."""
        with self.changing_pools():
            self.lengths[rows] = lengths
            for pool, row in product(self.pools, np.atleast_1d(rows).tolist()):
                pool.shrink(row, self.lengths.item(row))

    def copy_row(self, source: int, target: int) -> None:
        """Make one row a copy of another. If this is cut short, doing it again completes it."""
        self.shrink(target, 0)
        if not self.pools:
            self.copy_page(source, target, self.lengths.item(source), 0)
        with self.changing_pools():
            for pool in self.pools:
                pool.share(source, target)
            self.lengths[target] = self.lengths[source]

    @contextmanager
    def changing_pools(self) -> Iterator[None]:
        """Hold this around a change to the pools and the lengths. One that is cut short is not ended."""
        for pool in self.pools:
            pool.begin(self.lengths)
        yield
        for pool in self.pools:
            pool.end()

    def copy_page(self, source: int, target: int, slots: int, window: int) -> None:
        """Copy the first `slots` tokens of a page, in every layer with this window."""
        with self.device.current():
            for layer in self.layers:
                if layer.window == window:
                    self.device.uses(layer.arrays)
                    layer.copy_page(source, target, slots)
