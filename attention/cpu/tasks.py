"""A task of attention: one key head against a block of rows, a row being a (token, head).

These are the parts that the float and the integer kernels share: which rows and keys a task has, and how a
row's query is read and its state begun and written.
"""

from typing import NamedTuple

from numba import float32

from octavo.attention.args import FIELDS, KEYS, Q_POSITION, QUERIES, START, AttendArgs
from octavo.attention.cpu.access import head_at, read_rotated
from octavo.attention.cpu.operands import heads_interleave
from octavo.attention.cpu.products import TALL_ROWS
from octavo.attention.cpu.state import LARGEST, SUM, VALUES, clear, finish
from octavo.core.cpu.convert import fill
from octavo.core.cpu.jit import function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, load, store
from octavo.core.records import Floats

IN_PLACE_ROWS = 12  # the most that read a cache in place; more share a copy of each tile


class PlanArgs(NamedTuple):
    call: AttendArgs
    key_width: int  # head_dim, padded
    width: int  # value_dim, padded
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


@inline
def unit_and_split(p: PlanArgs, task: int) -> tuple[int, int]:
    """Tasks follow memory: a head's tiles in turn, or a tile's heads if a token keeps its heads together."""
    if not (p.splits and heads_interleave(p.call.store)):
        return divmod(task, max(p.splits, 1))
    heads = p.call.store.n_kv_heads
    sequence, within = divmod(task, p.splits * heads)
    return sequence * heads + within % heads, within // heads


@inline
def part_at(p: PlanArgs, unit: int, split: int, row: int) -> Pointer:
    return p.parts + ((unit * p.splits + split) * p.block_rows + row) * (VALUES + p.width)


@inline
def block_of(p: PlanArgs, unit: int) -> Block:
    """A head's last rows come first: under a causal mask they take longest."""
    a = p.call
    pair, block = divmod(unit, p.blocks)
    index, head = divmod(pair, a.store.n_kv_heads)
    sequence, first = a.sequences + index * FIELDS, (p.blocks - 1 - block) * p.block_rows
    return Block(index, sequence, head, first, min(p.block_rows, sequence[QUERIES] * a.group - first))


@inline
def visible(a: AttendArgs, b: Block, token: int) -> tuple[int, int]:
    """The keys lo..hi-1 that a query sees. Both ends grow with the token."""
    keys = b.sequence[KEYS] + 0
    hi = max(keys - b.sequence[QUERIES] + token + 1, 0) if a.scoring.causal else keys
    return max(hi - a.scoring.window, 0) if a.scoring.window else 0, hi


@inline
def span(a: AttendArgs, b: Block) -> tuple[int, int]:
    """The keys that any row of a block sees."""
    return visible(a, b, b.first // a.group)[0], visible(a, b, (b.first + b.rows - 1) // a.group)[1]


@function
def load_queries(a: AttendArgs, b: Block, q: Pointer, stride: int) -> None:
    for r in range(b.rows):
        token, member = divmod(b.first + r, a.group)
        at, row = head_at(a.q, b.number, b.sequence[START] + token, b.head * a.group + member), q + r * stride
        read_rotated(a.q, at, a.store.head_dim, a.rope, b.sequence[Q_POSITION] + token, row)
        for i in range(0, a.store.head_dim, PANEL):
            store(row + i, load(row + i, PANEL) * a.scoring.scale)
    fill(q + b.rows * stride, TALL_ROWS * stride, float32(0))


@inline
def begin_row(a: AttendArgs, b: Block, r: int, state: Pointer, width: int) -> None:
    clear(state, width)
    if address_of(a.scoring.sinks):
        state[LARGEST], state[SUM] = a.scoring.sinks[b.head * a.group + (b.first + r) % a.group], 1


@inline
def write_row(a: AttendArgs, b: Block, r: int, state: Pointer) -> None:
    token, member = divmod(b.first + r, a.group)
    token, head = b.sequence[START] + token, b.head * a.group + member
    lse = finish(
        state, a.store.value_dim, head_at(a.out, b.number, token, head), a.out.dtype, a.out.dim_stride
    )
    if address_of(a.lse.data):
        cast(head_at(a.lse, b.number, token, head), float32)[0] = lse
