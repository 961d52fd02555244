"""The one runner of passes through the layers, for a model, a stack and Paddle's operation alike.

A pass is planned for a shape, which only bounds its counts. The counts themselves, and all else that differs
from run to run, reach the kernels in one small upload. So a plan is one compiled call or one CUDA graph, and
serves for as long as its cache lives and stays in place.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from octavo.attention.args import FIELDS, Extent, Line, Rope, rounded_keys
from octavo.attention.cache import rows_of
from octavo.attention.pages import PagePool
from octavo.attention.rotary import rope_table
from octavo.attention.rows import Placement
from octavo.attention.storage import Storage
from octavo.core.arithmetic import round_up
from octavo.core.cpu.count import get_num_threads
from octavo.core.device import Device, Step, Workspace
from octavo.core.plans import Plans
from octavo.core.records import NO_HEADS, Array, Heads
from octavo.transformer.blocks import Batch, Blocks, Schedule
from octavo.transformer.cache import CacheAccess, StackCache

P = TypeVar("P", bound="Pass")

MAX_PLANS = 96  # for one cache
MAX_BUFFER = 1 << 40  # in effect none, but a workspace with a bound grows by doubling
SECTION_WORDS = 4  # each section of a control buffer starts on 16 bytes


class Context(NamedTuple):
    """What the tokens of a pass attend to, and how."""

    layers: Sequence[Storage]
    extent: Extent
    ropes: Sequence[Rope]  # for each layer
    causal: bool = True
    mask: Heads = NO_HEADS
    # For each window that paged layers hold, the pages of a sequence that the extent reaches.
    page_columns: Mapping[int, int] = {}


def context_over(op: str, home: Device, blocks: Blocks, access: CacheAccess, extent: Extent) -> Context:
    """Causal attention to a cache."""
    stored = {layer.window for layer in access.layers}
    columns = {
        pool.window: min(pool.pages_for(extent.keys), pool.table.shape[1])
        for pool in access.pools
        if pool.window in stored
    }
    ropes = [rope_table(op, rope, home, blocks.head_dim, extent.keys, spare=True) for rope in blocks.ropes]
    return Context(list(access.layers), extent, ropes, page_columns=columns)


def keys_bound(cache: StackCache, keys: int) -> int:
    """A bound on `keys` that many decode steps share."""
    return min(rounded_keys(keys), cache.capacity)


class Control:
    """One buffer of int32 in named sections, on the device and in host memory."""

    def __init__(self, workspace: Workspace, sizes: dict[str, int]) -> None:
        starts = [0, *accumulate(round_up(size, SECTION_WORDS) for size in sizes.values())]
        spans = {name: slice(at, at + size) for (name, size), at in zip(sizes.items(), starts, strict=False)}
        on_device = workspace.array("control", (starts[-1],), np.int32)
        on_host = np.zeros(starts[-1], np.int32)
        self.device = {name: on_device[span] for name, span in spans.items()}
        self.host = {name: on_host[span] for name, span in spans.items()}
        self._home = workspace.device
        self._whole = (on_device, on_host)
        self._head = (on_device[: starts[-2]], on_host[: starts[-2]])

    def put(self, name: str, values: Sequence[int] | np.ndarray, padding: int = 0) -> None:
        """Fill a section, in host memory."""
        section = self.host[name]
        section[: len(values)] = values
        section[len(values) :] = padding

    def upload(self, keep_last: bool = False) -> None:
        """With `keep_last`, the last section stays as the device has it."""
        self._home.write(*(self._head if keep_last else self._whole))


class Pass:
    """Planned steps that take `hidden`, (tokens, width) float32, through the layers in place.

    `build` puts other steps around those, and `sections` adds what they read to the control buffer.
    """

    def __init__(
        self,
        workspace: Workspace,
        blocks: Blocks,
        context: Context,
        tokens: int,
        sections: dict[str, int] | None = None,
        build: Callable[[Workspace, Blocks, Batch], list[Step]] | None = None,
    ) -> None:
        lines = context.extent.batch
        columns = context.page_columns
        names = {window: f"pages of {window}" for window in columns}
        page_sections = {name: lines * columns[window] for window, name in names.items()}
        sizes = {"sequences": lines * FIELDS, **page_sections, **(sections or {})}
        self.control = Control(workspace, sizes)
        self.hidden = workspace.array("hidden", (tokens, blocks.layers[0]["qkv"].shape[1]), np.float32)
        self._tables, tables = (
            {window: side[name].reshape(lines, columns[window]) for window, name in names.items()}
            for side in (self.control.host, self.control.device)
        )
        batch = Batch(
            [layer.store(tables.get(layer.window)) for layer in context.layers],
            self.control.device["sequences"],
            context.extent,
            context.ropes,
            context.causal,
            context.mask,
            context.layers[0].k.dtype,
        )
        steps = (
            blocks.steps(workspace, self.hidden, batch) if build is None else build(workspace, blocks, batch)
        )
        self._schedule = Schedule(workspace.device, steps)

    def describe(
        self, pools: Sequence[PagePool], rows: list[int], past: list[int], counts: list[int]
    ) -> None:
        """Set the next run to append `counts` tokens, packed end to end, after the `past` ones of `rows`."""
        table: list[int] = []
        start = 0
        for line, (row, position, count) in enumerate(zip(rows, past, counts, strict=True)):
            table += Line(line if pools else row, start, count, position + count, count, position, position)
            start += count
        self.control.put("sequences", table)
        for pool in pools:
            if (pages := self._tables.get(pool.window)) is not None:
                pages[: len(rows)] = pool.table[rows, : pages.shape[1]]

    def run(self, keep_last: bool = False) -> None:
        """Upload the control buffer (see `Control.upload`) and queue the steps."""
        self.control.upload(keep_last)
        self._schedule.run()

    def run_padded(self, x: Array, counts: list[int], out: Array) -> None:
        """Run the first `counts` tokens of each row of x, (batch, tokens, width), into `out`."""
        pairs: list[tuple[Any, Array]]
        if len(self.hidden) == x.shape[0] * x.shape[1]:
            pairs = [(..., self.hidden.reshape(x.shape))]
        else:
            spans = enumerate(pairwise([0, *accumulate(counts)]))
            pairs = [((row, slice(stop - start)), self.hidden[start:stop]) for row, (start, stop) in spans]
        with np.errstate(over="ignore"):
            for where, hidden in pairs:
                hidden[...] = x[where]
            self.run()
            for where, hidden in pairs:
                out[where] = hidden


class Planner:
    """The passes that one set of weights has planned. They hold a cache's addresses, and go when those do."""

    def __init__(self, home: Device) -> None:
        self._home = home
        self._plans: weakref.WeakKeyDictionary[Placement, Plans] = weakref.WeakKeyDictionary()

    def plan(self, cache: StackCache, key: Hashable, build: Callable[[Workspace], P]) -> P:
        """A recent pass over `cache` with this key, or a new one. The device must be current."""
        placement = rows_of(cache).placement
        plans = self._plans.get(placement)
        if plans is None:
            plans = Plans(self._home, MAX_PLANS, per_thread=False, largest=MAX_BUFFER)
            self._plans[placement] = plans
        lane = plans.lane()
        threads = get_num_threads() if self._home.kind == "cpu" else 0  # steps are cut into tasks for them
        return lane.get((key, threads), lambda: build(lane.workspace))

    def forget(self, cache: StackCache) -> None:
        self._plans.pop(rows_of(cache).placement, None)
