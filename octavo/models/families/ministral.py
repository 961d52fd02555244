"""Ministral: transformers' name for a Mistral whose config has layer_types."""

from octavo.models.families.mistral import DEFAULTS, describe

__all__ = ["DEFAULTS", "describe"]
