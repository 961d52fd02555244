"""Launchers of the kernels that change a weight's form."""

from octavo.core.cuda.launch import Kernel, Launch
from octavo.core.dtypes import BITS
from octavo.quant.args import DecodeArgs, FingerprintArgs, PermuteArgs, QuantizeArgs
from octavo.quant.layouts import PANEL

_QUANTIZE = Kernel("quant", "quantize", QuantizeArgs, 128)
_PERMUTE = {
    bits: Kernel("quant", "permute", PermuteArgs, 256, defines=(("BITS", bits),)) for bits in (4, 8, 16, 32)
}
_DECODE = {code: Kernel("quant", "decode", DecodeArgs, 256, defines=(("CODE", code),)) for code in BITS}
_FINGERPRINT = Kernel("quant", "fingerprint", FingerprintArgs, 256)
KERNELS = [_QUANTIZE, *_PERMUTE.values(), *_DECODE.values(), _FINGERPRINT]


def quantize(args: QuantizeArgs) -> list[Launch]:
    return _QUANTIZE.over(args.n * args.groups * PANEL if args.k else 0, args)


def permute(args: PermuteArgs, bits: int) -> list[Launch]:
    return _PERMUTE[bits].over(args.n * args.k, args)


def decode(args: DecodeArgs, code: int) -> list[Launch]:
    return _DECODE[code].over(args.rows * args.weight.k, args)


def fingerprint(args: FingerprintArgs) -> list[Launch]:
    return _FINGERPRINT.over(args.size, args, per_block=32768)
