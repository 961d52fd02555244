"""The launches that cap, edit and rate rows of logits."""

from octavo.core.arithmetic import ceil_div
from octavo.core.cuda.launch import Kernel, Launch
from octavo.transformer.args import CapArgs, EditArgs, RatingArgs

CHUNK = 2048  # the logits that a block edits

_CAP = Kernel("transformer", "cap_logits", CapArgs, 256)
_EDIT = Kernel("transformer", "edit_logits", EditArgs, 256, defines=(("CHUNK", CHUNK),))
_RATE = Kernel("transformer", "rate_tokens", RatingArgs, 512, 128)
LOGITS_KERNELS = [_CAP, _EDIT, _RATE]


def cap(args: CapArgs) -> list[Launch]:
    return _CAP.over(args.size, args)


def edit(args: EditArgs) -> list[Launch]:
    return _EDIT.over(args.rows * ceil_div(args.width, CHUNK), args, per_block=1)


def rate(args: RatingArgs) -> list[Launch]:
    return _RATE.over(args.rows, args, per_block=1)
