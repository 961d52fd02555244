"""The argument records of the product's kernels. The files that mirror them say what the fields mean."""

from typing import NamedTuple

from octavo.core.records import NO_MATRIX, Bytes, Floats, Ints, Matrix
from octavo.quant.args import Epilogue, Packed, Routing


class InputNorm(NamedTuple):
    """A norm of float32 rows as they are staged. Its kinds are those of transformer/args.py."""

    kind: int = 0
    weight: Matrix = NO_MATRIX
    bias: Matrix = NO_MATRIX
    eps: float = 0.0


class Input(NamedTuple):
    """Rows of x, and what staging.cuh does to them."""

    rows: Matrix = NO_MATRIX
    width: int = 0
    k: int = 0
    columns: Ints = None
    rotated: int = 0
    rescaled: int = 0
    norm: InputNorm = InputNorm()


class Routes(NamedTuple):
    """A grouped product's pairs, as routing.cuh sorts them."""

    routing: Routing = Routing(None, 0, None, 0, 0)
    pairs: Ints = None
    sources: Ints = None
    batches: Ints = None
    batch_size: int = 0


class Plane(NamedTuple):
    """An array of scales or offsets in a panel, and a stage's share of it: see product.cuh."""

    at: int = 0
    size: int = 0
    span_bits: int = 0
    entry_size: int = 0
    staged_at: int = 0
    staged_size: int = 0


class ProductArgs(NamedTuple):
    x: Bytes
    x_stride: int
    m: int
    x_scales: Floats
    weight: Packed
    epilogue: Epilogue
    sums: Floats
    sums_rows: int
    counters: Ints
    splits: int
    split_tiles: int
    column_blocks: int
    paired: int
    group_bits: int
    routes: Routes
    input: Input
    prefetched_stages: int
    scales: Plane
    block_scales: Plane
    offsets: Plane
    block_offsets: Plane


class StageArgs(NamedTuple):
    input: Input = Input()
    out: Matrix = NO_MATRIX
    scales: Floats = None
    rows: int = 0
    padded_k: int = 0
    rows_per_block: int = 1
    by_pair: int = 0
    routes: Routes = Routes()
    result: Matrix = NO_MATRIX
    result_width: int = 0


class FinishArgs(NamedTuple):
    sums: Floats
    splits: int
    m: int
    n: int
    epilogue: Epilogue
