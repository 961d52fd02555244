"""Qwen3: Qwen2 with a norm of each query and key head in place of the biases."""

from octavo.models.architecture import Architecture, Names
from octavo.models.decoder import decoder, read_biases
from octavo.models.families import qwen2
from octavo.models.settings import Settings

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
NAMES = Names(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")


def describe(c: Settings) -> Architecture:
    return decoder(c, qwen2.read_layers(c), names=NAMES, biased=read_biases(c, "attention_bias"))
