"""The launches that choose a token for each row of logits. `choice.cuh` says how they divide the work."""

from typing import NamedTuple

import numpy as np

from octavo.core.arithmetic import ceil_div
from octavo.core.cuda.launch import Kernel, Launch
from octavo.core.device import Workspace
from octavo.core.records import Ints, Longs
from octavo.transformer.args import ChoiceArgs

THREADS = 256
CHUNK = 2048  # the logits that a block owns
BINS = 2048
DIGITS = 3  # launches that take a search through the 32 bits of a key
SEARCH_LONGS = 8  # room for a row's `Search`


class ChoiceLaunch(NamedTuple):
    call: ChoiceArgs
    arrivals: Ints  # for each row, the blocks that have finished; zero between launches
    bins: Ints  # for each row, BINS 64-bit weights and as many counts; zero between launches
    parts: Longs  # two for each block
    searches: Longs
    chunks: int  # in a row
    round: int  # the launches of `narrow_search` before this one


def _kernel(name: str, shared_bytes: int) -> Kernel:
    defines = (("CHUNK", CHUNK), ("BINS", BINS))
    return Kernel("transformer", name, ChoiceLaunch, THREADS, shared_bytes, defines, starts_early=True)


_ARGMAX = _kernel("argmax", 256)
_NARROW = _kernel("narrow_search", 256 + 3 * 4 * BINS)
_DRAW = _kernel("draw_token", 256)
CHOICE_KERNELS = [_ARGMAX, _NARROW, _DRAW]


def choose(workspace: Workspace, args: ChoiceArgs, searches: int) -> list[Launch]:
    chunks = ceil_div(args.width, CHUNK)
    blocks = args.rows * chunks
    bin_words = args.rows * 4 * BINS if searches else 0
    zeros = workspace.counters(bin_words + args.rows)
    parts = workspace.array("choice parts", (blocks, 2), np.int64)
    states = workspace.array("choice searches", (args.rows, SEARCH_LONGS), np.int64)
    record = ChoiceLaunch(args, zeros[bin_words:], zeros, parts, states, chunks, 0)
    launches = _ARGMAX.over(blocks, record, per_block=1)
    if args.draws is None:
        return launches
    rounds = searches * DIGITS
    for index in range(rounds):
        launches += _NARROW.over(blocks, record._replace(round=index), per_block=1)
    return launches + _DRAW.over(blocks, record._replace(round=rounds), per_block=1)
