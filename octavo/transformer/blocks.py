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
from octavo.quant.linear import linear_steps, output_width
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
        """One pass over `hidden`, the (tokens, d_model) residual stream."""
        plan = _Planner(self, workspace, batch)
        for index, layer in enumerate(self.layers):
            qkv = plan.project(layer, "attn_norm", hidden, "qkv")
            attended = plan.attend(index, qkv)
            if kept is not None and index == len(self.layers) - 1:
                hidden, attended = plan.keep(kept, hidden, attended)
            plan.add(layer, attended, "out", hidden, "attn_norm")
            inner = plan.project(layer, "ffn_norm", hidden, "up", self.activation)
            plan.add(layer, inner, "down", hidden, "ffn_norm")
        return plan.steps


class _Planner:
    """The parts of a block. Each appends its steps, and returns the buffer that they write.

    There may be nothing to do: a share of an uneven split can have no heads or no columns, and a pass can
    keep no tokens.
    """

    def __init__(self, blocks: Blocks, workspace: Workspace, batch: Batch) -> None:
        self.steps: list[Step] = []
        self._blocks = blocks
        self._workspace = workspace
        self._device = workspace.device
        self._batch = batch
        self._dtype = blocks.working_dtype(workspace.device, batch.cache_dtype)

    def _buffer(self, name: str, tokens: int, width: int) -> Array:
        return self._workspace.array(name, (tokens, width), self._dtype)

    def _norm(self, layer: Layer, name: str) -> Norm:
        return self._blocks.norm._replace(weight=layer.get(name), bias=layer.get(f"{name}_bias"))

    def project(
        self, layer: Layer, norm: str, hidden: Array, weight: str, activation: str | None = None
    ) -> Array:
        """activation(norm(hidden) @ weight.T + bias). A post-norm block has no norm here."""
        out = self._buffer(weight, len(hidden), output_width(weight, layer[weight].shape[0], activation))
        if out.size:
            normed = self._buffer("normed", *hidden.shape)
            product = linear_steps(
                self._workspace,
                normed,
                layer[weight],
                out,
                bias=layer.get(f"{weight}_bias"),
                activation=activation,
                precision=self._blocks.precision,
            )
            first = self._norm(layer, norm) if self._blocks.pre_norm else Norm()
            self.steps += first.before(self._device, hidden, normed, product)
        return out

    def attend(self, index: int, qkv: Array) -> Array:
        """Layer `index`'s attention, which also appends the new keys and values to its cache."""
        blocks, batch, layer = self._blocks, self._batch, self._blocks.layers[index]
        first_k = blocks.n_heads * blocks.head_dim
        first_v = first_k + blocks.n_kv_heads * blocks.head_dim
        attended = self._buffer("attended", len(qkv), first_k)
        if not attended.size:
            return attended
        q, k, v = qkv[:, :first_k], qkv[:, first_k:first_v], qkv[:, first_v:]
        for name, part, n_heads in (("q_norm", q, blocks.n_heads), ("k_norm", k, blocks.n_kv_heads)):
            if name in layer:
                self.steps += self._norm(layer, name).steps(self._device, part, part, sections=n_heads)
        q, k, v, out = (part.reshape(1, len(qkv), -1, blocks.head_dim) for part in (q, k, v, attended))
        scoring = blocks.scorings[index]._replace(causal=batch.causal, mask=batch.mask)
        store = batch.stores[index]
        arrays = (q, k, v, out, None, store, batch.sequences)
        self.steps += attention_steps(
            self._workspace, *arrays, batch.extent, batch.rope, scoring, blocks.precision
        )
        return attended

    def keep(self, kept: Kept, hidden: Array, attended: Array) -> tuple[Array, Array]:
        """The rows of both that `kept` picks."""
        picked = self._buffer("picked", len(kept.hidden), attended.shape[1])
        for source, target in ((hidden, kept.hidden), (attended, picked)):
            if target.size:
                self.steps += Norm().steps(self._device, source, target, picks=kept.picks)
        return kept.hidden, picked

    def add(self, layer: Layer, x: Array, weight: str, hidden: Array, norm: str) -> None:
        """hidden = residual_scale * hidden + x @ weight.T + bias, which a post-norm block then normalises."""
        if not hidden.size:
            return
        share = self._blocks.share
        leader = share is None or share.leader
        self.steps += linear_steps(
            self._workspace,
            x,
            layer[weight],
            hidden,
            bias=layer.get(f"{weight}_bias") if leader else None,
            residual=hidden if leader else None,
            residual_scale=self._blocks.residual_scale,
            precision=self._blocks.precision,
        )
        if share is not None:
            self.steps.append(partial(share.reduce, hidden))
        if not self._blocks.pre_norm:
            self.steps += self._norm(layer, norm).steps(self._device, hidden, hidden)
