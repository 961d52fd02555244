"""Launchers of the small kernels that come before attention: describing a batch, rotating and appending."""

from typing import NamedTuple

from octavo.attention.args import MAX_HEAD_DIM, AppendArgs, DescribeArgs, RotateArgs
from octavo.core.arithmetic import ceil_div
from octavo.core.cuda.launch import Kernel, Launch

WARP = 32
APPEND_WARPS = 1 << 16  # several times what a GPU holds; beyond this, a warp takes more than one token
HEADS_A_PART = 2048  # of padding, that are worth another block to fill them
MOST_PARTS = 32


class AppendLaunch(NamedTuple):
    call: AppendArgs
    batch: int
    turn: int  # tokens of a sequence that have warps of their own


class DescribeLaunch(NamedTuple):
    call: DescribeArgs
    parts: int  # blocks for each sequence


_APPENDS = {  # by the widest head that each serves
    dim: Kernel("attention", "append", AppendLaunch, 128, 0, (("CHANNELS", dim // WARP),), starts_early=True)
    for dim in (128, 256, MAX_HEAD_DIM)
}
_DESCRIBE = Kernel("attention", "describe", DescribeLaunch, 256, shared_bytes=16, starts_early=True)
_ROTATE = Kernel("attention", "rotate_heads", RotateArgs, 128, starts_early=True)
KERNELS = [*_APPENDS.values(), _DESCRIBE, _ROTATE]


def append(args: AppendArgs, batch: int) -> list[Launch]:
    """One long sequence among many short ones must not cost a warp for each token that the others lack."""
    pairs = batch * args.store.n_kv_heads
    turn = min(args.tokens, max(APPEND_WARPS // max(pairs, 1), 256))
    kernel = next(kernel for dim, kernel in _APPENDS.items() if args.store.head_dim <= dim)
    return kernel.over(WARP * pairs * turn, AppendLaunch(args, batch, turn))


def describe(args: DescribeArgs) -> list[Launch]:
    padded = args.q_lengths.data is not None
    parts = min(ceil_div(args.tokens * args.n_heads + 1, HEADS_A_PART), MOST_PARTS) if padded else 1
    return _DESCRIBE.over(args.batch * parts, DescribeLaunch(args, parts), per_block=1)


def rotate(args: RotateArgs) -> list[Launch]:
    return _ROTATE.over(WARP * args.tokens * args.n_heads, args)
