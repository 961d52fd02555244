"""The int16 dot product, which is the one operation that each instruction set needs spelled its own way."""

from typing import Any

from llvmlite import ir
from llvmlite.binding import initialize_native_asmparser

from octavo.core.cpu.pointers import I32, I64, Definition, primitive
from octavo.core.cpu.simd import concatenate, pick_lanes
from octavo.core.cpu.target import ARM, AVX512, HAS_VNNI, LANES, X86


def _splat(builder: Any, place: Any) -> Any:
    word = builder.insert_element(ir.VectorType(I32, 1)(ir.Undefined), builder.load(place), I32(0))
    return pick_lanes(builder, word, [0] * LANES)


def _portable(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """LLVM selects this pattern as vpmaddwd."""
    narrow = ir.VectorType(ir.IntType(16), 2 * LANES)
    wide = ir.VectorType(I32, 2 * LANES)
    product = builder.mul(*(builder.sext(builder.bitcast(v, narrow), wide) for v in (a, b)))
    low, high = (pick_lanes(builder, product, range(i, 2 * LANES, 2)) for i in (0, 1))
    total = builder.add(builder.add(low, high), c)
    if not (X86 or ARM):
        return total
    # An empty asm pins the sum. LLVM would otherwise regroup the integer additions of an unrolled loop into a
    # tree, whose partial sums spill: that halved the speed.
    pin = "=w,0" if ARM else "=v,0"
    return builder.asm(ir.FunctionType(c.type, [c.type]), "", pin, [total], side_effect=True)


def _vnni(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Named, because LLVM splits its own vpdpwssd in an unrolled loop.

    AVX-512 broadcasts `a` from memory within the instruction, which is a tenth faster on Zen 4.
    """
    initialize_native_asmparser()
    signature = ir.FunctionType(c.type, [a.type, b.type, c.type])
    if not AVX512:
        return builder.asm(signature, "{vex} vpdpwssd $1, $2, $0", "=x,x,x,0", [a, b, c], side_effect=False)
    asm = ir.InlineAsm(signature, "vpdpwssd $1{1to16}, $2, $0", "=v,*m,v,0", side_effect=True)
    return builder.call(asm, [a, b, c], arg_attrs={0: ("elementtype",)})


@primitive
def dot_pairs(column: Any, stride: Any, b: Any, c: Any) -> Definition:
    """c + a.low * b.low + a.high * b.high, exactly, where each int32 of `a` and `b` holds two int16.

    `b` is one row, and row r of `c` takes a = column[r * stride].
    """
    spans = [range(i, i + LANES) for i in range(0, c.cols, LANES)]
    register = _vnni if HAS_VNNI else _portable

    def emit(builder: Any, first: Any, step: Any, right: Any, sums: Any) -> Any:
        (row,) = b.split(builder, right)
        results = []
        left = [builder.gep(first, [builder.mul(step, I64(r))]) for r in range(c.rows)]
        if not (AVX512 and HAS_VNNI):
            left = [_splat(builder, place) for place in left]
        for a, before in zip(left, c.split(builder, sums), strict=True):
            parts = [register(builder, a, *(pick_lanes(builder, v, s) for v in (row, before))) for s in spans]
            results.append(concatenate(builder, parts))
        return c.join(builder, results)

    return c, emit
