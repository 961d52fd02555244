"""Choosing the product's kernel, and dividing the work among its blocks."""

from typing import Any, NamedTuple

import numpy as np

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cuda.launch import TENSOR_CORES, Kernel, Launch
from octavo.core.device import Workspace
from octavo.core.dtypes import BF16, BITS, CODES, F32, FLOAT32
from octavo.core.records import Array, Matrix, matrix
from octavo.quant.args import SWIGLU, Epilogue, Packed
from octavo.quant.cuda import product_kernels as kernels
from octavo.quant.cuda.product_kernels import TILE_K, InputNorm, ProductArgs, StreamShape
from octavo.quant.layouts import PANEL

MEETING_COUNTERS = 3  # for each column block: see meeting.cuh
PREFETCHED_STAGES = 6  # that a streaming block asks L2 for before the previous kernel has ended


class Product(NamedTuple):
    """One product to be planned. The kernels can read `x` in place."""

    workspace: Workspace
    x: Array
    weight: Packed
    code: int
    epilogue: Epilogue

    @property
    def gpu(self) -> Any:
        return self.workspace.device

    @property
    def tiles(self) -> int:
        return ceil_div(self.weight.k, TILE_K)

    def divided(self, columns: int, splits: int, unit: int = 1, adds_splits: bool = False) -> ProductArgs:
        """The arguments for blocks of `columns`, with k in at most `splits` runs of whole `unit`s of tiles.

        A kernel that `adds_splits` needs no linear_finish after it.
        """
        weight, epilogue, m = self.weight, self.epilogue, len(self.x)
        split_tiles = round_up(max(ceil_div(self.tiles, max(splits, 1)), 1), unit)
        splits = max(ceil_div(self.tiles, split_tiles), 1)
        gated = epilogue.activation >= SWIGLU
        partners_apart = gated and epilogue.width % PANEL != 0  # in different lanes of their panels
        finishes = not partners_apart and (adds_splits or splits == 1)
        paired = gated and finishes
        column_blocks = (
            ceil_div(epilogue.width, max(columns // 2, PANEL)) if paired else ceil_div(weight.n, columns)
        )
        sums = counters = None
        if splits > 1 or not finishes:
            sums = self.workspace.array("sums", (splits, m, weight.n), np.float32)
            counters = self.workspace.counters(MEETING_COUNTERS * column_blocks) if finishes else None
        group_bits = weight.group.bit_length() - 1 if weight.groups > 1 else 31
        return ProductArgs(
            self.x, self.x.strides[0], m, weight, epilogue, sums, counters,
            splits, split_tiles, column_blocks, paired, group_bits,
        )  # fmt: skip


def linear(
    workspace: Workspace, x: Array, weight: Packed, code: int, epilogue: Epilogue, exact: bool
) -> list[Launch]:
    gpu: Any = workspace.device
    (m, k), dtype = x.shape, CODES[x.dtype]
    if exact or gpu.arch < TENSOR_CORES or k == 0 or (code, dtype) not in kernels.TENSOR_CORE_TYPES:
        dtype = F32

    launches = []
    aligned = k % 8 == 0 and x.strides[1] == x.dtype.itemsize and (gpu.address(x) | x.strides[0]) % 16 == 0
    if not aligned or CODES[x.dtype] != dtype:
        staged = workspace.array("staged", (m, round_up(k, 8)), FLOAT32 if dtype == F32 else x.dtype)
        args = kernels.StageArgs(matrix(x), matrix(staged), m, k, staged.shape[1])
        launches += kernels.STAGE.over(staged.size, args)
        x = staged

    product = Product(workspace, x, weight, code, epilogue)
    if dtype == F32:
        return launches + _in_blocks(product, kernels.fma_kernel(code), PANEL, kernels.FMA_TOKENS, 32)
    if shape := _stream_shape(product):
        return launches + _streamed(product, shape)
    # At 128 tokens the kernel would spill. The taller tile serves unless it wastes more.
    tokens = 112 if weight.group > 32 and 8 * round_up(m, 112) <= 9 * round_up(m, 64) else 64
    return launches + _in_blocks(
        product, kernels.tiled_kernel(code, dtype, tokens), kernels.TILED_COLUMNS, tokens, 8
    )


def with_norm(device: Any, launches: list[Launch], norm: InputNorm) -> list[Launch] | None:
    """A product's launches, changed to take `norm` in place of x; None if its kernel cannot."""

    def moves_in_quads(array: Matrix) -> bool:
        if array.data is None:
            return True
        aligned = (device.address(array.data) | array.row_stride) % 16 == 0
        return aligned and array.dtype <= BF16 and 8 * array.col_stride == BITS[array.dtype]

    kernel, blocks, args = launches[0]
    if not isinstance(args, ProductArgs) or not dict(kernel.defines).get("RESIDENT_BYTES"):
        return None
    if args.m > kernel.threads // 32 or not all(map(moves_in_quads, norm[:3])):  # a row needs a warp
        return None
    # The kernel sums squares in float32, where tiny ones vanish.
    if norm.rows.dtype != F32 or norm.eps < 1e-30:
        return None
    return [Launch(kernel, blocks, args._replace(norm=norm)), *launches[1:]]


def _launches(kernel: Kernel, blocks: int, args: ProductArgs) -> list[Launch]:
    launches = kernel.over(blocks, args, per_block=1)
    if args.sums is not None and args.counters is None:
        launches += kernels.FINISH.over(args.m * args.epilogue.width, args)
    return launches


def _in_blocks(
    product: Product, kernel: Kernel, columns: int, tokens: int, fewest_tiles: int
) -> list[Launch]:
    """A block for each tile of the output. k is split until the GPU is full, down to `fewest_tiles`."""
    token_blocks = ceil_div(len(product.x), tokens)
    blocks = ceil_div(product.weight.n, columns) * token_blocks
    args = product.divided(columns, min(product.gpu.multiprocessors // blocks, product.tiles // fewest_tiles))
    return _launches(kernel, args.column_blocks * args.splits * token_blocks, args)


def _stream_shape(product: Product) -> StreamShape | None:
    m = len(product.x)
    x_bytes = m * (2 * TILE_K * product.tiles + kernels.X_PADDING)
    for shape in kernels.STREAM_SHAPES[BITS[product.code]]:
        if m <= shape.tokens and (not shape.resident_bytes or x_bytes <= shape.resident_bytes):
            return shape
    return None


def _streamed(product: Product, shape: StreamShape) -> list[Launch]:
    column_blocks = ceil_div(product.weight.n, PANEL * shape.panels)
    splits = min(product.gpu.multiprocessors // column_blocks, product.tiles // max(4 * shape.stage_tiles, 8))
    args = product.divided(PANEL * shape.panels, splits, shape.stage_tiles, adds_splits=True)
    kernel = kernels.stream_kernel(product.code, CODES[product.x.dtype], shape)
    # A persistent grid has a block on every multiprocessor, idle or not: a free one would take two blocks of
    # the next kernel, and finish it late.
    blocks = product.gpu.multiprocessors if shape.tokens <= 16 else args.column_blocks * args.splits
    return _launches(kernel, blocks, args._replace(prefetched_stages=PREFETCHED_STAGES))
