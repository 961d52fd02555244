"""`TransformerStack`: any number of transformer layers in one compiled call."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from octavo.attention.allocation import Layout
from octavo.attention.args import MAX_HEAD_DIM, Extent
from octavo.attention.rotary import Rotary, rope_table
from octavo.attention.rows import per_row
from octavo.attention.scoring import checked_mask, plain_scoring
from octavo.core import checks
from octavo.core.device import Device, Workspace
from octavo.core.dispatch import Call
from octavo.core.dtypes import PRECISIONS
from octavo.core.indices import IntegersLike
from octavo.core.records import NO_HEADS, ArrayLike, Heads
from octavo.quant.args import ACTIVATIONS
from octavo.quant.weight import QuantizedWeight
from octavo.transformer.blocks import Blocks
from octavo.transformer.cache import CacheAccess, StackCache, new_stack_cache, scratch_cache
from octavo.transformer.layer import check_shapes, packed_layer
from octavo.transformer.norms import NORM_KINDS, Norm
from octavo.transformer.passes import Pass, Planner, context_over, keys_bound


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
        layers: Sequence[Mapping[str, QuantizedWeight | ArrayLike | None]],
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
            [rope] * len(packed),
            checks.one_of(op, "precision", precision, PRECISIONS),
        )
        self._planner = Planner(self._home)

    def new_cache(
        self,
        batch: int,
        capacity: int,
        *,
        dtype: DTypeLike = "float16",
        page_size: int | None = None,
        n_pages: int | None = None,
        sliding: bool = False,
    ) -> StackCache:
        """A cache for all the layers, with `KVCache`'s arguments.

        If `sliding`, a layer with a window holds only that, which limits how far `truncate` can go back.
        """
        layout = Layout(batch, capacity, page_size, n_pages)
        return new_stack_cache("new_cache", self._home, self._blocks, dtype, layout, sliding)

    def __call__(
        self,
        x: ArrayLike,
        *,
        cache: StackCache | None = None,
        rows: IntegersLike | None = None,
        lengths: IntegersLike | None = None,
        causal: bool = True,
        mask: ArrayLike | None = None,
    ) -> ArrayLike:
        """Run x, (batch, tokens, width), through the layers, appending to `rows` of the cache, if any.

        The result is a new array like x. `lengths` counts each right-padded row's tokens, and the padding
        comes back as zeros. `mask` is as in `fused_attention`.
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
                cache = scratch_cache(self._home, self._blocks, x)
            access = CacheAccess(checks.instance(op, "cache", cache, StackCache))
            access.check_fits(op, self._home, self._blocks)
            chosen = access.select(op, rows, batch)
            keys = int((cache.lengths[chosen] + counts).max(initial=0))
            for rope in set(self._blocks.ropes):
                rope_table(op, rope, self._home, self._blocks.head_dim, keys)
            mask = checked_mask(
                call, mask, (batch, self._blocks.n_heads, tokens, keys if wider else tokens), wider
            )
            past = access.make_room(op, chosen, counts)
            out = self._home.zeros(x.shape, x.dtype)
            if counts.any():
                plan = self._plan(op, access, counts.tolist(), keys, causal, mask)
                plan.describe(access.pools, chosen.tolist(), past.tolist(), counts.tolist())
                plan.run_padded(x, counts.tolist(), out)
            result = call.result(out)
            access.commit(chosen, past + counts)
            return result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_planner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._planner = Planner(self._home)

    def _plan(
        self, op: str, access: CacheAccess, counts: list[int], keys: int, causal: bool, mask: Heads
    ) -> Pass:
        tokens = sum(counts)
        extent = Extent(len(counts), max(counts), max(counts), keys_bound(access.cache, keys))

        def build(workspace: Workspace) -> Pass:
            context = context_over(op, self._home, self._blocks, access, extent)
            return Pass(workspace, self._blocks, context._replace(causal=causal, mask=mask), tokens)

        if mask is not NO_HEADS:  # the steps hold its address, so they serve only this call
            return build(Workspace(self._home))
        return self._planner.plan(access.cache, (tokens, extent, causal), build)


def stack_over(home: Device, blocks: Blocks) -> TransformerStack:
    """The library's way to run blocks that it has put together itself, such as one layer of a model."""
    stack = TransformerStack.__new__(TransformerStack)
    stack.__setstate__({"_home": home, "_width": blocks.layers[0]["qkv"].shape[1], "_blocks": blocks})
    return stack
