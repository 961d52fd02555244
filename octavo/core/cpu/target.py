"""What Numba compiles for, which need not be the host (`NUMBA_CPU_NAME`, `NUMBA_CPU_FEATURES`)."""

import ctypes
import sys

from llvmlite import binding as llvm
from numba.core.registry import cpu_target

TRIPLE, CPU_NAME, _flags = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))

_BYTE_PRODUCTS = """
define i32 @products(<16 x i8> %a, <16 x i8> %b) {
  %left = sext <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %terms = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %terms)
  ret i32 %sum
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


def _selects_sdot() -> bool:
    """LLVM never lists "dotprod" among a host's features: it knows that from the chip's name. So ask it."""
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=CPU_NAME, features=_flags)
    return "sdot" in machine.emit_assembly(llvm.parse_assembly(_BYTE_PRODUCTS))


def _may_use_amx() -> bool:
    """Linux gives the matrix registers only to a process that asks. It may refuse, as an old one does."""
    arch_prctl, request_permission, matrix_registers = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(
        arch_prctl, request_permission, matrix_registers
    )


X86 = TRIPLE.startswith("x86_64")
ARM = TRIPLE.startswith(("aarch64", "arm64"))
AVX512 = {"avx512f", "avx512bw", "avx512vl"} <= FEATURES

LANES = 16 if AVX512 else 8 if "avx2" in FEATURES else 4  # float32 in one register
REGISTERS = 32 if AVX512 or ARM else 16
HAS_FMA = ARM or "fma" in FEATURES
HAS_VNNI = "avx512vnni" in FEATURES if AVX512 else {"avx2", "avxvnni"} <= FEATURES
HAS_AMX = AVX512 and HAS_VNNI and {"amx-tile", "amx-int8"} <= FEATURES and _may_use_amx()
HAS_SDOT = ARM and _selects_sdot()
HAS_HALF = ARM or "f16c" in FEATURES  # elsewhere LLVM calls a conversion routine that the JIT lacks

# Intel's prefetchers stop at the end of each 4 KiB page, so a product that streams fetches further ahead
# there, and touches each page before that. Measured on Skylake; AMD's Zen 3 and 4 have their own settings.
STOPS_AT_PAGES = X86 and not CPU_NAME.startswith("znver")

# The register tile of a matrix product: accumulators fill three quarters of the registers, which leaves
# room for one row of the right operand, a broadcast value and a product. 6 x 16 on AVX2.
TILE_COLS = max(2 * LANES, 16)
TILE_ROWS = min(REGISTERS * 3 // 4 // (TILE_COLS // LANES), 8) if LANES > 4 or ARM else 2


def instruction_set() -> str:
    if not X86:
        return "NEON" + " SDOT" * HAS_SDOT if ARM else TRIPLE.partition("-")[0]
    base = {16: "AVX-512", 8: "AVX2", 4: "SSE2"}[LANES]
    return base + " VNNI" * HAS_VNNI + " AMX" * HAS_AMX
