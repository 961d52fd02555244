"""The CPU back end of `transformer`: each function returns the steps of one operation."""

from octavo.transformer.cpu.choice import choose
from octavo.transformer.cpu.logits import edit, rate
from octavo.transformer.cpu.norm import norm, norm_before

__all__ = ["choose", "edit", "norm", "norm_before", "rate"]
