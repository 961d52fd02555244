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
STREAMS = 4  # with a prefetch 1 KiB ahead: the fastest of 1 to 8 streams and of 0 to 4 KiB
WIDTH = STREAMS * PANEL


class ReadArgs(NamedTuple):
    words: Ints
    sums: Ints


@Kernel
def read(a: ReadArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    words, run = a.words + first * TASK_WORDS, (last - first) * TASK_WORDS // STREAMS
    total = zeros(1, WIDTH, int32)
    for i in range(0, run, PANEL):
        for stream in range(STREAMS):
            prefetch(words + (stream * run + i + 256))
        total = total + load_panels(words + i, run, WIDTH)
    a.sums[first] = reduce_sum(total)


@cache
def reader():
    """A call that reads BYTES."""
    words = CPU.zeros((BYTES // 4,), np.int32)
    words[:] = 1
    sums = np.zeros(len(words) // TASK_WORDS, np.int32)
    program = CPU.program([Step(read[0], ReadArgs(words, sums), len(sums))])
    program.run()
    assert sums.sum() == len(words)
    return program.run
