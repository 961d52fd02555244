"""NCCL between GPU ranks, on the current stream. The ranks agree on an id over MPI.

A transfer whose peer has gone never ends, and nor would a plain wait for its stream. So such waits poll, and
when a rank is found to be missing the ring is aborted, which frees the stream.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from octavo.core.cuda import imports, streams
from octavo.core.cuda.device import Cuda
from octavo.core.records import Array

MAX_QUEUED = 16  # transfers; with many more, the stream's queue would fill, and a launch itself would wait


def offer(gpu: Cuda, leader: bool) -> tuple[str | None, list[int] | None]:
    """This GPU's bus id, or None without NCCL; and from the leader, the id of a new communicator."""
    if (nccl := imports.import_nccl()) is None:
        return None, None
    return gpu.bus_id(), list(nccl.get_unique_id()) if leader else None


class Ring:
    """Member `index` of `size`. Arrays are contiguous float32.

    `poll` calls its argument until that is true, and raises if a member exits first.
    """

    def __init__(
        self,
        gpu: Cuda,
        size: int,
        unique_id: list[int],
        index: int,
        poll: Callable[[Callable[[], bool]], None],
    ) -> None:
        self._gpu = gpu
        self._nccl = imports.import_nccl()
        self._poll = poll
        self._queued: deque[Any] = deque()  # an event after each transfer that may not have ended
        self._failure: str | None = None
        with gpu.current():
            self._comm = self._nccl.NcclCommunicator(size, bytes(unique_id), index)
        gpu.before_waiting.append(self._wait)

    def sum_in_place(self, array: Array) -> None:
        at = self._gpu.address(array)
        self._queue(self._comm.allReduce, at, at, array.size, self._nccl.NCCL_FLOAT32, self._nccl.NCCL_SUM)

    def send(self, array: Array, peer: int) -> None:
        self._queue(self._comm.send, self._gpu.address(array), array.size, self._nccl.NCCL_FLOAT32, peer)

    def receive(self, array: Array, peer: int) -> None:
        self._queue(self._comm.recv, self._gpu.address(array), array.size, self._nccl.NCCL_FLOAT32, peer)

    def _queue(self, transfer: Callable[..., None], *arguments: int) -> None:
        if self._failure is not None:
            raise RuntimeError(self._failure)
        with self._gpu.current():
            self._gpu.refuse_capture("a transfer between ranks", "the host watches for ranks that exit")
            self._wait(left=MAX_QUEUED - 1)
            stream = self._gpu.stream()
            transfer(*arguments, stream.ptr)
            self._queued.append(streams.mark(stream))

    def _wait(self, left: int = 0) -> None:
        """Wait for all but the last `left` transfers."""
        while len(self._queued) > left:
            event = self._queued.popleft()
            try:
                self._poll(partial(streams.has_ended, event))
            except RuntimeError as error:
                self._failure = str(error)
                self._queued.clear()
                self._comm.abort()
                raise
