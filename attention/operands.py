"""Validation of the arrays of a `fused_attention` call, and where its keys are."""

from typing import NamedTuple

import numpy as np

from octavo.attention.args import MAX_HEAD_DIM, Scoring, Store
from octavo.attention.cache import KVCache, rows_of
from octavo.attention.pairs import key_value_pair, values_for
from octavo.attention.rows import MAX_TOKENS, CacheRows
from octavo.attention.storage import HeadShape, Storage
from octavo.core import checks
from octavo.core.dispatch import Call
from octavo.core.records import Array, ArrayLike


class Inputs(NamedTuple):
    """q, k and v as (batch, tokens, heads, head_dim). A packed batch is a single row."""

    q: Array
    k: Array | None
    v: Array | None
    packed: bool
    value_dim: int

    @classmethod
    def checked(
        cls,
        call: Call,
        q: ArrayLike,
        k: ArrayLike | None,
        v: ArrayLike | None,
        cache: KVCache | None,
        packed: bool,
    ) -> "Inputs":
        op = call.op
        q = call.floats("q", q)
        if packed:
            q = _packed_row(op, "q", q, "n_heads")
        elif q.ndim != 4:
            raise ValueError(f"{op}: q must have shape (batch, tokens, n_heads, head_dim); got {q.shape}")
        checks.integer(op, "head_dim", q.shape[3], 1, MAX_HEAD_DIM)
        checks.integer(op, "the number of queries", q.shape[1], 0, MAX_TOKENS)
        if cache is not None:
            call.on("cache", rows_of(checks.instance(op, "cache", cache, KVCache)).device)
        if (k is None) != (v is None) or (k is None and cache is None):
            raise ValueError(f"{op}: pass both k and v, a cache, or all three")
        if k is None:
            assert cache is not None
            return cls(q, None, None, packed, rows_of(cache).layers[0].shape.value_dim)
        if packed:
            k = _packed_row(op, "k", call.floats("k", k), "n_kv_heads")
            v = values_for(call, k[0], v)[None]
            if (k.shape[1], k.shape[3]) != (q.shape[1], q.shape[3]):
                raise ValueError(
                    f"{op}: packed q and k must agree in tokens and head_dim; "
                    f"got {q.shape[1:]} and {k.shape[1:]}"
                )
        keys, values = key_value_pair(call, k, v)
        checks.integer(op, "the number of keys", keys.shape[1], 0, MAX_TOKENS)
        if (keys.shape[0], keys.shape[3]) != (q.shape[0], q.shape[3]):
            raise ValueError(
                f"{op}: q and k must agree in batch and head_dim; got {q.shape} and {keys.shape}"
            )
        return cls(q, keys, values, packed, values.shape[3])

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def tokens(self) -> int:
        return self.q.shape[1]

    @property
    def given(self) -> int:
        """The tokens of k and v; 0 without them."""
        return 0 if self.k is None else self.k.shape[1]


def _packed_row(op: str, name: str, array: Array, heads_name: str) -> Array:
    if array.ndim != 3:
        raise ValueError(
            f"{op}: with cu_seqlens, {name} must have shape (tokens, {heads_name}, head_dim); "
            f"got {array.shape}"
        )
    return array[None]


class Outputs(NamedTuple):
    """The result and its log-sum-exp, in the shapes that the caller sees."""

    out: Array
    lse: Array | None
    is_callers: bool  # whether `out` was an argument

    @classmethod
    def checked(
        cls, call: Call, inputs: Inputs, scoring: Scoring, out: ArrayLike | None, return_lse: bool
    ) -> "Outputs":
        q, k, v, packed, value_dim = inputs
        shape = (*(q.shape[1:3] if packed else q.shape[:3]), value_dim)
        terms = {"mask": scoring.mask.data, "alibi_slopes": scoring.slopes, "sinks": scoring.sinks}
        result = call.output(out, shape, q.dtype, {"q": q, "k": k, "v": v, **terms})
        wanted = checks.flag(call.op, "return_lse", return_lse)
        return cls(result, call.device.empty(shape[:-1], np.float32) if wanted else None, out is not None)

    @property
    def new(self) -> list[Array]:
        """Those that the call allocated."""
        return [array for array in (None if self.is_callers else self.out, self.lse) if array is not None]

    def by_row(self) -> tuple[Array, Array | None]:
        """Both with a batch axis, which a packed batch lacks."""
        if self.out.ndim == 4:
            return self.out, self.lse
        return self.out[None], None if self.lse is None else self.lse[None]

    def clear(self) -> None:
        """Give every query the result of padding."""
        self.out[...] = 0
        if self.lse is not None:
            self.lse[...] = -np.inf


def checked_store(
    call: Call, inputs: Inputs, outputs: Outputs, cache: CacheRows | None, appends: bool
) -> Store:
    """Where attention finds its keys and values. Without a cache, only keys that are rotated are appended."""
    op = call.op
    q, k, v, packed, value_dim = inputs
    if cache is None:
        assert k is not None
        keys = call.workspace.array("rotated keys", k.shape, k.dtype) if appends else k
        store = Storage(keys, v).store()
        store = store.packed() if packed else store
    else:
        store = cache.store(0)
        apart = {"out": outputs.out} if outputs.is_callers else {}
        if appends:
            apart |= {"q": q, "k": k, "v": v}
        cache.check_loans(op, writing=appends)
        n_kv_heads = store.n_kv_heads if k is None else k.shape[2]
        cache.check_fits(call, HeadShape(n_kv_heads, q.shape[3], value_dim), apart)
    if q.shape[2] % store.n_kv_heads:
        raise ValueError(
            f"{op}: n_heads must be a multiple of n_kv_heads; got {q.shape[2]} and {store.n_kv_heads}"
        )
    return store
