"""What attention adds to `core.repeat`, so that a decode loop is checked and planned only once.

A plan fixes everything but addresses. The lengths of a cache change from call to call, so before each replay
they are written into the plan's sequence table.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from octavo.attention.args import K_POSITION, KEYS, Q_POSITION, Rope, rounded_keys
from octavo.attention.cache import KVCache
from octavo.attention.pages import CallerPages, PagePool
from octavo.attention.sequences import HostSequences, is_plain_vector
from octavo.core.dispatch import Call
from octavo.core.records import Array, ArrayLike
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
        return None, max(cache._lengths.tolist(), default=0).bit_length()
    if is_plain_vector(cache_lengths):
        return Literal(len(cache_lengths)), max(cache_lengths.tolist(), default=0).bit_length()
    return cache_lengths, cache._pages.source if isinstance(cache._pages, CallerPages) else None


class Advance:
    """Brings a plan's sequence table up to date with a cache whose lengths are on the host."""

    def __init__(self, sequences: HostSequences, table: Array, cache: KVCache, rope: Rope) -> None:
        extent = sequences.extent
        self._rows = sequences.rows
        self._new = sequences.new
        self._table = table
        self._host = sequences.table.copy()
        self._keys, self._q_positions, self._k_positions = (
            self._host[:, field] for field in (KEYS, Q_POSITION, K_POSITION)
        )
        # A call takes the plan that it would have made itself, so its bits do not depend on earlier ones.
        self._rounded_keys = rounded_keys(extent.keys)
        self._most_keys = sequences.planned.keys
        self._last_position = (
            cache.capacity if rope.table is None else len(rope.table) - max(extent.queries, 1)
        )

    def run(
        self, op: str, repeat: Repeat, q: ArrayLike, cache: KVCache, given: np.ndarray | None
    ) -> list[ArrayLike] | None:
        """The results, or None if these lengths need another plan or an error. `given` is `cache_lengths`."""
        past = cache._lengths[self._rows] if given is None else given
        keys = past + self._new
        positions = past.tolist()
        longest = max(keys.tolist())
        if min(positions) < 0 or max(positions) > self._last_position:
            return None
        if longest > self._most_keys or rounded_keys(longest) != self._rounded_keys:
            return None
        if not self._has_pages(cache, past):
            with Call(op) as call:
                call.array("q", q)  # whose stream the copies of pages and of the page table must take
                cache._make_room(op, self._rows, self._new, past)
        self._keys[...] = keys
        self._q_positions[...] = past
        self._k_positions[...] = past
        repeat.write(self._table, self._host)
        results = repeat.run()
        if given is None:
            cache._commit(self._rows, keys)
        return results

    def _has_pages(self, cache: KVCache, past: np.ndarray) -> bool:
        pages = cache._pages
        if isinstance(pages, PagePool):
            return cache._table_version == pages.version and pages.has_room(self._rows, past, self._new)
        return pages is None  # a caller's table is read and checked by every call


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
    appends, advance = repeat.plan.notes
    if cache is not None:
        cache._check_memory(op, writing=appends)
    return repeat.run() if advance is None else advance.run(op, repeat, q, cache, cache_lengths)
