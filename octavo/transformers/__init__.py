"""Octavo in transformers; see docs/pytorch.md. Importing this registers "octavo" as an extension."""

from transformers import AttentionInterface, AttentionMaskInterface

from octavo.transformers.attending import attend
from octavo.transformers.cache import OctavoCache
from octavo.transformers.masks import make_mask
from octavo.transformers.quantizer import OctavoConfig

__all__ = ["OctavoCache", "OctavoConfig"]

AttentionInterface.register("octavo", attend)
AttentionMaskInterface.register("octavo", make_mask)
