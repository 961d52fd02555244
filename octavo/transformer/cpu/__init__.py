"""The CPU back end of `transformer`: each function returns the steps of one operation."""

from octavo.transformer.cpu.choice import choose
from octavo.transformer.cpu.logits import cap, edit, rate
from octavo.transformer.cpu.norm import norm
from octavo.transformer.cpu.routing import route
from octavo.transformer.cpu.staged_norm import norm_before

__all__ = ["cap", "choose", "edit", "norm", "norm_before", "rate", "route"]
