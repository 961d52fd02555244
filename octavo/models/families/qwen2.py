"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and perhaps some windows."""

from dataclasses import replace

from octavo.models.architecture import Architecture, LayerSpec
from octavo.models.decoder import decoder, plain_layer, read_windows
from octavo.models.settings import Settings

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def window_in_use(c: Settings) -> int | None:
    return c.optional_size("sliding_window") if c.flag("use_sliding_window") else None


def read_layers(c: Settings) -> list[LayerSpec]:
    layer = plain_layer(c)
    windows = read_windows(
        c, window_in_use(c), lambda index: index >= c.size("max_window_layers", 28, least=0)
    )
    return [replace(layer, window=window) for window in windows]


def describe(c: Settings) -> Architecture:
    return decoder(c, read_layers(c), biased=("qkv",))
