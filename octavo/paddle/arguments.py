"""Arguments that several of Paddle's operators share, checked and put in the kernels' terms."""

import numpy as np

from octavo.attention.args import NO_ROPE, Rope
from octavo.attention.rows import MAX_TOKENS
from octavo.core import checks
from octavo.core.dispatch import Call, host_integers
from octavo.core.dtypes import FLOATS, DType
from octavo.core.indices import IntegersLike
from octavo.core.records import Array, ArrayLike

HIDDEN = 1e9  # what Paddle subtracts from a score where a bool or integer mask is 0


def refuse(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{op}: {name} is not supported and must be None; got {type(value).__name__}")


def precision_for(dtype: DType) -> str:
    """The error of "fast" vanishes in the rounding of a 16-bit result, and would show in a wider one."""
    return "fast" if dtype.itemsize == 2 else "exact"


def column(
    op: str, name: str, value: IntegersLike, rows: int, least: int = 0, most: int = MAX_TOKENS
) -> np.ndarray:
    """Integers in host memory. Paddle shapes them as (rows,) or as (rows, 1)."""
    array = host_integers(op, name, value, least, most)
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{op}: {name} must have shape ({rows},) or ({rows}, 1); got {array.shape}")
    return array.reshape(rows)


def check_room(op: str, past: np.ndarray, counts: np.ndarray, capacity: int) -> None:
    for row in np.flatnonzero(past + counts > capacity)[:1]:
        raise ValueError(
            f"{op}: {counts[row]} new tokens at position {past[row]} overflow a cache of {capacity}"
        )


def additive_mask(call: Call, name: str, value: ArrayLike, shape: tuple[int, int, int, int]) -> Array:
    """A float mask for (batch, n_heads, queries, keys), without the queries and keys that it has to spare."""
    mask = call.array(name, value)
    batch, n_heads, queries, keys = shape
    if mask.dtype not in FLOATS and mask.dtype.kind not in "biu":
        raise TypeError(f"{call.op}: {name} must be float, bool or integer; got {mask.dtype}")
    if not (
        mask.ndim == 4
        and mask.shape[0] in (1, batch)
        and mask.shape[1] in (1, n_heads)
        and (mask.shape[2] == 1 or mask.shape[2] >= queries)
        and mask.shape[3] >= keys
    ):
        raise ValueError(
            f"{call.op}: {name} must cover (batch, heads, queries, keys) = {shape}; got {mask.shape}"
        )
    mask = mask[:, :, :queries, :keys]
    return mask if mask.dtype in FLOATS else (mask.astype(np.float32) - 1) * HIDDEN


def pair_distance(op: str, head_dim: int, sections: int, neox: bool) -> int:
    """How far apart the two channels of a rotated pair are."""
    unit = 2 * sections if neox else 2
    if head_dim % unit:
        raise ValueError(
            f"{op}: this rotation needs a head size that is a multiple of {unit}; got {head_dim}"
        )
    return head_dim // unit if neox else 1


def token_rope(
    call: Call, name: str, value: ArrayLike, sections: int, neox: bool, shape: tuple[int, int, int]
) -> Rope:
    """From cosines and sines for (batch, tokens, head_dim). A token's position is `row * tokens + token`."""
    op, (batch, tokens, head_dim) = call.op, shape
    sections = checks.integer(op, "rotary_emb_dims", sections, 0, 2)
    neox = checks.flag(op, "use_neox_rotary_style", neox)
    if not sections:
        return NO_ROPE
    if value is None:
        raise ValueError(f"{op}: rotary_emb_dims={sections} needs {name}; got None")
    given = call.floats(name, value)
    if given.shape not in ((2, batch, 1, tokens, head_dim), (2, 1, 1, tokens, head_dim)):
        raise ValueError(f"{op}: {name} must have shape {(2, batch, 1, tokens, head_dim)}; got {given.shape}")
    table = call.device.empty((batch, tokens, 2, head_dim), np.float32)
    table[...] = given[:, :, 0].transpose(1, 2, 0, 3)
    half = pair_distance(op, head_dim, sections, neox)
    return Rope(table.reshape(batch * tokens, 2, head_dim), head_dim, half)
