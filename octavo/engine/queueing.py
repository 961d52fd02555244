"""Queued mode: many threads submit requests, and one worker batches them."""

import atexit
import queue
import threading
from collections import deque
from concurrent.futures import CancelledError, Future
from typing import Any

from octavo.engine.batcher import Batcher
from octavo.engine.request import Request


class RequestQueue:
    """The worker lives only while there is work. A future stays pending until it has its result, so it can be
    cancelled at any time, and its pages are back in the pool before its result is set.
    """

    def __init__(self, batcher: Batcher, size: int) -> None:
        self._batcher, self._size = batcher, size
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Request, Future[Any]]] = deque()
        self._worker: threading.Thread | None = None
        self._closed = self._cancelling = False

    def put(self, op: str, request: Request, timeout: float | None) -> Future[Any]:
        future: Future[Any] = Future()
        if threading.current_thread() is self._worker:  # a callback, which would be waiting for itself
            timeout = 0
        with self._changed:
            if not self._changed.wait_for(lambda: self._closed or self._has_room(), timeout):
                raise queue.Full(f"{op}: {self._size} requests are already waiting")
            if self._closed:
                raise RuntimeError(f"{op}: the executor has been shut down; call prepare() first")
            if self._worker is None:
                worker = threading.Thread(target=self._serve, name="octavo-executor", daemon=True)
                worker.start()
                self._worker = worker
                _serving.add(self)
            self._waiting.append((request, future))
        return future

    def _has_room(self) -> bool:
        """Cancelled requests stay in line until the worker's next pass, but do not count."""
        return sum(not future.cancelled() for _, future in self._waiting) < self._size

    def check_not_worker(self, op: str) -> None:
        if threading.current_thread() is self._worker:
            raise RuntimeError(f"{op}: a future's callback cannot wait for the executor that is running it")

    def close(self, cancel: bool) -> None:
        """Refuse new requests, and return once the others have finished or been cancelled."""
        with self._changed:
            self._closed, self._cancelling, worker = True, cancel or self._cancelling, self._worker
            self._changed.notify_all()
        if worker is not None:
            worker.join()

    def _serve(self) -> None:
        running: list[tuple[Request, Future[Any]]] = []
        while True:
            with self._changed:
                for request, future in (*running, *self._waiting):
                    if self._cancelling or future.cancelled():
                        request.fail(CancelledError())
                self._batcher.retire()
                over = [pair for pair in (*running, *self._waiting) if pair[0].done]
                running = [pair for pair in running if not pair[0].done]
                self._waiting = deque(pair for pair in self._waiting if not pair[0].done)
                while self._waiting and self._batcher.admit(self._waiting[0][0]):
                    running.append(self._waiting.popleft())
                self._changed.notify_all()
                if not running and not over:
                    self._worker = None
                    _serving.discard(self)
                    return
            for request, future in over:  # outside the lock: this runs the callers' callbacks
                _settle(request, future)
            try:
                self._batcher.step()
            except BaseException as error:
                for request, _ in running:
                    request.fail(error)


def _settle(request: Request, future: Future[Any]) -> None:
    if isinstance(request.error, CancelledError):
        future.cancel()
    if future.set_running_or_notify_cancel():
        if request.error is None:
            future.set_result(request.result())
        else:
            future.set_exception(request.error)


_serving: set[RequestQueue] = set()


@atexit.register
def _cancel_all() -> None:
    """A worker must not be inside a kernel when the interpreter frees the compiled code."""
    for request_queue in list(_serving):
        request_queue.close(cancel=True)
