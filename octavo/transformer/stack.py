"""`TransformerStack`: any number of transformer layers in one compiled call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.attention.args import FIELDS, MAX_HEAD_DIM, Extent
from octavo.attention.rotary import Rotary, rope_table
from octavo.attention.rows import per_row
from octavo.attention.scoring import checked_mask, plain_scoring
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.dispatch import Call
from octavo.core.dtypes import FLOAT32, FLOAT64
from octavo.core.records import NO_HEADS, Array, Heads
from octavo.quant.args import ACTIVATIONS
from octavo.quant.linear import PRECISIONS
from octavo.transformer.args import LAYER, RMS
from octavo.transformer.blocks import Blocks, Schedule
from octavo.transformer.cache import StackCache
from octavo.transformer.layer import check_shapes, packed_layer
from octavo.transformer.norms import Norm

NORM_KINDS = {"rms": RMS, "layer": LAYER}


class _Pass(NamedTuple):
    schedule: Schedule
    hidden: Array
    sequences: Array


class TransformerStack:
    """Layers of attention and feed-forward, without an embedding, a final norm or a head.

    Each layer is a mapping. "qkv" (all query heads, then keys, then values), "out", "up" (for a gated
    activation, the gate first) and "down" are (outputs, inputs), as QuantizedWeights or float arrays.
    "attn_norm" and "ffn_norm" are norm weights; any of these six may have a "<name>_bias". "q_norm" and
    "k_norm" normalise each head before the rotation. With a = residual_scale, a sublayer f computes
    a x + f(norm(x)), or norm(a x + f(x)) if not `pre_norm`. `window` is one for all layers, or one for each.
    """

    def __init__(
        self,
        layers: Sequence[Mapping[str, Any]],
        *,
        n_heads: int,
        n_kv_heads: int | None = None,
        norm: str = "rms",
        eps: float = 1e-5,
        pre_norm: bool = True,
        residual_scale: float = 1.0,
        activation: str | None = "swiglu",
        rope: Rotary | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        window: int | Sequence[int | None] | None = None,
        precision: str = "fast",
    ) -> None:
        op = "TransformerStack"
        n_heads = checks.integer(op, "n_heads", n_heads, 1)
        n_kv_heads = n_heads if n_kv_heads is None else checks.integer(op, "n_kv_heads", n_kv_heads, 1)
        if n_heads % n_kv_heads:
            raise ValueError(
                f"{op}: n_heads must be a multiple of n_kv_heads; got {n_heads} and {n_kv_heads}"
            )
        checks.one_of(op, "activation", activation, ACTIVATIONS)
        with Call(op) as call:
            packed = [packed_layer(call, index, layer) for index, layer in enumerate(layers)]
            if not packed:
                raise ValueError(f"{op}: layers is empty")
            self._home = call.device
            self._home.synchronize()
        outputs, width = packed[0]["qkv"].shape
        self._width = checks.integer(op, "the model's width", width, 1)
        head_dim = checks.integer(op, "head_dim", outputs // (n_heads + 2 * n_kv_heads), 1, MAX_HEAD_DIM)
        for index, layer in enumerate(packed):
            check_shapes(op, index, layer, width, (n_heads, n_kv_heads, head_dim), activation)
        windows = list(window) if isinstance(window, Sequence) else [window] * len(packed)
        if len(windows) != len(packed):
            raise ValueError(
                f"{op}: window must have an entry for each of {len(packed)} layers; got {len(windows)}"
            )
        if rope is not None:
            checks.instance(op, "rope", rope, Rotary)._check(op, head_dim)
        self._blocks = Blocks(
            packed,
            [plain_scoring(op, head_dim, scale, softcap, True, size) for size in windows],
            n_heads,
            n_kv_heads,
            head_dim,
            Norm(NORM_KINDS[checks.one_of(op, "norm", norm, NORM_KINDS)], checks.real(op, "eps", eps, 0)),
            checks.flag(op, "pre_norm", pre_norm),
            checks.real(op, "residual_scale", residual_scale),
            activation,
            rope,
            checks.one_of(op, "precision", precision, PRECISIONS),
        )

    def new_cache(
        self,
        batch: int,
        capacity: int,
        *,
        dtype: Any = "float16",
        page_size: int | None = None,
        n_pages: int | None = None,
    ) -> StackCache:
        """A cache for all the layers. The arguments are `KVCache`'s."""
        return StackCache._for(
            "new_cache", self._home, self._blocks, batch, capacity, dtype, page_size, n_pages
        )

    def __call__(
        self,
        x: Any,
        *,
        cache: StackCache | None = None,
        rows: Any = None,
        lengths: Any = None,
        causal: bool = True,
        mask: Any = None,
    ) -> Any:
        """Run x, (batch, tokens, width), through the layers, appending to `rows` of the cache, if any.

        `lengths` counts each right-padded row's tokens, and the padding comes back as zeros. `mask` is as
        in `fused_attention`.
        """
        op = "TransformerStack"
        with Call(op) as call:
            x = call.floats("x", x)
            call.on("the stack", self._home)
            if x.ndim != 3 or x.shape[2] != self._width:
                raise ValueError(f"{op}: x must have shape (batch, tokens, {self._width}); got {x.shape}")
            batch, tokens, _ = x.shape
            counts = per_row(op, "lengths", tokens if lengths is None else lengths, batch, tokens)
            if not checks.flag(op, "causal", causal) and any(
                scoring.window for scoring in self._blocks.scorings
            ):
                raise ValueError(f"{op}: window needs causal=True")
            wider = cache is not None
            if cache is None:
                if rows is not None:
                    raise ValueError(f"{op}: rows picks rows of a cache, and there is none")
                cache = self._scratch_cache(x)
            checks.instance(op, "cache", cache, StackCache)._check_fits(op, self._home, self._blocks)
            rows = cache._select(op, rows, batch)
            keys = int((cache._lengths[rows] + counts).max(initial=0))
            rope_table(op, self._blocks.rope, self._home, self._blocks.head_dim, keys)
            mask = checked_mask(
                call, mask, (batch, self._blocks.n_heads, tokens, keys if wider else tokens), wider
            )
            with cache._growing(op, rows, counts):
                return call.result(self._run(op, x, cache, rows, counts, causal, mask))

    def _scratch_cache(self, x: Array) -> StackCache:
        """Without a cache, one layer's storage serves each layer in turn."""
        batch, tokens, _ = x.shape
        blocks, dtype = self._blocks, FLOAT32 if x.dtype == FLOAT64 or self._home.kind == "cpu" else x.dtype
        storage = Storage.allocate(
            self._home, batch, -(-tokens // 16) * 16, blocks.n_kv_heads, blocks.head_dim, dtype
        )
        return StackCache._over(self._home, [storage] * len(blocks.layers), np.zeros(batch, np.int64), tokens)

    def _run(
        self,
        op: str,
        x: Array,
        cache: StackCache,
        rows: np.ndarray,
        counts: np.ndarray,
        causal: bool,
        mask: Heads,
    ) -> Array:
        home, tokens = self._home, int(counts.sum())
        out = home.zeros(x.shape, x.dtype)
        if not tokens:
            return out
        table, extent = cache._pack(rows.tolist(), cache._lengths[rows].tolist(), counts.tolist())

        def build() -> _Pass:
            return self._plan(op, cache, tokens, extent, causal, mask)

        plan = cache._plan(self._blocks, (tokens, extent, causal), build) if mask is NO_HEADS else build()
        home.write(plan.sequences, np.array(table, np.int32))
        if tokens == x.shape[0] * x.shape[1]:
            pairs: list[tuple[Any, Array]] = [(..., plan.hidden.reshape(x.shape))]
        else:
            ends = counts.cumsum().tolist()
            pairs = [
                ((row, slice(n)), plan.hidden[end - n : end])
                for row, (n, end) in enumerate(zip(counts.tolist(), ends, strict=True))
            ]
        for where, hidden in pairs:
            hidden[...] = x[where]
        plan.schedule.run()
        with np.errstate(over="ignore"):
            for where, hidden in pairs:
                out[where] = hidden
        return out

    def _plan(
        self, op: str, cache: StackCache, tokens: int, extent: Extent, causal: bool, mask: Heads
    ) -> _Pass:
        workspace = cache._workspace
        hidden = workspace.array("hidden", (tokens, self._width), np.float32)
        sequences = workspace.array("sequences", (extent.batch * FIELDS,), np.int32)
        batch = cache._batch(op, self._blocks, sequences, extent, causal, mask)
        return _Pass(Schedule(self._home, self._blocks.steps(workspace, hidden, batch)), hidden, sequences)
