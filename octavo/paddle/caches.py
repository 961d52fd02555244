"""Paddle's (2, batch, heads, capacity, head_dim) caches: as the kernels' storage, and in its GPU layout."""

from octavo.attention.storage import Storage
from octavo.core.dispatch import Call
from octavo.core.records import Array, ArrayLike

VECTOR_BYTES = 16  # Paddle's GPU kernels keep this much of a key together


def checked_cache(call: Call, name: str, value: ArrayLike) -> Array:
    cache = call.floats(name, value)
    if cache.ndim != 5 or len(cache) != 2:
        raise ValueError(
            f"{call.op}: {name} must have shape (2, batch, heads, capacity, head_dim); got {cache.shape}"
        )
    return cache


def storage_over(k: Array, v: Array) -> Storage:
    """Views of the caller's (row or block, head, slot, dim) arrays."""
    return Storage(k.transpose(0, 2, 1, 3), v.transpose(0, 2, 1, 3))


def cache_to_gpu_layout(cache_kv: ArrayLike) -> ArrayLike:
    """A copy of one layer's cache, with its keys in the order in which Paddle's GPU kernels store them."""
    return _reordered("cache_to_gpu_layout", cache_kv, to_gpu=True)


def cache_from_gpu_layout(cache_kv: ArrayLike) -> ArrayLike:
    """A copy of one layer's cache as Paddle's GPU kernels left it, with its keys in plain order."""
    return _reordered("cache_from_gpu_layout", cache_kv, to_gpu=False)


def _reordered(op: str, cache_kv: ArrayLike, to_gpu: bool) -> ArrayLike:
    """Plain keys run (slot, vector, element), and Paddle's (vector, slot, element)."""
    with Call(op) as call:
        cache = checked_cache(call, "cache_kv", cache_kv)
        _, batch, heads, slots, head_dim = cache.shape
        elements = VECTOR_BYTES // cache.dtype.itemsize
        if head_dim % elements:
            raise ValueError(
                f"{op}: head_dim must be a multiple of {elements} for {cache.dtype}; got {head_dim}"
            )
        axes = (slots, head_dim // elements) if to_gpu else (head_dim // elements, slots)
        out = call.device.empty(cache.shape, cache.dtype)
        out[0] = (
            cache[0].reshape(batch, heads, *axes, elements).transpose(0, 1, 3, 2, 4).reshape(cache.shape[1:])
        )
        out[1] = cache[1]
        return call.result(out)
