"""The inside of a cache: the lengths and pages of its rows, which any number of layers share."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from octavo.attention.args import BLOCK, MAX_HEAD_DIM, NO_ROPE, AppendArgs, Store, sequence_table
from octavo.attention.kernels import kernels_for
from octavo.attention.loans import Loan
from octavo.attention.pages import CallerPages, CopyPage, PagePool
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.device import Device
from octavo.core.dispatch import Call, host_integers
from octavo.core.dtypes import dtype_named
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


def key_value_pair(call: Call, k: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    """Views of k and v, which must agree in dtype and in their four axes."""
    k = call.floats("k", k)
    if k.ndim != 4:
        raise ValueError(f"{call.op}: k must have shape (batch, tokens, n_kv_heads, head_dim); got {k.shape}")
    checks.integer(call.op, "n_kv_heads", k.shape[2], 1)
    checks.integer(call.op, "head_dim", k.shape[3], 1, MAX_HEAD_DIM)
    v = call.floats("v", v, k.shape)
    if v.dtype != k.dtype:
        raise TypeError(f"{call.op}: k and v must have one dtype; got {k.dtype} and {v.dtype}")
    return k, v


class CacheRows:
    """What lies behind a public cache. One thread uses it at a time.

    Tokens come in by `make_room`, then the kernels, then `commit`. Until the last of those, the rows read as
    they did before, so an error or an interrupt leaves nothing to undo.
    """

    def __init__(
        self,
        device: Device,
        layers: list[Storage],
        lengths: np.ndarray,
        capacity: int,
        pages: PagePool | CallerPages | None = None,
        loans: tuple[Loan, ...] = (),
    ) -> None:
        self.device = device
        self.layers = layers
        self.lengths = lengths
        self.capacity = capacity
        self.pages = pages
        self.loans = loans  # the caller's arrays, if the layers are views of them
        self._table = None if pages is None else device.upload(pages.table)
        self._table_version = 0

    @classmethod
    def allocate(
        cls,
        op: str,
        device: Device,
        shapes: list[tuple[int, int]],
        batch: int,
        capacity: int,
        dtype: DTypeLike,
        page_size: int | None,
        n_pages: int | None,
    ) -> Self:
        """Empty rows, with storage of their own for layers of the given (n_kv_heads, head_dim)."""
        batch = checks.integer(op, "batch", batch)
        capacity = checks.integer(op, "capacity", capacity, 0, MAX_TOKENS)
        element = dtype_named(op, "dtype", dtype, CACHE_DTYPES)
        if page_size is None:
            if n_pages is not None:
                raise ValueError(f"{op}: n_pages needs a page_size")
            slots = round_up(capacity, BLOCK)
            count = batch
        else:
            slots = checks.integer(op, "page_size", page_size, 1, MAX_TOKENS)
            count = (
                batch * ceil_div(capacity, slots)
                if n_pages is None
                else checks.integer(op, "n_pages", n_pages)
            )
        with device.current():
            layers = [Storage.allocate(device, count, slots, *shape, element) for shape in shapes]
            pages = None if page_size is None else PagePool(batch, capacity, slots, count)
            rows = cls(device, layers, np.zeros(batch, np.int64), capacity, pages)
            device.synchronize()  # appends may come on other streams
        return rows

    @property
    def batch(self) -> int:
        return len(self.lengths)

    def free_pages(self) -> int | None:
        if not isinstance(self.pages, PagePool):
            return None
        self.pages.begin(self.lengths)  # which puts the counts right after an unfinished change
        self.pages.end()
        return self.pages.free

    def store(self, layer: int) -> Store:
        """A layer as kernels see it. Its page table is as new as the last `send_table`."""
        return self.layers[layer].store(self._table)

    @cached_property
    def description(self) -> tuple[Hashable, list[Array]]:
        """All that a plan may assume of one layer that never grows, and the arrays that it may point at."""
        arrays = self.layers[0].arrays + ([] if self._table is None else [self._table])
        layouts = [(a.shape, a.strides, a.dtype, self.device.address(a) % ALIGNMENT) for a in arrays]
        kind = (self.device.name, type(self.pages), bool(self.loans), self.batch, self.capacity)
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

    def check_fits(
        self, call: Call, shape: tuple[int, ...], arrays: dict[str, Array], layer: int = 0
    ) -> None:
        """Check that tokens of (n_kv_heads, head_dim) fit, and that writing them cannot change `arrays`."""
        call.on("cache", self.device)
        storage = self.layers[layer]
        if shape != storage.k.shape[-2:]:
            raise ValueError(
                f"{call.op}: the cache holds (n_kv_heads, head_dim) = {storage.k.shape[-2:]}; got {shape}"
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
        self.take_pages(op, rows, past, counts, self.copy_page)
        return past

    def take_pages(
        self, op: str, rows: np.ndarray, past: np.ndarray, counts: np.ndarray, copy_page: CopyPage
    ) -> None:
        """The rest of `make_room`, for tokens that are known to be within the capacity."""
        if self.pages is not None:
            self.pages.begin(self.lengths)
            self.pages.prepare(op, rows, past, counts, copy_page)

    def send_table(self, write: Callable[[Array, np.ndarray], None]) -> None:
        """Bring the device's copy of the page table up to date."""
        if self.pages is not None and self._table_version != self.pages.version:
            write(self._table, self.pages.table)
            self._table_version = self.pages.version

    def commit(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Take in the tokens that were written since `make_room`."""
        self.lengths[rows] = lengths
        if self.pages is not None:
            self.pages.end()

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
                self.check_fits(call, k.shape[2:], {"k": k, "v": v}, layer)
                if k.shape[:2] != (batch, tokens):
                    raise ValueError(
                        f"{op}: every layer needs (batch, tokens) = {(batch, tokens)}; got {k.shape[:2]}"
                    )
            chosen = self.select(op, rows, batch)
            counts = per_row(op, "lengths", tokens if lengths is None else lengths, batch, tokens)
            past = self.make_room(op, chosen, counts)
            self.send_table(self.device.write)
            table = self.device.upload(sequence_table(chosen, 0, past + counts, counts, past))
            steps = []
            for layer, (k, v) in enumerate(pairs):
                args = AppendArgs(heads(k), heads(v), self.store(layer), table, NO_ROPE, tokens)
                steps += kernels_for(self.device).append(args, batch)
            self.device.run(steps)
            self.commit(chosen, past + counts)

    def resize_pool(self, n_pages: int) -> None:
        """Move into a pool of `n_pages`, a layer at a time. Every address changes.

        It may be smaller only if the rows are empty and the kept pages fit.
        """
        pool = self.pages
        assert isinstance(pool, PagePool)
        self.free_pages()
        kept = 0 if pool.blank == pool.n_pages else min(pool.n_pages, n_pages)
        if n_pages < pool.n_pages:
            pool.gather_spare(self.copy_page)
        with self.device.current():
            for index, layer in enumerate(self.layers):
                self.layers[index] = layer.resized(self.device, n_pages, kept)
            pool.resize(n_pages)
            self._table = self.device.upload(pool.table)
        self.free_pages()  # which counts them

    # Reading, cutting and copying.

    def read(self, op: str, layer: int, row: int) -> tuple[Array, Array]:
        """Copies of one layer's keys and values for a row."""
        row = checks.integer(op, "row", row, 0, self.batch - 1)
        self.check_loans(op, writing=False)
        length = self.lengths.item(row)
        with self.device.current():
            self.device.refuse_capture(op, "a cache keeps its lengths on the host")
            if isinstance(self.pages, CallerPages):
                self.pages.prepare(op, np.array([row]), np.array([length]), np.array([0]))
            if self.pages is None:
                pages = [row]
            else:
                pages = self.pages.table[row, : ceil_div(length, self.pages.page_size)].tolist()
            k, v = self.layers[layer].read(self.device, pages, length)
            return self.device.upload(k), self.device.upload(v)

    def shrink(self, rows: int | np.ndarray, lengths: int | np.ndarray) -> None:
        """Cut one row, or several at once, to `lengths`."""
        if not isinstance(self.pages, PagePool):
            self.lengths[rows] = lengths
            return
        self.pages.begin(self.lengths)
        self.lengths[rows] = lengths
        for row in np.atleast_1d(rows).tolist():
            self.pages.shrink(row, self.lengths.item(row))
        self.pages.end()

    def copy_row(self, source: int, target: int) -> None:
        """Make one row a copy of another. If this is cut short, doing it again completes it."""
        self.shrink(target, 0)
        if isinstance(self.pages, PagePool):
            self.pages.begin(self.lengths)
            self.pages.share(source, target)
            self.lengths[target] = self.lengths[source]
            self.pages.end()
        else:
            self.copy_page(source, target, self.lengths.item(source))
            self.lengths[target] = self.lengths[source]

    def copy_page(self, source: int, target: int, slots: int) -> None:
        """Copy the first `slots` tokens of a page, in every layer."""
        with self.device.current():
            for layer in self.layers:
                self.device.uses(layer.arrays)
                layer.copy_page(source, target, slots)
