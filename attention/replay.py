"""What attention adds to `core.repeat`, so that a decode loop is checked and planned only once.

A plan fixes everything but addresses. The lengths of a cache change from call to call, so before each replay
they are written into the plan's sequence table.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from octavo.attention.args import K_POSITION, KEYS, Q_POSITION, Rope, rounded_keys
from octavo.attention.cache import KVCache, rows_of
from octavo.attention.pages import CallerPages
from octavo.attention.rows import CacheRows
from octavo.attention.sequences import HostSequences, is_plain_vector
from octavo.core.dispatch import Call
from octavo.core.records import Array, ArrayLike, Heads
from octavo.core.repeat import Repeat, describe_with

MAX_LISTED = 1024  # values of one argument that may go into a key


class Literal(NamedTuple):
    """Goes into a key as it is, in place of an argument that the steps do not point at."""

    value: Hashable


describe_with(Literal, lambda literal: (literal.value, ()))


def by_value(lengths: object) -> object:
    """Lengths on the host are copied into the plan's table, so the key must hold their values."""
    if lengths is None:
        return None
    if type(lengths) is np.ndarray and lengths.dtype.kind == "i" and lengths.size <= MAX_LISTED:
        return Literal((lengths.shape, lengths.dtype, lengths.tobytes()))
    if type(lengths) is list and len(lengths) <= MAX_LISTED and set(map(type, lengths)) == {int}:
        return Literal(tuple(lengths))
    return lengths


def cache_state(cache: object, cache_lengths: object) -> tuple[object, object]:
    """What stands in a key for `cache_lengths`, and for what else may differ between calls on one cache.

    Lengths on the host go in only by their magnitude, so that short and long rows each keep their plan.
    """
    if type(cache) is not KVCache:
        return cache_lengths, None
    if cache_lengths is None:
        return None, _magnitude(rows_of(cache).lengths)
    if is_plain_vector(cache_lengths):
        return Literal(len(cache_lengths)), _magnitude(cache_lengths)
    pages = rows_of(cache).pages
    return cache_lengths, pages.source if isinstance(pages, CallerPages) else None


def _magnitude(lengths: np.ndarray) -> int:
    """The keys for which a step of one token after `lengths` is planned."""
    return rounded_keys(max(lengths.tolist(), default=0) + 1)


class Advance:
    """Brings a plan's sequence table up to date with a cache whose lengths are on the host."""

    def __init__(self, sequences: HostSequences, table: Array, rope: Rope, mask: Heads) -> None:
        extent = sequences.extent
        self._rows = sequences.rows
        self._new = sequences.new
        self._table = table
        self._host = sequences.table.copy()
        self._keys = self._host[:, KEYS]
        self._q_positions = self._host[:, Q_POSITION]
        self._k_positions = self._host[:, K_POSITION]
        # A call takes only the plan that it would make itself, so its bits do not depend on earlier calls.
        rounded = rounded_keys(extent.keys)
        self._least_keys = rounded // 2 + 1 if rounded_keys(rounded // 2) < rounded else 0
        self._most_keys = sequences.planned.keys
        if rope.table is not None:
            last_position = len(rope.table) - extent.queries
            self._most_keys = min(self._most_keys, last_position + int(self._new.min()))
        if mask.data is not None and mask.data.shape[-1] > 1:  # it has to span the keys
            self._most_keys = min(self._most_keys, mask.data.shape[-1])

    def run(
        self, op: str, repeat: Repeat, q: ArrayLike, cache: CacheRows, given: np.ndarray | None
    ) -> list[ArrayLike] | None:
        """The results, or None if these lengths need another plan or an error. `given` is `cache_lengths`."""
        past = cache.lengths[self._rows] if given is None else given
        keys = past + self._new
        if not self._least_keys <= max(keys.tolist()) <= self._most_keys:
            return None
        if given is not None and not 0 <= min(given.tolist()) <= max(given.tolist()) <= self._most_keys:
            return None
        if cache.pages is not None:
            if cache.growth_for(self._rows, past, self._new):
                return None
            self._take_pages(op, repeat, q, cache, past)
        self._keys[...] = keys
        self._q_positions[...] = past
        self._k_positions[...] = past
        repeat.write(self._table, self._host)
        results = repeat.run()
        if given is None:
            cache.commit(self._rows, keys)
        return results

    def _take_pages(self, op: str, repeat: Repeat, q: ArrayLike, cache: CacheRows, past: np.ndarray) -> None:
        def copy_page(source: int, target: int, slots: int, window: int) -> None:
            with Call(op) as call:
                call.array("q", q)  # which gives the copy its stream
                cache.copy_page(source, target, slots, window)

        cache.take_pages(op, self._rows, past, self._new, copy_page)
        cache.send_tables(repeat.write)


class Notes(NamedTuple):
    """What a plan of `fused_attention` remembers beside its steps."""

    appends: bool
    advance: Advance | None


def replay(
    op: str, repeat: Repeat, q: ArrayLike, cache: KVCache | None, cache_lengths: Array | None
) -> list[ArrayLike] | None:
    """The new results of the call's plan, or None if the call has to be checked and planned."""
    if repeat.plan is None:
        return None
    if cache is None:
        return repeat.run()
    appends, advance = repeat.plan.notes
    rows = rows_of(cache)
    rows.check_loans(op, writing=appends)
    return repeat.run() if advance is None else advance.run(op, repeat, q, rows, cache_lengths)
