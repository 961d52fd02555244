"""Streams, events and captures. A stream holds its work back until something waits for it.

That is the schedule most likely to expose a missing wait. What breaks one of CUDA's rules raises, and is also
noted in `faults`, since it may happen in a finalizer.
"""

import itertools
import threading
from collections import deque
from typing import NamedTuple

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # the modes of capture
PATIENCE = 1000  # polls after which an event's work is done without a wait

lock = threading.RLock()  # held during every call into the mock
handles = itertools.count(0x7F00_0000_0000, 16)  # too wide for an int, as real ones are
faults = []
log = []  # (kernel name or "graph", stream handle) of each launch of Octavo's, for tests to read and clear
contexts = set()  # the GPUs on which the process has made a context
captures = set()
by_handle = {}


class KernelFault(Exception):
    """A kernel did something illegal."""


class CudaError(RuntimeError):
    """A call broke one of CUDA's rules."""


class _Thread(threading.local):
    device = 0
    has_context = False
    mode = GLOBAL


thread = _Thread()


def fault(message, broken=()):
    for capture in broken:
        capture.broken = True
    faults.append(message)
    return CudaError(message)


def use_context():
    thread.has_context = True
    contexts.add(thread.device)


def unsafe(action):
    """Refuse a call that CUDA forbids while a capture that is not relaxed is under way."""
    own = threading.get_ident()
    if thread.mode != RELAXED:
        broken = [
            c for c in captures if (c.mode != RELAXED if c.thread == own else c.mode == thread.mode == GLOBAL)
        ]
        if broken:
            raise fault(f"{action} during a capture", broken)


class Work(NamedTuple):
    run: object
    allocations: tuple = ()  # the memory that it may touch


class Capture:
    def __init__(self, origin, mode):
        self.origin = origin
        self.mode = mode
        self.thread = threading.get_ident()
        self.number = next(handles)
        self.work = []
        self.tokens = []
        self.unjoined = set()
        self.broken = False


class Stream:
    def __init__(self, device, blocking, handle):
        self.device = device
        self.blocking = blocking  # whether it waits for the legacy stream, and that for it
        self.handle = handle
        self.capture = None
        self.after = {self: 0}  # how much of each stream's work comes before this one's next
        self.done = 0
        self._held = deque()

    def _neighbours(self):
        """The streams that this one implicitly waits for."""
        if self.handle:
            return [legacy(self.device)] if self.blocking else []
        return [s for s in list(by_handle.values()) if s.blocking and s.handle and s.device == self.device]

    def crosses_capture(self):
        return [s.capture for s in self._neighbours() if s.capture]

    def catch_up(self):
        if self.capture:
            raise fault("a wait for a stream that is being captured", [self.capture])
        if broken := self.crosses_capture():
            raise fault("the legacy stream was used while a blocking one was being captured", broken)
        for other in self._neighbours():
            self.follow(other.after)

    def follow(self, point):
        for stream, count in list(point.items()):
            if stream is not self and count > max(stream.done, self.after.get(stream, 0)):
                self.after[stream] = count

    def queue(self, work):
        if self.capture:
            if self.capture.broken:
                raise CudaError("an earlier error has broken the capture")
            self.capture.work.append(work)
            self.capture.unjoined.add(self)
            return
        self.catch_up()
        self.after = {s: count for s, count in self.after.items() if s is self or count > s.done}
        self._held.append((dict(self.after), work))
        self.after[self] += 1
        for allocation in work.allocations:
            allocation.users[self] = self.after[self]

    def finish(self, count):
        while self.done < count:
            before, work = self._held.popleft()
            try:
                reach(before)
                work.run()
            except BaseException:
                for stream in {self, *by_handle.values()}:  # as on a GPU, nothing runs after a fault
                    stream._held.clear()
                    stream.done = stream.after[stream]
                raise
            self.done += 1

    def synchronize(self):
        self.catch_up()
        reach(self.after)

    def begin_capture(self, mode):
        if self.capture or not self.handle:
            raise fault("this stream cannot be captured")
        self.capture = Capture(self, mode)
        captures.add(self.capture)

    def end_capture(self):
        capture = self.capture
        captures.remove(capture)
        for stream in list(by_handle.values()):
            if stream.capture is capture:
                stream.capture = None
        if capture.broken or capture.unjoined - {self}:
            capture.tokens.clear()
            raise fault("the capture was broken, or a stream that joined it was never waited for")
        return capture


def reach(point):
    """Run the work that comes before a point."""
    for stream, count in list(point.items()):
        stream.finish(count)


def is_reached(point):
    return all(stream.done >= count for stream, count in point.items())


def finish_all():
    for stream in list(by_handle.values()):
        reach(stream.after)


def legacy(device):
    return by_handle.get(("legacy", device)) or by_handle.setdefault(
        ("legacy", device), Stream(device, True, 0)
    )


def named(handle, to_queue=False):
    """The stream that a handle means on this thread."""
    if not handle or handle == 1:
        return legacy(thread.device)
    if handle == 2:
        key = (threading.get_ident(), thread.device)
        return by_handle.get(key) or by_handle.setdefault(key, Stream(thread.device, True, 2))
    stream = by_handle.get(handle)
    if stream is None:
        raise fault("a stream was used after it was destroyed")
    if to_queue and stream.device != thread.device:
        raise fault("work was queued on another GPU's stream")
    return stream


class Event:
    def __init__(self):
        self.device = thread.device
        self.point = {}
        self.stream = self.capture = None
        self._polls = 0

    def record(self, stream):
        if stream.device != self.device:
            raise fault("an event was recorded on another GPU's stream")
        if not stream.capture:
            stream.catch_up()
        self.point = dict(stream.after)
        self.stream = stream
        self.capture = stream.capture

    def precede(self, stream):
        if self.capture and not stream.capture and stream.handle:
            stream.capture = self.capture
            self.capture.unjoined.add(stream)
        elif self.capture is not stream.capture:
            raise fault(
                "an event crossed the edge of a capture", filter(None, (self.capture, stream.capture))
            )
        elif self.capture:
            self.capture.unjoined.discard(self.stream)
        else:
            stream.catch_up()
            stream.follow(self.point)

    def is_done(self, wait=False):
        unsafe("a wait for an event")
        if self.capture:
            raise fault("a wait for a captured event", [self.capture])
        self._polls += 1
        if wait or self._polls > PATIENCE:
            reach(self.point)
        return is_reached(self.point)
