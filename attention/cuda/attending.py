"""Choosing attention's kernels, and dividing the work among their blocks."""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from octavo.attention.args import MAX_HEAD_DIM, META_WORDS, NO_ROPE, AppendArgs, AttendArgs, Extent, Pool
from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cuda.launch import SHARED_LIMITS, TENSOR_CORES, Kernel, Launch
from octavo.core.device import Workspace
from octavo.core.dtypes import BF16, BITS, F16, I8
from octavo.core.records import NO_HEADS, Floats, Ints

WARP_DIM = 256  # the widest head whose weighted sums fit in one warp's registers
# The widths of keys and values that kernels are built for. A call is padded to the first that fits.
WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256), (576, 512), (MAX_HEAD_DIM, MAX_HEAD_DIM))
BAND = 16  # the rows of one mma
DECODE_ROWS = 2 * BAND  # a sequence with no more rows for a key head counts as decoding
DECODE_BLOCKS = 2  # on a multiprocessor: one streams while the other starts or ends a task
DECODE_STAGES = 2
MOST_FUSED_APPENDS = 8  # tokens of a sequence, which a decoding block appends four at a time
SHORTEST_SPAN = 128


class PlanArgs(NamedTuple):
    """grid.cuh says what the fields mean."""

    call: AttendArgs
    batch: int
    decode_rows: int
    rows: int
    blocks: int
    listed: int
    splits: int
    span: int
    parts: Floats


class DecodeArgs(NamedTuple):
    """work_list.cuh says what the fields mean."""

    call: AttendArgs
    batch: int
    most_rows: int
    parts: Floats
    counters: Ints
    append: AppendArgs


class Variant(NamedTuple):
    """What a kernel for tensor cores is built for."""

    dtype: int
    dim: int
    value_dim: int
    int8: bool
    adjusted: bool  # whether there is a soft cap, ALiBi, a mask, or a scale that is not positive

    def kernel(self, name: str, record: type, warps: int, shared_bytes: int, **more: int) -> Kernel:
        defines = {"DTYPE": self.dtype, "DIM": self.dim, "INT8": +self.int8, "ADJUSTED": +self.adjusted}
        macros = tuple((defines | {"VALUE_DIM": self.value_dim} | more).items())
        return Kernel(
            "attention", name, record, 32 * warps, shared_bytes, macros, TENSOR_CORES, starts_early=True
        )

    @property
    def is_wide(self) -> bool:
        """Whether two warps must share each band. Only `attend_mma` can have them do that."""
        return self.dim > WARP_DIM

    @property
    def is_built(self) -> bool:
        """Narrow values have kernels of their own only for the plain case, and other calls are padded.

        A square wide head has only the kernel with every option, whose cost its long products dwarf.
        """
        if self.value_dim < self.dim:
            return not (self.int8 or self.adjusted)
        return self.adjusted or not self.is_wide

    @property
    def query_bytes(self) -> int:
        """Of a row in shared memory, with its padding."""
        return 2 * self.dim + 16

    @property
    def token_bytes(self) -> int:
        """Of a key and its value in shared memory, with their padding."""
        return (self.dim + self.value_dim) * (1 if self.int8 else 2) + 2 * 16


class Prefill(NamedTuple):
    kernel: Kernel
    rows: int  # of a block


def _decode_kernel(v: Variant) -> Kernel:
    warps = 2 if v.dim > 128 else 4
    keys = 32 if v.int8 or v.dim == 64 else 16  # of a warp's stage, which then has about 8 KiB
    stage = keys * (v.token_bytes + 4 * META_WORDS * v.int8)
    shared_bytes = BAND * v.query_bytes + warps * DECODE_STAGES * stage
    return v.kernel("attend_decode", DecodeArgs, warps, shared_bytes, KEYS=keys, STAGES=DECODE_STAGES)


