"""Rotating tokens by their positions, for `Rotary` itself. A task is one token, with all its heads."""

from numba import float32, int64

from octavo.attention.args import RotateArgs
from octavo.attention.cpu.access import head_at, read_rotated
from octavo.core.cpu.convert import write_floats
from octavo.core.cpu.jit import Const, Kernel
from octavo.core.cpu.pointers import Pointer, cast
from octavo.core.cpu.threads import Step


def rotate(args: RotateArgs) -> list[Step]:
    """On the CPU, the positions are int64 and have been checked."""
    return [Step(rotate_tokens[0], args, args.tokens, least=1 + 4096 // (args.n_heads * args.head_dim))]


@Kernel
def rotate_tokens(a: RotateArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    values = cast(scratch, float32)
    for token in range(first, last):
        position = cast(a.positions.data + token * a.positions.stride, int64)[0]
        for head in range(a.n_heads):
            read_rotated(a.x, head_at(a.x, 0, token, head), a.head_dim, a.rope, position, values)
            write_floats(head_at(a.out, 0, token, head), a.out.dtype, a.out.dim_stride, a.head_dim, values)
