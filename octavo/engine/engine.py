"""What a `Model` holds, and what an `Executor` borrows: the weights, and the schedulers that run on them."""

import json
import os
import threading
import weakref
import zlib
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, repeat

from octavo.attention.allocation import Layout
from octavo.checkpoints.recipe import Recipe
from octavo.checkpoints.text import Vocabulary
from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.device import CPU
from octavo.core.device import Device
from octavo.core.forking import repair_after_fork
from octavo.engine.network import Network
from octavo.engine.request import Event, Options, Order, Prompts, Request, make_order
from octavo.engine.scheduler import Scheduler
from octavo.engine.shapes import PASS_TOKENS, telling_shapes
from octavo.engine.token_cache import KEEPING_GROWTH, Limits, TokenCache

DEFAULT_CAPACITY = 4096
MAX_ROWS = 64  # of one `generate` call at a time
PAGE_SIZE = 64  # of that call's cache
KEPT_BYTES = 128 << 20  # of such caches, kept for later calls with their plans; or half the weights, if more
REUSE_BYTES = {"cpu": 1 << 30, "cuda": 0}  # by default. On a GPU, reuse can change how a call rounds


@dataclass
class Lease:
    """An executor's hold on a model. `state` is the executor's."""

    state: str = "new"


class _Session:
    """The scheduler of one `generate` or `stream` call. Its lock is held while a pass runs."""

    def __init__(self, scheduler: Scheduler, requests: list[Request]) -> None:
        self.lock = threading.RLock()
        self.scheduler: Scheduler | None = scheduler
        self.steps = scheduler.run(requests)

    def end(self) -> Scheduler | None:
        """Cancel what is left, and give the scheduler up. None if that has been done."""
        with self.lock:
            scheduler = self.scheduler
            self.scheduler = None
            self.steps.close()
            return scheduler


