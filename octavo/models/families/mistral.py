"""Mistral: Llama with a window, in every layer or in those that layer_types names."""

from dataclasses import replace

from octavo.models.architecture import Architecture
from octavo.models.decoder import decoder, plain_layer, read_windows
from octavo.models.families import llama
from octavo.models.settings import Settings

DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def describe(c: Settings) -> Architecture:
    layer = plain_layer(c)
    windows = read_windows(c, c.optional_size("sliding_window"), lambda index: True)
    return decoder(c, [replace(layer, window=window) for window in windows])
