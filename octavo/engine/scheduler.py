"""The one scheduler. Requests join and leave the rows of a paged cache, and share each forward pass.

It tells of their progress in events, of which `generate`, `stream`, the executor and the command line are
views.
"""

from collections import deque
from collections.abc import Generator
from concurrent.futures import CancelledError
from itertools import islice
from typing import NamedTuple

from octavo.engine.network import NO_TOKEN, Flight, Segment
from octavo.engine.request import Event, Request
from octavo.engine.sampling import Choice
from octavo.engine.shapes import PASS_TOKENS, decode_shapes
from octavo.engine.speculation import Speculator
from octavo.engine.token_cache import TokenCache
from octavo.transformer.passes import keys_bound

PLANNED_ROWS = 64  # at most, of the decode steps that are planned ahead


class _Running(NamedTuple):
    """A queued pass, and the requests that it chooses tokens for, by row."""

    flight: Flight
    choosing: dict[int, Request]
    guesses: dict[int, list[int]]  # that it checks
    stream: int  # the key of the one that it is on


class Scheduler:
    """Requests start in order, each once the cache can promise it pages for its full length.

    One thread steps it at a time. Any thread may `add` and `cancel`, and ask what is `waiting`.
    """

    def __init__(self, op: str, cache: TokenCache) -> None:
        self.op = op
        self.cache = cache
        self.network = cache.network
        self.limits = cache.limits
        self._speculator = Speculator(cache.network)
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
        return self.cache.pool.free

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
            for shape in decode_shapes(home.kind, rows, keys_bound(self.cache.cache, 1)):
                self.network.plan(self.op, self.cache.access, shape)

    def add(self, request: Request) -> None:
        self._waiting.append(request)
        if request.done:
            self._sweep_due = True

    def cancel(self, request: Request) -> None:
        """The next step ends the request with a CancelledError."""
        request.cancelled = True
        self._sweep_due = True

    def step(self) -> list[Event]:
        """One pass: a token or more for each decoding row, and up to a chunk of prompts, oldest first.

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
        chosen = iter(running.flight.choices())
        for row, request in running.choosing.items():
            guesses = running.guesses.get(row, [])
            self._accept(row, request, guesses, list(islice(chosen, len(guesses) + 1)))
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
        self._ahead = None
        self._speculator = Speculator(self.network)
        self.cache.close_all()
        return self._take_events() + [Event(request, None, True) for request in ended]

    def run(self, requests: list[Request]) -> Generator[list[Event], None, None]:
        """Take requests to their ends on this thread, yielding each step's events. Closing cancels them."""
        try:
            for request in requests:
                self.add(request)
            while self.busy:
                yield self.step()
        except BaseException as error:
            if isinstance(error, GeneratorExit):  # between steps, so the drafts' caches are fit to go back
                for request in self._active.values():
                    self._speculator.forget(request)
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

    def _accept(self, row: int, request: Request, guesses: list[int], choices: list[Choice]) -> None:
        """Give a request a pass's tokens, up to the first that differs from its guess."""
        if request.done:  # it ended after this pass was queued
            return
        request.passes += 1
        for choice, guess in zip(choices, [*guesses, None], strict=True):
            piece = request.accept(choice)
            self._events.append(Event(request, piece, request.done))
            if request.done or choice.token != guess:
                break
        if guesses and not request.done:
            self.cache.cut(row, len(request.prompt) + len(request.tokens) - 1)
        self.cache.keep(row, request.prompt, request.tokens)
        if request.done:
            self._retire(row)

    def _retire(self, row: int) -> None:
        self._speculator.forget(self._active[row])
        self.cache.close(row)
        del self._active[row]

    def _has_room(self) -> bool:
        """Whether the first waiting request can start."""
        return bool(self._waiting) and self.cache.can_open(self._waiting[0].length)

    def _admit(self) -> None:
        while self._has_room():
            request = self._waiting[0]
            self._active[self.cache.open(len(request.prompt), request.length)] = request
            self._waiting.popleft()

    def _start(self) -> _Running:
        active = {row: request for row, request in self._active.items() if not request.done}
        decoding = sum(bool(request.tokens) for request in active.values())
        guesses = self._speculator.guesses(self.op, active) if decoding == len(active) else {}
        most = PASS_TOKENS[self.network.home.kind] * self.network.stages
        budget = min(self.limits.chunk, max(most - decoding, 1))
        segments = []
        for row, request in active.items():
            if request.tokens:
                ids = [request.tokens[-1], *guesses.get(row, ())]
                segments.append(Segment(row, ids, len(ids)))
            elif budget:
                segments.append(self._prompt_segment(row, request, budget))
                budget -= len(segments[-1].ids)
        if not segments:
            return _Running(Flight([], None), {}, {}, 0)
        choosing = {row: active[row] for row, _, wanted in segments if wanted}
        turns = [
            active[row].turn(guesses.get(row, [])[:i]) for row, _, wanted in segments for i in range(wanted)
        ]
        self.cache.make_room(segments)
        flight = self.network.start(self.op, self.cache.cache, segments, turns)
        return _Running(flight, choosing, guesses, self.network.home.stream_key())

    def _prompt_segment(self, row: int, request: Request, most: int) -> Segment:
        """The next `most` tokens of a prompt. Kept pages are sought as late as this, when there are most."""
        if not self.cache.length(row):
            request.cached_tokens = self.cache.reuse(row, request.prompt)
        self.cache.keep(row, request.prompt, [])
        start = self.cache.length(row)
        return Segment(row, request.prompt[start : start + most], int(start + most >= len(request.prompt)))

    def _follow(self, running: _Running) -> _Running | None:
        """Queue the next decode step before this one's tokens are read, so that a GPU never waits for us.

        If a request then turns out to have ended, one token too many is computed for it, and dropped.
        """
        requests = running.choosing.values()
        home = self.network.home
        if home.kind == "cpu" or running.flight.last is None or running.stream != home.stream_key():
            return None
        if running.guesses or running.choosing != self._active or self._has_room():
            return None
        if any(len(request.tokens) + 1 == request.limit for request in requests):
            return None
        if self._speculator.might_guess(running.choosing):
            return None
        rows = list(running.choosing)
        self.cache.make_room([Segment(row, (NO_TOKEN,), 1) for row in rows])
        turns = [request.turn([NO_TOKEN]) for request in requests]
        flight = self.network.follow(self.op, self.cache.cache, running.flight, rows, turns)
        return None if flight is None else running._replace(flight=flight)
