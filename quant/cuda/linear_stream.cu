// The product for a few tokens, which memory bandwidth limits. A block owns 16 output columns (and their
// partners, if gated) of TOKENS tokens. Its warps take turns along k, loading weights straight into registers
// with several tiles in flight, and their sums are added in warp order. With float32 x it uses plain FMA,
// which also serves precision="exact" and sm_75.
#include "fragments.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int IN_FLIGHT = !TENSOR_CORES ? 1 + (VECTORS <= 2) : VECTORS > 2 || TOKENS > 8 ? 2 : 4;  // tiles
static_assert(SHARED_BYTES == WARPS * TOKENS * PANEL * sizeof(float));

struct Operands {
  Tile tile;
  float scales[2][2];  // (half of k, row)
};

DEVICE Operands load_weights(const ProductArgs& a, i64 panel, int tile, int lane) {
  const Packed& w = a.weight;
  Operands o;
  const u8* at = w.data + panel * w.panel_bytes + (i64)tile * TILE_BYTES + lane * 16;
  UNROLL for (int v = 0; v < VECTORS; ++v) o.tile.set(v, load_once(at + v * 512));
  UNROLL for (int half = 0; half < 2; ++half) {
    int group = lesser((tile * TILE_K + half * 32) >> a.group_bits, (int)w.groups - 1);
    UNROLL for (int row = 0; row < 2; ++row)
      o.scales[half][row] = w.scales[(panel * w.groups + group) * PANEL + lane / 4 + 8 * row];
  }
  return o;
}

// 16 bytes of a token from column `col`; zeros past the ends.
DEVICE uint4 load_x(const ProductArgs& a, i64 token, int col) {
  bool valid = token < a.m && (col & ~7) < a.weight.k;
  return valid ? *(const uint4*)(a.x + token * a.x_stride + (i64)col * item_size(DTYPE)) : uint4{0, 0, 0, 0};
}

#if TENSOR_CORES

using Totals = float[TOKENS / 8][4];

DEVICE void accumulate(const ProductArgs& a, Totals& totals, const Operands& o, i64 token, int col, int lane) {
  UNROLL for (int half = 0; half < 2; ++half) {
    unsigned fragments[2][4];
    weight_fragments(o.tile, half, fragments);
    UNROLL for (int i = 0; i < TOKENS / 8; ++i) {
      float sums[4] = {};
      multiply_half(sums, fragments, load_x(a, token + 8 * i + lane / 4, col + 32 * half + lane % 4 * 8));
      add_scaled(totals[i], sums, o.scales[half]);
    }
  }
}

DEVICE void deposit(const Totals& totals, float* mine, int lane) {
  UNROLL for (int i = 0; i < TOKENS / 8; ++i)
    UNROLL for (int c = 0; c < 4; ++c) mine[(8 * i + lane % 4 * 2 + c % 2) * PANEL + lane / 4 + c / 2 * 8] = totals[i][c];
}

#else

using Totals = float[TOKENS][2];

DEVICE void accumulate(const ProductArgs& a, Totals& totals, const Operands& o, i64 token, int col, int lane) {
  UNROLL for (int half = 0; half < 2; ++half) {
    float w[2][8];
    UNROLL for (int i = 0; i < 16; ++i) w[i / 8][i % 8] = weight_value(o.tile, half, i / 8, i % 8);
    UNROLL for (int i = 0; i < TOKENS; ++i) {
      if (token + i >= a.m) break;
      int first = col + 32 * half + lane % 4 * 8;
      uint4 low = load_x(a, token + i, first), high = load_x(a, token + i, first + 4);
      unsigned x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      UNROLL for (int row = 0; row < 2; ++row) {
        float sum = 0;
        UNROLL for (int j = 0; j < 8; ++j) sum = fmaf(w[row][j], __uint_as_float(x[j]), sum);
        totals[i][row] = fmaf(sum, o.scales[half][row], totals[i][row]);
      }
    }
  }
}

DEVICE void deposit(const Totals& totals, float* mine, int lane) {
  UNROLL for (int i = 0; i < 2 * TOKENS; ++i) {
    float sum = lanes_sum<4>(totals[i / 2][i % 2]);
    if (lane % 4 == 0) mine[i / 2 * PANEL + lane / 4 + i % 2 * 8] = sum;
  }
}

#endif

KERNEL __launch_bounds__(THREADS, 2) linear_stream(const ProductArgs a) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned columns = a.column_blocks, splits = a.splits;
  int column_block = blockIdx.x % columns, split = blockIdx.x / columns % splits;
  i64 token = (i64)(blockIdx.x / columns / splits) * TOKENS;
  int team = pairs_columns(a) ? WARPS / 2 : WARPS;  // the warps that share a panel
  i64 panel = column_block + warp / team * (a.epilogue.width / PANEL);
  int stop = lesser((split + 1) * a.split_tiles, (a.weight.k + TILE_K - 1) / TILE_K);

  Totals totals = {};
  for (int first = split * a.split_tiles + warp % team; first < stop; first += IN_FLIGHT * team) {
    Operands operands[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) operands[i] = load_weights(a, panel, lesser(first + i * team, stop - 1), lane);
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * team < stop) accumulate(a, totals, operands[i], token, (first + i * team) * TILE_K, lane);
  }

  float* shared = (float*)shared_memory();  // (warp, token, column)
  deposit(totals, shared + warp * TOKENS * PANEL, lane);
  __syncthreads();
  if (threadIdx.x < TOKENS * PANEL) {
    float sum = 0, up = 0;
    UNROLL for (int w = 0; w < WARPS; ++w) (w < team ? sum : up) += shared[w * TOKENS * PANEL + threadIdx.x];
    emit(a, split, token + threadIdx.x / PANEL, (i64)column_block * PANEL + threadIdx.x % PANEL, sum, up);
  }
}
