"""The CUDA back end of `quant`: each function returns the launches of one operation."""

from octavo.quant.cuda import convert, product_kernels
from octavo.quant.cuda.convert import decode, fingerprint, permute, quantize
from octavo.quant.cuda.product import linear

KERNELS = [*convert.KERNELS, *product_kernels.KERNELS]

__all__ = ["KERNELS", "decode", "fingerprint", "linear", "permute", "quantize"]
