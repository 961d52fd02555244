"""What holds on a thread while Octavo works on a GPU: the device, the stream, and where memory comes from."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import MemoryPointer

from octavo.core.cuda import driver, streams
from octavo.core.cuda.memory import Block, Borrowed, Keeper
from octavo.core.device import Stream
from octavo.core.libraries import torch_library

_BYTE = np.dtype(np.uint8)


class _Thread(threading.local):
    scope: "Scope | None" = None


thread = _Thread()


def torch_stream(index: int) -> Stream | None:
    """PyTorch's current stream on a GPU, if the user has PyTorch and it has started CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "cuda") or not torch.cuda.is_initialized():
        return None
    return streams.of_torch(index, torch_library().current_stream(index))


class Scope:
    """One call's stay on a GPU. `in_torch` says that its stream and its memory are PyTorch's."""

    def __init__(self, index: int, keeper: Keeper, in_torch: bool) -> None:
        self.index = index
        self.in_torch = in_torch
        self.cupy_stream = cupy.cuda.get_current_stream(index)  # as the caller left it
        self._keeper = keeper
        self._pool: Callable[[int], Any] = thread.scope._pool if thread.scope else cupy.cuda.get_allocator()
        self._partners: dict[int, Stream] = {}
        self._must_finish = False

    @contextmanager
    def entered(self, stream: Stream) -> Iterator["Scope"]:
        """Work on `stream`. Needs the GPU to be current."""
        outer = thread.scope
        self._stream = stream
        try:
            thread.scope = self
            if stream is not self.cupy_stream:
                stream.use()
            with driver.relaxed_capture(), cupy.cuda.using_allocator(self._allocate):
                self._keeper.sweep()
                try:
                    yield self
                finally:
                    self._hand_back()
        finally:
            thread.scope = outer
            self.cupy_stream.use()  # a `with stream` within CuPy forgets one that the caller chose with `use`

    def share_with(self, other: Stream | None) -> None:
        """Order the call after the work on `other`, and later work there after the call.

        None stands for a library whose stream is unknown: the call then waits for its own work to end.
        """
        if other is None:
            self._must_finish = True
            return
        key = streams.key_of(other.ptr)
        if key == streams.key_of(self._stream.ptr) or key in self._partners:
            return
        if self._keeper.capture(other) is self._keeper.capture(self._stream):  # no event may leave a capture
            streams.order(other, self._stream)
            self._partners[key] = other

    def _hand_back(self) -> None:
        if streams.may_vanish(self._stream) and not streams.is_capturing(self._stream.ptr):
            self._keeper.leave_trail(self._stream)
        for other in self._partners.values():
            streams.order(self._stream, other)
        if self._must_finish and not streams.is_capturing(self._stream.ptr):
            self._stream.synchronize()

    def _allocate(self, size: int) -> MemoryPointer:
        if not size:
            return self._pool(0)
        stream = cupy.cuda.get_current_stream()
        capture = self._keeper.capture(stream)
        if self.in_torch:
            tensor = torch_library().allocate(f"cuda:{self.index}", (size,), _BYTE)
            # PyTorch gives a graph a pool of its own, in which temporaries are safe.
            memory = (Borrowed if capture else Block)(tensor.data_ptr(), size, tensor, self.index)
            memory.pooled = memory.tensor = tensor
        else:
            pointer = self._take(size, capturing=capture is not None)
            memory = Block(pointer.ptr, size, pointer, pointer.device_id)
            memory.pooled = pointer
        memory.home = streams.key_of(stream.ptr)
        if capture:
            capture.keep(memory)
        return MemoryPointer(memory, 0)

    def _take(self, size: int, capturing: bool) -> MemoryPointer:
        """From CuPy's pool, to which PyTorch's yields its spare memory if need be."""
        try:
            return self._pool(size)
        except MemoryError:
            if capturing or torch_stream(self.index) is None:
                raise
        sys.modules["torch"].cuda.empty_cache()
        return self._pool(size)
