"""Qwen3-MoE: Qwen3 with a mixture of many small experts, in some layers or in all."""

from dataclasses import replace

from octavo.core import checks
from octavo.models.architecture import Architecture, LayerSpec
from octavo.models.decoder import count_layers, decoder, plain_layer, read_biases, read_routing
from octavo.models.families import qwen2, qwen3
from octavo.models.settings import Settings

DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def describe(c: Settings) -> Architecture:
    dense = replace(plain_layer(c), window=qwen2.window_in_use(c))
    experts_key = c.spelling("num_local_experts", "num_experts")
    step = c.size("decoder_sparse_step", 1)
    always_dense = {checks.integer(c.op, "mlp_only_layers", i, -1) for i in c.sequence("mlp_only_layers", [])}

    def layer(index: int) -> LayerSpec:
        if index in always_dense or (index + 1) % step or not c.size(experts_key, least=0):
            return dense
        routing = read_routing(c, experts_key, renormalise=c.flag("norm_topk_prob"))
        return replace(dense, inner=c.size("moe_intermediate_size"), routing=routing)

    layers = map(layer, range(count_layers(c)))
    return decoder(c, layers, names=qwen3.NAMES, biased=read_biases(c, "attention_bias"))
