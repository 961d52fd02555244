"""`fused_multi_transformer`: Paddle's arguments turned into one pass of the stack's steps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from octavo.attention.args import START, Extent, Scoring, sequence_table
from octavo.attention.scoring import checked_mask
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.device import Device, Workspace
from octavo.core.dispatch import Call, host_integers
from octavo.core.indices import IntegersLike
from octavo.core.records import Array, ArrayLike
from octavo.paddle.arguments import additive_mask, check_room, column, precision_for, refuse, token_rope
from octavo.paddle.caches import checked_cache, storage_over
from octavo.paddle.layers import HeadCounts, by_layer, checked_layer, count_heads, per_layer
from octavo.paddle.ring import ring_group
from octavo.quant.weight import QuantizedWeight
from octavo.transformer.args import LAYER, RMS
from octavo.transformer.blocks import Blocks, Share
from octavo.transformer.cache import scratch_storage
from octavo.transformer.norms import Norm
from octavo.transformer.passes import Context, Pass

ACTIVATIONS = {"gelu": "gelu", "geglu": "geglu", "swiglu": "swiglu", "relu": "relu", "none": None}
NORM_KINDS = {"layernorm": LAYER, "rmsnorm": RMS}
MODES = ("upscale_in_train", "downscale_in_infer")


class _Checked(NamedTuple):
    """A call that has been checked and has written nothing yet."""

    x: Array
    counts: list[int]  # of each row's tokens
    blocks: Blocks
    context: Context
    table: np.ndarray  # of the sequences
    prefixes: list[tuple[Array, Array]]  # (cache, what goes into its first slots)

    def summary(self) -> dict[str, Any]:
        """What ranks must agree on for their sums to match up."""
        return {
            "the shape of x": self.x.shape,
            "seq_lens": self.counts,
            "the layers": len(self.blocks.layers),
        }

    def run(self, home: Device, share: Share | None) -> Array:
        out = home.zeros(self.x.shape, self.x.dtype)
        with np.errstate(over="ignore"):
            for cache, prefix in self.prefixes:
                cache[:, :, :, : prefix.shape[3]] = prefix
        if tokens := sum(self.counts):
            plan = Pass(Workspace(home), replace(self.blocks, share=share), self.context, tokens)
            plan.control.put("sequences", self.table.ravel())
            plan.run_padded(self.x, self.counts, out)
        return out


def fused_multi_transformer(
    x: ArrayLike,
    ln_scales: Sequence[ArrayLike],
    ln_biases: Sequence[ArrayLike] | None,
    qkv_weights: Sequence[ArrayLike | QuantizedWeight],
    qkv_biases: Sequence[ArrayLike] | None,
    linear_weights: Sequence[ArrayLike | QuantizedWeight],
    linear_biases: Sequence[ArrayLike] | None,
    ffn_ln_scales: Sequence[ArrayLike],
    ffn_ln_biases: Sequence[ArrayLike] | None,
    ffn1_weights: Sequence[ArrayLike | QuantizedWeight],
    ffn1_biases: Sequence[ArrayLike] | None,
    ffn2_weights: Sequence[ArrayLike | QuantizedWeight],
    ffn2_biases: Sequence[ArrayLike] | None,
    pre_layer_norm: bool = True,
    epsilon: float = 1e-5,
    residual_alpha: float = 1.0,
    cache_kvs: Sequence[ArrayLike] | None = None,
    beam_offset: ArrayLike | None = None,
    pre_caches: Sequence[ArrayLike] | None = None,
    seq_lens: IntegersLike | None = None,
    rotary_embs: ArrayLike | None = None,
    time_step: IntegersLike | None = None,
    attn_mask: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    rotary_emb_dims: int = 0,
    activation: str = "gelu",
    training: bool = False,
    mode: str = "upscale_in_train",
    trans_qkvw: bool = True,
    ring_id: int | Sequence[int] = -1,
    norm_type: str = "layernorm",
    use_neox_rotary_style: bool = False,
    gqa_group_size: int = -1,
    name: str | None = None,
    *,
    causal: bool | None = None,
    head_dim: int | None = None,
) -> ArrayLike:
    """Run x, (batch, tokens, width), through every layer. Returns `out`, or `(out, cache_kvs)` with a cache.

    Each cache is (2, batch, kv heads, capacity, head_dim), with keys in plain order, and is written in place:
    from slot 0, or with `time_step`, one token at that slot (at `seq_lens[row]`, if given). Several tokens
    without an `attn_mask` need `causal`. A weight may be an (outputs, inputs) QuantizedWeight; `head_dim`
    gives the head size when no other argument shows it.
    """
    op = "fused_multi_transformer"
    lists = (
        *(ln_scales, ln_biases, qkv_weights, qkv_biases, linear_weights, linear_biases),
        *(ffn_ln_scales, ffn_ln_biases, ffn1_weights, ffn1_biases, ffn2_weights, ffn2_biases),
    )

    def build(call: Call, inputs: Array, given: list[dict[str, ArrayLike]], caches: list[Array]) -> Blocks:
        groups = max(checks.integer(op, "gqa_group_size", gqa_group_size, -(2**31)), 0)
        transposed = checks.flag(op, "trans_qkvw", trans_qkvw)
        act = ACTIVATIONS[checks.one_of(op, "activation", activation, ACTIVATIONS)]
        size = caches[0].shape[4] if caches and head_dim is None else head_dim
        heads = count_heads(call, given[0], groups or None, transposed, size)
        if head_dim not in (None, heads.head_dim):
            raise ValueError(f"{op}: head_dim must be the weights' {heads.head_dim}; got {head_dim}")
        layers = [
            checked_layer(call, index, layer, inputs.shape[2], heads, groups > 0, transposed, act)
            for index, layer in enumerate(given)
        ]
        kind = NORM_KINDS[checks.one_of(op, "norm_type", norm_type, NORM_KINDS)]
        return Blocks(
            layers,
            [Scoring(heads.head_dim**-0.5)] * len(layers),
            *heads,
            norm=Norm(kind, checks.real(op, "epsilon", epsilon, 0)),
            pre_norm=checks.flag(op, "pre_layer_norm", pre_layer_norm),
            residual_scale=checks.real(op, "residual_alpha", residual_alpha),
            activation=act,
            ropes=[None] * len(layers),
            precision=precision_for(inputs.dtype),
        )

    def plan(call: Call) -> _Checked:
        refuse(op, beam_offset=beam_offset)
        checks.real(op, "dropout_rate", dropout_rate, 0, 1)
        checks.flag(op, "training", training)
        checks.one_of(op, "mode", mode, MODES)
        inputs, given = call.floats("x", x), by_layer(op, lists)
        if inputs.ndim != 3 or not inputs.shape[2]:
            raise ValueError(f"{op}: x must have shape (batch, tokens, width); got {inputs.shape}")
        batch, tokens, _ = inputs.shape
        caches = _caches(call, "cache_kvs", cache_kvs, len(given))
        prefixes = _caches(call, "pre_caches", pre_caches, len(given))
        if not caches and (prefixes or time_step is not None):
            raise ValueError(f"{op}: {'pre_caches' if prefixes else 'time_step'} needs cache_kvs; got None")
        blocks = build(call, inputs, given, caches)
        heads = HeadCounts(blocks.n_heads, blocks.n_kv_heads, blocks.head_dim)
        _check_fit(op, "cache_kvs", caches, batch, heads)
        _check_fit(op, "pre_caches", prefixes, batch, heads)

        if time_step is None:
            past = np.full(batch, prefixes[0].shape[3] if prefixes else 0)
            counts = (
                np.full(batch, tokens)
                if seq_lens is None
                else column(op, "seq_lens", seq_lens, batch, 0, tokens)
            )
        else:
            past, prefixes = _decode_slots(op, time_step, seq_lens, batch, tokens), []
            counts = np.minimum(past, 1)
        if caches:
            check_room(op, past, counts, caches[0].shape[3])
        table = sequence_table(np.arange(batch), counts, past + counts, counts, np.arange(batch) * tokens)
        table[:, START] = counts.cumsum() - counts
        extent = Extent.of(table)

        if causal is None and attn_mask is None and tokens > 1:
            raise ValueError(
                f"{op}: {tokens} tokens without an attn_mask need causal=True or causal=False, because "
                "Paddle's versions disagree"
            )
        mask, shape = attn_mask, (batch, heads.n_heads, extent.queries, extent.keys)
        if mask is not None:
            mask = additive_mask(call, "attn_mask", mask, shape)
            mask = mask if time_step is None else _showing_own_slots(call.device, mask, past)
        rope = token_rope(
            call,
            "rotary_embs",
            rotary_embs,
            rotary_emb_dims,
            use_neox_rotary_style,
            (batch, tokens, heads.head_dim),
        )
        context = Context(
            _in_place(call, caches) or scratch_storage(call.device, blocks, inputs),
            extent,
            [rope] * len(blocks.layers),
            causal is not None and checks.flag(op, "causal", causal),
            checked_mask(call, mask, shape),
        )
        return _Checked(
            inputs, counts.tolist(), blocks, context, table, list(zip(caches, prefixes, strict=False))
        )

    ring = ring_group(op, ring_id)
    with Call(op) as call:
        if ring is None or ring.size == 1:
            planned, share = plan(call), None
        else:
            planned = ring.agree(op, partial(plan, call), _Checked.summary)
            ring.connect(call.device)
            share = Share(partial(ring.sum_in_place, call.device), leader=ring.index == 0)
        out = call.result(planned.run(call.device, share))
        return out if cache_kvs is None else (out, cache_kvs)


def _caches(call: Call, name: str, value: ArrayLike, layers: int) -> list[Array]:
    entries = [] if value is None else per_layer(call.op, name, value, layers)
    return [checked_cache(call, f"{name}[{index}]", entry) for index, entry in enumerate(entries)]


def _check_fit(op: str, name: str, caches: list[Array], batch: int, heads: HeadCounts) -> None:
    for index, cache in enumerate(caches):
        shape = (2, batch, heads.n_kv_heads, caches[0].shape[3], heads.head_dim)
        if cache.shape != shape:
            raise ValueError(f"{op}: {name}[{index}] must have shape {shape}; got {cache.shape}")
        if cache.dtype != caches[0].dtype:
            raise TypeError(f"{op}: {name} must have one dtype; got {caches[0].dtype} and {cache.dtype}")


def _in_place(call: Call, caches: list[Array]) -> list[Storage]:
    for index, cache in enumerate(caches):
        call.writable(f"cache_kvs[{index}]", cache)
    for i, j in pairwise(sorted(range(len(caches)), key=lambda index: call.device.address(caches[index]))):
        if call.device.overlap(caches[i], caches[j]):
            raise ValueError(f"{call.op}: cache_kvs[{i}] overlaps cache_kvs[{j}]")
    return [storage_over(cache[0], cache[1]) for cache in caches]


def _decode_slots(
    op: str, time_step: IntegersLike, seq_lens: IntegersLike, batch: int, tokens: int
) -> np.ndarray:
    """The slot that each row writes. A row at 0 is skipped."""
    step = host_integers(op, "time_step", time_step, 1)
    if step.size != 1:
        raise ValueError(f"{op}: time_step must be one integer; got shape {step.shape}")
    if tokens != 1:
        raise ValueError(f"{op}: with time_step, x must have one token in each row; got {tokens}")
    return np.full(batch, step.item()) if seq_lens is None else column(op, "seq_lens", seq_lens, batch)


def _showing_own_slots(home: Device, mask: Array, slots: np.ndarray) -> Array:
    """A decoded token sees itself, whatever the mask says."""
    shown = home.empty((len(slots), *mask.shape[1:]), mask.dtype)
    shown[...] = mask
    for row, slot in enumerate(slots.tolist()):
        shown[row, :, :, slot : slot + 1] = 0
    return shown
