"""Queued mode: many threads submit requests, and one worker steps their scheduler."""

import atexit
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

from octavo.core.forking import repair_after_fork
from octavo.engine.answers import Answer
from octavo.engine.request import Event, Request
from octavo.engine.scheduler import Scheduler


class _Ticket(NamedTuple):
    future: Future[Answer]
    listener: Callable[[Event], None] | None


class RequestQueue:
    """The worker lives only while there is work. A future stays pending until it has its result, so it can be
    cancelled at any time, and its pages are back in the pool before its result is set.
    """

    def __init__(self, scheduler: Scheduler, size: int) -> None:
        self.scheduler = scheduler
        self._size = size
        self._changed = threading.Condition()
        self._tickets: dict[Request, _Ticket] = {}
        self._worker: threading.Thread | None = None
        self._closed = False
        repair_after_fork(self)

    def put(
        self,
        op: str,
        request: Request,
        timeout: float | None = None,
        listener: Callable[[Event], None] | None = None,
    ) -> Future[Answer]:
        """Queue a request, once there is room. The worker gives each of its events to `listener`."""
        future: Future[Answer] = Future()
        future.add_done_callback(_Canceller(self, request))
        if threading.current_thread() is self._worker:  # a callback, which would be waiting for itself
            timeout = 0
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._closed or self.scheduler.waiting < self._size, timeout
            ):
                raise queue.Full(f"{op}: {self._size} requests are already waiting")
            if self._closed:
                raise RuntimeError(f"{op}: the executor has been shut down; call prepare() first")
            if self._worker is None:
                worker = threading.Thread(target=self._serve, name="octavo-executor", daemon=True)
                worker.start()
                self._worker = worker
                _serving.add(self)
            self._tickets[request] = _Ticket(future, listener)
            self.scheduler.add(request)
        return future

    def check_not_worker(self, op: str) -> None:
        if threading.current_thread() is self._worker:
            raise RuntimeError(f"{op}: a future's callback cannot wait for the executor that is running it")

    def close(self, cancel: bool) -> None:
        """Refuse new requests, and return once the others have finished or been cancelled."""
        with self._changed:
            self._closed = True
            for request in list(self._tickets) if cancel else ():
                self.scheduler.cancel(request)
            worker = self._worker
            self._changed.notify_all()
        if worker is not None:
            worker.join()

    def after_fork(self) -> None:
        """The child starts with an empty queue. The requests that it inherits are the parent's to answer."""
        if threading.current_thread() is self._worker:  # a callback has forked, and its thread goes on
            return
        self._changed = threading.Condition()
        self._worker = None
        _serving.discard(self)
        error = RuntimeError("this request belongs to the process that this one was forked from")
        self.scheduler.abandon(error, waiting_too=True)
        for request, (future, _) in list(self._tickets.items()):
            Future.__init__(future)  # its lock may be held, and its callbacks are the parent's to run
            request.fail(error)
            self._deliver(Event(request, None, True))

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.notify_all()
                if not self.scheduler.busy:
                    self._worker = None
                    _serving.discard(self)
                    return
            try:
                events = self.scheduler.step()
            except BaseException as error:
                events = self.scheduler.abandon(error)
            for event in events:
                try:
                    self._deliver(event)
                except BaseException:  # a future swallows only an Exception of its callbacks
                    logging.getLogger("octavo").exception("octavo: a future's callback raised")

    def _deliver(self, event: Event) -> None:
        request = event.request
        if (ticket := self._tickets.get(request)) is None:
            return
        if ticket.listener is not None:
            ticket.listener(event)
        if not event.done:
            return
        del self._tickets[request]
        future = ticket.future
        try:
            if isinstance(request.error, CancelledError):
                future.cancel()
        finally:
            wanted = future.set_running_or_notify_cancel()
        if wanted and request.error is None:
            future.set_result(request.result())
        elif wanted:
            future.set_exception(request.error)


class _Canceller:
    """A future's first callback. It lets go of the queue, since a caller may keep the future for long."""

    def __init__(self, requests: RequestQueue, request: Request) -> None:
        self._pending = [(requests.scheduler, request)]

    def __call__(self, future: Future[Answer]) -> None:
        scheduler, request = self._pending.pop()
        if future.cancelled():
            scheduler.cancel(request)


_serving: set[RequestQueue] = set()


@atexit.register
def _cancel_all() -> None:
    """A worker must not be inside a kernel when the interpreter frees the compiled code."""
    for request_queue in list(_serving):
        request_queue.close(cancel=True)
