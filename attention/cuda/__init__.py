"""The CUDA back end of `attention`: each function returns the launches of one operation."""

from octavo.attention.args import MergeArgs
from octavo.attention.cuda import attending, tokens
from octavo.attention.cuda.attending import append_before, attend
from octavo.attention.cuda.tokens import append, describe, rotate
from octavo.core.cuda.launch import Kernel, Launch

__all__ = ["KERNELS", "append", "append_before", "attend", "describe", "merge", "rotate"]

_MERGE = Kernel("attention", "merge", MergeArgs, 256)
KERNELS = [*attending.KERNELS, *tokens.KERNELS, _MERGE]


def merge(args: MergeArgs) -> list[Launch]:
    return _MERGE.over(args.rows * args.head_dim, args)
