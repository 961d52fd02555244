"""A 64-bit fingerprint of memory, at the speed of reading it. A task is a run of words."""

from numba import int64, uint64

from octavo.core.cpu.jit import Const, Kernel, inline
from octavo.core.cpu.pointers import Pointer, atomic_add, cast
from octavo.core.cpu.threads import Step
from octavo.quant.args import MIX_POSITION, MIX_WORD, FingerprintArgs

RUN = 8192  # words


def fingerprint(args: FingerprintArgs) -> list[Step]:
    return [Step(mix_words[0], args, args.size // (8 * RUN) + 1)]


@inline
def _mix(word: int, position: int) -> int:
    """One-to-one in `word`."""
    x = (word ^ (position + 1) * MIX_POSITION) * MIX_WORD
    x = (x ^ int64(uint64(x) >> uint64(32))) * MIX_WORD
    return x ^ int64(uint64(x) >> uint64(32))


@Kernel
def mix_words(a: FingerprintArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    """Add the mixed words of some runs to `total`. The last task also takes the bytes that are left over."""
    words = cast(a.data, int64)
    whole = a.size // 8
    total = 0
    for i in range(first * RUN, min(last * RUN, whole)):
        total += _mix(words[i], i)
    if last * RUN > whole:
        for i in range(8 * whole, a.size):
            total += _mix(a.data[i] + 0, i)
    atomic_add(a.total, total)
