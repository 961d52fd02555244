"""The integer dot products, which are the operations that each instruction set needs spelled its own way.

An int32 lane holds a pair of int16 or a quad of bytes. The sums are exact, so every spelling gives the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from llvmlite.binding import initialize_native_asmparser

from octavo.core.cpu.pointers import I8, I32, I64, Definition, call_llvm, primitive
from octavo.core.cpu.simd import TileType, concatenate, pick_lanes
from octavo.core.cpu.target import ARM, AVX512, HAS_SDOT, HAS_VNNI, LANES, X86

# Without VNNI, x86 multiplies bytes into int16. A lane of sums is then two int16, which may wrap on the way
# as long as their final values fit, and `whole_sums` adds them.
SPLIT_SUMS = X86 and LANES > 4 and not HAS_VNNI

_BYTES = ir.VectorType(I8, 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


def _splat(builder: Any, place: Any) -> Any:
    word = builder.insert_element(ir.VectorType(I32, 1)(ir.Undefined), builder.load(place), I32(0))
    if (
        ARM
    ):  # from a register, sdot takes the lane itself. LLVM's ld1r would need an addition for each address
        word = pinned(builder, pick_lanes(builder, word, [0, *[1] * (LANES - 1)], word.type(ir.Undefined)))
    return pick_lanes(builder, word, [0] * LANES)


def pinned(builder: Any, total: Any) -> Any:
    """An empty asm pins a value in one register.

    LLVM would otherwise regroup the integer additions of an unrolled loop into a tree, whose partial sums
    spill: that halved the speed. On Arm it would also load a whole step of operands at once, and spill those.
    """
    if not (X86 or ARM):
        return total
    pin = "=w,0" if ARM else "=v,0"
    return builder.asm(ir.FunctionType(total.type, [total.type]), "", pin, [total], side_effect=True)


def _pair_products(builder: Any, a: Any, b: Any) -> Any:
    """LLVM selects this pattern as vpmaddwd."""
    wide = ir.VectorType(I32, 2 * LANES)
    product = builder.mul(*(builder.sext(builder.bitcast(v, _SHORTS), wide) for v in (a, b)))
    return builder.add(*(pick_lanes(builder, product, range(i, 2 * LANES, 2)) for i in (0, 1)))


def _portable_pairs(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return pinned(builder, builder.add(_pair_products(builder, a, b), c))


def _portable_quads(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """The even bytes as pairs, and then the odd ones."""
    eight = _SHORTS([8] * _SHORTS.count)
    a = builder.bitcast(a, _SHORTS)
    b = builder.bitcast(b, _SHORTS)
    for left, right in ((builder.shl(a, eight), builder.shl(b, eight)), (a, b)):
        c = _portable_pairs(builder, builder.ashr(left, eight), builder.lshr(right, eight), c)
    return c


def _vnni(instruction: str, builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Named, because LLVM splits its own vpdpwssd in an unrolled loop; and kept in order, or it spills.

    AVX-512 broadcasts `a` from memory within the instruction, which is a tenth faster on Zen 4.
    """
    initialize_native_asmparser()
    signature = ir.FunctionType(c.type, [a.type, b.type, c.type])
    if not AVX512:
        return builder.asm(signature, f"{{vex}} {instruction} $1, $2, $0", "=x,x,x,0", [a, b, c], True)
    asm = ir.InlineAsm(signature, f"{instruction} $1{{1to16}}, $2, $0", "=v,*m,v,0", side_effect=True)
    return builder.call(asm, [a, b, c], arg_attrs={0: ("elementtype",)})


def _vpmaddubsw(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    products = call_llvm(builder, name, _SHORTS, builder.bitcast(b, _BYTES), builder.bitcast(a, _BYTES))
    return pinned(builder, builder.bitcast(builder.add(products, builder.bitcast(c, _SHORTS)), c.type))


def _sdot(builder: Any, a: Any, b: Any, c: Any) -> Any:
    operands = (builder.bitcast(v, _BYTES) for v in (b, a))
    return pinned(builder, call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", c.type, c, *operands))


def _registers(builder: Any, row: Any) -> list[Any]:
    return [pick_lanes(builder, row, range(i, i + LANES)) for i in range(0, row.type.count, LANES)]


def _dot(b: TileType, c: TileType, register: Callable[..., Any]) -> Definition:
    def emit(builder: Any, first: Any, step: Any, right: Any, sums: Any) -> Any:
        weights = _registers(builder, b.split(builder, right)[0])
        results = []
        for index, before in enumerate(c.split(builder, sums)):
            a = builder.gep(first, [builder.mul(step, I64(index))])
            if not (AVX512 and HAS_VNNI):
                a = _splat(builder, a)
            pairs = zip(weights, _registers(builder, before), strict=True)
            results.append(concatenate(builder, [register(builder, a, *pair) for pair in pairs]))
        return c.join(builder, results)

    return c, emit


@primitive
def dot_pairs(column: Any, stride: Any, b: Any, c: Any) -> Definition:
    """c + a.low * b.low + a.high * b.high, exactly, where each int32 of `a` and `b` holds two int16.

    `b` is one row, and row r of `c` takes a = column[r * stride].
    """
    return _dot(b, c, partial(_vnni, "vpdpwssd") if HAS_VNNI else _portable_pairs)


@primitive
def dot_quads(column: Any, stride: Any, b: Any, c: Any) -> Definition:
    """As `dot_pairs`, where each int32 holds four bytes. Those of `a` are signed.

    Those of `b` are signed with HAS_SDOT, and otherwise unsigned. With SPLIT_SUMS they must be below 128.
    """
    if HAS_VNNI:
        return _dot(b, c, partial(_vnni, "vpdpbusd"))
    return _dot(b, c, _vpmaddubsw if SPLIT_SUMS else _sdot if HAS_SDOT else _portable_quads)


@primitive
def whole_sums(sums: Any) -> Definition:
    """The results of `dot_quads` as int32."""
    ones = _SHORTS([1] * _SHORTS.count)
    name = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"

    def whole(builder: Any, row: Any) -> Any:
        parts = _registers(builder, row)
        return concatenate(
            builder,
            [call_llvm(builder, name, part.type, builder.bitcast(part, _SHORTS), ones) for part in parts],
        )

    def emit(builder: Any, value: Any) -> Any:
        if not SPLIT_SUMS:
            return value
        return sums.join(builder, [whole(builder, row) for row in sums.split(builder, value)])

    return sums, emit
