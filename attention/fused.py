"""`fused_attention`, which rotates, appends and attends in one call, and `merge_attention`."""

from math import prod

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
from octavo.attention.cache import KVCache, rows_of
from octavo.attention.kernels import kernels_for
from octavo.attention.operands import Inputs, Outputs, checked_store
from octavo.attention.replay import Advance, Notes, by_value, cache_state, replay
from octavo.attention.rotary import Rotary, rope_table
from octavo.attention.rows import CacheRows
from octavo.attention.scoring import checked_mask, plain_scoring, with_head_terms, within_held_window
from octavo.attention.sequences import Bounds, DeviceSequences, HostSequences, Lengths, checked_sequences
from octavo.core import checks
from octavo.core.device import Step, Workspace
from octavo.core.dispatch import Call
from octavo.core.dtypes import CODES, PRECISIONS
from octavo.core.indices import IntegersLike
from octavo.core.records import Array, ArrayLike, heads
from octavo.core.repeat import Repeat


def fused_attention(
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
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
    mask: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    out: ArrayLike | None = None,
    cu_seqlens: IntegersLike | None = None,
    cache_lengths: IntegersLike | None = None,
    max_q_length: int | None = None,
    max_kv_length: int | None = None,
    precision: str = "exact",
) -> ArrayLike:
    """softmax(scale * q k^T) v, in the shape, type and dtype of q, but as wide as v.

    q is (batch, tokens, n_heads, head_dim); k and v are (batch, tokens, n_kv_heads, head_dim), and v may be
    narrower. All are float32, float16, bfloat16 or float64. With a `cache`, k and v are the new tokens, if
    any, and are appended to its `rows`. `q_lengths` counts each right-padded row's new tokens, and
    `kv_lengths` each row's keys when there is no cache. With `cu_seqlens` the arrays have no batch axis, and
    sequence i is their tokens from cu_seqlens[i] up to cu_seqlens[i + 1].

    `causal` defaults to whether there is a cache, and takes the queries to be the newest positions; `window`
    counts the query's own key, and defaults to the cache's. A logit is scaled, soft-capped, given its ALiBi
    term and masked, in that order; `mask` broadcasts to (batch, n_heads, tokens, keys), and `sinks` adds a
    logit without a value to each head. `return_lse` adds the float32 natural log-sum-exp, of shape
    q.shape[:-1]. A query with no key gives 0 and -inf.

    `cache_lengths` has the tokens that each sequence holds before the call; the cache's own lengths are then
    neither read nor advanced. `max_q_length` and `max_kv_length` bound a sequence's queries, and its keys
    with the new ones. With `cache_lengths`, or with a bound and no cache, lengths that are all on the GPU
    stay there, so that the call can be captured in a CUDA graph. A bad one then gives NaN for its sequence.

    `precision="fast"` lets the CPU round the queries and the softmax terms to 16 bits, and multiply an int8
    cache as integers. It changes nothing for other keys, or on a GPU.
    """
    op = "fused_attention"
    repeat = Repeat(
        *(
            op,
            q,
            k,
            v,
            cache,
            causal,
            scale,
            rope,
            window,
            softcap,
            mask,
            alibi_slopes,
            sinks,
            return_lse,
            out,
        ),
        *(by_value(rows), by_value(q_lengths), by_value(kv_lengths), by_value(cu_seqlens)),
        *(max_q_length, max_kv_length, precision, *cache_state(cache, cache_lengths)),
    )
    results = replay(op, repeat, q, cache, cache_lengths)
    if results is None:
        with Call(op) as call:
            checks.one_of(op, "precision", precision, PRECISIONS)
            inputs = Inputs.checked(call, q, k, v, cache, packed=cu_seqlens is not None)
            cached = None if cache is None else rows_of(cache)
            lengths = Lengths(cu_seqlens, q_lengths, kv_lengths, cache_lengths, rows)
            bounds = Bounds.checked(op, max_q_length, max_kv_length)
            sequences = checked_sequences(call, inputs, lengths, bounds, cached, rotates=rope is not None)

            n_heads, head_dim = inputs.q.shape[2:]
            causal = cache is not None if causal is None else causal
            scoring = plain_scoring(op, head_dim, scale, softcap, causal, window)
            for pool in () if cached is None else cached.sliding_pools:
                assert isinstance(sequences, HostSequences)
                scoring = within_held_window(op, scoring, pool.window)
                sequences.check_reach(op, pool, scoring.window)
            scoring = with_head_terms(call, scoring, sequences.extent.batch, n_heads, alibi_slopes, sinks)
            if inputs.packed and mask is not None:
                raise ValueError(f"{op}: a packed batch takes no mask; pad it, or use causal and window")
            keys = inputs.given if cache is None else sequences.extent.keys
            mask_shape = (inputs.batch, n_heads, inputs.tokens, keys)
            scoring = scoring._replace(mask=checked_mask(call, mask, mask_shape, wider=cache is not None))

            rotation = rope_table(op, rope, call.device, head_dim, sequences.positions, sequences.bounded)
            outputs = Outputs.checked(call, inputs, scoring, out, return_lse)
            _attend(call, repeat, inputs, outputs, sequences, cached, rotation, scoring, precision)
            results = [call.result(array) for array in outputs.new]
    if out is not None:
        results.insert(0, out)
    return tuple(results) if return_lse else results[0]


