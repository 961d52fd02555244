"""`reshard`: from one placement of a tensor to another, one mesh axis at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from octavo.core.dispatch import Call
from octavo.core.dtypes import BFLOAT16, DType
from octavo.core.records import Array, ArrayLike
from octavo.parallel.attributes import TensorAttr, axes_of, entry_of, require_valid, split
from octavo.parallel.group import Group, combine, group
from octavo.parallel.job import job

_IDENTITY = {"sum": 0, "prod": 1}  # for the other reductions, every rank can keep the value


def reshard(
    local: ArrayLike | None, shape: Sequence[int], source: TensorAttr, target: TensorAttr
) -> ArrayLike | None:
    """This rank's block of a tensor of `shape` under `target`, given its block under `source`.

    Every rank of either mesh calls this. One outside the source mesh passes None, and gets a NumPy array;
    one outside the target mesh gets None. Data travels through host memory.
    """
    op = "reshard"
    rank = job().rank
    shape = tuple(shape)
    require_valid(op, "source", source, shape)
    require_valid(op, "target", target, shape)
    members = tuple(sorted({*source.mesh.process_ids, *target.mesh.process_ids}))
    if rank not in members:
        return None
    with job().lock:
        everyone = group(members)
    holds = rank in source.mesh.process_ids
    with everyone.turn(op, op), Call(op) as call:

        def own_block() -> Array:
            if not holds:
                return None
            block = call.array("local", local)
            if block.shape != (expected := _block_shape(source, shape, rank)):
                raise ValueError(f"{op}: rank {rank}'s block must have shape {expected}; got {block.shape}")
            if "avg" in source.partial.values() and block.dtype.kind in "biu":
                raise TypeError(f"{op}: an average needs floats; got {block.dtype}")
            return np.array(call.device.download(block))

        block = everyone.agree(
            op, own_block, lambda _: {"the call": [shape, source.to_json(), target.to_json()]}
        )
        names = set(everyone.exchange(block.dtype.name if holds else None)) - {None}
        if len(names) > 1:
            raise TypeError(f"{op}: the ranks' blocks must have one dtype; got {sorted(names)}")
        if source.mesh == target.mesh:
            block = _Tensor(block, shape, source, rank).become(target)
        else:
            dtype = BFLOAT16 if names == {"bfloat16"} else np.dtype(names.pop())
            block = _between_meshes(everyone, block, dtype, shape, source, target, rank)
        return call.result(call.device.upload(block)) if holds and block is not None else block


def _block_shape(attr: TensorAttr, shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in attr.slices(shape, rank))


def _between_meshes(
    everyone: Group,
    block: Array,
    dtype: DType,
    shape: tuple[int, ...],
    source: TensorAttr,
    target: TensorAttr,
    rank: int,
) -> np.ndarray | None:
    senders = source.mesh.process_ids
    receivers = target.mesh.process_ids
    if source.mesh.shape == target.mesh.shape:  # ranks at equal coordinates send and receive
        if rank in senders:
            block = _Tensor(block, shape, source, rank).become(replace(target, mesh=source.mesh))
        to = dict(zip(senders, receivers, strict=True)).get(rank)
        origin = dict(zip(receivers, senders, strict=True)).get(rank)
        outgoing = [block if peer == to else np.empty(0, dtype) for peer in everyone.ranks]
        shapes = [_block_shape(target, shape, rank) if peer == origin else (0,) for peer in everyone.ranks]
        arrived = everyone.all_to_all(outgoing, shapes)
        return None if origin is None else arrived[everyone.ranks.index(origin)]
    whole = (-1,) * len(shape)
    if rank in senders:
        block = _Tensor(block, shape, source, rank).become(TensorAttr(source.mesh, whole))
    if not set(receivers) <= set(senders):
        block = np.empty(shape, dtype) if block is None else block
        everyone.broadcast(block, everyone.ranks.index(senders[0]))
    return (
        _Tensor(block, shape, TensorAttr(target.mesh, whole), rank).become(target)
        if rank in receivers
        else None
    )


class _Tensor:
    """One rank's block, and the attribute that describes it as it changes."""

    def __init__(self, block: np.ndarray, shape: tuple[int, ...], attr: TensorAttr, rank: int) -> None:
        self.block = block
        self.shape = shape
        self.attr = attr
        self.rank = rank

    def become(self, target: TensorAttr) -> np.ndarray:
        """Reduce unwanted partials, gather the splits that change, add partials, add splits."""
        owed = self.attr.partial
        mixed = len({*owed.values(), *target.partial.values()}) > 1  # different reductions do not commute
        kept = {axis: kind for axis, kind in owed.items() if target.partial.get(axis) == kind and not mixed}
        for axis in sorted(owed.keys() - kept.keys()):
            self._reduce(axis, owed[axis], target)
        for dim in range(len(self.shape)):
            while not self._on_the_way(dim, target):
                self._gather(dim, target)
        for axis in sorted(target.partial.keys() - kept.keys(), reverse=True):
            if self.attr.mesh.coordinates(self.rank)[axis] and target.partial[axis] in _IDENTITY:
                self.block = np.full_like(self.block, _IDENTITY[target.partial[axis]])
        for dim, entry in enumerate(target.dims_mapping):
            for axis in axes_of(entry)[len(self._axes(dim)) :]:
                self.block = self._pieces(dim, axis, target)[self.attr.mesh.coordinates(self.rank)[axis]]
                self._set(dim, (*self._axes(dim), axis), target)
        return np.array(self.block, order="C")

    def _axes(self, dim: int) -> tuple[int, ...]:
        return axes_of(self.attr.dims_mapping[dim])

    def _set(self, dim: int, axes: tuple[int, ...], like: TensorAttr) -> None:
        mapping = list(self.attr.dims_mapping)
        mapping[dim] = entry_of(axes)
        units = list(self.attr.units)
        units[dim] = like.units[dim]
        self.attr = TensorAttr(self.attr.mesh, tuple(mapping), units=tuple(units))

    def _on_the_way(self, dim: int, target: TensorAttr, then: tuple[int, ...] = ()) -> bool:
        """Whether the splits of `dim`, followed by `then`, are the first of the target's."""
        axes = self._axes(dim)
        same_cuts = not axes or self.attr.units[dim] == target.units[dim]
        return same_cuts and axes_of(target.dims_mapping[dim])[: len(axes + then)] == axes + then

    def _next_split(self, axis: int, target: TensorAttr) -> int | None:
        return next((dim for dim in range(len(self.shape)) if self._on_the_way(dim, target, (axis,))), None)

    def _pieces(self, dim: int, axis: int, target: TensorAttr) -> list[np.ndarray]:
        spans = split(range(self.block.shape[dim]), self.attr.mesh.shape[axis], target.units[dim])
        return np.split(self.block, [span.start for span in spans[1:]], dim)

    def _reduce(self, axis: int, kind: str, target: TensorAttr) -> None:
        line = group(self.attr.mesh.peers(self.rank, axis))
        if (dim := self._next_split(axis, target)) is None:  # all-reduce
            self.block = combine(line.all_gather(self.block), kind)
        else:  # reduce-scatter
            pieces = self._pieces(dim, axis, target)
            self.block = combine(line.all_to_all(pieces, [pieces[line.index].shape] * line.size), kind)
            self._set(dim, (*self._axes(dim), axis), target)

    def _gather(self, dim: int, target: TensorAttr) -> None:
        *outer, axis = self._axes(dim)
        line = group(self.attr.mesh.peers(self.rank, axis))
        other = self._next_split(axis, target)
        sizes = [_block_shape(self.attr, self.shape, peer)[dim] for peer in line.ranks]
        pieces = [self.block] * line.size if other is None else self._pieces(other, axis, target)
        mine = pieces[line.index].shape
        shapes = [(*mine[:dim], size, *mine[dim + 1 :]) for size in sizes]
        parts = line.all_gather(self.block, shapes) if other is None else line.all_to_all(pieces, shapes)
        self.block = np.concatenate(parts, dim)
        self._set(dim, tuple(outer), self.attr)
        if other is not None:
            self._set(other, (*self._axes(other), axis), target)
