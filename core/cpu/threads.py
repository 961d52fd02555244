"""The one place that starts threads for the CPU kernels.

Workers are Python threads that spend their lives in `scheduler.serve`. The pool serves one caller at a time;
a caller that finds it busy runs its steps alone, which gives the same bits. A forked child starts its own.
"""

import atexit
import ctypes
import os
import struct
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from octavo.core.cpu import scheduler
from octavo.core.cpu.count import get_num_threads
from octavo.core.cpu.jit import native
from octavo.core.cpu.memory import address, aligned_zeros
from octavo.core.cpu.scheduler import ACQUIRE, LINE, LOCK, RELEASE, SEATS, STOP, WORKERS, YIELD
from octavo.core.records import Record, pack, pointers

SCRATCH_BYTES = 3 << 19  # for each thread; kernels assert that their blocks fit
_ROW = struct.Struct("=5q24x")


class Step(NamedTuple):
    """Tasks 0..tasks-1 of a kernel. They may run in any order; the next step starts when all are done."""

    kernel: int
    args: Record
    tasks: int
    least: int = 1  # tasks worth a claim: a step with no more than this does not wake the pool
    most: int = 1 << 40  # the longest claim: 1 for tasks of very unequal cost


@cache
def _entries() -> dict[str, Any]:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # releases the GIL
    return {name: signature(native(f"core_{name}", getattr(scheduler, name))) for name in ("lead", "serve")}


def _c_function(library: Any, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


class _Pool:
    def __init__(self, workers: int) -> None:
        self.size = workers
        self._board = board = aligned_zeros((SEATS + workers * LINE,), np.int64)
        self.board = address(board)
        # Python's low-level locks need no GIL, and exist on every platform.
        board[ACQUIRE] = _c_function(ctypes.pythonapi, "PyThread_acquire_lock")
        board[RELEASE] = _c_function(ctypes.pythonapi, "PyThread_release_lock")
        if sys.platform == "win32":
            board[YIELD] = _c_function(ctypes.windll.kernel32, "SwitchToThread")
        else:
            board[YIELD] = _c_function(ctypes.CDLL(None), "sched_yield")
        self._threads: list[threading.Thread] = []
        for worker in range(workers):
            lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))()
            ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int)(int(board[ACQUIRE]))(lock, 1)
            board[SEATS + worker * LINE + LOCK] = lock
            args = (_entries()["serve"], worker, aligned_zeros((SCRATCH_BYTES,), np.uint8))
            thread = threading.Thread(target=self._serve, args=args, name=f"octavo-{worker}", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system allows no more threads: work with those that did start
                break
            self._threads.append(thread)
        board[WORKERS] = len(self._threads)

    def _serve(self, serve: Any, worker: int, scratch: np.ndarray) -> None:
        serve(self.board, worker, address(scratch))

    def stop(self) -> None:
        self._board[STOP] = 1
        nothing = aligned_zeros((LINE,), np.int64)
        _entries()["lead"](self.board, address(nothing), 0)  # wakes the sleepers
        for thread in self._threads:
            thread.join()
        free = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(("PyThread_free_lock", ctypes.pythonapi))
        for lock in filter(None, self._board[SEATS + LOCK :: LINE].tolist()):
            free(lock)


class _Caller(threading.local):
    def __init__(self) -> None:
        self._memory = aligned_zeros((SCRATCH_BYTES,), np.uint8)
        self.scratch = address(self._memory)


_caller = _Caller()
_alone = _Pool(0)
_pool = _alone
_busy = threading.Lock()


def _forget_pool() -> None:
    global _pool, _busy
    _pool, _busy = _alone, threading.Lock()


def _resize_pool(workers: int) -> None:
    global _pool
    old, _pool = _pool, _alone
    if old is not _alone:
        old.stop()
    if workers:
        _pool = _Pool(workers)


@atexit.register
def _stop_pool() -> None:
    """Workers must leave the compiled code before LLVM frees it. Later calls run alone."""
    if _busy.acquire(timeout=10):
        _resize_pool(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)


class StepTable:
    """Steps packed for `scheduler.lead`: a line for each, an empty line, then their arguments."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._alive: Any = steps  # their records keep the arrays alive
        records = [pack(step.args, address) for step in steps]
        offset = _ROW.size * (len(steps) + 1)
        self._memory = memory = bytearray(offset + sum(map(len, records)) + _ROW.size)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        row = -base % _ROW.size
        self._table = base + row
        self._parallel = False
        self._offsets: list[int] = []  # of each step's arguments
        offset += row
        for (kernel, _, tasks, least, most), record in zip(steps, records, strict=True):
            _ROW.pack_into(memory, row, kernel, base + offset, tasks, least, most)
            memory[offset : offset + len(record)] = record
            self._offsets.append(offset)
            row += _ROW.size
            offset += len(record)
            self._parallel |= tasks > least

    def run(self) -> None:
        lead = _entries()["lead"]
        if not (self._parallel and _busy.acquire(blocking=False)):
            lead(_alone.board, self._table, _caller.scratch)
            return
        try:
            if _pool.size != get_num_threads() - 1:
                _resize_pool(get_num_threads() - 1)
            lead(_pool.board, self._table, _caller.scratch)
        finally:
            _busy.release()


class Replay(StepTable):
    """Steps that can run again on other arrays of the same shapes, strides and dtypes.

    Building steps takes ten times as long as a small product. `arrays` are those to be replaced, each a
    different object or None; a replay does not keep them alive.
    """

    def __init__(self, steps: Sequence[Step], arrays: Sequence[np.ndarray | None]) -> None:
        super().__init__(steps)
        position = {id(array): index for index, array in enumerate(arrays) if array is not None}
        self._words = memoryview(self._memory).cast("Q")
        self._patches: list[tuple[int, int]] = []
        self._alive = []
        for step, offset in zip(steps, self._offsets, strict=True):
            for slot, array in pointers(step.args):
                if id(array) in position:
                    self._patches.append((offset // 8 + slot, position[id(array)]))
                else:
                    self._alive.append(array)

    def __call__(self, *arrays: Any) -> None:
        words = self._words
        for word, index in self._patches:
            words[word] = address(arrays[index])
        self.run()
