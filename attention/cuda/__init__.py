"""The CUDA back end of `attention`: each function returns the launches of one operation."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from octavo.attention.args import MAX_HEAD_DIM, META_WORDS, AttendArgs, Extent, MergeArgs, Pool
from octavo.attention.cuda import tokens
from octavo.attention.cuda.tokens import append, describe, rotate
from octavo.core.cuda.launch import SHARED_LIMITS, TENSOR_CORES, Kernel, Launch
from octavo.core.device import Workspace
from octavo.core.dtypes import BF16, BITS, F16, I8
from octavo.core.records import Floats

__all__ = ["KERNELS", "append", "attend", "describe", "merge", "rotate"]

DIMS = (64, 128, 256)
BAND = FMA_ROWS = 16
SHORTEST_SPAN = 128
MOST_RESIDENT = 8  # decode blocks that a multiprocessor has registers for, each with a tile in flight


class PlanArgs(NamedTuple):
    call: AttendArgs
    rows: int
    blocks: int
    splits: int
    span: int
    parts: Floats


class _Variant(NamedTuple):
    dtype: int
    dim: int
    int8: bool
    adjusted: bool  # whether there is a soft cap, ALiBi or a mask
    decode: bool


def _tensor_core_kernel(v: _Variant) -> tuple[Kernel, int]:
    """The kernel, and its rows. Two bands a warp halve the reads of shared memory, where registers allow."""
    warps = 1 if v.decode else 4
    bands = 1 if v.decode or v.dim == 256 or v.int8 or v.adjusted else 2
    keys = 32 if v.dim == 256 or v.adjusted else 48 if (v.dim, bands) == (128, 2) else 64  # without spills
    rows, key_bytes = warps * bands * BAND, v.dim * (1 if v.int8 else 2) + 16
    shared = rows * (2 * v.dim + 16) + keys * (2 * key_bytes + 32 + 8 * META_WORDS)
    defines = {
        "DTYPE": v.dtype,
        "DIM": v.dim,
        "INT8": int(v.int8),
        "ADJUSTED": int(v.adjusted),
        "BANDS": bands,
        "KEYS": keys,
    }
    return Kernel(
        "attention", "attend_mma", PlanArgs, 32 * warps, shared, tuple(defines.items()), TENSOR_CORES
    ), rows


_BOTH = (False, True)
_MMA = {
    v: _tensor_core_kernel(v) for v in map(_Variant._make, product((F16, BF16), DIMS, _BOTH, _BOTH, _BOTH))
}
_FMA = Kernel(
    "attention",
    "attend_fma",
    PlanArgs,
    128,
    4 * (FMA_ROWS * MAX_HEAD_DIM + 32 * (MAX_HEAD_DIM + 1)),
    (("ROWS", FMA_ROWS),),
)
_FOLD = Kernel("attention", "fold", PlanArgs, 128)
_MERGE = Kernel("attention", "merge", MergeArgs, 256)
KERNELS = [*(kernel for kernel, _ in _MMA.values()), _FMA, _FOLD, _MERGE, *tokens.KERNELS]


def merge(args: MergeArgs) -> list[Launch]:
    return _MERGE.over(args.rows * args.head_dim, args)


def _kernel_for(gpu: Any, args: AttendArgs, rows: int) -> tuple[Kernel, int]:
    store, scoring, dtype = args.store, args.scoring, args.q.dtype

    def in_chunks(pool: Pool) -> bool:
        """Whether cp.async can copy it, 16 aligned bytes at a time."""
        size = BITS[pool.dtype] // 8
        edges = gpu.address(pool.data) | pool.page_stride | pool.head_stride | pool.token_stride
        return pool.dim_stride == size and (edges | (0 if store.padded else store.head_dim * size)) % 16 == 0

    same_type = dtype in (F16, BF16) and store.k.dtype in (dtype, I8)
    if gpu.arch < TENSOR_CORES or not (same_type and in_chunks(store.k) and in_chunks(store.v)):
        return _FMA, FMA_ROWS
    adjusted = bool(scoring.softcap) or scoring.slopes is not None or scoring.mask.data is not None
    dim = next(dim for dim in DIMS if store.head_dim <= dim)
    return _MMA[_Variant(dtype, dim, store.k.dtype == I8, adjusted, decode=rows <= 2 * BAND)]


def _resident(gpu: Any, kernel: Kernel) -> int:
    """The blocks that a multiprocessor holds. CUDA adds 1 KiB to the shared memory of each."""
    kib = SHARED_LIMITS.get(gpu.arch, SHARED_LIMITS[86]) + 1
    return min(1024 * kib // (kernel.shared_bytes + 1024), MOST_RESIDENT)


def attend(workspace: Workspace, args: AttendArgs, extent: Extent) -> list[Launch]:
    gpu: Any = workspace.device
    rows, pairs = extent.queries * args.group, extent.batch * args.store.n_kv_heads
    kernel, height = _kernel_for(gpu, args, rows)
    blocks, window = -(-rows // height), args.scoring.window
    keys = min(extent.keys, window + extent.queries) if window else extent.keys
    wanted = gpu.multiprocessors * (_resident(gpu, kernel) if kernel.threads == 32 else 1) // (pairs * blocks)
    span = max(1 << (keys // max(wanted, 1)).bit_length(), SHORTEST_SPAN)
    if wanted < 2 or keys <= span:
        return kernel.over(pairs * blocks, PlanArgs(args, rows, blocks, 1, 0, None), per_block=1)
    splits = -(-keys // span) + (keys < extent.keys)  # a window need not start on a multiple of the span
    parts = workspace.array("attention parts", (pairs, splits, rows, 2 + args.store.head_dim), np.float32)
    plan = PlanArgs(args, rows, blocks, splits, span, parts)
    return kernel.over(pairs * blocks * splits, plan, per_block=1) + _FOLD.over(
        pairs * rows, plan, per_block=1
    )
