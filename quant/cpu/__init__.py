"""The CPU back end of `quant`: each function returns the steps of one operation."""

from octavo.quant.cpu.fingerprint import fingerprint
from octavo.quant.cpu.linear import linear
from octavo.quant.cpu.permute import decode, permute
from octavo.quant.cpu.quantize import quantize

__all__ = ["decode", "fingerprint", "linear", "permute", "quantize"]