def _attend(
    call: Call,
    repeat: Repeat,
    inputs: Inputs,
    outputs: Outputs,
    sequences: HostSequences | DeviceSequences,
    cache: CacheRows | None,
    rope: Rope,
    scoring: Scoring,
    precision: str,
) -> None:
    """Plan and run a call, and keep the plan if the next call may be like it."""
    workspace = call.workspace
    placement = cache and cache.placement
    appends = sequences.extent.new > 0
    store = checked_store(call, inputs, outputs, cache, appends)
    steps, table, store = sequences.begin(call, outputs, store, rope)
    values = None if cache is None else inputs.v  # without a cache they are read where they are
    arrays = (inputs.q, inputs.k, values, *outputs.by_row())
    steps += attention_steps(workspace, *arrays, store, table, sequences.planned, rope, scoring, precision)
    call.device.run(steps)
    sequences.commit()

    advance = None
    if cache is not None and isinstance(sequences, HostSequences):
        advance = Advance(sequences, table, rope, scoring.mask)
    if sequences.repeatable and placement is (cache and cache.placement):
        written = [outputs.out] if outputs.is_callers else []
        if cache is not None and cache.loans and appends:
            written += cache.layers[0].arrays
        constants = [array for array in (table, rope.table) if array is not None]
        repeat.remember(call, steps, outputs.new, written, constants, Notes(appends, advance))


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
    precision: str = "exact",
) -> list[Step]:
    """The steps of one call, on 4-D arrays that have been checked. A batch axis of 1 serves all sequences."""
    kernels = kernels_for(workspace.device)
    appending = []
    if extent.new:
        appended = AppendArgs(heads(k), heads(v), store, sequences, rope, extent.new)
        appending = kernels.append(appended, extent.batch)
    if not (extent.queries and q.size):
        return appending
    totals = heads(None if lse is None else lse[..., None])
    group = q.shape[2] // store.n_kv_heads
    args = AttendArgs(heads(q), heads(out), totals, store, sequences, rope, scoring, group)
    return kernels.append_before(appending, kernels.attend(workspace, args, extent, precision))


def merge_attention(
    o1: ArrayLike, lse1: ArrayLike, o2: ArrayLike, lse2: ArrayLike
) -> tuple[ArrayLike, ArrayLike]:
    """The result and LSE over the keys of two calls, from theirs.

    Each o is (..., head_dim), in one float dtype, and each lse (...). The LSE comes back as float32.
    """
    op = "merge_attention"
    with Call(op) as call:
        o1 = call.floats("o1", o1)
        device = call.device
        if o1.ndim == 0:
            raise ValueError(f"{op}: o1 must have shape (..., head_dim); got ()")
        head_dim = checks.integer(op, "head_dim", o1.shape[-1], 1, MAX_HEAD_DIM)
        shape = o1.shape[:-1]
        o2 = call.floats("o2", o2, o1.shape)
        if o2.dtype != o1.dtype:
            raise TypeError(f"{op}: o1 and o2 must have one dtype; got {o1.dtype} and {o2.dtype}")
        lse1, lse2 = (
            call.floats(name, value, shape).astype(np.float32, order="C", copy=False)
            for name, value in (("lse1", lse1), ("lse2", lse2))
        )
        o1, o2 = (o.astype(o.dtype, order="C", copy=False) for o in (o1, o2))
        out = device.empty(o1.shape, o1.dtype)
        lse = device.empty(shape, np.float32)
        args = MergeArgs(o1, o2, out, lse1, lse2, lse, CODES[out.dtype], prod(shape), head_dim)
        device.run(kernels_for(device).merge(args))
        return call.result(out), call.result(lse)
