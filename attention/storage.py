"""The arrays that hold one layer's keys and values: ours, laid out for the device, or the caller's."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from octavo.attention.args import BLOCK, K_SCALE, META_WORDS, OUTLIERS, V_SCALE, Pool, Store, channel_mask
from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.device import Device
from octavo.core.dtypes import CODES, INT8, DType
from octavo.core.records import Array


class HeadShape(NamedTuple):
    """What a layer stores for each token."""

    n_kv_heads: int
    head_dim: int
    value_dim: int

    @classmethod
    def of(cls, k: Array, v: Array) -> "HeadShape":
        return cls(k.shape[-2], k.shape[-1], v.shape[-1])


def _pool(array: Array) -> Pool:
    if array.ndim == 5:
        page, block, token, head, dim = array.strides
    else:
        page, token, head, dim = array.strides
        block = BLOCK * token
    return Pool(array, CODES[array.dtype], page, head, block, token, dim)


@dataclass(frozen=True)
class Storage:
    """`k` and `v` are views as (page, slot, head, dim), or (page, block, slot in block, head, dim)."""

    k: Array
    v: Array
    meta: Array | None = None  # (page, slot, head, META_WORDS)
    padded: bool = False
    window: int = 0  # if it holds only that; layers with the same window share their page table

    @classmethod
    def allocate(
        cls, device: Device, pages: int, slots: int, shape: HeadShape, dtype: DType, window: int = 0
    ) -> "Storage":
        """A head's pages are contiguous. On the CPU, keys are transposed within blocks where the pages
        allow it, so that one vector holds a channel of 16 keys and a score needs no horizontal sum.
        """
        heads, head_dim, value_dim = shape

        def rows(dim: int) -> Array:
            array = device.lasting((heads, pages, slots, round_up(dim, 16)), dtype)
            return array.transpose(1, 2, 0, 3)[..., :dim]

        if device.kind == "cpu" and slots % BLOCK == 0:
            blocks = device.lasting((heads, pages, slots // BLOCK, head_dim, BLOCK), dtype)
            k = blocks.transpose(1, 2, 4, 0, 3)
        else:
            k = rows(head_dim)
        meta = None
        if dtype == INT8:
            meta = device.lasting((pages, heads, META_WORDS, slots), np.float32).transpose(0, 3, 1, 2)
        return cls(k, rows(value_dim), meta, padded=True, window=window)

    def resized(self, device: Device, pages: int, kept: int) -> "Storage":
        """New storage like this one of ours, with `pages` pages, of which the first `kept` are copies."""
        other = Storage.allocate(device, pages, self.store().page_size, self.shape, self.k.dtype, self.window)
        device.uses(self.arrays)
        for source, target in zip(self.arrays, other.arrays, strict=True) if kept else ():
            target[:kept] = source[:kept]
        return other

    @property
    def shape(self) -> HeadShape:
        return HeadShape.of(self.k, self.v)

    @property
    def arrays(self) -> list[Array]:
        return [array for array in (self.k, self.v, self.meta) if array is not None]

    @property
    def page_bytes(self) -> int:
        return sum(prod(array.shape[1:]) * array.itemsize for array in self.arrays)

    def store(self, pages: Array | None = None) -> Store:
        slots = self.k.shape[1] * (BLOCK if self.k.ndim == 5 else 1)
        stride = 0 if pages is None else pages.shape[1]
        return Store(_pool(self.k), _pool(self.v), self.meta, pages, stride, slots, *self.shape, self.padded)

    def copy_page(self, source: int, target: int, slots: int) -> None:
        for array in self.arrays:
            used = ceil_div(slots, BLOCK) if array.ndim == 5 else slots
            array[target, :used] = array[source, :used]

    def read(self, device: Device, pages: list[int], length: int) -> tuple[np.ndarray, np.ndarray]:
        """The first `length` tokens of `pages` in host memory, as (token, head, dim); int8 as float32."""

        def tokens(array: Array) -> np.ndarray:
            used = ceil_div(length, BLOCK) if array.ndim == 5 else length
            parts = [device.download(array[page, :used]).reshape(-1, *array.shape[-2:]) for page in pages]
            return np.concatenate([np.empty((0, *array.shape[-2:]), array.dtype), *parts])[:length]

        k = tokens(self.k)
        v = tokens(self.v)
        if self.meta is None:
            return k, v
        meta = tokens(self.meta)
        k = k * meta[..., K_SCALE, None]
        v = v * meta[..., V_SCALE, None]
        token, head = np.indices(k.shape[:2])
        mask = channel_mask(k.shape[-1])
        for word in np.moveaxis(meta[..., OUTLIERS:V_SCALE].view(np.int32), -1, 0):
            k[token, head, word & mask] += (word & ~mask).view(np.float32)
        return k, v
