"""Where plans are kept, on either back end. A plan is work that has been checked and packed for reuse.

Plans point into scratch memory, so work that may run at once must not share them. They are therefore kept in
lanes: one for each stream, and one for each graph that a user captures.
"""

import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar

from octavo.core.device import Device, Workspace

T = TypeVar("T")

MAX_LANES = 16
EAGER_PLANS = 256
EAGER_SCRATCH = {"cpu": 4 << 20, "cuda": 32 << 20}  # a call that needs more hides the cost of its planning


class Lane:
    """The recent plans of one stream, and the workspace that they share."""

    def __init__(self, device: Device, most: int, largest: int | None) -> None:
        self.device = device
        self.stream = device.stream()  # while it is held, no other stream can get its handle
        self.workspace = Workspace(device, largest)
        self.plans: dict[Hashable, Any] = {}
        self._most = most

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The plan for `key`, which is `build()` unless it was used recently."""
        plan = self.plans.pop(key, None)
        return self.put(key, build() if plan is None else plan)

    def put(self, key: Hashable, plan: T) -> T:
        self.plans[key] = plan
        if len(self.plans) > self._most:
            del self.plans[next(iter(self.plans))]
        return plan


class _Lanes:
    def __init__(self) -> None:
        self.by_stream: dict[int, Lane] = {}


class _ThreadLanes(_Lanes, threading.local):
    pass


class Plans:
    """One owner's plans on a device: at most `most` in each lane. A copy or a pickle is empty.

    Threads have lanes of their own, unless `per_thread` is False because the owner holds a lock.
    `largest` bounds the buffers that a lane's workspace keeps.
    """

    def __init__(
        self, device: Device, most: int = 64, per_thread: bool = True, largest: int | None = None
    ) -> None:
        self._device = device
        self._most = most
        self._per_thread = per_thread
        self._largest = largest
        self.clear()

    def clear(self) -> None:
        """Drop the plans and workspaces of every thread and stream. A user's graph keeps what it needs."""
        self._lanes = _ThreadLanes() if self._per_thread else _Lanes()

    def lane(self) -> Lane:
        """The lane of the current stream, or of the graph that the caller is capturing on it."""
        key = self._device.stream_key()
        store = self._device.graph_store()
        if store is not None:
            return store.get((self._lanes, key)) or store.setdefault((self._lanes, key), self._new_lane())
        lanes = self._lanes.by_stream
        if key not in lanes:
            if len(lanes) >= MAX_LANES:
                del lanes[next(iter(lanes))]
            lanes[key] = self._new_lane()
        return lanes[key]

    def existing_lane(self, stream_key: int) -> Lane | None:
        """The lane of a stream that is not being captured, if it has one."""
        return self._lanes.by_stream.get(stream_key)

    def _new_lane(self) -> Lane:
        return Lane(self._device, self._most, self._largest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, (self._device, self._most, self._per_thread, self._largest)


@cache
def eager_plans(device: Device) -> Plans:
    """The plans that the public operations share."""
    return Plans(device, EAGER_PLANS, largest=EAGER_SCRATCH[device.kind])
