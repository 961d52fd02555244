"""The text model inside a Gemma 3 that can also see images. Its vision tower is left unread."""

from dataclasses import replace

from octavo.models.architecture import Architecture
from octavo.models.families import gemma3_text
from octavo.models.settings import Settings

DEFAULTS = {"tie_word_embeddings": True}
NAMES = replace(
    gemma3_text.NAMES,
    prefixes=("model.", "language_model.", "model."),
    unused=("vision_tower.", "multi_modal_projector."),
)


def describe(c: Settings) -> Architecture:
    # transformers ties the head by the outer config, and does not cap this model's logits.
    outer = {
        "model_type": "gemma3",
        "tie_word_embeddings": c.flag("tie_word_embeddings"),
        "final_logit_softcapping": None,
    }
    text = Settings(f"{c.op}: text_config", c.mapping("text_config") | outer, gemma3_text.DEFAULTS)
    return replace(gemma3_text.describe(text), names=NAMES)
