"""Repeating a CPU call on a cache without checking and planning it again, as a decode loop does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.attention.args import K_POSITION, KEYS, Q_POSITION, Extent, Rope, rounded_keys
from octavo.attention.cache import KVCache
from octavo.core.cpu.device import CPU
from octavo.core.device import Step
from octavo.core.records import Array

MAX_TOKENS = 16  # a longer call hides the cost of planning
_PLAIN = (type(None), bool, int, float)


def replay_key(q: Any, k: Any, v: Any, cache: Any, rope: Any, *scalars: Any) -> Any:
    """All that checks and planning depend on, but for the lengths; None if the call cannot be replayed."""
    if type(cache) is not KVCache or cache._home is not CPU:
        return None
    if type(q) is not np.ndarray or q.ndim != 4 or not q.size or q.shape[1] > MAX_TOKENS:
        return None
    key: list[Any] = [id(rope)]
    for array in (q, k, v):
        if array is not None and type(array) is not np.ndarray:
            return None
        key.append(array if array is None else (array.shape, array.strides, array.dtype))
    own = cache._layers[0]
    wrapped = () if k is None or own.padded else own.arrays  # which the new tokens must not overlap
    if wrapped and (v is None or any(np.may_share_memory(a, b) for a in (q, k, v) for b in wrapped)):
        return None
    for scalar in scalars:
        if type(scalar) not in _PLAIN:
            return None
        key += type(scalar), scalar
    return key


class Repeat:
    """A cache's last call. It serves the next until the keys outgrow the plan or the rotary table."""

    def __init__(
        self,
        key: Any,
        rope: object,
        rotation: Rope,
        table: np.ndarray,
        extent: Extent,
        build: Callable[..., list[Step]],
        arrays: tuple[Array, ...],
    ) -> None:
        from octavo.core.cpu.threads import Replay

        self.key, self._rope, self._table, self._new = key, rope, table, extent.new  # the rope keeps its id
        extent = extent._replace(keys=rounded_keys(extent.keys))
        self._longest = extent.keys - extent.new
        if rotation.table is not None:
            self._longest = min(self._longest, len(rotation.table) - extent.queries)
        views = [None if array is None else array[...] for array in arrays]  # q, k and v may be one object
        self._replay = Replay(build(*views, extent), views)
        self._rows, self._counts = np.arange(extent.batch), np.full(extent.batch, extent.new)

    def run(self, op: str, cache: KVCache, q: np.ndarray, k: Any, v: Any) -> np.ndarray | None:
        if max(cache._lengths.tolist()) > self._longest:
            return None
        cache._check_memory(op, writing=self._new > 0)
        out = np.empty(q.shape, q.dtype)
        with cache._growing(op, self._rows, self._counts) as past:
            self._table[:, Q_POSITION] = self._table[:, K_POSITION] = past
            self._table[:, KEYS] = past + self._new
            self._replay.run(q, k, v, out)
        return out
