"""One rank's links to the others. A model on a single rank has none, and never imports MPI."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import count

import numpy as np

from octavo.core import checks
from octavo.core.device import Device
from octavo.core.records import Array
from octavo.engine.partition import PIPELINE_AXIS, TENSOR_AXIS, Partition
from octavo.models.tensors import Tensor
from octavo.parallel import Shard, TensorAttr
from octavo.parallel.group import Group, group, world
from octavo.parallel.job import job
from octavo.transformer.blocks import Share


def join_ranks(op: str, tensor_parallel: int, pipeline_parallel: int) -> tuple[int, int]:
    """This rank, and how many there are. It comes before all that can fail: MPI waits for ever for a rank
    that exits without having joined.
    """
    shares = checks.integer(op, "tensor_parallel", tensor_parallel, 1)
    ranks = shares * checks.integer(op, "pipeline_parallel", pipeline_parallel, 1)
    if ranks == 1:
        return 0, 1
    if ranks != job().size:
        raise ValueError(f"{op}: these parallel degrees need mpiexec -n {ranks}; this job has {job().size}")
    return job().rank, ranks


class Links:
    _models = count()  # ranks load their models in one order, so they number them alike

    def __init__(self, partition: Partition, tensors: dict[str, Tensor]) -> None:
        self.partition = partition
        self._model = next(self._models)
        self.world, self.pipeline = world(), self._line(PIPELINE_AXIS)
        self._line(TENSOR_AXIS)  # groups are made together, while every rank is here
        self._embedded = partition.product(tensors["embed"], transposed=False)
        self._summed = _owed(partition.product(tensors["layers.0.out"]))  # and so is every "down"
        head = tensors.get("head", tensors["embed"])
        self._vocab, self._logits = head.parts[0].rows, partition.product(head)

    def turn(self, op: str, call: str) -> AbstractContextManager[None]:
        """`Group.turn`, for a call of this model."""
        return self.world.turn(op, f"{call} on model {self._model}")

    def _line(self, axis: int) -> Group:
        return group(self.partition.mesh.peers(self.partition.rank, axis))

    def connect(self, device: Device) -> None:
        for axis in (PIPELINE_AXIS, TENSOR_AXIS):
            if self._line(axis).size > 1:
                self._line(axis).connect(device)

    def _share(self, axis: int | None, device: Device) -> Share | None:
        if axis is None:
            return None
        return Share(partial(self._line(axis).sum_in_place, device), leader=self._line(axis).index == 0)

    def embedding_share(self, device: Device) -> Share | None:
        return self._share(_owed(self._embedded), device)

    def layer_share(self, device: Device) -> Share | None:
        return self._share(self._summed, device)

    def receiver(self, device: Device, hidden: Array) -> Callable[[], None]:
        return partial(self.pipeline.receive, device, hidden, self.pipeline.index - 1)

    def sender(self, device: Device, hidden: Array) -> Callable[[], None]:
        return partial(self.pipeline.send, device, hidden, self.pipeline.index + 1)

    def whole_logits(self, mine: np.ndarray | None, rows: int) -> np.ndarray:
        """The last stage's shares of the vocabulary, joined, on every rank."""
        if mine is None:
            mine = np.empty((rows, self._vocab.size), np.float32)
        elif Shard(1) in self._logits.placements:
            line = self._line(self._logits.placements.index(Shard(1)))
            shapes = [(rows, len(self.partition.span(self._vocab, rank))) for rank in line.ranks]
            mine = np.concatenate(line.all_gather(mine, shapes), axis=1)
        if self.pipeline.size > 1:
            self.pipeline.broadcast(mine, self.pipeline.size - 1)
        return mine


def _owed(attr: TensorAttr) -> int | None:
    """The mesh axis along which a result is still a partial sum."""
    return next(iter(attr.partial), None)
