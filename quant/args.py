"""The argument records that both back ends share. `cuda/args.cuh` mirrors them."""

from typing import NamedTuple

from octavo.core.records import Bytes, Floats, Ints, Longs, Matrix
from octavo.quant.layouts import Addressing

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh")
IDENTITY, RELU, GELU, GELU_TANH, SILU, SWIGLU, GEGLU, GEGLU_TANH = range(8)

# How `quantize` chooses a scale: from the largest magnitude; the same with Paddle's codes for a zero scale;
# or by trying each of TRIALS.
NEAREST, PADDLE, SEARCH = range(3)

# How far past the lowest code the search maps a group's extreme value, before clamping. The first twelve
# surround the full range, and the last four clip, which suits long groups. Plain rounding is tried too.
OVERSHOOTS = (*(0.25 * i - 1.25 for i in range(12)), 2.0, 3.0, 4.0, 6.0)

# The rotation multiplies each whole run of columns by these signs, where bit i set makes column i negative,
# and then by Sylvester's Hadamard matrix over 8. Files depend on both numbers.
RUN = 64
SIGNS = 0x2C9277B5E46D1A3B

MAX_REORDERED = 1 << 18  # the most inputs of a weight with an order of columns: a thread holds a row of x
MAX_EXPERTS = 1 << 16


class Scaling(NamedTuple):
    """Scales and offsets: for each panel of 16 rows, each of the format's planes as (entry, row)."""

    data: Bytes
    panel_bytes: int
    scale_dtype: int
    offset_dtype: int
    offsets_at: int  # where a plane starts in a panel's bytes, or 0 if there is none. The scales come first
    block_scales_at: int
    block_offsets_at: int
    zero_points: int
    code_shift: int  # an unsigned format's value is its stored code plus this; otherwise 0


class Packed(NamedTuple):
    """A weight as kernels see it."""

    data: Bytes
    scaling: Scaling
    n: int
    k: int  # stored columns
    group: int  # columns that share a scale; at least k if a row has one
    groups: int
    panel_bytes: int  # in the device's own layout
    table_low: int = 0  # of T4: the int8 values of the stored codes -8 to -1, the first in the lowest byte
    table_high: int = 0  # and those of 0 to 7
    rotated: int = 0
    columns: Ints = None  # the column of x that each stored one meets, or -1 for none. None is the identity


class RotateArgs(NamedTuple):
    """out = x with each whole run of its k columns rotated, or with `inverse`, rotated back."""

    x: Matrix
    out: Matrix
    rows: int
    k: int
    inverse: int


class QuantizeArgs(NamedTuple):
    w: Matrix
    codes: Bytes  # (n, k) int8
    scales: Floats  # (n, groups)
    trials: Floats  # the codes onto which SEARCH maps a group's extreme value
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

    An element is `scale * value + offset` or `scale * (value - offset)`, each operation rounded to float32.
    The row is then rotated back, and stored column c goes to `columns[c]`.

    Only a GPU takes ids that the host has not checked. They are `caller_id_bytes` wide, and any that is not a
    row of the weight gives NaN.
    """

    weight: Packed
    at: Addressing
    ids: Ints
    out: Matrix
    rows: int
    scaled: int  # 0 writes the stored, signed codes, in their stored order and basis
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


class Routing(NamedTuple):
    """Which of a stack of weights each pair of a token and a slot is multiplied by.

    Pair p is slot p % top of token p // top, and gives row p of the product. A pair whose index is not in the
    stack gives a row of NaN: only a model's or a captured call's indices escape the host's check.
    """

    addresses: Longs  # (experts, 3): each weight's `data`, `scaling.data` and `columns`
    experts: int
    indices: Ints  # (pairs,)
    pairs: int
    pairs_per_row: int  # pair p reads row p // pairs_per_row of x


class MixArgs(NamedTuple):
    """out[t] = the sum over slots s, in order, of gates[t, s] * rows[t * top + s], plus any residual[t]."""

    rows: Floats  # (tokens * top, width)
    gates: Matrix
    residual: Matrix
    out: Matrix
    tokens: int
    top: int
    width: int
