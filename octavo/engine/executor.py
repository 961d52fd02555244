"""`Executor`: a model's life cycle on its device, and a queue that many callers share."""

import os
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, Self, Unpack, overload

import numpy as np

from octavo.checkpoints.messages import Messages
from octavo.checkpoints.saving import as_plain, on_host, write_folder
from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.engine import choosing
from octavo.engine.answers import Answer
from octavo.engine.engine import DEFAULT_CAPACITY
from octavo.engine.model import Model, engine_of, options_of
from octavo.engine.queueing import RequestQueue
from octavo.engine.request import (
    Event,
    Keywords,
    Options,
    Order,
    Prompt,
    Prompts,
    Request,
)
from octavo.engine.scheduler import Scheduler
from octavo.engine.token_cache import Limits, TokenCache
from octavo.quant.weight import QuantizedWeight
from octavo.transformer.args import SEARCHES


class Executor:
    """Runs a model through a life cycle: new, `prepare`, ready, `detach` or `reset`.

    It takes the model over from its last executor, which must not be in use. `prepare` makes a paged cache
    for `max_batch` requests of up to `capacity` tokens, with `n_pages` pages (enough for all, by default).
    A pass takes up to `chunk` tokens of prompts, and `max_queue` requests may wait.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_batch: int = 8,
        capacity: int | None = None,
        page_size: int = 16,
        n_pages: int | None = None,
        chunk: int = 256,
        max_queue: int = 256,
    ) -> None:
        op = "Executor"
        context = checks.instance(op, "model", model, Model).context_length
        rows = checks.integer(op, "max_batch", max_batch, 1)
        capacity = min(context, DEFAULT_CAPACITY) if capacity is None else capacity
        capacity = checks.integer(op, "capacity", capacity, 1, context)
        page_size = checks.integer(op, "page_size", page_size, 1)
        n_pages = rows * ceil_div(capacity, page_size) if n_pages is None else n_pages
        n_pages = checks.integer(op, "n_pages", n_pages, 1)
        chunk = checks.integer(op, "chunk", chunk, 1)
        self._limits = Limits(rows, capacity, page_size, n_pages, chunk, grows=False)
        self._max_queue = checks.integer(op, "max_queue", max_queue, 1)
        self._queue: RequestQueue | None = None
        self._engine = engine_of(model)
        self._lease = self._engine.new_lease()

    @property
    def state(self) -> str:
        """One of "new", "ready" and "detached"; "replaced" once another executor has the model."""
        return self._lease.state

    @property
    def free_pages(self) -> int | None:
        """Pages that no request holds; None unless ready."""
        requests = self._queue
        return None if requests is None else requests.scheduler.free_pages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if self.state != "replaced":
            self.reset(cancel=kind is not None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Executor cannot be copied or pickled; copy its Model, and make another")

    def prepare(self, *, compile_only: bool = False) -> Self:
        """Place the weights, compile every kernel that passes of any size need, warm up, and make the cache.

        With `compile_only` it stops before the cache and stays new, having filled the kernel cache on disk.
        That then has the kernels of `Model.generate` too.
        """
        op = "prepare"
        engine = self._engine
        self.reset()
        with engine.lock:
            self._check_held(op)
            engine.load_kernels(op, self._limits, SEARCHES)
            choosing.load_kernels(engine.device)
            if compile_only:
                capacity = min(engine.architecture.context, DEFAULT_CAPACITY)
                engine.load_kernels(op, engine.limits._replace(capacity=capacity), SEARCHES)
            limits = Limits(1, 1, self._limits.page_size, 1, 1, grows=False) if compile_only else self._limits
            scheduler = Scheduler(
                "Executor", TokenCache("Executor", engine.placed(op), limits, engine.reuse_bytes)
            )
            warm_up = Request(op, engine.architecture, engine.vocabulary, [0], Options(1))
            for _ in scheduler.run([warm_up]):
                pass
            if not compile_only:
                if engine.links is None:  # ranks choose their tokens outside the pass
                    scheduler.plan_ahead()
                self._queue = RequestQueue(scheduler, self._max_queue)
                self._lease.state = "ready"
        return self

    @overload
    def run(self, prompt: str | Messages, max_new_tokens: int = ..., **options: Unpack[Keywords]) -> str: ...

    @overload
    def run(
        self, prompt: Sequence[int], max_new_tokens: int = ..., **options: Unpack[Keywords]
    ) -> list[int]: ...

    @overload
    def run(self, prompt: Prompts, max_new_tokens: int = ..., **options: Unpack[Keywords]) -> Any: ...

    def run(
        self, prompt: Prompts, max_new_tokens: int = 128, **options: Unpack[Keywords]
    ) -> Answer | list[Answer]:
        """`Model.generate` on the prepared cache. Any number of threads may call it, beside `submit`."""
        op = "run"
        return self._finished(op, prompt, options_of(op, self._engine, max_new_tokens, options)).result()

    def complete(
        self,
        prompt: Prompts,
        max_new_tokens: int = 128,
        *,
        logprobs: int | None = None,
        **options: Unpack[Keywords],
    ) -> Any:
        """`Model.complete` on the prepared cache: `run`, giving a `Completion` for each prompt."""
        op = "complete"
        chosen = options_of(op, self._engine, max_new_tokens, options)._replace(logprobs=logprobs)
        return self._finished(op, prompt, chosen).completion()

    def stream(
        self, prompt: Prompts, max_new_tokens: int = 128, **options: Unpack[Keywords]
    ) -> Iterator[Any]:
        """`Model.stream` on the prepared cache, in passes that it shares with the other callers.

        Its requests are queued when the first piece is asked for, and are cancelled if the stream is dropped.
        """
        op = "stream"
        requests = self._ready(op, queued=True)
        order = self._order(op, requests, prompt, options_of(op, self._engine, max_new_tokens, options))
        return order.pieces(_queued(op, requests, order, every_event=True))

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        *,
        timeout: float | None = None,
        **options: Unpack[Keywords],
    ) -> Future[Any]:
        """Queue one prompt, with `generate`'s options, and return a future that can be cancelled at any time.

        A bad request fails its own future, and one that the cache can never hold raises at once. While the
        queue is full this waits, and raises `queue.Full` after `timeout` seconds.
        """
        op = "submit"
        requests = self._ready(op, queued=True)
        timeout = None if timeout is None else checks.real(op, "timeout", timeout, 0, threading.TIMEOUT_MAX)
        chosen = options_of(op, self._engine, max_new_tokens, options)
        try:
            request = Request(op, self._engine.architecture, self._engine.vocabulary, prompt, chosen)
        except (TypeError, ValueError) as error:
            failed: Future[Answer] = Future()
            failed.set_exception(error)
            return failed
        requests.scheduler.check_fits(op, request)
        return requests.put(op, request, timeout)

    def weights_to_host(self) -> dict[str, QuantizedWeight | np.ndarray]:
        """This rank's weights by name, in host memory: QuantizedWeights, and copies of the float arrays.

        Those of the default format are rounded again to plain int8, so that they mean `codes() * scales()`.
        """
        weights = self._host_weights("weights_to_host")
        return {name: as_plain(weight, self._engine.recipe) for name, weight in weights}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a new, self-contained folder that `load_model` opens."""
        op = "save"
        engine = self._engine
        weights = self._host_weights(op)
        if engine.links is not None:
            raise RuntimeError(f"{op}: each rank has only its share of the model; use `octavo quantize`")
        write_folder(op, folder, engine.vocabulary.files, engine.recipe, weights)

    def detach(self, *, cancel: bool = False) -> None:
        """`reset`, and free the device: the weights wait in host memory for the next `prepare`.

        It waits for the model's own `generate` calls. A `Model.stream` under way raises when it is resumed.
        """
        self.reset(cancel=cancel)
        with self._engine.lock:
            self._check_held("detach")
            self._lease.state = "detached"
        self._engine.detach()

    def reset(self, *, cancel: bool = False) -> None:
        """Finish the queued requests, or `cancel` them, then drop the cache and be new again."""
        op = "reset"
        self._check_held(op)
        if (requests := self._queue) is not None:
            requests.check_not_worker(op)
            requests.close(cancel)
        with self._engine.lock:
            self._check_held(op)
            self._queue = None
            self._lease.state = "new"

    def _check_held(self, op: str) -> None:
        if self.state == "replaced":
            raise RuntimeError(f"{op}: another Executor has taken this model over")

    def _ready(self, op: str, queued: bool = False) -> RequestQueue:
        self._check_held(op)
        self._engine.check_process(op)
        requests = self._queue
        if requests is None:
            raise RuntimeError(f"{op}: the executor is {self.state}; call prepare() first")
        if queued and self._engine.links is not None:
            raise RuntimeError(
                f"{op}: queued mode needs a model on one rank; call run() on every rank instead"
            )
        return requests

    def _order(self, op: str, requests: RequestQueue, prompt: Prompts, options: Options) -> Order:
        order = self._engine.order(op, prompt, options)
        for request in order.requests:
            requests.scheduler.check_fits(op, request)
        return order

    def _finished(self, op: str, prompt: Prompts, options: Options) -> Order:
        requests = self._ready(op)
        with self._engine.turn(op):
            order = self._order(op, requests, prompt, options)
            if self._engine.links is None:
                for _ in _queued(op, requests, order):
                    pass
            else:  # every rank must batch alike, so no thread may decide
                with self._engine.lock:
                    for _ in requests.scheduler.run(order.requests):
                        pass
        return order

    def _host_weights(self, op: str) -> Iterator[tuple[str, QuantizedWeight | np.ndarray]]:
        """Each is copied only when it is reached."""
        self._check_held(op)
        network = self._engine.network
        return (item for named in network.weights.items() for item in on_host(network.home, *named).items())


def _queued(
    op: str, requests: RequestQueue, order: Order, every_event: bool = False
) -> Generator[Event, None, None]:
    """Queue an order, and yield its events as the worker sends them, or only each request's last."""
    requests.check_not_worker(op)
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def listen(event: Event) -> None:
        if every_event or event.done:
            events.put(event)

    futures = []
    try:
        for request in order.requests:
            futures.append(requests.put(op, request, listener=listen))
        left = len(futures)
        while left:
            event = events.get()
            left -= event.done
            yield event
            if event.done and event.request.error is not None:
                raise event.request.error
    finally:
        for request, future in zip(order.requests, futures, strict=False):
            if not request.done:
                future.cancel()