def _mma_kernel(v: Variant) -> Prefill:
    """Two bands a warp halve the reads of shared memory, where registers allow."""
    warps = 4
    slices = 2 if v.is_wide else 1
    bands = 1 if v.value_dim > 128 or v.int8 or v.adjusted else 2
    keys = 32 if v.dim > 128 or v.adjusted or (v.dim, bands) == (128, 2) else 64  # without spills
    if v.is_wide and not v.int8:
        keys = 16  # within the 99 KiB of the smaller chips
    rows = warps // slices * bands * BAND
    shared_bytes = rows * v.query_bytes + keys * (v.token_bytes + 8 * META_WORDS) + 64
    shared_bytes += 4 * warps * BAND * keys * v.is_wide  # the scores that warps exchange
    kernel = v.kernel("attend_mma", PlanArgs, warps, shared_bytes, BANDS=bands, KEYS=keys, SLICES=slices)
    return Prefill(kernel, rows)


def _fma_kernel(dim: int, piece: int) -> Prefill:
    shared_bytes = 4 * (BAND * dim + 32 * (piece + 1))
    macros = (("ROWS", BAND), ("DIM", dim), ("PIECE", piece))
    return Prefill(
        Kernel("attention", "attend_fma", PlanArgs, 128, shared_bytes, macros, starts_early=True), BAND
    )


