"""Getting x into the form that a product multiplies, with any norm fused. staging.cuh does the work."""

from typing import Any

import numpy as np

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cuda.launch import Launch
from octavo.core.device import Workspace
from octavo.core.dtypes import BF16, BFLOAT16, BITS, F16, F32, FLOAT16, FLOAT32
from octavo.core.records import Array, Matrix, matrix, pointers
from octavo.quant.args import Packed, Routing
from octavo.quant.cuda.args import Input, InputNorm, ProductArgs, StageArgs
from octavo.quant.cuda.product_kernels import GATHER, STAGE

DTYPES = {F32: FLOAT32, F16: FLOAT16, BF16: BFLOAT16}
STEP = 4096  # the columns that a block stages at a time
MOST_ROWS = 8  # among which it can share them


def _is_aligned(gpu: Any, array: Matrix) -> bool:
    """Whether the rows are contiguous, in a dtype of at most 32 bits, and start on 16 bytes."""
    if array.data is None:
        return True
    aligned = (gpu.address(array.data) | array.row_stride) % 16 == 0
    return aligned and array.dtype <= BF16 and 8 * array.col_stride == BITS[array.dtype]


def moves_in_vectors(gpu: Any, given: Input) -> bool:
    """Whether it needs no gathering, which only a kernel of its own can do."""
    arrays = (given.rows, given.norm.weight, given.norm.bias)
    return given.columns is None and given.k % 8 == 0 and all(_is_aligned(gpu, array) for array in arrays)


def is_needed(gpu: Any, given: Input, dtype: int) -> bool:
    """Whether a product in `dtype` cannot multiply the rows as they are."""
    in_place = moves_in_vectors(gpu, given) and given.rows.dtype == dtype and not given.rotated
    return given.k > 0 and not in_place


def input_of(x: Array, weight: Packed, dtype: int) -> Input:
    rescaled = dtype == F16 and (weight.rotated or x.dtype != FLOAT16)
    return Input(matrix(x), x.shape[1], weight.k, weight.columns, weight.rotated, rescaled)


def staged(workspace: Workspace, given: Input, dtype: int, routing: Routing | None) -> StageArgs:
    """The arguments that stage the rows into the workspace."""
    by_pair = routing is not None and given.columns is not None  # each expert has its own order
    rows = routing.pairs if routing is not None and by_pair else len(given.rows.data)
    padded_k = round_up(given.k, 8)
    out = workspace.array("staged", (rows, padded_k), DTYPES[dtype])
    scales = workspace.array("staged scales", (rows,), np.float32) if given.rescaled else None
    rows_per_block = min(max(STEP >> (padded_k - 1).bit_length(), 1), MOST_ROWS)
    return StageArgs(given, matrix(out), scales, rows, padded_k, rows_per_block, by_pair)


def launches(gpu: Any, args: StageArgs) -> list[Launch]:
    """Blocks for the rows; then, if grouped, one for each expert and one for the pairs that have none."""
    sorters = 0 if args.routes.batches is None else args.routes.routing.experts + 1
    kernel = STAGE if moves_in_vectors(gpu, args.input) else GATHER
    return kernel.over(ceil_div(args.rows, args.rows_per_block) + sorters, args, per_block=1)


def with_norm(
    gpu: Any, steps: list[Launch], rows: Matrix, norm: InputNorm, normed: Array
) -> list[Launch] | None:
    """`steps` in which each reader of `normed` applies `norm` to `rows` itself; None if one cannot."""
    if rows.dtype != F32 or norm.eps < 1e-30:  # the kernels sum squares in float32, where tiny ones vanish
        return None
    address = gpu.address(normed)
    fused = []
    for step in steps:
        reads = any(array is not None and gpu.address(array) == address for _, array in pointers(step.args))
        changed = _normalising(gpu, step, rows, norm) if reads else step
        if changed is None:
            return None
        fused.append(changed)
    return fused


def _normalising(gpu: Any, step: Launch, rows: Matrix, norm: InputNorm) -> Launch | None:
    kernel, _, args = step
    if isinstance(args, StageArgs) and args.out.dtype != F32:  # float32 keeps the norm's own float64 sums
        return launches(gpu, args._replace(input=args.input._replace(rows=rows, norm=norm)))[0]
    if not isinstance(args, ProductArgs) or not dict(kernel.defines).get("RESIDENT_BYTES"):
        return None
    given = args.input._replace(rows=rows, width=args.weight.k, k=args.weight.k, norm=norm)
    if args.m > kernel.threads // 32 or not moves_in_vectors(gpu, given):  # a row needs a warp
        return None
    return step._replace(args=args._replace(input=given))
