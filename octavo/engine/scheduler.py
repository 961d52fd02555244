"""The one scheduler. Requests join and leave the rows of a paged cache, and share each forward pass.

It tells of their progress in events, of which `generate`, `stream`, the executor and the command line are
views.
"""

from collections import deque
from collections.abc import Generator
from concurrent.futures import CancelledError
from typing import NamedTuple

from octavo.core.arithmetic import ceil_div
from octavo.engine.network import NO_TOKEN, Flight, Network, Segment
from octavo.engine.request import Event, Request
from octavo.engine.shapes import PASS_TOKENS, decode_shapes
from octavo.transformer.cache import CacheAccess
from octavo.transformer.passes import keys_bound

FIRST_TOKENS = 1024  # that a growing cache starts with room for
PLANNED_ROWS = 64  # at most, of the decode steps that are planned ahead
HEADROOM = 128  # tokens of each answer that a cache makes room for ahead of time, when it grows


class Limits(NamedTuple):
    rows: int  # requests that run at once
    capacity: int  # tokens of one request
    page_size: int
    n_pages: int
    chunk: int  # prompt tokens in a pass
    grows: bool  # whether the pages are allocated as tokens come, rather than at once


class _Running(NamedTuple):
    """A queued pass, and the requests that it chooses tokens for, by row."""

    flight: Flight
    choosing: dict[int, Request]
    stream: int  # the key of the one that it is on


