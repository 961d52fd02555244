"""SIMD for Numba kernels: a `Tile` is a small 2-D array that lives in registers.

Tiles broadcast as NumPy arrays do, so `fma(column, row, tile)` is a rank-1 update. A row is one portable
LLVM vector, which the back end splits into the target's registers. Scalars take the tile's dtype. There
are no fast-math flags: each operation rounds as written, and only `fma` fuses.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from octavo.core.cpu.pointers import I32, I64, Definition, call_llvm, convert, llvm_type, primitive
from octavo.core.cpu.target import HAS_FMA

Tile: TypeAlias = Any

PANEL = 16  # columns that packed operands keep side by side: a cache line of float32


class TileType(types.Type):
    def __init__(self, dtype: Any, rows: int, cols: int) -> None:
        self.dtype = dtype
        self.rows = rows
        self.cols = cols
        super().__init__(f"Tile[{dtype}, {rows}, {cols}]")

    @property
    def vector(self) -> Any:
        return ir.VectorType(llvm_type(self.dtype), self.cols)

    @property
    def floating(self) -> bool:
        return isinstance(self.dtype, types.Float)

    def split(self, builder: Any, value: Any) -> list[Any]:
        return [builder.extract_value(value, row) for row in range(self.rows)]

    def join(self, builder: Any, rows: Iterable[Any]) -> Any:
        value = llvm_type(self)(ir.Undefined)
        for index, row in enumerate(rows):
            value = builder.insert_value(value, row, index)
        return value


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.rows))


def pick_lanes(builder: Any, vector: Any, lanes: Iterable[int], second: Any = None) -> Any:
    """The LLVM vector of the given lanes, which count on into `second`."""
    lanes = list(lanes)
    return builder.shuffle_vector(vector, second or vector, ir.VectorType(I32, len(lanes))(lanes))


def concatenate(builder: Any, vectors: list[Any]) -> Any:
    """A power of two of equal vectors, end to end."""
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        vectors = [pick_lanes(builder, a, lanes, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _broadcast(builder: Any, value: Any, kind: Any, to: TileType) -> list[Any]:
    if isinstance(kind, TileType):
        rows = kind.split(builder, value)
    else:
        number = convert(builder, value, kind, to.dtype)
        rows = [builder.insert_element(ir.VectorType(number.type, 1)(ir.Undefined), number, I32(0))]
    rows = [row if row.type.count == to.cols else pick_lanes(builder, row, [0] * to.cols) for row in rows]
    return rows * (to.rows // len(rows))


def _elementwise(operands: tuple[Any, ...], row: Callable[..., Any], dtype: Any = None) -> Definition:
    """`row(builder, common type, *vectors)` on each row of the broadcast operands."""
    tiles = [kind for kind in operands if isinstance(kind, TileType)]
    common = TileType(tiles[-1].dtype, max(t.rows for t in tiles), max(t.cols for t in tiles))
    if any(t.rows not in (1, common.rows) or t.cols not in (1, common.cols) for t in tiles):
        raise TypeError(f"{operands} do not broadcast")
    result = TileType(dtype or common.dtype, common.rows, common.cols)

    def emit(builder: Any, *values: Any) -> Any:
        rows = [
            _broadcast(builder, value, kind, common) for value, kind in zip(values, operands, strict=False)
        ]
        return result.join(builder, (row(builder, common, *vectors) for vectors in zip(*rows, strict=True)))

    return result, emit


def _operator(functions: list[Any], row: Callable[..., Any], dtype: Any = None) -> None:
    def typer(a: Any, b: Any) -> Any:
        if isinstance(a, TileType) or isinstance(b, TileType):
            return _elementwise((a, b), row, dtype)[0]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _elementwise(signature.args, row, dtype)[1](builder, *args)

    for function in functions:
        type_callable(function)(lambda context: typer)
        for pair in (TileType, TileType), (TileType, types.Number), (types.Number, TileType):
            lower_builtin(function, *pair)(lower)


def _instruction(floating: str, signed: str) -> Callable[..., Any]:
    return lambda builder, kind, a, b: getattr(builder, floating if kind.floating else signed)(a, b)


def _comparison(symbol: str) -> Callable[..., Any]:
    """False where either side is NaN."""
    return lambda builder, kind, a, b: (builder.fcmp_ordered if kind.floating else builder.icmp_signed)(
        symbol, a, b
    )


for _name, _floating, _signed in (
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("and", "", "and_"),
    ("or", "", "or_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "ashr"),
):
    _operator([getattr(operator, f"__{i}{_name}__") for i in ("", "i")], _instruction(_floating, _signed))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _operator([getattr(operator, _name)], _comparison(_symbol), types.boolean)


def _larger(builder: Any, kind: TileType, a: Any, b: Any) -> Any:
    return builder.select(_comparison(">")(builder, kind, b, a), b, a)


@primitive
def maximum(a: Any, b: Any) -> Definition:
    """The larger; `a` if either is NaN."""
    return _elementwise((a, b), _larger)


@primitive
def minimum(a: Any, b: Any) -> Definition:
    """The smaller; `a` if either is NaN."""
    return _elementwise((a, b), lambda B, kind, x, y: B.select(_comparison("<")(B, kind, y, x), y, x))


@primitive
def where(condition: Any, a: Any, b: Any) -> Definition:
    return _elementwise((condition, a, b), lambda builder, kind, c, x, y: builder.select(c, x, y))


@primitive
def fma(a: Any, b: Any, c: Any) -> Definition:
    """a * b + c, rounded once if the target can, and otherwise always twice."""

    def row(builder: Any, kind: TileType, x: Any, y: Any, z: Any) -> Any:
        if HAS_FMA:
            return call_llvm(builder, f"llvm.fma.v{kind.cols}f32", z.type, x, y, z)
        return builder.fadd(builder.fmul(x, y), z)

    return _elementwise((a, b, c), row)


@primitive
def astype(tile: Any, dtype: Any) -> Definition:
    """Convert values. Integers wrap when narrowed; a float is truncated, and must fit its integer."""
    source = tile.dtype
    target = dtype.instance_type
    widens = target.bitwidth > source.bitwidth
    if isinstance(source, types.Float):
        name = "fptosi" if isinstance(target, types.Integer) else "fpext" if widens else "fptrunc"
    elif isinstance(target, types.Float):
        name = "sitofp"
    else:
        name = "trunc" if not widens else "sext" if source.signed else "zext"
    vector = ir.VectorType(llvm_type(target), tile.cols)
    return _elementwise((tile,), lambda builder, kind, x: getattr(builder, name)(x, vector), target)


@primitive
def view(tile: Any, dtype: Any) -> Definition:
    """The same bits as another dtype. The number of columns changes with the element size."""
    target = dtype.instance_type
    result = TileType(target, tile.rows, tile.cols * tile.dtype.bitwidth // target.bitwidth)
    return result, lambda builder, value, _: result.join(
        builder, (builder.bitcast(row, result.vector) for row in tile.split(builder, value))
    )


@primitive
def convert_half(tile: Any) -> Definition:
    """float16 bits to float32, or float32 to float16 bits, by the target's own instruction."""
    half = ir.VectorType(ir.HalfType(), tile.cols)
    if tile.floating:
        bits = ir.VectorType(ir.IntType(16), tile.cols)
        return _elementwise((tile,), lambda B, kind, x: B.bitcast(B.fptrunc(x, half), bits), types.uint16)
    single = ir.VectorType(ir.FloatType(), tile.cols)
    return _elementwise((tile,), lambda B, kind, x: B.fpext(B.bitcast(x, half), single), types.float32)


