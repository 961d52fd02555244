"""A product with a stack of experts: sort the pairs by expert, stage them in that order, and multiply.

Each expert's rows are then blocks of an ordinary product, so a pair has the bits that `linear` would give it.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, int64, uint8

from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.convert import fill, read_floats, read_row, write_row
from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, fma, load, store
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.device import Workspace
from octavo.core.dtypes import F32
from octavo.core.records import Array, Longs
from octavo.quant.args import MAX_EXPERTS, Epilogue, MixArgs, Packed, Routing
from octavo.quant.cpu.epilogue import add_terms
from octavo.quant.cpu.linear import (
    BLOCK_FIELDS,
    BLOCK_ROWS,
    DATA,
    FIRST_ROW,
    ROWS,
    SCALING,
    Sorted,
    product_step,
)
from octavo.quant.cpu.staging import plan_staging

WINDOW = 1024  # columns in a task of `mix`
assert 8 * (MAX_EXPERTS + 1) <= SCRATCH_BYTES


class SortArgs(NamedTuple):
    routing: Routing
    sorted: Sorted
    sources: Longs  # as staging takes them
    most_blocks: int


def grouped(
    workspace: Workspace,
    x: Array,
    weight: Packed,
    code: int,
    routing: Routing,
    epilogue: Epilogue,
    precision: str,
) -> list[Step]:
    pairs = routing.pairs
    most_blocks = min(routing.experts + 1 + pairs // BLOCK_ROWS, pairs)
    blocks = workspace.array("expert blocks", (most_blocks, BLOCK_FIELDS), np.int64)
    rows = Sorted(blocks, workspace.array("expert order", (pairs,), np.int64))
    sources = workspace.array("expert sources", (pairs, 2), np.int64)
    staging, staged = plan_staging(workspace, x, pairs, weight, code, precision, sources)
    return [
        Step(sort_pairs[0], SortArgs(routing, rows, sources, most_blocks), 1),
        staging,
        product_step(staged, weight, code, epilogue, pairs, rows),
    ]


def mix(args: MixArgs) -> list[Step]:
    tasks = args.tokens * ceil_div(args.width, WINDOW)
    return [Step(mix_rows[0], args, tasks, least=1 + 32768 // (args.top * min(args.width, WINDOW) + 1))]


@inline
def _expert(r: Routing, pair: int) -> int:
    """Every index that is not in the stack counts as one more expert."""
    index = r.indices[pair]
    return index if 0 <= index < r.experts else r.experts


@Kernel
def sort_pairs(a: SortArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """A counting sort, as one task."""
    r = a.routing
    places = cast(scratch, int64)  # each expert's count of pairs, and then its next row
    for expert in range(r.experts + 1):
        places[expert] = 0
    for pair in range(r.pairs):
        places[_expert(r, pair)] += 1
    block = a.sorted.blocks
    for index in range(a.most_blocks):
        block[index * BLOCK_FIELDS + ROWS] = 0
    row = 0
    for expert in range(r.experts + 1):
        count = places[expert]
        places[expert] = row
        for done in range(0, count, BLOCK_ROWS):
            block[FIRST_ROW] = row + done
            block[ROWS] = min(count - done, BLOCK_ROWS)
            block[DATA] = r.addresses[3 * expert] if expert < r.experts else 0
            block[SCALING] = r.addresses[3 * expert + 1] if expert < r.experts else 0
            block = block + BLOCK_FIELDS
        row += count
    for pair in range(r.pairs):
        expert = _expert(r, pair)
        row = places[expert]
        places[expert] = row + 1
        a.sorted.order[row] = pair
        a.sources[2 * row] = pair // r.pairs_per_row
        a.sources[2 * row + 1] = r.addresses[3 * min(expert, r.experts - 1) + 2]


@Kernel
def mix_rows(a: MixArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """A task is a window of a token's columns."""
    sums = cast(scratch, float32)
    terms = sums + WINDOW
    gate = terms + WINDOW
    for task in range(first, last):
        token, window = divmod(task, ceil_div(a.width, WINDOW))
        col = window * WINDOW
        count = min(WINDOW, a.width - col)
        fill(sums, count, float32(0))
        for slot in range(a.top):
            read_row(a.gates, token, slot, 1, gate)
            read_floats(cast(a.rows + ((token * a.top + slot) * a.width + col), uint8), F32, 4, count, terms)
            for i in range(0, count, PANEL):
                store(sums + i, fma(load(terms + i, PANEL), gate[0], load(sums + i, PANEL)))
        if address_of(a.residual.data):
            read_row(a.residual, token, col, count, terms)
            add_terms(sums, terms, count)
        write_row(a.out, token, col, count, sums)
