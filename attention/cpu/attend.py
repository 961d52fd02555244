"""Attention's outer loops. A task is one key head against a block of rows, a row being a (token, head).

The heads that share a key head are rows of the same block, so keys and values are read once. Each tile of
keys yields a softmax state of its own, and states are folded in key order. When there are too few blocks to
occupy the threads, as in decoding, tiles become tasks and a second step does the same folds: same bits.
"""

import numpy as np
from numba import float32

from octavo.attention.args import (
    KEYS,
    MAX_HEAD_DIM,
    QUERIES,
    ROW,
    AttendArgs,
    Extent,
)
from octavo.attention.cpu.codes import codes_floats
from octavo.attention.cpu.integers import WEIGHTS, attend_integers
from octavo.attention.cpu.operands import (
    TILE,
    Buffers,
    buffer_floats,
    carve_buffers,
    reach_tile,
)
from octavo.attention.cpu.products import FEW_ROWS, SCORES, TALL_ROWS, Rows, score, weigh
from octavo.attention.cpu.softmax import Query, adjust, exponentiate, restore_keys, scale_for_values
from octavo.attention.cpu.state import VALUES, clear, fold
from octavo.attention.cpu.tasks import (
    IN_PLACE_ROWS,
    Block,
    PlanArgs,
    begin_row,
    block_of,
    load_queries,
    part_at,
    span,
    unit_and_split,
    visible,
    write_row,
)
from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cpu.count import get_num_threads
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, load, store
from octavo.core.cpu.target import TILE_COLS
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.device import Workspace
from octavo.core.dtypes import F32, F64, I8

BLOCK_FLOATS = (
    216_000  # at most, in the queries and states of a block, which share the cost of staging a tile
)
SPLIT_ROWS = 32  # at most, which bounds the states that a split keeps


def _tallest_block(key_width: int, value_width: int) -> int:
    """The most rows of a task. A wide head's tile leaves room for fewer than BLOCK_FLOATS would allow."""
    row = 2 * VALUES + key_width + value_width  # a query and its state
    tile = max(buffer_floats(key_width, value_width), codes_floats(key_width, value_width))
    room = SCRATCH_BYTES // 4 - tile - TALL_ROWS * (SCORES + WEIGHTS + row)
    return min(room, BLOCK_FLOATS) // (row * TALL_ROWS) * TALL_ROWS


assert _tallest_block(MAX_HEAD_DIM, MAX_HEAD_DIM) >= SPLIT_ROWS


