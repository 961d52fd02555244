"""Device memory, which is the host's underneath. CuPy's own pool hands it out, under a watchful eye.

New memory is poisoned: NaN as any float, and -1 as an integer. Each allocation's exact bounds are known, so
kernels can be held to them. A pool may reuse a freed block on the stream that allocated it, so it is a fault
to free one that other streams' work may yet touch.
"""

import ctypes
import weakref
from bisect import bisect_left, bisect_right, insort
from functools import cache
from types import SimpleNamespace

import numpy as np

from tests.emulator import streams

ALIGNMENT = 512

counts = SimpleNamespace(allocations=0, downloads=0)
_regions = {}  # start -> (bytes, the GPU or None if pinned): what the driver has handed out
_starts = []
_allocations = {}
_freed = []


class Allocation:
    def __init__(self, pooled, size, home):
        self.pooled = pooled  # goes back to the pool once no held work refers to this
        self.start = pooled.ptr
        self.stop = pooled.ptr + size
        self.home = home
        self.users = {}  # stream -> how much of its work reaches to the last use
        self.is_freed = False


def reserve(size, device):
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = raw.ctypes.data + -raw.ctypes.data % ALIGNMENT
    _regions[start] = (raw[start - raw.ctypes.data :][:size], device)
    return start


def give_back(start):
    del _regions[start]


def region_of(address):
    """(whether the driver knows the address, its GPU or None if it is pinned)."""
    for start, (raw, device) in list(_regions.items()):
        if 0 <= address - start < raw.size:
            return True, device
    return False, None


def pinned_bytes():
    return sum(raw.size for raw, device in list(_regions.values()) if device is None)


def allocate(size, stream=None):
    """An allocator for CuPy."""
    import cupy

    pooled = cupy.get_default_memory_pool().malloc(size)
    if not size:
        return pooled
    ctypes.memset(pooled.ptr, 0xFF, size)
    with streams.lock:
        forget_freed()
        counts.allocations += 1
        allocation = Allocation(pooled, size, streams.named((stream or cupy.cuda.get_current_stream()).ptr))
        _allocations[pooled.ptr] = allocation
        insort(_starts, pooled.ptr)
    memory = _watched_memory()(pooled.ptr, size, None, pooled.device_id)
    weakref.finalize(memory, _free, allocation).atexit = False
    return cupy.cuda.MemoryPointer(memory, 0)


@cache
def _watched_memory():
    import cupy

    return type("WatchedMemory", (cupy.cuda.UnownedMemory,), {})


def _free(allocation):
    """The collector may call this anywhere, so it takes no lock, and changes nothing that is being read."""
    home = allocation.home
    for stream, count in list(allocation.users.items()):
        implied = stream.blocking and home.blocking and not (stream.handle and home.handle)
        if count > max(stream.done, home.after.get(stream, 0)) and not implied:
            streams.faults.append("memory was freed while another stream had work for it")
    allocation.is_freed = True
    _freed.append(allocation.start)
    if streams.is_reached(dict(allocation.users)):
        allocation.pooled = None


def forget_freed():
    while _freed:
        start = _freed.pop()
        del _allocations[start]
        del _starts[bisect_left(_starts, start)]


def touched(addresses):
    """The live allocations on the current GPU that the addresses point into."""
    found = {}
    for address in addresses:
        if (index := bisect_right(_starts, address)) > 0:
            allocation = _allocations[_starts[index - 1]]
            if address < allocation.stop and not allocation.is_freed:
                found[allocation.start] = allocation
    return tuple(a for a in found.values() if a.home.device == streams.thread.device)
