"""Keeping memory for as long as the GPU may use it.

A pool gives a freed block straight back to the stream that allocated it, whoever else is still reading it.
Users look after their own arrays, but cannot see those inside a weight, a cache or a plan. So Octavo's
allocations are `Block`s, which remember the other streams that have used them, and outlast that work. Nothing
is queued for this until a block is dropped. What a user's graph points at lives as long as the graph.
"""

import gc
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import cupy

from octavo.core.cuda import driver, streams
from octavo.core.device import Stream
from octavo.core.records import Array, Tensor


class Block(cupy.cuda.UnownedMemory):
    """Memory that Octavo allocated. `pooled` is what goes back to a pool when it is dropped."""

    pooled: object
    tensor: Tensor | None = None  # `pooled` again, if it came from PyTorch
    home: int  # the key of the stream that allocated it
    users: dict[int, Stream] | None = None  # the other streams that have used it


class Borrowed(cupy.cuda.UnownedMemory):
    """The memory of a tensor whose lifetime is PyTorch's affair."""

    tensor: Tensor


class Capture(NamedTuple):
    """What lives as long as one graph of a user's."""

    watch: driver.GraphWatch
    store: dict[Hashable, Any]

    def keep(self, memory: object) -> None:
        if type(memory) is not Borrowed:  # or a graph could never reuse the memory of its activations
            self.store[id(memory)] = memory


class Keeper:
    """Holds what has been dropped, but one GPU may still need."""

    def __init__(self, activate: Callable[[], AbstractContextManager[None]]) -> None:
        self._activate = activate
        self._dropped: deque[tuple[object, list[Stream]]] = deque()
        self._held: deque[tuple[object, Any]] = deque()  # each until an event
        self._captures: dict[int, Capture] = {}
        self._trails: dict[int, Any] = {}  # an event after the last call on each stream that may vanish
        self._sweeping = threading.Lock()
        gc.callbacks.append(self._after_collection)

    def capture(self, stream: Stream) -> Capture | None:
        """The user's capture that `stream` is part of, if any."""
        found = driver.capture_of(stream.ptr) if stream.ptr > streams.LEGACY else None
        if found is None:
            return None
        number, graph = found
        if number not in self._captures:
            self._captures[number] = Capture(driver.GraphWatch(graph), {})
        return self._captures[number]

    def lend(self, stream: Stream, arrays: Iterable[Array]) -> list[int]:
        """Note that `stream` uses these arrays, and return their addresses."""
        key = streams.key_of(stream.ptr)
        addresses = []
        for array in arrays:
            pointer = array.data
            addresses.append(pointer.ptr)
            block = pointer.mem
            if type(block) is Block and block.home != key:
                if block.users is None:
                    block.users = {}
                    weakref.finalize(block, self._drop, block.pooled, block.users).atexit = False
                block.users[key] = stream
        return addresses

    def leave_trail(self, stream: Stream) -> None:
        """Mark the end of a call on a stream that may be gone by the time that its blocks are dropped."""
        self._trails[stream.ptr] = streams.mark(stream)

    def hold(self, memory: object, event: Any) -> None:
        """Keep `memory` until `event`."""
        self._held.append((memory, event))

    def _drop(self, pooled: object, users: dict[int, Stream]) -> None:
        # This may be any thread. The legacy stream waits for the default streams of them all.
        legacy = streams.foreign(streams.LEGACY)
        self._dropped.append((pooled, [legacy if key < 0 else stream for key, stream in users.items()]))
        self._sweep_unasked()

    def _after_collection(self, phase: str, info: dict[str, int]) -> None:
        """Users call `gc.collect()` to get memory back, and so does CuPy's pool before it gives up."""
        if phase == "stop" and info["generation"] == 2:
            self._sweep_unasked()

    def _sweep_unasked(self) -> None:
        if self._dropped or self._held or self._captures:
            # If CUDA has failed, or this is a forked child, there is nobody here to tell.
            with suppress(RuntimeError), self._activate(), driver.relaxed_capture():
                self.sweep()

    def sweep(self) -> None:
        """Let go of what the GPU has finished with. It must be current, in the relaxed mode of capture."""
        if not (self._dropped or self._held or self._captures) or self._sweeping.locked():
            return
        with self._sweeping:
            for number, capture in list(self._captures.items()):
                if capture.watch.gone():
                    del self._captures[number]
                    capture.store.clear()
            for _ in range(len(self._dropped)):
                pooled, users = self._dropped[0]
                if (events := self._last_uses(users)) is not None:
                    self._held.extend((pooled, event) for event in events)
                    self._dropped.popleft()
                else:
                    self._dropped.rotate(-1)
            for _ in range(len(self._held)):
                if self._held[0][1].done:
                    self._held.popleft()
                else:
                    self._held.rotate(-1)

    def _last_uses(self, users: list[Stream]) -> list[Any] | None:
        """Events after the unfinished work of these streams; None while a capture forbids recording them."""
        current = cupy.cuda.get_current_stream()
        alive = [stream for stream in users if stream == current or not streams.may_vanish(stream)]
        if not all(driver.is_undisturbed(stream.ptr) for stream in alive):
            return None
        trails = [self._trails[s.ptr] for s in users if s.ptr in self._trails]
        return trails + [streams.mark(stream) for stream in alive if not stream.done]
