"""SmolLM3: Llama in which some layers, every fourth by default, have no rotary."""

from dataclasses import replace

from octavo.models.architecture import Architecture
from octavo.models.decoder import count_layers, decoder, plain_layer, read_biases, read_windows
from octavo.models.settings import Settings

DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2000000.0,
    "tie_word_embeddings": True,
}


def describe(c: Settings) -> Architecture:
    n_layers = count_layers(c)
    interval = c.size("no_rope_layer_interval", 4)
    # In spite of its name, no_rope_layers has 1 for a layer with a rotary.
    rotates = c.sequence("no_rope_layers", [(index + 1) % interval != 0 for index in range(n_layers)])
    if len(rotates) < n_layers or any(entry not in (0, 1) for entry in rotates):
        c.refuse(f"no_rope_layers must be 0 or 1 for each of {n_layers} layers; got {rotates}")
    slides = c.flag("use_sliding_window")
    windows = read_windows(c, c.optional_size("sliding_window"), lambda index: slides and not rotates[index])
    layer = plain_layer(c)
    layers = [
        replace(layer, window=window, rope=layer.rope if rotates[index] else None)
        for index, window in enumerate(windows)
    ]
    return decoder(c, layers, biased=read_biases(c, "attention_bias", "mlp_bias"))
