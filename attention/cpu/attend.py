"""Attention's outer loops. A task is one key head against a block of rows, a row being a (token, head).

The heads that share a key head are rows of the same block, so keys and values are read once. Each tile of
keys yields a softmax state of its own, and states are folded in key order. When there are too few blocks to
occupy the threads, as in decoding, tiles become tasks and a second step does the same folds: same bits.
"""

from typing import NamedTuple

import numpy as np
from numba import float32

from octavo.attention.args import (
    FIELDS,
    KEYS,
    MAX_HEAD_DIM,
    Q_POSITION,
    QUERIES,
    ROW,
    START,
    AttendArgs,
    Extent,
)
from octavo.attention.cpu.access import head_at, read_rotated
from octavo.attention.cpu.operands import (
    BUFFER_FLOATS,
    TILE,
    Buffers,
    carve_buffers,
    heads_interleave,
    reach_tile,
)
from octavo.attention.cpu.products import FEW_ROWS, SCORES, TALL_ROWS, Rows, score, weigh
from octavo.attention.cpu.softmax import Query, adjust, exponentiate, restore_keys, scale_for_values
from octavo.attention.cpu.state import LARGEST, SUM, VALUES, clear, finish, fold
from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cpu.convert import fill
from octavo.core.cpu.count import get_num_threads
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, load, store
from octavo.core.cpu.target import TILE_COLS
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.device import Workspace
from octavo.core.dtypes import F32, F64, I8
from octavo.core.records import Floats

BLOCK_FLOATS = 108_000  # at most, in the queries of a block, which share the cost of staging a tile
IN_PLACE_ROWS = 12
SPLIT_ROWS = 32  # at most, which bounds the states that a split keeps
assert 4 * (BUFFER_FLOATS + 2 * BLOCK_FLOATS + (3 * TALL_ROWS + 1) * (VALUES + MAX_HEAD_DIM)) <= SCRATCH_BYTES


class PlanArgs(NamedTuple):
    call: AttendArgs
    width: int  # head_dim, padded
    block_rows: int
    blocks: int  # of rows, for a sequence and key head
    splits: int  # tiles for a block if they are tasks; else 0
    parts: Floats  # (sequence, key head, split, row, state)


class Block(NamedTuple):
    """The rows of one task."""

    number: int  # of the sequence
    sequence: Pointer
    head: int  # the key head
    first: int
    rows: int


