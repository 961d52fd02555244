"""`Executor`: the one owner of a model's device state."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

from octavo.core import checks
from octavo.core.cpu.device import CPU
from octavo.engine.batcher import Batcher
from octavo.engine.network import PASS_TOKENS, Network, Segment
from octavo.engine.partition import PIPELINE_AXIS
from octavo.engine.queueing import RequestQueue
from octavo.engine.request import Options, Request, make_requests
from octavo.engine.sampling import Sampler
from octavo.engine.saving import on_host, write_folder

if TYPE_CHECKING:
    from octavo.engine.model import Model

DEFAULT_CAPACITY = 4096
MAX_ROWS = 64  # of one `generate` call at a time


class Executor:
    """Runs a model through a life cycle: new, `prepare`, ready, `detach` or `reset`.

    It takes the model's weights over from the executor that had them, which must not be in use. `prepare`
    makes a paged cache for `max_batch` requests of up to `capacity` tokens, with `n_pages` pages (enough for
    all, by default). A pass takes up to `chunk` tokens of prompts, and `max_queue` requests may wait.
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
        from octavo.engine.model import Model

        op = "Executor"
        context = checks.instance(op, "model", model, Model).context_length
        self._max_batch = checks.integer(op, "max_batch", max_batch, 1)
        self._capacity = checks.integer(
            op, "capacity", min(context, DEFAULT_CAPACITY) if capacity is None else capacity, 1, context
        )
        self._page_size = checks.integer(op, "page_size", page_size, 1)
        self._n_pages = None if n_pages is None else checks.integer(op, "n_pages", n_pages, 1)
        self._chunk, self._max_queue = (
            checks.integer(op, "chunk", chunk, 1),
            checks.integer(op, "max_queue", max_queue, 1),
        )
        self._device, self._vocabulary, self._recipe = model._device, model._vocabulary, model._recipe
        self._lock = threading.RLock()
        self._batcher: Batcher | None = None
        self._queue: RequestQueue | None = None
        self._state = "new"
        self._network: Network | None = model._hand_over(self)

    @property
    def state(self) -> str:
        """ "new", "ready" or "detached"; "replaced" once another executor has the model."""
        return self._state

    @property
    def free_pages(self) -> int | None:
        """Pages that no request holds; None unless ready."""
        batcher = self._batcher
        return None if batcher is None else batcher.cache.free_pages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if self._state != "replaced":
            self.reset(cancel=kind is not None)

    def prepare(self, *, compile_only: bool = False) -> Self:
        """Place the weights, compile every kernel that the model needs, warm up, and make the cache.

        With `compile_only` it stops before the cache and stays new, having filled the kernel cache on disk.
        """
        op = "prepare"
        self.reset()
        with self._lock:
            network = self._placed(op)
            scratch = network.new_cache(op, 1, 3)
            for ids in ([0, 0], [0]):
                network.forward(op, scratch, [Segment(0, ids, 1)], [Sampler(op, 1.0, 2, 0.5, 0)])
            if not compile_only:
                cache = network.new_cache(op, self._max_batch, self._capacity, self._page_size, self._n_pages)
                self._batcher = Batcher("Executor", network, cache, self._chunk, self._page_size)
                self._queue, self._state = RequestQueue(self._batcher, self._max_queue), "ready"
        return self

    def run(self, prompt: Any, max_new_tokens: int = 128, **options: Any) -> Any:
        """`Model.generate` on the prepared cache. Any number of threads may call it, beside `submit`."""
        op = "run"
        batcher, requests_queue = self._ready(op)
        requests, several = make_requests(
            op, batcher.network, self._vocabulary, prompt, _options(op, max_new_tokens, options)
        )
        for request in requests:
            batcher.check_fits(op, request)
        if batcher.network.links is not None:  # every rank must batch alike, so no thread may decide
            with self._lock:
                for _ in batcher.drive(requests):
                    pass
            results = [request.result() for request in requests]
        else:
            requests_queue.check_not_worker(op)
            futures = []
            try:
                for request in requests:
                    futures.append(requests_queue.put(op, request, None))
                results = [future.result() for future in futures]
            finally:
                for future in futures:
                    future.cancel()
        return results if several else results[0]

    def submit(
        self, prompt: Any, max_new_tokens: int = 128, *, timeout: float | None = None, **options: Any
    ) -> Future[Any]:
        """Queue one prompt, with `generate`'s options, and return a future that can be cancelled at any time.

        A bad request fails its own future, and one that the cache can never hold raises at once. While the
        queue is full this waits, and raises `queue.Full` after `timeout` seconds.
        """
        op = "submit"
        batcher, requests_queue = self._ready(op)
        if batcher.network.links is not None:
            raise RuntimeError(
                f"{op}: queued mode needs a model on one rank; call run() on every rank instead"
            )
        timeout = None if timeout is None else checks.real(op, "timeout", timeout, 0, threading.TIMEOUT_MAX)
        chosen = _options(op, max_new_tokens, options)
        try:
            request = Request(op, batcher.network, self._vocabulary, prompt, chosen)
        except (TypeError, ValueError) as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        batcher.check_fits(op, request)
        return requests_queue.put(op, request, timeout)

    def weights_to_host(self) -> dict[str, Any]:
        """This rank's weights by name, in host memory: QuantizedWeights, and copies of the float arrays."""
        network = self._owned("weights_to_host")
        return {name: on_host(network.home, weight) for name, weight in network.weights.items()}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a new, self-contained folder that `load_model` opens."""
        network = self._owned("save")
        if network.links is not None:
            raise RuntimeError("save: each rank has only its share of the model; use `octavo quantize`")
        tensors = ((name, on_host(network.home, weight)) for name, weight in network.weights.items())
        write_folder("save", folder, self._vocabulary.files, self._recipe, tensors)

    def detach(self, *, cancel: bool = False) -> None:
        """`reset`, and free the device: the weights wait in host memory for the next `prepare`."""
        self.reset(cancel=cancel)
        with self._lock:
            self._network, self._state = self._owned("detach").on(CPU), "detached"
            self._device.release()

    def reset(self, *, cancel: bool = False) -> None:
        """Finish the queued requests, or `cancel` them, then drop the cache and be new again."""
        self._owned("reset")
        if (requests_queue := self._queue) is not None:
            requests_queue.check_not_worker("reset")
            requests_queue.close(cancel)
        with self._lock:
            self._batcher, self._queue, self._state = None, None, "new"

    def _owned(self, op: str) -> Network:
        if self._network is None:
            raise RuntimeError(f"{op}: another Executor has taken this model over")
        return self._network

    def _ready(self, op: str) -> tuple[Batcher, RequestQueue]:
        self._owned(op)
        batcher, requests_queue = self._batcher, self._queue
        if batcher is None or requests_queue is None:
            raise RuntimeError(f"{op}: the executor is {self._state}; call prepare() first")
        return batcher, requests_queue

    def _placed(self, op: str) -> Network:
        with self._lock:
            if self._state == "detached":
                raise RuntimeError(f"{op}: the model's executor is detached; call its prepare() first")
            self._network = self._owned(op).on(self._device)
            return self._network

    def _surrender(self) -> Network:
        with self._lock:
            if self._state == "ready":
                raise RuntimeError("Executor: another executor is running this model; call its reset() first")
            network, self._network, self._state = self._owned("Executor"), None, "replaced"
            return network

    def _generate(self, op: str, prompt: Any, options: Options) -> tuple[list[Request], bool, Iterator[None]]:
        """Requests, whether they came as a list, and their passes, over a cache that fits them exactly."""
        network = self._placed(op)
        requests, several = make_requests(op, network, self._vocabulary, prompt, options)
        cache = network.new_cache(
            op, min(len(requests), MAX_ROWS), max((r.length for r in requests), default=0)
        )
        stages = network.partition.mesh.shape[PIPELINE_AXIS]
        return requests, several, Batcher(op, network, cache, PASS_TOKENS * stages).drive(requests)


def _options(op: str, max_new_tokens: int, options: dict[str, Any]) -> Options:
    for name in options.keys() - set(Options._fields):
        raise TypeError(f"{op}: unknown option {name!r}; the options are {', '.join(Options._fields)}")
    return Options(max_new_tokens, **options)
