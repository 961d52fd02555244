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
from octavo.core.cpu.memory import DATA_FIELD, address, aligned_zeros
from octavo.core.cpu.scheduler import ACQUIRE, LINE, LOCK, RELEASE, SEATS, STOP, STREAM, WORKERS, YIELD
from octavo.core.records import Record, pack, pointers

SCRATCH_BYTES = 3 << 19  # for each thread; kernels assert that their blocks fit
_ROW = struct.Struct("=7q8x")


class Step(NamedTuple):
    """Tasks 0..tasks-1 of a kernel. They may run in any order; the next step starts when all are done."""

    kernel: int
    args: Record
    tasks: int
    least: int = 1  # tasks worth a claim: a step with no more than this does not wake the pool
    most: int = 1 << 40  # the longest claim: 1 for tasks of very unequal cost
    stream: np.ndarray | None = None  # what the tasks read from memory in order, `task_bytes` each
    task_bytes: int = 0


@cache
def _entry(function: Any) -> Any:
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * function.__code__.co_argcount)  # releases the GIL
    return signature(native(f"core_{function.__name__}", function))


def _c_function(library: Any, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


class _Pool:
    def __init__(self, workers: int) -> None:
        self.size = workers
        self._board = board = aligned_zeros((SEATS + (workers + 1) * LINE,), np.int64)
        self.board = address(board)
        # Python's low-level locks need no GIL, and exist on every platform.
        board[ACQUIRE] = _c_function(ctypes.pythonapi, "PyThread_acquire_lock")
        board[RELEASE] = _c_function(ctypes.pythonapi, "PyThread_release_lock")
        if sys.platform == "win32":
            board[YIELD] = _c_function(ctypes.windll.kernel32, "SwitchToThread")
        else:
            board[YIELD] = _c_function(ctypes.CDLL(None), "sched_yield")
        self._threads: list[threading.Thread] = []
        for worker in range(1, workers + 1):
            lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))()
            ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int)(int(board[ACQUIRE]))(lock, 1)
            board[SEATS + worker * LINE + LOCK] = lock
            args = (_entry(scheduler.serve), worker, aligned_zeros((SCRATCH_BYTES,), np.uint8))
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
        _entry(scheduler.lead)(self.board, address(nothing), 0, 0)  # wakes the sleepers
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
_pool: _Pool | None = None
_busy = threading.Lock()


def _forget_pool() -> None:
    global _pool, _busy
    _pool, _busy = None, threading.Lock()


def _resize_pool(workers: int) -> None:
    global _pool
    old, _pool = _pool, None
    if old:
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
    """Steps packed for `scheduler.lead`: a line for each, a closing line, then their arguments."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._alive: Any = steps  # their records keep the arrays alive
        self._lead = _entry(scheduler.lead)
        records = [pack(step.args, address) for step in steps]
        offset = _ROW.size * (len(steps) + 1)
        self._memory = memory = bytearray(offset + sum(map(len, records)) + _ROW.size)
        self._base = base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        row = -base % _ROW.size
        self._table = base + row
        self._parallel = False
        self._arguments: list[int] = []  # the address of each step's
        offset += row
        for (kernel, _, tasks, least, most, stream, task_bytes), record in zip(steps, records, strict=True):
            start = 0 if stream is None else address(stream)
            _ROW.pack_into(memory, row, kernel, base + offset, tasks, least, most, start, task_bytes)
            memory[offset : offset + len(record)] = record
            self._arguments.append(base + offset)
            row += _ROW.size
            offset += len(record)
            self._parallel |= tasks > least

    def run(self, *arrays: Any) -> None:
        """Only a Replay takes arrays."""
        workers = get_num_threads() - 1 if self._parallel else 0
        if not (self._parallel and _busy.acquire(False)):
            self._lead(0, self._table, _caller.scratch, id(arrays))
            return
        try:
            if workers != (_pool.size if _pool else 0):
                _resize_pool(workers)
            self._lead(_pool.board if _pool else 0, self._table, _caller.scratch, id(arrays))
        finally:
            _busy.release()


class Replay(StepTable):
    """Steps that can run again on other arrays of the same shapes, strides and dtypes.

    Building steps takes ten times as long as a small product. `arrays` are those to be replaced, each a
    different object or None; a replay does not keep them alive. The compiled code reads the new addresses
    from the tuple of `run`'s arguments, by the C layouts of a tuple and an array.
    """

    def __init__(self, steps: Sequence[Step], arrays: Sequence[np.ndarray | None]) -> None:
        super().__init__(steps)
        items = {id(a): tuple.__basicsize__ + 8 * index for index, a in enumerate(arrays) if a is not None}
        patches, self._alive = [], []
        for index, (step, arguments) in enumerate(zip(steps, self._arguments, strict=True)):
            places = [(arguments + 8 * slot, array) for slot, array in pointers(step.args)]
            for place, array in [*places, (self._table + _ROW.size * index + 8 * STREAM, step.stream)]:
                if id(array) in items:
                    patches.append((place, items[id(array)]))
                else:
                    self._alive.append(array)
        self._patches = np.array(patches, np.int64)
        closing = self._table - self._base + _ROW.size * len(steps)
        _ROW.pack_into(self._memory, closing, 0, address(self._patches), len(patches), DATA_FIELD, 0, 0, 0)
