"""`Architecture`: all that Octavo knows of a model but its weights. Nothing else depends on the family."""

from dataclasses import dataclass, field, replace

from octavo.attention.rotary import Rotary
from octavo.core import checks

# Stored by old versions of transformers, and implied by the config.
BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


@dataclass(frozen=True)
class RopeSpec:
    """The arguments of a `Rotary`, and the most tokens of a sequence that it is meant for."""

    dim: int
    theta: float
    context: int
    scaling: tuple[tuple[str, object], ...] = ()  # the items of its mapping
    interleaved: bool = False
    longer: "RopeSpec | None" = None  # takes its place in a model that is loaded for a longer context

    def rotary(self) -> Rotary:
        return Rotary(self.dim, self.theta, interleaved=self.interleaved, scaling=dict(self.scaling) or None)


@dataclass(frozen=True)
class RoutingSpec:
    """Each token goes to the `top` of `experts` feed-forward networks that a softmax finds likeliest."""

    experts: int
    top: int
    renormalise: bool  # whether the chosen experts' probabilities are scaled to add up to 1


@dataclass(frozen=True)
class LayerSpec:
    scale: float  # of the attention scores
    inner: int  # the width of the feed-forward network, or of each expert
    rope: RopeSpec | None = None
    window: int | None = None
    softcap: float | None = None  # of the attention scores
    routing: RoutingSpec | None = None


@dataclass(frozen=True)
class Names:
    """What a checkpoint calls each tensor, without ".weight" or ".bias". The defaults are Llama's.

    None means that the family has no such tensor. A single name for `qkv` or `up` is a tensor that holds all
    their parts, end to end. "{}" stands for the number of a layer, or of an expert.
    """

    embed: str = "embed_tokens"
    positions: str | None = None
    norm: str = "norm"
    head: str = "lm_head"
    layer: str = "layers.{}."  # comes before each of the names that follow
    attn_norm: str = "input_layernorm"
    attn_post_norm: str | None = None  # of attention's result, before that joins the residual stream
    ffn_norm: str = "post_attention_layernorm"
    ffn_post_norm: str | None = None
    q_norm: str | None = None
    k_norm: str | None = None
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    expert_up: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    expert_down: str = "mlp.experts.{}.down_proj"

    transposed: bool = False  # whether a layer's matrices are stored as (inputs, outputs)
    prefixes: tuple[str, ...] = ("model.",)  # that a checkpoint may put before a name, in this order
    unused: tuple[str, ...] = ()  # how the names begin of tensors that play no part in text

    def plain(self, stored: str) -> str | None:
        """A stored tensor's name without its prefixes, or None if the model has no use for the tensor."""
        for prefix in self.prefixes:
            stored = stored.removeprefix(prefix)
        return None if stored.startswith(self.unused) or f".{stored}".endswith(BUFFERS) else stored


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab: int
    width: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    context: int
    eps: float
    activation: str  # as `linear` names it
    tied: bool
    layers: tuple[LayerSpec, ...] = field(repr=False)
    names: Names = field(default=Names(), repr=False)
    biased: tuple[str, ...] = ()  # which of qkv, out, up and down
    norm: str = "rms"  # or "layer", whose norms have biases
    norm_offset: float = 0.0  # added to the weights of every norm
    embed_scale: float = 1.0
    logit_softcap: float | None = None

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.window for layer in self.layers)

    @property
    def scales(self) -> tuple[float, ...]:
        return tuple(layer.scale for layer in self.layers)

    @property
    def inner(self) -> int:
        """This, `theta`, `scaling` and `rotary` are the first layer's: in most families, every layer's."""
        return self.layers[0].inner

    @property
    def theta(self) -> float | None:
        rope = self.layers[0].rope
        return rope.theta if rope else None

    @property
    def scaling(self) -> dict[str, object] | None:
        rope = self.layers[0].rope
        return dict(rope.scaling) if rope and rope.scaling else None

    def rotary(self) -> Rotary | None:
        rope = self.layers[0].rope
        return rope.rotary() if rope else None

    def with_context(self, op: str, context: int | None) -> "Architecture":
        """For sequences of up to `context` tokens. Only a rotary that has a longer form can raise that."""
        if context is None:
            return self
        longer = [layer.rope.longer.context for layer in self.layers if layer.rope and layer.rope.longer]
        context = checks.integer(op, "context_length", context, 1, max([self.context, *longer]))
        layers = tuple(
            replace(layer, rope=layer.rope.longer)
            if layer.rope and layer.rope.longer and context > layer.rope.context
            else layer
            for layer in self.layers
        )
        return replace(self, context=context, layers=layers)