class Engine:
    """The one owner of a model's weights. They lie on `device`, or wait in host memory for a call."""

    def __init__(
        self,
        network: Network,
        device: Device,
        vocabulary: Vocabulary,
        recipe: Recipe,
        reuse_bytes: int | None = None,
    ) -> None:
        self.network = network  # wherever it is now; `placed` gives one to compute with
        self.device = device
        self.vocabulary = vocabulary
        self.recipe = recipe
        self.reuse_bytes = REUSE_BYTES[device.kind] if reuse_bytes is None else reuse_bytes
        self.architecture = network.architecture
        self.links = network.links
        self.nbytes = sum(weight.nbytes for weight in network.weights.values())
        self.lock = threading.RLock()  # held while the weights move, or the lease changes its state
        self._lease = Lease()
        self._idle: list[TokenCache] = []  # the least recently used first
        self._sessions: weakref.WeakSet[_Session] = weakref.WeakSet()
        self._process = os.getpid()
        repair_after_fork(self)

    def __repr__(self) -> str:
        """The same on every rank, since ranks compare their options."""
        return f"Engine({self.architecture}, {self.recipe})"

    @property
    def limits(self) -> Limits:
        """Those of a `generate` call: whatever fits the model's context."""
        context = self.architecture.context
        pages = MAX_ROWS * ceil_div(context, PAGE_SIZE)
        return Limits(
            MAX_ROWS, context, PAGE_SIZE, pages, PASS_TOKENS[self.device.kind] * self.network.stages, True
        )

    def new_lease(self) -> Lease:
        """Take the model from its last executor, which must not be in use."""
        with self.lock:
            if self._lease.state == "ready":
                raise RuntimeError("Executor: another executor is running this model; call its reset() first")
            self._lease.state = "replaced"
            self._lease = Lease()
            return self._lease

    def check_process(self, op: str) -> None:
        if self._process != os.getpid() and (self.device is not CPU or self.links is not None):
            raise RuntimeError(f"{op}: CUDA and MPI do not survive a fork; start processes with 'spawn'")

    def turn(self, op: str, call: str | None = None) -> AbstractContextManager[None]:
        """Hold this around all that involves other ranks. `call` says more than `op` about what is done."""
        if self.links is None:
            return nullcontext()
        self.check_process(op)
        return self.links.turn(op, call or op)

    def check_draft(self, op: str, draft: "Engine") -> None:
        """Refuse a model that cannot guess for this one."""
        sizes = (draft.architecture.vocab, self.architecture.vocab)
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"{op}: the draft's vocabulary has {sizes[0]} tokens, and the model's {sizes[1]}"
            )
        theirs, ours = (engine.vocabulary.files.get("tokenizer.json") for engine in (draft, self))
        if theirs and ours and theirs != ours and _spellings(theirs) != _spellings(ours):
            raise ValueError(f"{op}: the draft's vocabulary is not the model's: their tokens differ")
        if draft.links is not None and self.links is None:
            raise ValueError(f"{op}: a model on one rank needs a draft on one rank")
        if draft.device.kind != self.device.kind:
            raise ValueError(
                f"{op}: the draft is on {draft.device.name}, and the model on {self.device.name}"
            )
        draft.placed(op)

    def placed(self, op: str) -> Network:
        """The network, on the model's device."""
        self.check_process(op)
        with self.lock:
            if self._lease.state == "detached":
                raise RuntimeError(f"{op}: the model's executor is detached; call its prepare() first")
            if self.network.home is not self.device:
                self.network = self.network.on(self.device)
                self.device.release()  # the pinned memory that the weights passed through
            return self.network

    def detach(self) -> None:
        """Move the weights to host memory, once the lease says "detached" and so keeps new calls out.

        A `generate` call that is under way is waited for. A stream is ended, since nobody may ever resume it.
        """
        with self.lock:
            sessions = list(self._sessions)
        for session in sessions:
            session.end()
        with self.lock:
            if self._lease.state == "detached":
                self._idle.clear()
                self.network = self.network.on(CPU)
                self.device.release()

    def order(self, op: str, prompt: Prompts, options: Options) -> Order:
        """The checked requests of a call."""
        return make_order(op, self.architecture, self.vocabulary, self.links, prompt, options)

    def load_kernels(self, op: str, limits: Limits, searches: int) -> None:
        """Compile and load every kernel that a scheduler with these limits can come to launch."""
        network = self.placed(op)
        kind = self.device.kind
        tokens = min(limits.chunk + limits.rows, limits.rows * limits.capacity, PASS_TOKENS[kind])
        cache = network.new_cache(op, Layout(1, limits.capacity, limits.page_size, 1))
        network.load_kernels(op, cache, telling_shapes(kind, tokens, limits.rows, limits.capacity, searches))

    def finish(self, op: str, requests: list[Request]) -> None:
        """Run requests to their ends, on this thread, which has the `turn`."""
        session = self._open(op, requests)
        with session.lock, closing(self._events(op, session, repeat(nullcontext()))) as events:
            for _ in events:
                pass

    def events(self, op: str, requests: list[Request]) -> Generator[Event, None, None]:
        """The events of requests. Passes run as they are asked for; dropping them cancels the rest."""
        asked = "" if self.links is None else repr([(r.prompt, r.options) for r in requests])
        stream = f"stream {zlib.crc32(asked.encode()):08x}"
        turns = (self.turn(op, f"step {step} of {stream}") for step in count())
        yield from self._events(op, self._open(op, requests), turns)

    def lend_cache(self, op: str) -> TokenCache | None:
        """A cache for a call, or for this model's work as a draft. None while the model is detached."""
        with self.lock:
            if self._lease.state == "detached":
                return None
            network = self.placed(op)
            return self._idle.pop() if self._idle else TokenCache(op, network, self.limits, self.reuse_bytes)

    def take_back(self, cache: TokenCache) -> None:
        """Keep a cache and its plans for later calls, as far as the bounds on memory allow."""
        plain = max(KEPT_BYTES, self.nbytes // 2)
        if cache.nbytes > max(plain, min(KEEPING_GROWTH * cache.spare_bytes, self.reuse_bytes)):
            if not cache.spare_bytes:
                return
            cache.trim()
        with self.lock:
            if cache.network is not self.network or self._lease.state == "detached":
                return
            idle = [*self._idle, cache]
            while sum(one.spare_bytes for one in idle) > self.reuse_bytes or sum(
                one.nbytes for one in idle
            ) > max(plain, self.reuse_bytes):
                del idle[0]
            self._idle = idle

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        for session in list(self._sessions):
            if not session.lock.acquire(blocking=False):  # another thread was in the middle of a pass
                self._sessions.discard(session)
            else:
                session.lock.release()

    def _open(self, op: str, requests: list[Request]) -> _Session:
        with self.lock:
            self.placed(op)
            cache = self.lend_cache(op)
            assert cache is not None
            session = _Session(Scheduler(op, cache), requests)
            self._sessions.add(session)
            return session

    def _events(
        self, op: str, session: _Session, turns: Iterator[AbstractContextManager[None]]
    ) -> Generator[Event, None, None]:
        try:
            for turn in turns:
                with turn, session.lock:
                    if session.scheduler is None:
                        raise RuntimeError(f"{op}: the model's executor was detached during this call")
                    events = next(session.steps, None)
                if events is None:
                    return
                yield from events
        finally:
            if (scheduler := session.end()) is not None and not scheduler.busy:
                self.take_back(scheduler.cache)


@lru_cache(maxsize=4)
def _spellings(tokenizer_json: bytes) -> int:
    """A hash of each token's text and id. Files that differ only in their settings have the same one."""
    parsed = json.loads(tokenizer_json)
    added = {token["content"]: token["id"] for token in parsed.get("added_tokens", ())}
    vocab = parsed.get("model", {}).get("vocab")  # which may or may not have the added tokens too
    return hash(json.dumps(vocab | added if isinstance(vocab, dict) else [vocab, added], sort_keys=True))
