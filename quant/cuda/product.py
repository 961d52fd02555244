"""Choosing and launching the product's kernels."""

from typing import Any, NamedTuple

import numpy as np

from octavo.core.cuda.launch import TENSOR_CORES, Kernel, Launch
from octavo.core.device import Workspace
from octavo.core.dtypes import BF16, BITS, CODES, F16, F32, FLOAT32, I4, I8
from octavo.core.records import Array, Bytes, Floats, Matrix, matrix
from octavo.quant.args import SWIGLU, Epilogue, Packed
from octavo.quant.layouts import K_UNIT, PANEL, round_up

TILE_K = K_UNIT["cuda"]
STREAM_WARPS = 8
TILED_COLUMNS, TILED_STAGES = 128, 3


class ProductArgs(NamedTuple):
    x: Bytes
    x_stride: int
    m: int
    weight: Packed
    epilogue: Epilogue
    sums: Floats
    splits: int
    split_tiles: int
    column_blocks: int
    group_bits: int


class StageArgs(NamedTuple):
    x: Matrix
    out: Matrix
    m: int
    k: int
    padded: int


def _product(code: int, dtype: int, tokens: int) -> Kernel:
    defines = (("CODE", code), ("DTYPE", dtype), ("TOKENS", tokens))
    if tokens <= 16:
        name, threads, shared = "linear_stream", 32 * STREAM_WARPS, 4 * STREAM_WARPS * tokens * PANEL
    else:
        stage = 2 * TILE_K * tokens + TILED_COLUMNS * (TILE_K * BITS[code] // 8 + 8)
        name, threads, shared = (
            "linear_tiled",
            128,
            max(TILED_STAGES * stage, 4 * tokens * (TILED_COLUMNS + 4)),
        )
    kernel = Kernel("quant", name, ProductArgs, threads, shared, defines)
    return kernel if dtype == F32 else kernel._replace(least_arch=TENSOR_CORES)


_TOKENS = (8, 16, 64, 112)  # a block's; at 128 the accumulators and the unpacked weights spill
_PRODUCTS = {(code, F32, 8): _product(code, F32, 8) for code in BITS} | {
    (code, dtype, tokens): _product(code, dtype, tokens)
    for dtype in (F16, BF16)
    for code in (I8, I4, dtype)
    for tokens in _TOKENS
}
_STAGE = Kernel("quant", "stage", StageArgs, 256)
_FINISH = Kernel("quant", "linear_finish", ProductArgs, 256)
KERNELS = [*_PRODUCTS.values(), _STAGE, _FINISH]


def linear(
    workspace: Workspace, x: Array, weight: Packed, code: int, epilogue: Epilogue, exact: bool
) -> list[Launch]:
    gpu: Any = workspace.device
    (m, k), dtype = x.shape, CODES[x.dtype]
    if exact or gpu.arch < TENSOR_CORES or (code, dtype, 16) not in _PRODUCTS:
        dtype, tokens = F32, 8
    else:
        tall = weight.group > 32 and 8 * round_up(m, 112) <= 9 * round_up(m, 64)  # unless it wastes more
        tokens = 8 if m <= 8 else 16 if m <= 16 else 112 if tall else 64
    kernel = _PRODUCTS[code, dtype, tokens]

    launches = []
    aligned = k % 8 == 0 and x.strides[1] == x.dtype.itemsize and (gpu.address(x) | x.strides[0]) % 16 == 0
    if not aligned or CODES[x.dtype] != dtype:
        staged = workspace.array("staged", (m, round_up(k, 8)), FLOAT32 if dtype == F32 else x.dtype)
        launches += _STAGE.over(staged.size, StageArgs(matrix(x), matrix(staged), m, k, staged.shape[1]))
        x = staged

    # Split k until every multiprocessor has work, while each warp keeps enough tiles to hide its latency.
    columns, fewest_tiles = (PANEL, 4 * STREAM_WARPS) if tokens <= 16 else (TILED_COLUMNS, 8)
    column_blocks, token_blocks, tiles = -(-weight.n // columns), -(-m // tokens), -(-k // TILE_K)
    splits = max(min(gpu.multiprocessors // (column_blocks * token_blocks), tiles // fewest_tiles), 1)
    split_tiles = max(-(-tiles // splits), 1)
    splits = max(-(-tiles // split_tiles), 1)
    gated = epilogue.activation >= SWIGLU
    sums = None
    if splits > 1 or (gated and epilogue.width % PANEL):  # or a column's partner is in another lane
        sums = workspace.array("sums", (splits, m, weight.n), np.float32)
    elif gated:
        column_blocks = -(-epilogue.width // max(columns // 2, PANEL))
    group_bits = weight.group.bit_length() - 1 if weight.groups > 1 else 31
    args = ProductArgs(
        x, x.strides[0], m, weight, epilogue, sums, splits, split_tiles, column_blocks, group_bits
    )
    launches += kernel.over(column_blocks * splits * token_blocks, args, per_block=1)
    return launches if sums is None else launches + _FINISH.over(m * epilogue.width, args)
