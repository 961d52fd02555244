"""The rate at which this machine's threads can read memory and do nothing else."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numba import int32

from octavo.core.cpu.device import CPU
from octavo.core.cpu.jit import Const, Kernel
from octavo.core.cpu.pointers import Pointer, prefetch
from octavo.core.cpu.simd import PANEL, load_panels, reduce_sum, zeros
from octavo.core.cpu.threads import Step
from octavo.core.records import Ints

BYTES = 256 << 20
TASK_WORDS = 16384
STREAMS = 4  # the fastest of 1 to 8
AHEAD = (0, 1024)  # bytes to prefetch: the best on Zen 4, and on Zen 3
WIDTH = STREAMS * PANEL


class ReadArgs(NamedTuple):
    words: Ints
    sums: Ints
    ahead: int


@Kernel
def read(a: ReadArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    words, run = a.words + first * TASK_WORDS, (last - first) * TASK_WORDS // STREAMS
    total = zeros(1, WIDTH, int32)
    for i in range(0, run, PANEL):
        for stream in range(STREAMS):
            prefetch(words + (stream * run + i + a.ahead))
        total = total + load_panels(words + i, run, WIDTH)
    a.sums[first] = reduce_sum(total)


@cache
def _readers():
    words = CPU.zeros((BYTES // 4,), np.int32)
    words[:] = 1
    readers = {}
    for ahead in AHEAD:
        sums = np.zeros(len(words) // TASK_WORDS, np.int32)
        readers[ahead] = CPU.program([Step(read[0], ReadArgs(words, sums, ahead // 4), len(sums))]).run
        readers[ahead]()
        assert sums.sum() == len(words)
    return readers


def contenders(name, unit):
    """The ceiling at each setting, for work that must read `unit` bytes."""
    return {f"{name} | {ahead} ahead": (call, BYTES / unit) for ahead, call in _readers().items()}
