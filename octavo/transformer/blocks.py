"""The layers as one list of kernel steps, over tokens that are packed end to end.

The steps are those of the public operations. The residual stream is float32 and is updated in place; every
other buffer comes from the workspace and is shared by all layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from octavo.attention.args import Extent, Rope, Scoring, Store
from octavo.attention.fused import attention_steps
from octavo.attention.rotary import Rotary
from octavo.core.device import Device, Step, Workspace
from octavo.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from octavo.core.records import Array, Heads
from octavo.quant.grouped import grouped_steps
from octavo.quant.linear import linear_steps, output_width
from octavo.transformer.layer import Layer
from octavo.transformer.mixture import Mixture
from octavo.transformer.norms import Norm

# Is shown a layer's index, the name of one of its matrices, the rows that are about to be multiplied by it,
# and for a stack of experts, the (tokens, top) experts that were chosen.
Watch: TypeAlias = Callable[[int, str, Array, Array | None], None]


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
    ropes: Sequence[Rope]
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
    ropes: list[Rotary | None]
    precision: str
    share: Share | None = None
    watch: Watch | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "rope" in state:  # the first release had one for all layers
            state["ropes"] = [state.pop("rope")] * len(state["layers"])
        vars(self).update(state)

    def only(self, indices: Sequence[int]) -> "Blocks":
        """These layers alone."""
        return replace(
            self,
            layers=[self.layers[index] for index in indices],
            scorings=[self.scorings[index] for index in indices],
            ropes=[self.ropes[index] for index in indices],
        )

    def working_dtype(self, device: Device, cache_dtype: DType) -> DType:
        """Of what passes between kernels: tensor cores want it to be the cache's 16-bit type."""
        if device.kind == "cpu" or self.precision == "exact":
            return FLOAT32
        return {INT8: FLOAT16, FLOAT16: FLOAT16, BFLOAT16: BFLOAT16}.get(cache_dtype, FLOAT32)

    def steps(
        self, workspace: Workspace, hidden: Array, batch: Batch, kept: Kept | None = None
    ) -> list[Step]:
        """One pass over `hidden`, the (tokens, d_model) residual stream."""
        steps: list[Step] = []
        for index, layer in enumerate(self.layers):
            block = _Block(self, index, workspace, batch)
            attended = block.attend(block.project("attn", hidden, "qkv"))
            if kept is not None and index == len(self.layers) - 1:
                hidden, attended = block.keep(kept, hidden, attended)
            block.add("attn", hidden, attended, "out")
            if "experts" in layer:
                block.add_experts(hidden, layer["experts"])
            else:
                block.add("ffn", hidden, block.project("ffn", hidden, "up", self.activation), "down")
            steps += block.steps
        return steps


