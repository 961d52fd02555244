"""The builds of the product's kernels.

A plain build knows one type of code with float scales, on groups of 32 or more. A general one knows every
format of its type of code, and takes only float16 x, which staging can make from any dtype.
"""

from typing import NamedTuple

from octavo.core.cuda.launch import TENSOR_CORES, Kernel
from octavo.core.dtypes import BF16, BITS, F16, F32, I4, I5, I6, I8, T4
from octavo.quant.args import MixArgs
from octavo.quant.cuda.args import FinishArgs, ProductArgs, StageArgs
from octavo.quant.layouts import K_UNIT, PANEL

TILE_K = K_UNIT["cuda"]
FMA_TOKENS = 8
TILED_COLUMNS = 128
# The two heights of a tile. At 128 tokens the kernel would spill.
SHORT_TILE = 64
TALL_TILE = 112
STREAMED_BATCH = 16  # the tokens of the one streaming shape that a grouped product can use
X_PADDING = 64  # bytes after each row of x in shared memory
RESIDENT_BYTES = 33 << 10  # four rows of 4096, or one of 16384

# Shared memory for the scales and offsets of one panel, in bytes.
PLAIN_SCALING = 2 * PANEL * 4  # for each tile: float32 scales on groups of 32. No one plane may take more
LARGEST_SCALING = 2 * 4 * PANEL * 4  # for one tile of any format: two float32 planes on groups of 16

PLAIN_CODES = (I8, I4)  # those with plain builds of every shape
TALL_CODES = (I8, I6, I5, I4)  # those with a plain build of the tall tile


class Form(NamedTuple):
    """What a build multiplies: weights of type `code` by x of `dtype`."""

    code: int
    dtype: int
    general: bool = False


class StreamShape(NamedTuple):
    """A block of linear_stream multiplies `panels` by `tokens`, `stage_tiles` tiles of k at a time."""

    tokens: int
    panels: int
    stage_tiles: int
    stages: int
    warps: int = 8
    resident_bytes: int = 0

    def scaling_bytes(self, form: Form) -> int:
        """The general form has room for a byte of offset beside each plain scale, and one more entry."""
        plain = PLAIN_SCALING * self.stage_tiles
        return plain + plain // 4 + 2 * PANEL if form.general else plain


# By the bits of a weight. Every block fits sm_86's 99 KiB of shared memory. At 4 and 8 bits it is wide enough
# to read at most half a byte of x for each byte of weights. The exception is int4 at 64 tokens: 512 columns
# would need so many splits of k that their sums would outweigh what is saved.
_BETWEEN = (StreamShape(16, 8, 2, 4), StreamShape(32, 8, 2, 3), StreamShape(64, 16, 1, 3))
STREAM_SHAPES = {
    4: (
        StreamShape(8, 2, 16, 3, resident_bytes=RESIDENT_BYTES),
        StreamShape(16, 8, 4, 3),
        StreamShape(32, 16, 2, 3),
        StreamShape(64, 16, 1, 4),
    ),
    5: (StreamShape(8, 2, 8, 5, resident_bytes=RESIDENT_BYTES), *_BETWEEN),
    6: (StreamShape(8, 2, 8, 4, resident_bytes=RESIDENT_BYTES), *_BETWEEN),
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


def tile_bytes(code: int) -> int:
    return PANEL * TILE_K * BITS[code] // 8


def _product(name: str, threads: int, shared_bytes: int, form: Form, tokens: int, **defines: int) -> Kernel:
    least_arch = 75 if form.dtype == F32 else TENSOR_CORES
    macros = {"CODE": form.code, "DTYPE": form.dtype, "TOKENS": tokens, "GENERAL": form.general, **defines}
    values = tuple((macro, int(value)) for macro, value in macros.items())
    return Kernel("quant", name, ProductArgs, threads, shared_bytes, values, least_arch, starts_early=True)


def fma_kernel(code: int) -> Kernel:
    warps = 8
    shared_bytes = FMA_TOKENS * (8 + 4 * warps * PANEL)
    return _product("linear_fma", 32 * warps, shared_bytes, Form(code, F32, True), FMA_TOKENS, ROUTED=True)


def stream_kernel(form: Form, shape: StreamShape, routed: bool = False) -> Kernel:
    stage = shape.panels * (shape.stage_tiles * tile_bytes(form.code) + shape.scaling_bytes(form))
    x_bytes = shape.stages * shape.tokens * (2 * TILE_K * shape.stage_tiles + X_PADDING)
    scratch = 4 * (3 * shape.warps + shape.tokens)
    ring = shape.stages * stage + (shape.resident_bytes or x_bytes) + scratch
    sums = 4 * (2 * shape.warps // shape.panels) * shape.tokens * (PANEL * shape.panels + 4)
    return _product(
        "linear_stream",
        32 * shape.warps,
        max(ring, sums),
        form,
        shape.tokens,
        ROUTED=routed or (form.general and shape.tokens == STREAMED_BATCH),
        PANELS=shape.panels,
        STAGE_TILES=shape.stage_tiles,
        STAGES=shape.stages,
        RESIDENT_BYTES=shape.resident_bytes,
        SCALING_BYTES=shape.scaling_bytes(form),
    )


def tiled_kernel(form: Form, tokens: int, routed: bool = False) -> Kernel:
    scaling = LARGEST_SCALING if form.general else PLAIN_SCALING
    stage = 2 * TILE_K * tokens + TILED_COLUMNS // PANEL * (tile_bytes(form.code) + scaling)
    shared_bytes = max(3 * stage, 4 * tokens * (TILED_COLUMNS + 4))
    return _product(
        "linear_tiled", 128, shared_bytes, form, tokens, ROUTED=routed or form.general, SCALING_BYTES=scaling
    )


# Either stages 4096 columns at a time: the first in vectors, the second from any strides and column order.
STAGE, GATHER = (
    Kernel("quant", "stage", StageArgs, threads, 3 * threads // 8, (("GATHERS", gathers),), starts_early=True)
    for gathers, threads in enumerate((256, 1024))
)
FINISH = Kernel("quant", "linear_finish", FinishArgs, 256, starts_early=True)
MIX = Kernel("quant", "mix", MixArgs, 256, starts_early=True)


def _tensor_core_kernels() -> list[Kernel]:
    floats = [Form(dtype, dtype) for dtype in (F16, BF16)]
    plain = [*(Form(code, dtype) for dtype in (F16, BF16) for code in PLAIN_CODES), *floats]
    general = [Form(code, F16, True) for code in (I8, I6, I5, I4, T4)]
    kernels = []
    for form in plain + general:
        kernels += [stream_kernel(form, shape) for shape in STREAM_SHAPES[BITS[form.code]]]
        kernels.append(tiled_kernel(form, SHORT_TILE))
    tall = dict.fromkeys([*plain, *(Form(code, F16) for code in TALL_CODES)])
    kernels += [tiled_kernel(form, TALL_TILE) for form in tall]
    (batch_shape,) = (shape for shape in STREAM_SHAPES[16] if shape.tokens == STREAMED_BATCH)
    for form in floats:
        kernels += [
            stream_kernel(form, batch_shape, routed=True),
            tiled_kernel(form, SHORT_TILE, routed=True),
        ]
    return kernels


KERNELS = [STAGE, GATHER, FINISH, MIX, *map(fma_kernel, BITS), *_tensor_core_kernels()]
