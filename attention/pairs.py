"""Checking a caller's keys against their values."""

from octavo.attention.args import MAX_HEAD_DIM
from octavo.core import checks
from octavo.core.dispatch import Call
from octavo.core.records import Array, ArrayLike


def values_for(call: Call, k: Array, v: ArrayLike) -> Array:
    """A view of v, which must have the shape of k, or be narrower in its last axis."""
    v = call.floats("v", v)
    if v.shape[:-1] != k.shape[:-1] or not min(k.shape[-1], 1) <= v.shape[-1] <= k.shape[-1]:
        raise ValueError(f"{call.op}: v must have shape {k.shape}, or a narrower last axis; got {v.shape}")
    return v


def key_value_pair(call: Call, k: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    """Views of k and v, which have four axes and one dtype."""
    k = call.floats("k", k)
    if k.ndim != 4:
        raise ValueError(f"{call.op}: k must have shape (batch, tokens, n_kv_heads, head_dim); got {k.shape}")
    checks.integer(call.op, "n_kv_heads", k.shape[2], 1)
    checks.integer(call.op, "head_dim", k.shape[3], 1, MAX_HEAD_DIM)
    v = values_for(call, k, v)
    if v.dtype != k.dtype:
        raise TypeError(f"{call.op}: k and v must have one dtype; got {k.dtype} and {v.dtype}")
    return k, v
