"""Choosing the product's kernel, and dividing the work among its blocks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.cuda.launch import TENSOR_CORES, Kernel, Launch
from octavo.core.device import Workspace
from octavo.core.dtypes import BF16, BITS, CODES, F16, F32, I8
from octavo.core.records import Array, matrix
from octavo.quant.args import SWIGLU, Epilogue, MixArgs, Packed, Routing
from octavo.quant.cuda import product_kernels as kernels
from octavo.quant.cuda import staging
from octavo.quant.cuda.args import FinishArgs, Input, Plane, ProductArgs, Routes, StageArgs
from octavo.quant.cuda.product_kernels import TILE_K, Form, StreamShape
from octavo.quant.format import BLOCK
from octavo.quant.layouts import PANEL

MEETING_COUNTERS = 3  # for each column block: see meeting.cuh
PREFETCHED_STAGES = 6  # that a streaming block asks L2 for before the previous kernel has ended


class Blocks(NamedTuple):
    """A kernel, and what one of its blocks takes at a time."""

    kernel: Kernel
    columns: int
    tokens: int
    fewest_tiles: int  # in a split of k
    stream: StreamShape | None = None


@dataclass
class Product:
    """One product to be planned."""

    workspace: Workspace
    x: Array
    weight: Packed
    code: int
    epilogue: Epilogue
    routing: Routing | None = None

    def __post_init__(self) -> None:
        weight = self.weight
        self.gpu: Any = self.workspace.device
        self.rows = len(self.x) if self.routing is None else self.routing.pairs  # of the result
        self.tiles = ceil_div(weight.k, TILE_K)
        self.group_bits = weight.group.bit_length() - 1 if weight.groups > 1 else 31
        scaling = weight.scaling
        self.has_plain_scales = scaling.scale_dtype != I8 and not scaling.offsets_at and self.group_bits >= 5

    def launches(self, precision: str) -> list[Launch]:
        form = self._form(precision)
        blocks = self._blocks(form)
        args = self._divided(blocks)
        stage = StageArgs()
        given = staging.input_of(self.x, self.weight, form.dtype)
        if staging.is_needed(self.gpu, given, form.dtype):
            if blocks.stream and blocks.stream.resident_bytes and staging.moves_in_vectors(self.gpu, given):
                args = args._replace(input=given)
            else:
                stage = staging.staged(self.workspace, given, form.dtype, self.routing)
                args = args._replace(x=stage.out.data, x_stride=stage.out.row_stride, x_scales=stage.scales)
        if self.routing is not None:
            args = args._replace(routes=self._routes(self.routing, blocks.tokens))
            stage = stage._replace(
                routes=args.routes, result=args.epilogue.out, result_width=args.epilogue.width
            )

        after = []
        if args.sums is not None and args.counters is None:
            after = _finish(args.sums, self.epilogue)
            stage = stage._replace(result=matrix(args.sums[0]), result_width=self.weight.n)
        count = args.column_blocks * args.splits * self._batches(blocks.tokens)
        if blocks.stream and blocks.tokens <= 16 and not dict(blocks.kernel.defines)["ROUTED"]:
            # A persistent grid has a block on every multiprocessor, idle or not: a free one would take two
            # blocks of the next kernel, and finish it late.
            count = self.gpu.multiprocessors
        return staging.launches(self.gpu, stage) + blocks.kernel.over(count, args, per_block=1) + after

    def _form(self, precision: str) -> Form:
        code = self.code
        dtype = CODES[self.x.dtype]
        is_short = dtype in (F16, BF16)
        if precision == "exact" or self.gpu.arch < TENSOR_CORES or not self.tiles:
            return Form(code, F32)
        if BITS[code] > 8:
            return Form(code, dtype if is_short and dtype == code else F32)
        if not is_short and precision != "int8":
            return Form(code, F32)
        general = not self.has_plain_scales or code not in kernels.PLAIN_CODES or self.routing is not None
        keeps_bfloat16 = dtype == BF16 and not general and not self.weight.rotated
        return Form(code, BF16 if keeps_bfloat16 else F16, general)

    def _blocks(self, form: Form) -> Blocks:
        if form.dtype == F32:
            return Blocks(kernels.fma_kernel(form.code), PANEL, kernels.FMA_TOKENS, 32)
        routed = self.routing is not None
        for shape in kernels.STREAM_SHAPES[BITS[form.code]]:
            if self._suits(shape) and self._has_room(shape, form):
                kernel = kernels.stream_kernel(form, shape, routed)
                return Blocks(
                    kernel, PANEL * shape.panels, shape.tokens, max(4 * shape.stage_tiles, 8), shape
                )
        tokens = kernels.SHORT_TILE
        has_tall_tile = not form.general or (self.has_plain_scales and form.code in kernels.TALL_CODES)
        wastes_little = 8 * round_up(self.rows, kernels.TALL_TILE) <= 9 * round_up(self.rows, tokens)
        if has_tall_tile and wastes_little and self.group_bits > 5 and not routed:
            tokens = kernels.TALL_TILE
            form = form._replace(general=False)
        return Blocks(kernels.tiled_kernel(form, tokens, routed), kernels.TILED_COLUMNS, tokens, 8)

    def _suits(self, shape: StreamShape) -> bool:
        if self.routing is not None:  # while an expert's tokens seldom need more than two batches
            return shape.tokens == kernels.STREAMED_BATCH and self.rows <= shape.tokens * self.routing.experts
        x_bytes = self.rows * (2 * TILE_K * self.tiles + kernels.X_PADDING)
        return self.rows <= shape.tokens and (not shape.resident_bytes or x_bytes <= shape.resident_bytes)

    def _has_room(self, shape: StreamShape, form: Form) -> bool:
        """Whether a stage holds the scales and offsets. Those of the tiled kernel always do."""
        sizes = [plane.staged_size for plane in self._planes(shape.stage_tiles)]
        copied_at_once = max(sum(sizes[:2]), sum(sizes[2:])) <= kernels.PLAIN_SCALING * shape.stage_tiles
        return copied_at_once and sum(sizes) <= shape.scaling_bytes(form)

    def _planes(self, stage_tiles: int) -> list[Plane]:
        """The four planes, laid one after another in a stage of `stage_tiles` tiles."""
        scaling = self.weight.scaling
        by_group = (self.group_bits, self.weight.groups)
        by_block = (BLOCK.bit_length() - 1, ceil_div(self.weight.k, BLOCK))
        planes: list[Plane] = []
        staged_at = 0
        for at, dtype, (span_bits, entries) in (
            (0, scaling.scale_dtype, by_group),
            (scaling.block_scales_at, F16, by_block),
            (scaling.offsets_at, scaling.offset_dtype, by_group),
            (scaling.block_offsets_at, F16, by_block),
        ):
            if planes and not at:
                planes.append(Plane())
                continue
            entry_size = PANEL * BITS.get(dtype, 8) // 8
            staged_size = max(stage_tiles * TILE_K >> span_bits, 1) * entry_size
            planes.append(Plane(at, entries * entry_size, span_bits, entry_size, staged_at, staged_size))
            staged_at += staged_size
        return planes

    def _batches(self, tokens: int) -> int:
        """The runs of at most `tokens` that the rows make. Grouped, it is the bound of routing.cuh."""
        if self.routing is None:
            return ceil_div(self.rows, tokens)
        return min(self.rows, self.rows // tokens + self.routing.experts)

    def _routes(self, routing: Routing, tokens: int) -> Routes:
        pairs, sources = self.workspace.array("sorted pairs", (2, routing.pairs), np.int32)
        batches = self.workspace.array("batches", (self._batches(tokens), 4), np.int32)
        return Routes(routing, pairs, sources, batches, tokens)

    def _divided(self, blocks: Blocks) -> ProductArgs:
        """The arguments that read x in place. k is split until the GPU is full, in whole stages."""
        weight = self.weight
        epilogue = self.epilogue
        batches = self._batches(blocks.tokens)
        stage_tiles = blocks.stream.stage_tiles if blocks.stream else 1
        unsplit_blocks = ceil_div(weight.n, blocks.columns) * batches
        wanted = max(min(self.gpu.multiprocessors // unsplit_blocks, self.tiles // blocks.fewest_tiles), 1)
        split_tiles = round_up(max(ceil_div(self.tiles, wanted), 1), stage_tiles)
        splits = max(ceil_div(self.tiles, split_tiles), 1)

        gated = epilogue.activation >= SWIGLU
        partners_apart = gated and epilogue.width % PANEL != 0  # in different lanes of their panels
        finishes = not partners_apart and (blocks.stream is not None or splits == 1)  # with no linear_finish
        paired = gated and finishes
        column_blocks = ceil_div(weight.n, blocks.columns)
        if paired:
            column_blocks = ceil_div(epilogue.width, max(blocks.columns // 2, PANEL))
        sums = counters = None
        if splits > 1 or not finishes:
            sums = self.workspace.array("sums", (splits, self.rows, weight.n), np.float32)
            if finishes:
                counters = self.workspace.counters(MEETING_COUNTERS * column_blocks * batches)
        return ProductArgs(
            self.x, self.x.strides[0], self.rows, None, weight, epilogue, sums, self.rows, counters,
            splits, split_tiles, column_blocks, paired, self.group_bits, Routes(), Input(),
            PREFETCHED_STAGES, *self._planes(stage_tiles),
        )  # fmt: skip


def linear(
    workspace: Workspace, x: Array, weight: Packed, code: int, epilogue: Epilogue, precision: str
) -> list[Launch]:
    return Product(workspace, x, weight, code, epilogue).launches(precision)


def grouped(
    workspace: Workspace,
    x: Array,
    weight: Packed,
    code: int,
    routing: Routing,
    epilogue: Epilogue,
    precision: str,
) -> list[Launch]:
    return Product(workspace, x, weight, code, epilogue, routing).launches(precision) if routing.pairs else []


def finish(sums: Array, epilogue: Epilogue) -> list[Launch]:
    return _finish(sums[None], epilogue)


def _finish(sums: Array, epilogue: Epilogue) -> list[Launch]:
    splits, m, n = sums.shape
    return kernels.FINISH.over(m * epilogue.width, FinishArgs(sums, splits, m, n, epilogue))


def mix(args: MixArgs) -> list[Launch]:
    return kernels.MIX.over(args.tokens * args.width, args)