class Scheduler:
    """A request starts once the pool can promise it pages for its full length, so none is stalled or evicted.

    One thread steps it at a time. Any thread may `add` and `cancel`, and ask what is `waiting`.
    """

    def __init__(self, op: str, network: Network, limits: Limits) -> None:
        self.op = op
        self.network = network
        self.limits = limits
        first = (
            min(ceil_div(FIRST_TOKENS, limits.page_size), limits.n_pages) if limits.grows else limits.n_pages
        )
        self.cache = network.new_cache(op, limits.rows, limits.capacity, limits.page_size, first)
        self._access = CacheAccess(self.cache)
        assert self._access.pool is not None
        self._pool = self._access.pool
        self._pool.most_pages = limits.n_pages
        self._waiting: deque[Request] = deque()
        self._active: dict[int, Request] = {}  # by row, oldest first
        self._ahead: _Running | None = None  # a decode step that was queued before the last one was read
        self._events: list[Event] = []  # of the step under way
        self._sweep_due = False  # whether a waiting request may have ended

    @property
    def busy(self) -> bool:
        """Whether a request has yet to have its last event."""
        return bool(self._waiting or self._active)

    @property
    def waiting(self) -> int:
        """The requests that have not started, less those that are cancelled."""
        return sum(not request.cancelled for request in list(self._waiting))

    @property
    def free_pages(self) -> int:
        """Pages that no request holds. Unlike the cache's own count, any thread may read this."""
        return self._pool.free

    @property
    def nbytes(self) -> int:
        """Of the cache."""
        return self._access.nbytes

    def check_fits(self, op: str, request: Request) -> None:
        most = min(self.limits.capacity, self.limits.n_pages * self.limits.page_size)
        if request.length > most:
            raise ValueError(
                f"{op}: {len(request.prompt)} prompt tokens and max_new_tokens={request.limit} "
                f"can never fit: the cache holds at most {most} tokens of one request"
            )

    def plan_ahead(self) -> None:
        """Plan the greedy decode steps of short sequences now, so that no request waits for those."""
        home = self.network.home
        rows = min(self.limits.rows, PLANNED_ROWS)
        with home.current():
            for shape in decode_shapes(home.kind, rows, keys_bound(self.cache, 1)):
                self.network.plan(self.op, self._access, shape)

    def add(self, request: Request) -> None:
        self._waiting.append(request)
        if request.done:
            self._sweep_due = True

    def cancel(self, request: Request) -> None:
        """The next step ends the request with a CancelledError."""
        request.cancelled = True
        self._sweep_due = True

    def step(self) -> list[Event]:
        """One pass: a token for each decoding row, and up to a chunk of prompts, oldest first.

        If it raises, `abandon` must follow. A request's pages are free by the time of its last event.
        """
        if self._sweep_due:
            self._sweep()
        running = self._ahead
        self._ahead = None
        if running is None:
            self._admit()
            if self._events or not self._active:  # the ends of requests do not wait for a pass
                return self._take_events()
            running = self._start()
        self._ahead = self._follow(running)
        for (row, request), choice in zip(running.choosing.items(), running.flight.choices(), strict=True):
            if not request.done:  # it may have ended after this pass was queued
                piece = request.accept(choice)
                self._events.append(Event(request, piece, request.done))
                if request.done:
                    self._retire(row)
        return self._take_events()

    def abandon(self, error: BaseException, waiting_too: bool = False) -> list[Event]:
        """End the running requests with `error`. It puts right whatever an unfinished step left behind."""
        ended = dict.fromkeys([*self._active.values(), *(self._waiting if waiting_too else ())])
        for request in ended:
            if not request.done:
                request.fail(error)
        if waiting_too:
            self._waiting.clear()
        self._active.clear()
        self.cache.reset()
        for row in range(self.limits.rows):
            self._pool.release(row)
        return self._take_events() + [Event(request, None, True) for request in ended]

    def run(self, requests: list[Request]) -> Generator[list[Event], None, None]:
        """Take requests to their ends on this thread, yielding each step's events. Closing cancels them."""
        try:
            for request in requests:
                self.add(request)
            while self.busy:
                yield self.step()
        except BaseException:
            self.abandon(CancelledError(), waiting_too=True)
            raise

    def _take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def _sweep(self) -> None:
        """End the cancelled requests, and those that asked for no tokens."""
        self._sweep_due = False
        ended = [request for request in list(self._waiting) if request.cancelled or request.done]
        for request in ended:
            self._waiting.remove(request)
        for row, request in list(self._active.items()):
            if request.cancelled or request.done:
                self._retire(row)
                ended.append(request)
        for request in ended:
            if request.cancelled:
                request.fail(CancelledError())
            self._events.append(Event(request, None, True))

    def _retire(self, row: int) -> None:
        self._access.empty_row(row)
        self._pool.release(row)
        del self._active[row]

    def _has_room(self) -> bool:
        """Whether the first waiting request can start."""
        if not self._waiting or len(self._active) == self.limits.rows:
            return False
        return self._pool.can_reserve(self._waiting[0].length)

    def _admit(self) -> None:
        while self._has_room():
            row = next(row for row in range(self.limits.rows) if row not in self._active)
            self._active[row] = self._waiting[0]
            self._pool.reserve(row, self._waiting.popleft().length)

    def _start(self) -> _Running:
        decoding = sum(bool(request.tokens) for request in self._active.values())
        most = PASS_TOKENS[self.network.home.kind] * self.network.stages
        budget = min(self.limits.chunk, max(most - decoding, 1))
        segments = []
        choosing = {}
        for row, request in self._active.items():
            count = 1 if request.tokens else min(len(request.unfed), budget)
            if count and not request.done:
                last = count == len(request.unfed)
                segments.append(Segment(row, request.unfed[:count], int(last)))
                request.unfed = request.unfed[count:]
                budget -= 0 if request.tokens else count
                if last:
                    choosing[row] = request
        if not segments:
            return _Running(Flight([], None), {}, 0)
        self._make_room(sum(self._pool.pages_for(len(segment.ids)) for segment in segments))
        turns = [request.turn() for request in choosing.values()]
        flight = self.network.start(self.op, self.cache, segments, turns)
        return _Running(flight, choosing, self.network.home.stream_key())

    def _follow(self, running: _Running) -> _Running | None:
        """Queue the next decode step before this one's tokens are read, so that a GPU never waits for us.

        If a request then turns out to have ended, one token too many is computed for it, and dropped.
        """
        requests = running.choosing.values()
        home = self.network.home
        if home.kind == "cpu" or running.flight.last is None or running.stream != home.stream_key():
            return None
        if running.choosing != self._active or self._has_room():
            return None
        if any(len(request.tokens) + 1 == request.limit for request in requests):
            return None
        self._make_room(len(requests))
        turns = [request.turn([NO_TOKEN]) for request in requests]
        flight = self.network.follow(self.op, self.cache, running.flight, list(running.choosing), turns)
        return None if flight is None else running._replace(flight=flight)

    def _make_room(self, pages: int) -> None:
        """Grow the cache if the next pass, which takes `pages` at most, might not fit."""
        pool = self._pool
        if pool.n_pages == pool.most_pages or pool.free >= pages:
            return

        def held(ahead: int) -> int:
            requests = self._active.values()
            return sum(pool.pages_for(min(len(r.prompt) + len(r.tokens) + ahead, r.length)) for r in requests)

        if held(1) > pool.n_pages:
            self.network.planner.forget(self.cache)
            self._access.grow(min(max(held(HEADROOM), 2 * pool.n_pages), pool.most_pages))
