"""Paddle's two attention-only operators, on tokens packed end to end with q, k and v side by side."""

from typing import NamedTuple

import numpy as np

from octavo.attention.args import MAX_HEAD_DIM, NO_ROPE, START, Extent, Rope, Scoring, Store, sequence_table
from octavo.attention.fused import attention_steps
from octavo.attention.pages import CallerPages
from octavo.attention.scoring import checked_mask
from octavo.core import checks
from octavo.core.device import Step, Workspace
from octavo.core.dispatch import Call, host_integers
from octavo.core.indices import IntegersLike
from octavo.core.records import Array, ArrayLike
from octavo.paddle.arguments import additive_mask, check_room, column, pair_distance, refuse, token_rope
from octavo.paddle.caches import checked_cache, storage_over
from octavo.paddle.layers import query_heads

COMPUTE_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


class _Tokens(NamedTuple):
    """Each is (1, tokens, heads, head_dim)."""

    q: Array
    k: Array
    v: Array
    out: Array

    @classmethod
    def split(
        cls, call: Call, name: str, qkv: Array, bias_name: str, bias: ArrayLike, pool: Array
    ) -> "_Tokens":
        op = call.op
        n_kv_heads = checks.integer(op, "the cache's heads", pool.shape[1], 1)
        head_dim = checks.integer(op, "head_dim", pool.shape[3], 1, MAX_HEAD_DIM)
        if qkv.ndim != 2:
            raise ValueError(f"{op}: {name} must have shape (tokens, channels); got {qkv.shape}")
        tokens, channels = qkv.shape
        n_heads = query_heads(op, name, channels, n_kv_heads, head_dim)
        total = n_heads + 2 * n_kv_heads
        if bias is not None:
            bias = call.floats(bias_name, bias)
            shapes = [(channels,), (total, head_dim)] + [(3, n_heads, head_dim)] * (n_heads == n_kv_heads)
            if bias.shape not in shapes:
                raise ValueError(
                    f"{op}: {bias_name} must have shape {shapes[0]} or {shapes[-1]}; got {bias.shape}"
                )
            with np.errstate(over="ignore", invalid="ignore"):
                qkv = (qkv.astype(np.float32) + bias.reshape(channels).astype(np.float32)).astype(qkv.dtype)
        heads, first_v = qkv.reshape(1, tokens, total, head_dim), n_heads + n_kv_heads
        out = call.device.zeros((1, tokens, n_heads, head_dim), qkv.dtype)
        return cls(heads[:, :, :n_heads], heads[:, :, n_heads:first_v], heads[:, :, first_v:], out)

    def steps(
        self,
        call: Call,
        store: Store,
        rope: Rope,
        starts: np.ndarray,
        past: np.ndarray,
        counts: np.ndarray,
        mask_name: str,
        mask: ArrayLike,
        causal: bool,
    ) -> list[Step]:
        """Append and attend for the rows that have `counts`. `rope` has a position for each packed token."""
        if not counts.any():
            return []
        table = sequence_table(np.arange(len(counts)), counts, (past + counts) * (counts > 0), counts, starts)
        table[:, START] = starts
        extent, (n_heads, head_dim) = Extent.of(table), self.q.shape[2:]
        shape = (extent.batch, n_heads, extent.queries, extent.keys)
        mask = None if mask is None else additive_mask(call, mask_name, mask, shape)
        scoring = Scoring(head_dim**-0.5, mask=checked_mask(call, mask, shape), causal=causal)
        if scoring.mask.data is not None:
            _check_apart(call, mask_name, scoring.mask.data, store.k.data, store.v.data)
        sequences = call.device.upload(table)
        return attention_steps(Workspace(call.device), *self, None, store, sequences, extent, rope, scoring)

    def result(self, call: Call) -> ArrayLike:
        _, tokens, n_heads, head_dim = self.out.shape
        return call.result(self.out.reshape(tokens, n_heads * head_dim))


def _check_apart(call: Call, name: str, array: Array, *pools: Array) -> None:
    if any(call.device.overlap(array, pool) for pool in pools):
        raise ValueError(f"{call.op}: {name} overlaps the cache")


def _check_float_output(op: str, x: Array, compute_dtype: str, out_scale: float) -> None:
    checks.one_of(op, "compute_dtype", compute_dtype, ("default", COMPUTE_DTYPES.get(x.dtype.name, "fp32")))
    if checks.real(op, "out_scale", out_scale) > 0:
        raise ValueError(
            f"{op}: int8 output is not supported, so out_scale must not be positive; got {out_scale}"
        )


