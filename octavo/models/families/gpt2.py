"""GPT-2: learned positions, layer norms, biases throughout, and a feed-forward network without a gate."""

from octavo.attention.args import MAX_HEAD_DIM
from octavo.core import checks
from octavo.models.architecture import Architecture, LayerSpec, Names
from octavo.models.decoder import ACTIVATIONS, MAX_LAYERS
from octavo.models.settings import Settings

DEFAULTS = {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12}
NAMES = Names(
    embed="wte",
    positions="wpe",
    norm="ln_f",
    layer="h.{}.",
    attn_norm="ln_1",
    ffn_norm="ln_2",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    transposed=True,
    prefixes=("model.", "transformer."),
)


def describe(c: Settings) -> Architecture:
    width = c.size(c.spelling("hidden_size", "n_embd"))
    n_heads = c.size(c.spelling("num_attention_heads", "n_head"))
    n_layers = c.size(c.spelling("num_hidden_layers", "n_layer"), most=MAX_LAYERS)
    if width % n_heads:
        c.refuse(f"n_embd must be a multiple of n_head; got {width} and {n_heads}")
    head_dim = checks.integer(c.op, "n_embd / n_head", width // n_heads, 1, MAX_HEAD_DIM)
    scale = head_dim**-0.5 if c.flag("scale_attn_weights", True) else 1.0
    by_layer = c.flag("scale_attn_by_inverse_layer_idx")
    inner = c.size("n_inner", 4 * width)
    return Architecture(
        family="gpt2",
        vocab=c.size("vocab_size"),
        width=width,
        n_heads=n_heads,
        n_kv_heads=n_heads,
        head_dim=head_dim,
        context=c.size(c.spelling("max_position_embeddings", "n_positions"), 1024),
        eps=c.number("layer_norm_epsilon", 1e-5),
        activation=c.choice("activation_function", ACTIVATIONS, "gelu_new"),
        tied=c.flag("tie_word_embeddings", True),
        layers=tuple(LayerSpec(scale / (index + 1 if by_layer else 1), inner) for index in range(n_layers)),
        names=NAMES,
        biased=("qkv", "out", "up", "down"),
        norm="layer",
    )
