"""Repeating an eager call without checking and planning it again, on either back end.

Planning takes ten times as long as a small kernel. So an operation first describes its arguments by their
types alone. If an earlier call had the same description, it passed the same checks and needs the same steps:
only the addresses in them change.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from octavo.core.device import Shape, Step
from octavo.core.dispatch import Call
from octavo.core.dtypes import DType
from octavo.core.libraries import LIBRARIES, Library
from octavo.core.plans import Lane, eager_plans
from octavo.core.records import Array

T = TypeVar("T")

_NUMBERS = frozenset((bool, int, float))
_DESCRIBERS: dict[type, Callable[[Any], tuple[Hashable, Sequence[Array]]]] = {}


def describe_with(kind: type[T], describe: Callable[[T], tuple[Hashable, Sequence[Array]]]) -> None:
    """Let calls that take a `kind` be replayed.

    `describe` gives all that checks and planning depend on, the object's device included, and the arrays that
    steps may point at. A plan then serves every object of that description, and keeps none of them alive.
    """
    _DESCRIBERS[kind] = describe


class Plan(NamedTuple):
    """One call's steps. Arrays are numbered: the arguments, then those of objects, then the results."""

    launch: Callable[[], None]
    patches: list[tuple[memoryview, int, int]]  # words, the place among them, the array that it points at
    results: list[tuple[Shape, DType]]
    together: list[tuple[int, int, int]]  # two arrays that overlapped, and the distance between their starts
    apart: list[tuple[int, int, int, int]]  # two that must not, as they would between these two distances
    kept: list[Array]
    notes: Any


class Pinned:
    """A plan with every address filled in but those of its first argument and of its one result."""

    __slots__ = ("_addresses", "_launch", "_patches", "_plan")

    def __init__(self, plan: Plan, addresses: list[int]) -> None:
        self._plan = plan  # which keeps its scratch
        self._launch = plan.launch
        self._patches = plan.patches
        self._addresses = [*addresses, 0]

    def run(self, first: int, result: int) -> None:
        addresses = self._addresses
        addresses[0] = first
        addresses[-1] = result
        for words, place, array in self._patches:  # all of them, since other calls share the plan
            words[place] = addresses[array]
        self._launch()


class Repeat:
    """One call, as its operation's name and every argument. `plan` is None unless it can be replayed."""

    __slots__ = ("_addresses", "_arrays", "_key", "_lane", "_library", "_owned", "_stream_key", "plan")
    _lane: Lane

    def __init__(self, *arguments: object) -> None:
        self.plan: Plan | None = None
        self._key: Hashable = None
        key: list[object] = []
        arrays = []
        addresses = []
        owned: list[Array] = []
        library = None
        for value in arguments:
            if value is None:
                key.append(None)
            elif (kind := type(value)) is str:
                key.append(value)
            elif kind in LIBRARIES:
                if library is None:
                    library = LIBRARIES[kind]
                elif library is not LIBRARIES[kind]:  # their streams may need ordering
                    return
                outline, address = library.outline(value)
                key.append(outline)
                arrays.append(value)
                addresses.append(address)
            elif kind in _DESCRIBERS:
                outline, parts = _DESCRIBERS[kind](value)
                key += kind, outline
                owned += parts
            elif kind in _NUMBERS:
                key += kind, value  # 1, 1.0 and True are equal, but do not pass the same checks
            else:
                return
        if library is None:
            return
        device, stream_key = library.site(arrays[0])
        if stream_key is None:
            return
        self._key = tuple(key)
        self._library: Library = library
        self._stream_key = stream_key
        self._arrays = arrays
        self._owned = owned
        self._addresses = addresses
        lane = eager_plans(device).existing_lane(stream_key)
        if lane is None or (plan := lane.plans.get(self._key)) is None:
            return
        if owned:
            addresses += device.addresses_for(lane.stream, owned)
        for a, b, distance in plan.together:
            if addresses[a] - addresses[b] != distance:
                return
        for a, b, low, high in plan.apart:
            if low < addresses[a] - addresses[b] < high:
                return
        self._lane = lane
        self.plan = plan

    def write(self, array: Array, host: np.ndarray) -> None:
        """Overwrite one of the plan's constants before `run`, in order with the kernels."""
        self._lane.device.write_on(self._lane.stream, array, host)

    def run(self) -> list[Any]:
        """Replay the plan on this call's arrays, and return its new results, in the type of the first."""
        plan = self.plan
        assert plan is not None
        addresses = self._addresses
        results = []
        for shape, dtype in plan.results:
            result, address = self._library.empty(self._arrays[0], shape, dtype)
            results.append(result)
            addresses.append(address)
        for words, place, array in plan.patches:
            words[place] = addresses[array]
        plan.launch()
        return results

    def pinned(self) -> Pinned | None:
        """This call, for a caller that recognises it in some quicker way; None if it is not that simple.

        The caller must stay on this thread and stream, and keep the other arguments where they are.
        """
        plan = self.plan
        if plan is None or plan.together or plan.apart or len(plan.results) != 1:
            return None
        return Pinned(plan, self._addresses)

    def remember(
        self,
        call: Call,
        steps: Sequence[Step],
        results: Sequence[Array] = (),
        written: Sequence[Array] = (),
        constants: Sequence[Array] = (),
        notes: Any = None,
    ) -> None:
        """Keep the steps of a call that has passed its checks, and has no effect but through them.

        `results` are the contiguous arrays that it allocated and returns, and `written` the arguments
        that the steps change. The plan keeps `constants`, which the steps may also point at, and `notes`.
        A call is not kept if its steps point anywhere else, as at a copy, or never at one of its arguments.
        """
        device = call.device
        if self._key is None or device.stream_key() != self._stream_key:
            return
        lane = eager_plans(device).lane()
        given = len(self._arrays)
        addresses = self._addresses[:given] + [device.address(a) for a in (*self._owned, *results)]
        numbers = {address: number for number, address in enumerate(addresses)}
        fixed = {device.address(array) for array in constants}
        launch, slots = device.rewritable(lane.stream, steps)
        patches = []
        kept = list(constants)
        for words, place, array in slots:
            address = words[place]
            if not array.size:
                continue
            if address in numbers:
                patches.append((words, place, numbers[address]))
            elif address in fixed or lane.workspace.holds(address):
                kept.append(array)
            else:
                return
        if not {addresses[number] for _, _, number in patches}.issuperset(addresses[:given]):
            return
        together, apart = self._overlaps(addresses, {device.address(array) for array in written})
        shapes = [(array.shape, array.dtype) for array in results]
        lane.put(self._key, Plan(launch, patches, shapes, together, apart, kept, notes))

    def _overlaps(self, addresses: list[int], written: set[int]) -> tuple[list[Any], list[Any]]:
        """How a later call's arrays must lie, for the checks of overlap and the patches to hold for it."""
        spans = [_span(array, self._library.strides(array)) for array in self._arrays]
        spans += [_span(array, array.strides) for array in self._owned]
        together = []
        apart = []
        for a, (start, stop) in enumerate(spans):
            for b in range(a):
                distance = addresses[a] - addresses[b]
                low = spans[b][0] - stop
                high = spans[b][1] - start
                changed = addresses[a] in written or addresses[b] in written
                if distance == 0 or (changed and low < distance < high):
                    together.append((a, b, distance))
                elif changed:
                    apart.append((a, b, low, high))
        return together, apart


def _span(array: Any, strides: Shape) -> tuple[int, int]:
    """The first byte that an array touches and the one after its last, counted from its address."""
    reaches = [stride * (size - 1) for size, stride in zip(array.shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + array.itemsize
