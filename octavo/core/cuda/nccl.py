"""NCCL between GPU ranks, on the current stream. The ranks agree on an id over MPI."""

from typing import Any

from octavo.core.cuda import imports
from octavo.core.records import Array


def offer(gpu: Any, leader: bool) -> tuple[str | None, list[int] | None]:
    """This GPU's bus id, or None without NCCL; and from the leader, the id of a new communicator."""
    if (nccl := imports.import_nccl()) is None:
        return None, None
    return gpu.bus_id(), list(nccl.get_unique_id()) if leader else None


class Ring:
    """Arrays are contiguous float32."""

    def __init__(self, gpu: Any, size: int, unique_id: list[int], index: int) -> None:
        self._gpu, self._nccl = gpu, imports.import_nccl()
        with gpu.current():
            self._comm = self._nccl.NcclCommunicator(size, bytes(unique_id), index)

    def sum_in_place(self, array: Array) -> None:
        at, nccl = self._gpu.address(array), self._nccl
        self._comm.allReduce(at, at, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._gpu.stream().ptr)

    def send(self, array: Array, peer: int) -> None:
        self._comm.send(
            self._gpu.address(array), array.size, self._nccl.NCCL_FLOAT32, peer, self._gpu.stream().ptr
        )

    def receive(self, array: Array, peer: int) -> None:
        self._comm.recv(
            self._gpu.address(array), array.size, self._nccl.NCCL_FLOAT32, peer, self._gpu.stream().ptr
        )
