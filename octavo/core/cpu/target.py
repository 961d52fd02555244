"""What Numba compiles for, which need not be the host (`NUMBA_CPU_NAME`, `NUMBA_CPU_FEATURES`)."""

from numba.core.registry import cpu_target

TRIPLE, CPU_NAME, _flags = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))

X86 = TRIPLE.startswith("x86_64")
ARM = TRIPLE.startswith(("aarch64", "arm64"))
AVX512 = {"avx512f", "avx512bw", "avx512vl"} <= FEATURES

LANES = 16 if AVX512 else 8 if "avx2" in FEATURES else 4  # float32 in one register
REGISTERS = 32 if AVX512 or ARM else 16
HAS_FMA = ARM or "fma" in FEATURES
HAS_VNNI = "avx512vnni" in FEATURES if AVX512 else {"avx2", "avxvnni"} <= FEATURES
HAS_HALF = ARM or "f16c" in FEATURES  # elsewhere LLVM calls a conversion routine that the JIT lacks

# The register tile of a matrix product: accumulators fill three quarters of the registers, which leaves
# room for one row of the right operand, a broadcast value and a product. 6 x 16 on AVX2.
TILE_COLS = max(2 * LANES, 16)
TILE_ROWS = min(REGISTERS * 3 // 4 // (TILE_COLS // LANES), 8) if LANES > 4 or ARM else 2


def instruction_set() -> str:
    if not X86:
        return "NEON" if ARM else TRIPLE.partition("-")[0]
    base = {16: "AVX-512", 8: "AVX2", 4: "SSE2"}[LANES]
    return base + (" VNNI" if HAS_VNNI else "")