def masked_multihead_attention(
    x: ArrayLike,
    cache_kv: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    src_mask: ArrayLike | None = None,
    cum_offsets: IntegersLike | None = None,
    sequence_lengths: IntegersLike | None = None,
    rotary_tensor: ArrayLike | None = None,
    beam_cache_offset: ArrayLike | None = None,
    qkv_out_scale: ArrayLike | None = None,
    out_shift: ArrayLike | None = None,
    out_smooth: ArrayLike | None = None,
    seq_len: int = 1,
    rotary_emb_dims: int = 0,
    use_neox_rotary_style: bool = False,
    compute_dtype: str = "default",
    out_scale: float = -1,
    quant_round_type: int = 1,
    quant_max_bound: float = 127.0,
    quant_min_bound: float = -127.0,
) -> tuple[ArrayLike, ArrayLike]:
    """One decode step for x of shape (batch, (heads + 2 * kv heads) * head_dim). Returns `(out, cache_kv)`.

    `cache_kv` is (2, batch, kv heads, capacity, head_dim), with keys in plain order. A row's token goes into
    slot `sequence_lengths[row]`, or else the last slot that `src_mask` covers. A negative length skips a row.
    """
    op = "masked_multihead_attention"
    refuse(op, cum_offsets=cum_offsets, beam_cache_offset=beam_cache_offset)
    refuse(op, qkv_out_scale=qkv_out_scale, out_shift=out_shift, out_smooth=out_smooth)
    with Call(op) as call:
        x, cache = call.floats("x", x), checked_cache(call, "cache_kv", cache_kv)
        _check_float_output(op, x, compute_dtype, out_scale)
        call.writable("cache_kv", cache)
        _check_apart(call, "x", x, cache)
        tokens = _Tokens.split(call, "x", x, "bias", bias, cache[0])
        _, batch, _, capacity, head_dim = cache.shape
        if len(x) != batch:
            raise ValueError(f"{op}: x must have the cache's {batch} rows; got {len(x)}")
        if sequence_lengths is not None:
            slots = column(op, "sequence_lengths", sequence_lengths, batch, -(2**31))
        elif src_mask is not None:
            slots = np.full(batch, max((1, *call.array("src_mask", src_mask).shape[-1:])) - 1)
        else:
            raise ValueError(f"{op}: sequence_lengths or src_mask must give the slot to write; both are None")
        past, counts = np.maximum(slots, 0), (slots >= 0).astype(np.int64)
        check_room(op, past, counts, capacity)
        rope = token_rope(
            call, "rotary_tensor", rotary_tensor, rotary_emb_dims, use_neox_rotary_style, (batch, 1, head_dim)
        )
        store = storage_over(cache[0], cache[1]).store()
        call.device.run(
            tokens.steps(call, store, rope, np.arange(batch), past, counts, "src_mask", src_mask, True)
        )
        return tokens.result(call), cache_kv


def block_multihead_attention(
    qkv: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    seq_lens_encoder: IntegersLike,
    seq_lens_decoder: IntegersLike,
    seq_lens_this_time: IntegersLike,
    padding_offsets: IntegersLike,
    cum_offsets: IntegersLike,
    cu_seqlens_q: IntegersLike,
    cu_seqlens_k: IntegersLike,
    block_tables: IntegersLike,
    pre_key_cache: ArrayLike | None = None,
    pre_value_cache: ArrayLike | None = None,
    cache_k_quant_scales: ArrayLike | None = None,
    cache_v_quant_scales: ArrayLike | None = None,
    cache_k_dequant_scales: ArrayLike | None = None,
    cache_v_dequant_scales: ArrayLike | None = None,
    qkv_out_scale: ArrayLike | None = None,
    qkv_bias: ArrayLike | None = None,
    out_shift: ArrayLike | None = None,
    out_smooth: ArrayLike | None = None,
    max_enc_len_this_time: IntegersLike | None = None,
    max_dec_len_this_time: IntegersLike | None = None,
    rope_emb: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    tgt_mask: ArrayLike | None = None,
    max_seq_len: int = -1,
    block_size: int = 64,
    use_neox_style: bool = False,
    use_dynamic_cachekv_quant: bool = False,
    quant_round_type: int = 1,
    quant_max_bound: float = 127.0,
    quant_min_bound: float = -127.0,
    out_scale: float = -1,
    compute_dtype: str = "default",
    rope_theta: float = 10000.0,
) -> tuple[ArrayLike, ArrayLike, ArrayLike, ArrayLike]:
    """Paged attention for prompt and decode rows together. Returns `(out, qkv, key_cache, value_cache)`.

    qkv is (tokens, (heads + 2 * kv heads) * head_dim), with rows delimited by `cu_seqlens_q`, and is left as
    it is. The caches are (blocks, kv heads, block_size, head_dim), and are written in place. A prompt starts
    at slot 0, and is causal unless there is a `mask`; a decode row follows its `seq_lens_decoder` tokens.
    """
    op = "block_multihead_attention"
    refuse(op, pre_key_cache=pre_key_cache, pre_value_cache=pre_value_cache)
    refuse(op, cache_k_quant_scales=cache_k_quant_scales, cache_k_dequant_scales=cache_k_dequant_scales)
    refuse(op, cache_v_quant_scales=cache_v_quant_scales, cache_v_dequant_scales=cache_v_dequant_scales)
    refuse(op, qkv_out_scale=qkv_out_scale, out_shift=out_shift, out_smooth=out_smooth)
    if checks.flag(op, "use_dynamic_cachekv_quant", use_dynamic_cachekv_quant):
        raise ValueError(f"{op}: use_dynamic_cachekv_quant is not supported and must be False; got True")
    with Call(op) as call:
        x = call.floats("qkv", qkv)
        _check_float_output(op, x, compute_dtype, out_scale)
        keys, values = _pools(call, key_cache, value_cache, checks.integer(op, "block_size", block_size, 1))
        _check_apart(call, "qkv", x, keys, values)
        tokens = _Tokens.split(call, "qkv", x, "qkv_bias", qkv_bias, keys)

        table = host_integers(op, "block_tables", block_tables, -(2**31))
        pages = CallerPages(op, table, block_size, len(keys))
        batch = len(table)
        prompts = column(op, "seq_lens_encoder", seq_lens_encoder, batch)
        cached = column(op, "seq_lens_decoder", seq_lens_decoder, batch)
        given = column(op, "seq_lens_this_time", seq_lens_this_time, batch)
        starts = _row_starts(op, column(op, "cu_seqlens_q", cu_seqlens_q, batch + 1), given, len(x))
        for row in np.flatnonzero((prompts > 0) & ((cached > 0) | (prompts != given)))[:1]:
            raise ValueError(
                f"{op}: a prompt row needs seq_lens_decoder 0 and seq_lens_this_time equal to "
                f"seq_lens_encoder; row {row} has {cached[row]}, {given[row]} and {prompts[row]}"
            )
        decoded, past = given * (cached > 0), cached * (given > 0)
        counts = prompts + decoded
        check_room(op, past, counts, table.shape[1] * block_size)
        pages.prepare(op, np.arange(batch), past, counts)

        neox = checks.flag(op, "use_neox_style", use_neox_style)
        rope = (
            NO_ROPE if rope_emb is None else _slot_rope(call, rope_emb, neox, tokens.q, starts, past, counts)
        )
        store = storage_over(keys, values).store(call.device.upload(pages.table))
        steps = tokens.steps(call, store, rope, starts, past, prompts, "mask", mask, causal=mask is None)
        steps += tokens.steps(call, store, rope, starts, past, decoded, "tgt_mask", tgt_mask, causal=True)
        call.device.run(steps)
        return tokens.result(call), qkv, key_cache, value_cache