@primitive
def full(cols: Any, value: Any, dtype: Any) -> Definition:
    """One row, with `value` in every column."""
    result = TileType(dtype.instance_type, 1, cols.literal_value)
    return result, lambda builder, _, number, __: result.join(
        builder, _broadcast(builder, number, value, result)
    )


@primitive
def zeros(rows: Any, cols: Any, dtype: Any) -> Definition:
    result = TileType(dtype.instance_type, rows.literal_value, cols.literal_value)
    return result, lambda builder, *_: llvm_type(result)(None)


@primitive
def arange(cols: Any) -> Definition:
    """One row of int32: 0, 1, and so on."""
    result = TileType(types.int32, 1, cols.literal_value)
    return result, lambda builder, _: result.join(builder, [result.vector(list(range(result.cols)))])


def _vector_at(builder: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer())


def _load_rows(builder: Any, pointer: Any, stride: Any, kind: TileType, last: Any = None) -> list[Any]:
    rows = (I64(row) for row in range(kind.rows))
    if last is not None:
        rows = (call_llvm(builder, "llvm.smin.i64", I64, row, last) for row in rows)
    offsets = (builder.mul(stride, row) for row in rows)
    return [builder.load(_vector_at(builder, pointer, at, kind.vector), align=1) for at in offsets]


@primitive
def load(pointer: Any, cols: Any) -> Definition:
    """One row. Like every access here it needs no alignment."""
    result = TileType(pointer.dtype, 1, cols.literal_value)
    return result, lambda builder, at, _: result.join(builder, _load_rows(builder, at, I64(0), result))


