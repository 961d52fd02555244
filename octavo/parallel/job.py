"""This process as one rank of an MPI job, and the ways in which the job ends rather than hangs.

An uncaught exception aborts the job. A rank that exits says goodbye, and one left waiting for it raises.
`mpiexec` itself ends the job when a rank is killed.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import numpy as np

SPINS = 100  # polls before a waiting rank starts to offer its core, as it must when ranks outnumber cores
NAP_AFTER = 0.25  # seconds of waiting, after which it sleeps between polls
NAP = 2e-4
GRACE = 2.0  # seconds for the last messages of a rank that has left to arrive


class Job:
    """All the ranks that `mpiexec` started. `local_rank` counts only those on this host."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ImportError(
                f"running on several ranks needs MPI: install Octavo's `mpi` extra ({error})"
            ) from error
        self.mpi = MPI
        self.world = MPI.COMM_WORLD.Dup()
        self.rank: int = self.world.Get_rank()
        self.size: int = self.world.Get_size()
        self.local_rank = self.world.Split_type(MPI.COMM_TYPE_SHARED).Get_rank()
        self.lock = threading.RLock()  # held by the one thread that may be in a call on several ranks
        self._farewells = MPI.COMM_WORLD.Dup()
        self._left: set[int] = set()
        self._report = sys.excepthook
        if self.size > 1:
            sys.excepthook = self._abort_on_exception
            atexit.register(self._say_goodbye)

    def abort(self, status: int = 1) -> None:
        """End every rank."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # lets the launcher forward the cause before it is told to stop
        self.mpi.COMM_WORLD.Abort(status)

    def _abort_on_exception(self, *error: Any) -> None:
        print(f"octavo: rank {self.rank} of {self.size} failed:", file=sys.stderr)
        self._report(*error)
        self.abort()

    def _say_goodbye(self) -> None:
        if not self.mpi.Is_finalized():
            others = [rank for rank in range(self.size) if rank != self.rank]
            self.mpi.Request.Waitall([self._farewells.Isend(b"", rank) for rank in others])
            while len(self._departed()) < len(others):
                time.sleep(0.01)

    def _departed(self) -> set[int]:
        status = self.mpi.Status()
        while self._farewells.Iprobe(status=status):
            self._farewells.Recv(np.empty(0, np.uint8), status.Get_source())
            self._left.add(status.Get_source())
        return self._left

    def wait(self, request: Any, ranks: Collection[int]) -> None:
        """Complete an MPI request that `ranks` take part in."""
        self.poll(request.Test, ranks)

    def poll(self, is_done: Callable[[], bool], ranks: Collection[int]) -> None:
        """Wait until `is_done()`, or raise if one of `ranks` has exited and it still is not."""
        for _ in range(SPINS):
            if is_done():
                return
        start = time.monotonic()
        deadline = None
        while not is_done():
            if (now := time.monotonic()) - start < NAP_AFTER:
                os.sched_yield()
                continue
            time.sleep(NAP)
            if gone := self._departed().intersection(ranks):
                deadline = deadline or now + GRACE
                if now > deadline:
                    raise RuntimeError(f"rank {min(gone)} exited while rank {self.rank} was waiting for it")


@cache
def job() -> Job:
    """The job, which the first call joins."""
    return Job()


def joined() -> Job | None:
    """The job, if this process has had reason to join one."""
    return job() if job.cache_info().currsize else None
