"""The current device and stream, graph capture and pinned memory. Work runs as soon as it is queued."""

import itertools
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np


class _State(threading.local):
    def __init__(self):
        self.device, self.streams, self.entered = 0, {}, defaultdict(list)


state = _State()
pinned = weakref.WeakValueDictionary()
by_handle = weakref.WeakValueDictionary()
_handles = itertools.count(3)  # 1 and 2 name the default streams


class Device:
    def __init__(self, index):
        self.id, self.pci_bus_id = index, f"0000:0{index}:00.0"

    def __enter__(self):
        self._before, state.device = state.device, self.id

    def __exit__(self, *error):
        state.device = self._before

    def synchronize(self):
        pass


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.ptr, self.device_id = next(_handles) if ptr is None else ptr, state.device
        self.recording, self._work = False, []
        by_handle[self.ptr] = self

    @classmethod
    def from_external(cls, other):
        return cls(ptr=other.__cuda_stream__()[1])

    def use(self):
        state.streams[state.device] = self
        return self

    def __enter__(self):
        state.entered[state.device].append(self)
        return self.use()

    def __exit__(self, *error):
        """As in CuPy, this returns to the enclosing `with`, whatever `use` chose since."""
        entered = state.entered[state.device]
        entered.pop()
        (entered[-1] if entered else Stream(ptr=0)).use()

    def queue(self, work):
        self._work.append(work) if self.recording else work()

    def begin_capture(self):
        assert self.ptr, "the default stream cannot be captured"
        self.recording, self._work = True, []

    def end_capture(self):
        self.recording = False
        return Graph(self._work)

    def is_capturing(self):
        return self.recording

    def synchronize(self):
        assert not self.recording, "a synchronisation during a capture"
        log.append(("synchronize", self.ptr))

    def record(self):
        return SimpleNamespace(done=True)


class Graph:
    def __init__(self, work):
        self._work = work

    def launch(self, stream=None):
        log.append(("graph", (stream or current()).ptr))
        for work in self._work:
            work()


class Pinned(np.ndarray):
    ptr = property(lambda self: self.ctypes.data)


def alloc_pinned_memory(size):
    memory = np.empty(size, np.uint8).view(Pinned)
    pinned[memory.ptr] = memory
    return memory


def current(device=None):
    device = state.device if device is None else device
    return state.streams.get(device) or state.streams.setdefault(device, Stream(ptr=0))


def check_stream(stream, device):
    assert device == state.device, "work for one GPU was queued while another was current"
    assert not stream.ptr or stream.device_id == device, "work was queued on another GPU's stream"


log = []  # (kernel name, "graph" or "synchronize"; the stream's handle), for tests to read and clear
