"""The argument records that both back ends share. `cuda/args.cuh` mirrors them."""

from typing import NamedTuple

from octavo.core.records import Floats, Ints, Matrix

COPY, RMS, LAYER = range(3)  # COPY only converts the dtype


class NormArgs(NamedTuple):
    """Each row of `out` is `sections` runs of `width`, normalised one by one. `out` may be `x`."""

    x: Matrix
    out: Matrix
    weight: Matrix
    bias: Matrix
    picks: Ints  # the row of x for each row of out; without it, the same row
    rows: int
    sections: int
    width: int
    kind: int
    eps: float


class ArgmaxArgs(NamedTuple):
    """The first index of each row's maximum; -1 if the row has NaN or the maximum is infinite."""

    x: Floats
    out: Ints
    rows: int
    width: int
