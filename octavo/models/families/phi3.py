"""Phi-3, Phi-3.5-mini and Phi-4: Llama with fused projections, and perhaps a partial or long rotary."""

from dataclasses import replace

from octavo.models.architecture import Architecture, Names
from octavo.models.decoder import count_layers, decoder, head_dim, plain_layer
from octavo.models.rope import read_rope, rope_parameters, rope_type
from octavo.models.settings import Settings

DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
NAMES = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))


def describe(c: Settings) -> Architecture:
    parameters = rope_parameters(c)
    if rope_type(parameters) in ("su", "yarn"):  # what the first configs called it
        parameters["rope_type"] = "longrope"
    rope = read_rope(c, parameters, head_dim(c), partial=True)
    layer = replace(plain_layer(c, rope), window=c.optional_size("sliding_window"))
    return decoder(c, [layer] * count_layers(c), names=NAMES)
