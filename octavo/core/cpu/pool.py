"""The one place that starts threads for the CPU kernels.

Workers are Python threads that spend their lives in `scheduler.serve`. The pool serves one caller at a time;
a caller that finds it taken runs its steps alone, which gives the same bits. Compiled code takes the pool and
gives it back, so Ctrl-C cannot come between the two. A forked child starts a pool of its own.
"""

import atexit
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from octavo.core.cpu import scheduler
from octavo.core.cpu.count import get_num_threads
from octavo.core.cpu.jit import native
from octavo.core.cpu.memory import address, aligned_zeros
from octavo.core.cpu.scheduler import ACQUIRE, LINE, LOCK, RELEASE, SEATS, WORKERS, YIELD

SCRATCH_BYTES = 3 << 19  # for each thread; kernels assert that their blocks fit

# Python's low-level locks need no GIL, and exist on every platform. A worker sleeps on one.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(("PyThread_free_lock", ctypes.pythonapi))


@cache
def compiled(function: Callable[..., None]) -> Callable[..., None]:
    """One of the scheduler's entry points as a C function, which releases the GIL while it runs."""
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * function.__code__.co_argcount)
    return signature(native(f"core_{function.__name__}", function))


def _c_function(library: Any, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _new_board(workers: int) -> np.ndarray:
    board = aligned_zeros((SEATS + (workers + 1) * LINE,), np.int64)
    board[ACQUIRE] = _c_function(ctypes.pythonapi, "PyThread_acquire_lock")
    board[RELEASE] = _c_function(ctypes.pythonapi, "PyThread_release_lock")
    if sys.platform == "win32":
        board[YIELD] = _c_function(ctypes.windll.kernel32, "SwitchToThread")
    else:
        board[YIELD] = _c_function(ctypes.CDLL(None), "sched_yield")
    return board


def _work(serve: Callable[..., None], board: np.ndarray, worker: int, scratch: np.ndarray) -> None:
    lock = _new_lock()
    _take_lock(lock, 1)
    board[SEATS + worker * LINE + LOCK] = lock
    serve(address(board), worker, address(scratch))
    _free_lock(lock)


def _stop(dismiss: Callable[..., None], board: np.ndarray, threads: list[threading.Thread], pid: int) -> None:
    if pid == os.getpid():  # a forked child has the board, but none of the workers
        dismiss(board.ctypes.data)
        for thread in threads:
            if thread is not threading.current_thread():  # the garbage collector runs on any thread
                thread.join()


class Pool:
    """Workers, and the board that they watch. They stop when the last reference to the pool goes, so a pool
    that is replaced while another thread uses it, or whose making was interrupted, leaves nothing behind.
    """

    def __init__(self, workers: int) -> None:
        board = _new_board(workers)
        board[WORKERS] = workers  # all of them are woken, however far the loop below gets
        self.size = workers
        self._board = board  # kept, since callers still use it after the workers have been stopped at exit
        self.board = address(board)
        threads: list[threading.Thread] = []
        serve = compiled(scheduler.serve)
        # This also runs at exit, since workers must leave the compiled code before LLVM frees it.
        weakref.finalize(self, _stop, compiled(scheduler.dismiss), board, threads, os.getpid())
        for worker in range(1, workers + 1):
            args = (serve, board, worker, aligned_zeros((SCRATCH_BYTES,), np.uint8))
            thread = threading.Thread(target=_work, args=args, name=f"octavo-{worker}", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system allows no more threads: work with those that did start
                break
            threads.append(thread)
        board[WORKERS] = len(threads)


_pool: Pool | None = None
_busy = threading.Lock()  # held while the pool is replaced
_exiting = False


def current_pool() -> Pool | None:
    """A pool of the size that `get_num_threads` asks for, or None for one thread. Hold it while in use."""
    global _pool
    workers = get_num_threads() - 1
    pool = _pool
    if workers == (pool.size if pool else 0) or _exiting:
        return pool
    del pool
    with _busy:
        if _pool is None or _pool.size != workers:
            _pool = None  # the old workers go before the new ones start
            _pool = Pool(workers) if workers else None
        return _pool


def _forget_pool() -> None:
    global _pool, _busy
    _pool = None
    _busy = threading.Lock()


@atexit.register
def _start_no_more() -> None:
    global _exiting
    _exiting = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
