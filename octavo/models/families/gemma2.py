"""Gemma 2: a norm after each sublayer as well as before it, soft caps, and a window in every other layer."""

from dataclasses import replace

from octavo.models.architecture import Architecture, LayerSpec, Names
from octavo.models.decoder import decoder, plain_layer, read_biases, read_windows
from octavo.models.settings import Settings

DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
NAMES = Names(
    attn_post_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    ffn_post_norm="post_feedforward_layernorm",
)


def gemma(c: Settings, layers: list[LayerSpec], names: Names) -> Architecture:
    """What Gemma 2 and 3 share. norms_include_one is Octavo's own key, for the weights of a GGUF file."""
    if c.flag("use_bidirectional_attention"):
        c.refuse("use_bidirectional_attention = True is not supported")
    scale = c.positive("query_pre_attn_scalar") ** -0.5
    return decoder(
        c,
        [replace(layer, scale=scale) for layer in layers],
        "hidden_activation",
        names=names,
        biased=read_biases(c, "attention_bias"),
        norm_offset=0.0 if c.flag("norms_include_one") else 1.0,
        embed_scale=c.size("hidden_size") ** 0.5,
        logit_softcap=c.optional_positive("final_logit_softcapping"),
    )


def describe(c: Settings) -> Architecture:
    layer = replace(plain_layer(c), softcap=c.optional_positive("attn_logit_softcapping"))
    windows = read_windows(c, c.optional_size("sliding_window"), lambda index: index % 2 == 0)
    return gemma(c, [replace(layer, window=window) for window in windows], NAMES)
