"""Continuous batching: requests join and leave the rows of one cache, and share each forward pass."""

from collections.abc import Iterator

from octavo.engine.network import Network, Segment
from octavo.engine.request import Request
from octavo.transformer.cache import StackCache


class Batcher:
    """A request reserves the pages of its full length when it joins, so none is ever stalled or evicted."""

    def __init__(
        self, op: str, network: Network, cache: StackCache, chunk: int, page_size: int | None = None
    ) -> None:
        self.op, self.network, self.cache, self._chunk = op, network, cache, chunk
        self._page_size = page_size or max(cache.capacity, 1)
        self._rows = len(cache.lengths)
        self._n_pages = self._rows if cache.free_pages is None else cache.free_pages
        self.active: dict[int, Request] = {}

    def _pages(self, request: Request) -> int:
        return -(-request.length // self._page_size)

    def check_fits(self, op: str, request: Request) -> None:
        if request.length > (most := min(self.cache.capacity, self._n_pages * self._page_size)):
            raise ValueError(
                f"{op}: {len(request.prompt)} prompt tokens and max_new_tokens={request.limit} "
                f"can never fit: the cache holds at most {most} tokens of one request"
            )

    def admit(self, request: Request) -> bool:
        """Give a request a row, if there is room."""
        if (
            len(self.active) == self._rows
            or sum(map(self._pages, (*self.active.values(), request))) > self._n_pages
        ):
            return False
        self.active[next(row for row in range(self._rows) if row not in self.active)] = request
        return True

    def retire(self) -> None:
        for row in [row for row, request in self.active.items() if request.done]:
            self.cache._shrink(row, 0)
            del self.active[row]

    def step(self) -> None:
        """One pass: a token for each decoding row, and up to `chunk` tokens of prompts, oldest first."""
        self.retire()
        budget, segments, served = self._chunk, [], []
        for row, request in self.active.items():
            count = 1 if request.tokens else min(len(request.unfed), budget)
            budget -= 0 if request.tokens else count
            if count:
                segments.append(Segment(row, request.unfed[:count], int(count == len(request.unfed))))
                served.append(request)
        if not segments:
            return
        choosing = [request for request, segment in zip(served, segments, strict=True) if segment.wanted]
        outputs = self.network.forward(self.op, self.cache, segments, [r.sampler for r in choosing])
        for request, segment in zip(served, segments, strict=True):
            request.unfed = request.unfed[len(segment.ids) :]
        for request, output in zip(choosing, outputs, strict=True):
            request.accept(int(output))
        self.retire()

    def drive(self, requests: list[Request]) -> Iterator[None]:
        """Run requests to their ends on this thread, yielding after each pass."""
        waiting = [request for request in reversed(requests) if not request.done]
        try:
            while waiting or self.active:
                while waiting and self.admit(waiting[-1]):
                    waiting.pop()
                self.step()
                yield
        finally:
            for request in self.active.values():
                request.done = True
            self.retire()
