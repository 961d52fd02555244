"""Naming streams, and ordering one after another."""

import sys
import threading
from functools import cache
from typing import NamedTuple

import cupy

from octavo.core.cuda import driver
from octavo.core.device import Stream

LEGACY = 1  # the default stream, which libraries also call 0
PER_THREAD = 2  # each thread's own default stream
NOT_READY = 600  # cudaErrorNotReady

_unowned: set[int] = set()  # the ids of some of the streams that `of_torch` keeps


def key_of(handle: int) -> int:
    """A number for the stream that `handle` means on this thread."""
    return -threading.get_ident() if handle == PER_THREAD else handle or LEGACY


def is_capturing(handle: int) -> bool:
    return handle > LEGACY and not driver.is_undisturbed(handle)


class _Handle(NamedTuple):
    """Another library's stream, by CUDA's protocol. CuPy can be set to read 0 as the per-thread stream."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle or LEGACY


def foreign(handle: int) -> Stream:
    """Another library's stream as one of CuPy's."""
    return cupy.cuda.Stream.from_external(_Handle(handle))


@cache
def of_torch(index: int, handle: int) -> Stream:
    """PyTorch's current stream. It never destroys its own; one that it wraps has its handle as its id."""
    stream = foreign(handle)
    if handle and sys.modules["torch"].cuda.current_stream(index).stream_id == handle:
        _unowned.add(id(stream))
    return stream


def may_vanish(stream: Stream) -> bool:
    """Whether a stream can be destroyed even while this object is held, so that only a call may touch it."""
    return id(stream) in _unowned or type(stream).__name__ == "ExternalStream"


def mark(stream: Stream) -> "cupy.cuda.Event":
    """An event after the work queued so far."""
    return stream.record(cupy.cuda.Event(disable_timing=True))


def has_ended(event: "cupy.cuda.Event") -> bool:
    """Whether the work before an event is done. Unlike `event.done`, this raises if that work has failed."""
    status = cupy.cuda.runtime.eventQuery(event.ptr)
    if status not in (0, NOT_READY):
        raise cupy.cuda.runtime.CUDARuntimeError(status)
    return status == 0


def order(first: Stream, then: Stream) -> None:
    """Make later work on `then` wait for the work queued so far on `first`."""
    then.wait_event(mark(first))