@primitive
def load_rows(pointer: Any, stride: Any, rows: Any, cols: Any) -> Definition:
    """A (rows, cols) tile whose rows lie `stride` elements apart."""
    result = TileType(pointer.dtype, rows.literal_value, cols.literal_value)
    return result, lambda builder, at, step, *_: result.join(builder, _load_rows(builder, at, step, result))


@primitive
def load_rows_to(pointer: Any, stride: Any, last: Any, rows: Any, cols: Any) -> Definition:
    """As `load_rows`, but row `last` stands in for any after it, which need not exist."""
    result = TileType(pointer.dtype, rows.literal_value, cols.literal_value)
    return result, lambda builder, at, step, end, *_: result.join(
        builder, _load_rows(builder, at, step, result, end)
    )


@primitive
def load_panels(pointer: Any, stride: Any, cols: Any) -> Definition:
    """One row, put together from pieces of PANEL elements that lie `stride` apart."""
    result = TileType(pointer.dtype, 1, cols.literal_value)
    pieces = TileType(pointer.dtype, result.cols // PANEL, PANEL)
    return result, lambda builder, at, step, _: result.join(
        builder, [concatenate(builder, _load_rows(builder, at, step, pieces))]
    )


@primitive
def gather(pointer: Any, indices: Any, stride: Any, cols: Any) -> Definition:
    """One row: `pointer[indices[stride * lane]]`. The indices are unsigned."""
    result = TileType(pointer.dtype, 1, cols.literal_value)

    def emit(builder: Any, at: Any, first: Any, *_: Any) -> Any:
        row = result.vector(ir.Undefined)
        for lane in range(result.cols):
            index = builder.zext(builder.load(builder.gep(first, [I64(stride.literal_value * lane)])), I64)
            row = builder.insert_element(row, builder.load(builder.gep(at, [index])), I32(lane))
        return result.join(builder, [row])

    return result, emit


def _store_rows(builder: Any, pointer: Any, stride: Any, kind: TileType, value: Any) -> None:
    for index, row in enumerate(kind.split(builder, value)):
        builder.store(
            row, _vector_at(builder, pointer, builder.mul(stride, I64(index)), kind.vector), align=1
        )


@primitive
def store(pointer: Any, tile: Any) -> Definition:
    """Write a tile of one row."""
    assert (pointer.dtype, 1) == (tile.dtype, tile.rows)
    return types.void, lambda builder, at, value: _store_rows(builder, at, I64(0), tile, value)


@primitive
def store_rows(pointer: Any, stride: Any, tile: Any) -> Definition:
    """Write a tile's rows `stride` elements apart."""
    assert pointer.dtype == tile.dtype
    return types.void, lambda builder, at, step, value: _store_rows(builder, at, step, tile, value)


@primitive
def transpose(tile: Any) -> Definition:
    """Transpose a tile whose columns are 16 bytes tall, by the interleaving that every target does cheaply.

    Each round zips the top rows with the bottom ones, within squares that lie side by side.
    """
    n = tile.rows
    squares = range(0, tile.cols, tile.rows)
    assert n * tile.dtype.bitwidth == 128
    result = TileType(tile.dtype, tile.cols, n)
    zips = [
        [s + half + i // 2 + i % 2 * tile.cols for s in squares for i in range(n)] for half in (0, n // 2)
    ]

    def emit(builder: Any, value: Any) -> Any:
        rows = tile.split(builder, value)
        for _ in range(n.bit_length() - 1):
            rows = [
                pick_lanes(builder, rows[i], lanes, rows[i + n // 2]) for i in range(n // 2) for lanes in zips
            ]
        return result.join(
            builder, (pick_lanes(builder, row, range(s, s + n)) for s in squares for row in rows)
        )

    return result, emit


def _reduction(tile: TileType, combine: Callable[..., Any]) -> Definition:
    def emit(builder: Any, value: Any) -> Any:
        (row,) = tile.split(builder, value)
        while (n := row.type.count) > 1:
            row = combine(
                builder,
                tile,
                pick_lanes(builder, row, range(n // 2)),
                pick_lanes(builder, row, range(n // 2, n)),
            )
        return builder.extract_element(row, I32(0))

    return tile.dtype, emit


@primitive
def reduce_sum(tile: Any) -> Definition:
    """The sum of a row, by halving: always in the same order."""
    return _reduction(tile, _instruction("fadd", "add"))


@primitive
def reduce_max(tile: Any) -> Definition:
    return _reduction(tile, _larger)


@primitive
def scalar(tile: Any) -> Definition:
    """The first element."""
    return tile.dtype, lambda builder, value: builder.extract_element(builder.extract_value(value, 0), I32(0))
