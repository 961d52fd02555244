"""The CPU back end of `quant`: each function returns the steps of one operation."""

from octavo.quant.cpu.decode import decode
from octavo.quant.cpu.epilogue import finish
from octavo.quant.cpu.fingerprint import fingerprint
from octavo.quant.cpu.grouped import grouped, mix
from octavo.quant.cpu.linear import linear
from octavo.quant.cpu.permute import pack, permute
from octavo.quant.cpu.quantize import quantize
from octavo.quant.cpu.rotate import rotate

__all__ = [
    "decode",
    "fingerprint",
    "finish",
    "grouped",
    "linear",
    "mix",
    "pack",
    "permute",
    "quantize",
    "rotate",
]
