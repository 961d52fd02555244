"""Launchers of the kernels that change a weight's form."""

from octavo.core.arithmetic import round_up
from octavo.core.cuda.launch import Kernel, Launch
from octavo.core.dtypes import BITS
from octavo.quant.args import RUN, DecodeArgs, FingerprintArgs, PermuteArgs, QuantizeArgs, RotateArgs
from octavo.quant.layouts import PANEL

_QUANTIZE = Kernel("quant", "quantize", QuantizeArgs, 128)
_ROTATE = Kernel("quant", "rotate", RotateArgs, 256)
_PERMUTE = {
    bits: Kernel("quant", "permute", PermuteArgs, 256, defines=(("BITS", bits),)) for bits in BITS.values()
}
_DECODE = {code: Kernel("quant", "decode", DecodeArgs, 256, defines=(("CODE", code),)) for code in BITS}
_FINGERPRINT = Kernel("quant", "fingerprint", FingerprintArgs, 256)
KERNELS = [_QUANTIZE, _ROTATE, *_PERMUTE.values(), *_DECODE.values(), _FINGERPRINT]


def _quads(rows: int, k: int) -> int:
    """The threads that cover rows in whole runs of the rotation, with four columns each."""
    return rows * round_up(k, RUN) // 4


def quantize(args: QuantizeArgs) -> list[Launch]:
    return _QUANTIZE.over(args.n * args.groups * PANEL if args.k else 0, args)


def rotate(args: RotateArgs) -> list[Launch]:
    return _ROTATE.over(_quads(args.rows, args.k), args)


def permute(args: PermuteArgs, bits: int) -> list[Launch]:
    return _PERMUTE[bits].over(args.n * args.k, args)


pack = permute


def decode(args: DecodeArgs, code: int) -> list[Launch]:
    return _DECODE[code].over(_quads(args.rows, args.weight.k), args)


def fingerprint(args: FingerprintArgs) -> list[Launch]:
    return _FINGERPRINT.over(args.size, args, per_block=32768)
