"""The product's kernels: their arguments, and the shapes that each is built in."""

from typing import NamedTuple

from octavo.core.cuda.launch import TENSOR_CORES, Kernel
from octavo.core.dtypes import BF16, BITS, F16, F32, I4, I8
from octavo.core.records import NO_MATRIX, Bytes, Floats, Ints, Matrix
from octavo.quant.args import Epilogue, Packed
from octavo.quant.layouts import K_UNIT, PANEL

TILE_K = K_UNIT["cuda"]
FMA_TOKENS = 8
TILED_COLUMNS = 128
X_PADDING = 64  # bytes after each row of x in shared memory
RESIDENT_BYTES = 33 << 10  # four rows of 4096, or one of 16384


class InputNorm(NamedTuple):
    """A norm that the product applies to float32 `rows` as it reads them, in place of reading x."""

    rows: Matrix
    weight: Matrix
    bias: Matrix
    eps: float
    centred: int


NO_NORM = InputNorm(NO_MATRIX, NO_MATRIX, NO_MATRIX, 0.0, 0)


class ProductArgs(NamedTuple):
    """product.cuh says what the fields mean."""

    x: Bytes
    x_stride: int
    m: int
    weight: Packed
    epilogue: Epilogue
    sums: Floats
    counters: Ints
    splits: int
    split_tiles: int
    column_blocks: int
    paired: int
    group_bits: int
    prefetched_stages: int = 0
    norm: InputNorm = NO_NORM


class StageArgs(NamedTuple):
    x: Matrix
    out: Matrix
    m: int
    k: int
    padded: int


def tile_bytes(code: int) -> int:
    return PANEL * TILE_K * BITS[code] // 8


def _product(name: str, threads: int, shared_bytes: int, **defines: int) -> Kernel:
    least_arch = 75 if defines["DTYPE"] == F32 else TENSOR_CORES
    macros = tuple(defines.items())
    return Kernel("quant", name, ProductArgs, threads, shared_bytes, macros, least_arch, starts_early=True)


def fma_kernel(code: int) -> Kernel:
    warps = 8
    shared_bytes = 4 * warps * FMA_TOKENS * PANEL
    return _product("linear_fma", 32 * warps, shared_bytes, CODE=code, DTYPE=F32, TOKENS=FMA_TOKENS)


class StreamShape(NamedTuple):
    """A block of linear_stream multiplies `panels` by `tokens`, `stage_tiles` tiles of k at a time."""

    tokens: int
    panels: int
    stage_tiles: int
    stages: int
    warps: int = 8
    resident_bytes: int = 0


def stream_kernel(code: int, dtype: int, shape: StreamShape) -> Kernel:
    stage = shape.panels * shape.stage_tiles * (tile_bytes(code) + 2 * PANEL * 4)
    x_bytes = shape.stages * shape.tokens * (2 * TILE_K * shape.stage_tiles + X_PADDING)
    ring = shape.stages * stage + (shape.resident_bytes or x_bytes) + 8 * shape.warps
    sums = 4 * (2 * shape.warps // shape.panels) * shape.tokens * (PANEL * shape.panels + 4)
    return _product(
        "linear_stream",
        32 * shape.warps,
        max(ring, sums),
        CODE=code,
        DTYPE=dtype,
        TOKENS=shape.tokens,
        PANELS=shape.panels,
        STAGE_TILES=shape.stage_tiles,
        STAGES=shape.stages,
        RESIDENT_BYTES=shape.resident_bytes,
    )


# By the bits of a weight. Every block fits sm_86's 99 KiB of shared memory, and is wide enough to read at
# most half a byte of x for each byte of weights. The exception is int4 at 64 tokens: 512 columns would need
# so many splits of k that their sums would outweigh what is saved.
STREAM_SHAPES = {
    4: (
        StreamShape(8, 2, 16, 3, resident_bytes=RESIDENT_BYTES),
        StreamShape(16, 8, 4, 3),
        StreamShape(32, 16, 2, 3),
        StreamShape(64, 16, 1, 4),
    ),
    8: (
        StreamShape(8, 2, 8, 3, resident_bytes=RESIDENT_BYTES),
        StreamShape(16, 4, 4, 3),
        StreamShape(32, 8, 2, 3),
        StreamShape(64, 16, 1, 3),
    ),
    16: (
        StreamShape(8, 2, 4, 3, warps=4, resident_bytes=RESIDENT_BYTES),
        StreamShape(16, 4, 2, 4, warps=4),
        StreamShape(64, 8, 1, 3, warps=4),
    ),
}


def tiled_kernel(code: int, dtype: int, tokens: int) -> Kernel:
    stage = 2 * TILE_K * tokens + TILED_COLUMNS // PANEL * (tile_bytes(code) + 2 * PANEL * 4)
    shared_bytes = max(3 * stage, 4 * tokens * (TILED_COLUMNS + 4))
    return _product("linear_tiled", 128, shared_bytes, CODE=code, DTYPE=dtype, TOKENS=tokens)


STAGE = Kernel("quant", "stage", StageArgs, 256, starts_early=True)
FINISH = Kernel("quant", "linear_finish", ProductArgs, 256, starts_early=True)

TENSOR_CORE_TYPES = [(code, dtype) for dtype in (F16, BF16) for code in (I8, I4, dtype)]
KERNELS = [STAGE, FINISH, *map(fma_kernel, BITS)]
for _code, _dtype in TENSOR_CORE_TYPES:
    KERNELS += [stream_kernel(_code, _dtype, shape) for shape in STREAM_SHAPES[BITS[_code]]]
    KERNELS += [tiled_kernel(_code, _dtype, tokens) for tokens in (64, 112)]
