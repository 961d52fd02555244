"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from octavo.models.architecture import Architecture, Names
from octavo.models.decoder import count_layers, decoder, plain_layer, read_routing
from octavo.models.families import mistral
from octavo.models.settings import Settings

DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000.0,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
NAMES = Names(
    router="block_sparse_moe.gate",
    expert_up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    expert_down="block_sparse_moe.experts.{}.w2",
)


def describe(c: Settings) -> Architecture:
    routing = read_routing(c, c.spelling("num_experts", "num_local_experts"), renormalise=True)
    layer = replace(plain_layer(c), window=c.optional_size("sliding_window"), routing=routing)
    return decoder(c, [layer] * count_layers(c), names=NAMES)
