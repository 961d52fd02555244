"""The CUDA back end of `transformer`: each function returns the launches of one operation."""

from octavo.core.cuda.launch import Kernel, Launch
from octavo.transformer.args import NormArgs
from octavo.transformer.cuda.choice import CHOICE_KERNELS, choose

_NARROW_NORM, _WIDE_NORM = (Kernel("transformer", "norm_rows", NormArgs, n, n // 4) for n in (64, 512))
KERNELS = [_NARROW_NORM, _WIDE_NORM, *CHOICE_KERNELS]

__all__ = ["KERNELS", "choose", "norm"]


def norm(args: NormArgs) -> list[Launch]:
    return (_NARROW_NORM if args.width <= 256 else _WIDE_NORM).over(
        args.rows * args.sections, args, per_block=1
    )
