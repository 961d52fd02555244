// The product in plain FMA, for float32 x, precision="exact" and sm_75. A block owns 16 output columns (and
// their partners, if gated) of TOKENS tokens. Its warps take turns along k, loading weights straight into
// registers, and their sums are added in warp order.
#include "fragments.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int IN_FLIGHT = VECTORS <= 2 ? 2 : 1;  // tiles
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

KERNEL __launch_bounds__(THREADS, 2) linear_fma(const ProductArgs a) {
  follow_previous_kernel();
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned columns = a.column_blocks, splits = a.splits;
  int column_block = blockIdx.x % columns, split = blockIdx.x / columns % splits;
  i64 token = (i64)(blockIdx.x / columns / splits) * TOKENS;
  int team = a.paired ? WARPS / 2 : WARPS;  // the warps that share a panel
  i64 panel = column_block + warp / team * (a.epilogue.width / PANEL);
  int stop = lesser((split + 1) * a.split_tiles, (i64)tile_count(a));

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
