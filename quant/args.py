"""The argument records that both back ends share. `cuda/args.cuh` mirrors them."""

from typing import NamedTuple

from octavo.core.records import Bytes, Floats, Ints, Longs, Matrix
from octavo.quant.layouts import Addressing

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu")
IDENTITY, RELU, GELU, GELU_TANH, SILU, SWIGLU, GEGLU = range(7)

# How `quantize` chooses a scale: from the largest magnitude; the same with Paddle's codes for a zero scale;
# or by trying each of TRIALS.
NEAREST, PADDLE, SEARCH = range(3)

# The codes onto which the search maps a group's extreme value, before clamping to -8..7. The first is plain
# rounding, the next twelve surround the full range, and the last four clip, which suits long groups.
TRIALS = (7.0, *(-6.75 - 0.25 * i for i in range(12)), -10.0, -11.0, -12.0, -14.0)


class Packed(NamedTuple):
    """A weight as kernels see it."""

    data: Bytes
    scales: Floats  # (panel, group, 16)
    n: int
    k: int
    group: int  # columns that share a scale; at least k if a row has one
    groups: int
    panel_bytes: int  # in the device's own layout


class QuantizeArgs(NamedTuple):
    w: Matrix
    codes: Bytes  # the plain layout
    scales: Floats  # (n, groups)
    trials: Floats
    n_trials: int
    n: int
    k: int
    group: int
    groups: int
    bits: int
    scale_dtype: int
    rule: int


class PermuteArgs(NamedTuple):
    source: Bytes
    source_at: Addressing
    target: Bytes  # zeros
    target_at: Addressing
    n: int
    k: int


class DecodeArgs(NamedTuple):
    """out[i] = weight[ids[i]], or += with `add`. Without ids it is row i; a negative id gives zeros.

    Only a GPU takes ids that the host has not checked. They are `caller_id_bytes` wide, and any that is not a
    row of the weight gives NaN.
    """

    weight: Packed
    at: Addressing
    ids: Ints
    out: Matrix
    rows: int
    scaled: int  # 0 writes the bare codes
    add: int
    caller_id_bytes: int = 0


MIX_POSITION, MIX_WORD = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9  # odd, with well-spread bits


class FingerprintArgs(NamedTuple):
    data: Bytes  # aligned to 8
    size: int
    total: Longs  # starts at 0


class Epilogue(NamedTuple):
    """out = activation(sums + bias) + residual_scale * residual."""

    out: Matrix
    bias: Matrix
    residual: Matrix
    residual_scale: float
    activation: int
    width: int  # of out: n, or n / 2 when gated
