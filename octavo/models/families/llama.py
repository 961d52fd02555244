"""Llama 1 to 3, and the many models that are published under its name, such as SmolLM2."""

from octavo.models.architecture import Architecture
from octavo.models.decoder import decoder, plain_layer, read_biases, read_windows
from octavo.models.settings import Settings

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def describe(c: Settings) -> Architecture:
    window = c.optional_size("sliding_window") if c.flag("use_sliding_window", True) else None
    windows = read_windows(c, window, lambda index: True)
    biased = read_biases(c, "attention_bias", "mlp_bias")
    model = decoder(c, [plain_layer(c)] * len(windows), biased=biased)
    if any(size and size < model.context for size in windows):
        c.refuse(
            f"sliding_window = {window} is ambiguous for llama, as transformers applies it to an answer but "
            "not to a prompt; remove it, or make the model_type mistral"
        )
    return model
