"""The layers as one list of kernel steps, over tokens that are packed end to end.

The steps are those of the public operations. The residual stream is float32 and is updated in place; every
other buffer comes from the workspace and is shared by all layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

from octavo.attention.args import Extent, Rope, Scoring, Store
from octavo.attention.fused import attention_steps
from octavo.attention.rotary import Rotary
from octavo.core.device import Device, Step, Workspace
from octavo.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from octavo.core.records import Array, Heads
from octavo.quant.linear import linear_steps
from octavo.transformer.layer import Layer
from octavo.transformer.norms import Norm


class Share(NamedTuple):
    """The weights are one share of a split, so the out and down products are partial sums.

    `reduce` completes an array of them in place. One share, the leader, adds the bias and the residual.
    """

    reduce: Callable[[Array], None]
    leader: bool


class Batch(NamedTuple):
    """What attention needs to know about one pass."""

    stores: Sequence[Store]
    sequences: Array
    extent: Extent
    rope: Rope
    causal: bool
    mask: Heads
    cache_dtype: DType


class Kept(NamedTuple):
    """The only tokens whose results are wanted, and where those go. The rest stop at the last attention."""

    picks: Array
    hidden: Array


class Schedule:
    """Steps, with Python calls between them. Without those it is one compiled call, or one CUDA graph."""

    def __init__(self, device: Device, items: Sequence[Step | Callable[[], None]]) -> None:
        self._calls: list[Callable[[], None]] = []
        for is_call, run in groupby(items, key=callable):
            members = list(run)
            self._calls += members if is_call else [device.program(members).run]

    def run(self) -> None:
        for call in self._calls:
            call()


@dataclass(frozen=True)
class Blocks:
    layers: list[Layer]
    scorings: list[Scoring]
    n_heads: int
    n_kv_heads: int
    head_dim: int
    norm: Norm
    pre_norm: bool
    residual_scale: float
    activation: str | None
    rope: Rotary | None
    precision: str
    share: Share | None = None

    def working_dtype(self, device: Device, cache_dtype: DType) -> DType:
        """Of what passes between kernels: tensor cores want it to be the cache's 16-bit type."""
        if device.kind == "cpu" or self.precision == "exact":
            return FLOAT32
        return {INT8: FLOAT16, FLOAT16: FLOAT16, BFLOAT16: BFLOAT16}.get(cache_dtype, FLOAT32)

    def steps(
        self, workspace: Workspace, hidden: Array, batch: Batch, kept: Kept | None = None
    ) -> list[Step]:
        dtype = self.working_dtype(workspace.device, batch.cache_dtype)
        tokens = len(hidden)
        qkv = workspace.array("qkv", (tokens, (self.n_heads + 2 * self.n_kv_heads) * self.head_dim), dtype)
        attended = workspace.array("attended", (tokens, self.n_heads * self.head_dim), dtype)
        normed = workspace.array("normed", hidden.shape, dtype)
        steps = []
        for index, (layer, scoring, store) in enumerate(
            zip(self.layers, self.scorings, batch.stores, strict=True)
        ):
            if self.n_heads:  # a share of an uneven split may have none
                steps += self._enter(workspace, layer, "attn_norm", hidden, normed, "qkv", qkv, None)
                steps += self._attend(workspace, layer, qkv, attended, store, scoring, batch)
            if kept is not None and index == len(self.layers) - 1:
                if not (tokens := len(kept.hidden)):
                    break
                picked = workspace.array("picked", (tokens, attended.shape[1]), dtype)
                for source, target in ((hidden, kept.hidden), (attended, picked))[: 1 + bool(self.n_heads)]:
                    steps += Norm().steps(workspace.device, source, target, picks=kept.picks)
                hidden, attended, normed = kept.hidden, picked, normed[:tokens]
            steps += self._leave(workspace, layer, "attn_norm", attended, "out", hidden)
            inner = workspace.array("inner", (tokens, layer["down"].shape[1]), dtype)
            if inner.size:
                steps += self._enter(
                    workspace, layer, "ffn_norm", hidden, normed, "up", inner, self.activation
                )
            steps += self._leave(workspace, layer, "ffn_norm", inner, "down", hidden)
        return steps

    def _norm(self, layer: Layer, name: str) -> Norm:
        return Norm(self.norm.kind, self.norm.eps, layer.get(name), layer.get(f"{name}_bias"))

    def _enter(
        self,
        workspace: Workspace,
        layer: Layer,
        norm: str,
        hidden: Array,
        normed: Array,
        name: str,
        out: Array,
        activation: str | None,
    ) -> list[Step]:
        """From the residual stream into a sublayer."""
        steps = (self._norm(layer, norm) if self.pre_norm else Norm()).steps(workspace.device, hidden, normed)
        bias = layer.get(f"{name}_bias")
        return steps + linear_steps(
            workspace, normed, layer[name], out, bias=bias, activation=activation, precision=self.precision
        )

    def _attend(
        self,
        workspace: Workspace,
        layer: Layer,
        qkv: Array,
        out: Array,
        store: Store,
        scoring: Scoring,
        batch: Batch,
    ) -> list[Step]:
        first_k, first_v = self.n_heads * self.head_dim, (self.n_heads + self.n_kv_heads) * self.head_dim
        q, k, v = qkv[:, :first_k], qkv[:, first_k:first_v], qkv[:, first_v:]
        steps = []
        for name, part, count in (("q_norm", q, self.n_heads), ("k_norm", k, self.n_kv_heads)):
            if name in layer:
                steps += self._norm(layer, name).steps(workspace.device, part, part, sections=count)
        q, k, v, out = (part.reshape(1, len(qkv), -1, self.head_dim) for part in (q, k, v, out))
        scoring = scoring._replace(causal=batch.causal, mask=batch.mask)
        return steps + attention_steps(
            workspace, q, k, v, out, None, store, batch.sequences, batch.extent, batch.rope, scoring
        )

    def _leave(
        self, workspace: Workspace, layer: Layer, norm: str, x: Array, name: str, hidden: Array
    ) -> list[Step]:
        """From a sublayer back into the residual stream."""
        leader = self.share is None or self.share.leader
        steps = linear_steps(
            workspace,
            x,
            layer[name],
            hidden,
            bias=layer.get(f"{name}_bias") if leader else None,
            residual=hidden if leader else None,
            residual_scale=self.residual_scale,
            precision=self.precision,
        )
        if self.share is not None:
            steps.append(partial(self.share.reduce, hidden))
        return (
            steps
            if self.pre_norm
            else steps + self._norm(layer, norm).steps(workspace.device, hidden, hidden)
        )
