"""`fused_attention`, which rotates, appends and attends in one call, and `merge_attention`."""

from contextlib import nullcontext
from math import prod
from typing import Any

import numpy as np

from octavo.attention.args import (
    MAX_HEAD_DIM,
    Q_POSITION,
    AppendArgs,
    AttendArgs,
    Extent,
    MergeArgs,
    Rope,
    Scoring,
    Store,
    sequence_table,
)
from octavo.attention.cache import KVCache
from octavo.attention.replay import Repeat, replay_key
from octavo.attention.rotary import Rotary, rope_table
from octavo.attention.rows import MAX_TOKENS, key_value_pair, per_row
from octavo.attention.scoring import checked_mask, plain_scoring, with_head_terms
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.device import Step, Workspace
from octavo.core.dispatch import Call
from octavo.core.dtypes import CODES
from octavo.core.records import Array, heads


def fused_attention(
    q: Any,
    k: Any = None,
    v: Any = None,
    *,
    cache: KVCache | None = None,
    rows: Any = None,
    causal: bool | None = None,
    scale: float | None = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    rope: Rotary | None = None,
    window: int | None = None,
    softcap: float | None = None,
    mask: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """softmax(scale * q k^T) v, in the shape, type and dtype of q.

    q is (batch, tokens, n_heads, head_dim); k and v are (batch, tokens, n_kv_heads, head_dim). With a
    `cache` they are the new tokens, if any, and are appended to its `rows`. `q_lengths` counts each
    right-padded row's new tokens, and `kv_lengths` each row's keys when there is no cache. `causal` defaults
    to whether there is a cache, and takes the queries to be the newest positions; `window` counts the
    query's own key. A logit is scaled, soft-capped, given its ALiBi term and masked, in that order; `mask`
    broadcasts to (batch, n_heads, tokens, keys), and `sinks` adds a logit without a value to each head.
    `return_lse` adds the (batch, tokens, n_heads) natural log-sum-exp. A query with no key gives 0 and -inf.
    """
    op, key = "fused_attention", None
    if (
        return_lse is False
        and rows is q_lengths is kv_lengths is mask is alibi_slopes is sinks is out is None
    ):
        key = replay_key(q, k, v, cache, rope, causal, scale, window, softcap)
        repeat = cache._repeat if cache is not None and key is not None else None
        if (
            repeat is not None
            and repeat.key == key
            and (result := repeat.run(op, cache, q, k, v)) is not None
        ):
            return result

    with Call(op) as call:
        q, device = call.floats("q", q), call.device
        k, v = _check_operands(call, q, k, v, cache)
        batch, tokens, n_heads, head_dim = q.shape
        queries = per_row(op, "q_lengths", tokens if q_lengths is None else q_lengths, batch, tokens)
        given = 0 if k is None else k.shape[1]
        if cache is None:
            if rows is not None:
                raise ValueError(f"{op}: rows picks rows of a cache, and there is none")
            rows = np.arange(batch)
            keys = per_row(op, "kv_lengths", given if kv_lengths is None else kv_lengths, batch, given)
            new = keys if rope is not None else np.zeros_like(keys)  # rotated keys go to a copy
            table = sequence_table(rows, queries, keys, new, 0)
            table[:, Q_POSITION] = keys - queries
        else:
            if kv_lengths is not None:
                raise ValueError(f"{op}: kv_lengths is for calls without a cache; truncate the cache instead")
            if given not in (0, tokens) and (q_lengths is not None or rope is not None):
                raise ValueError(
                    f"{op}: q_lengths and rope need as many new keys as queries; got {given} and {tokens}"
                )
            rows = cache._select(op, rows, batch, distinct=given > 0)
            new = queries if given == tokens else np.full(batch, given)
            table = sequence_table(rows, queries, cache._lengths[rows] + new, new, cache._lengths[rows])
        extent = Extent.of(table)

        scoring = plain_scoring(
            op, head_dim, scale, softcap, cache is not None if causal is None else causal, window
        )
        scoring = with_head_terms(call, scoring, batch, n_heads, alibi_slopes, sinks)
        mask_shape = (batch, n_heads, tokens, given if cache is None else extent.keys)
        scoring = scoring._replace(mask=checked_mask(call, mask, mask_shape, wider=cache is not None))
        first = table[:, Q_POSITION]  # negative where more queries than keys align with the last key
        rotation = rope_table(
            op, rope, device, head_dim, int(np.maximum(first + queries, 1 - first).max(initial=0))
        )
        o = call.output(out, q.shape, q.dtype, {"q": q, "k": k, "v": v, "mask": scoring.mask.data})
        lse = device.empty(q.shape[:3], np.float32) if checks.flag(op, "return_lse", return_lse) else None

        if cache is None:
            storage = Storage(k if rope is None else device.empty(k.shape, k.dtype), v)
            store, v = storage.store(), None
        else:
            store = cache._store(0)
            written = {"out": out if out is None else o}
            arrays = {**written, "q": q, "k": k, "v": v} if extent.new else written
            cache._accept(call, (store.n_kv_heads if k is None else k.shape[2], head_dim), arrays)
        if n_heads % store.n_kv_heads:
            raise ValueError(
                f"{op}: n_heads must be a multiple of n_kv_heads; got {n_heads} and {store.n_kv_heads}"
            )

        def build(q: Array, k: Array, v: Array, o: Array, extent: Extent) -> list[Step]:
            sequences = device.upload(table)
            return attention_steps(
                Workspace(device), q, k, v, o, lse, store, sequences, extent, rotation, scoring
            )

        if key is not None and cache is not None:
            cache._repeat = Repeat(key, rope, rotation, table, extent, build, (q, k, v, o))
            return cache._repeat.run(op, cache, q, k, v)
        with nullcontext() if cache is None else cache._growing(op, rows, new):
            steps = build(q, k, v, o, extent)
            if q_lengths is not None and (queries < tokens).any():
                o[...] = 0
                if lse is not None:
                    lse[...] = -np.inf
            device.run(steps)
        result = call.result(o) if out is None else out
        return result if lse is None else (result, call.result(lse))


def _check_operands(call: Call, q: Array, k: Any, v: Any, cache: KVCache | None) -> tuple[Array, Array]:
    op = call.op
    if q.ndim != 4:
        raise ValueError(f"{op}: q must have shape (batch, tokens, n_heads, head_dim); got {q.shape}")
    checks.integer(op, "head_dim", q.shape[3], 1, MAX_HEAD_DIM)
    if cache is not None:
        call.on("cache", checks.instance(op, "cache", cache, KVCache)._home)
    if (k is None) != (v is None) or (k is None and cache is None):
        raise ValueError(f"{op}: pass both k and v, a cache, or all three")
    if k is not None:
        k, v = key_value_pair(call, k, v)
        checks.integer(op, "the number of keys", k.shape[1], 0, MAX_TOKENS)
        if (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]):
            raise ValueError(f"{op}: q and k must agree in batch and head_dim; got {q.shape} and {k.shape}")
    return k, v


