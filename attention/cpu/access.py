"""Finding a token in a cache or a caller's array, and reading it rotated."""

from numba import float32

from octavo.attention.args import BLOCK, META_WORDS, Pool, Rope, Store, channel_mask
from octavo.core.cpu.convert import read_floats
from octavo.core.cpu.jit import function, inline
from octavo.core.cpu.pointers import Pointer, address_of
from octavo.core.records import Heads

outlier_channel_mask = inline(channel_mask)


@inline
def locate(store: Store, row: int, token: int) -> tuple[int, int]:
    """(page, slot)."""
    if address_of(store.pages):
        index, slot = divmod(token, store.page_size)
        return store.pages[row * store.pages_stride + index] + 0, slot
    return row, token


@inline
def slot_at(pool: Pool, page: int, head: int, slot: int) -> Pointer:
    within = slot // BLOCK * pool.block_stride + slot % BLOCK * pool.token_stride
    return pool.data + (page * pool.page_stride + head * pool.head_stride + within)


@inline
def meta_at(store: Store, page: int, head: int, slot: int) -> Pointer:
    """A token's first word; the others follow `page_size` apart."""
    return store.meta + ((page * store.n_kv_heads + head) * META_WORDS * store.page_size + slot)


@inline
def head_at(x: Heads, sequence: int, token: int, head: int) -> Pointer:
    return x.data + (sequence * x.batch_stride + token * x.token_stride + head * x.head_stride)


@function
def read_rotated(x: Heads, at: Pointer, head_dim: int, rope: Rope, position: int, values: Pointer) -> None:
    read_floats(at, x.dtype, x.dim_stride, head_dim, values)
    cos = rope.table + abs(position) * 2 * rope.dim
    sin = cos + rope.dim
    sign = float32(-1 if position < 0 else 1)
    start = 0
    while start < rope.dim:
        for i in range(start, start + rope.half):
            j = i + rope.half
            a = values[i]
            b = values[j]
            values[i] = a * cos[i] - b * (sin[i] * sign)
            values[j] = b * cos[j] + a * (sin[j] * sign)
        start += 2 * rope.half
