"""`fused_attention`, which rotates, appends and attends in one call, and `merge_attention`."""

import warnings
from math import prod
from typing import NamedTuple

import numpy as np

from octavo.attention.args import (
    MAX_HEAD_DIM,
    AppendArgs,
    AttendArgs,
    Extent,
    MergeArgs,
    Rope,
    Scoring,
    Store,
)
from octavo.attention.cache import KVCache
from octavo.attention.replay import Repeat, replay_key
from octavo.attention.rotary import Rotary, rope_table
from octavo.attention.rows import MAX_TOKENS, key_value_pair
from octavo.attention.scoring import checked_mask, plain_scoring, with_head_terms
from octavo.attention.sequences import (
    Bounds,
    DeviceSequences,
    HostSequences,
    Lengths,
    Sizes,
    check_combination,
    stay_on_device,
)
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.device import Step, Workspace
from octavo.core.dispatch import Call
from octavo.core.dtypes import CODES
from octavo.core.indices import IntegersLike
from octavo.core.records import Array, heads


class Operands(NamedTuple):
    """A call's arrays, as (batch, tokens, heads, head_dim). `lse` lacks the last axis."""

    q: Array
    k: Array | None
    v: Array | None
    out: Array
    lse: Array | None


def fused_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    *,
    cache: KVCache | None = None,
    rows: IntegersLike | None = None,
    causal: bool | None = None,
    scale: float | None = None,
    q_lengths: IntegersLike | None = None,
    kv_lengths: IntegersLike | None = None,
    rope: Rotary | None = None,
    window: int | None = None,
    softcap: float | None = None,
    mask: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    cu_seqlens: IntegersLike | None = None,
    cache_lengths: IntegersLike | None = None,
    max_q_length: int | None = None,
    max_kv_length: int | None = None,
) -> Array:
    """softmax(scale * q k^T) v, in the shape, type and dtype of q.

    q is (batch, tokens, n_heads, head_dim); k and v are (batch, tokens, n_kv_heads, head_dim). All are
    float32, float16, bfloat16 or float64. With a `cache`, k and v are the new tokens, if any, and are
    appended to its `rows`. `q_lengths` counts each right-padded row's new tokens, and `kv_lengths` each row's
    keys when there is no cache. With `cu_seqlens` the arrays have no batch axis, and sequence i is their
    tokens from cu_seqlens[i] up to cu_seqlens[i + 1].

    `causal` defaults to whether there is a cache, and takes the queries to be the newest positions; `window`
    counts the query's own key. A logit is scaled, soft-capped, given its ALiBi term and masked, in that
    order; `mask` broadcasts to (batch, n_heads, tokens, keys), and `sinks` adds a logit without a value to
    each head. `return_lse` adds the float32 natural log-sum-exp, of shape q.shape[:-1]. A query with no key
    gives 0 and -inf.

    `cache_lengths` has the tokens that each sequence holds before the call; the cache's own lengths are then
    neither read nor advanced. `max_q_length` and `max_kv_length` bound a sequence's queries, and its keys
    with the new ones. With `cache_lengths`, or with a bound and no cache, lengths that are all on the GPU
    stay there, so that the call can be captured in a CUDA graph. A bad one then gives NaN for its sequence.
    """
    op = "fused_attention"
    key = None
    if (
        return_lse is False
        and rows is q_lengths is kv_lengths is mask is alibi_slopes is sinks is out is None
        and cu_seqlens is cache_lengths is max_q_length is max_kv_length is None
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
        packed = cu_seqlens is not None
        q, k, v = _checked_inputs(call, q, k, v, cache, packed)
        device = call.device
        batch, tokens, n_heads, head_dim = q.shape
        sizes = Sizes(batch, tokens, 0 if k is None else k.shape[1])
        lengths = Lengths(cu_seqlens, q_lengths, kv_lengths, cache_lengths, rows)
        bounds = Bounds.checked(op, max_q_length, max_kv_length)
        check_combination(op, lengths, sizes, cache, rope is not None)
        kind = DeviceSequences if stay_on_device(call, lengths, bounds, cache) else HostSequences
        sequences = kind(call, lengths, bounds, sizes, cache, rope is not None)
        extent = sequences.extent

        causal = cache is not None if causal is None else causal
        scoring = plain_scoring(op, head_dim, scale, softcap, causal, window)
        scoring = with_head_terms(call, scoring, extent.batch, n_heads, alibi_slopes, sinks)
        if packed and mask is not None:
            raise ValueError(f"{op}: a packed batch takes no mask; pad the batch, or use causal and window")
        mask_shape = (batch, n_heads, tokens, sizes.given if cache is None else extent.keys)
        scoring = scoring._replace(mask=checked_mask(call, mask, mask_shape, wider=cache is not None))
        rotation = rope_table(op, rope, device, head_dim, sequences.positions, spare=sequences.bounded)

        shape = q.shape[1:] if packed else q.shape
        o = call.output(out, shape, q.dtype, {"q": q, "k": k, "v": v, "mask": scoring.mask.data})
        lse = device.empty(shape[:-1], np.float32) if checks.flag(op, "return_lse", return_lse) else None
        operands = Operands(q, k, v, *(_with_batch_axis(x) if packed else x for x in (o, lse)))
        if cache is None:
            store = Storage(k if rope is None else device.empty(k.shape, k.dtype), v).store()
            store = store.packed() if packed else store
            operands = operands._replace(v=None)
        else:
            store = cache._store(0)
            written = {"out": None if out is None else o}
            arrays = {**written, "q": q, "k": k, "v": v} if extent.new else written
            cache._accept(call, (store.n_kv_heads if k is None else k.shape[2], head_dim), arrays)
            cache._check_memory(op, writing=extent.new > 0)
        if n_heads % store.n_kv_heads:
            raise ValueError(
                f"{op}: n_heads must be a multiple of n_kv_heads; got {n_heads} and {store.n_kv_heads}"
            )
        if cache is None and (q_lengths is None) != (kv_lengths is None) and tokens == sizes.given:
            _warn_of_one_length(op, q_lengths is None)

        workspace = Workspace(device)
        if isinstance(sequences, DeviceSequences):
            steps, table, store = sequences.describe(workspace, operands.out, operands.lse, store, rotation)
            device.run(steps + attention_steps(workspace, *operands, store, table, extent, rotation, scoring))
        else:

            def build(q: Array, k: Array, v: Array, o: Array, extent: Extent) -> list[Step]:
                table = device.upload(sequences.table)
                return attention_steps(
                    workspace, q, k, v, o, operands.lse, store, table, extent, rotation, scoring
                )

            if key is not None and cache is not None:
                cache._repeat = Repeat(key, rope, rotation, sequences.table, extent, build, (q, k, v, o))
                return cache._repeat.run(op, cache, q, k, v)
            if cache is not None:
                cache._make_room(op, sequences.rows, sequences.new, sequences.past)
            steps = build(*operands[:4], extent)
            if sequences.has_padding:
                o[...] = 0
                if lse is not None:
                    lse[...] = -np.inf
            device.run(steps)
            if cache is not None and cache_lengths is None:
                cache._commit(sequences.rows, sequences.past + sequences.new)
        result = call.result(o) if out is None else out
        return result if lse is None else (result, call.result(lse))


def _with_batch_axis(array: Array | None) -> Array | None:
    return None if array is None else array[None]


def _checked_inputs(
    call: Call, q: Array, k: Array | None, v: Array | None, cache: KVCache | None, packed: bool
) -> tuple[Array, Array, Array]:
    """q, k and v with four axes. A packed batch becomes a single row."""
    op = call.op
    q = call.floats("q", q)
    if packed:
        q = _packed_row(op, "q", q, "n_heads")
    elif q.ndim != 4:
        raise ValueError(f"{op}: q must have shape (batch, tokens, n_heads, head_dim); got {q.shape}")
    checks.integer(op, "head_dim", q.shape[3], 1, MAX_HEAD_DIM)
    checks.integer(op, "the number of queries", q.shape[1], 0, MAX_TOKENS)
    if cache is not None:
        call.on("cache", checks.instance(op, "cache", cache, KVCache)._home)
    if (k is None) != (v is None) or (k is None and cache is None):
        raise ValueError(f"{op}: pass both k and v, a cache, or all three")
    if k is None:
        return q, None, None
    if packed:
        k = call.floats("k", k)
        v = call.floats("v", v, k.shape)[None]
        k = _packed_row(op, "k", k, "n_kv_heads")
        if (k.shape[1], k.shape[3]) != (q.shape[1], q.shape[3]):
            raise ValueError(
                f"{op}: packed q and k must agree in tokens and head_dim; got {q.shape[1:]} and {k.shape[1:]}"
            )
    k, v = key_value_pair(call, k, v)
    checks.integer(op, "the number of keys", k.shape[1], 0, MAX_TOKENS)
    if (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]):
        raise ValueError(f"{op}: q and k must agree in batch and head_dim; got {q.shape} and {k.shape}")
    return q, k, v


def _packed_row(op: str, name: str, array: Array, heads_name: str) -> Array:
    if array.ndim != 3:
        raise ValueError(
            f"{op}: with cu_seqlens, {name} must have shape (tokens, {heads_name}, head_dim); "
            f"got {array.shape}"
        )
    return array[None]


def _warn_of_one_length(op: str, queries_lack_it: bool) -> None:
    if queries_lack_it:
        effect = (
            "kv_lengths without q_lengths takes every query to be real, and aligns the last with the last key"
        )
    else:
        effect = "q_lengths without kv_lengths attends to every key, padding included"
    warnings.warn(f"{op}: {effect}; for right-padded self-attention, pass both", stacklevel=3)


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


def merge_attention(o1: Array, lse1: Array, o2: Array, lse2: Array) -> tuple[Array, Array]:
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