def attend(workspace: Workspace, args: AttendArgs, extent: Extent) -> list[Step]:
    store = args.store
    threads = get_num_threads()
    width = round_up(store.head_dim, TILE_COLS)
    rows = extent.queries * args.group
    pairs = extent.batch * store.n_kv_heads
    # Both are loaded now, so that a longer sequence never stops to compile.
    kernel = attend_blocks[F32 if store.k.dtype == F64 else store.k.dtype]
    second = fold_splits[0]
    tiles = ceil_div(extent.keys, TILE)
    if args.scoring.window:
        tiles = min(tiles, (args.scoring.window + extent.queries) // TILE + 2)
    if rows <= SPLIT_ROWS and tiles > 1 and threads > 1 and pairs < 8 * threads:
        parts = workspace.array("attention parts", (pairs, tiles, rows, VALUES + width), np.float32)
        plan = PlanArgs(args, width, rows, 1, tiles, parts)
        return [Step(kernel, plan, pairs * tiles), Step(second, plan, pairs, least=1 + 64 // (tiles * rows))]
    tallest = BLOCK_FLOATS // ((VALUES + width) * TALL_ROWS) * TALL_ROWS
    blocks = max(ceil_div(rows, tallest), min(ceil_div(4 * threads, pairs), ceil_div(rows, SPLIT_ROWS)))
    block_rows = ceil_div(rows, blocks * TALL_ROWS) * TALL_ROWS
    plan = PlanArgs(args, width, block_rows, ceil_div(rows, block_rows), 0, None)
    return [Step(kernel, plan, pairs * plan.blocks, most=1)]


@inline
def _unit_and_split(p: PlanArgs, task: int) -> tuple[int, int]:
    """Tasks follow memory: a head's tiles in turn, or a tile's heads if a token keeps its heads together."""
    if not (p.splits and heads_interleave(p.call.store)):
        return divmod(task, max(p.splits, 1))
    heads = p.call.store.n_kv_heads
    sequence, within = divmod(task, p.splits * heads)
    return sequence * heads + within % heads, within // heads


@inline
def _part(p: PlanArgs, unit: int, split: int, row: int) -> Pointer:
    return p.parts + ((unit * p.splits + split) * p.block_rows + row) * (VALUES + p.width)


@inline
def _block(p: PlanArgs, unit: int) -> Block:
    """A head's last rows come first: under a causal mask they take longest."""
    a = p.call
    pair, block = divmod(unit, p.blocks)
    index, head = divmod(pair, a.store.n_kv_heads)
    sequence = a.sequences + index * FIELDS
    first = (p.blocks - 1 - block) * p.block_rows
    return Block(index, sequence, head, first, min(p.block_rows, sequence[QUERIES] * a.group - first))


@inline
def _visible(a: AttendArgs, b: Block, token: int) -> tuple[int, int]:
    """The keys lo..hi-1 that a query sees. Both ends grow with the token."""
    keys = b.sequence[KEYS] + 0
    hi = max(keys - b.sequence[QUERIES] + token + 1, 0) if a.scoring.causal else keys
    return max(hi - a.scoring.window, 0) if a.scoring.window else 0, hi


@inline
def _span(a: AttendArgs, b: Block) -> tuple[int, int]:
    """The keys that any row of a block sees."""
    return _visible(a, b, b.first // a.group)[0], _visible(a, b, (b.first + b.rows - 1) // a.group)[1]


@function
def _load_queries(a: AttendArgs, b: Block, q: Pointer, stride: int) -> None:
    for r in range(b.rows):
        token, member = divmod(b.first + r, a.group)
        at = head_at(a.q, b.number, b.sequence[START] + token, b.head * a.group + member)
        row = q + r * stride
        read_rotated(a.q, at, a.store.head_dim, a.rope, b.sequence[Q_POSITION] + token, row)
        for i in range(0, a.store.head_dim, PANEL):
            store(row + i, load(row + i, PANEL) * a.scoring.scale)
    fill(q + b.rows * stride, TALL_ROWS * stride, float32(0))


@inline
def _begin(a: AttendArgs, b: Block, r: int, state: Pointer, width: int) -> None:
    clear(state, width)
    if address_of(a.scoring.sinks):
        state[LARGEST] = a.scoring.sinks[b.head * a.group + (b.first + r) % a.group]
        state[SUM] = 1


@inline
def _write(a: AttendArgs, b: Block, r: int, state: Pointer) -> None:
    token, member = divmod(b.first + r, a.group)
    token = b.sequence[START] + token
    head = b.head * a.group + member
    lse = finish(
        state, a.store.head_dim, head_at(a.out, b.number, token, head), a.out.dtype, a.out.dim_stride
    )
    if address_of(a.lse.data):
        cast(head_at(a.lse, b.number, token, head), float32)[0] = lse


@inline
def _attend_rows(
    a: AttendArgs,
    b: Block,
    base: int,
    q: Rows,
    parts: Pointer,
    scores: Pointer,
    buffers: Buffers,
    dtype: Const,
) -> None:
    """The states of one register tile of rows, `b`, over the tile of keys from `base`."""
    o = a.scoring
    stride = q.stride
    token, member = divmod(b.first, a.group)
    top_lo, top_hi = _visible(a, b, token)
    bottom_lo, bottom_hi = _visible(a, b, (b.first + b.rows - 1) // a.group)
    score(q, b.rows, max(top_lo - base, 0), min(bottom_hi - base, TILE), scores, buffers, dtype)
    # Keys that all the rows see are weighed together, and the few before and after them row by row, so
    # that no row touches a value that it cannot see.
    shared_lo = min(max(bottom_lo - base, 0), TILE)
    shared_hi = max(min(top_hi - base, TILE), shared_lo)
    for r in range(b.rows):
        row = scores + r * SCORES
        part = parts + r * stride
        lo, hi = _visible(a, b, token)
        lo = max(lo - base, 0)
        hi = min(hi - base, TILE)
        clear(part, stride - VALUES)
        if lo < hi:
            if dtype == I8:
                restore_keys(row, lo, hi, buffers.meta, q.at + r * stride)
            if o.softcap or address_of(o.slopes) or address_of(o.mask.data):
                query = Query(
                    b.number, token, b.head * a.group + member, b.sequence[KEYS] - b.sequence[QUERIES] + token
                )
                adjust(row, lo, hi, o, query, base, buffers.spare)
            exponentiate(row, lo, hi, part)
            if dtype == I8:
                scale_for_values(row, lo, hi, buffers.meta)
            if lo < shared_lo:
                weigh(row, 1, lo, min(hi, shared_lo), Rows(part + VALUES, 0), buffers, dtype)
        token, member = (token + 1, 0) if member + 1 == a.group else (token, member + 1)
    weigh(scores, b.rows, shared_lo, shared_hi, Rows(parts + VALUES, stride), buffers, dtype)
    if bottom_hi - base > shared_hi:
        for r in range(b.rows):
            hi = min(_visible(a, b, (b.first + r) // a.group)[1] - base, TILE)
            weigh(
                scores + r * SCORES, 1, shared_hi, hi, Rows(parts + (r * stride + VALUES), 0), buffers, dtype
            )


@Kernel
def attend_blocks(a: PlanArgs, first: int, last: int, scratch: Pointer, dtype: Const) -> None:
    call = a.call
    stride = VALUES + a.width
    scores = cast(scratch, float32)
    parts = scores + TALL_ROWS * SCORES
    q = parts + TALL_ROWS * stride
    states = q + (a.block_rows + TALL_ROWS) * stride
    loaded = -1
    for task in range(first, last):
        unit, split = _unit_and_split(a, task)
        b = _block(a, unit)
        if b.rows <= 0:
            continue
        few = b.rows <= IN_PLACE_ROWS and call.store.k.dtype == dtype
        buffers = carve_buffers(call.store, few, states + a.block_rows * stride, a.width)
        if unit != loaded:
            _load_queries(call, b, q, stride)
            loaded = unit
        lo, hi = _span(call, b)
        start = (lo // TILE + split) * TILE
        for r in range(0 if a.splits else b.rows):
            _begin(call, b, r, states + r * stride, a.width)
        for base in range(start, min(start + TILE, hi) if a.splits else hi, TILE):
            reach_tile(call.store, b.sequence[ROW] + 0, b.head, base, lo, hi, buffers, dtype)
            r = 0
            while r < b.rows:
                rows = Block(
                    b.number, b.sequence, b.head, b.first + r, min(FEW_ROWS if few else TALL_ROWS, b.rows - r)
                )
                _attend_rows(call, rows, base, Rows(q + r * stride, stride), parts, scores, buffers, dtype)
                if a.splits:
                    for i in range(0, rows.rows * stride, PANEL):
                        store(_part(a, unit, split, r) + i, load(parts + i, PANEL))
                else:
                    for i in range(rows.rows):
                        fold(states + (r + i) * stride, parts + i * stride, a.width)
                r += rows.rows
        for r in range(0 if a.splits else b.rows):
            _write(call, b, r, states + r * stride)


@Kernel
def fold_splits(a: PlanArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    state = cast(scratch, float32)
    for unit in range(first, last):
        b = _block(a, unit)
        lo, hi = _span(a.call, b)
        for r in range(b.rows):
            _begin(a.call, b, r, state, a.width)
            for split in range(ceil_div(hi, TILE) - lo // TILE):
                fold(state, _part(a, unit, split, r), a.width)
            _write(a.call, b, r, state)