def _pools(call: Call, key_cache: ArrayLike, value_cache: ArrayLike, block_size: int) -> tuple[Array, Array]:
    op, keys = call.op, call.floats("key_cache", key_cache)
    if keys.ndim != 4 or keys.shape[2] != block_size:
        raise ValueError(
            f"{op}: key_cache must have shape (blocks, heads, block_size={block_size}, head_dim); "
            f"got {keys.shape}"
        )
    values = call.floats("value_cache", value_cache, keys.shape)
    if values.dtype != keys.dtype:
        raise TypeError(f"{op}: the caches must have one dtype; got {keys.dtype} and {values.dtype}")
    call.writable("key_cache", keys)
    call.writable("value_cache", values)
    if call.device.overlap(keys, values):
        raise ValueError(f"{op}: key_cache overlaps value_cache")
    return keys, values


def _row_starts(op: str, bounds: np.ndarray, counts: np.ndarray, tokens: int) -> np.ndarray:
    if bounds[0] or bounds[-1] != tokens or (np.diff(bounds) != counts).any():
        raise ValueError(
            f"{op}: cu_seqlens_q must run from 0 to qkv's {tokens} tokens in steps of seq_lens_this_time, "
            f"{counts.tolist()}; got {bounds.tolist()}"
        )
    return bounds[:-1]


def _slot_rope(
    call: Call,
    rope_emb: ArrayLike,
    neox: bool,
    q: Array,
    starts: np.ndarray,
    past: np.ndarray,
    counts: np.ndarray,
) -> Rope:
    """From cosines and sines for every slot of a row, those of each packed token."""
    op, given, (_, tokens, _, head_dim) = call.op, call.floats("rope_emb", rope_emb), q.shape
    half, pairs, slots = (
        pair_distance(op, head_dim, 1, neox),
        head_dim // 2,
        int((past + counts).max(initial=0)),
    )
    if not (
        given.ndim == 5
        and given.shape[:2] in ((2, 1), (2, len(counts)))
        and given.shape[2] >= slots
        and given.shape[3:] in ((1, pairs), (1, head_dim if neox else pairs))
    ):
        raise ValueError(
            f"{op}: rope_emb must have shape (2, {len(counts)} or 1, {slots} or more, 1, {pairs}); "
            f"got {given.shape}"
        )
    table = call.device.zeros((tokens, 2, head_dim), np.float32)
    firsts, seconds = (
        (table[:, :, :pairs], table[:, :, pairs:]) if neox else (table[:, :, ::2], table[:, :, 1::2])
    )
    for row, (start, slot, count) in enumerate(
        zip(starts.tolist(), past.tolist(), counts.tolist(), strict=True)
    ):
        angles = given[:, row % given.shape[1], slot : slot + count, 0].transpose(1, 0, 2)
        firsts[start : start + count] = angles[:, :, :pairs]
        seconds[start : start + count] = angles[:, :, -pairs:]
    return Rope(table, head_dim, half)