def attend(workspace: Workspace, args: AttendArgs, extent: Extent, precision: str) -> list[Step]:
    store, threads = args.store, get_num_threads()
    key_width = round_up(store.head_dim, TILE_COLS)
    width = round_up(store.value_dim, TILE_COLS)
    rows, pairs = extent.queries * args.group, extent.batch * store.n_kv_heads
    if store.k.dtype == I8 and precision != "exact":
        kernel = attend_integers[0]
    else:
        kernel = attend_blocks[F32 if store.k.dtype == F64 else store.k.dtype]
    second = fold_splits[0]  # loaded now, so that a longer sequence never stops to compile
    tiles = ceil_div(extent.keys, TILE)
    if args.scoring.window:
        tiles = min(tiles, (args.scoring.window + extent.queries) // TILE + 2)
    if rows <= SPLIT_ROWS and tiles > 1 and threads > 1 and pairs < 8 * threads:
        parts = workspace.array("attention parts", (pairs, tiles, rows, VALUES + width), np.float32)
        plan = PlanArgs(args, key_width, width, rows, 1, tiles, parts)
        return [Step(kernel, plan, pairs * tiles), Step(second, plan, pairs, least=1 + 64 // (tiles * rows))]
    tallest = _tallest_block(key_width, width)
    blocks = max(ceil_div(rows, tallest), min(ceil_div(4 * threads, pairs), ceil_div(rows, SPLIT_ROWS)))
    block_rows = ceil_div(rows, blocks * TALL_ROWS) * TALL_ROWS
    plan = PlanArgs(args, key_width, width, block_rows, ceil_div(rows, block_rows), 0, None)
    return [Step(kernel, plan, pairs * plan.blocks, most=1)]


@inline
def _attend_rows(
    a: AttendArgs,
    b: Block,
    base: int,
    q: Rows,
    parts: Rows,
    scores: Pointer,
    buffers: Buffers,
    dtype: Const,
) -> None:
    """The states of one register tile of rows, `b`, over the tile of keys from `base`."""
    o, stride = a.scoring, parts.stride
    token, member = divmod(b.first, a.group)
    top_lo, top_hi = visible(a, b, token)
    bottom_lo, bottom_hi = visible(a, b, (b.first + b.rows - 1) // a.group)
    score(q, b.rows, max(top_lo - base, 0), min(bottom_hi - base, TILE), scores, buffers, dtype)
    # Keys that all the rows see are weighed together, and the few before and after them row by row, so
    # that no row touches a value that it cannot see.
    shared_lo = min(max(bottom_lo - base, 0), TILE)
    shared_hi = max(min(top_hi - base, TILE), shared_lo)
    for r in range(b.rows):
        row, part = scores + r * SCORES, parts.at + r * stride
        lo, hi = visible(a, b, token)
        lo, hi = max(lo - base, 0), min(hi - base, TILE)
        clear(part, stride - VALUES)
        if lo < hi:
            if dtype == I8:
                restore_keys(row, lo, hi, buffers, q.at + r * q.stride)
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
    weigh(scores, b.rows, shared_lo, shared_hi, Rows(parts.at + VALUES, stride), buffers, dtype)
    if bottom_hi - base > shared_hi:
        for r in range(b.rows):
            hi = min(visible(a, b, (b.first + r) // a.group)[1] - base, TILE)
            sums = Rows(parts.at + (r * stride + VALUES), 0)
            weigh(scores + r * SCORES, 1, shared_hi, hi, sums, buffers, dtype)


@Kernel
def attend_blocks(a: PlanArgs, first: int, last: int, scratch: Pointer, dtype: Const) -> None:
    call, stride = a.call, VALUES + a.width
    q_stride = VALUES + a.key_width
    scores = cast(scratch, float32)
    parts = scores + TALL_ROWS * SCORES
    q = parts + TALL_ROWS * stride
    states = q + (a.block_rows + TALL_ROWS) * q_stride
    loaded = -1
    for task in range(first, last):
        unit, split = unit_and_split(a, task)
        b = block_of(a, unit)
        if b.rows <= 0:
            continue
        few = b.rows <= IN_PLACE_ROWS and call.store.k.dtype == dtype
        buffers = carve_buffers(call.store, few, states + a.block_rows * stride, a.key_width)
        if unit != loaded:
            load_queries(call, b, q, q_stride)
            loaded = unit
        lo, hi = span(call, b)
        start = (lo // TILE + split) * TILE
        for r in range(0 if a.splits else b.rows):
            begin_row(call, b, r, states + r * stride, a.width)
        for base in range(start, min(start + TILE, hi) if a.splits else hi, TILE):
            reach_tile(call.store, b.sequence[ROW] + 0, b.head, base, lo, hi, buffers, dtype)
            r = 0
            while r < b.rows:
                rows = Block(
                    b.number, b.sequence, b.head, b.first + r, min(FEW_ROWS if few else TALL_ROWS, b.rows - r)
                )
                queries = Rows(q + r * q_stride, q_stride)
                _attend_rows(call, rows, base, queries, Rows(parts, stride), scores, buffers, dtype)
                if a.splits:
                    for i in range(0, rows.rows * stride, PANEL):
                        store(part_at(a, unit, split, r) + i, load(parts + i, PANEL))
                else:
                    for i in range(rows.rows):
                        fold(states + (r + i) * stride, parts + i * stride, a.width)
                r += rows.rows
        for r in range(0 if a.splits else b.rows):
            write_row(call, b, r, states + r * stride)


@Kernel
def fold_splits(a: PlanArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    state = cast(scratch, float32)
    for unit in range(first, last):
        b = block_of(a, unit)
        lo, hi = span(a.call, b)
        for r in range(b.rows):
            begin_row(a.call, b, r, state, a.width)
            for split in range(ceil_div(hi, TILE) - lo // TILE):
                fold(state, part_at(a, unit, split, r), a.width)
            write_row(a.call, b, r, state)
