"""The CUDA back end of `quant`: each function returns the launches of one operation."""

from octavo.quant.cuda import convert, product_kernels
from octavo.quant.cuda.convert import decode, fingerprint, pack, permute, quantize, rotate
from octavo.quant.cuda.product import finish, grouped, linear, mix

KERNELS = [*convert.KERNELS, *product_kernels.KERNELS]

__all__ = [
    "KERNELS",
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