def attention_steps(
    workspace: Workspace,
    q: Array,
    k: Array | None,
    v: Array | None,
    out: Array,
    lse: Array | None,
    store: Store,
    sequences: Array,
    extent: Extent,
    rope: Rope,
    scoring: Scoring,
) -> list[Step]:
    """The steps of one call, on 4-D arrays that have been checked. A batch axis of 1 serves all sequences."""
    kernels = workspace.device.kernels("attention")
    steps = []
    if extent.new:
        steps += kernels.append(
            AppendArgs(heads(k), heads(v), store, sequences, rope, extent.new), extent.batch
        )
    if extent.queries and q.size:
        totals = heads(None if lse is None else lse[..., None])
        args = AttendArgs(
            heads(q), heads(out), totals, store, sequences, rope, scoring, q.shape[2] // store.n_kv_heads
        )
        steps += kernels.attend(workspace, args, extent)
    return steps


def merge_attention(o1: Any, lse1: Any, o2: Any, lse2: Any) -> tuple[Any, Any]:
    """The result and LSE over the keys of two calls, from theirs. o is (..., head_dim), and lse (...)."""
    op = "merge_attention"
    with Call(op) as call:
        o1, device = call.floats("o1", o1), call.device
        if o1.ndim == 0:
            raise ValueError(f"{op}: o1 must have shape (..., head_dim); got ()")
        head_dim, shape = checks.integer(op, "head_dim", o1.shape[-1], 1, MAX_HEAD_DIM), o1.shape[:-1]
        o2 = call.floats("o2", o2, o1.shape)
        if o2.dtype != o1.dtype:
            raise TypeError(f"{op}: o1 and o2 must have one dtype; got {o1.dtype} and {o2.dtype}")
        lse1, lse2 = (
            call.floats(name, value, shape).astype(np.float32, order="C", copy=False)
            for name, value in (("lse1", lse1), ("lse2", lse2))
        )
        o1, o2 = (o.astype(o.dtype, order="C", copy=False) for o in (o1, o2))
        out, lse = device.empty(o1.shape, o1.dtype), device.empty(shape, np.float32)
        args = MergeArgs(o1, o2, out, lse1, lse2, lse, CODES[out.dtype], prod(shape), head_dim)
        device.run(device.kernels("attention").merge(args))
        return call.result(out), call.result(lse)
