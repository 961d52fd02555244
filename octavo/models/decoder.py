"""What the families that descend from Llama share: the keys of their configs, and what those mean."""

from collections.abc import Callable, Iterable
from typing import Any

from octavo.attention.args import MAX_HEAD_DIM
from octavo.models.architecture import Architecture, LayerSpec, RopeSpec, RoutingSpec
from octavo.models.rope import read_rope, rope_parameters
from octavo.models.settings import Settings
from octavo.quant.args import MAX_EXPERTS

MAX_LAYERS = 4096
# From transformers' names for an activation to ours, and from ours to its gated form.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"
    ),
    "relu": "relu",
}
GATED_FORMS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
GATED = {theirs: GATED_FORMS[ours] for theirs, ours in ACTIVATIONS.items() if ours in GATED_FORMS}
LAYER_TYPES = ("full_attention", "sliding_attention")


def count_layers(c: Settings) -> int:
    return c.size("num_hidden_layers", most=MAX_LAYERS)


def head_dim(c: Settings) -> int:
    return c.size("head_dim", c.size("hidden_size") // c.size("num_attention_heads"), most=MAX_HEAD_DIM)


def plain_layer(c: Settings, rope: RopeSpec | None = None) -> LayerSpec:
    """A layer of Llama: full attention, and a dense feed-forward network. `rope` replaces the config's."""
    size = head_dim(c)
    return LayerSpec(size**-0.5, c.size("intermediate_size"), rope or read_rope(c, rope_parameters(c), size))


def read_windows(c: Settings, window: int | None, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window. layer_types says which layers have one; without it, `slides(index)` does."""
    n_layers = count_layers(c)
    if c.get("layer_types") is None:
        return [window if window and slides(index) else None for index in range(n_layers)]
    kinds = c.sequence("layer_types")
    if len(kinds) != n_layers or any(kind not in LAYER_TYPES for kind in kinds):
        c.refuse(f"layer_types must be {' or '.join(LAYER_TYPES)} for each of {n_layers} layers; got {kinds}")
    if window is None and "sliding_attention" in kinds:
        c.refuse("layer_types has sliding_attention, but no sliding_window is in use")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def read_biases(c: Settings, *keys: str) -> tuple[str, ...]:
    """The matrices that have a bias, by those of attention_bias and mlp_bias that the family heeds."""
    matrices = {"attention_bias": ("qkv", "out"), "mlp_bias": ("up", "down")}
    return tuple(matrix for key in keys if c.flag(key) for matrix in matrices[key])


def read_routing(c: Settings, experts_key: str, renormalise: bool) -> RoutingSpec:
    experts = c.size(experts_key, most=MAX_EXPERTS // count_layers(c))  # which bounds the model's tensors too
    return RoutingSpec(experts, c.size("num_experts_per_tok", most=experts), renormalise)


def decoder(
    c: Settings, layers: Iterable[LayerSpec], activation_key: str = "hidden_act", **traits: Any
) -> Architecture:
    """A model of these layers. `traits` are the fields of `Architecture` in which it differs from Llama."""
    n_heads = c.size("num_attention_heads")
    n_kv_heads = c.size("num_key_value_heads", n_heads)
    if n_heads % n_kv_heads:
        c.refuse(
            f"num_attention_heads must be a multiple of num_key_value_heads; got {n_heads} and {n_kv_heads}"
        )
    layers = tuple(layers)
    contexts = [layer.rope.context for layer in layers if layer.rope]
    return Architecture(
        family=c.get("model_type"),
        vocab=c.size("vocab_size"),
        width=c.size("hidden_size"),
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        head_dim=head_dim(c),
        context=min(contexts, default=c.size("max_position_embeddings")),
        eps=c.number("rms_norm_eps", 1e-6),
        activation=c.choice(activation_key, GATED, "silu"),
        tied=c.flag("tie_word_embeddings"),
        layers=layers,
        **traits,
    )
