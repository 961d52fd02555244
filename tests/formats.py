"""Weights in every kind of format, each with the matrix that it means, worked out in float64."""

import ml_dtypes  # noqa: F401 (it gives NumPy the name "bfloat16")
import numpy as np

from octavo.core.device import device_named
from octavo.quant.format import Format
from octavo.quant.parts import Parts, assemble

TABLE = (-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127)

# Between them these have every kind of code, of scale and of offset, and every group size.
FORMATS = {
    "rotated8": Format(8, 64, "float16", rotated=True),
    "rotated4": Format(4, 128, "float16", rotated=True),
    "row5": Format(5, None, "bfloat16", rotated=True),
    "offsets5": Format(5, 16, "float16", "float16", unsigned=True),
    "offsets8": Format(8, 32, "float32", "bfloat16"),
    "levels4": Format(4, 32, "int8", "uint8", unsigned=True),
    "levels6": Format(6, 16, "int8"),
    "zeros4": Format(4, 64, "float16", "uint8", zero_points=True, unsigned=True),
    "zeros6": Format(6, None, "float32", "float32", zero_points=True, unsigned=True),
    "table": Format(4, 32, "bfloat16", table=TABLE),
}


def rotation(k):
    """The (k, k) matrix R such that a row x is stored as R @ x."""
    index = np.arange(64)
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index)
    signs = np.array([-1 if 0x2C9277B5E46D1A3B >> i & 1 else 1 for i in range(64)])
    whole = np.eye(k)
    for at in range(0, k - 63, 64):
        whole[at : at + 64, at : at + 64] = hadamard * signs / 8
    return whole


def random_parts(rng, format, n, k, reordered=False):
    groups = -(-k // format.group_size) if format.group_size else 1
    half = 1 << format.bits - 1
    unsigned = format.unsigned or format.table is not None
    codes = rng.integers(-half, half, (n, k)) + half * unsigned
    size = 1 / (128 if format.table else half) / max(k, 1) ** 0.5
    blocks = (n, -(-k // 256))
    arrays = {"codes": codes.astype(np.uint8 if unsigned else np.int8)}
    if format.scale_dtype == "int8":
        arrays["scales"] = rng.integers(-128, 128, (n, groups)).astype(np.int8)
        arrays["block_scales"] = (rng.standard_normal(blocks) * size / 64).astype(np.float16)
    else:
        arrays["scales"] = (rng.standard_normal((n, groups)) * size).astype(format.scale_dtype)
    if format.zero_points:
        arrays["offsets"] = rng.uniform(0, 2 * half, (n, groups)).astype(format.offset_dtype)
    elif format.offset_dtype == "uint8":
        arrays["offsets"] = rng.integers(0, 256, (n, groups)).astype(np.uint8)
        arrays["block_offsets"] = (rng.standard_normal(blocks) * size * half / 128).astype(np.float16)
    elif format.offset_dtype:
        arrays["offsets"] = (rng.standard_normal((n, groups)) * size * half).astype(format.offset_dtype)
    return Parts(format, **arrays, columns=rng.permutation(k).astype(np.int32) if reordered else None)


def stored_matrix(parts):
    """The elements in their stored order and basis, and the size of the terms that each is the sum of."""
    format = parts.format
    cols = np.arange(parts.codes.shape[1])

    def spread(array, block_array):
        wide = array.astype(np.float64)[:, cols // (format.group_size or len(cols) + 1)]
        return wide if block_array is None else wide * block_array.astype(np.float64)[:, cols // 256]

    values = np.array(format.table)[parts.codes] if format.table else parts.codes
    scales = spread(parts.scales, parts.block_scales)
    if parts.offsets is None:
        return scales * values, abs(scales * values)
    offsets = spread(parts.offsets, parts.block_offsets) * (-scales if format.zero_points else 1)
    return scales * values + offsets, abs(scales) * (1 << format.bits) + abs(offsets)


def stored_basis(parts):
    """The matrix B such that x @ B is x in the stored order and basis."""
    k = parts.codes.shape[1]
    order = np.eye(k) if parts.columns is None else np.eye(k)[:, parts.columns]
    return order @ rotation(k).T if parts.format.rotated else order


def meaning(parts):
    return stored_matrix(parts)[0] @ stored_basis(parts).T


def weight_on(backend, parts):
    return assemble("test", device_named("test", backend.device), parts)


def product_bound(x, parts, precision):
    """Float32 rounding, and half a step of each activation's block, which lies within a run of 128."""
    stored, terms = stored_matrix(parts)
    basis = stored_basis(parts)
    x = x.astype(np.float64)
    bound = 3e-6 * (abs(x) @ abs(basis)) @ terms.T
    if precision == "exact":
        return bound
    staged = abs(x @ basis)
    block = min(parts.format.group_size or 128, 128)
    for at in range(0, staged.shape[-1], block):
        largest = staged[..., at : at + block].max(-1, keepdims=True)
        steps = 254 if precision == "int8" else 65534
        bound += 1.001 * largest / steps * abs(stored[:, at : at + block]).sum(1)
    return bound
