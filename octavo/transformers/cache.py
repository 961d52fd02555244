"""`OctavoCache`: transformers' cache over one `KVCache` for each layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from octavo.attention.cache import KVCache, rows_of
from octavo.attention.fused import fused_attention
from octavo.attention.rows import CACHE_DTYPES
from octavo.core import checks
from octavo.core.dispatch import tensor_call
from octavo.core.dtypes import dtype_named
from octavo.torch.lazy import Lazy, computed
from octavo.torch.modes import autocast, refuse_gradients

OP = "OctavoCache"
LEAST_CAPACITY = 256


class Cached(Lazy):
    """A layer's keys or values, as they were at one `edition`. Octavo's attention reads them in place."""

    layer: "CacheLayer"
    edition: int
    are_keys: bool


class CacheLayer(CacheLayerMixin):
    """One layer's keys and values, which grow as they must.

    New tokens wait until attention asks for them, so that one call appends and attends. Sequence i of the
    batch is in row `rows[i]`, so reordering beams copies only those that have split.
    """

    is_sliding = False
    is_croppable = True

    def __init__(self, dtype: str | None) -> None:
        # The base class would assign `keys` and `values`, which here are properties.
        self._stored_dtype = dtype
        self._edition = 0
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self._cache: KVCache | None = None
        self._waiting: tuple[torch.Tensor, ...] = ()
        self._rows: list[int] = []
        self._length = 0
        self._edition += 1

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        batch, self._n_kv_heads, _, self._head_dim = key_states.shape
        self._value_dim = value_states.shape[3]
        self.dtype = key_states.dtype
        self.device = key_states.device
        self._cache = self._allocate(batch, LEAST_CAPACITY)
        self._rows = list(range(batch))
        self.is_initialized = True

    def _allocate(self, batch: int, capacity: int) -> KVCache:
        dtype = self._stored_dtype or (torch.float32 if self.dtype == torch.float64 else self.dtype)
        return KVCache(
            batch,
            self._n_kv_heads,
            self._head_dim,
            capacity,
            dtype=dtype,
            device=str(self.device),
            value_dim=self._value_dim,
        )

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Take (batch, n_kv_heads, tokens, head_dim) keys and values, and return all that are held."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._update_for_graph)(key_states, value_states)
        refuse_gradients(OP, keys=key_states, values=value_states)
        if key_states.dtype != value_states.dtype:  # under autocast, rotated keys are float32
            key_states = autocast(key_states)
            value_states = value_states.to(key_states.dtype)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        tokens = key_states.shape[2]
        wanted = (self._shape(True, tokens), self._shape(False, tokens))
        if (key_states.shape, value_states.shape) != wanted:
            raise ValueError(
                f"{OP}: keys and values must have the shapes {wanted[0]} and {wanted[1]}; "
                f"got {tuple(key_states.shape)} and {tuple(value_states.shape)}"
            )
        capacity = self._settled().capacity
        if self._length + tokens > capacity:
            self._move(self._rows, max(2 * capacity, self._length + tokens + LEAST_CAPACITY))
        # Copies, since the caller may write to its own before attention asks for them.
        self._waiting = (key_states.transpose(1, 2).clone(), value_states.transpose(1, 2).clone())
        self._length += tokens
        self._edition += 1
        return self._cached(True), self._cached(False)

    def _update_for_graph(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """A graph cannot hold the cache, so it breaks here, and goes on with dense copies."""
        return tuple(map(computed, self.update(keys, values)))

    def holds(self, keys: Cached, values: torch.Tensor) -> bool:
        """Whether these are this layer's keys and values as they are now."""
        return (
            type(values) is Cached
            and (values.layer, values.are_keys, keys.are_keys) == (self, False, True)
            and keys.edition == values.edition == self._edition
        )

    def attend(self, q: torch.Tensor, **options: Any) -> torch.Tensor:
        """`fused_attention` of (batch, tokens, n_heads, head_dim) queries over all that is held."""
        out = fused_attention(
            q, *self._waiting, cache=self._cache, rows=self._rows, precision="fast", **options
        )
        self._waiting = ()
        return out

    def _settled(self) -> KVCache:
        """The cache, with no tokens waiting."""
        assert self._cache is not None
        if self._waiting:
            self._cache.append(*self._waiting, rows=self._rows)
            self._waiting = ()
        return self._cache

    # The keys and values, for whatever else reads them.

    @property
    def keys(self) -> torch.Tensor | None:
        return self._cached(True) if self.is_initialized else None

    @property
    def values(self) -> torch.Tensor | None:
        return self._cached(False) if self.is_initialized else None

    def _shape(self, are_keys: bool, tokens: int) -> tuple[int, ...]:
        return len(self._rows), self._n_kv_heads, tokens, self._head_dim if are_keys else self._value_dim

    def _cached(self, are_keys: bool) -> Cached:
        shape = self._shape(are_keys, self._length)
        read = partial(self._read, are_keys, self._edition)
        cached = Cached("an OctavoCache's keys or values", read, shape, self.dtype, self.device)
        cached.layer = self
        cached.edition = self._edition
        cached.are_keys = are_keys
        return cached

    def _read(self, are_keys: bool, edition: int) -> torch.Tensor:
        if edition != self._edition:
            raise RuntimeError(
                f"{OP}: it has changed since these keys or values were taken; clone them first"
            )
        cache = self._settled()
        with tensor_call(OP, rows_of(cache).device) as call:
            rows = [call.result(cache.read(row)[0 if are_keys else 1]) for row in self._rows]
        return torch.stack(rows).transpose(1, 2).to(self.dtype).contiguous()

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def get_max_length(self) -> int:
        return -1

    # Cutting and choosing sequences.

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last `-tokens_to_remove` tokens, as transformers' own layers do."""
        change = checks.integer(f"{OP}.crop", "tokens_to_remove", int(tokens_to_remove), -(2**31), 0)
        if change and self.is_initialized:
            length = max(self._length + change, 0)
            self._settled().truncate(length)
            self._length = length
            self._edition += 1

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        if not self.is_initialized:
            return
        chosen = np.array(self._rows)[torch.as_tensor(indices).cpu().numpy()].tolist()
        cache = self._settled()
        if len(chosen) == len(self._rows):
            free = [row for row in self._rows if row not in chosen]
            for sequence, row in enumerate(chosen):
                if row in chosen[:sequence]:
                    chosen[sequence] = free.pop()
                    cache.fork(row, chosen[sequence])
            self._rows = chosen
        else:
            self._move(chosen, cache.capacity)
        self._edition += 1

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._rows)).repeat_interleave(repeats))

    def _move(self, rows: list[int], capacity: int) -> None:
        """Copy `rows`, in that order, into a new cache whose capacity is no smaller."""
        old = rows_of(self._settled())
        cache = self._allocate(len(rows), capacity)
        new = rows_of(cache)
        with old.device.current():
            old.device.uses(old.layers[0].arrays)
            for source, target in zip(old.layers[0].arrays, new.layers[0].arrays, strict=True):
                for sequence, row in enumerate(rows):
                    target[sequence, : source.shape[1]] = source[row]
        new.lengths[:] = self._length
        self._cache = cache
        self._rows = list(range(len(rows)))

    def __getstate__(self) -> dict[str, Any]:
        """The cache goes as its arrays, in host memory, so an int8 one is not rounded again."""
        if not self.is_initialized:
            return dict(vars(self))
        held = rows_of(self._settled())
        with held.device.current():
            arrays = [held.device.download(array) for array in held.layers[0].arrays]
        return vars(self) | {"_cache": (held.capacity, arrays)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.is_initialized:
            capacity, arrays = state["_cache"]
            self._cache = self._allocate(len(self._rows), capacity)
            held = rows_of(self._cache)
            with held.device.current():
                for source, target in zip(arrays, held.layers[0].arrays, strict=True):
                    target[...] = held.device.upload(source)
            held.lengths[:] = self._length


class OctavoCache(Cache):
    """A cache for `generate`, which `attn_implementation="octavo"` appends to and reads in place.

    `dtype` is "int8", "float16", "bfloat16" or "float32"; by default, that of the model's keys. It grows as
    it must. With another attention implementation it works too, but is copied out for every token.
    """

    def __init__(self, dtype: str | torch.dtype | None = None) -> None:
        name = None if dtype is None else dtype_named(OP, "dtype", dtype, CACHE_DTYPES).name
        super().__init__(layer_class_to_replicate=partial(CacheLayer, name))

    def _refuse_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        """An OctavoCache holds only keys and values, so this raises."""
        raise TypeError(
            f"{OP}: this model has recurrent, convolutional or compressed layers; use its own cache"
        )

    has_previous_state = get_conv_state = update_conv_state = _refuse_state
    get_recurrent_state = update_recurrent_state = _refuse_state
    get_compression_tail = update_compressed_states = _refuse_state