class _Block:
    """The parts of one layer. Each appends its steps, and returns the buffer that they write.

    A layer has two sublayers, "attn" and "ffn", after which its norms are named. There may be nothing to do:
    a share of an uneven split can have no heads or no columns, and a pass can keep no tokens.
    """

    def __init__(self, blocks: Blocks, index: int, workspace: Workspace, batch: Batch) -> None:
        self.steps: list[Step] = []
        self._blocks = blocks
        self._index = index
        self._layer = blocks.layers[index]
        self._workspace = workspace
        self._device = workspace.device
        self._batch = batch
        self._dtype = blocks.working_dtype(workspace.device, batch.cache_dtype)
        self._leads = blocks.share is None or blocks.share.leader

    def project(self, sublayer: str, hidden: Array, weight: str, activation: str | None = None) -> Array:
        """activation(norm(hidden) @ weight.T + bias). A post-norm block has no norm here."""
        matrix = self._layer[weight]
        out = self._buffer(weight, len(hidden), output_width(weight, matrix.shape[0], activation))
        if not out.size:
            return out
        normed = self._buffer("normed", *hidden.shape)
        product = linear_steps(
            self._workspace,
            normed,
            matrix,
            out,
            bias=self._layer.get(f"{weight}_bias"),
            activation=activation,
            precision=self._blocks.precision,
        )
        norm = self._norm(f"{sublayer}_norm") if self._blocks.pre_norm else Norm()
        if self._blocks.watch is None:
            self.steps += norm.before(self._device, hidden, normed, product)
        else:
            self.steps += [*norm.steps(self._device, hidden, normed), *self._show(weight, normed), *product]
        return out

    def attend(self, qkv: Array) -> Array:
        """The layer's attention, which also appends the new keys and values to its cache."""
        blocks = self._blocks
        batch = self._batch
        first_k = blocks.n_heads * blocks.head_dim
        first_v = first_k + blocks.n_kv_heads * blocks.head_dim
        attended = self._buffer("attended", len(qkv), first_k)
        if not attended.size:
            return attended
        q, k, v = qkv[:, :first_k], qkv[:, first_k:first_v], qkv[:, first_v:]
        for name, part, n_heads in (("q_norm", q, blocks.n_heads), ("k_norm", k, blocks.n_kv_heads)):
            if name in self._layer:
                self.steps += self._norm(name).steps(self._device, part, part, sections=n_heads)
        q, k, v, out = (part.reshape(1, len(qkv), -1, blocks.head_dim) for part in (q, k, v, attended))
        scoring = blocks.scorings[self._index]._replace(causal=batch.causal, mask=batch.mask)
        arrays = (q, k, v, out, None, batch.stores[self._index], batch.sequences)
        self.steps += attention_steps(
            self._workspace, *arrays, batch.extent, batch.ropes[self._index], scoring, blocks.precision
        )
        return attended

    def keep(self, kept: Kept, hidden: Array, attended: Array) -> tuple[Array, Array]:
        """The rows of both that `kept` picks."""
        picked = self._buffer("picked", len(kept.hidden), attended.shape[1])
        for source, target in ((hidden, kept.hidden), (attended, picked)):
            if target.size:
                self.steps += Norm().steps(self._device, source, target, picks=kept.picks)
        return kept.hidden, picked

    def add(self, sublayer: str, hidden: Array, x: Array, weight: str) -> None:
        """Add x @ weight.T + bias to the residual stream."""

        def product(out: Array, residual: Array | None) -> list[Step]:
            return self._show(weight, x) + linear_steps(
                self._workspace,
                x,
                self._layer[weight],
                out,
                bias=self._layer.get(f"{weight}_bias") if self._leads else None,
                residual=residual,
                residual_scale=self._blocks.residual_scale,
                precision=self._blocks.precision,
            )

        self._join(sublayer, hidden, product)

    def add_experts(self, hidden: Array, mixture: Mixture) -> None:
        """Add the results of each token's experts, weighted by their gates, to the residual stream."""
        if not hidden.size:
            return
        workspace = self._workspace
        precision = self._blocks.precision
        normed = self._buffer("normed", *hidden.shape)
        inner = self._buffer("up", len(hidden), mixture.top, mixture.inner)
        routing, chosen, gates = mixture.route(workspace, normed)
        self.steps += self._norm("ffn_norm").steps(self._device, hidden, normed)
        self.steps += self._show("router", normed) + routing

        def product(out: Array, residual: Array | None) -> list[Step]:
            if not inner.size:  # a product with no columns writes zeros, plus the residual
                nothing = self._buffer("up", len(hidden), 0)
                return linear_steps(workspace, nothing, mixture.down.weights[0], out, residual=residual)
            grouped = partial(grouped_steps, workspace, precision=precision)
            return [
                *self._show("experts.up", normed, chosen),
                *grouped(normed, mixture.up, chosen, inner, activation=self._blocks.activation),
                *self._show("experts.down", inner, chosen),
                *grouped(inner, mixture.down, chosen, out, gates=gates, residual=residual),
            ]

        self._join("ffn", hidden, product)

    def _join(
        self, sublayer: str, hidden: Array, product: Callable[[Array, Array | None], list[Step]]
    ) -> None:
        """hidden = residual_scale * hidden + y, which a post-norm block then normalises.

        `product(out, residual)` gives the steps that write this share's y, plus any residual, to `out`. A
        sublayer with a norm on both sides adds norm(y) instead, so its y has to be complete first.
        """
        if not hidden.size:
            return
        sandwiched = f"{sublayer}_post_norm" in self._layer
        out = self._workspace.array("branch", hidden.shape, FLOAT32) if sandwiched else hidden
        self.steps += product(out, hidden if self._leads and not sandwiched else None)
        if self._blocks.share is not None:
            self.steps.append(partial(self._blocks.share.reduce, out))
        if sandwiched:
            norm = self._norm(f"{sublayer}_post_norm")._replace(residual=hidden)
            self.steps += norm.steps(self._device, out, hidden)
        if not self._blocks.pre_norm:
            self.steps += self._norm(f"{sublayer}_norm").steps(self._device, hidden, hidden)

    def _buffer(self, name: str, *shape: int) -> Array:
        return self._workspace.array(name, shape, self._dtype)

    def _norm(self, name: str) -> Norm:
        return self._blocks.norm._replace(weight=self._layer.get(name), bias=self._layer.get(f"{name}_bias"))

    def _show(self, weight: str, x: Array, chosen: Array | None = None) -> list[Step]:
        """The call that shows a product's input to the watch, if there is one."""
        watch = self._blocks.watch
        return [] if watch is None else [partial(watch, self._index, weight, x, chosen)]
