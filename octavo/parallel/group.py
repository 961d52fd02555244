"""Collectives among some of the job's ranks.

MPI only ever sees bytes in host memory, so any dtype works, with or without a CUDA-aware build. Reductions
combine in rank order, since MPI's own order changes with the size of the message, and a row's bits would
then depend on its batch. On GPUs of their own, ranks use NCCL for the transfers of a forward pass.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, reduce
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from octavo.core.device import Device
from octavo.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from octavo.core.records import Array
from octavo.parallel.job import job

if TYPE_CHECKING:
    from octavo.core.cuda.device import Cuda
    from octavo.core.cuda.nccl import Ring

T = TypeVar("T")

_COMBINE: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "any": np.logical_or,
    "all": np.logical_and,
}


def combine(parts: Sequence[np.ndarray], kind: str) -> np.ndarray:
    """Reduce arrays of one shape and dtype, in order. 16-bit floats are accumulated in float32."""
    dtype = parts[0].dtype
    wide = FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype
    total = reduce(_COMBINE[kind], (part.astype(wide, copy=False) for part in parts))
    return np.asarray(total / len(parts) if kind == "avg" else total).astype(dtype)


def _raw(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Group:
    """Some ranks, of which this one is member `index`. Every member makes each call, in the same order."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._job = job()
        self.ranks = ranks
        world = self._job.world
        if max(ranks) >= self._job.size:
            raise ValueError(
                f"rank {max(ranks)} is not in this job of {self._job.size}; "
                f"start it with mpiexec -n {max(ranks) + 1}"
            )
        self.index = ranks.index(self._job.rank)
        self.size = len(ranks)
        whole = ranks == tuple(range(self._job.size))
        self._comm = world if whole else world.Create_group(world.Get_group().Incl(list(ranks)))
        self._rings: dict[Device, Ring | None] = {}

    def _wait(self, request: Any) -> None:
        self._job.wait(request, self.ranks)

    def _unpack(self, shapes: Sequence[tuple[int, ...]], dtype: Any) -> tuple[list[Any], list[np.ndarray]]:
        """An MPI receive buffer for arrays of `shapes`, and views of them."""
        sizes = [int(np.prod(shape)) * dtype.itemsize for shape in shapes]
        starts = [0, *accumulate(sizes)]
        raw = np.empty(sum(sizes), np.uint8)
        views = [
            raw[at : at + size].view(dtype).reshape(shape)
            for at, size, shape in zip(starts, sizes, shapes, strict=False)
        ]
        return [raw, (sizes, starts[:-1])], views

    def all_gather(
        self, mine: np.ndarray, shapes: Sequence[tuple[int, ...]] | None = None
    ) -> list[np.ndarray]:
        """Every member's array; `shapes` gives theirs if they differ."""
        buffer, parts = self._unpack(shapes or [mine.shape] * self.size, mine.dtype)
        self._wait(self._comm.Iallgatherv(_raw(mine), buffer))
        return parts

    def all_to_all(
        self, outgoing: Sequence[np.ndarray], shapes: Sequence[tuple[int, ...]]
    ) -> list[np.ndarray]:
        """Send `outgoing[i]` to member i, and return what each sent here, which has `shapes[i]`."""
        sent, slots = self._unpack([part.shape for part in outgoing], outgoing[0].dtype)
        for slot, part in zip(slots, outgoing, strict=True):
            slot[...] = part
        buffer, parts = self._unpack(shapes, outgoing[0].dtype)
        self._wait(self._comm.Ialltoallv(sent, buffer))
        return parts

    def broadcast(self, array: np.ndarray, root: int) -> None:
        """In place, in a contiguous array."""
        self._wait(self._comm.Ibcast(_raw(array), root))

    def exchange(self, value: Any) -> list[Any]:
        """Every member's JSON value."""
        mine = np.frombuffer(json.dumps(value).encode(), np.uint8)
        sizes = [(int(size),) for size in self.all_gather(np.array(mine.size))]
        return [json.loads(part.tobytes()) for part in self.all_gather(mine, sizes)]

    def agree(
        self, op: str, attempt: Callable[[], T], summary: Callable[[T], dict[str, Any]] | None = None
    ) -> T:
        """Run `attempt` on every member. If any fails, or their summaries differ, all raise the cause."""
        try:
            result = attempt()
        except Exception as error:
            self.exchange({"error": f"{type(error).__name__}: {error}"})
            raise
        reports = self.exchange({"summary": summary(result) if summary else {}})
        for rank, report in zip(self.ranks, reports, strict=True):
            if "error" in report:
                raise RuntimeError(f"{op}: rank {rank} failed: {report['error']}")
        for rank, report in zip(self.ranks, reports, strict=True):
            for key, value in reports[0]["summary"].items():
                if (other := report["summary"].get(key)) != value:
                    raise ValueError(
                        f"{op}: ranks disagree about {key}: "
                        f"{value} on rank {self.ranks[0]}, {other} on rank {rank}"
                    )
        return result

    @contextmanager
    def turn(self, op: str, call: str) -> Iterator[None]:
        """A call on all members, during which this rank's other threads wait with theirs.

        Threads may get their turns in another order on another rank, so the members first compare `call`.
        """
        with self._job.lock:
            calls = self.exchange(call)
            for rank, other in zip(self.ranks, calls, strict=True):
                if other != calls[0]:
                    raise RuntimeError(
                        f"{op}: ranks, and their threads, must make calls in one order; "
                        f"rank {self.ranks[0]} came to {calls[0]}, and rank {rank} to {other}"
                    )
            yield

    def connect(self, device: Device) -> None:
        """Set up NCCL for `device`, if every member has it and a GPU of its own. All members call this."""
        if device.kind == "cpu" or device in self._rings:
            return
        from octavo.core.cuda import nccl

        gpu = cast("Cuda", device)
        offers = self.exchange([self._job.mpi.Get_processor_name(), *nccl.offer(gpu, self.index == 0)])
        gpus = {(host, bus) for host, bus, _ in offers if bus}
        poll = partial(self._job.poll, ranks=self.ranks)
        usable = len(gpus) == self.size
        self._rings[device] = nccl.Ring(gpu, self.size, offers[0][2], self.index, poll) if usable else None

    def sum_in_place(self, device: Device, array: Array) -> None:
        """`array` is contiguous float32."""
        if ring := self._rings.get(device):
            ring.sum_in_place(array)
            return
        host = device.download(array)
        if self.size == 2:  # one addition has no order
            self._wait(self._comm.Iallreduce(self._job.mpi.IN_PLACE, host))
        else:
            host = combine(self.all_gather(host), "sum")
        if host is not array:
            device.write(array, host)

    def send(self, device: Device, array: Array, member: int) -> None:
        """A contiguous float32 array, which `member` must `receive`."""
        if ring := self._rings.get(device):
            ring.send(array, member)
        else:
            self._job.wait(self._comm.Isend(_raw(device.download(array)), member), [self.ranks[member]])

    def receive(self, device: Device, array: Array, member: int) -> None:
        """Into a contiguous array."""
        if ring := self._rings.get(device):
            ring.receive(array, member)
            return
        host = array if device.kind == "cpu" else np.empty(array.shape, array.dtype)
        self._job.wait(self._comm.Irecv(_raw(host), member), [self.ranks[member]])
        if host is not array:
            device.write(array, host)


@cache
def group(ranks: tuple[int, ...]) -> Group:
    """The group of `ranks`, which all must ask for together the first time."""
    return Group(ranks)


def world() -> Group:
    """The group of all the job's ranks."""
    return group(tuple(range(job().size)))
