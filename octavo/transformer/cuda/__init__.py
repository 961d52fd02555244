"""The CUDA back end of `transformer`: each function returns the launches of one operation."""

from octavo.core.cuda.launch import Kernel, Launch
from octavo.transformer.args import ArgmaxArgs, NormArgs

_NARROW_NORM, _WIDE_NORM = (Kernel("transformer", "norm_rows", NormArgs, n, n // 4) for n in (64, 512))
_ARGMAX = Kernel("transformer", "argmax", ArgmaxArgs, 1024, 128)
KERNELS = [_NARROW_NORM, _WIDE_NORM, _ARGMAX]


def norm(args: NormArgs) -> list[Launch]:
    return (_NARROW_NORM if args.width <= 256 else _WIDE_NORM).over(
        args.rows * args.sections, args, per_block=1
    )


def argmax(args: ArgmaxArgs) -> list[Launch]:
    return _ARGMAX.over(args.rows, args, per_block=1)
