"""Bias, activation, gate and residual, applied to a block of sums while it is still in cache."""

from typing import NamedTuple

from numba import float32

from octavo.core.cpu.convert import read_row, write_row
from octavo.core.cpu.jit import Const, Kernel, function, inline
from octavo.core.cpu.pointers import Pointer, address_of, cast
from octavo.core.cpu.simd import PANEL, Tile, fma, load, maximum, store
from octavo.core.cpu.threads import Step
from octavo.core.cpu.vmath import normal_cdf, sigmoid
from octavo.core.records import Array, Matrix, matrix
from octavo.quant.args import GEGLU, GEGLU_TANH, GELU, GELU_TANH, RELU, SWIGLU, Epilogue

TANH_SLOPE = 1.5957691216057308  # 2 sqrt(2 / pi): (1 + tanh(u)) / 2 is sigmoid(2u)
WINDOW = 4096


class FinishArgs(NamedTuple):
    sums: Matrix
    epilogue: Epilogue


def finish(sums: Array, epilogue: Epilogue) -> list[Step]:
    """A task is a row."""
    args = FinishArgs(matrix(sums), epilogue)
    return [Step(finish_rows[0], args, len(sums), least=1 + 8192 // epilogue.width)]


@inline
def _activate(x: Tile, activation: int) -> Tile:
    if activation == RELU:
        return maximum(x, 0.0)
    if activation == GELU or activation == GEGLU:  # noqa: SIM109 (Numba would build the tuple)
        return x * normal_cdf(x)
    if activation == GELU_TANH or activation == GEGLU_TANH:  # noqa: SIM109
        return x * sigmoid(x * fma(x * x, 0.044715 * TANH_SLOPE, TANH_SLOPE))
    return x * sigmoid(x)


@inline
def add_terms(sums: Pointer, terms: Pointer, count: int) -> None:
    for i in range(0, count, PANEL):
        store(sums + i, load(sums + i, PANEL) + load(terms + i, PANEL))


@function
def finish_row(
    e: Epilogue, row: int, col: int, count: int, sums: Pointer, up: Pointer, spare: Pointer
) -> None:
    """Write out[row, col : col + count]. `up` holds the sums that a gate multiplies."""
    gated = e.activation >= SWIGLU
    if address_of(e.bias.data):
        for half in range(1 + gated):
            read_row(e.bias, 0, half * e.width + col, count, spare)
            add_terms(up if half else sums, spare, count)
    if e.activation:
        for i in range(0, count, PANEL):
            y = _activate(load(sums + i, PANEL), e.activation)
            store(sums + i, y * load(up + i, PANEL) if gated else y)
    if address_of(e.residual.data):
        read_row(e.residual, row, col, count, spare)
        for i in range(0, count, PANEL):
            store(sums + i, fma(load(spare + i, PANEL), e.residual_scale, load(sums + i, PANEL)))
    write_row(e.out, row, col, count, sums)


@Kernel
def finish_rows(a: FinishArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    e = a.epilogue
    sums = cast(scratch, float32)
    for row in range(first, last):
        for col in range(0, e.width, WINDOW):
            count = min(WINDOW, e.width - col)
            for half in range(1 + (e.activation >= SWIGLU)):
                read_row(a.sums, row, half * e.width + col, count, sums + half * WINDOW)
            finish_row(e, row, col, count, sums, sums + WINDOW, sums + 2 * WINDOW)
