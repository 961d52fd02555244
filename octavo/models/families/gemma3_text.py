"""Gemma 3: Gemma 2 with norms of the query and key heads, and mostly windows, which have their own rotary."""

from dataclasses import replace

from octavo.models.architecture import Architecture, LayerSpec
from octavo.models.decoder import head_dim, plain_layer, read_windows
from octavo.models.families import gemma2
from octavo.models.rope import read_rope, without_nulls
from octavo.models.settings import Settings

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": None,
    "rope_theta": 1000000.0,
    "rope_local_base_freq": 10000.0,
}
NAMES = replace(gemma2.NAMES, q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")


def describe(c: Settings) -> Architecture:
    by_type = Settings(c.op, c.mapping("rope_parameters"), {})

    def layer_of_type(kind: str, theta_key: str, scaling: dict[str, object]) -> LayerSpec:
        parameters = {"rope_theta": c.get(theta_key)} | without_nulls(by_type.mapping(kind) | scaling)
        return plain_layer(c, read_rope(c, parameters, head_dim(c)))

    full = layer_of_type("full_attention", "rope_theta", c.mapping("rope_scaling"))
    sliding = layer_of_type("sliding_attention", "rope_local_base_freq", {})
    period = c.size("sliding_window_pattern", 6)
    windows = read_windows(c, c.optional_size("sliding_window"), lambda index: (index + 1) % period != 0)
    return gemma2.gemma(c, [replace(sliding, window=window) if window else full for window in windows], NAMES)