_FMA = _fma_kernel(WARP_DIM, WARP_DIM)
_WIDE_FMA = _fma_kernel(MAX_HEAD_DIM, MAX_HEAD_DIM // 3)  # within the 64 KiB of sm_75
_FOLD = Kernel("attention", "fold", PlanArgs, 128, starts_early=True)
_VARIANTS = [  # the cheapest first
    variant
    for dtype, widths, int8, adjusted in product((F16, BF16), WIDTHS, (False, True), (False, True))
    if (variant := Variant(dtype, *widths, int8, adjusted)).is_built
]
KERNELS = [_FMA.kernel, _WIDE_FMA.kernel, _FOLD]
KERNELS += [_decode_kernel(variant) for variant in _VARIANTS if not variant.is_wide]
KERNELS += [_mma_kernel(variant).kernel for variant in _VARIANTS]


@cache
def _first_to_serve(need: Variant) -> Variant:
    return next(
        v
        for v in _VARIANTS
        if (v.dtype, v.int8) == (need.dtype, need.int8)
        and (v.dim >= need.dim and v.value_dim >= need.value_dim and v.adjusted >= need.adjusted)
    )


def _variant_for(gpu: Any, args: AttendArgs) -> Variant | None:
    """None if tensor cores cannot serve the call."""
    store, scoring, dtype = args.store, args.scoring, args.q.dtype

    def in_chunks(pool: Pool, dim: int) -> bool:
        """Whether cp.async can copy it, 16 aligned bytes at a time."""
        size = BITS[pool.dtype] // 8
        edges = gpu.address(pool.data) | pool.page_stride | pool.head_stride | pool.token_stride
        return pool.dim_stride == size and (edges | (0 if store.padded else dim * size)) % 16 == 0

    same_type = dtype in (F16, BF16) and store.k.dtype in (dtype, I8)
    if gpu.arch < TENSOR_CORES or not same_type:
        return None
    if not (in_chunks(store.k, store.head_dim) and in_chunks(store.v, store.value_dim)):
        return None
    has_options = bool(scoring.softcap) or scoring.slopes is not None or scoring.mask.data is not None
    adjusted = has_options or not 1e-30 < scoring.scale < 1e30
    return _first_to_serve(Variant(dtype, store.head_dim, store.value_dim, store.k.dtype == I8, adjusted))


def attend(workspace: Workspace, args: AttendArgs, extent: Extent, precision: str) -> list[Launch]:
    """Sequences that decode and those with many queries each go to the kernel that suits them.

    The kernels are the same for every `precision`.
    """
    gpu: Any = workspace.device
    variant = _variant_for(gpu, args)
    if variant is None:
        fma = _FMA if args.store.head_dim <= WARP_DIM else _WIDE_FMA
        return _prefill(workspace, args, extent, fma, decode_rows=0)
    if extent.queries * args.group <= DECODE_ROWS and not variant.is_wide:
        return _decode(workspace, args, extent, variant)
    prefill = _mma_kernel(variant)
    if extent.batch == 1 or args.group > DECODE_ROWS or variant.is_wide:
        return _prefill(workspace, args, extent, prefill, decode_rows=0)
    return _decode(workspace, args, extent, variant) + _prefill(workspace, args, extent, prefill, DECODE_ROWS)


def append_before(appending: list[Launch], attending: list[Launch]) -> list[Launch]:
    """An append, and the attention that reads its keys: one kernel, if all sequences decode."""
    if appending and len(attending) == 1:
        launch: Any = appending[0].args
        append: AppendArgs = launch.call
        kernel, blocks, plan = attending[0]
        if isinstance(plan, DecodeArgs) and append.tokens <= MOST_FUSED_APPENDS:
            dtypes = {part.dtype for part in (plan.call.q, append.k, append.v) if part.data is not None}
            if len(dtypes) == 1:
                return [Launch(kernel, blocks, plan._replace(append=append))]
    return appending + attending


def _visible_keys(args: AttendArgs, extent: Extent) -> int:
    window = args.scoring.window
    return min(extent.keys, window + extent.queries) if window else extent.keys


def _decode(workspace: Workspace, args: AttendArgs, extent: Extent, variant: Variant) -> list[Launch]:
    gpu: Any = workspace.device
    kernel = _decode_kernel(variant)
    kib = SHARED_LIMITS.get(gpu.arch, SHARED_LIMITS[86]) + 1  # CUDA adds 1 KiB to each block's shared memory
    resident = min(1024 * kib // (kernel.shared_bytes + 1024), DECODE_BLOCKS)
    # A small call takes no more blocks than it could use, which leaves room for the next kernel to start.
    strips = (
        extent.batch * args.store.n_kv_heads * ceil_div(min(extent.queries * args.group, DECODE_ROWS), BAND)
    )
    useful = strips * max(ceil_div(_visible_keys(args, extent), SHORTEST_SPAN), 1)
    blocks = min(useful, gpu.multiprocessors * (resident if useful > 4 * gpu.multiprocessors else 1))
    parts = workspace.array("attention parts", (blocks, 2, BAND, variant.value_dim + 4), np.float32)
    no_append = AppendArgs(NO_HEADS, NO_HEADS, args.store, None, NO_ROPE, 0)
    plan = DecodeArgs(args, extent.batch, DECODE_ROWS, parts, workspace.counters(blocks), no_append)
    return kernel.over(blocks, plan, per_block=1)


def _prefill(
    workspace: Workspace, args: AttendArgs, extent: Extent, prefill: Prefill, decode_rows: int
) -> list[Launch]:
    gpu: Any = workspace.device
    n_kv_heads, rows = args.store.n_kv_heads, extent.queries * args.group
    blocks = ceil_div(rows, prefill.rows)
    # Packed sequences share the output's tokens, so they cannot all be as long as the extent allows.
    batch_axis, tokens = args.out.data.shape[:2]
    most_runs = batch_axis * tokens * args.group // prefill.rows + extent.batch
    runs = min(extent.batch * blocks, most_runs)
    plan = PlanArgs(args, extent.batch, decode_rows, rows, blocks, runs == most_runs, 1, 0, None)

    keys = _visible_keys(args, extent)
    wanted = gpu.multiprocessors // (n_kv_heads * runs)
    span = round_up(max(ceil_div(keys, max(wanted, 1)), 2 * SHORTEST_SPAN), SHORTEST_SPAN)
    if wanted < 2 or keys <= span:
        return prefill.kernel.over(n_kv_heads * runs, plan, per_block=1)
    splits = ceil_div(keys, span) + (keys < extent.keys)  # a window need not start on a multiple of the span
    shape = (extent.batch, n_kv_heads, splits, rows, 2 + args.store.value_dim)
    plan = plan._replace(
        splits=splits, span=span, parts=workspace.array("attention parts", shape, np.float32)
    )
    launches = prefill.kernel.over(n_kv_heads * runs * splits, plan, per_block=1)
    return launches + _FOLD.over(extent.batch * n_kv_heads * rows, plan, per_block=1)
