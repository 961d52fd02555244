"""NCCL for ranks with emulated GPUs. A transfer is work on its stream, which waits for its peer over MPI."""

import ctypes
from types import SimpleNamespace

import numpy as np

from octavo.core.cuda import imports
from tests.emulator import memory, streams

FLOAT32, SUM = 7, 0

transfers = []  # the name of each, for tests to read and clear


class Communicator:
    """Of all the job's ranks."""

    def __init__(self, mpi, size, unique_id, index):
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._aborted = False
        assert (size, unique_id, index) == (self._comm.size, b"id", self._comm.rank)

    def _queue(self, name, address, count, dtype, stream, transfer):
        assert dtype == FLOAT32
        transfers.append(name)
        array = np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))
        work = streams.Work(lambda: self._aborted or transfer(array), memory.touched([address]))
        with streams.lock:
            streams.named(stream, to_queue=True).queue(work)

    def allReduce(self, source, target, count, dtype, operation, stream):
        assert (source, operation) == (target, SUM)
        self._queue(
            "sum", target, count, dtype, stream, lambda a: self._comm.Allreduce(self._mpi.IN_PLACE, a)
        )

    def send(self, source, count, dtype, peer, stream):
        self._queue("send", source, count, dtype, stream, lambda array: self._comm.Send(array, peer))
        with streams.lock:  # the sender may never wait for it, and its peer would then wait for ever
            streams.named(stream).synchronize()

    def recv(self, target, count, dtype, peer, stream):
        self._queue("receive", target, count, dtype, stream, lambda array: self._comm.Recv(array, peer))

    def abort(self):
        self._aborted = True


def install(mpi):
    imports.import_nccl = lambda: SimpleNamespace(
        NCCL_FLOAT32=FLOAT32,
        NCCL_SUM=SUM,
        get_unique_id=lambda: b"id",
        NcclCommunicator=lambda *arguments: Communicator(mpi, *arguments),
    )
