"""Guard pages for the CPU kernels, which trust their pointers. OCTAVO_TEST_GUARDS=1 turns them on.

Each step then runs twice, on copies of its arrays and with scratch of its own: first with each copy starting
right after unmapped memory, then with each ending right before it. Reading or writing outside an array, by a
single byte, is a segmentation fault. The two runs split the tasks differently, and must leave the same bytes.
Scratch, and whatever `np.empty` returns, is filled with POISON, so that using it shows in a result.
"""

import ctypes
import functools
import mmap
import struct
import threading
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from octavo.core.arithmetic import round_up
from octavo.core.cpu import threads
from octavo.core.cpu.memory import address
from octavo.core.records import leaves, pointers

POISON = 0xFF  # NaN as a float of any width, and -1 as an integer
GUARD = 64 << 20  # bytes on either side, so that a stride too many lands in them too
MAX_KEPT = 4 << 20  # the largest arena that is kept for the next step
MAX_GUARDED = 1 << 29  # a larger array, of which a test touches a few pages, stays where it is
KernelFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


class Arena:
    """Whole pages, between two runs that can be neither read nor written."""

    def __init__(self, size):
        mapping = mmap.mmap(-1, size + 2 * GUARD, mmap.MAP_PRIVATE)
        self.bytes = np.frombuffer(mapping, np.uint8, size, GUARD)
        self.start = address(np.frombuffer(mapping, np.uint8)) + GUARD
        assert _mprotect(self.start - GUARD, GUARD, 0) == _mprotect(self.start + size, GUARD, 0) == 0

    def place(self, size, at_end):
        """`size` bytes against one of the guards, and their address."""
        offset = self.bytes.size - size if at_end else 0
        return self.bytes[offset : offset + size], self.start + offset


class _Arenas(threading.local):
    def __init__(self):
        self._kept = {}

    def get(self, key, size):
        """An arena for at least `size` bytes, which no other key shares. An empty one is all guard."""
        size = size and round_up(1 << (size - 1).bit_length(), mmap.PAGESIZE)
        if size > MAX_KEPT:
            return Arena(size)
        if (key, size) not in self._kept:
            self._kept[key, size] = Arena(size)
        return self._kept[key, size]


_arenas = _Arenas()


class Region(NamedTuple):
    """The bytes that some arguments span. Arrays that overlap must move together."""

    start: int
    stop: int
    slots: list[int]


def _bytes_at(start, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(start), np.uint8)


class GuardedKernel:
    """Stands in for a step's kernel. It finds the arrays in the packed record, which a replay patches."""

    def __init__(self, step):
        self.name = type(step.args).__name__
        self._kernel = KernelFunction(step.kernel)
        names = _slot_names(type(step.args))
        self._record = struct.Struct(f"={len(names)}q")
        self._spans = {}  # slot: the bytes that its array covers, from its pointer
        for slot, array in pointers(step.args):
            if array is not None:
                low, high = byte_bounds(array) if array.size else (address(array), address(array))
                high += _promised_padding(step.args, names[slot], array)
                if high - low <= MAX_GUARDED:
                    self._spans[slot] = (low - address(array), high - address(array))

    def _regions(self, words):
        regions = []
        spans = [(words[slot] + low, words[slot] + high, slot) for slot, (low, high) in self._spans.items()]
        for start, stop, slot in sorted(span for span in spans if span[0] < span[1]):
            if regions and start < regions[-1].stop:
                last = regions.pop()
                regions.append(Region(last.start, max(last.stop, stop), [*last.slots, slot]))
            else:
                regions.append(Region(start, stop, [slot]))
        return regions + [Region(start, stop, [slot]) for start, stop, slot in spans if start == stop]

    def _run(self, words, regions, contents, task_ranges, at_end):
        """The regions' bytes after a run on guarded copies of `contents`."""
        moved = list(words)
        copies = []
        for index, (region, content) in enumerate(zip(regions, contents, strict=True)):
            copy, start = _arenas.get((index, at_end), content.size).place(content.size, at_end)
            copy[:] = content
            copies.append(copy)
            for slot in region.slots:
                moved[slot] += start - region.start
        record, args = _arenas.get("record", self._record.size).place(self._record.size, at_end)
        self._record.pack_into(record, 0, *moved)
        scratch, scratch_start = _arenas.get("scratch", threads.SCRATCH_BYTES).place(
            threads.SCRATCH_BYTES, at_end
        )
        for first, last in task_ranges:
            if first < last:
                scratch.fill(POISON)
                self._kernel(args, first, last, scratch_start)
        return copies

    def __call__(self, args, first, last, _scratch):
        words = self._record.unpack(ctypes.string_at(args, self._record.size))
        regions = self._regions(words)
        originals = [_bytes_at(region.start, region.stop - region.start) for region in regions]
        before = [original.copy() for original in originals]
        halves = list(pairwise([first, (first + last) // 2, last]))
        one = self._run(words, regions, before, [(first, last)], at_end=False)
        other = self._run(words, regions, before, reversed(halves), at_end=True)
        for region, original, old, new, again in zip(regions, originals, before, one, other, strict=True):
            # Only what changed goes back: another thread may be writing between the rows of a strided array.
            if (changed := new != old).any():
                np.copyto(original, new, where=changed)
            assert (new == again).all(), f"two runs differ in slots {region.slots} of {self.name}"


@functools.cache
def _slot_names(record):
    return [name for name, _ in leaves(record)]


def _promised_padding(record, name, array):
    """The bytes past a view that a kernel may read: a `padded` store's rows go on to a multiple of 16."""
    if not (array.size and name.endswith(("store.k.data", "store.v.data"))):
        return 0
    store = attrgetter(name.rsplit(".", 2)[0])(record)
    if not store.padded or array.strides[-1] != array.itemsize:
        return 0
    padding = -store.head_dim % 16 * array.itemsize
    owner = array if array.base is None else np.asarray(array.base)
    assert byte_bounds(array)[1] + padding <= byte_bounds(owner)[1], f"{name} has no padding"
    return padding


def _poisoning(allocate):
    @functools.wraps(allocate)
    def poisoned(*args, **options):
        array = allocate(*args, **options)
        if type(array) is np.ndarray and array.nbytes and not array.dtype.hasobject:
            ctypes.memset(address(array), POISON, array.nbytes)
        return array

    return poisoned


def install():
    """Guard every table of steps that is built from now on."""
    build = threads.StepTable.__init__

    def build_guarded(table, steps, *args, **options):
        # A failed assertion in a callback is printed as unraisable, which pytest is set to treat as an error.
        table.callbacks = [KernelFunction(GuardedKernel(step)) for step in steps]
        # No step has enough tasks to wake the pool, so each is one call.
        guarded = [
            step._replace(kernel=ctypes.cast(callback, ctypes.c_void_p).value, least=1 << 40)
            for step, callback in zip(steps, table.callbacks, strict=True)
        ]
        build(table, guarded, *args, **options)

    threads.StepTable.__init__ = build_guarded
    np.empty = _poisoning(np.empty)
    np.empty_like = _poisoning(np.empty_like)
